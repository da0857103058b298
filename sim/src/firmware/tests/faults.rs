use std::time::Duration;

use ferrib_hca::mlx5::layout::*;

use super::fixture::{Fixture, input};
use crate::Profile;
use crate::monitor::{Fault, When};

#[test]
fn an_injected_refusal_strikes_one_command_and_is_no_verdict() {
    let mut fixture = Fixture::enabled(Profile::default());
    let monitor = fixture.model.monitor();
    let second = When::Command(monitor.command_count() + 1);
    monitor.inject(Fault::Refuse(crate::verdict::Status::InternalError), second);
    let failures = [(); 3].map(|()| fixture.attempt(command::NOP, &PlainIn::new()).err());
    assert_eq!(failures, [None, Some(Status::INTERNAL_ERROR), None]);
}

#[test]
fn a_fatal_error_stops_commands_and_the_health_counter_until_a_reset() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.model.monitor().inject(Fault::Fatal, When::Opcode(Opcode::NOP.0));
    let posted = fixture.post(0, &input(Opcode::NOP, &PlainIn::new(), &[]), 16);
    assert_eq!(fixture.outcome(&posted), None);
    let counter = fixture.register(0x1010);
    fixture.pass(Duration::from_secs(5));
    assert_eq!((fixture.register(0x1010), fixture.register(0x23c) >> 16), (counter, 1));
    fixture.model.reset();
    assert_eq!(fixture.register(0x23c), 0);
    fixture.enable();
}

#[test]
fn a_vanished_device_reads_as_ones_even_after_a_reset() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.model.monitor().inject(Fault::Vanish, When::Now);
    assert_eq!(fixture.register(0x1010), u32::MAX);
    fixture.model.reset();
    let mut vendor = [0; 2];
    fixture.model.config_read(0, &mut vendor);
    assert_eq!((vendor, fixture.register(0)), ([0xff; 2], u32::MAX));
}
