//! The hold of a listener or a datagram service on its service ID.

use std::net::SocketAddr;
use std::sync::Arc;

use ferrib_verbs::Port;
use ferrib_wire::ServiceId;
use ferrib_wire::internal::cm::PortSpace;

use crate::error::Cause;
use crate::machine::Admission;
use crate::manager::{self, Manager, Role};
use crate::{Error, Result};

/// What a service asks to be known by.
#[derive(Clone, Copy)]
pub(crate) enum Local {
    Service(ServiceId),
    Ip(PortSpace, SocketAddr),
}

impl Local {
    pub fn admission(self) -> Admission {
        match self {
            Self::Service(_) => Admission::Any,
            Self::Ip(_, address) => Admission::Ip(address.ip().to_canonical()),
        }
    }

    pub fn error(self, cause: impl Into<Cause>) -> Error {
        match self {
            Self::Service(id) => Error::new(format!("cannot listen on service {id}"), cause),
            Self::Ip(_, address) => Error::new(format!("cannot listen on {address}"), cause),
        }
    }
}

/// Dropping it ends the service.
pub(crate) struct Binding {
    pub manager: Arc<dyn Manager>,
    pub service: ServiceId,
    pub address: Option<SocketAddr>,
}

impl Binding {
    pub fn new(port: &Port, local: Local, role: Role) -> Result<Self> {
        let manager = manager::open(port)?;
        let (service, address) = manager.bind(local, role).map_err(|cause| local.error(cause))?;
        Ok(Self { manager, service, address })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.manager.withdraw(self.service);
    }
}
