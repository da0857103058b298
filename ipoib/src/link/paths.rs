//! The cache of paths to neighbours' ports.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrib_inet::neighbours::CAPACITY;
use ferrib_verbs::AddressHandle;
use ferrib_wire::mad::sa::{PathRecord, Query};
use ferrib_wire::{Gid, Lid, Mtu, PKey};

use super::types::{Progress, Resources};
use crate::Result;
use crate::sa_query::SaQuery;

/// How long a failed query is believed.
const HOLD_DOWN: Duration = Duration::from_secs(1);
/// As many as there can be packets that wait. Further paths wait their turn.
const MAX_QUERIES: usize = 256;

pub(super) struct Path {
    pub(super) handle: AddressHandle,
    pub(super) mtu: Mtu,
}

enum State {
    Known(Path),
    FailedUntil(Instant),
}

pub(super) struct Paths {
    pkey: PKey,
    /// Each with the time of its last use.
    entries: BTreeMap<Gid, (State, Instant)>,
    queries: BTreeMap<Gid, SaQuery<PathRecord>>,
}

impl Paths {
    pub(super) fn new(pkey: PKey) -> Self {
        Self { pkey, entries: BTreeMap::new(), queries: BTreeMap::new() }
    }

    /// The path to `gid`, which is asked for if need be.
    pub(super) fn resolve(
        &mut self,
        resources: &Resources,
        gid: Gid,
        now: Instant,
    ) -> Progress<&Path> {
        match self.entries.get_mut(&gid) {
            Some((State::Known(path), used)) => {
                *used = now;
                return Progress::Done(path);
            }
            Some((State::FailedUntil(until), _)) if *until > now => return Progress::Failed,
            _ => {}
        }
        if self.queries.len() < MAX_QUERIES {
            let query = Query::new().with(PathRecord::DGID, gid).with(PathRecord::PKEY, self.pkey);
            let ask = || SaQuery::new(resources.sa.path_for(query), &resources.wake);
            self.queries.entry(gid).or_insert_with(ask);
        }
        Progress::Waiting
    }

    /// Takes the subnet administrator's answers.
    pub(super) fn step(&mut self, resources: &Resources, now: Instant) {
        let answered = |(&gid, query): (&Gid, &SaQuery<_>)| Some((gid, query.take()?));
        for (gid, answer) in self.queries.iter().filter_map(answered).collect::<Vec<_>>() {
            self.queries.remove(&gid);
            let state = path(resources, answer).map(State::Known).unwrap_or_else(|error| {
                tracing::debug!("no path to {gid}: {error}");
                State::FailedUntil(now + HOLD_DOWN)
            });
            self.make_room(now);
            self.entries.insert(gid, (state, now));
        }
    }

    /// Forgets failures that have lapsed, or else the oldest failure, or else the idlest path.
    fn make_room(&mut self, now: Instant) {
        if self.entries.len() >= CAPACITY {
            self.entries
                .retain(|_, (state, _)| !matches!(state, State::FailedUntil(it) if *it <= now));
        }
        if self.entries.len() >= CAPACITY {
            let worth = |(_, (state, used)): &(_, &(State, Instant))| {
                (matches!(state, State::Known(_)), *used)
            };
            let least = self.entries.iter().min_by_key(worth).map(|(gid, _)| *gid);
            if let Some(gid) = least {
                self.entries.remove(&gid);
            }
        }
    }

    /// Notes that the port `gid` has sent from `lid`. Returns whether its LID has changed.
    pub(super) fn heard_from(&mut self, gid: Gid, lid: Lid) -> bool {
        let entry = self.entries.get(&gid).map(|(state, _)| state);
        let moved = matches!(entry, Some(State::Known(path)) if path.handle.address().lid != lid);
        if moved || matches!(entry, Some(State::FailedUntil(_))) {
            self.entries.remove(&gid);
        }
        moved
    }
}

fn path(resources: &Resources, answer: ferrib_mad::Result<PathRecord>) -> Result<Path> {
    let record = answer?;
    let handle = resources.pd.address_handle(&resources.port, &resources.sa.address(&record)?)?;
    Ok(Path { handle, mtu: record.mtu().unwrap_or(Mtu::Bytes256) })
}
