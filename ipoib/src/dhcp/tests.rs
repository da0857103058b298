//! The client against replies written byte by byte, from RFC 2131 and RFC 2132.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use ferrib_inet::conflict::Seen;
use ferrib_wire::Guid;

use super::{Action, Client, ClientId, Lease, Reply};
use crate::resolution::Claim;

pub(super) const OFFER: u8 = 2;
pub(super) const ACK: u8 = 5;
pub(super) const NAK: u8 = 6;
const SECOND: Duration = Duration::from_secs(1);
const SERVER: [u8; 4] = [192, 0, 2, 1];
const OURS: [u8; 4] = [192, 0, 2, 50];
const EVERYONE: [u8; 4] = [255; 4];
/// A mask of 24 bits, the router 192.0.2.9, and 1,000 s.
pub(super) const USUAL: &[u8] =
    &[1, 4, 255, 255, 255, 0, 3, 4, 192, 0, 2, 9, 51, 4, 0, 0, 0x03, 0xe8];

/// A server's message for 192.0.2.50, whose transaction ID is 0.
pub(super) fn message(kind: u8, options: &[u8]) -> Vec<u8> {
    let mut header = [0; 236];
    header[..2].copy_from_slice(&[2, 32]);
    header[16..20].copy_from_slice(&OURS);
    [&header[..], &[99, 130, 83, 99, 53, 1, kind, 54, 4], &SERVER, options, &[255]].concat()
}

pub(super) fn in_udp(message: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(SERVER, EVERYONE, 64).udp(67, 68).write(&mut packet, message).unwrap();
    packet
}

/// A packet of the client's.
pub(super) struct Sent {
    at: Duration,
    packet: Vec<u8>,
}

impl Sent {
    fn message(&self) -> &[u8] {
        &self.packet[28..]
    }

    fn option(&self, code: u8) -> Option<&[u8]> {
        let mut rest = &self.message()[240..];
        while rest[0] != 255 {
            let (value, next) = rest[2..].split_at(rest[1].into());
            if rest[0] == code {
                return Some(value);
            }
            rest = next;
        }
        None
    }

    /// Which of RFC 2131's table 4 it is. Any other mix of fields fails.
    pub(super) fn name(&self) -> &'static str {
        let message = self.message();
        assert_eq!(self.packet[20..24], [0, 68, 0, 67]);
        assert_eq!((&message[..4], &message[16..44]), (&[1, 32, 0, 0][..], &[0; 28][..]));
        assert_eq!(message[12..16], self.packet[12..16], "ciaddr is the source");
        assert!(message.len() >= 300 && self.option(61).is_some());
        let has_address = message[12..16] != [0; 4];
        let is_broadcast = self.packet[16..20] == EVERYONE;
        let has = |code| self.option(code).is_some();
        match (self.option(53).unwrap(), has_address, is_broadcast, message[10], has(50), has(54)) {
            ([1], false, true, 0x80, false, false) => "discover",
            ([3], false, true, 0x80, true, true) => "select",
            ([3], false, true, 0x80, true, false) => "reboot",
            ([3], true, false, 0, false, false) => "renew",
            ([3], true, true, 0, false, false) => "rebind",
            ([4], false, true, 0, true, true) if !has(55) => "decline",
            fields => panic!("no client may send {fields:?}"),
        }
    }
}

/// A client, its clock, and what it has done.
pub(super) struct Rig {
    pub(super) client: Client,
    start: Instant,
    pub(super) now: Instant,
    pub(super) sent: Vec<Sent>,
    xid: [u8; 4],
    probes: usize,
    pub(super) lease: Option<Lease>,
}

impl Rig {
    /// It has just sent its first DHCPDISCOVER.
    pub(super) fn new() -> Self {
        let now = Instant::now();
        let client = Client::new(ClientId(Guid(0xf452_1403_0028_0581)), 1, now);
        let mut rig =
            Self { client, start: now, now, sent: Vec::new(), xid: [0; 4], probes: 0, lease: None };
        rig.set_link(true);
        rig
    }

