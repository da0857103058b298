//! Awkward and failing firmware under the whole of verbs.

use ferrib::sim::LinkLayer;
use ferrib::verbs::{ErrorKind, ProtectionDomain, SendRequest};
use ferrib_sim::internal::{Fault, ProfileExt, Status, When};

use super::*;
use crate::rig::{End, PATIENCE, Rig, noise, on_chosen_card};

#[test]
fn data_flows_when_firmware_is_awkward_in_every_way_at_once() {
    let awkward = || {
        let slow = Profile::default()
            .slow_start(Duration::from_secs(30))
            .slow_link(Duration::from_secs(15));
        slow.port_disabled(true)
            .out_of_order(true)
            .pages_in_mid_command(3)
            .late_work(true)
            .early_fetch(true)
    };
    let rig = Rig::new();
    let reliable = |pd: &ProtectionDomain| pd.queue_pair(QpKind::Reliable).access(Access::all());
    let mut a = End::new(rig.port_with("a", awkward()), reliable);
    let mut b = End::new(
        rig.port_with("b", awkward().port_disabled(false).virtual_function(true)),
        reliable,
    );
    // A virtual function needs a global route.
    ferrib::sim::connect(&a.qp, &b.qp).unwrap();
    let (message, keys) = (noise(50_000, 1), b.pd.keys(1).unwrap());
    let exposed = b.qp.expose(&keys, b.buffer(&message), Access::REMOTE_READ).unwrap();
    a.qp.post_receive(a.pd.buffer(64).unwrap(), 0).unwrap();
    b.run(SendRequest::send_inline(b"go")).status().unwrap();
    assert_eq!(a.done().bytes(), b"go");
    let read = a.run(SendRequest::read(a.pd.buffer(message.len()).unwrap(), exposed.remote()));
    assert!(read.into_result().unwrap().into_buffer().unwrap()[..] == message);
}

fn ethernet() -> Rig {
    Rig::on(Fabric::builder().layer(LinkLayer::Ethernet).runtime(Runtime::virtual_time(1)))
}

#[test]
fn any_command_of_an_ethernet_ports_set_up_may_fail() {
    const NODE: &str = "a,ip=192.0.2.1/24";
    const REFUSAL: Fault = Fault::Refuse(Status::InternalError);
    let healthy = Profile::default();
    let monitor = healthy.monitor();
    monitor.log_commands();
    drop(ethernet().port_with(NODE, healthy));
    let opcodes: Vec<_> =
        monitor.take_commands().iter().map(|command| Opcode(command.opcode)).collect();
    let position = |opcode| opcodes.iter().position(|other| *other == opcode).unwrap();
    let steps = opcodes.iter().enumerate().take(position(Opcode::SET_FLOW_TABLE_ROOT) + 1);
    for (step, opcode) in steps.skip(position(Opcode::QUERY_NIC_VPORT_CONTEXT)) {
        for fault in [REFUSAL, Fault::Hang, Fault::Fatal, Fault::Vanish] {
            let profile = on_chosen_card(Profile::default());
            let monitor = profile.monitor();
            monitor.inject(fault, When::Command(step as u64));
            let Err(error) = ethernet().testbed.port_with(NODE, profile) else {
                // `any_command_may_be_refused` lists the refusals that do no harm.
                assert_eq!(fault, REFUSAL, "step {step} went unnoticed");
                continue;
            };
            let error = error.to_string();
            let port_stays_off = (*opcode, fault) == (Opcode::ACCESS_REG, REFUSAL);
            let cause =
                if port_stays_off { "link is down".into() } else { format!(": {opcode}: ") };
            assert!(error.contains(&cause), "step {step}: {error}");
            assert_eq!(monitor.verdicts(), [], "step {step}");
        }
    }
}

#[test]
fn a_failure_ends_the_wait_for_a_neighbour() {
    for fault in [Fault::GarbledCompletion, Fault::Fatal, Fault::Vanish] {
        let (rig, profile) = (ethernet(), Profile::default());
        let monitor = profile.monitor();
        let port = rig.port_with("a,ip=192.0.2.1/24", profile);
        monitor.inject(fault, When::Now);
        let error = port.resolve([192, 0, 2, 2].into(), PATIENCE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceFailed, "{fault:?}: {error}");
    }
}

#[test]
fn a_completion_that_makes_no_sense_fails_an_ethernet_ports_set_up() {
    let profile = Profile::default();
    profile.monitor().inject(Fault::GarbledCompletion, When::Opcode(Opcode::CREATE_SQ.0));
    let error = ethernet().testbed.port_with("a,ip=192.0.2.1/24", profile).unwrap_err();
    let text = error.to_string();
    assert!(text.starts_with("setting up port 1") && text.contains("makes no sense"), "{text}");
}

#[test]
fn a_congestion_mark_is_no_path_bit() {
    let rig = Rig::new();
    let port = rig.port_with("a", Profile::default().congestion_marks(true));
    let own = Address::new(port.attributes().unwrap().lid);
    let mut end = End::new(port, |pd| pd.queue_pair(QpKind::Datagram).qkey(QKey(1)));
    end.qp.post_receive(end.pd.buffer(64).unwrap(), 0).unwrap();
    let handle = end.pd.address_handle(&end.port, &own).unwrap();
    let request = SendRequest::send_inline(b"hi").to(&handle, end.qp.number(), QKey(1));
    end.qp.post_send(request.unsignalled()).unwrap();
    assert_eq!(end.done().sender().unwrap().address, own);
}

#[test]
fn mads_are_sent_with_and_without_set_deth_sqpn() {
    for offered in [0, 1] {
        let rig = Rig::new();
        let port = rig.port_with("a", Profile::default().capability("set_deth_sqpn", offered));
        let mads = ferrib::mad::MadPort::open(&port).unwrap();
        let path = mads.sa().unwrap().path(port.gid(0).unwrap()).wait().unwrap();
        assert_eq!(path.dlid(), port.attributes().unwrap().lid);
    }
}
