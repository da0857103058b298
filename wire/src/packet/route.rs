//! Everything before the BTH, in each of the ways that a packet can travel.

use zerocopy::IntoBytes;

use super::{Ethernet, Grh, ICRC_LEN, Ipv4, LinkLayer, Lrh, PacketError, Udp, VlanTag, take};

/// The headers before the BTH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Native InfiniBand.
    InfiniBand {
        /// The local route.
        lrh: Lrh,
        /// The global route, if there is one.
        grh: Option<Grh>,
    },
    /// RoCE v1: a GRH straight inside an Ethernet frame.
    RoceV1 {
        /// The Ethernet headers.
        frame: Frame,
        /// The global route.
        grh: Grh,
    },
    /// RoCE v2: UDP over IP.
    RoceV2 {
        /// The Ethernet headers.
        frame: Frame,
        /// The IP header.
        ip: Ip,
        /// The UDP header.
        udp: Udp,
    },
}

/// The headers of an Ethernet frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The addresses.
    pub ethernet: Ethernet,
    /// The VLAN tag, if there is one.
    pub vlan: Option<VlanTag>,
}

/// The IP header of a RoCE v2 packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ip {
    /// IPv4.
    V4(Ipv4),
    /// IPv6, whose header is laid out as a GRH.
    V6(Grh),
}

impl Frame {
    /// Splits any Ethernet frame into its headers and what follows them.
    pub fn parse(mut bytes: &[u8]) -> Result<(Self, &[u8]), PacketError> {
        let ethernet: Ethernet = take(&mut bytes, "Ethernet header")?;
        let tagged = ethernet.ether_type() == Ethernet::VLAN;
        let vlan = tagged.then(|| take(&mut bytes, "VLAN tag")).transpose()?;
        Ok((Self { ethernet, vlan }, bytes))
    }

    /// The type of what follows these headers.
    pub fn ether_type(&self) -> u16 {
        self.vlan.map_or(self.ethernet.ether_type(), |tag| tag.ether_type())
    }

    fn set_ether_type(&mut self, ether_type: u16) {
        self.ethernet.set_ether_type(self.vlan.map_or(ether_type, |_| Ethernet::VLAN));
        self.vlan = self.vlan.map(|tag| tag.with_ether_type(ether_type));
    }

    fn emit(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.ethernet.as_bytes());
        emit_optional(&self.vlan, out);
    }
}

impl Route {
    /// Splits a packet into its route and the bytes from the BTH on.
    pub fn parse(layer: LinkLayer, bytes: &[u8]) -> Result<(Self, &[u8]), PacketError> {
        match layer {
            LinkLayer::InfiniBand => Self::parse_infiniband(bytes),
            LinkLayer::Ethernet => Self::parse_ethernet(bytes),
        }
    }

    fn parse_infiniband(mut bytes: &[u8]) -> Result<(Self, &[u8]), PacketError> {
        let lrh: Lrh = take(&mut bytes, "LRH")?;
        let grh = match lrh.next_header() {
            Lrh::NEXT_BTH => None,
            Lrh::NEXT_GRH => Some(take_grh(&mut bytes)?),
            raw => return Err(PacketError::Foreign { field: "link header", value: raw.into() }),
        };
        Ok((Self::InfiniBand { lrh, grh }, bytes))
    }

    fn parse_ethernet(bytes: &[u8]) -> Result<(Self, &[u8]), PacketError> {
        let (frame, mut bytes) = Frame::parse(bytes)?;
        let ip = match frame.ether_type() {
            Ethernet::ROCE_V1 => {
                return Ok((Self::RoceV1 { frame, grh: take_grh(&mut bytes)? }, bytes));
            }
            Ethernet::IPV4 => {
                let ip: Ipv4 = take(&mut bytes, "IPv4 header")?;
                require("IP version and length", ip.version_and_len(), Ipv4::V4_NO_OPTIONS)?;
                require("IP protocol", ip.protocol(), Udp::PROTOCOL)?;
                require("IP fragment", ip.fragment(), 0)?;
                Ip::V4(ip)
            }
            Ethernet::IPV6 => {
                let ip: Grh = take(&mut bytes, "IPv6 header")?;
                require("IP protocol", ip.next_header(), Udp::PROTOCOL)?;
                Ip::V6(ip)
            }
            value => return Err(PacketError::Foreign { field: "EtherType", value }),
        };
        let udp: Udp = take(&mut bytes, "UDP header")?;
        require("UDP port", udp.destination_port(), Udp::ROCE_V2_PORT)?;
        Ok((Self::RoceV2 { frame, ip, udp }, bytes))
    }

