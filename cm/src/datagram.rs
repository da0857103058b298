//! Datagram services: a UD QP that clients find by service ID resolution (SIDR).

use std::fmt;
use std::net::SocketAddr;

use ferrib_verbs::{Address, QpKind, QueuePair};
use ferrib_wire::internal::cm::{PortSpace, SidrReply};
use ferrib_wire::{QKey, ServiceId};

use crate::binding::{Binding, Local};
use crate::error::{Cause, private_data};
use crate::manager::Role;
use crate::progress::Outcome;
use crate::{Peer, Result};

/// The Q_Key that librdmacm gives the QPs of the UDP port space, and expects of their peers.
pub const UDP_QKEY: QKey = QKey(0x0123_4567);

/// Tells whoever [asks](crate::Connector::locate) the number and the key of a UD QP, until dropped.
#[must_use = "the service is withdrawn when this is dropped"]
pub struct Advertisement(Binding);

impl Advertisement {
    /// Offers `qp` under a service ID. Each answer carries `data`, of up to 136 bytes.
    pub fn bind(qp: &QueuePair, service: ServiceId, data: &[u8]) -> Result<Self> {
        Self::new(qp, Local::Service(service), data)
    }

    /// Offers `qp` under an address of the UDP port space, as
    /// [`Listener::bind_ip`](crate::Listener::bind_ip) takes it. For clients that use librdmacm,
    /// its key must be [`UDP_QKEY`].
    pub fn bind_ip(qp: &QueuePair, address: SocketAddr, data: &[u8]) -> Result<Self> {
        Self::new(qp, Local::Ip(PortSpace::UDP, address), data)
    }

    fn new(qp: &QueuePair, local: Local, data: &[u8]) -> Result<Self> {
        let reply = reply(qp, data).map_err(|cause| local.error(cause))?;
        Binding::new(qp.control().port(), local, Role::Datagrams(Box::new(reply))).map(Self)
    }

    /// The service ID that it answers for.
    pub fn service_id(&self) -> ServiceId {
        self.0.service
    }

    /// Its address, under the IP service.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.address
    }
}

fn reply(qp: &QueuePair, data: &[u8]) -> Result<SidrReply, Cause> {
    let qpn = qp.number();
    let kind = qp.control().kind();
    if kind != QpKind::Datagram {
        return Err(Cause::WrongKind { qpn, kind, needed: "UD" });
    }
    let reply = SidrReply::new().with_qpn(qpn).with_qkey(qp.control().attributes()?.qkey);
    Ok(reply.with_private_data(private_data("SIDR_REP", &[], data)?))
}

impl fmt::Debug for Advertisement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Advertisement").field(&self.service_id()).finish()
    }
}

/// Where to send datagrams for a service.
#[derive(Clone, Debug)]
pub struct DatagramService(Outcome);

impl DatagramService {
    pub(crate) fn new(outcome: Outcome) -> Self {
        Self(outcome)
    }

    /// Its port, partition and QP. A SIDR reply has no node GUID, so that is zero.
    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }

    /// The way there, for an address handle.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Its QP's key.
    pub fn qkey(&self) -> QKey {
        self.0.qkey
    }

    /// The private data of its answer, padded with zeros to 136 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }
}
