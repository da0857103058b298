//! Fuzz targets for this crate's parsers.

use ferrib_fuzz::{reached, run};

use crate::internal::cm::{self, IpHeader, Message, PortSpace};
use crate::internal::rmpp::is_rmpp;
use crate::internal::{
    ComponentMask, DirectedRoute, GuidInfoRecord, Hop, InformInfoRecord, LinearForwardingRecord,
    MulticastForwardingRecord, PKeyTableRecord, SlToVlTable, SmInfoRecord, SwitchInfoRecord,
    VlArbitrationTable, escape, rmpp,
};
use crate::mad::sa::{self, Query};
use crate::mad::smp::{self};
use crate::mad::{self, Attribute, Class, Mad, Method, Status, perf};
use crate::packet::{self, LinkLayer, Packet};
use crate::{Gid, Guid};

fn printable(text: &str) -> bool {
    text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

fn packet(input: &[u8]) {
    for layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        if let Ok(body) = packet::verify(layer, input) {
            reached("verified");
            assert!(input.starts_with(body));
        }
        let mut sealed = input.to_vec();
        let sealing = packet::seal(layer, &mut sealed);
        assert!(sealing.is_ok() || sealed == input);
        let Ok(parsed) = Packet::parse(layer, input) else { continue };
        reached(if layer == LinkLayer::Ethernet { "RoCE" } else { "InfiniBand" });
        let body = packet::verify(layer, &sealed).unwrap();
        assert_eq!(Packet::parse(layer, body), Ok(parsed));

        let emitted = parsed.to_vec();
        let again = Packet::parse(layer, &emitted).unwrap();
        assert_eq!((again.extensions, again.payload), (parsed.extensions, parsed.payload));
        assert_eq!(again.to_vec(), emitted);
    }
}

#[test]
fn packets_that_parse_survive_sealing_and_emitting() {
    let routes = packet::tests::routes();
    let samples = routes.map(|(layer, route)| packet::tests::sealed_write(layer, route));
    run(packet, &samples, 5000, &["verified", "RoCE", "InfiniBand"]);
}

fn mad(input: &[u8]) {
    let Ok(mad) = Mad::parse(input) else { return assert!(input.len() < Mad::SIZE) };
    assert_eq!(mad.emit(), input[..Mad::SIZE]);
    assert_eq!(mad.with_data(mad.data()), mad);
    assert!(printable(&format!("{mad:?} {}", mad.status())));
    let response = mad.response(Status::BUSY);
    assert!(response.method().is_response());
    assert_eq!((response.status(), response.data()), (Status::BUSY, mad.data()));

    if is_rmpp(&mad) {
        reached("RMPP");
        assert_eq!(mad.rmpp().emit(), input[24..rmpp::Header::END]);
        assert!(printable(&format!("{:?}", mad.rmpp())));
    }
    // However it is routed, a directed SMP cannot be forwarded for ever.
    let mut smp = mad;
    let hops = (0..100).take_while(|_| matches!(smp.route_incoming(1, true), Hop::Port(_)));
    match hops.count() {
        0 => {}
        1..=64 => reached("forwarded"),
        _ => panic!("the SMP is still on its way"),
    }
    assert!(matches!({ mad }.route_incoming(1, false), Hop::Local | Hop::Discard));
    assert!(!matches!({ mad }.route_outgoing(false), Hop::Lid(_)));
}

#[test]
fn mads_lose_nothing_and_directed_routes_end() {
    let directed = *Mad::request::<smp::NodeInfo>(Class::SMP_DIRECTED, Method::GET)
        .set_route(&[1, 2, 3])
        .set_hop_pointer(1);
    let table = Query::<sa::PathRecord>::new().to_mad(Method::GET_TABLE_RESPONSE);
    let table = table.with_rmpp(rmpp::Header::of_kind(rmpp::Kind::DATA).with_segment(1));
    let ping = Mad::with_header(Class::PING, Method::GET, 0);
    let samples = [directed, directed.response(Status::OK), table, ping];
    run(mad, &samples.map(|mad| mad.emit()), 3000, &["RMPP", "forwarded"]);
}

fn read_as<A: Attribute + PartialEq>(mad: &Mad) {
    let attribute: A = mad.attribute();
    assert!(printable(&format!("{attribute:?}")));
    assert_eq!(mad.with_attribute(&attribute).attribute::<A>(), attribute);

    let query = Query::<A>::from_mad(mad);
    assert!(query.matches(&attribute));
    assert_eq!(Query::from_mad(&query.to_mad(Method::GET)), query);
    if !query.matches(&A::default()) {
        reached("selective");
        assert!(query.without(u64::MAX).matches(&A::default()));
    }
}

