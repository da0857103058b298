//! The hold of a listener or a datagram service on its service ID.

use std::net::SocketAddr;
use std::sync::Arc;

use ferrib_verbs::Port;
use ferrib_wire::ServiceId;
use ferrib_wire::internal::cm::PortSpace;

use crate::agent::{Agent, CmState};
use crate::error::Cause;
use crate::machine::Admission;
use crate::{Error, Result};

/// What a service asks to be known by.
#[derive(Clone, Copy)]
pub(crate) enum Local {
    Service(ServiceId),
    Ip(PortSpace, SocketAddr),
}

impl Local {
    pub fn error(self, cause: impl Into<Cause>) -> Error {
        match self {
            Self::Service(id) => Error::new(format!("cannot listen on service {id}"), cause),
            Self::Ip(_, address) => Error::new(format!("cannot listen on {address}"), cause),
        }
    }
}

/// Dropping it ends the service.
pub(crate) struct Binding {
    pub agent: Arc<Agent>,
    pub service: ServiceId,
    pub address: Option<SocketAddr>,
}

impl Binding {
    /// Chooses the service ID, and has `start` take it.
    pub fn new(
        port: &Port,
        local: Local,
        start: impl FnOnce(&mut CmState, ServiceId, Admission) -> Result<(), Cause>,
    ) -> Result<Self> {
        let agent = Agent::open(port)?;
        let bound = agent.with(|state, _| {
            let (service, admission, address) = match local {
                Local::Service(id) => (id, Admission::Any, None),
                Local::Ip(space, mut address) => {
                    state.check_own_address(address.ip().to_canonical())?;
                    address.set_port(state.choose_port(space, address.port())?);
                    let admission = Admission::Ip(address.ip().to_canonical());
                    (space.service_id(address.port()), admission, Some(address))
                }
            };
            start(state, service, admission).map(|()| (service, address))
        });
        let (service, address) = bound.map_err(|cause| local.error(cause))?;
        Ok(Self { agent, service, address })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.agent.with(|state, now| state.withdraw(now, self.service));
    }
}
