//! Opening and closing, on every kind of function and firmware.

use ferrib_hca::ErrorKind;
use ferrib_hca::attributes::PortChange;
use ferrib_sim::internal::{Fault, ProfileExt, When};
use ferrib_wire::mad::smp::{Capabilities, PortState};
use ferrib_wire::{Guid, PKey};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Opens the adapter twice over, uses everything, and expects an orderly end each time.
fn runs_on(profile: Profile) {
    let bench = Bench::new(profile);
    for _ in 0..2 {
        let adapter = bench.open().unwrap();
        let objects = make_everything(&adapter).unwrap();
        bench.events(&adapter, 30 * SECOND);
        assert_eq!(adapter.port(1).unwrap().state, PortState::INIT);
        drop(objects);
        bench.events(&adapter, SECOND);
        assert_eq!(adapter.check().err(), None);
        drop(adapter);
        assert_eq!(bench.opcodes().last(), Some(&Opcode::DISABLE_HCA));
        bench.assert_blameless();
    }
}

#[test]
fn a_physical_function_runs_with_either_way_to_query_ports() {
    runs_on(Profile::default());
    runs_on(Profile::default().ib_virt(true));
}

#[test]
fn a_virtual_function_runs() {
    runs_on(Profile::default().virtual_function(true));
}

#[test]
fn firmware_may_be_slow_to_start() {
    runs_on(Profile::default().slow_start(100 * SECOND));
}

#[test]
fn a_function_may_read_as_all_ones_after_its_reset() {
    runs_on(Profile::default().silent_after_reset(5 * SECOND));
    // Its configuration space then takes 5 s.
    runs_on(Profile::default().silent_after_reset(10 * SECOND));
}

#[test]
fn a_function_that_never_answers_after_its_reset_is_given_up() {
    let error =
        Bench::new(Profile::default().silent_after_reset(1000 * SECOND)).open().err().unwrap();
    assert!(error.to_string().contains("reads as all ones"), "{error}");
}

#[test]
fn a_syndrome_from_before_the_reset_is_no_fault_and_hides_none() {
    runs_on(Profile::default().stale_syndrome(true));
    let bench = Bench::new(Profile::default().stale_syndrome(true));
    let adapter = bench.open().unwrap();
    bench.monitor.inject(Fault::Fatal, When::Now);
    bench.events(&adapter, 2 * SECOND);
    assert!(adapter.check().err().unwrap().to_string().contains("internal error"));
}

#[test]
fn firmware_may_refuse_the_commands_whose_failure_linux_ignores() {
    runs_on(Profile::default().refuses_optional_commands(true));
}

#[test]
fn the_function_of_a_bluefields_own_cpu_is_refused_before_any_command() {
    let bench = Bench::new(Profile::default().embedded_cpu(true));
    let error = bench.open().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("BlueField's embedded CPU"), "{error}");
    assert_eq!(bench.opcodes(), []);
}

#[test]
fn a_link_may_train_slowly_or_wait_to_be_raised() {
    runs_on(Profile::default().slow_link(20 * SECOND));
    runs_on(Profile::default().port_disabled(true));
}

#[test]
fn firmware_may_want_pages_in_mid_command() {
    runs_on(Profile::default().pages_in_mid_command(5));
}

#[test]
fn firmware_may_want_no_pages_or_a_negative_number() {
    runs_on(Profile::default().pages(0, 0));
    runs_on(Profile::default().pages(6, -2));
}

#[test]
fn work_may_be_done_late_and_out_of_order() {
    runs_on(Profile::default().late_work(true).out_of_order(true).pages_in_mid_command(3));
}

#[test]
fn bring_up_has_the_order_of_linux() {
    let bench =
        Bench::new(Profile::default().capability("atomic", 0).capability("driver_version", 1));
    let _adapter = bench.open().unwrap();
    let names: Vec<_> = bench.opcodes().iter().map(Opcode::to_string).collect();
    let linux = "ENABLE_HCA QUERY_ISSI SET_ISSI QUERY_PAGES MANAGE_PAGES ACCESS_REG QUERY_HCA_CAP \
                 QUERY_HCA_CAP SET_HCA_CAP QUERY_PAGES MANAGE_PAGES INIT_HCA SET_DRIVER_VERSION \
                 QUERY_HCA_CAP QUERY_ADAPTER ALLOC_UAR CREATE_EQ CREATE_EQ CREATE_EQ";
    assert_eq!(names[..19].join(" "), linux);
}

#[test]
fn more_threads_than_slots_share_the_command_queue() {
    let profile = Profile::default().out_of_order(true).pages_in_mid_command(2);
    let bench = Bench::on(Fabric::builder().build().unwrap(), profile);
    let adapter = bench.open().unwrap();
    let create = || (0..4).map(|_| adapter.create_cq(4).unwrap()).collect::<Vec<_>>();
    let queues: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..40).map(|_| scope.spawn(create)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let numbers: std::collections::BTreeSet<_> = queues.iter().map(|cq| cq.number()).collect();
    assert_eq!(numbers.len(), 160);
    drop((queues, adapter));
    bench.assert_blameless();
}

#[test]
fn both_ways_to_query_a_port_agree() {
    let guid = Guid(0x0002_c903_0000_1235);
    let [by_mad, by_vport] = [false, true].map(|ib_virt| {
        let bench =
            Bench::new(Profile::default().guid(guid).description("rack\x1b").ib_virt(ib_virt));
        let adapter = bench.open().unwrap();
        bench.events(&adapter, SECOND);
        adapter
            .set_capabilities(1, Capabilities::SM | Capabilities::CM, Capabilities::empty())
            .unwrap();
        adapter.set_capabilities(1, Capabilities::empty(), Capabilities::CM).unwrap();
        assert_eq!(adapter.attributes().node_guid, guid);
        assert_eq!(adapter.gid(1, 0).unwrap(), Gid::link_local(guid));
        assert_eq!(adapter.pkeys(1).unwrap()[..2], [PKey::DEFAULT, PKey::new(0)]);
        assert_eq!(adapter.node_description().unwrap(), ferrib_wire::internal::escape(b"rack\x1b"));
        bench.assert_blameless();
        adapter.port(1).unwrap()
    });
    assert_eq!(by_mad, by_vport);
    assert_eq!(by_mad.capabilities & (Capabilities::SM | Capabilities::CM), Capabilities::SM);
}

#[test]
fn a_pulled_cable_is_an_event_however_often_the_queue_wraps() {
    let bench = Bench::new(Profile::default().capability("log_max_eq_sz", 8));
    let adapter = bench.open().unwrap();
    bench.events(&adapter, SECOND);
    for _ in 0..300 {
        for (plugged, change) in [(false, PortChange::Down), (true, PortChange::Initialized)] {
            bench.fabric.set_cable("node", plugged).unwrap();
            let events = bench.events(&adapter, SECOND / 10);
            let [Event::Port { port: 1, change: seen, .. }] = events[..] else {
                panic!("{events:?}")
            };
            assert_eq!(seen, change);
        }
    }
    bench.assert_blameless();
}

#[test]
fn a_virtual_function_without_a_guid_names_the_physical_one() {
    let bench = Bench::new(Profile::default().virtual_function(true).guid(Guid(0)));
    let error = bench.open().err().unwrap().to_string();
    assert!(error.contains("port GUID 0") && error.contains("on the physical function"), "{error}");
    bench.assert_blameless();
}

#[test]
fn firmware_that_never_starts_is_given_up() {
    let error = Bench::new(Profile::default().slow_start(1000 * SECOND)).open().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains("waiting for the firmware to start"), "{error}");
}
