//! Checks the formats against samples from sg3_utils, rdma-core and a session between two Linuxes.

use std::fs::{self, File};
use std::path::PathBuf;

use ferrib_srp::TargetAddress;
use ferrib_srp::internal::iu::{
    Data, InitiatorIu, LoginAccept, LoginFormat, LoginRequest, TargetIu,
};
use ferrib_srp::internal::{BlockLimits, lun_bytes, parse_identifiers, parse_lun_list};
use ferrib_srp::scsi::{Inquiry, Lun, Sense, SenseKey};
use ferrib_wire::packet::{self, LinkLayer, Opcode, Operation, Packet, Transport};
use pcap_file::pcap::PcapReader;

fn sample(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("FERRIB_SAMPLES").expect("FERRIB_SAMPLES names the samples"))
        .join(name)
}

fn hex(name: &str) -> Vec<u8> {
    let text = fs::read_to_string(sample(&format!("scsi/{name}.hex"))).unwrap();
    let words = text.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
    words.map(|word| u8::from_str_radix(word, 16).unwrap()).collect()
}

#[test]
fn sense_is_read_in_both_formats() {
    let summary = |name| Sense::parse(&hex(name)).map(|it| (it.key(), it.code(), it.information()));
    assert_eq!(summary("fixed_sense"), Some((SenseKey::MEDIUM_ERROR, (0x11, 0), Some(0x1234))));
    assert_eq!(
        summary("descriptor_sense"),
        Some((SenseKey::RECOVERED_ERROR, (3, 2), Some(0x1122_3344_5566_77bb)))
    );
}

#[test]
fn inquiry_data_and_pages_are_read() {
    let inquiry = Inquiry::parse(&hex("inq_standard")).unwrap();
    assert_eq!(
        [inquiry.vendor(), inquiry.product(), inquiry.revision()],
        ["Linux", "scsi_debug", "0191"]
    );
    assert_eq!(parse_identifiers(&hex("vpd_dev_id"))[0].to_string(), "naa.5000c5003011cb2b");

    let all = hex("vpd_sdeb");
    let next = |page: &&[u8]| {
        page.get(4 + usize::from(u16::from_be_bytes([page[2], page[3]]))..)
            .filter(|rest| !rest.is_empty())
            .map(<[u8]>::len)
    };
    let pages: Vec<&[u8]> =
        std::iter::successors(Some(&all[..]), |page| next(page).map(|len| &all[all.len() - len..]))
            .collect();
    let name = pages.iter().find_map(|page| parse_identifiers(page).into_iter().next()).unwrap();
    let limits = pages.iter().find_map(|page| BlockLimits::parse(page)).unwrap();
    assert_eq!(
        (name.to_string().as_str(), limits.max_transfer(), limits.max_unmap()),
        ("naa.33333330000007d0", Some(0x4000), None)
    );
}

#[test]
fn luns_of_every_addressing_method_keep_their_bytes() {
    let list = hex("luns_wlun");
    let luns = parse_lun_list(&list).unwrap();
    assert_eq!((luns.len(), luns[0], luns[2]), (8, Lun(1), Lun(0xc101)));
    assert_eq!(luns.iter().flat_map(|&lun| lun_bytes(lun)).collect::<Vec<_>>(), list[8..]);
}

#[test]
fn target_strings_print_as_ibsrpdm_printed_them() {
    let text = fs::read_to_string(sample("srp/target-strings.txt")).unwrap();
    assert_eq!(text.lines().count(), 3);
    for line in text.lines() {
        assert_eq!(line.parse::<TargetAddress>().unwrap().to_string(), line.to_lowercase());
    }
}

/// The payloads of the capture's packets that have `opcode`.
fn payloads(transport: Transport) -> Vec<Vec<u8>> {
    let mut reader =
        PcapReader::new(File::open(sample("captures/linux-rxe-srp.pcap")).unwrap()).unwrap();
    let mut payloads = Vec::new();
    while let Some(record) = reader.next_raw_packet() {
        let frame = record.unwrap().data;
        let Ok(body) = packet::verify(LinkLayer::Ethernet, &frame) else { continue };
        let packet = Packet::parse(LinkLayer::Ethernet, body).unwrap();
        let sends =
            [Operation::SendOnly, Operation::SendFirst, Operation::SendMiddle, Operation::SendLast];
        match sends.iter().position(|send| packet.bth.opcode() == Opcode::new(transport, *send)) {
            Some(0 | 1) => payloads.push(packet.payload.to_vec()),
            Some(_) => payloads.last_mut().unwrap().extend(packet.payload),
            None => {}
        }
    }
    payloads
}

#[test]
fn the_login_of_linux_is_emitted_byte_for_byte() {
    let mads = payloads(Transport::Ud);
    let private_data = |attribute: u8, len: usize| {
        &mads.iter().find(|mad| mad[17] == attribute).unwrap()[256 - len..]
    };
    let (request, reply) = (private_data(0x10, 56), private_data(0x13, 196));
    let login = LoginRequest::parse(request, LoginFormat::RdmaCm).unwrap();
    assert_eq!((login.max_iu_len, login.immediate_offset), (8260, Some(68)));
    assert_eq!(login.initiator.to_string(), "0x0000000000000001505400fffe000002");
    assert_eq!(login.emit(LoginFormat::RdmaCm), request);
    let accept = LoginAccept::parse(reply).unwrap();
    assert_eq!(
        (accept.credits, accept.max_initiator_iu_len, accept.immediate_data),
        (128, 8276, true)
    );
    assert_eq!(accept.emit(), reply[..52]);
}

#[test]
fn the_commands_and_responses_of_linux_are_emitted_byte_for_byte() {
    let (mut commands, mut immediate, mut responses, mut bytes) = (0, 0, 0, [0; 8276]);
    for payload in payloads(Transport::Rc) {
        let len = if let Ok(iu) = TargetIu::parse(&payload) {
            responses += 1;
            iu.emit(&mut bytes)
        } else {
            let InitiatorIu::Command(command) = InitiatorIu::parse(&payload, Some(68)).unwrap()
            else {
                panic!("no command")
            };
            commands += 1;
            let len = command.emit(&mut bytes);
            if let Data::Immediate { .. } = command.data {
                immediate += 1;
                // Linux leaves whatever was there before in the gap ahead of the data.
                bytes[52..68].copy_from_slice(&payload[52..68]);
            }
            len
        };
        assert_eq!(bytes[..len], payload);
    }
    assert!(
        commands > 20 && immediate > 0 && responses == commands,
        "{commands} {immediate} {responses}"
    );
}
