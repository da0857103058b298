//! Runs commands over whichever path works. All of it happens inside the caller's polls.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::{Runtime, earliest};
use ferrib_verbs::{Buffer, ProtectionDomain};

use super::admission::Admission;
use super::cargo::{Cargo, edit};
use super::path::Path;
use super::session::{BATCH, Session};
use super::sleeper::Sleeper;
use crate::Error;
use crate::nexus::survey::Description;
use crate::nexus::{Binding, Class, Direction, Job, Nexus, Outcome, TICK, Timeouts};

/// The CM's own timers end every login sooner.
const LONGEST_LOGIN: Duration = Duration::from_secs(600);
/// A stream of completions is interrupted so often for a look at the clock.
const COMPLETIONS_PER_LOOK: u32 = 256;

const SAME_ID: &str = " (the target has stopped, or another program has logged in from this port; \
                       give each its own initiator_ext)";

/// A command that has ended. Its slot is free again.
pub(super) struct Done {
    pub slot: usize,
    pub outcome: Outcome,
    pub buffer: Option<Buffer>,
}

pub(super) struct Engine {
    pub nexus: Nexus,
    pub runtime: Runtime,
    /// Where buffers are registered: on the adapter of the first path that worked.
    pub pd: ProtectionDomain,
    pub paths: Vec<Path>,
    session: Option<Session>,
    cargo: Box<[Cargo]>,
    admission: Admission,
    sleeper: Sleeper,
    next_tick: Instant,
    completions: u32,
}

impl Engine {
    /// Logs in on the first path that works. They are tried in order, so that it is no matter of
    /// chance which disk is opened if they do not all lead to the same.
    pub fn connect(mut paths: Vec<Path>, slots: usize, timeouts: Timeouts) -> Result<Self, Error> {
        let session = first_session(&mut paths)?;
        let device = paths[session.path].port.device();
        let (runtime, pd) = (device.runtime().clone(), device.create_pd()?);
        let mut engine = Self {
            nexus: Nexus::new(slots, timeouts),
            session: None,
            cargo: (0..slots).map(|_| Cargo::new()).collect(),
            admission: Admission::new(&pd)?,
            sleeper: Sleeper::new()?,
            next_tick: runtime.now(),
            completions: 0,
            runtime,
            pd,
            paths,
        };
        engine.install(session)?;
        engine.nexus.admit();
        Ok(engine)
    }

    fn install(&mut self, session: Session) -> Result<(), Error> {
        self.paths.iter_mut().for_each(Path::cancel);
        self.sleeper.forget();
        let keys = self.paths[session.path].shape.keys();
        let credits = &self.session.insert(session).credits;
        credits.iter().try_for_each(|&credits| self.nexus.add_lane(credits, keys))
    }

    /// The path of the present session.
    pub fn path(&self) -> Option<usize> {
        self.session.as_ref().map(|session| session.path)
    }

    /// From now on, a new session is used only if it has this disk. Returns the disk's index.
    pub fn bind(&mut self, description: Description) -> usize {
        self.nexus.disks.push(Binding { lun: description.lun, needs_reset: false, stopped: None });
        self.admission.expect(description, self.path());
        self.nexus.disks.len() - 1
    }

    /// Starts a command, and returns its slot. The caller sees to it that one is free.
    #[inline]
    pub fn start(&mut self, job: Job, buffer: Option<Buffer>) -> usize {
        let slot = self.enqueue(job, buffer);
        self.dispatch();
        slot
    }

    /// The same, but behind other commands it waits for a full batch, or for a poll with no news.
    #[inline]
    pub fn enqueue(&mut self, job: Job, buffer: Option<Buffer>) -> usize {
        let slot = self.nexus.submit(job).expect("each kind of command has slots set aside");
        self.cargo[slot].home = buffer;
        self.dispatch_if_due();
        slot
    }

    #[inline]
    fn dispatch_if_due(&mut self) {
        let queued = self.nexus.queued();
        if queued >= BATCH || (queued > 0 && !self.nexus.is_awaiting()) {
            self.dispatch();
        }
    }

    #[inline]
    pub fn dispatch(&mut self) {
        if let Some(Err(error)) =
            self.session.as_mut().map(|session| session.dispatch(&mut self.nexus, &mut self.cargo))
        {
            self.fail(error);
        }
    }

    /// Handles one completion of the adapter's, or else sends what is queued. It reads no clock.
    #[inline]
    pub fn turn(&mut self) -> bool {
        let Some(session) = &mut self.session else { return false };
        match session.poll(&mut self.nexus, &mut self.cargo) {
            Ok(true) => self.dispatch_if_due(),
            Ok(false) if self.nexus.queued() == 0 => return false,
            Ok(false) => {
                self.dispatch();
                return false;
            }
            Err(error) => self.fail(error),
        }
        true
    }

    #[inline]
    pub fn poll(&mut self) -> Option<Done> {
        loop {
            if let Some((slot, outcome)) = self.nexus.take_finished() {
                match self.unload(slot, outcome) {
                    done if self.nexus.job(slot).class == Class::Admission => {
                        self.admission.answer(done)
                    }
                    done => return Some(done),
                }
            }
            let busy = self.turn();
            self.completions = self.completions.wrapping_add(1);
            if !busy || self.completions.is_multiple_of(COMPLETIONS_PER_LOOK) {
                self.keep_house();
                // With no command to end, a target's requests could keep this loop busy for ever.
                if !self.nexus.has_finished() && (!busy || self.nexus.is_idle()) {
                    return None;
                }
            }
        }
    }

