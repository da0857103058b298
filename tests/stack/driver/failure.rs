//! The device fails, at every command in turn.

use std::any::Any;

use ferrib_hca::ErrorKind;
use ferrib_sim::internal::{Fault, ProfileExt, Status, When};

use super::*;

type Make = fn(&Arc<dyn Provider>) -> Result<Box<dyn Any>>;

/// A kind of adapter, what is made on it, and the commands that it may refuse without harm.
struct Life(fn() -> Bench, Make, &'static [&'static [Opcode]]);

/// Reading and writing PMTU, writing the vport's MTU, and reading both back.
const SET_MTU: &[Opcode] = &[
    Opcode::ACCESS_REG,
    Opcode::ACCESS_REG,
    Opcode::MODIFY_NIC_VPORT_CONTEXT,
    Opcode::ACCESS_REG,
    Opcode::QUERY_NIC_VPORT_CONTEXT,
];
const SET_LIST: &[Opcode] = &[Opcode::MODIFY_NIC_VPORT_CONTEXT];
const PAOS: &[Opcode] = &[Opcode::ACCESS_REG];

const PHYSICAL: Life = Life(
    // The driver looks at PAOS only if the link is still down.
    || Bench::new(Profile::default().slow_link(std::time::Duration::from_secs(1))),
    |adapter| Ok(Box::new(make_everything(adapter)?)),
    &[PAOS],
);
const VIRTUAL: Life =
    Life(|| Bench::new(Profile::default().virtual_function(true)), PHYSICAL.1, &[]);
const ETHERNET: Life = Life(
    || Bench::ethernet(Profile::default().uplink_down(true)),
    |adapter| {
        adapter.set_ethernet_mtu(1, 9000)?;
        adapter.set_roce_address(1, 0, Some([192, 0, 2, 1].into()), None)?;
        Ok(Box::new(adapter.create_raw_queue(1, &[[0xff; 6]])?))
    },
    &[
        &[Opcode::SET_L2_TABLE_ENTRY],
        SET_LIST,
        SET_MTU,
        &[Opcode::MODIFY_VPORT_STATE],
        PAOS,
        PAOS,
        SET_MTU,
        SET_LIST,
    ],
);

/// The commands of one whole life, and how many of them come before its teardown.
fn healthy_life(&Life(new_bench, make, _): &Life) -> (Vec<Opcode>, usize) {
    let bench = new_bench();
    let objects = make(&bench.open().unwrap()).unwrap();
    let creating = bench.monitor.command_count() as usize;
    drop(objects);
    (bench.opcodes(), creating)
}

fn fail_every_command(fault: Fault, kind: ErrorKind) {
    [PHYSICAL, VIRTUAL, ETHERNET].into_iter().for_each(|life| fail_in_turn(life, fault, kind));
}

fn fail_in_turn(life: Life, fault: Fault, kind: ErrorKind) {
    let (opcodes, creating) = healthy_life(&life);
    // Only newer cards are told it.
    let version =
        Vec::from_iter(opcodes.iter().copied().find(|it| *it == Opcode::SET_DRIVER_VERSION));
    let mut tolerated = Vec::new();
    for (step, opcode) in opcodes.into_iter().enumerate() {
        let bench = life.0();
        bench.monitor.inject(fault, When::Command(step as u64));
        let error = bench.open().and_then(|adapter| life.1(&adapter)).err();
        assert!(error.is_none() || step < creating, "step {step}, {opcode}: {error:?}");
        if error.is_none() && step < creating {
            tolerated.push(opcode);
        }
        if let Some(error) = error {
            assert!(error.to_string().contains(&format!(": {opcode}: ")), "step {step}: {error}");
            assert_eq!(error.kind(), kind, "step {step}: {error}");
        }
        assert!(!bench.is_bus_master(), "step {step}, {opcode}");
        // What follows a refused teardown command is refused in its turn, and harms nothing.
        if step < creating || kind == ErrorKind::DeviceFailed {
            assert_eq!(bench.monitor.verdicts(), [], "step {step}, {opcode}");
        }
        if fault != Fault::Vanish {
            bench.open().unwrap_or_else(|error| panic!("after step {step}, {opcode}: {error}"));
        }
    }
    let harmless = [&version[..], &life.2.concat()].concat();
    assert_eq!(tolerated, if kind == ErrorKind::Refused { harmless } else { Vec::new() });
}

