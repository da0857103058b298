//! What the channels of one initiator share, and what a new login waits for.

use std::sync::Arc;
use std::time::Duration;

use ferrib::srp::internal::iu::TaskFunction;
use ferrib::srp::{Initiator, RejectReason, Target};
use ferrib::verbs::Port;

use super::channel::{Channel, GOOD, POWER_ON, TEST_UNIT_READY, WAS_RESET};
use super::luns::wait_until;
use crate::rig::Rig;
use crate::srp::memory::{Call, Memory};
use crate::srp::serve;

/// A target of two LUNs, and a channel whose write of ones to the first has stalled.
pub fn stalled(rig: &Rig, client: &Port, server: &Port) -> (Target, Arc<Memory>, Channel) {
    let memory = Memory::new(512, 1);
    let target = Target::builder().port(server).lun(memory.clone()).lun(Memory::new(512, 2));
    let target = target.allow_any().start().unwrap();
    let mut channel = Channel::ready(client, server, 1, false);
    memory.state().stall_next = Some(Call::Write);
    channel.start_write(0, 1);
    wait_until(rig, || memory.state().is_stalled);
    (target, memory, channel)
}

#[test]
fn a_closed_channels_write_cannot_land_on_top_of_a_new_logins() {
    // The old channel is closed by the new login, or by its own initiator.
    for (host, disconnects) in [(1, false), (1, true), (2, true)] {
        let rig = Rig::threaded();
        let (client, server) = (rig.port("client"), rig.port("server"));
        let (_target, memory, old) = stalled(&rig, &client, &server);
        let _old = (!disconnects).then_some(old);

        let mut new = Channel::ready(&client, &server, host, disconnects);
        new.start_write(0, 2);
        assert_eq!(new.run(1, TEST_UNIT_READY), POWER_ON);
        new.start_write(1, 3);
        assert_eq!(new.response(), GOOD, "another LUN is not held");
        assert_eq!(new.response_within(Duration::from_millis(200)), None);
        assert_eq!(memory.state().writes, 0);
        memory.release();
        assert_eq!(new.response(), GOOD);
        wait_until(&rig, || memory.state().writes == 2);
        assert_eq!(memory.state().cached, [2; 512]);
    }
}

#[test]
fn a_held_command_can_be_aborted_and_then_never_runs() {
    let rig = Rig::threaded();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let (target, memory, _old) = stalled(&rig, &client, &server);
    let mut new = Channel::ready(&client, &server, 1, false);
    new.start_write(0, 2);
    new.manage(TaskFunction::ABORT_TASK);
    memory.release();
    new.start_write(0, 3);
    assert_eq!(new.response(), GOOD);
    drop(target);
    assert_eq!(memory.state().writes, 2);
}

#[test]
fn an_attention_is_told_once_to_each_initiator_whatever_its_channels() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let _target = serve(&server, Memory::new(512, 1));
    let mut hosts = [1, 2].map(|host| {
        [false, true, true].map(|add| Channel::open(&client, &server, host, add).unwrap())
    });
    for attention in [POWER_ON, WAS_RESET] {
        for channels in &mut hosts {
            let told = channels.iter_mut().rev().map(|it| it.run(0, TEST_UNIT_READY));
            assert_eq!(told.collect::<Vec<_>>(), [attention, GOOD, GOOD]);
        }
        hosts[0][0].manage(TaskFunction::LUN_RESET);
    }
}

#[test]
fn an_initiator_gets_its_share_of_channels_and_those_of_its_dead_processes_are_freed() {
    let rig = Rig::new();
    let (client, server, dead) = (rig.port("client"), rig.port("server"), rig.port("dead"));
    let target = Target::builder().port(&server).lun(Memory::new(512, 1)).allow_any();
    let _target = target.max_channels(40).start().unwrap();
    let add = |port, host| Channel::open(port, &server, host, true);
    let mut channels: Vec<_> = (0..4).map(|_| add(&dead, 1).unwrap()).collect();
    channels.iter_mut().for_each(|channel| _ = channel.run(0, TEST_UNIT_READY));
    rig.testbed.fabric().set_cable("dead", false).unwrap();

    let mut alive = add(&client, 1).unwrap();
    assert_eq!(add(&client, 1).err(), Some(RejectReason::INSUFFICIENT_RESOURCES));
    assert!(add(&client, 2).is_ok());
    rig.runtime().sleep(Duration::from_secs(60));
    let _others: Vec<_> = (0..4).map(|_| add(&client, 1).unwrap()).collect();
    assert_eq!(alive.run(0, TEST_UNIT_READY), GOOD);
}

#[test]
fn a_port_is_allowed_by_its_gid_with_any_extension() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let target = Target::builder().port(&server).lun(Memory::new(512, 1));
    let target = target.allow(client.gid(0).unwrap().to_string().parse().unwrap()).start().unwrap();
    let extended = format!("{},initiator_ext=7", target.address()).parse().unwrap();
    assert!(Initiator::connect(&client, &extended).is_ok());
    assert!(Initiator::connect(&rig.port("other"), target.address()).is_err());
}
