//! Where datagrams go, and where they came from.

use ferrib_hca::provider::{Ah, Source};
use ferrib_wire::packet::{Grh, Ipv4, LinkLayer};
use ferrib_wire::{Gid, Lid, Qpn};

use crate::pd::PdId;
use crate::{Address, DATAGRAM_HEADER_LEN, GlobalRoute, Port, ProtectionDomain, Result};

/// An [`Address`] in the form that the device reads.
///
/// Posting copies it, so it may be dropped while its datagrams are in flight.
#[derive(Clone, Debug)]
pub struct AddressHandle {
    ah: Ah,
    pd: PdId,
    address: Address,
}

impl AddressHandle {
    pub(crate) fn new(pd: &ProtectionDomain, port: &Port, address: &Address) -> Result<Self> {
        let device = pd.device();
        let prepare = || {
            port.expect_on(device)?;
            device.check()?;
            device.provider().create_ah(port.number(), address)
        };
        let ah = prepare().map_err(|error| error.during("creating an address handle"))?;
        Ok(Self { ah, pd: pd.id(), address: *address })
    }

    /// The address that it was made from.
    pub fn address(&self) -> &Address {
        &self.address
    }

    #[inline(always)]
    pub(crate) fn pd_id(&self) -> PdId {
        self.pd
    }

    #[inline(always)]
    pub(crate) fn ah(&self) -> &Ah {
        &self.ah
    }
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sender {
    /// Its queue pair.
    pub qpn: Qpn,
    /// The way back. On Ethernet it lacks the MAC address, which the device does not report. A
    /// global route's source is entry 0; [`sent_to`](Self::sent_to) says which GID was meant.
    pub address: Address,
    /// The GID that the datagram was sent to, ours or a group's, if it had a global header.
    pub sent_to: Option<Gid>,
}

impl Sender {
    pub(crate) fn new(
        source: &Source,
        link_layer: LinkLayer,
        header: &[u8; DATAGRAM_HEADER_LEN],
    ) -> Self {
        let grh: Grh = zerocopy::transmute!(*header);
        let mut address = Address::new(Lid(0));
        let header = match link_layer {
            LinkLayer::InfiniBand => {
                address.lid = source.lid;
                address.path_bits = source.path_bits;
                address.service_level = source.service_level;
                source.has_grh.then_some(grh)
            }
            // An IPv4 header fills the end of the room, after bytes that mean nothing.
            LinkLayer::Ethernet if source.is_ipv4 => {
                header.last_chunk().map(|bytes: &[u8; size_of::<Ipv4>()]| {
                    let ip: Ipv4 = zerocopy::transmute!(*bytes);
                    Grh::default()
                        .with_traffic_class(ip.tos())
                        .with_sgid(Gid::from(std::net::IpAddr::V4(ip.source())))
                        .with_dgid(Gid::from(std::net::IpAddr::V4(ip.destination())))
                })
            }
            LinkLayer::Ethernet => Some(grh),
        };
        address.global = header.map(|header| {
            let mut route = GlobalRoute::new(header.sgid());
            route.traffic_class = header.traffic_class();
            route.flow_label = header.flow_label();
            route
        });
        Self { qpn: source.qpn, address, sent_to: header.map(|header| header.dgid()) }
    }
}
