//! Where datagrams go, and where they came from.

use ferrib_hca::mlx5::layout::segments::AddressVector;
use ferrib_hca::mlx5::queue::Source;
use ferrib_wire::packet::{Grh, Ipv4, LinkLayer};
use ferrib_wire::{Gid, Lid, PKey, QKey, Qpn};

use crate::pd::PdId;
use crate::{Address, DATAGRAM_HEADER_LEN, GlobalRoute, Port, ProtectionDomain, Result};

/// An [`Address`] in the form that the device reads.
///
/// Posting copies it, so it may be dropped while its datagrams are in flight.
#[derive(Clone, Debug)]
pub struct AddressHandle {
    vector: AddressVector,
    pd: PdId,
    address: Address,
}

impl AddressHandle {
    pub(crate) fn new(pd: &ProtectionDomain, port: &Port, address: &Address) -> Result<Self> {
        let device = pd.device();
        let vector = port.expect_on(device).and_then(|()| device.check());
        let vector = vector.and_then(|()| device.adapter().address_vector(port.number(), address));
        let vector = vector.map_err(|error| error.during("creating an address handle"))?;
        Ok(Self { vector, pd: pd.id(), address: *address })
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
    pub(crate) fn vector(&self, qpn: Qpn, qkey: QKey) -> AddressVector {
        let mut vector = self.vector;
        vector.set_qpn(qpn);
        vector.qkey = qkey.0.into();
        vector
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
    /// The partition key that it bore. Only QP0 and QP1 are told.
    #[doc(hidden)]
    pub pkey: Option<PKey>,
}

impl Sender {
    pub(crate) fn new(
        source: &Source,
        link_layer: LinkLayer,
        pkey: Option<PKey>,
        header: &[u8; DATAGRAM_HEADER_LEN],
    ) -> Self {
        let grh: Grh = zerocopy::transmute!(*header);
        let mut address = Address::new(Lid(0));
        let header = match link_layer {
            LinkLayer::InfiniBand => {
                (address.lid, address.path_bits) = (source.lid, source.path_bits);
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
            (route.traffic_class, route.flow_label) = (header.traffic_class(), header.flow_label());
            route
        });
        Self { qpn: source.qpn, address, sent_to: header.map(|header| header.dgid()), pkey }
    }
}
