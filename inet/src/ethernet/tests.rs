//! Hosts on a wire of their own, in virtual time.

use crate::ethernet::IpConfigExt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::IcmpEchoHeader;
use ferrib_fuzz as fuzz;

use super::IpConfig;
use super::frame::{Frame, Mac, Message};
use super::{Host, Result, Route};
use crate::echo::Echo;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

const fn mac(number: u8) -> Mac {
    [2, 0, 0, 0, 0, number]
}

fn config(address: &str, prefix_len: u8) -> IpConfig {
    IpConfig::new().address(ip(address), prefix_len)
}

struct Wire {
    hosts: Vec<Host>,
    now: Instant,
    frames: Vec<Vec<u8>>,
}

impl Wire {
    fn new(configs: impl IntoIterator<Item = IpConfig>) -> Self {
        let mut wire = Self { hosts: Vec::new(), now: Instant::now(), frames: Vec::new() };
        configs.into_iter().for_each(|config| wire.plug(config));
        wire.frames.clear();
        wire
    }

    /// Host `n` has `mac(n)`.
    fn plug(&mut self, config: IpConfig) {
        let number = self.hosts.len() as u8;
        let mut host = Host::new(mac(number), format!("fe80::{number}:1").parse().unwrap(), config);
        host.set_link(true, self.now);
        self.hosts.push(host);
        self.settle();
    }

    fn carry(&mut self, bytes: Vec<u8>) {
        if let Some(frame) = Frame::parse(&bytes) {
            for (number, host) in (0..).zip(&mut self.hosts) {
                if frame.destination == mac(number) || host.groups().contains(&frame.destination) {
                    host.receive(frame.clone(), self.now);
                }
            }
        }
        self.frames.push(bytes);
    }

    fn settle(&mut self) {
        loop {
            let due = self.hosts.iter_mut().filter_map(|host| host.step(self.now)).min();
            match (self.hosts.iter_mut().find_map(Host::next_frame), due) {
                (Some(frame), _) => self.carry(frame.emit().unwrap()),
                (None, Some(due)) => self.now = due,
                (None, None) => return,
            }
        }
    }

    fn resolve(&mut self, host: usize, peer: &str) -> Result<Route> {
        self.hosts[host].resolve(ip(peer), None, self.now)?;
        self.settle();
        Ok(self.hosts[host].resolve(ip(peer), None, self.now)?.unwrap())
    }
}

fn dual(number: u8) -> IpConfig {
    config(&format!("192.0.2.{number}"), 24).address(ip(&format!("2001:db8::{number}")), 64)
}

#[test]
fn neighbours_are_found_from_the_address_that_suits() {
    let mut wire = Wire::new([dual(1).tos(104), dual(2)]);
    for (peer, source_index, owner) in
        [("192.0.2.2", 0, 1), ("2001:db8::2", 1, 1), ("fe80::1:1", 2, 1), ("192.0.2.1", 0, 0)]
    {
        let route = wire.resolve(0, peer).unwrap();
        assert_eq!(route.mac, mac(owner));
        assert_eq!((route.source_index, route.traffic_class), (source_index, 104));
    }
    let known = wire.hosts[1].resolve(ip("192.0.2.1"), None, wire.now).unwrap();
    assert_eq!(known.unwrap().mac, mac(0), "the asker is remembered");
}

#[test]
fn arp_has_the_bytes_of_rfc_826() {
    let mut wire = Wire::new([dual(1).vlan(5), dual(2).vlan(5)]);
    wire.resolve(0, "192.0.2.2").unwrap();
    let tag_and_types = [0x81, 0, 0, 5, 8, 6, 0, 1, 8, 0, 6, 4, 0];
    let (first, second) = ([192, 0, 2, 1], [192, 0, 2, 2]);
    let request =
        [&[0xff; 6][..], &mac(0), &tag_and_types, &[1], &mac(0), &first, &[0; 6], &second];
    let reply = [&mac(0)[..], &mac(1), &tag_and_types, &[2], &mac(1), &second, &mac(0), &first];
    assert_eq!(wire.frames, [request.concat(), reply.concat()]);
}

#[test]
fn groups_have_the_macs_of_rfcs_1112_and_2464() {
    let mut wire = Wire::new([dual(1)]);
    assert_eq!(wire.resolve(0, "239.129.2.3").unwrap().mac, [1, 0, 0x5e, 1, 2, 3]);
    assert_eq!(wire.resolve(0, "ff0e::1:203").unwrap().mac, [0x33, 0x33, 0, 1, 2, 3]);
    assert!(wire.hosts[0].groups().contains(&[0x33, 0x33, 0xff, 0, 0, 1]));
}

#[test]
fn other_networks_are_reached_through_the_gateway() {
    let routed = dual(1).gateway(ip("192.0.2.2")).gateway(ip("fe80::1:1"));
    let mut wire = Wire::new([routed, dual(2), dual(3).gateway(ip("192.0.2.9"))]);
    for (peer, source_index) in [("198.51.100.7", 0), ("2001:db8:1::7", 1)] {
        let route = wire.resolve(0, peer).unwrap();
        assert_eq!((route.mac, route.source_index), (mac(1), source_index));
    }
    let mut error = |host| wire.resolve(host, "198.51.100.7").unwrap_err().to_string();
    assert!(error(1).contains("gateway=ADDRESS"));
    assert!(error(2).contains("the gateway 192.0.2.9 does not answer ARP"));
}

#[test]
fn without_a_link_nobody_waits() {
    let mut wire = Wire::new([dual(1), dual(2)]);
    wire.hosts[0].set_link(false, wire.now);
    assert!(wire.resolve(0, "192.0.2.2").unwrap_err().to_string().contains("our link is down"));
}

