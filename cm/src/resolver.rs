//! The ways in which an InfiniBand port learns which port has an IP address.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ferrib_inet::Network;
use ferrib_verbs::Port;
use ferrib_wire::{Gid, PKey};

use crate::manager::{self, Manager};
use crate::{Error, Result};

/// Where an address is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    /// The port that has it.
    pub gid: Gid,
    /// Others that claim it, best first, for when that one is out of reach or lacks the service.
    pub fallbacks: Vec<Gid>,
    /// The partition that it is in, if known.
    pub pkey: Option<PKey>,
    /// Our own address, to which that port could answer.
    pub source: Option<IpAddr>,
}

/// Takes a resolver's answer, from any thread: the place, or a clause that says why there is none.
pub type Answer = Box<dyn FnOnce(Result<Resolved, String>) + Send>;

/// Something that finds the port that has an IP address.
pub trait Resolver: Send + Sync + 'static {
    /// Starts a look-up, which must call `answer` within a bounded time. It never blocks.
    fn resolve(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer);

    /// The same, for a resolver that asks the hosts themselves. It gives up on a silent one soon.
    fn resolve_briefly(&self, _address: IpAddr, _pkey: Option<PKey>, answer: Answer) {
        answer(Err("it asks no hosts".into()));
    }

    /// Whether `address` is one that it answers for on this port.
    fn has_address(&self, _address: IpAddr) -> bool {
        false
    }

    /// Its addresses, and so the networks on which it finds others. A client's resolver is asked
    /// about nothing else.
    fn networks(&self) -> Vec<Network> {
        Vec::new()
    }
}

/// Drop it after the resolver that it stands for.
pub struct ResolverHandle {
    manager: Arc<dyn Manager>,
    resolver: Weak<dyn Resolver>,
}

impl ResolverHandle {
    /// Call it when the resolver's networks have changed.
    pub fn update(&self) -> Result<()> {
        let updated = self.manager.update_resolver(&self.resolver);
        updated.map_err(|cause| Error::new("cannot tell the CM of an interface", cause))
    }
}

impl Drop for ResolverHandle {
    fn drop(&mut self) {
        _ = self.update();
    }
}

/// Has connections from `port` ask `resolver`, for as long as the caller holds it.
///
/// The resolvers are asked in the order in which they were added: briefly before ATS, whose records
/// outlive their owners, and in full after it.
pub fn add_resolver(port: &Port, resolver: &Arc<impl Resolver>) -> Result<ResolverHandle> {
    let resolver = Arc::downgrade(resolver);
    let handle = ResolverHandle { manager: manager::open(port)?, resolver };
    handle.update().map(|()| handle)
}
