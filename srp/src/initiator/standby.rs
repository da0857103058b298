//! Sessions that are logged in and carry no commands.
//!
//! There are two causes to have one. ALUA may call the present path slow, and another is tried
//! without giving it up. Or a disk has a write cache and no verifier: then only a session that
//! outlives a failover shows that the target did not restart, and that a flush may succeed.

use std::time::{Duration, Instant};

use ferrib_verbs::runtime::earliest;

use super::engine::Engine;
use super::recovery::{Leave, Notice};
use super::session::Session;
use crate::nexus::TICK;

/// A login holds up the caller's thread for a moment, so a dead path is not tried often.
const LOGIN_INTERVAL: Duration = Duration::from_secs(5);
/// How soon a path that was no better is tried again. Its news may have gone to another initiator.
const TRIAL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Standby {
    pub session: Option<Session>,
    /// Whether that session was set aside because its port did not serve a disk.
    pub has_refused: bool,
    login_at: Option<Instant>,
    trial_at: Option<Instant>,
}

impl Standby {
    pub fn note_failure(&mut self, now: Instant) {
        self.login_at = Some(now + LOGIN_INTERVAL);
        self.trial_at = self.session.is_some().then(|| now + TRIAL_INTERVAL);
    }

    fn forget_if_closed(&mut self, now: Instant) {
        if self.session.take_if(|session| session.was_closed_by_target()).is_some() {
            self.note_failure(now);
        }
    }

    fn is_witness(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_witness)
    }
}

impl Engine {
    /// Has the other paths looked at soon.
    pub fn review_standbys(&mut self) {
        self.standbys_due = (self.paths.len() > 1).then(|| self.runtime.now());
    }

    /// The session on `present` has just answered, so after every standby's login.
    pub fn confirm_standbys(&mut self, present: usize, now: Instant) {
        let target = self.paths[present].target.target_id();
        let is_slow = self.nexus.is_non_optimised();
        for (index, path) in self.paths.iter_mut().enumerate() {
            let is_same_target = path.target.target_id() == target;
            path.standby.session.iter_mut().for_each(|it| it.is_witness = is_same_target);
            if !is_slow {
                path.standby.trial_at = None;
            } else if index == present {
                path.standby.trial_at = Some(now + TRIAL_INTERVAL);
            }
        }
        self.review_standbys();
    }

    /// Logs in where a standby is wanted, and decides whether to try one.
    #[cold]
    pub fn tend_standbys(&mut self, now: Instant) {
        self.standbys_due = None;
        let Some(present) = self.path() else { return };
        let target = self.paths[present].target.target_id();
        let is_slow = self.nexus.is_non_optimised();
        let needs_witness = self.nexus.disks.iter().any(|disk| disk.cache.needs_witness());
        for index in (0..self.paths.len()).filter(|&index| index != present) {
            let path = &mut self.paths[index];
            path.standby.forget_if_closed(now);
            let is_wanted = is_slow || (needs_witness && path.target.target_id() == target);
            let due = match path.standby.session {
                Some(_) if is_slow => self.plan_trial(index, now),
                None if is_wanted || path.descriptor().is_some() => self.log_in_beside(index, now),
                _ => None,
            };
            self.standbys_due = earliest(self.standbys_due, due);
        }
    }

    /// Returns when to go on.
    fn log_in_beside(&mut self, index: usize, now: Instant) -> Option<Instant> {
        let path = &mut self.paths[index];
        if let Some(later) = path.standby.login_at.filter(|&at| now < at) {
            return Some(later);
        }
        match path.poll(now, true) {
            Ok(None) => {}
            Ok(Some(session)) => {
                path.standby.session = Some(session);
                path.standby.has_refused = false;
                // It is a witness once the present session has answered again.
                self.nexus.doubt();
            }
            Err(error) => {
                tracing::debug!("{error}");
                path.standby.note_failure(now);
            }
        }
        Some(now + TICK)
    }

    /// Returns when to go on.
    fn plan_trial(&mut self, index: usize, now: Instant) -> Option<Instant> {
        if let Some(later) = self.paths[index].standby.trial_at.filter(|&at| now < at) {
            return Some(later);
        }
        if self.nexus.is_admitted() && self.keeps_the_cache(index) {
            self.leave = Some(Leave::For(index));
            self.nexus.doubt();
        }
        Some(now + TICK)
    }

    /// Whether a change to this path would fail no flush.
    fn keeps_the_cache(&self, index: usize) -> bool {
        let mut caches = self.nexus.disks.iter().map(|disk| &disk.cache);
        self.paths[index].standby.is_witness()
            || !caches.any(|cache| cache.needs_witness() && cache.has_unflushed())
    }

    /// Exchanges the present session, which is drained, for the one that stands by on a path.
    pub fn try_path(&mut self, index: usize) {
        if self.keeps_the_cache(index)
            && let Some(session) = self.paths[index].standby.session.take()
        {
            self.set_aside();
            self.install(session);
            self.notice = Notice::Trial;
        }
    }

    /// Has the present session, which is drained, stand by. Returns its path.
    pub fn set_aside(&mut self) -> Option<usize> {
        let mut session = self.take_session()?;
        let path = session.path;
        session.channel_states = self.nexus.detach();
        self.paths[path].standby.session = Some(session);
        self.paths[path].standby.has_refused = false;
        Some(path)
    }

    /// The best session to go on with. One that has refused waits until all other paths have failed.
    pub fn take_standby(&mut self, now: Instant) -> Option<Session> {
        self.paths.iter_mut().for_each(|path| path.standby.forget_if_closed(now));
        let oldest_failure = self.paths.iter().map(|path| path.failed_at).min()?;
        let usable = self.paths.iter_mut().filter(|path| {
            let has_turn = path.failed_at == oldest_failure && path.is_due(now);
            path.standby.session.is_some() && (!path.standby.has_refused || has_turn)
        });
        usable.min_by_key(|path| !path.standby.is_witness())?.standby.session.take()
    }
}
