//! What a context has, where another thread can read it while the program keeps this one waiting.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use ferrib_hca::dma::DmaMemory;
use ferrib_hca::provider::UserQp;
use ferrib_verbs::lock;

use super::objects::Objects;
use crate::status::{Counts, ProcessStatus, QpStatus};

/// Clones share it.
#[derive(Clone, Default)]
pub struct SharedUsage(Arc<Mutex<Usage>>);

#[derive(Default)]
struct Usage {
    counts: Counts,
    /// By handle. They are upgraded only under the lock, so none outlives its removal.
    qps: BTreeMap<u32, Weak<UserQp>>,
    /// Each with its size.
    memory: Vec<(Weak<DmaMemory>, usize)>,
}

impl SharedUsage {
    pub fn update(&self, objects: &Objects) {
        let Objects { pds, regions, windows, cqs, srqs, .. } = objects;
        let keys = regions.len() + windows.len();
        lock(&self.0).counts = Counts { pds: pds.len(), keys, cqs: cqs.len(), srqs: srqs.len() };
    }

    pub fn add_qp(&self, handle: u32, qp: &Arc<UserQp>) {
        lock(&self.0).qps.insert(handle, Arc::downgrade(qp));
    }

    pub fn remove_qp(&self, handle: u32) {
        lock(&self.0).qps.remove(&handle);
    }

    /// Counts `memory` for as long as it lives.
    pub fn count(&self, memory: DmaMemory) -> Arc<DmaMemory> {
        let memory = Arc::new(memory);
        let all = &mut lock(&self.0).memory;
        if all.len() == all.capacity() {
            all.retain(|(memory, _)| memory.strong_count() > 0);
        }
        all.push((Arc::downgrade(&memory), memory.len()));
        memory
    }

    pub fn report(&self, status: &mut ProcessStatus) {
        let usage = lock(&self.0);
        let live = usage.memory.iter().filter(|(memory, _)| memory.strong_count() > 0);
        status.counts += usage.counts;
        status.pinned += live.map(|(_, len)| *len as u64).sum::<u64>();
        status
            .qps
            .extend(usage.qps.values().filter_map(|it| Some(QpStatus::of(it.upgrade()?.qp()))));
    }
}
