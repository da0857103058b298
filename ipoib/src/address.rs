//! Link addresses, multicast GIDs, and the header before each packet.

use std::fmt;
use std::net::Ipv6Addr;

use etherparse::{ArpHardwareId, EtherType};
use ferrib_inet::discovery::Link;
use ferrib_wire::{Gid, Guid, Qpn};

/// The type of the payload, and two reserved bytes.
pub(crate) const HEADER_LEN: usize = 4;
const CONNECTED: u8 = 0x80;

/// Where an interface is on the fabric: the 20 bytes that ARP carries. It prints as in `ip link`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkAddress {
    pub(crate) gid: Gid,
    pub(crate) qpn: Qpn,
    pub(crate) connected: bool,
}

impl LinkAddress {
    /// The interface's port.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// Its datagram queue pair.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }
}

#[doc(hidden)]
impl Link for LinkAddress {
    const HARDWARE: ArpHardwareId = ArpHardwareId::INFINIBAND;
    const PADDING: usize = 2;

    /// The address of a group is no interface's.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&head, gid) = bytes.split_first_chunk::<4>()?;
        let gid = Gid(gid.try_into().ok()?);
        let qpn = Qpn::new(u32::from_be_bytes(head));
        let unicast = !gid.is_multicast() && qpn > Qpn::GSI && qpn != Qpn::MULTICAST;
        unicast.then_some(Self { gid, qpn, connected: head[0] & CONNECTED != 0 })
    }

    fn emit(&self) -> Vec<u8> {
        let mut head = self.qpn.get().to_be_bytes();
        head[0] = if self.connected { CONNECTED } else { 0 };
        [&head[..], &self.gid.0].concat()
    }
}

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ferrib_wire::internal::colon_hex(&self.emit()))
    }
}

pub(crate) fn header(ether_type: EtherType) -> [u8; HEADER_LEN] {
    (u32::from(ether_type.0) << 16).to_be_bytes()
}

/// Splits a frame into the type of its payload and that payload.
pub(crate) fn split_header(frame: &[u8]) -> Option<(EtherType, &[u8])> {
    let (&[high, low, _, _], payload) = frame.split_first_chunk()?;
    Some((EtherType(u16::from_be_bytes([high, low])), payload))
}

/// A port's link-local address. The universal bit is set, as by Linux, rather than flipped.
pub(crate) fn link_local(guid: Guid) -> Ipv6Addr {
    Gid::link_local(Guid(guid.get() | 0x02 << 56)).0.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_address_has_its_flag_before_the_queue_pair() {
        let gid = Gid::link_local(Guid(0x0002_c903_0000_1235));
        let address = LinkAddress { gid, qpn: Qpn::new(0x48), connected: true };
        let text = "80:00:00:48:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:12:35";
        assert_eq!(address.to_string(), text);
        assert_eq!(LinkAddress::parse(&address.emit()), Some(address));
        assert_eq!(link_local(gid.guid()).to_string(), "fe80::202:c903:0:1235");
    }
}