#[test]
fn another_vlan_is_not_heard() {
    let mut wire = Wire::new([dual(1).vlan(5), dual(2).vlan(6), dual(3)]);
    assert!(wire.resolve(0, "192.0.2.2").is_err() && wire.resolve(0, "2001:db8::3").is_err());
}

#[test]
fn an_address_in_use_is_refused_and_its_owner_keeps_it() {
    for taken in [config("192.0.2.1", 24), config("2001:db8::1", 64)] {
        let wire = Wire::new([dual(1), taken]);
        let error = wire.hosts[1].is_ready().unwrap_err().to_string();
        assert!(error.contains("already in use, by 02:00:00:00:00:00"), "{error}");
        assert_eq!(wire.hosts[0].is_ready(), Ok(true));
    }
}

#[test]
fn a_late_answer_to_a_probe_counts_for_a_while() {
    for (delay, keeps) in [(1, false), (10, true)] {
        let mut wire = Wire::new([dual(1)]);
        wire.now += Duration::from_secs(delay);
        let message = Message::IsAt { target: ip("192.0.2.1"), asker: None, mac: mac(9) };
        wire.carry(
            Frame { source: mac(9), destination: mac(0), vlan: None, message }.emit().unwrap(),
        );
        assert_eq!(wire.hosts[0].is_ready().is_ok(), keeps);
    }
}

#[test]
fn a_new_owner_corrects_its_neighbours() {
    let mut wire = Wire::new([dual(1), dual(2)]);
    let macs = |wire: &mut Wire| {
        ["192.0.2.2", "2001:db8::2"].map(|peer| wire.resolve(0, peer).unwrap().mac)
    };
    assert_eq!(macs(&mut wire), [mac(1); 2]);
    wire.hosts[1].set_link(false, wire.now);
    wire.plug(dual(2));
    assert_eq!(macs(&mut wire), [mac(2); 2]);
}

fn echo(is_reply: bool, from: &str, to: &str) -> Frame {
    let (header, data) = (IcmpEchoHeader { id: 7, seq: 9 }, vec![0x5a; 101]);
    let message = Message::Echo(Echo { is_reply, from: ip(from), to: ip(to), header, data });
    let (source, destination) = if is_reply { (mac(0), mac(9)) } else { (mac(9), mac(0)) };
    Frame { source, destination, vlan: None, message }
}

#[test]
fn an_intact_echo_request_is_answered_wherever_it_comes_from() {
    for (own, other) in [("192.0.2.1", "198.51.100.7"), ("2001:db8::1", "2001:db8:1::7")] {
        let (mut wire, request) = (Wire::new([dual(1)]), echo(false, other, own).emit().unwrap());
        let mut damaged = request.clone();
        damaged[70] ^= 1;
        [damaged, request].into_iter().for_each(|bytes| wire.carry(bytes));
        wire.settle();
        assert_eq!(wire.frames[2..], [echo(true, own, other).emit().unwrap()]);
    }
}

/// Gives a host one frame, which must cost it at most one answer, and none of its addresses.
fn fuzz_frame(input: &[u8]) {
    let Some(frame) = Frame::parse(input) else { return };
    fuzz::reached(match frame.message {
        Message::WhoHas { target: IpAddr::V4(_), .. } => "ARP request",
        Message::IsAt { target: IpAddr::V4(_), .. } => "ARP reply",
        Message::WhoHas { .. } => "solicitation",
        Message::IsAt { .. } => "advertisement",
        Message::Echo(Echo { .. }) => "echo",
    });
    if let Some(again) = frame.emit().as_deref().and_then(Frame::parse) {
        assert_eq!(again.emit(), frame.emit());
    }
    let mut wire = Wire::new([dual(1)]);
    wire.now += Duration::from_secs(10);
    wire.hosts[0].receive(frame, wire.now);
    let answers = Vec::from_iter(std::iter::from_fn(|| wire.hosts[0].next_frame()));
    assert!(answers.len() <= 1 && wire.hosts[0].is_ready() == Ok(true));
    for answer in answers {
        fuzz::reached("answered");
        assert!(answer.emit().is_some_and(|bytes| bytes.len() <= input.len().max(60) + 8));
    }
}

#[test]
fn fuzzed_frames_get_at_most_one_small_answer() {
    let mut wire = Wire::new([dual(2)]);
    wire.plug(dual(1));
    assert!(["192.0.2.1", "2001:db8::1"].iter().all(|peer| wire.resolve(0, peer).is_ok()));
    let mut samples = wire.frames;
    let mut ping = echo(false, "192.0.2.9", "192.0.2.1");
    samples.extend(
        [ping.emit(), echo(false, "2001:db8::9", "2001:db8::1").emit()].map(Option::unwrap),
    );
    ping.vlan = Some(5);
    samples.extend(ping.emit());
    let paths = ["ARP request", "ARP reply", "solicitation", "advertisement", "echo", "answered"];
    fuzz::run(fuzz_frame, &samples, 5000, &paths);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (config, complaint) in [
        (config("192.0.2.1", 33), "cannot have 33 bits"),
        (config("224.0.0.1", 24), "cannot be a port's address"),
        (config("192.0.2.255", 24), "cannot be a port's address"),
        (dual(1).address(ip("::ffff:192.0.2.1"), 24), "given twice"),
        (dual(1).gateway(ip("198.51.100.1")), "none of the port's networks"),
        (dual(1).gateway(ip("192.0.2.2")).gateway(ip("192.0.2.3")), "second gateway"),
        (dual(1).vlan(4095), "from 1 to 4094"),
    ] {
        assert!(config.check().unwrap_err().to_string().contains(complaint), "{config:?}");
    }
    assert_eq!(config("192.0.2.255", 31).address(ip("2001:db8::1"), 0).check(), Ok(()));
}
