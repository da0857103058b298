//! Multicast groups: those that we listen to, and those that we only send to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferrib_mad::Lease;
use ferrib_verbs::{AddressHandle, QpControl};
use ferrib_wire::mad::sa::{JoinState, McMemberRecord, Query, Selector};
use ferrib_wire::{Gid, PKey};

use super::diagnosis::Diagnosis;
use super::types::{Progress, Resources};
use crate::sa_query::{SaQuery, Withdrawals};
use crate::{Error, Result};

const MAX_GROUPS: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A group that we only send to is left when it has had no packet for this long.
const IDLE: Duration = Duration::from_secs(60);

pub(super) struct Groups {
    qp: QpControl,
    pkey: PKey,
    pub(super) broadcast: Gid,
    /// The broadcast group as the subnet administrator gave it. All others get its settings.
    pub(super) broadcast_record: Option<McMemberRecord>,
    /// Why the broadcast group could not be joined.
    pub(super) error: Option<String>,
    diagnosis: Option<Diagnosis>,
    groups: BTreeMap<Gid, Group>,
}

struct Group {
    listening: bool,
    state: State,
    failures: u32,
    used: Instant,
}

enum State {
    Due(Instant),
    Joining(SaQuery<Lease<McMemberRecord>>),
    Joined(Lease<McMemberRecord>, AddressHandle),
}

impl Group {
    fn new(listening: bool, now: Instant) -> Self {
        Self { listening, state: State::Due(now), failures: 0, used: now }
    }

    /// An old subnet manager knows no send-only member that may create a group.
    fn join_state(&self) -> JoinState {
        if self.listening || self.failures % 2 == 1 {
            JoinState::FULL
        } else {
            JoinState::SEND_ONLY_FULL
        }
    }

    fn leave(self, gid: Gid, qp: &QpControl, withdrawals: &mut Withdrawals) {
        match self.state {
            State::Due(_) => {}
            State::Joining(query) => withdrawals.add_later(query, Lease::release),
            State::Joined(lease, _) => {
                if self.listening
                    && let Err(error) = qp.detach_multicast(gid)
                {
                    tracing::debug!("{error}");
                }
                withdrawals.add(lease.release());
            }
        }
    }
}

impl Groups {
    pub(super) fn new(qp: QpControl, pkey: PKey, broadcast: Gid, now: Instant) -> Self {
        let groups = BTreeMap::from([(broadcast, Group::new(true, now))]);
        Self { qp, pkey, broadcast, broadcast_record: None, error: None, diagnosis: None, groups }
    }

    /// Listens to the broadcast group and exactly these.
    pub(super) fn listen(
        &mut self,
        resources: &mut Resources,
        mut wanted: BTreeSet<Gid>,
        now: Instant,
    ) {
        wanted.insert(self.broadcast);
        for (gid, group) in
            self.groups.extract_if(.., |gid, it| it.listening != wanted.contains(gid))
        {
            group.leave(gid, &self.qp, &mut resources.withdrawals);
        }
        for gid in wanted.into_iter().take(MAX_GROUPS) {
            self.groups.entry(gid).or_insert(Group::new(true, now));
        }
        resources.wake.raise();
    }

    /// The address of a group, which is joined for sending if need be.
    pub(super) fn resolve(
        &mut self,
        resources: &Resources,
        gid: Gid,
        now: Instant,
    ) -> Progress<&AddressHandle> {
        if !self.groups.contains_key(&gid) {
            if self.groups.len() >= MAX_GROUPS {
                return Progress::Failed;
            }
            resources.wake.raise();
        }
        let group = self.groups.entry(gid).or_insert(Group::new(false, now));
        group.used = now;
        match &group.state {
            State::Joined(_, handle) => Progress::Done(handle),
            State::Due(due) if *due > now => Progress::Failed,
            State::Due(_) | State::Joining(_) => Progress::Waiting,
        }
    }

    /// Whether every group that we listen to has been tried.
    pub(super) fn is_settled(&self) -> bool {
        let tried = |group: &Group| group.failures > 0 || matches!(group.state, State::Joined(..));
        self.groups.values().all(|group| !group.listening || tried(group))
    }

