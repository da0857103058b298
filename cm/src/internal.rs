//! What only ferrib's other crates use. Any of it may change in any release.
//!
//! An IPoIB interface runs on a task that cannot wait. With these it keeps its addresses in ATS,
//! and answers the CM's look-ups of its neighbours. `ferrib run` connects other programs' QPs.

pub use crate::agent::{EPHEMERAL_PORTS, ExternalCm, Lookup, Notice, Route};
pub use crate::ats::{ats_address, begin_registration, begin_unregistration};
pub use crate::held::{ConnectionStatus, Session};
pub use crate::machine::{Offer, QpParams};
pub use crate::resolver::{Answer, Resolved, Resolver, ResolverHandle, add_resolver};

/// Starts the CM of a port that this process holds. It runs for as long as the port or a clone.
pub fn start(port: &ferrib_verbs::Port) -> crate::Result<()> {
    crate::agent::Agent::open(port).map(drop)
}
