//! What only ferrib's other crates use. Any of it may change in any release.
//!
//! An IPoIB interface runs on a task that cannot wait. With these it keeps its addresses in ATS,
//! and answers the CM's look-ups of its neighbours. `ferrib run` connects other programs' QPs.

pub use crate::agent::{EPHEMERAL_PORTS, ExternalCm, Lookup, Notice, Route};
pub use crate::ats::{ats_address, begin_registration, begin_unregistration};
pub use crate::machine::{Offer, QpParams};
pub use crate::resolver::{Answer, Resolved, Resolver, add_resolver};