    /// Takes answers, asks again and forgets idle groups. Returns when to come back.
    pub(super) fn step(&mut self, resources: &mut Resources, now: Instant) -> Option<Instant> {
        for (gid, group) in
            self.groups.extract_if(.., |_, it| !it.listening && it.used + IDLE <= now)
        {
            group.leave(gid, &self.qp, &mut resources.withdrawals);
        }
        let joining = self.groups.iter().filter(|(_, it)| matches!(it.state, State::Joining(_)));
        let gids: Vec<Gid> = joining.map(|(&gid, _)| gid).collect();
        gids.iter().for_each(|&gid| self.take_answer(resources, gid, now));
        if let Some(cause) = self.diagnosis.as_mut().and_then(Diagnosis::poll) {
            self.error = Some(cause);
            self.diagnosis = None;
        }
        let mut next = None;
        for (&gid, group) in &mut self.groups {
            let model = match &self.broadcast_record {
                _ if gid == self.broadcast => None,
                Some(broadcast_record) => Some(broadcast_record),
                None => continue,
            };
            let due = match group.state {
                State::Due(due) if due > now => Some(due),
                State::Due(_) => {
                    let partition = || Query::new().with(McMemberRecord::PKEY, self.pkey);
                    let settings = model.map_or_else(partition, settings);
                    let pending = resources.sa.join(gid, group.join_state(), settings);
                    group.state = State::Joining(SaQuery::new(pending, &resources.wake));
                    None
                }
                _ => (!group.listening).then(|| group.used + IDLE),
            };
            next = next.into_iter().chain(due).min();
        }
        next
    }

    fn take_answer(&mut self, resources: &Resources, gid: Gid, now: Instant) {
        let Some(group) = self.groups.get_mut(&gid) else { return };
        let State::Joining(query) = &group.state else { return };
        let Some(answer) = query.take() else { return };
        let attach = |lease: Lease<McMemberRecord>| -> Result<State> {
            let handle = resources.pd.address_handle(&resources.port, &lease.address())?;
            if group.listening {
                self.qp.attach_multicast(gid)?;
            }
            self.broadcast_record =
                self.broadcast_record.or((gid == self.broadcast).then(|| lease.record()));
            Ok(State::Joined(lease, handle))
        };
        group.state = answer.map_err(Into::into).and_then(attach).unwrap_or_else(|error| {
            tracing::debug!("cannot join {gid}: {error}");
            if gid == self.broadcast && self.diagnosis.is_none() {
                let is_refusal = matches!(&error, Error::Mad(error) if error.status().is_some());
                let start = || Diagnosis::start(resources, self.pkey, error.to_string()).ok();
                self.diagnosis = is_refusal.then(start).flatten();
                if self.diagnosis.is_none() {
                    self.error = Some(error.to_string());
                }
            }
            group.failures = group.failures.saturating_add(1);
            let fall_back = !group.listening && group.failures == 1;
            let pause = (FIRST_PAUSE * (1 << (group.failures - 1).min(8))).min(LONGEST_PAUSE);
            State::Due(if fall_back { now } else { now + pause })
        });
    }

    pub(super) fn leave_all(&mut self, withdrawals: &mut Withdrawals) {
        for (gid, group) in std::mem::take(&mut self.groups) {
            group.leave(gid, &self.qp, withdrawals);
        }
    }
}

/// What a join must give, in case it creates the group.
fn settings(broadcast_record: &McMemberRecord) -> Query<McMemberRecord> {
    Query::new()
        .with(McMemberRecord::QKEY, broadcast_record.qkey())
        .with(McMemberRecord::PKEY, broadcast_record.pkey())
        .with(McMemberRecord::MTU_SELECTOR, Selector::EXACTLY)
        .with(McMemberRecord::MTU, broadcast_record.mtu())
        .with(McMemberRecord::RATE_SELECTOR, Selector::EXACTLY)
        .with(McMemberRecord::RATE, broadcast_record.rate())
        .with(McMemberRecord::SL, broadcast_record.sl())
        .with(McMemberRecord::TRAFFIC_CLASS, broadcast_record.traffic_class())
        .with(McMemberRecord::FLOW_LABEL, broadcast_record.flow_label())
        .with(McMemberRecord::HOP_LIMIT, broadcast_record.hop_limit())
}
