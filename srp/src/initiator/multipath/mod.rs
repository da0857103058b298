//! Which session carries the commands, and how the initiator gets from one session to the next.
//!
//! A [`Path`] logs in and yields a session. That carries I/O once it has passed [`admission`]. When
//! it fails, a [`standby`] session takes over, or else every path logs in again.

mod admission;
mod link;
mod login_table;
mod path;
mod poll_set;
mod standby;
mod status;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use admission::{Admission, Step};
use ferrib_verbs::runtime::{Runtime, earliest};
use ferrib_verbs::{Buffer, ProtectionDomain};
use link::LinkNews;
pub(super) use login_table::LoginTable;
pub(super) use path::Path;
use poll_set::PollSet;

use super::session::Session;
use super::slot::Slot;
use crate::Error;
use crate::nexus::identity::Description;
use crate::nexus::scan::AccessState;
use crate::nexus::{Nexus, ScsiCommand, TICK};

/// The CM's own timers end every login sooner.
const LONGEST_LOGIN: Duration = Duration::from_secs(600);

/// Why a session that works is given up.
enum PathChange {
    /// Its port does not serve a LUN that is being opened.
    Refused(Error),
    /// The session that stands by on this path may be optimised.
    Try(usize),
}

/// What decides how the next failure or recovery is logged.
#[derive(Clone, Copy)]
enum LogState {
    Normal,
    /// Another path is being tried by choice, so its failure needs no warning.
    Trial,
    /// A loss was logged at this time.
    Lost(Instant),
}

pub(super) struct Multipath {
    /// The session whose channels the nexus uses.
    pub session: Option<Session>,
    /// It changes whenever the session does.
    pub generation: u64,
    pub admission: Admission,
    /// When the sessions on other paths need attention, even if no command is pending.
    pub standbys_due: Option<Instant>,
    paths: Vec<Path>,
    /// Whether the present session has carried commands, though they may be held back now.
    was_admitted: bool,
    /// It is made once the present session is drained.
    change: Option<PathChange>,
    log_state: LogState,
    link_news: Arc<LinkNews>,
    poll_set: PollSet,
    runtime: Runtime,
}

impl Multipath {
    /// Logs in on the first path that works, and also returns a domain on that path's adapter.
    ///
    /// Paths are tried in order, so that if they lead to different disks, chance does not choose.
    pub fn connect(
        mut paths: Vec<Path>,
        nexus: &mut Nexus,
    ) -> Result<(Self, ProtectionDomain), Error> {
        let link_news = LinkNews::new()?;
        // With nowhere else to go, a session may as well outlast a short loss of its link.
        if paths.len() > 1 {
            paths.iter_mut().for_each(|path| path.watch_link(&link_news));
        }
        let session = first_session(&mut paths)?;
        let pd = paths[session.path].port.device().create_pd()?;
        let mut multipath = Self {
            session: None,
            generation: 0,
            admission: Admission::new(&pd)?,
            standbys_due: None,
            paths,
            was_admitted: false,
            change: None,
            log_state: LogState::Normal,
            link_news,
            poll_set: PollSet::new()?,
            runtime: pd.device().runtime().clone(),
        };
        multipath.install(session, nexus);
        multipath.admit(nexus);
        Ok((multipath, pd))
    }

    /// The path of the present session.
    fn path(&self) -> Option<usize> {
        self.session.as_ref().map(|session| session.path)
    }

    /// The same, once that session has been admitted.
    pub fn active_path(&self) -> Option<usize> {
        self.path().filter(|_| self.was_admitted)
    }

    /// From now on, a new session is used only if it has this disk. Returns its index in the nexus.
    pub fn add_disk(
        &mut self,
        description: &Description,
        access: &AccessState,
        nexus: &mut Nexus,
    ) -> usize {
        let path = self.path();
        let disk = self.admission.expect(nexus, description, path);
        nexus.disks[disk].is_non_optimised = matches!(access, AccessState::NonOptimised);
        self.schedule_standbys();
        disk
    }