    /// It got its lease at 0 s, and has used it for a moment.
    fn bound(options: &[u8]) -> Self {
        let mut rig = Self::new();
        rig.answer(OFFER, options);
        rig.answer(ACK, options);
        rig.run(SECOND / 2);
        assert_eq!(rig.names(), ["discover", "select"]);
        assert!(rig.lease.is_some());
        rig
    }

    pub(super) fn run(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while let Some(action) = self.client.poll(self.now) {
                match action {
                    Action::Send(packet) => {
                        self.xid.copy_from_slice(&packet[32..36]);
                        self.sent.push(Sent { at: self.now - self.start, packet });
                    }
                    Action::Probe(_) => self.probes += 1,
                    Action::Configure(lease) => self.lease = lease,
                }
            }
            let Some(next) = self.client.deadline().filter(|&next| next <= end) else { break };
            assert!(next > self.now, "it would spin");
            self.now = next;
        }
        self.now = end;
    }

    fn run_until(&mut self, seconds: u32) {
        self.run(self.start + SECOND * seconds - self.now);
    }

    pub(super) fn set_link(&mut self, up: bool) {
        self.client.set_link(up, self.now);
        self.run(Duration::ZERO);
    }

    /// Adds the latest transaction ID to the message's own. Returns whether the client took it.
    pub(super) fn receive(&mut self, mut message: Vec<u8>) -> bool {
        message.iter_mut().skip(4).zip(self.xid).for_each(|(byte, xid)| *byte ^= xid);
        let reply = Reply::parse(&in_udp(&message));
        let is_taken = reply.is_some_and(|reply| self.client.receive(&reply, self.now));
        self.run(Duration::ZERO);
        is_taken
    }

    fn answer(&mut self, kind: u8, options: &[u8]) {
        assert!(self.receive(message(kind, options)));
    }

    pub(super) fn hear(&mut self, seen: Seen) {
        self.client.note_claim(&Claim { address: OURS.into(), seen, port: None }, self.now);
        self.run(Duration::ZERO);
    }

    /// What it has sent since the last call.
    fn names(&mut self) -> Vec<&'static str> {
        self.sent.drain(..).map(|sent| sent.name()).collect()
    }

    fn network(&self) -> Option<String> {
        self.lease.map(|lease| lease.network().to_string())
    }
}

#[test]
fn the_client_identifier_is_that_of_dnsmasqs_example_for_the_guid() {
    let rig = Rig::new();
    let text = "ff:00:00:00:00:00:02:00:00:02:c9:00:f4:52:14:03:00:28:05:81";
    assert_eq!(ferrib_wire::internal::colon_hex(rig.sent[0].option(61).unwrap()), text);
    assert_eq!(rig.client.id().to_string(), text);
}

#[test]
fn an_offer_is_requested_and_probed_for_before_it_is_used() {
    let mut rig = Rig::new();
    rig.answer(OFFER, USUAL);
    let [discover, select] = &rig.sent[..] else { panic!() };
    assert_eq!(discover.message()[4..8], select.message()[4..8]);
    assert_eq!((select.option(50), select.option(54)), (Some(&OURS[..]), Some(&SERVER[..])));
    assert_eq!(discover.option(55), select.option(55));
    rig.answer(ACK, USUAL);
    assert_eq!((rig.probes, rig.lease), (1, None));
    rig.run(SECOND);
    assert_eq!(rig.probes, 3);
    let expected = "192.0.2.50/24 from 192.0.2.1, with the router 192.0.2.9";
    assert_eq!(rig.lease.unwrap().to_string(), expected);
}

#[test]
fn discovery_backs_off_to_64_s_and_never_gives_up() {
    let mut rig = Rig::new();
    rig.run_until(100_000);
    let gaps = rig.sent.windows(2).map(|pair| pair[1].at - pair[0].at);
    for (gap, seconds) in gaps.zip([4, 8, 16, 32].into_iter().chain(std::iter::repeat(64))) {
        assert!(gap.abs_diff(SECOND * seconds) <= SECOND, "{gap:?}");
    }
    assert!(rig.sent.len() > 1500);
}

#[test]
fn an_unanswered_request_leads_back_to_discovery() {
    let mut rig = Rig::new();
    rig.answer(OFFER, USUAL);
    rig.run_until(70);
    assert_eq!(rig.names()[..6], ["discover", "select", "select", "select", "select", "discover"]);
}

