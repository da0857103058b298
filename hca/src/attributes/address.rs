//! How packets find a peer.

use ferrib_wire::mad::Rate;
use ferrib_wire::{Gid, Lid, Mac};

/// The way to a port or a multicast group: `ibv_ah_attr` in libibverbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Address {
    /// The destination on InfiniBand.
    pub lid: Lid,
    /// The service level, from 0 to 15; on Ethernet, the VLAN priority, from 0 to 7.
    pub service_level: u8,
    /// The low bits of our own LID, where the port has several.
    pub path_bits: u8,
    /// A speed not to exceed, for a peer slower than our own link.
    pub rate: Option<Rate>,
    /// The global header. Ethernet, multicast and ports with `grh_required` need one.
    pub global: Option<GlobalRoute>,
    /// The next hop on Ethernet.
    pub mac: Option<Mac>,
}

impl Address {
    /// The way to `lid` on InfiniBand.
    pub fn new(lid: Lid) -> Self {
        Self { lid, ..Self::default() }
    }

    /// The way to `route`'s address on Ethernet, through the neighbour `mac`.
    pub fn ethernet(route: GlobalRoute, mac: Mac) -> Self {
        Self { global: Some(route), mac: Some(mac), ..Self::default() }
    }

    /// The same way on another service level.
    #[must_use]
    pub fn with_service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// The same way with a global header.
    #[must_use]
    pub fn with_global(self, route: GlobalRoute) -> Self {
        Self { global: Some(route), ..self }
    }
}

/// The contents of a global route header, or on Ethernet of the IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The destination.
    pub gid: Gid,
    /// The entry of our port's GID table that is the source.
    pub source_index: u8,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// The traffic class; in IPv4, the type of service.
    pub traffic_class: u8,
    /// Twenty bits that keep packets on one route.
    pub flow_label: u32,
}

impl GlobalRoute {
    /// A route to `gid` from the port's first GID, with a hop limit of 64.
    pub fn new(gid: Gid) -> Self {
        Self { gid, source_index: 0, hop_limit: 64, traffic_class: 0, flow_label: 0 }
    }
}
