//! The connections of a port, and every way to find one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ferrib_wire::internal::cm::CommId;
use ferrib_wire::{Guid, Qpn, ServiceId};

use super::{Link, Remote, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Undecided,
    Unconfirmed,
    UnconfirmedBy(Guid),
}

/// The counts that a connection adds to.
fn load<A>(link: &Link<A>) -> impl Iterator<Item = (ServiceId, Stage)> + use<A> {
    let keys = match &link.state {
        State::Deciding(request) => [Some((request.service_id(), Stage::Undecided)), None],
        State::Accepting(service) => [Stage::Unconfirmed, Stage::UnconfirmedBy(link.remote.guid)]
            .map(|stage| Some((*service, stage))),
        _ => [None; 2],
    };
    keys.into_iter().flatten()
}

#[derive(Debug)]
pub(super) struct Table<A> {
    links: BTreeMap<CommId, (Link<A>, Option<Instant>)>,
    deadlines: BTreeSet<(Instant, CommId)>,
    /// Finds repeated requests, also in timewait.
    by_remote_id: BTreeMap<(Guid, CommId), CommId>,
    /// Finds stale connections. A peer may use its QP again once we are in timewait.
    by_remote_qp: BTreeMap<(Guid, Qpn), CommId>,
    /// How many connections of each listener are at each stage.
    load: BTreeMap<(ServiceId, Stage), usize>,
    /// Half-open connections that have ended. IDs rise, so the first is the oldest.
    failed: BTreeSet<CommId>,
}

impl<A> Default for Table<A> {
    fn default() -> Self {
        let (links, deadlines, by_remote_id, by_remote_qp, load, failed) = Default::default();
        Self { links, deadlines, by_remote_id, by_remote_qp, load, failed }
    }
}

impl<A> Table<A> {
    pub fn len(&self) -> usize {
        self.links.len()
    }

    pub fn get(&self, id: CommId) -> Option<&Link<A>> {
        self.links.get(&id).map(|(link, _)| link)
    }

    pub fn get_mut(&mut self, id: CommId) -> Option<&mut Link<A>> {
        self.links.get_mut(&id).map(|(link, _)| link)
    }

    /// The connection that both IDs name.
    pub fn pair(&self, id: CommId, remote_id: CommId) -> Option<&Link<A>> {
        self.get(id).filter(|link| link.remote.id == remote_id)
    }

    pub fn with_remote_id(&self, guid: Guid, remote_id: CommId) -> Option<CommId> {
        self.by_remote_id.get(&(guid, remote_id)).copied()
    }

    pub fn with_remote_qp(&self, guid: Guid, qpn: Qpn) -> Option<CommId> {
        self.by_remote_qp.get(&(guid, qpn)).copied()
    }

    /// How many requests for `service` are neither accepted nor rejected.
    pub fn undecided(&self, service: ServiceId) -> usize {
        self.load.get(&(service, Stage::Undecided)).copied().unwrap_or(0)
    }

    /// How many are accepted, and wait for their client's RTU.
    pub fn unconfirmed(&self, service: ServiceId) -> usize {
        self.load.get(&(service, Stage::Unconfirmed)).copied().unwrap_or(0)
    }

    /// How many of those come from one adapter.
    pub fn unconfirmed_by(&self, service: ServiceId, adapter: Guid) -> usize {
        self.load.get(&(service, Stage::UnconfirmedBy(adapter))).copied().unwrap_or(0)
    }

    /// The oldest half-open connection that has ended, if there are more than `limit`.
    pub fn failed_beyond(&self, limit: usize) -> Option<CommId> {
        self.failed.first().copied().filter(|_| self.failed.len() > limit)
    }

    pub fn insert(&mut self, id: CommId, link: Link<A>) {
        for key in load(&link) {
            *self.load.entry(key).or_default() += 1;
        }
        self.links.insert(id, (link, None));
    }

    /// Notes the other end, which no other connection may have.
    pub fn bind(&mut self, id: CommId, remote: Remote) {
        let Some(link) = self.get_mut(id) else { return };
        link.remote = remote;
        self.by_remote_id.insert((remote.guid, remote.id), id);
        self.by_remote_qp.insert((remote.guid, remote.qpn), id);
    }

    /// Changes the state, and stops the old one's timer and resends.
    pub fn enter(&mut self, id: CommId, state: State) {
        self.set_deadline(id, None);
        let Some((link, _)) = self.links.get_mut(&id) else { return };
        link.resend = None;
        if matches!(state, State::TimeWait(_)) {
            remove_if_ours(&mut self.by_remote_qp, (link.remote.guid, link.remote.qpn), id);
        }
        link.half_open &= !matches!(state, State::Established);
        for key in load(link) {
            if let Some(count @ 2..) = self.load.remove(&key) {
                self.load.insert(key, count - 1);
            }
        }
        link.state = state;
        for key in load(link) {
            *self.load.entry(key).or_default() += 1;
        }
        if link.half_open && load(link).next().is_none() {
            self.failed.insert(id);
        }
    }

    pub fn remove(&mut self, id: CommId) {
        self.enter(id, State::TimeWait(None));
        self.failed.remove(&id);
        if let Some((link, _)) = self.links.remove(&id) {
            remove_if_ours(&mut self.by_remote_id, (link.remote.guid, link.remote.id), id);
        }
    }

    pub fn set_deadline(&mut self, id: CommId, deadline: Option<Instant>) {
        let Some((_, current)) = self.links.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(current, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|at| (at, id)));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(at, _)| at)
    }

    /// A connection whose deadline has passed, and now has none.
    pub fn take_due(&mut self, now: Instant) -> Option<CommId> {
        let &(_, id) = self.deadlines.first().filter(|(at, _)| *at <= now)?;
        self.set_deadline(id, None);
        Some(id)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let indexed = self.deadlines.len() + self.by_remote_id.len() + self.by_remote_qp.len();
        self.links.len() + indexed + self.load.len() + self.failed.len() == 0
    }
}

fn remove_if_ours<K: Ord>(index: &mut BTreeMap<K, CommId>, key: K, id: CommId) {
    if index.get(&key) == Some(&id) {
        index.remove(&key);
    }
}
