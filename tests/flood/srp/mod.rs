//! Initiators that flood a target, and a target that floods an initiator.

mod nbd;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ferrib::cm::{self, Connecting, Connector, Destination, Endpoint};
use ferrib::srp::internal::iu::{
    CommandIu, Data, InitiatorIu, LoginFormat, LoginRequest, TargetIu,
};
use ferrib::srp::internal::parse_reject_reason;
use ferrib::srp::scsi::Lun;
use ferrib::srp::{Initiator, InitiatorId, RejectReason, Target};
use ferrib::verbs::{Port, QpKind, SendRequest};
use ferrib::wire::{Guid, ServiceId};

use crate::gauge::Gauge;
use crate::memory::Memory;
use crate::puppet::Puppet;
use crate::rig::{End, Rig, noise};

const CHANNELS: usize = 3;
/// Longer than the CM remembers a connection that has ended.
const TIME_WAIT: Duration = Duration::from_secs(120);

struct Scene {
    target: Target,
    client: Port,
    server: Port,
    rig: Rig,
}

impl Scene {
    fn new() -> Self {
        let rig = Rig::new();
        let (client, server) = (rig.port("client"), rig.port("server"));
        let target = Target::builder().port(&server).lun(Memory::new(4096, 1)).allow_any();
        Self { target: target.max_channels(CHANNELS).start().unwrap(), client, server, rig }
    }

    /// A login, under an ID that no real initiator has.
    fn connector(&self, number: usize) -> Connector {
        let guid = self.server.device().attributes().node_guid.0;
        let login = LoginRequest {
            tag: 0,
            initiator: InitiatorId::new(number as u64, Guid(1)),
            target: (u128::from(guid) << 64 | u128::from(guid)).to_be_bytes(),
            max_iu_len: 64,
            add_channel: false,
            immediate_offset: None,
        };
        let destination = Destination::service(self.server.gid(0).unwrap(), ServiceId(guid));
        Connector::new(&self.client, destination).private_data(&login.emit(LoginFormat::IbCm))
    }

    /// Starts `count` logins at once, and returns those that are not refused within a second.
    fn log_in(&self, count: usize) -> Vec<(End, Connecting, Option<cm::Connection>)> {
        let start = |number| {
            let end = End::new(self.client.clone(), |pd| pd.queue_pair(QpKind::Reliable));
            let connecting = self.connector(number).start(&end.qp).unwrap();
            (end, connecting)
        };
        let logins: Vec<_> = (0..count).map(start).collect();
        self.rig.runtime().sleep(Duration::from_secs(1));
        let kept = logins.into_iter().filter_map(|(end, mut connecting)| match connecting.poll() {
            Ok(connection) => Some((end, connecting, connection)),
            Err(error) => {
                let reason = parse_reject_reason(error.rejection().unwrap().private_data());
                assert_eq!(reason, Some(RejectReason::INSUFFICIENT_RESOURCES));
                None
            }
        });
        kept.collect()
    }

    fn assert_serves(&self) {
        let mut initiator = Initiator::connect(&self.client, self.target.address()).unwrap();
        let (disk, mut bytes) = (initiator.open(0).unwrap(), [0; 4096]);
        initiator.read_at(&disk, 0, &mut bytes).unwrap();
        assert!(bytes[..] == noise(4096, 1));
    }
}

#[test]
fn logins_beyond_the_channel_limit_are_refused_at_once() {
    let (gauge, scene) = (Gauge::take(), Scene::new());
    // Queues keep the room of their fullest moment, which a wave reaches only by chance.
    drop(scene.log_in(100));
    scene.rig.runtime().sleep(TIME_WAIT);
    gauge.assert_flat(|| {
        let admitted = scene.log_in(50);
        assert_eq!(admitted.len(), CHANNELS);
        assert!(admitted.iter().all(|(.., connection)| connection.is_some()));
        drop(admitted);
        scene.rig.runtime().sleep(TIME_WAIT);
    });
    scene.assert_serves();
}

