//! Which initiators of one adapter log in to the same target under the same ID.
//!
//! An ordinary login closes the older channels of its ID. That is how a target gets rid of those
//! that a dead process or a cut cable has left, but it must not happen to a living initiator, in
//! whatever process that is.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ferrib_verbs::internal::Name;
use ferrib_verbs::{Device, Port, Result, lock};

use crate::InitiatorId;

/// Who else has logged in with the same two IDs, and may still use it.
pub(super) struct Sharers {
    pub other_initiator: bool,
    pub other_path: bool,
}

/// The logins of one initiator, by path. Clones share them.
#[derive(Clone, Default)]
pub(in crate::initiator) struct LoginTable(Arc<Mutex<BTreeMap<usize, (Device, Name)>>>);

impl LoginTable {
    /// Records that `path` is about to log in from `port`, with these IDs of the two ports.
    pub(super) fn enter(
        &self,
        (path, port): (usize, &Port),
        initiator: InitiatorId,
        target: [u8; 16],
    ) -> Result<Sharers> {
        let mut ours = lock(&self.0);
        // Topspin's gateways see one ID for all ports, so a name is no single port's.
        let (name, others) =
            Name::take(port, [initiator.to_string().as_bytes(), &target].concat())?;
        let is_same = |(device, other): &(Device, Name)| {
            device == port.device() && other.bytes() == name.bytes()
        };
        let sharers = Sharers {
            other_initiator: others > ours.values().filter(|it| is_same(it)).count(),
            other_path: ours.iter().any(|(&other, it)| other != path && is_same(it)),
        };
        ours.insert(path, (port.device().clone(), name));
        Ok(sharers)
    }
}
