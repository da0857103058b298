//! The two ends, as users name them.

use std::fmt;
use std::net::SocketAddr;

use ferrib_wire::internal::cm::{IpHeader, PortSpace};
use ferrib_wire::{Gid, Guid, PKey, Qpn, ServiceId};

use crate::error::{Cause, private_data};

/// What to connect to: a service ID on a port, or a [`SocketAddr`] of the IP service (RDMA-CM).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub(crate) name: Name,
    pub(crate) pkey: Option<PKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Name {
    Service(Gid, ServiceId),
    Ip(SocketAddr),
}

impl Destination {
    /// The service `id` on the port `gid`.
    pub fn service(gid: Gid, id: ServiceId) -> Self {
        Self { name: Name::Service(gid, id), pkey: None }
    }

    /// Uses this partition. By default the SA chooses one that both ports share.
    #[must_use]
    pub fn pkey(self, pkey: PKey) -> Self {
        Self { pkey: Some(pkey), ..self }
    }

    pub(crate) fn socket_address(&self) -> Option<SocketAddr> {
        match self.name {
            Name::Service(..) => None,
            Name::Ip(address) => Some(address),
        }
    }

    /// Refuses `data` that does not fit in a REQ, or else in a SIDR_REQ.
    pub(crate) fn check_private_data(&self, is_req: bool, data: &[u8]) -> Result<(), Cause> {
        let header = self.socket_address().map_or(&[][..], |_| &[0; IpHeader::SIZE]);
        match is_req {
            true => private_data::<92>("REQ", header, data).map(drop),
            false => private_data::<216>("SIDR_REQ", header, data).map(drop),
        }
    }

    pub(crate) fn service_id(&self, space: PortSpace) -> ServiceId {
        match self.name {
            Name::Service(_, id) => id,
            Name::Ip(address) => space.service_id(address.port()),
        }
    }
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        Self { name: Name::Ip(address), pkey: None }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Name::Service(gid, id) => write!(f, "service {id} at {gid}")?,
            Name::Ip(address) => address.fmt(f)?,
        }
        self.pkey.map_or(Ok(()), |pkey| write!(f, " (P_Key {pkey})"))
    }
}

/// The other end of a connection, as it describes itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub(crate) gid: Gid,
    pub(crate) guid: Guid,
    pub(crate) qpn: Qpn,
    pub(crate) pkey: PKey,
    pub(crate) address: Option<SocketAddr>,
}

impl Peer {
    /// Its port.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// Its adapter's node GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// Its QP.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// The partition of the connection.
    pub fn pkey(&self) -> PKey {
        self.pkey
    }

    /// Its address, under the IP service. The IP address is unspecified if its port has none.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address.filter(|address| !address.ip().is_unspecified()) {
            Some(address) => address.fmt(f),
            None => self.gid.fmt(f),
        }
    }
}
