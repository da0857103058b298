//! Enough of ARP and IP to recognise what IPoIB and Ethernet carry.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferrib::wire::Gid;
use ferrib::wire::packet::{Ethernet, Grh, Ipv4, Udp};
use zerocopy::FromBytes;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const ICMPV6: u8 = 58;

/// Describes what follows an IPoIB header, if these bytes start with one.
pub fn describe_ipoib(bytes: &[u8]) -> Option<String> {
    let (&[high, low, _, _], rest) = bytes.split_first_chunk()?;
    describe(u16::from_be_bytes([high, low]), rest)
}

pub struct Datagram<'a> {
    ends: [IpAddr; 2],
    pub protocol: u8,
    /// Empty in any fragment but the first.
    pub body: &'a [u8],
}

impl<'a> Datagram<'a> {
    pub fn parse(ether_type: u16, bytes: &'a [u8]) -> Option<Self> {
        match (ether_type, bytes.first()? >> 4) {
            (Ethernet::IPV4, 4) => {
                let (ip, _) = Ipv4::read_from_prefix(bytes).ok()?;
                let body = bytes.get(usize::from(ip.version_and_len() & 0xf) * 4..)?;
                let is_first = ip.fragment() & 0x1fff == 0;
                let ends = [ip.source(), ip.destination()].map(IpAddr::from);
                Some(Self {
                    ends,
                    protocol: ip.protocol(),
                    body: if is_first { body } else { &[] },
                })
            }
            (Ethernet::IPV6, 6) => {
                let (ip, body) = Grh::read_from_prefix(bytes).ok()?;
                let ends = [ip.sgid(), ip.dgid()].map(|address| Ipv6Addr::from(address.0).into());
                Some(Self { ends, protocol: ip.next_header(), body })
            }
            _ => None,
        }
    }
}

pub fn describe(ether_type: u16, bytes: &[u8]) -> Option<String> {
    match ether_type {
        Ethernet::ARP if bytes.first()? >> 4 == 0 => describe_arp(bytes),
        _ => Datagram::parse(ether_type, bytes).map(describe_datagram),
    }
}

fn describe_datagram(
    Datagram { ends: [source, destination], protocol, body }: Datagram<'_>,
) -> String {
    let what = match (protocol, body) {
        (TCP | Udp::PROTOCOL, &[a, b, c, d, ..]) => {
            let source = SocketAddr::new(source, u16::from_be_bytes([a, b]));
            let destination = SocketAddr::new(destination, u16::from_be_bytes([c, d]));
            let name = if protocol == TCP { "TCP" } else { "UDP" };
            return format!("{source} > {destination} {name}");
        }
        (ICMP, [8, ..]) => "ICMP echo request".into(),
        (ICMP, [0, ..]) => "ICMP echo reply".into(),
        (ICMP, [kind, code, ..]) => format!("ICMP type {kind} code {code}"),
        (ICMPV6, [128, ..]) => "ICMPv6 echo request".into(),
        (ICMPV6, [129, ..]) => "ICMPv6 echo reply".into(),
        (ICMPV6, [135, ..]) => "ICMPv6 neighbour solicitation".into(),
        (ICMPV6, [136, ..]) => "ICMPv6 neighbour advertisement".into(),
        (ICMPV6, [kind, code, ..]) => format!("ICMPv6 type {kind} code {code}"),
        _ => format!("IP protocol {protocol}"),
    };
    format!("{source} > {destination} {what}")
}

fn describe_arp(bytes: &[u8]) -> Option<String> {
    let (&[_, _, 0x08, 0x00, len, 4, 0, operation], rest) = bytes.split_first_chunk()? else {
        return None;
    };
    let (hardware, rest) = rest.split_at_checked(len.into())?;
    let (&sender, rest) = rest.split_first_chunk::<4>()?;
    let &target = rest.get(len.into()..)?.first_chunk::<4>()?;
    let (sender, target) = (Ipv4Addr::from(sender), Ipv4Addr::from(target));
    Some(match operation {
        1 => format!("ARP who has {target}? Tell {sender}"),
        2 => format!("ARP {sender} is at {}", describe_hardware(hardware)),
        _ => format!("ARP operation {operation}"),
    })
}

/// An IPoIB address is flags, a queue pair and a GID.
fn describe_hardware(address: &[u8]) -> String {
    if let [flags, a, b, c, ref gid @ ..] = *address
        && let Ok(gid) = gid.try_into()
    {
        let mode = if flags & 0x80 != 0 { " (connected mode)" } else { "" };
        return format!("{} qp {:#x}{mode}", Gid(gid), u32::from_be_bytes([0, a, b, c]));
    }
    ferrib::wire::internal::colon_hex(address)
}
