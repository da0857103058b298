//! The cache of paths to neighbours' ports.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrib_verbs::AddressHandle;
use ferrib_verbs::ip::neighbours::CAPACITY;
use ferrib_wire::mad::sa::{PathRecord, Query};
use ferrib_wire::{Gid, Lid, Mtu, PKey};

use super::{Progress, Services};
use crate::Result;
use crate::awaited::Awaited;

/// How long a failed query is believed.
const HOLD_DOWN: Duration = Duration::from_secs(1);
/// A path that has had no packet for this long may be forgotten.
const IDLE: Duration = Duration::from_secs(60);

pub(super) struct Path {
    pub(super) handle: AddressHandle,
    pub(super) mtu: Mtu,
}

enum State {
    Asking(Awaited<PathRecord>),
    Known(Path),
    FailedUntil(Instant),
}

pub(super) struct Paths {
    pkey: PKey,
    /// Each with the time of its last use.
    entries: BTreeMap<Gid, (State, Instant)>,
}

impl Paths {
    pub(super) fn new(pkey: PKey) -> Self {
        Self { pkey, entries: BTreeMap::new() }
    }

    /// The path to `gid`, which is asked for if need be.
    pub(super) fn way(&mut self, services: &Services, gid: Gid, now: Instant) -> Progress<&Path> {
        if self.entries.len() >= CAPACITY && !self.entries.contains_key(&gid) {
            self.entries.retain(|_, (_, used)| *used + IDLE > now);
            if self.entries.len() >= CAPACITY {
                return Progress::Failed;
            }
        }
        let (state, used) = self.entries.entry(gid).or_insert((State::FailedUntil(now), now));
        *used = now;
        if matches!(state, State::FailedUntil(until) if *until <= now) {
            let query = Query::new().with(PathRecord::DGID, gid).with(PathRecord::PKEY, self.pkey);
            *state = State::Asking(Awaited::new(services.sa.path_for(query), &services.wake));
        }
        if let State::Asking(awaited) = state
            && let Some(answer) = awaited.take()
        {
            *state = path(services, answer).map(State::Known).unwrap_or_else(|error| {
                tracing::debug!("no path to {gid}: {error}");
                State::FailedUntil(now + HOLD_DOWN)
            });
        }
        match state {
            State::Asking(_) => Progress::Waiting,
            State::Known(path) => Progress::Done(path),
            State::FailedUntil(_) => Progress::Failed,
        }
    }

    /// Notes that the port `gid` has sent from `lid`. Returns whether it has moved there.
    pub(super) fn heard_from(&mut self, gid: Gid, lid: Lid) -> bool {
        let entry = self.entries.get(&gid).map(|(state, _)| state);
        let moved = matches!(entry, Some(State::Known(path)) if path.handle.address().lid != lid);
        if moved || matches!(entry, Some(State::FailedUntil(_))) {
            self.entries.remove(&gid);
        }
        moved
    }
}

fn path(services: &Services, answer: ferrib_mad::Result<PathRecord>) -> Result<Path> {
    let record = answer?;
    let mut address = services.mad.route(&(&record).into())?;
    address.rate = Some(record.rate());
    let handle = services.pd.address_handle(&services.port, &address)?;
    Ok(Path { handle, mtu: record.mtu().unwrap_or(Mtu::Bytes256) })
}
