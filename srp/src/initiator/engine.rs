//! Runs commands over whichever path works. All of it happens inside the caller's polls.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::{Runtime, earliest};
use ferrib_verbs::{Buffer, ProtectionDomain};

use super::admission::Admission;
use super::buffers::{CommandBuffers, edit};
use super::path::Path;
use super::recovery::{Leave, Notice};
use super::session::{BATCH, Session};
use super::sleeper::Sleeper;
use crate::Error;
use crate::nexus::identity::Description;
use crate::nexus::survey::Access;
use crate::nexus::{Class, Direction, Job, Nexus, Outcome, TICK, Timeouts};

/// The CM's own timers end every login sooner.
const LONGEST_LOGIN: Duration = Duration::from_secs(600);
/// A stream of completions is interrupted so often for a look at the clock.
const COMPLETIONS_PER_LOOK: u32 = 256;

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
    pub session: Option<Session>,
    /// It changes whenever the session does.
    pub generation: u64,
    /// Whether the present session has carried commands, though they may be held back now.
    pub was_admitted: bool,
    /// Why the present session is to be left, once it is drained.
    pub leave: Option<Leave>,
    pub notice: Notice,
    /// When the sessions on other paths need attention, even if no command is pending.
    pub standbys_due: Option<Instant>,
    pub buffers: Box<[CommandBuffers]>,
    pub admission: Admission,
    pub sleeper: Sleeper,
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
            generation: 0,
            was_admitted: false,
            leave: None,
            notice: Notice::None,
            standbys_due: None,
            buffers: (0..slots).map(|_| CommandBuffers::new()).collect(),
            admission: Admission::new(&pd)?,
            sleeper: Sleeper::new()?,
            next_tick: runtime.now(),
            completions: 0,
            runtime,
            pd,
            paths,
        };
        engine.install(session);
        engine.admit();
        Ok(engine)
    }

    /// The path of the present session.
    pub fn path(&self) -> Option<usize> {
        self.session.as_ref().map(|session| session.path)
    }

    /// The same, once that session has been admitted.
    pub fn working_path(&self) -> Option<usize> {
        self.path().filter(|_| self.was_admitted)
    }

    /// From now on, a new session is used only if it has this disk. Returns the disk's binding.
    pub fn bind(&mut self, description: &Description, access: &Access) -> usize {
        let path = self.path();
        let disk = self.admission.expect(&mut self.nexus, description, path);
        self.nexus.disks[disk].is_non_optimised = matches!(access, Access::NonOptimised);
        self.review_standbys();
        disk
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
        self.buffers[slot].local = buffer;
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
        if let Some(Err(error)) = self
            .session
            .as_mut()
            .map(|session| session.dispatch(&mut self.nexus, &mut self.buffers))
        {
            self.fail(error);
        }
    }

    /// Sends what is queued, or else the first question that it waits for. So an answer wakes a
    /// caller that has armed already.
    #[inline]
    pub fn send_off(&mut self) {
        self.dispatch();
        if !self.nexus.is_admitted() && self.was_admitted {
            self.recover(self.runtime.now());
        }
    }

    /// Handles one completion of the adapter's, or else sends what is queued. It reads no clock.
    #[inline]
    pub fn turn(&mut self) -> bool {
        let Some(session) = &mut self.session else { return false };
        match session.poll(&mut self.nexus, &mut self.buffers) {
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
        let (job, mut buffer) = (self.nexus.job(slot), self.buffers[slot].local.take());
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
        if self.nexus.is_admitted() && self.nexus.is_idle() && self.standbys_due.is_none() {
            return;
        }
        let now = self.runtime.now();
        let is_tick = now >= self.next_tick;
        if is_tick {
            self.next_tick = now + TICK;
            self.nexus.tick(now).unwrap_or_else(|error| self.fail(error));
            self.dispatch();
        }
        let is_due = is_tick || self.standbys_due.is_some_and(|due| now >= due);
        if is_due && self.paths.len() > 1 && self.nexus.is_admitted() {
            self.tend_standbys(now);
        }
        if !self.nexus.is_admitted() && !self.nexus.is_halted() {
            self.recover(now);
        }
    }

    /// Prepares the descriptor for sleeping, and returns when to poll at the latest.
    pub fn arm(&mut self) -> Option<Instant> {
        self.dispatch();
        let now = self.runtime.now();
        let busy = !self.nexus.is_idle() || self.nexus.is_managing();
        let mut due = busy.then_some(self.next_tick);
        if self.nexus.is_admitted() {
            due = earliest(due, self.standbys_due);
        }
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
        let stalled = self.session.is_some()
            && !self.nexus.is_admitted()
            && self.admission.can_step(&self.nexus);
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
            session.log_out(&self.nexus, &mut self.buffers);
        }
        for session in self.paths.iter_mut().filter_map(|path| path.standby.session.take()) {
            session.log_out(&self.nexus, &mut []);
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
        if let Some(session) = path.poll(runtime.now(), false)? {
            return Ok(session);
        }
        if !runtime.wait(path.descriptor().as_slice(), deadline) {
            path.cancel();
            return Err(Error::disconnected("the adapter's control task does not answer"));
        }
    }
}