#[test]
fn half_open_logins_count_as_channels_until_they_time_out() {
    let (gauge, scene) = (Gauge::take(), Scene::new());
    // The attribute ID of a MAD, behind LRH, BTH and DETH.
    let is_rtu = |packet: &[u8]| packet.get(29) == Some(&7) && packet[44..46] == [0, 0x14];
    let lost = Arc::new(AtomicUsize::new(0));
    let counter = lost.clone();
    scene.rig.testbed.fabric().drop_packets(move |packet| {
        counter.fetch_add(is_rtu(packet).into(), Ordering::Relaxed);
        is_rtu(packet)
    });
    gauge.assert_flat(|| {
        // Their initiators stay, so only the target's own timeout makes room for the next wave.
        let unconfirmed = scene.log_in(10);
        assert_eq!(unconfirmed.len(), CHANNELS);
        scene.rig.runtime().sleep(Duration::from_secs(300));
        assert!(unconfirmed.iter().all(|(.., it)| !it.as_ref().unwrap().is_connected()));
        drop(unconfirmed);
        scene.rig.runtime().sleep(TIME_WAIT);
    });
    assert!(lost.load(Ordering::Relaxed) >= 6 * CHANNELS);
    scene.assert_serves();
}

#[test]
fn opening_a_disk_again_and_again_takes_no_memory() {
    let (gauge, scene) = (Gauge::take(), Scene::new());
    let mut initiator = Initiator::connect(&scene.client, scene.target.address()).unwrap();
    gauge
        .assert_flat(|| (0..250).for_each(|_| assert_eq!(initiator.open(0).unwrap().size(), 4096)));
}

/// Sends SYNCHRONIZE CACHE until the send queue is full, and says how often.
fn send_commands(endpoint: &mut Endpoint) -> usize {
    let mut cdb = [0; 16];
    cdb[0] = 0x35;
    let command =
        InitiatorIu::Command(CommandIu { tag: 1, lun: Lun::from(0), cdb, data: Data::None });
    let mut bytes = [0; 48];
    command.emit(&mut bytes);
    let send = || endpoint.qp.post_send(SendRequest::send_inline(&bytes)).ok();
    std::iter::from_fn(send).count()
}

#[test]
fn an_initiator_that_ignores_credits_and_responses_holds_up_only_itself() {
    let (gauge, scene) = (Gauge::take(), Scene::new());
    let mut greedy = scene.connector(0).open(64, 64).unwrap();
    let mut taken = Vec::new();
    gauge.assert_flat(|| {
        let round = |_| {
            // No receive is posted again, so the target's responses pile up.
            std::iter::from_fn(|| greedy.cq.poll()).for_each(|it| it.status().unwrap());
            let sent = send_commands(&mut greedy);
            scene.rig.runtime().sleep(Duration::from_millis(2));
            sent
        };
        taken.push((0..20).map(round).sum::<usize>());
    });
    // Both of our queues, and the target's 128 requests and 512 sends.
    assert!((129..=2 * 64 + 128 + 512).contains(&taken.iter().sum::<usize>()), "{taken:?}");
    assert_eq!(taken.last(), Some(&0));
    scene.assert_serves();
}

#[test]
fn a_target_that_floods_the_initiator_with_requests_gets_an_answer_to_each() {
    let (gauge, rig) = (Gauge::take(), Rig::new());
    let (client, server) = (rig.port("client"), rig.port("server"));
    let puppet = Puppet::start(&server, |line, command| {
        for tag in 0..5 {
            line.send(TargetIu::CreditRequest { tag, credits: 0 });
            line.send(TargetIu::Event { tag, credits: 0, lun: command.lun, sense: &[] });
        }
        line.serve(command, 7);
    });
    let mut initiator = Initiator::connect(&client, &puppet.address).unwrap();
    let disk = initiator.open(0).unwrap();
    gauge.assert_flat(|| {
        for _ in 0..50 {
            let mut bytes = [0; 512];
            initiator.read_at(&disk, 0, &mut bytes).unwrap();
            assert_eq!(bytes, [7; 512]);
        }
        rig.runtime().sleep(Duration::from_secs(1));
        assert_eq!([puppet.count("CRED_RSP"), puppet.count("AER_RSP")], [250, 250]);
        puppet.log.lock().unwrap().clear();
    });
}
