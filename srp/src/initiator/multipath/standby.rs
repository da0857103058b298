//! Sessions that are logged in and carry no commands.
//!
//! There are two reasons to have one. ALUA may call the present path slow, and another is tried
//! without giving it up. Or a disk has a write cache and no verifier: then only a session that
//! outlives a failover shows that the target did not restart, and that a flush may succeed.

use std::time::Instant;

use ferrib_verbs::runtime::earliest;

use super::path::TRIAL_INTERVAL;
use super::{LogState, Multipath, PathChange};
use crate::initiator::session::Session;
use crate::nexus::{Nexus, TICK};

impl Multipath {
    /// Makes [`maintain_standbys`](Self::maintain_standbys) due now.
    pub(super) fn schedule_standbys(&mut self) {
        self.standbys_due = (self.paths.len() > 1).then(|| self.runtime.now());
    }

    /// The session on `present` has just answered, so it overlaps every standby's.
    pub(super) fn confirm_standbys(&mut self, present: usize, nexus: &Nexus, now: Instant) {
        let target = self.paths[present].target.target_id();
        let is_slow = nexus.is_non_optimised();
        for (index, path) in self.paths.iter_mut().enumerate() {
            if let Some(session) = &mut path.standby.session {
                session.proves_no_restart = path.target.target_id() == target;
            }
            if !is_slow {
                path.standby.trial_at = None;
            } else if index == present {
                path.standby.trial_at = Some(now + TRIAL_INTERVAL);
            }
        }
        self.schedule_standbys();
    }

    /// Logs in where a standby is wanted, and decides whether to try one.
    #[cold]
    pub fn maintain_standbys(&mut self, nexus: &mut Nexus, now: Instant) {
        self.standbys_due = None;
        let Some(present) = self.path() else { return };
        let target = self.paths[present].target.target_id();
        let is_slow = nexus.is_non_optimised();
        let needs_standby = nexus.disks.iter().any(|disk| disk.cache.needs_standby());
        for index in (0..self.paths.len()).filter(|&index| index != present) {
            let path = &mut self.paths[index];
            path.standby.forget_if_closed(now);
            let is_wanted = is_slow || (needs_standby && path.target.target_id() == target);
            let is_logging_in = path.descriptor().is_some();
            let due = match path.standby.session {
                Some(_) if is_slow => Some(self.plan_trial(index, nexus, now)),
                None if is_wanted || is_logging_in => Some(self.log_in_standby(index, nexus, now)),
                _ => None,
            };
            self.standbys_due = earliest(self.standbys_due, due);
        }
    }

    /// Returns when to go on.
    fn log_in_standby(&mut self, index: usize, nexus: &mut Nexus, now: Instant) -> Instant {
        let path = &mut self.paths[index];
        if let Some(later) = path.standby.login_at.filter(|&at| now < at) {
            return later;
        }
        match path.poll(now, true) {
            Ok(None) => {}
            Ok(Some(session)) => {
                path.standby.session = Some(session);
                path.standby.has_refused = false;
                // It proves nothing until the present session has answered again.
                nexus.revalidate();
            }
            Err(error) => {
                tracing::debug!("{error}");
                path.has_failed = path.link_failure().is_none();
                path.standby.note_failure(now);
            }
        }
        now + TICK
    }

    /// Returns when to go on.
    fn plan_trial(&mut self, index: usize, nexus: &mut Nexus, now: Instant) -> Instant {
        if let Some(later) = self.paths[index].standby.trial_at.filter(|&at| now < at) {
            return later;
        }
        if nexus.is_admitted() && self.keeps_the_cache(index, nexus) {
            self.change = Some(PathChange::Try(index));
            nexus.revalidate();
        }
        now + TICK
    }

    /// Whether a change to this path would fail no flush.
    fn keeps_the_cache(&self, index: usize, nexus: &Nexus) -> bool {
        let mut caches = nexus.disks.iter().map(|disk| &disk.cache);
        self.paths[index].standby.proves_no_restart()
            || !caches.any(|cache| cache.needs_standby() && cache.has_unflushed())
    }

    /// Exchanges the present session, which is drained, for the one that stands by on a path.
    pub(super) fn try_path(&mut self, index: usize, nexus: &mut Nexus) {
        if !self.keeps_the_cache(index, nexus) {
            return;
        }
        let Some(session) = self.paths[index].standby.session.take() else { return };
        self.make_standby(nexus);
        self.install(session, nexus);
        self.log_state = LogState::Trial;
    }

    /// Has the present session, which is drained, stand by. Returns its path.
    pub(super) fn make_standby(&mut self, nexus: &mut Nexus) -> Option<usize> {
        let mut session = self.take_session()?;
        let path = session.path;
        for (channel, state) in session.channels.iter_mut().zip(nexus.detach()) {
            channel.standby_state = Some(state);
        }
        self.paths[path].standby.session = Some(session);
        self.paths[path].standby.has_refused = false;
        Some(path)
    }

    /// The best session to go on with. One that has refused waits until all other paths have failed.
    pub(super) fn take_standby(&mut self, now: Instant) -> Option<Session> {
        self.paths.iter_mut().for_each(|path| path.standby.forget_if_closed(now));
        let oldest_failure = self.paths.iter().map(|path| path.failed_at).min()?;
        let usable = self.paths.iter_mut().filter(|path| {
            let has_turn = path.failed_at == oldest_failure && path.is_due(now);
            path.standby.session.is_some() && (!path.standby.has_refused || has_turn)
        });
        usable.min_by_key(|path| !path.standby.proves_no_restart())?.standby.session.take()
    }
}
