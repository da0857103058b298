//! A port on which the target takes logins.

use std::cell::LazyCell;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ferrib_cm::Listener;
use ferrib_mad::internal::{MadPortExt, Registration};
use ferrib_mad::{Claim, MadPort};
use ferrib_verbs::Port;
use ferrib_wire::mad::Class;
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{PKey, ServiceId};

use super::storage::Storage;
use crate::address::Route;
use crate::discovery::Controller;
use crate::iu::{CommandIu, LoginFormat, LoginRequest};
use crate::profile::LONGEST_REQUEST;
use crate::{Error, InitiatorId, RejectReason, TargetAddress};

/// What Linux's documentation and tests use. SRP has no assigned port.
const DEFAULT_IP_PORT: u16 = 5555;
/// The size of a command with one descriptor.
const SHORTEST_REQUEST: usize = 64;

pub(super) struct Portal {
    pub port: Port,
    pub address: TargetAddress,
    pub listeners: Vec<(Listener, LoginFormat)>,
    _management: Option<Registration>,
}

impl Portal {
    /// As in Linux, the adapter's GUID serves as `id_ext`, `ioc_guid` and `service_id` alike.
    pub fn open(port: &Port, mut ip_port: Option<u16>) -> Result<Self, Error> {
        let guid = port.device().attributes().node_guid;
        let listen = |error| Error::Listen(std::sync::Arc::new(error));
        let mut listeners = Vec::new();
        let mut _management = None;
        let route = if port.link_layer() == LinkLayer::Ethernet {
            Route::Ip(SocketAddr::new(own_address(port)?, *ip_port.get_or_insert(DEFAULT_IP_PORT)))
        } else {
            let service = ServiceId(guid.0);
            listeners.push((Listener::bind(port, service).map_err(listen)?, LoginFormat::IbCm));
            _management =
                Some(MadPort::open(port)?.serve(Claim::class(Class::DEVICE), Controller(guid))?);
            Route::Ib { gid: port.gid(0)?, pkey: best_pkey(&port.pkeys()?), service }
        };
        if let Some(number) = ip_port {
            let any = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), number);
            listeners.push((Listener::bind_ip(port, any).map_err(listen)?, LoginFormat::RdmaCm));
        }
        let address = TargetAddress::new(guid.0, guid, route);
        Ok(Self { port: port.clone(), address, listeners, _management })
    }

    /// Refuses a login that is not for this target, or that asks for what it cannot give.
    pub fn check(&self, login: &LoginRequest) -> Result<(), RejectReason> {
        if !(SHORTEST_REQUEST..=LONGEST_REQUEST).contains(&(login.max_iu_len as usize)) {
            Err(RejectReason::IU_TOO_LONG)
        } else if login.target != self.address.target_id() {
            Err(RejectReason::WRONG_TARGET)
        } else {
            Ok(())
        }
    }

    /// The numbers of the LUNs that admit an initiator here, in order.
    pub fn luns_for(&self, initiator: InitiatorId, storage: &Storage) -> Vec<usize> {
        let prefix = LazyCell::new(|| {
            self.port.gid(0).ok().map(|gid| InitiatorId::from_bytes(gid.0).extension())
        });
        let admitting = storage.configs().filter(|lun| lun.acl.admits(initiator, || *prefix));
        admitting.map(|lun| lun.number).collect()
    }
}

/// The first address that was given to an Ethernet port, or else its link-local one.
fn own_address(port: &Port) -> Result<IpAddr, Error> {
    port.ip_addresses().first().copied().ok_or_else(|| {
        Error::invalid(format!(
            "{port} has no IP address to serve SRP on; add ip=ADDRESS/PREFIX to its name"
        ))
    })
}

/// The default partition where we are a full member of it, else one where we are.
fn best_pkey(table: &[PKey]) -> PKey {
    let usable = table.iter().filter(|pkey| pkey.partition() != 0);
    usable
        .max_by_key(|pkey| (pkey.is_full(), **pkey == PKey::DEFAULT))
        .map_or(PKey::DEFAULT, |pkey| pkey.full())
}

/// Where this login's commands may have immediate data, if the offset that it asks for can be.
pub(super) fn immediate_offset(login: &LoginRequest) -> Option<usize> {
    let possible = CommandIu::MIN_IMMEDIATE_OFFSET..LONGEST_REQUEST;
    login.immediate_offset.map(usize::from).filter(|offset| possible.contains(offset))
}