    /// Whether a disk was opened on the present path.
    pub fn is_home_of(&self, disk: usize) -> bool {
        self.admission.home(disk) == self.path()
    }

    /// Why a path cannot work, if a port is known to be down.
    pub fn link_failure(&self, path: usize) -> Option<&'static str> {
        self.paths[path].link_failure()
    }

    #[inline]
    pub fn has_link_news(&self) -> bool {
        self.link_news.is_raised()
    }

    /// Fails if the present session is to end, because its path is down and another may not be.
    pub fn check_links(&mut self, now: Instant) -> Result<(), Error> {
        self.link_news.clear();
        if self.paths.iter().all(|path| path.link_failure().is_some()) {
            return Ok(());
        }
        for path in self.paths.iter_mut().filter(|path| path.link_failure().is_some()) {
            if path.standby.session.take().is_some() {
                path.standby.note_failure(now);
            }
        }
        self.schedule_standbys();
        let failure = self.path().and_then(|path| self.link_failure(path));
        failure.map_or(Ok(()), |why| Err(Error::disconnected(why)))
    }

    /// Goes to another path, for a LUN that the present one does not serve.
    pub fn leave_path(&mut self, cause: Error, nexus: &mut Nexus) {
        self.change = Some(PathChange::Refused(cause));
        nexus.revalidate();
    }

    /// If there is no session, takes one that stands by, or else logs in on every path at once.
    pub fn find_session(&mut self, nexus: &mut Nexus, now: Instant) {
        if self.session.is_some() {
            return;
        }
        if let Some(session) = self.take_standby(now) {
            return self.install(session, nexus);
        }
        let beside_others = self.paths.iter().any(|path| path.standby.session.is_some());
        for index in 0..self.paths.len() {
            if self.paths[index].standby.session.is_some() {
                continue;
            }
            match self.paths[index].poll(now, beside_others) {
                Ok(None) => {}
                Ok(Some(session)) => return self.install(session, nexus),
                Err(error) => {
                    tracing::debug!("{error}");
                    self.note_failure(index, error, nexus);
                }
            }
        }
    }

    /// Makes `session` the present one. It carries no I/O until it is admitted.
    fn install(&mut self, mut session: Session, nexus: &mut Nexus) {
        self.paths.iter_mut().for_each(Path::cancel);
        self.poll_set.clear();
        nexus.attach(session.channels.iter_mut().flat_map(|it| it.standby_state.take()).collect());
        self.session = Some(session);
        self.generation += 1;
    }

    /// Takes admission a step further, and returns the query that is to be sent for it, if any.
    ///
    /// After an error the session must be ended.
    pub fn step_admission(
        &mut self,
        nexus: &mut Nexus,
        now: Instant,
    ) -> Result<Option<(ScsiCommand, Buffer)>, Error> {
        if self.session.is_none() || !self.admission.can_step(nexus) {
            return Ok(None);
        }
        match self.change.take() {
            Some(PathChange::Refused(error)) => self.note_refusal(error, nexus),
            Some(PathChange::Try(path)) => self.try_path(path, nexus),
            None => {}
        }
        let Some(session) = &self.session else { return Ok(None) };
        match self.admission.step(nexus, &mut self.paths, session, self.was_admitted, now) {
            Ok(Step::Wait) => {}
            Ok(Step::Send(query, buffer)) => return Ok(Some((query, buffer))),
            Ok(Step::Passed) => self.admit(nexus),
            Err(error) if error.is_inaccessible() => self.note_refusal(error, nexus),
            // The session is sound, and is needed again if no other path has the disk either.
            Err(
                error @ (Error::NoSuchDisk { .. }
                | Error::DifferentDisk { .. }
                | Error::AmbiguousDisk { .. }),
            ) if !self.admission.withdrawn.is_empty() => self.note_refusal(error, nexus),
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn admit(&mut self, nexus: &mut Nexus) {
        let Some(session) = &mut self.session else { return };
        session.proves_no_restart = true;
        let index = session.path;
        let now = self.runtime.now();
        let Path { target, port, .. } = &self.paths[index];
        match self.log_state {
            // A warning, like the loss, so that whoever saw the one sees the other.
            LogState::Lost(since) => tracing::warn!(
                "recovered after {:.1?}: connected to {} through {port}",
                now.saturating_duration_since(since),
                target.route
            ),
            _ if self.was_admitted => {}
            _ => tracing::info!("connected to {} through {port}", target.route),
        }
        self.log_state = LogState::Normal;
        self.paths.iter_mut().for_each(Path::clear_failures);
        self.admission.restart();
        self.admission.withdrawn.clear();
        nexus.admit();
        self.was_admitted = true;
        self.confirm_standbys(index, nexus, now);
    }

    /// Takes the present session out of use.
    fn take_session(&mut self) -> Option<Session> {
        let session = self.session.take()?;
        self.generation += 1;
        self.was_admitted = false;
        self.change = None;
        self.admission.restart();
        Some(session)
    }

    /// The session's port does not serve a disk. It is kept as a standby, since that may change, and
    /// since it shows that the target has not restarted.
    fn note_refusal(&mut self, error: Error, nexus: &mut Nexus) {
        let Some(path) = self.make_standby(nexus) else { return };
        self.paths[path].standby.has_refused = true;
        self.log_loss(path, &error);
        self.note_failure(path, error, nexus);
    }

    /// Its keys are destroyed before any of its commands is finished or sent again.
    pub fn end_session(&mut self, error: Error, nexus: &mut Nexus, slots: &mut [Slot]) {
        let Some(session) = self.take_session() else { return };
        let path = session.path;
        self.log_loss(path, &error);
        drop(session.end(slots));
        self.note_failure(path, error, nexus);
    }

    fn log_loss(&mut self, path: usize, error: &Error) {
        let route = self.paths[path].target.route;
        if matches!(self.log_state, LogState::Normal) {
            tracing::warn!("reconnecting to {route}: {error}");
        } else {
            tracing::debug!("{route} is not used: {error}");
        }
        self.log_state = match self.log_state {
            LogState::Normal => LogState::Lost(self.runtime.now()),
            LogState::Trial => LogState::Normal,
            lost => lost,
        };
    }

    fn note_failure(&mut self, path: usize, error: Error, nexus: &mut Nexus) {
        let now = self.runtime.now();
        self.paths[path].back_off(now);
        self.paths[path].standby.note_failure(now);
        nexus.lose_session(error, now);
        // It is `Some` only if every path's adapter has failed.
        let failures: Option<Vec<_>> =
            self.paths.iter().map(|path| path.port.device().check().err()).collect();
        if let Some(error) = failures.and_then(|mut errors| errors.pop()) {
            nexus.halt(error.into());
        }
    }

    /// Makes the descriptor wait for the CQ or for logins, and returns when to poll at the latest.
    pub fn arm(&mut self, nexus: &Nexus, now: Instant) -> Option<Instant> {
        let mut due = self.standbys_due.filter(|_| nexus.is_admitted());
        let watching = match &mut self.session {
            Some(session) => {
                session.cq.arm();
                self.poll_set.watch_once([session.cq.as_fd(), self.link_news.as_fd()])
            }
            None if nexus.is_halted() => self.poll_set.watch([]),
            None => {
                due = self.paths.iter().map(|path| path.due(now)).fold(due, earliest);
                self.poll_set.watch(self.paths.iter().filter_map(Path::descriptor))
            }
        };
        if self.session.is_some() && !nexus.is_admitted() && self.admission.can_step(nexus) {
            return Some(now);
        }
        // Short of descriptors, it still works by the clock alone.
        earliest(due, watching.is_err().then(|| now + TICK))
    }

    /// Ends every session, and waits a moment for the targets to confirm it.
    pub fn log_out(&mut self, slots: &mut [Slot]) {
        if let Some(session) = self.session.take() {
            session.log_out(slots);
        }
        for session in self.paths.iter_mut().filter_map(|path| path.standby.session.take()) {
            session.log_out(&mut []);
        }
    }
}

impl AsFd for Multipath {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poll_set.as_fd()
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