#[test]
fn it_renews_at_half_time_rebinds_at_seven_eighths_and_stops_at_the_end() {
    let mut rig = Rig::bound(USUAL);
    rig.run_until(480);
    assert!(rig.sent.is_empty());
    rig.run_until(500);
    assert_eq!(rig.sent[0].packet[12..20], [OURS, SERVER].concat());
    assert_eq!(rig.names(), ["renew"]);
    // Half of what is left, and at least a minute.
    rig.run_until(845);
    assert_eq!(rig.names(), ["renew"; 3]);
    rig.run_until(875);
    assert_eq!(rig.names(), ["rebind"]);
    rig.run_until(999);
    assert!(rig.lease.is_some() && rig.names().iter().all(|&name| name == "rebind"));
    rig.run_until(1000);
    assert_eq!((rig.lease, rig.names()), (None, vec!["discover"]));
}

#[test]
fn an_extension_counts_from_its_request_and_needs_no_probe() {
    let mut rig = Rig::bound(USUAL);
    rig.run_until(510);
    let requested = rig.start + rig.sent[0].at;
    rig.answer(ACK, USUAL);
    rig.run(requested + SECOND * 999 - rig.now);
    assert_eq!((rig.probes, rig.lease.is_some()), (3, true));
    rig.run(SECOND);
    assert_eq!(rig.lease, None);
}

#[test]
fn another_server_can_take_the_lease_over() {
    let mut rig = Rig::bound(USUAL);
    rig.run_until(875);
    let mut ack = message(ACK, USUAL);
    ack[248] = 2;
    assert!(rig.receive(ack));
    rig.run_until(1400);
    assert_eq!(rig.lease.unwrap().server(), Ipv4Addr::new(192, 0, 2, 2));
    assert_eq!(rig.sent.last().unwrap().packet[16..20], [192, 0, 2, 2]);
}

#[test]
fn the_servers_times_count_only_if_they_are_in_order() {
    for (t1, t2, renews, rebinds) in
        [(100, 200, 100, 200), (0, 0, 500, 875), (900, 200, 100, 200), (100, 1000, 100, 875)]
    {
        let times = [&[58, 4], &u32::to_be_bytes(t1)[..], &[59, 4], &u32::to_be_bytes(t2)];
        let mut rig = Rig::bound(&[USUAL, &times.concat()].concat());
        rig.run_until(999);
        for (name, seconds) in [("renew", renews), ("rebind", rebinds)] {
            let at = rig.sent.iter().find(|sent| sent.name() == name).unwrap().at;
            assert!((SECOND * seconds * 31 / 32..=SECOND * seconds).contains(&at), "{name} {at:?}");
        }
    }
}

#[test]
fn an_endless_lease_is_not_renewed() {
    let mut rig = Rig::bound(&[51, 4, 255, 255, 255, 255]);
    rig.run_until(1_000_000_000);
    assert_eq!((rig.network().as_deref(), rig.sent.len()), (Some("192.0.2.50/24"), 0));
}

#[test]
fn a_refusal_takes_the_address_away_and_repeated_ones_slow_the_client() {
    let mut rig = Rig::bound(USUAL);
    rig.run_until(500);
    for pause in [1, 2, 4, 8, 16, 32, 64, 64] {
        rig.answer(NAK, &[]);
        assert_eq!(rig.lease, None);
        rig.sent.clear();
        rig.run(SECOND * pause - SECOND / 100);
        assert!(rig.sent.is_empty());
        rig.run(SECOND / 100);
        rig.answer(OFFER, USUAL);
        assert_eq!(rig.names(), ["discover", "select"]);
    }
}

#[test]
fn an_extension_for_another_address_replaces_ours_after_probes() {
    let mut rig = Rig::bound(USUAL);
    rig.run_until(500);
    let mut ack = message(ACK, USUAL);
    ack[19] = 51;
    assert!(rig.receive(ack));
    assert_eq!(rig.lease, None);
    rig.run(SECOND);
    assert_eq!((rig.network().as_deref(), rig.probes), (Some("192.0.2.51/24"), 6));
}