#[test]
fn any_command_may_be_refused() {
    let refusal = Fault::Refuse(Status::InternalError);
    fail_every_command(refusal, ErrorKind::Refused);
}

#[test]
fn any_command_may_never_end() {
    fail_every_command(Fault::Hang, ErrorKind::DeviceFailed);
}

#[test]
fn a_command_gets_the_time_that_newer_firmware_states() {
    let bench = Bench::new(Profile::default().card(ferrib_sim::Card::ConnectX7));
    bench.monitor.inject(Fault::Hang, When::Command(0));
    let error = bench.open().err().unwrap().to_string();
    assert!(error.contains("ENABLE_HCA in 50s"), "{error}");
}

#[test]
fn firmware_may_die_in_any_command() {
    fail_every_command(Fault::Fatal, ErrorKind::DeviceFailed);
}

#[test]
fn the_device_may_vanish_in_any_command() {
    fail_every_command(Fault::Vanish, ErrorKind::DeviceFailed);
}

#[test]
fn a_device_that_has_vanished_cannot_be_opened() {
    let bench = Bench::new(Profile::default());
    bench.monitor.inject(Fault::Vanish, When::Now);
    assert!(bench.open().err().unwrap().to_string().contains("reads as all ones"));
}

#[test]
fn firmware_that_is_dead_already_is_reported_at_once() {
    let bench = Bench::new(Profile::default());
    bench.monitor.inject(Fault::Fatal, When::Now);
    let (before, error) = (bench.runtime().now(), bench.open().err().unwrap());
    assert!(error.to_string().contains("internal error") && !bench.is_bus_master(), "{error}");
    assert!(bench.runtime().now() - before < Duration::from_secs(1));
}

#[test]
fn an_idle_device_that_fails_is_cut_off_and_reported_once() {
    for (fault, cause) in [(Fault::Fatal, "internal error"), (Fault::Vanish, "all ones")] {
        let bench = Bench::new(Profile::default());
        let adapter = bench.open().unwrap();
        let key = adapter.create_unbound_key(&adapter.create_pd().unwrap()).unwrap();
        bench.events(&adapter, Duration::from_secs(1));
        bench.monitor.inject(fault, When::Now);
        let events = bench.events(&adapter, Duration::from_secs(2));
        let failure = adapter.check().err().unwrap();
        assert_eq!(events, [Event::Fatal(failure.clone())]);
        assert!(failure.to_string().contains(cause) && !bench.is_bus_master(), "{failure}");

        let before = bench.runtime().now();
        assert_eq!(adapter.create_pd().err().unwrap().kind(), ErrorKind::DeviceFailed);
        assert_eq!(key.destroy(), Ok(()));
        assert!(bench.runtime().now() - before < Duration::from_millis(1), "they waited");
        assert_eq!(bench.events(&adapter, Duration::from_secs(10)), []);
    }
}

#[test]
fn memory_stays_taken_when_its_key_cannot_be_destroyed() {
    let bench = Bench::new(Profile::default());
    let adapter = bench.open().unwrap();
    let pd = adapter.create_pd().unwrap();
    let allocate = || Arc::new(adapter.dma().alloc(1 << 20, 64).unwrap());
    let memory = allocate();
    let address = memory.iova();
    let key = adapter.create_key(&pd, part(memory, 0..64, Access::REMOTE_WRITE)).unwrap();
    bench.monitor.inject(Fault::Refuse(Status::InternalError), When::Now);
    assert!(key.destroy().unwrap_err().to_string().contains("DESTROY_MKEY"));
    assert_ne!(allocate().iova(), address);
}
