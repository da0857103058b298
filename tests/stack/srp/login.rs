//! Finding a target, and being let in or not.

use ferrib::sim::{Fabric, LinkLayer};
use ferrib::srp::internal::emit_login_reject;
use ferrib::srp::{Error, Initiator, InitiatorId, RejectReason, Target, TargetAddress, discover};
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::Guid;

use super::memory::Memory;
use super::puppet::{Puppet, address_of};
use super::{SIZE, Setup, assert_says, read, serve};
use crate::rig::{Rig, noise};

fn with(target: &Target, more: &str) -> TargetAddress {
    format!("{},{more}", target.address()).parse().unwrap()
}

#[test]
fn a_missing_acl_names_the_id_to_add_and_that_id_works() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let start = |allowed| {
        Target::builder().port(&server).lun(Memory::new(512, 1)).allow(allowed).start().unwrap()
    };
    let target = start(InitiatorId::new(0, Guid(1)));
    let message = Initiator::connect(&client, target.address()).unwrap_err().to_string();
    assert_says(&message, &["0x00010006", "channel limit reached", "no ACL"]);
    let named = message.split_whitespace().skip_while(|word| *word != "Add").nth(1).unwrap();
    assert_eq!(named, InitiatorId::of(&client).unwrap().to_string());
    drop(target);
    let target = start(named.parse().unwrap());
    assert_eq!(Initiator::connect(&client, target.address()).unwrap().open(0).unwrap().size(), 512);
}

#[test]
fn every_reject_is_told_by_number_name_and_meaning() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let refusal =
        |data| Initiator::connect(&client, &Puppet::refusing(&server, data).address).unwrap_err();
    let expected = [
        ("unable to establish channel", "its log"),
        ("insufficient resources", "not enabled"),
        ("IU length too large", "max_it_iu_size"),
        ("unable to associate", "id_ext"),
        ("descriptor format", "indirect"),
        ("multiple channels", "ch_count"),
        ("channel limit", "no ACL"),
    ];
    for (number, (name, meaning)) in (0x1_0000..).zip(expected) {
        assert_says(
            refusal(emit_login_reject(RejectReason(number), 0)),
            &[&format!("{number:#010x}"), name, meaning],
        );
    }
    let bare = refusal(Vec::new());
    assert!(matches!(bare, Error::Unreachable { .. }));
    assert_says(bare, &["28"]);
}

#[test]
fn a_port_with_no_target_is_no_srp_reject() {
    let rig = Rig::new();
    let Setup { client, server, target: _target, .. } = Setup::new(&rig);
    let error = Initiator::connect(&client, &address_of(&server)).unwrap_err();
    assert!(
        matches!(&error, Error::Unreachable { cause, .. } if cause.rejection().is_some()),
        "{error}"
    );
}

#[test]
fn a_peer_that_never_answers_is_one_error_that_names_it() {
    let rig = Rig::new();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let error = Initiator::connect(&client, &address_of(&server)).unwrap_err();
    assert!(matches!(&error, Error::Unreachable { cause, .. } if cause.is_timeout()), "{error}");
    assert_says(error, &["REQ", &server.gid(0).unwrap().to_string()]);
}

#[test]
fn the_target_refuses_another_id_and_channels_beyond_its_limit() {
    let rig = Rig::new();
    let (client, server, memory) = (rig.port("client"), rig.port("server"), Memory::new(SIZE, 1));
    let target =
        Target::builder().port(&server).lun(memory).allow_any().max_channels(2).start().unwrap();
    let refused = |address: TargetAddress| match Initiator::connect(&client, &address) {
        Err(Error::Refused { reason, .. }) => reason,
        other => panic!("{other:?}"),
    };
    let other_id = target.address().to_string().replacen("id_ext=0", "id_ext=f", 1);
    assert_eq!(refused(other_id.parse().unwrap()), RejectReason::WRONG_TARGET);

    let mut greedy =
        Initiator::connect(&client, &with(&target, "ch_count=3,queue_size=2")).unwrap();
    let disk = greedy.open(0).unwrap();
    assert_eq!(
        (greedy.depth(), read(&mut greedy, &disk, 0, 512)),
        (2, noise(SIZE, 1)[..512].to_vec())
    );
    assert_eq!(refused(with(&target, "initiator_ext=2")), RejectReason::INSUFFICIENT_RESOURCES);
}

