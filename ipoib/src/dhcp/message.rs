//! DHCP messages, in their UDP and IP headers.

use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use dhcproto::v4::borrowed::{self, DhcpOptionIterator};
use dhcproto::v4::{CLIENT_PORT, SERVER_PORT};
use dhcproto::v4::{DhcpOption, Flags, HType, Message, MessageType, Opcode, OptionCode};
use dhcproto::{Encodable, Encoder};
use etherparse::{IpNumber, Ipv4Slice, PacketBuilder, UdpSlice};
use ferrib_wire::Guid;

/// Relay agents may drop a shorter message (RFC 1542, 2.1).
const MIN_LEN: usize = 300;
const TTL: u8 = 64;
/// The fields `file` and `sname`, each after the bit of option 52 that says that it holds options.
const OVERLOADED: [(u8, std::ops::Range<usize>); 2] = [(1, 108..236), (2, 44..108)];
const WANTED: [OptionCode; 4] =
    [OptionCode::SubnetMask, OptionCode::Router, OptionCode::Renewal, OptionCode::Rebinding];

/// What a server knows a port by, since a link address does not fit in a message and does not last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClientId(pub(crate) Guid);

impl ClientId {
    /// RFC 4361's type, an IAID of 0, and the start of a DUID-EN. Mellanox's boot ROM sends this
    /// prefix, and servers' reservations are written with it.
    const PREFIX: [u8; 12] = [0xff, 0, 0, 0, 0, 0, 2, 0, 0, 0x02, 0xc9, 0];

    pub(super) fn bytes(self) -> Vec<u8> {
        [&Self::PREFIX[..], &self.0.get().to_be_bytes()].concat()
    }
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ferrib_wire::internal::colon_hex(&self.bytes()))
    }
}

/// A client's message. RFC 2131's tables 4 and 5 say which fields each has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request {
    Discover,
    /// Takes an offer.
    Select {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    /// Asks whether the address is still right for this link.
    Reboot {
        address: Ipv4Addr,
    },
    Renew {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    Rebind {
        address: Ipv4Addr,
    },
    Decline {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
}

impl Request {
    /// The IP packet. `elapsed` is the time since the client began to ask.
    pub(super) fn emit(self, id: ClientId, xid: u32, elapsed: Duration) -> Option<Vec<u8>> {
        let nobody = Ipv4Addr::UNSPECIFIED;
        let (source, destination) = match self {
            Self::Renew { address, server } => (address, server),
            Self::Rebind { address } => (address, Ipv4Addr::BROADCAST),
            _ => (nobody, Ipv4Addr::BROADCAST),
        };
        let mut header = Message::new_with_id(xid, source, nobody, nobody, nobody, &[]);
        header.set_htype(HType::Infiniband);
        if !matches!(self, Self::Decline { .. }) {
            header.set_secs(elapsed.as_secs().try_into().unwrap_or(u16::MAX));
            // With no `chaddr`, a server can unicast only to an address that ARP finds.
            if source == nobody {
                header.set_flags(Flags::default().set_broadcast());
            }
        }
        let mut message = Vec::new();
        let mut encoder = Encoder::new(&mut message);
        header.encode(&mut encoder).ok()?;
        self.options(id).iter().try_for_each(|option| option.encode(&mut encoder)).ok()?;
        message.resize(message.len().max(MIN_LEN), 0);

        let headers = PacketBuilder::ipv4(source.octets(), destination.octets(), TTL);
        let mut packet = Vec::new();
        headers.udp(CLIENT_PORT, SERVER_PORT).write(&mut packet, &message).ok()?;
        Some(packet)
    }

    fn options(self, id: ClientId) -> Vec<DhcpOption> {
        let kind = match self {
            Self::Discover => MessageType::Discover,
            Self::Decline { .. } => MessageType::Decline,
            _ => MessageType::Request,
        };
        let mut options =
            vec![DhcpOption::MessageType(kind), DhcpOption::ClientIdentifier(id.bytes())];
        match self {
            Self::Select { address, server } | Self::Decline { address, server } => {
                options.push(DhcpOption::RequestedIpAddress(address));
                options.push(DhcpOption::ServerIdentifier(server));
            }
            Self::Reboot { address } => options.push(DhcpOption::RequestedIpAddress(address)),
            Self::Discover | Self::Renew { .. } | Self::Rebind { .. } => {}
        }
        if kind != MessageType::Decline {
            options.push(DhcpOption::ParameterRequestList(WANTED.into()));
        }
        options.push(DhcpOption::End);
        options
    }
}

/// A server's message. An option of the wrong length counts as absent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(super) kind: MessageType,
    pub(super) xid: u32,
    pub(super) address: Ipv4Addr,
    pub(super) server: Ipv4Addr,
    pub(super) client_id: Option<Vec<u8>>,
    pub(super) mask: Option<Ipv4Addr>,
    pub(super) router: Option<Ipv4Addr>,
    pub(super) lease_time: Option<Duration>,
    pub(super) t1: Option<Duration>,
    pub(super) t2: Option<Duration>,
}

impl Reply {
    /// Reads an IP packet.
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let ip = Ipv4Slice::from_slice(packet).ok()?;
        let payload = ip.payload();
        if payload.ip_number != IpNumber::UDP || payload.fragmented {
            return None;
        }
        let udp = UdpSlice::from_slice(payload.payload).ok()?;
        if udp.destination_port() != CLIENT_PORT {
            return None;
        }
        let message = borrowed::Message::new(udp.payload()).ok()?;
        if message.opcode() != Opcode::BootReply {
            return None;
        }
        let options = Options::of(&message, udp.payload());
        let seconds =
            |code| Some(Duration::from_secs(u32::from_be_bytes(options.array(code)?).into()));
        let routers = options.bytes(OptionCode::Router).unwrap_or_default();
        let [kind] = options.array(OptionCode::MessageType)?;
        Some(Self {
            kind: kind.into(),
            xid: message.xid(),
            address: message.yiaddr(),
            server: options.array(OptionCode::ServerIdentifier)?.into(),
            client_id: options.bytes(OptionCode::ClientIdentifier).map(Vec::from),
            mask: options.array(OptionCode::SubnetMask).map(Ipv4Addr::from),
            router: routers.first_chunk::<4>().copied().map(Ipv4Addr::from),
            lease_time: seconds(OptionCode::AddressLeaseTime),
            t1: seconds(OptionCode::Renewal),
            t2: seconds(OptionCode::Rebinding),
        })
    }
}

/// The options as bytes, since dhcproto's decoders of some have assertions on their lengths.
struct Options<'a>(Vec<borrowed::DhcpOption<'a>>);

impl<'a> Options<'a> {
    fn of(message: &borrowed::Message<'a>, bytes: &'a [u8]) -> Self {
        let mut options = Self(message.opts().collect());
        let [overload] = options.array(OptionCode::OptionOverload).unwrap_or_default();
        for (bit, field) in OVERLOADED {
            if overload & bit != 0 {
                options.0.extend(DhcpOptionIterator::new(bytes.get(field).unwrap_or_default()));
            }
        }
        options
    }

    fn bytes(&self, code: OptionCode) -> Option<&[u8]> {
        self.0.iter().find(|option| option.code() == code).map(|option| option.data())
    }

    fn array<const N: usize>(&self, code: OptionCode) -> Option<[u8; N]> {
        self.bytes(code)?.try_into().ok()
    }
}