#[test]
fn an_address_in_use_is_declined_and_the_client_waits_10_s() {
    for answered_after in [Duration::ZERO, SECOND] {
        let mut rig = Rig::new();
        rig.answer(OFFER, USUAL);
        rig.answer(ACK, USUAL);
        rig.run(answered_after);
        rig.hear(Seen::Reply);
        assert_eq!((rig.lease, rig.sent[2].option(50)), (None, Some(&OURS[..])));
        rig.run(SECOND * 9);
        assert_eq!(rig.names(), ["discover", "select", "decline"]);
        rig.run(SECOND);
        assert_eq!(rig.names(), ["discover"]);
    }
}

#[test]
fn a_later_rival_takes_nothing_away() {
    let mut rig = Rig::bound(USUAL);
    rig.run_until(10);
    rig.hear(Seen::Reply);
    assert!(rig.lease.is_some() && rig.sent.is_empty());
}

#[test]
fn a_lease_is_verified_on_a_new_link_and_kept_unless_it_is_refused() {
    for (answer, sent, is_kept) in [(None, 4, true), (Some(ACK), 1, true), (Some(NAK), 1, false)] {
        let mut rig = Rig::bound(USUAL);
        rig.set_link(false);
        rig.run_until(100);
        assert!(rig.lease.is_some() && rig.sent.is_empty());
        rig.set_link(true);
        answer.into_iter().for_each(|kind| rig.answer(kind, USUAL));
        rig.run_until(400);
        assert_eq!(rig.names().iter().filter(|&&name| name == "reboot").count(), sent);
        assert_eq!(rig.lease.is_some(), is_kept);
    }
}

#[test]
fn a_lease_expires_without_a_link() {
    let mut rig = Rig::bound(USUAL);
    rig.set_link(false);
    rig.run_until(1000);
    assert_eq!((rig.lease, rig.sent.len(), rig.client.deadline()), (None, 0, None));
    rig.set_link(true);
    assert_eq!(rig.names(), ["discover"]);
}

#[test]
fn replies_for_others_are_left_alone() {
    let mut rig = Rig::new();
    let mut other_transaction = message(OFFER, USUAL);
    other_transaction[7] = 1;
    assert!(!rig.receive(other_transaction));
    assert!(!rig.receive(message(OFFER, &[USUAL, &[61, 2, 0, 7]].concat())));
    assert_eq!(rig.names(), ["discover"]);

    rig.answer(OFFER, USUAL);
    for kind in [ACK, NAK] {
        let mut other_server = message(kind, USUAL);
        other_server[248] = 2;
        rig.receive(other_server);
    }
    rig.run_until(6);
    assert_eq!((rig.probes, rig.names()), (0, vec!["select"; 2]));
}

#[test]
fn an_offer_that_cannot_work_is_ignored() {
    let damages: [(usize, &[u8]); 7] = [
        (16, &[0; 4]),
        (16, &[224]),
        (19, &[255]),
        (245, &[255; 4]),
        (251, &[255, 0, 255, 0]),
        (251, &[0; 4]),
        (265, &[0, 9]),
    ];
    for (offset, bytes) in damages {
        let mut rig = Rig::new();
        let mut offer = message(OFFER, USUAL);
        offer[offset..][..bytes.len()].copy_from_slice(bytes);
        assert!(rig.receive(offer));
        assert_eq!(rig.names(), ["discover"], "{bytes:?} at {offset}");
    }
}

#[test]
fn a_router_on_another_network_is_left_out() {
    let rig = Rig::bound(&[&[3, 4, 198, 51, 100, 1], USUAL].concat());
    assert_eq!(rig.lease.unwrap().router(), None);
}

#[test]
fn options_are_read_from_overloaded_fields() {
    let mut offer = message(OFFER, &[52, 1, 3]);
    offer[44..50].copy_from_slice(&USUAL[..6]);
    offer[108..120].copy_from_slice(&USUAL[6..]);
    assert_eq!(Reply::parse(&in_udp(&offer)), Reply::parse(&in_udp(&message(OFFER, USUAL))));
    assert!(Reply::parse(&in_udp(&offer)).is_some());
}
