//! How the engine gets from one session to the next.

use std::time::Instant;

use super::admission::Step;
use super::engine::Engine;
use super::path::Path;
use super::session::Session;
use crate::Error;

/// Why a session that works is given up.
pub(super) enum Leave {
    /// Its port does not serve a LUN that is being opened.
    Refused(Error),
    /// The session that stands by on this path may be optimised.
    For(usize),
}

/// What the log has been told.
#[derive(Clone, Copy)]
pub(super) enum Notice {
    None,
    /// Another path is being tried of our own accord, so its failure is no news.
    Trial,
    Lost(Instant),
}

impl Engine {
    /// Makes `session` the present one. It carries no I/O until it is admitted.
    pub fn install(&mut self, mut session: Session) {
        self.paths.iter_mut().for_each(Path::cancel);
        self.sleeper.forget();
        self.nexus.attach(std::mem::take(&mut session.channel_states));
        self.session = Some(session);
        self.generation += 1;
    }

    pub fn admit(&mut self) {
        let Some(session) = &mut self.session else { return };
        session.is_witness = true;
        let (index, now) = (session.path, self.runtime.now());
        let Path { target, port, .. } = &self.paths[index];
        match std::mem::replace(&mut self.notice, Notice::None) {
            // As loud as the loss, so that whoever saw the one sees the other.
            Notice::Lost(since) => tracing::warn!(
                "recovered after {:.1?}: connected to {} through {port}",
                now.saturating_duration_since(since),
                target.route
            ),
            _ if self.was_admitted => {}
            _ => tracing::info!("connected to {} through {port}", target.route),
        }
        self.paths.iter_mut().for_each(Path::forgive);
        self.admission.restart();
        self.nexus.admit();
        self.was_admitted = true;
        self.confirm_standbys(index, now);
    }

    /// Goes to another path, for a LUN that the present one does not serve.
    pub fn leave(&mut self, cause: Error) {
        self.leave = Some(Leave::Refused(cause));
        self.nexus.doubt();
    }

    #[cold]
    pub fn recover(&mut self, now: Instant) {
        if self.session.is_none() {
            self.find_session(now);
        }
        self.dispatch();
        if self.session.is_none() || !self.admission.can_step(&self.nexus) {
            return;
        }
        match self.leave.take() {
            Some(Leave::Refused(error)) => return self.refuse(error),
            Some(Leave::For(path)) => self.try_path(path),
            None => {}
        }
        let Some(session) = &self.session else { return };
        match self.admission.step(&mut self.nexus, &mut self.paths, session, now) {
            Ok(Step::Wait) => {}
            Ok(Step::Start(job, buffer)) => _ = self.enqueue(job, buffer),
            Ok(Step::Passed) => self.admit(),
            Err(error) if error.is_inaccessible() => self.refuse(error),
            Err(error) => self.fail(error),
        }
        self.dispatch();
    }

    /// Takes a session that stands by, or else logs in on every path at once.
    fn find_session(&mut self, now: Instant) {
        if let Some(session) = self.take_standby(now) {
            return self.install(session);
        }
        let beside_others = self.paths.iter().any(|path| path.standby.session.is_some());
        for index in 0..self.paths.len() {
            if self.paths[index].standby.session.is_some() {
                continue;
            }
            match self.paths[index].poll(now, beside_others) {
                Ok(None) => {}
                Ok(Some(session)) => return self.install(session),
                Err(error) => {
                    tracing::debug!("{error}");
                    self.note_failure(index, error);
                }
            }
        }
    }

    /// Takes the present session out of use.
    pub fn take_session(&mut self) -> Option<Session> {
        let session = self.session.take()?;
        self.generation += 1;
        self.was_admitted = false;
        self.leave = None;
        self.admission.restart();
        Some(session)
    }

    /// The session is kept, since its port may serve again, and it is a witness of the cache.
    fn refuse(&mut self, error: Error) {
        let Some(path) = self.set_aside() else { return };
        self.paths[path].standby.has_refused = true;
        self.announce(path, &error);
        self.note_failure(path, error);
    }

    /// Ends the session. Its keys are dead before any of its commands is finished or sent again.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        let Some(session) = self.take_session() else { return };
        let path = session.path;
        self.announce(path, &error);
        drop(session.end(&self.nexus, &mut self.buffers));
        self.note_failure(path, error);
    }

    fn announce(&mut self, path: usize, error: &Error) {
        let route = self.paths[path].target.route;
        if matches!(self.notice, Notice::None) {
            tracing::warn!("reconnecting to {route}: {error}");
        } else {
            tracing::debug!("{route} is not used: {error}");
        }
        self.notice = match self.notice {
            Notice::None => Notice::Lost(self.runtime.now()),
            Notice::Trial => Notice::None,
            lost => lost,
        };
    }

    fn note_failure(&mut self, path: usize, error: Error) {
        let now = self.runtime.now();
        self.paths[path].back_off(now);
        self.paths[path].standby.note_failure(now);
        self.nexus.lose(error, now);
        let dead: Option<Vec<_>> =
            self.paths.iter().map(|path| path.port.device().check().err()).collect();
        if let Some(error) = dead.and_then(|mut errors| errors.pop()) {
            self.nexus.halt(error.into());
        }
    }
}
