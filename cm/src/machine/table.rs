//! The connections of a port, and every way to find one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ferrib_wire::internal::cm::CommId;
use ferrib_wire::{Guid, Qpn, ServiceId};

use super::{Conn, Remote, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Undecided,
    Unconfirmed,
    UnconfirmedBy(Guid),
}

/// The counts that a connection adds to.
fn load<A>(conn: &Conn<A>) -> impl Iterator<Item = (ServiceId, Stage)> + use<A> {
    let keys = match &conn.state {
        State::ReqReceived(request) => [Some((request.service_id(), Stage::Undecided)), None],
        State::RepSent(service) => [Stage::Unconfirmed, Stage::UnconfirmedBy(conn.remote.guid)]
            .map(|stage| Some((*service, stage))),
        _ => [None; 2],
    };
    keys.into_iter().flatten()
}

#[derive(Debug)]
pub(super) struct Table<A> {
    conns: BTreeMap<CommId, (Conn<A>, Option<Instant>)>,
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
        Self {
            conns: Default::default(),
            deadlines: Default::default(),
            by_remote_id: Default::default(),
            by_remote_qp: Default::default(),
            load: Default::default(),
            failed: Default::default(),
        }
    }
}

impl<A> Table<A> {
    pub fn len(&self) -> usize {
        self.conns.len()
    }

    pub fn get(&self, id: CommId) -> Option<&Conn<A>> {
        self.conns.get(&id).map(|(conn, _)| conn)
    }

    pub fn get_mut(&mut self, id: CommId) -> Option<&mut Conn<A>> {
        self.conns.get_mut(&id).map(|(conn, _)| conn)
    }

    /// The connection that both IDs name.
    pub fn pair(&self, id: CommId, remote_id: CommId) -> Option<&Conn<A>> {
        self.get(id).filter(|conn| conn.remote.id == remote_id)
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

    pub fn insert(&mut self, id: CommId, conn: Conn<A>) {
        for key in load(&conn) {
            *self.load.entry(key).or_default() += 1;
        }
        self.conns.insert(id, (conn, None));
    }

    /// Notes the other end, which no other connection may have.
    pub fn bind(&mut self, id: CommId, remote: Remote) {
        let Some(conn) = self.get_mut(id) else { return };
        conn.remote = remote;
        self.by_remote_id.insert((remote.guid, remote.id), id);
        self.by_remote_qp.insert((remote.guid, remote.qpn), id);
    }

    /// Changes the state, and stops the old one's timer and resends.
    pub fn enter(&mut self, id: CommId, state: State) {
        self.set_deadline(id, None);
        let Some((conn, _)) = self.conns.get_mut(&id) else { return };
        conn.resend = None;
        if matches!(state, State::TimeWait(_)) {
            remove_if_ours(&mut self.by_remote_qp, (conn.remote.guid, conn.remote.qpn), id);
        }
        conn.half_open &= !matches!(state, State::Established);
        for key in load(conn) {
            if let Some(count @ 2..) = self.load.remove(&key) {
                self.load.insert(key, count - 1);
            }
        }
        conn.state = state;
        for key in load(conn) {
            *self.load.entry(key).or_default() += 1;
        }
        if conn.half_open && load(conn).next().is_none() {
            self.failed.insert(id);
        }
    }

    pub fn remove(&mut self, id: CommId) {
        self.enter(id, State::TimeWait(None));
        self.failed.remove(&id);
        if let Some((conn, _)) = self.conns.remove(&id) {
            remove_if_ours(&mut self.by_remote_id, (conn.remote.guid, conn.remote.id), id);
        }
    }

    pub fn set_deadline(&mut self, id: CommId, deadline: Option<Instant>) {
        let Some((_, current)) = self.conns.get_mut(&id) else { return };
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
        self.conns.len() + indexed + self.load.len() + self.failed.len() == 0
    }
}

fn remove_if_ours<K: Ord>(index: &mut BTreeMap<K, CommId>, key: K, id: CommId) {
    if index.get(&key) == Some(&id) {
        index.remove(&key);
    }
}