    /// Bytes that the target does not vouch for are wiped, since it may have written anything.
    #[inline]
    fn unload(&mut self, slot: usize, outcome: Outcome) -> Done {
        let (job, mut buffer) = (self.nexus.job(slot), self.cargo[slot].home.take());
        if outcome.transferred < job.len && job.direction == Direction::In {
            let wipe = |at, piece: &mut [u8]| {
                let kept = (outcome.transferred as usize).saturating_sub(at).min(piece.len());
                piece[kept..].fill(0);
            };
            buffer = buffer.and_then(|buffer| edit(buffer, wipe));
        }
        Done { slot, outcome, buffer }
    }

    #[inline]
    fn keep_house(&mut self) {
        if self.nexus.is_admitted() && self.nexus.is_idle() {
            return;
        }
        let now = self.runtime.now();
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.nexus.tick(now).unwrap_or_else(|error| self.fail(error));
            self.dispatch();
        }
        if !self.nexus.is_admitted() && !self.nexus.is_halted() {
            self.recover(now);
        }
    }

    #[cold]
    fn recover(&mut self, now: Instant) {
        for index in 0..self.paths.len() {
            if self.session.is_none() {
                self.dial(index, now);
            }
        }
        let Some(path) = self.path() else { return };
        match self.admission.step(&mut self.nexus, &mut self.paths, path, now) {
            Ok(Some((job, buffer))) => _ = self.start(job, buffer),
            Ok(None) => self.dispatch(),
            Err(error) => self.fail(error),
        }
    }

    fn dial(&mut self, index: usize, now: Instant) {
        match self.paths[index].poll(now) {
            Ok(None) => {}
            Ok(Some(session)) => self.install(session).unwrap_or_else(|error| self.fail(error)),
            Err(error) => {
                tracing::debug!("{error}");
                self.note_failure(index, error);
            }
        }
    }

    /// Ends the session. Its keys are dead before any of its commands is finished or sent again.
    #[cold]
    fn fail(&mut self, error: Error) {
        let Some(session) = self.session.take() else { return };
        let path = session.path;
        if self.nexus.is_admitted() {
            let hint = if session.was_closed_by_target() { SAME_ID } else { "" };
            tracing::warn!("reconnecting to {}: {error}{hint}", self.paths[path].target.route);
        }
        drop(session.end(&self.nexus, &mut self.cargo));
        self.admission.restart();
        self.note_failure(path, error);
    }

    fn note_failure(&mut self, path: usize, error: Error) {
        let now = self.runtime.now();
        self.paths[path].back_off(now);
        self.nexus.lose(error, now);
        let dead: Option<Vec<_>> =
            self.paths.iter().map(|path| path.port.device().check().err()).collect();
        if let Some(error) = dead.and_then(|mut errors| errors.pop()) {
            self.nexus.halt(error.into());
        }
    }

    /// Prepares the descriptor for sleeping, and returns when to poll at the latest.
    pub fn arm(&mut self) -> Option<Instant> {
        self.dispatch();
        let now = self.runtime.now();
        let busy = !self.nexus.is_idle() || self.nexus.is_managing();
        let mut due = busy.then_some(self.next_tick);
        let watching = match &mut self.session {
            Some(session) => {
                session.cq.arm();
                self.sleeper.watch_once(session.cq.as_fd())
            }
            None if self.nexus.is_halted() => self.sleeper.watch([]),
            None => {
                due = self.paths.iter().map(|path| path.due(now)).fold(due, earliest);
                self.sleeper.watch(self.paths.iter().filter_map(Path::descriptor))
            }
        };
        let stalled = self.session.is_some() && !self.nexus.is_admitted() && !busy;
        if self.nexus.has_finished() || stalled {
            return Some(now);
        }
        // Short of descriptors, it still works by the clock alone.
        earliest(due, watching.is_err().then(|| now + TICK))
    }
}

impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sleeper.as_fd()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(session) = self.session.take() {
            session.log_out(&self.nexus, &mut self.cargo);
        }
    }
}

fn first_session(paths: &mut [Path]) -> Result<Session, Error> {
    let mut failures = Vec::new();
    for path in paths {
        match log_in(path) {
            Ok(session) => {
                failures.iter().for_each(|error| tracing::warn!("{error}"));
                return Ok(session);
            }
            Err(error) => failures.push(error),
        }
    }
    let last = failures.pop();
    failures.iter().for_each(|error| tracing::warn!("{error}"));
    Err(last.unwrap_or_else(|| Error::invalid("an SRP initiator needs a path to its target")))
}

fn log_in(path: &mut Path) -> Result<Session, Error> {
    let runtime = path.port.device().runtime().clone();
    let deadline = runtime.deadline(LONGEST_LOGIN);
    loop {
        if let Some(session) = path.poll(runtime.now())? {
            return Ok(session);
        }
        if !runtime.wait(path.descriptor().as_slice(), deadline) {
            path.cancel();
            return Err(Error::disconnected("the adapter's control task does not answer"));
        }
    }
}