    /// The bytes from the BTH up to the ICRC, by this route's length field.
    pub(super) fn transport_len(&self) -> Result<usize, PacketError> {
        let (name, counted, before) = match self {
            Self::InfiniBand { lrh, grh } => {
                ("LRH", lrh.packet_words() * 4, Lrh::LEN + grh.map_or(0, |_| Grh::LEN))
            }
            Self::RoceV1 { grh, .. } => ("GRH", grh.payload_len(), 0),
            Self::RoceV2 { udp, .. } => ("UDP header", udp.length(), Udp::LEN),
        };
        usize::from(counted).checked_sub(before + ICRC_LEN).ok_or(PacketError::Length(name))
    }

    /// This route with every version, type, length and checksum that follows from its shape and
    /// from `transport_len`, the bytes from the BTH up to the ICRC.
    #[must_use]
    pub fn completed(mut self, transport_len: usize) -> Self {
        let len = transport_len + ICRC_LEN;
        let global = |grh: Grh, next, len: usize| {
            grh.with_version(Grh::IP_VERSION).with_next_header(next).with_payload_len(len as u16)
        };
        match &mut self {
            Self::InfiniBand { lrh, grh } => {
                *grh = grh.map(|grh| global(grh, Grh::NEXT_BTH, len));
                lrh.set_next_header(grh.map_or(Lrh::NEXT_BTH, |_| Lrh::NEXT_GRH));
                lrh.set_packet_words(((Lrh::LEN + grh.map_or(0, |_| Grh::LEN) + len) / 4) as u16);
            }
            Self::RoceV1 { frame, grh } => {
                frame.set_ether_type(Ethernet::ROCE_V1);
                *grh = global(*grh, Grh::NEXT_BTH, len);
            }
            Self::RoceV2 { frame, ip, udp } => {
                udp.set_destination_port(Udp::ROCE_V2_PORT);
                udp.set_length((Udp::LEN + len) as u16);
                match ip {
                    Ip::V4(ip) => {
                        frame.set_ether_type(Ethernet::IPV4);
                        ip.set_version_and_len(Ipv4::V4_NO_OPTIONS);
                        ip.set_protocol(Udp::PROTOCOL);
                        *ip = ip.with_total_len((Ipv4::LEN + Udp::LEN + len) as u16).checksummed();
                    }
                    Ip::V6(ip) => {
                        frame.set_ether_type(Ethernet::IPV6);
                        *ip = global(*ip, Udp::PROTOCOL, Udp::LEN + len);
                    }
                }
            }
        }
        self
    }

    /// Appends the headers as they are.
    pub fn emit(&self, out: &mut Vec<u8>) {
        match self {
            Self::InfiniBand { lrh, grh } => {
                out.extend_from_slice(lrh.as_bytes());
                emit_optional(grh, out);
            }
            Self::RoceV1 { frame, grh } => {
                frame.emit(out);
                out.extend_from_slice(grh.as_bytes());
            }
            Self::RoceV2 { frame, ip, udp } => {
                frame.emit(out);
                out.extend_from_slice(match ip {
                    Ip::V4(ip) => ip.as_bytes(),
                    Ip::V6(ip) => ip.as_bytes(),
                });
                out.extend_from_slice(udp.as_bytes());
            }
        }
    }
}

fn take_grh(bytes: &mut &[u8]) -> Result<Grh, PacketError> {
    let grh: Grh = take(bytes, "GRH")?;
    require("GRH next header", grh.next_header(), Grh::NEXT_BTH)?;
    Ok(grh)
}

fn require<T: Into<u16>>(field: &'static str, found: T, wanted: T) -> Result<(), PacketError> {
    let value = found.into();
    if value == wanted.into() { Ok(()) } else { Err(PacketError::Foreign { field, value }) }
}

pub(super) fn emit_optional<T: IntoBytes + zerocopy::Immutable>(
    header: &Option<T>,
    out: &mut Vec<u8>,
) {
    out.extend_from_slice(header.as_ref().map_or(&[], T::as_bytes));
}
