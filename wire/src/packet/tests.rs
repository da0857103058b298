use zerocopy::IntoBytes;

use super::*;
use crate::{Gid, Lid, PKey, Psn, Qpn};

pub(crate) fn routes() -> [(LinkLayer, Route); 5] {
    let lrh = Lrh::default().with_dlid(Lid(2)).with_slid(Lid(1));
    let grh = Grh::default().with_sgid(Gid([1; 16])).with_dgid(Gid([2; 16]));
    let (frame, udp) = (Frame::default(), Udp::default());
    let tagged = Frame { vlan: Some(VlanTag::default().with_id(7)), ..frame };
    [
        (LinkLayer::InfiniBand, Route::InfiniBand { lrh, grh: None }),
        (LinkLayer::InfiniBand, Route::InfiniBand { lrh, grh: Some(grh) }),
        (LinkLayer::Ethernet, Route::RoceV1 { frame, grh }),
        (LinkLayer::Ethernet, Route::RoceV2 { frame, ip: Ip::V4(Ipv4::default()), udp }),
        (LinkLayer::Ethernet, Route::RoceV2 { frame: tagged, ip: Ip::V6(grh), udp }),
    ]
}

pub(crate) fn sealed_write(layer: LinkLayer, route: Route) -> Vec<u8> {
    let opcode = Opcode::new(Transport::Rc, Operation::WriteOnlyImmediate);
    let mut packet = Packet::new(route, Bth::default().with_opcode(opcode), b"seven b");
    packet.extensions.reth = Some(Reth::default().with_address(1 << 40).with_length(7));
    packet.extensions.immediate = Some(ImmDt::default().with_value(9));
    let mut bytes = packet.to_vec();
    seal(layer, &mut bytes).unwrap();
    bytes
}

#[test]
fn fields_lie_where_linux_puts_them() {
    // `lrh_table` and `bth_table` in Linux's ud_header.c.
    let lrh = Lrh::default().with_vl(15).with_sl(1).with_next_header(2).with_dlid(Lid(0x1234));
    let lrh = lrh.with_packet_words(0x7ff).with_slid(Lid(0x5678));
    assert_eq!(lrh.as_bytes(), [0xf0, 0x12, 0x12, 0x34, 0x07, 0xff, 0x56, 0x78]);

    let bth = Bth::default().with_opcode(Opcode::UD_SEND).with_solicited(true).with_pad(3);
    let bth = bth.with_pkey(PKey(0x8001)).with_dest_qp(Qpn::new(0xabcdef));
    let bth = bth.with_ack_request(true).with_psn(Psn::new(0x010203));
    assert_eq!(bth.as_bytes(), [0x64, 0xb0, 0x80, 1, 0, 0xab, 0xcd, 0xef, 0x80, 1, 2, 3]);
}

#[test]
fn every_route_survives_emit_seal_verify_and_parse() {
    for (layer, route) in routes() {
        let bytes = sealed_write(layer, route);
        let body = verify(layer, &bytes).unwrap();
        let packet = Packet::parse(layer, body).unwrap();
        assert_eq!((packet.payload, packet.bth.pad()), (&b"seven b"[..], 1));
        assert_eq!(packet.extensions.reth.unwrap().address(), 1 << 40);
        assert_eq!(packet.extensions.immediate.unwrap().value(), 9);
        assert_eq!(packet.to_vec(), body);
    }
}

#[test]
fn any_flipped_bit_fails_an_infiniband_packet() {
    for (layer, route) in routes().into_iter().take(2) {
        let bytes = sealed_write(layer, route);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(verify(layer, &damaged).is_err(), "bit {bit}");
        }
    }
}

#[test]
fn the_icrc_ignores_what_routers_change() {
    let (layer, route) = routes()[3];
    let mut bytes = sealed_write(layer, route);
    let [tos, id, ttl] = [1, 4, 8].map(|offset| Ethernet::LEN + offset);
    bytes[tos] ^= 3;
    bytes[ttl] ^= 1;
    assert!(verify(layer, &bytes).is_ok());
    bytes[id] ^= 1;
    assert!(matches!(verify(layer, &bytes), Err(PacketError::Icrc { .. })));
}

#[test]
fn a_packet_cut_anywhere_is_an_error() {
    for (layer, route) in routes() {
        let bytes = sealed_write(layer, route);
        let body = verify(layer, &bytes).unwrap().len();
        for len in 0..bytes.len() {
            assert!(matches!(verify(layer, &bytes[..len]), Err(PacketError::Truncated(_))));
            assert_eq!(Packet::parse(layer, &bytes[..len]).is_ok(), len >= body);
        }
    }
}

#[test]
fn a_damaged_packet_that_parses_can_be_emitted_and_parsed_again() {
    for (layer, route) in routes() {
        let bytes = sealed_write(layer, route);
        for (at, value) in (0..bytes.len()).flat_map(|at| (0..=255).map(move |value| (at, value))) {
            let mut damaged = bytes.clone();
            damaged[at] = value;
            if let Ok(packet) = Packet::parse(layer, &damaged) {
                assert_eq!(Packet::parse(layer, &packet.to_vec()).unwrap().payload, packet.payload);
            }
        }
    }
}

#[test]
fn each_transport_has_only_its_own_operations() {
    let count = |transport| {
        let opcodes = (0..=255).map(Opcode::from_raw);
        opcodes.filter(|it| it.transport() == Some(transport) && it.operation().is_some()).count()
    };
    assert_eq!([Transport::Rc, Transport::Uc, Transport::Ud].map(count), [23, 12, 2]);
}
