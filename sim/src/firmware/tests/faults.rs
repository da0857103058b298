use std::time::Duration;

use ferrib_hca::mlx5::layout::*;

use super::bench::{Bench, input};
use crate::Profile;
use crate::monitor::{Fault, When};

#[test]
fn an_injected_refusal_strikes_one_command_and_is_no_verdict() {
    let mut bench = Bench::enabled(Profile::default());
    let monitor = bench.model.monitor();
    let second = When::Command(monitor.command_count() + 1);
    monitor.inject(Fault::Refuse(crate::verdict::Status::InternalError), second);
    let failures = [(); 3].map(|()| bench.attempt(command::NOP, &PlainIn::new()).err());
    assert_eq!(failures, [None, Some(Status::INTERNAL_ERROR), None]);
}

#[test]
fn a_fatal_error_stops_commands_and_the_health_counter_until_a_reset() {
    let mut bench = Bench::running(Profile::default());
    bench.model.monitor().inject(Fault::Fatal, When::Opcode(Opcode::NOP.0));
    let posted = bench.post(0, &input(Opcode::NOP, &PlainIn::new(), &[]), 16);
    assert_eq!(bench.outcome(&posted), None);
    let counter = bench.register(0x1010);
    bench.pass(Duration::from_secs(5));
    assert_eq!((bench.register(0x1010), bench.register(0x23c) >> 16), (counter, 1));
    bench.model.reset();
    assert_eq!(bench.register(0x23c), 0);
    bench.enable();
}

#[test]
fn a_vanished_device_reads_as_ones_even_after_a_reset() {
    let mut bench = Bench::running(Profile::default());
    bench.model.monitor().inject(Fault::Vanish, When::Now);
    assert_eq!(bench.register(0x1010), u32::MAX);
    bench.model.reset();
    let mut vendor = [0; 2];
    bench.model.config_read(0, &mut vendor);
    assert_eq!((vendor, bench.register(0)), ([0xff; 2], u32::MAX));
}
