//! Fuzzes what an interface reads of frames, of IP packets and of text.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::{Ipv4Header, PacketBuilder};
use ferrib_fuzz::{reached, run};
use ferrib_inet::neighbours::Lookup;
use ferrib_wire::{Gid, Guid, Qpn};

use crate::address::{header, split_header};
use crate::ip::Addresses;
use crate::network::{NextHop, Routes};
use crate::resolution::{Message, Resolution};
use crate::{LinkAddress, Network, oversize};

fn networks(host: u8) -> [Network; 2] {
    [format!("192.0.2.{host}/24"), format!("2001:db8::{host}/64")].map(|it| it.parse().unwrap())
}

fn link(host: u8) -> LinkAddress {
    LinkAddress { gid: Gid::link_local(Guid(host.into())), qpn: Qpn::new(0x48), connected: true }
}

/// An interface that is looking for `peer`.
fn interface(host: u8, peer: u8, now: Instant) -> Resolution {
    let routes = Routes { networks: networks(host).map(|it| it.0).into(), gateways: vec![] };
    let mut interface = Resolution::new(link(host), routes, true, now);
    networks(peer).iter().for_each(|it| _ = interface.lookup(it.address(), now));
    interface
}

fn sent(interface: &mut Resolution, now: Instant) -> Vec<(NextHop, Message)> {
    std::iter::from_fn(|| interface.poll(now)).collect()
}

/// Makes the checksum of an ICMPv6 packet right, so that its damage is looked at.
fn mend_checksum(packet: &mut [u8]) {
    if let Some(bytes @ [_, _, _, _, ..]) = packet.get_mut(40..) {
        bytes[2..4].fill(0);
        let [high, low] = (bytes.len() as u16).to_be_bytes();
        let sum = etherparse::checksum::Sum16BitWords::new().add_4bytes([high, low, 0, 58]);
        let sum = sum.add_slice(&packet[8..]).ones_complement();
        packet[42..44].copy_from_slice(&sum.to_ne_bytes());
    }
}

/// A frame gets at most one answer, which is sound and speaks only for our own addresses. No group
/// becomes a neighbour.
fn frame_target(frame: &[u8]) {
    let Some((kind, packet)) = split_header(frame) else { return };
    let mut packet = packet.to_vec();
    if kind == etherparse::EtherType::IPV6 {
        mend_checksum(&mut packet);
    }
    let Some(message) = Message::parse(kind, &packet) else { return };
    let now = Instant::now();
    let mut ours = interface(1, 2, now);
    sent(&mut ours, now);
    ours.receive(message, (frame[3] & 1 == 0).then(|| link(2)), now);
    let answers = sent(&mut ours, now);
    assert!(answers.len() <= 1);
    for (_, answer) in answers {
        reached(if answer.target.is_ipv4() { "ARP" } else { "ND" });
        assert!(networks(1).iter().any(|it| it.address() == answer.target));
        let (kind, packet) = answer.emit(None).unwrap();
        assert_eq!(Message::parse(kind, &packet), Some(answer));
    }
    for address in [message.target, message.asker] {
        if let Lookup::Found(link) = ours.lookup(address, now) {
            reached("learnt");
            assert!(!link.gid.is_multicast() && link.qpn > Qpn::GSI && link.qpn != Qpn::MULTICAST);
        }
    }
    (1..10).for_each(|minutes| _ = sent(&mut ours, now + Duration::from_secs(60) * minutes));
    assert_eq!(ours.deadline(), None);
}

#[test]
fn fuzz_arp_and_neighbour_discovery() {
    let now = Instant::now();
    let mut peer = interface(2, 1, now);
    sent(&mut interface(1, 2, now), now).into_iter().for_each(|it| peer.receive(it.1, None, now));
    let mut messages = sent(&mut peer, now);
    messages.extend(sent(&mut interface(2, 1, now), now));
    let frames = messages.iter().filter_map(|(_, message)| message.emit(None));
    let frames = frames.map(|(kind, packet)| [&header(kind)[..], &packet].concat());
    run(frame_target, &frames.collect::<Vec<_>>(), 10_000, &["ARP", "ND", "learnt"]);
}

/// Fragments fit and add up to the packet, and an error goes back to the packet's source.
fn packet_target(input: &[u8]) {
    let Some((&mtu, packet)) = input.split_first() else { return };
    let (Some(addresses), mtu) = (Addresses::of(packet), usize::from(mtu)) else { return };
    if let Some(fragments) = oversize::fragments(packet, mtu) {
        reached("fragments");
        let (whole, payload) = Ipv4Header::from_slice(packet).unwrap();
        let mut joined = Vec::new();
        for fragment in &fragments {
            let (part, data) = Ipv4Header::from_slice(fragment).unwrap();
            let offset = usize::from(part.fragment_offset.value() - whole.fragment_offset.value());
            assert!(fragment.len() <= mtu && fragment.len() == usize::from(part.total_len));
            assert_eq!(offset * 8, joined.len());
            joined.extend_from_slice(data);
        }
        assert_eq!(joined, payload[..whole.payload_len().unwrap().into()]);
    } else if let Some(error) = oversize::too_big(packet, mtu) {
        reached("error");
        assert!(error.len() <= 1280);
        assert_eq!(Addresses::of(&error).unwrap().destination, addresses.source);
    }
}

#[test]
fn fuzz_packets_that_are_too_long() {
    let [mut v4, mut v6] = [vec![68], vec![68]];
    PacketBuilder::ipv4([1; 4], [2; 4], 64).udp(1, 2).write(&mut v4, &[7; 200]).unwrap();
    PacketBuilder::ipv6([1; 16], [2; 16], 64).udp(1, 2).write(&mut v6, &[7; 200]).unwrap();
    let mut may_fragment = v4.clone();
    may_fragment[1 + 6] = 0;
    run(packet_target, &[v4, v6, may_fragment], 10_000, &["fragments", "error"]);
}

/// What is accepted prints as it parses, and is its own neighbour.
fn network_target(input: &[u8]) {
    let Ok(network) = String::from_utf8_lossy(input).parse::<Network>() else { return };
    reached("network");
    assert_eq!(network.to_string().parse::<Network>().unwrap(), network);
    let address: IpAddr = network.address();
    let routes = Routes { networks: vec![network.0], gateways: vec![] };
    assert!(routes.is_on_link(address));
    assert_eq!(routes.next_hop(address), NextHop::Neighbour(address));
}

#[test]
fn fuzz_networks() {
    let samples =
        ["192.0.2.1/24", "10.0.0.255/31", "1.2.3.4/0", "fe80::1/128", "::ffff:1.2.3.4/32"];
    run(network_target, &samples, 10_000, &["network"]);
}