#[test]
fn the_channel_of_a_dead_initiator_is_freed_once_another_wants_it() {
    let (rig, memory) = (Rig::new(), Memory::new(512, 1));
    let target = Target::builder().port(&rig.port("server")).lun(memory).allow_any();
    let target = target.max_channels(1).start().unwrap();
    let dead = Initiator::connect(&rig.port("dead"), target.address()).unwrap();
    rig.testbed.fabric().set_cable("dead", false).unwrap();
    drop(dead);
    let client = rig.port("client");
    assert!(Initiator::connect(&client, target.address()).is_err());
    rig.runtime().sleep(std::time::Duration::from_secs(60));
    assert!(Initiator::connect(&client, target.address()).is_ok());
}

#[test]
fn a_target_that_cannot_be_served_says_why() {
    let rig = Rig::new();
    let port = rig.port("server");
    let start = |size, block| {
        Target::builder().port(&port).lun(Memory::new(size, 1)).block_size(block).start()
    };
    assert_says(start(1000, 512).unwrap_err(), &["1000 bytes", "truncate -s %512"]);
    assert_says(start(0, 512).unwrap_err(), &["0 bytes"]);
    assert_says(start(1000, 1000).unwrap_err(), &["power of two"]);
    assert_says(start(512, 512).unwrap_err(), &["nobody could log in"]);
    let twins = Target::builder().port(&port).lun(Memory::new(512, 1)).lun(Memory::new(1024, 1));
    assert_says(twins.allow_any().start().unwrap_err(), &["LUNs 0 and 1", "identity"]);
}

#[test]
fn an_initiator_or_nbd_server_that_could_not_work_says_why() {
    let rig = Rig::new();
    let Setup { disk, target, .. } = Setup::new(&rig);
    let builder = Initiator::builder().path(&rig.port("other"), target.address());
    let hasty = builder.clone().command_timeout(std::time::Duration::ZERO);
    assert_says(hasty.connect().unwrap_err(), &["more than 0"]);
    let folder = tempfile::tempdir().unwrap();
    let listener = std::os::unix::net::UnixListener::bind(folder.path().join("s")).unwrap();
    let server = ferrib::srp::NbdServer::new(builder.connect().unwrap(), disk, listener);
    assert_says(server.unwrap_err(), &["another initiator"]);
}

#[test]
fn a_target_with_no_room_for_immediate_data_is_used_without() {
    let rig = Rig::new();
    let old = Puppet::start(&rig.port("server"), |line, command| line.serve(command, 0));
    let builder = Initiator::builder().path(&rig.port("client"), &old.address);
    let mut initiator = builder.immediate_data(true).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    assert_eq!(old.count("LOGIN"), 2);
}

#[test]
fn discovery_lists_each_running_target() {
    let rig = Rig::new();
    let (client, a, b) = (rig.port("client"), rig.port("a"), rig.port("b"));
    let found = || {
        rig.runtime().sleep(std::time::Duration::from_secs(1));
        discover(&client).unwrap()
    };
    assert_eq!(found(), []);
    let (first, second) = (serve(&a, Memory::new(512, 1)), serve(&b, Memory::new(512, 2)));
    assert_eq!(found(), [first.address().clone(), second.address().clone()]);
    drop(first);
    assert_eq!(found(), [second.address().clone()]);
}

#[test]
fn discovery_on_ethernet_fails_at_once() {
    let rig =
        Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).layer(LinkLayer::Ethernet));
    assert_says(discover(&rig.port("a")).unwrap_err(), &["Ethernet"]);
}
