//! Which initiators of one adapter log in to the same target under the same ID.
//!
//! An ordinary login closes the older channels of its ID. That is how a target gets rid of those
//! that a dead process or a cut cable has left, but it must not happen to a living initiator.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ferrib_verbs::Port;
use ferrib_verbs::internal::services;

use crate::InitiatorId;

/// The IDs of an initiator port and of a target port.
type PortIds = (InitiatorId, [u8; 16]);

#[derive(Default)]
struct Table(Mutex<Vec<Entry>>);

struct Entry {
    ids: PortIds,
    initiator: Weak<()>,
    path: usize,
}

/// Who else has logged in with the same two IDs, and may still use it.
pub(super) struct Sharers {
    pub other_initiator: bool,
    pub other_path: bool,
}

/// The table of an adapter's logins, as one path sees it.
pub(in crate::initiator) struct LoginTable {
    table: Arc<Table>,
    initiator: Arc<()>,
    path: usize,
}

impl LoginTable {
    /// All paths of one initiator have the same `initiator`, and its entries end with that.
    pub fn new(port: &Port, initiator: Arc<()>, path: usize) -> Self {
        // Topspin's gateways see one ID for all ports, so the table is no single port's.
        let Ok(table) =
            services::shared(port.device(), 0, || Ok::<_, Infallible>(Table::default()));
        Self { table, initiator, path }
    }

    /// Records that this path is about to log in.
    pub(super) fn enter(&self, ids: PortIds) -> Sharers {
        let initiator = Arc::downgrade(&self.initiator);
        let path = self.path;
        let is_ours = |entry: &Entry| entry.initiator.ptr_eq(&initiator);
        let mut entries = self.table.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|it| it.initiator.strong_count() > 0 && !(is_ours(it) && it.path == path));
        let sharers = || entries.iter().filter(|entry| entry.ids == ids);
        let found = Sharers {
            other_initiator: !sharers().all(is_ours),
            other_path: sharers().any(is_ours),
        };
        entries.push(Entry { ids, initiator, path });
        found
    }
}