fn attribute(input: &[u8]) {
    let Some((&choice, rest)) = input.split_first() else { return };
    let mad = <Mad as mad::Record>::from_prefix(rest);
    ATTRIBUTES[usize::from(choice) % ATTRIBUTES.len()](&mad);
    assert!(mad.attribute::<smp::PortInfo>().rate().mbps().is_some());
    let path: sa::PathRecord = mad.attribute();
    assert!(path.packet_life().duration().as_secs() < 9000);
}

/// The SA's records embed the other attributes of subnet management.
const ATTRIBUTES: [fn(&Mad); 19] = [
    read_as::<sa::PathRecord>,
    read_as::<sa::McMemberRecord>,
    read_as::<sa::ServiceRecord>,
    read_as::<sa::NodeRecord>,
    read_as::<sa::PortInfoRecord>,
    read_as::<SwitchInfoRecord>,
    read_as::<LinearForwardingRecord>,
    read_as::<MulticastForwardingRecord>,
    read_as::<SmInfoRecord>,
    read_as::<sa::LinkRecord>,
    read_as::<GuidInfoRecord>,
    read_as::<PKeyTableRecord>,
    read_as::<InformInfoRecord>,
    read_as::<SlToVlTable>,
    read_as::<VlArbitrationTable>,
    read_as::<mad::ClassPortInfo>,
    read_as::<mad::Notice>,
    read_as::<perf::PortCounters>,
    read_as::<perf::PortCountersExtended>,
];

#[test]
fn every_record_prints_safely_and_matches_its_own_query() {
    let mad = Mad::with_header(Class::SA, Method::GET, 0).with_component_mask(0x5555_5555);
    let mad = mad.with_data(&[b'a'; 200]).emit();
    let samples: Vec<_> = (0..ATTRIBUTES.len() as u8).map(|n| [&[n], &mad[..]].concat()).collect();
    run(attribute, &samples, 2000, &["selective"]);
}

fn cm_message(input: &[u8]) {
    let Ok(mad) = Mad::parse(input) else { return };
    let Ok(message) = Message::parse(&mad) else { return };
    reached(message.name());
    assert!(!format!("{message} {message:?}").contains(char::is_control));
    let emitted = message.to_mad(mad.transaction_id());
    assert_eq!((emitted.data(), Message::parse(&emitted)), (mad.data(), Ok(message)));
    if let Message::Request(request) = message
        && let Ok((header, rest)) = IpHeader::parse(&request.private_data())
    {
        reached("IP header");
        assert_eq!(rest, &request.private_data()[IpHeader::SIZE..]);
        assert_eq!(IpHeader::parse(&header.emit()), Ok((header, &[][..])));
    }
}

#[test]
fn cm_messages_that_parse_are_emitted_unchanged() {
    let header = IpHeader::new(([192, 0, 2, 1], 258).into(), [192, 0, 2, 2].into()).unwrap();
    let request = cm::Request::new().with_service_id(PortSpace::TCP.service_id(7174));
    let messages: [Message; 9] = [
        request.with_private_data(cm::padded(&header.emit()).unwrap()).into(),
        cm::Receipt::new().into(),
        cm::Reject::new().into(),
        cm::Reply::new().into(),
        cm::ReadyToUse::new().into(),
        cm::DisconnectRequest::new().into(),
        cm::DisconnectReply::new().into(),
        cm::SidrRequest::new().with_service_id(PortSpace::UDP.service_id(7174)).into(),
        cm::SidrReply::new().into(),
    ];
    let paths = [&messages.map(|message| message.name())[..], &["IP header"]].concat();
    run(cm_message, &messages.map(|message| message.to_mad(1).emit()), 3000, &paths);
}

fn identity(input: &[u8]) {
    fn read_as<T>(text: &str, name: &'static str)
    where
        T: std::str::FromStr<Err = crate::ParseError> + ToString + PartialEq + std::fmt::Debug,
    {
        match text.parse::<T>() {
            Ok(value) => {
                reached(name);
                assert_eq!(value.to_string().parse(), Ok(value));
            }
            Err(error) => assert!(printable(&error.to_string())),
        }
    }
    assert!(printable(&escape(input)));
    read_as::<Guid>(&String::from_utf8_lossy(input), "GUID");
    read_as::<Gid>(&String::from_utf8_lossy(input), "GID");
}

#[test]
fn identities_that_parse_print_as_text_that_parses() {
    let gid = "0xfe800000000000000002c90300001679";
    // In its shortest form, this GID looks like a GUID.
    let short = "fe:80:0fe:63:fe:80:066:79";
    let samples = ["0x0002c90300001679", "0002:c903:0000:1679", "fe80::2:c903:0:1679", gid, short];
    run(identity, &samples, 5000, &["GUID", "GID"]);
}
