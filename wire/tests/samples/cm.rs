//! CM messages of real adapters and of Linux.

use std::collections::BTreeMap;

use ferrib_wire::internal::cm::{IpHeader, Message, PortSpace, Reply, Request, Transport};
use ferrib_wire::mad::{Class, Mad};
use ferrib_wire::packet::Packet;
use ferrib_wire::{Psn, Qpn};

const CAPTURES: [(&str, usize); 5] = [
    ("wireshark-sample-infiniband", 3),
    ("rocev2-cm-send", 1),
    ("rocev2-cm-write", 1),
    ("linux-rxe-rping", 1),
    ("linux-rxe-srp", 1),
];

fn mads(name: &str) -> Vec<Mad> {
    let (layer, frames) = crate::capture(name);
    let packets = frames.iter().map(|frame| Packet::parse(layer, frame).unwrap());
    let mads = packets.filter(|packet| packet.bth.dest_qp() == Qpn::GSI);
    mads.map(|packet| Mad::parse(packet.payload).unwrap())
        .filter(|m| m.class() == Class::CM)
        .collect()
}

/// Each REQ with its REP.
fn handshakes(name: &str) -> Vec<(Request, Reply)> {
    let (mut requests, mut pairs) = (BTreeMap::new(), Vec::new());
    for mad in mads(name) {
        match Message::parse(&mad).unwrap() {
            Message::Request(request) => _ = requests.insert(request.local_id(), request),
            Message::Reply(reply) => pairs.push((requests[&reply.remote_id()], reply)),
            _ => {}
        }
    }
    pairs
}

/// The PSN of every packet to a QP.
fn psns_to(name: &str, qpn: Qpn) -> Vec<Psn> {
    let (layer, frames) = crate::capture(name);
    let packets = frames.iter().map(|frame| Packet::parse(layer, frame).unwrap());
    let requests = packets.filter(|it| it.bth.dest_qp() == qpn && it.extensions.aeth.is_none());
    requests.map(|packet| packet.bth.psn()).collect()
}

#[test]
fn every_message_is_emitted_as_it_came() {
    for (name, connections) in CAPTURES {
        assert!(handshakes(name).len() >= connections, "{name}");
        for mad in mads(name) {
            let ours = Message::parse(&mad).unwrap().to_mad(mad.transaction_id());
            assert_eq!(ours.with_modifier(mad.modifier()).emit(), mad.emit(), "{name}");
        }
    }
}

#[test]
fn a_starting_psn_is_what_its_sender_first_receives() {
    let mut seen = [0, 0];
    // Soft-RoCE gives both ends the same QP number, so its captures cannot tell the two apart.
    for (name, _) in &CAPTURES[..3] {
        for (request, reply) in handshakes(name) {
            let ends =
                [(request.qpn(), request.starting_psn()), (reply.qpn(), reply.starting_psn())];
            for (count, (qpn, psn)) in seen.iter_mut().zip(ends) {
                if let Some(first) = psns_to(name, qpn).first() {
                    assert_eq!(*first, psn, "{name}, QP {qpn}");
                    *count += 1;
                }
            }
        }
    }
    assert!(seen[0] >= 1 && seen[1] >= 4, "{seen:?}");
}

#[test]
fn the_ip_header_names_the_addresses_of_the_path() {
    for (name, _) in &CAPTURES[1..] {
        let (request, _) = handshakes(name)[0];
        let data = request.private_data();
        let (header, rest) = IpHeader::parse(&data).unwrap();
        assert_eq!(header.source().ip(), request.primary().local_gid().to_ip(), "{name}");
        assert_eq!(header.destination(), request.primary().remote_gid().to_ip(), "{name}");
        assert_eq!((&header.emit()[..], rest.len()), (&data[..36], 56), "{name}");
        assert_eq!(PortSpace::split(request.service_id()).unwrap().0, PortSpace::TCP, "{name}");
    }
}

/// The values are those of Linux's `cma.c` and of `rping.c`.
#[test]
fn the_fields_of_rping_read_as_linux_wrote_them() {
    let (request, reply) = handshakes("linux-rxe-rping")[0];
    let timeouts = [request.remote_response_timeout(), request.local_response_timeout()];
    assert_eq!(timeouts.map(|timeout| timeout.get()), [20, 20]);
    assert_eq!((request.max_cm_retries(), request.retry_count()), (15, 7));
    assert_eq!((request.responder_resources(), request.initiator_depth()), (1, 1));
    assert_eq!((reply.responder_resources(), reply.initiator_depth()), (1, 1));
    assert_eq!((request.transport(), request.pkey().get()), (Transport::RC, 0xffff));
    assert_eq!(request.mtu().map(|mtu| mtu.bytes()), Some(1024));
    let path = request.primary();
    assert_eq!(
        (path.hop_limit(), path.subnet_local(), path.local_lid().get()),
        (64, false, 0xffff)
    );
}
