//! A way to the target: logging in on it without blocking, and when to try again.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_cm::{Connecting, Connector, Destination, Options};
use ferrib_verbs::Port;
use ferrib_wire::cm::RejectReason as CmReason;

use super::link::{Link, LinkNews};
use super::login_table::LoginTable;
use crate::address::Route;
use crate::initiator::channel::{Channel, ChannelConfig, IMMEDIATE_OFFSET, Queues};
use crate::initiator::session::Session;
use crate::iu::{LoginFormat, LoginRequest};
use crate::nexus::TICK;
use crate::{Error, InitiatorId, RejectReason, TargetAddress};

const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// With the CM's 15 retries, a silent target is given up after about 9 seconds.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(500);
/// A restarted target may have another LID, which only a fresh attempt looks up.
const RETRIES_ON_RECONNECT: u8 = 7;
const MOST_RESENDS: u8 = 7;
/// An adapter may wait up to four times its timeout before each resend.
const ADAPTER_SLACK: u32 = 4;
/// A login holds up the caller's thread for a moment, so a dead path gets few tries as a standby.
const STANDBY_LOGIN_INTERVAL: Duration = Duration::from_secs(5);
/// How soon a path that was no better is tried again. Its unit attention may go to another initiator.
pub(super) const TRIAL_INTERVAL: Duration = Duration::from_secs(30);

/// A path's session while another path carries the commands.
#[derive(Default)]
pub(super) struct Standby {
    pub session: Option<Session>,
    /// Whether that session was set aside because its port did not serve a disk.
    pub has_refused: bool,
    pub login_at: Option<Instant>,
    pub trial_at: Option<Instant>,
}

impl Standby {
    pub fn note_failure(&mut self, now: Instant) {
        self.login_at = Some(now + STANDBY_LOGIN_INTERVAL);
        self.trial_at = self.session.is_some().then(|| now + TRIAL_INTERVAL);
    }

    pub fn forget_if_closed(&mut self, now: Instant) {
        if self.session.as_ref().is_some_and(Session::was_closed_by_target) {
            self.session = None;
            self.note_failure(now);
        }
    }

    pub fn proves_no_restart(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.proves_no_restart)
    }
}

/// A login that is under way, one channel after another.
struct Login {
    connecting: Connecting,
    queues: Queues,
    session: Session,
    beside_others: bool,
}

pub(in crate::initiator) struct Path {
    pub port: Port,
    pub target: TargetAddress,
    pub config: ChannelConfig,
    /// The disks in whose place another answered here, since the last session was admitted.
    pub wrong_disks: Vec<usize>,
    pub(super) standby: Standby,
    /// When a login or a session last failed here.
    pub failed_at: Option<Instant>,
    /// Whether the latest one has, and not for a port that was down, which may be up again.
    pub has_failed: bool,
    /// Only if there are other paths.
    link: Option<Link>,
    login_table: LoginTable,
    index: usize,
    channels: usize,
    timeout: Duration,
    login: Option<Login>,
    retry_at: Option<Instant>,
    backoff: Duration,
}

impl Path {
    pub fn new(
        index: usize,
        port: Port,
        target: TargetAddress,
        login_table: LoginTable,
        config: ChannelConfig,
        channels: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            port,
            target,
            config,
            wrong_disks: Vec::new(),
            standby: Standby::default(),
            failed_at: None,
            has_failed: false,
            link: None,
            login_table,
            index,
            channels,
            timeout,
            login: None,
            retry_at: None,
            backoff: FIRST_BACKOFF,
        }
    }

    pub(super) fn watch_link(&mut self, news: &Arc<LinkNews>) {
        let gid = match self.target.route {
            Route::Ib { gid, .. } => Some(gid),
            Route::Ip(_) => None,
        };
        self.link = Some(Link::watch(&self.port, gid, news));
    }

    /// Why it cannot work, if a port is known to be down.
    pub fn link_failure(&self) -> Option<&'static str> {
        self.link.as_ref()?.failure()
    }

    /// Takes the login a step further, starting one if that is due.
    ///
    /// `beside_others` says that this initiator has a session on another path, which must stay.
    pub fn poll(&mut self, now: Instant, beside_others: bool) -> Result<Option<Session>, Error> {
        match self.login.take() {
            Some(login) => self.continue_login(login),
            None if !self.is_due(now) => Ok(None),
            None => self.start_login(beside_others),
        }
    }

    fn start_login(&mut self, beside_others: bool) -> Result<Option<Session>, Error> {
        let entries = self.config.completions().saturating_mul(self.channels as u32);
        let session = Session::new(self.index, self.port.device().create_cq(entries)?);
        self.add_channel(session, beside_others)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.retry_at.is_none_or(|at| now >= at)
    }

    fn continue_login(&mut self, mut login: Login) -> Result<Option<Session>, Error> {
        match login.connecting.poll() {
            Ok(None) => self.login = Some(login),
            Ok(Some(connection)) => {
                self.has_failed = false;
                self.link.iter().for_each(|link| link.note_login(connection.peer().gid()));
                login.session.channels.push(Channel::new(login.queues, connection)?);
                return self.add_channel(login.session, true);
            }
            // Linux, too, makes do with the channels that it gets.
            Err(error) if !login.session.channels.is_empty() && error.rejection().is_some() => {
                tracing::warn!(
                    "going on with {} channels: {}",
                    login.session.channels.len(),
                    self.explain(error)
                );
                return Ok(Some(login.session));
            }
            Err(error) => match self.explain(error) {
                // Targets from before immediate data refuse the room that they need.
                Error::Refused { reason: RejectReason::IU_TOO_LONG, .. }
                    if self.config.immediate_data =>
                {
                    let ChannelConfig { slots, max_iu_len, .. } = self.config;
                    self.config = ChannelConfig::new(slots, false, Some(max_iu_len));
                    return self.start_login(login.beside_others);
                }
                error => return Err(error),
            },
        }
        Ok(None)
    }

    fn add_channel(
        &mut self,
        session: Session,
        beside_others: bool,
    ) -> Result<Option<Session>, Error> {
        let number = session.channels.len();
        if number == self.channels {
            return Ok(Some(session));
        }
        let queues = Queues::new(&self.port, &session.cq, self.config, number)?;
        let initiator = InitiatorId::for_target(&self.port, &self.target)?;
        let target = self.target.target_id();
        let sharers = self.login_table.enter((self.index, &self.port), initiator, target)?;
        let request = LoginRequest {
            tag: 0,
            initiator,
            target,
            max_iu_len: self.config.max_iu_len as u32,
            add_channel: number > 0
                || sharers.other_initiator
                || (beside_others && sharers.other_path),
            immediate_offset: self.config.immediate_data.then_some(IMMEDIATE_OFFSET),
        };
        let (destination, format) = match self.target.route {
            Route::Ib { gid, pkey, service } => {
                (Destination::service(gid, service).pkey(pkey), LoginFormat::IbCm)
            }
            Route::Ip(address) => (Destination::from(address), LoginFormat::RdmaCm),
        };
        let connector = Connector::new(&self.port, destination).options(self.options());
        let started = connector.private_data(&request.emit(format)).start(&queues.qp);
        let connecting = started.map_err(|error| self.explain(error))?;
        self.login = Some(Login { connecting, queues, session, beside_others });
        Ok(None)
    }

    fn options(&self) -> Options {
        let resends =
            self.target.tuning("tl_retry_count").map_or(MOST_RESENDS, |count| count as u8);
        let options = Options::default()
            // The initiator never reads the target's memory.
            .initiator_depth(0)
            .response_timeout(RESPONSE_TIMEOUT)
            .retry_count(resends)
            // The usual packet lifetime would leave a dead path in use for half a minute.
            .ack_timeout(self.timeout / (ADAPTER_SLACK * (u32::from(resends) + 1)));
        self.retry_at.map_or(options, |_| options.retries(RETRIES_ON_RECONNECT))
    }

    /// Only a consumer's REJ can hold an SRP reject.
    fn explain(&self, cause: ferrib_cm::Error) -> Error {
        let target = self.target.route.to_string().into();
        let by_consumer =
            cause.rejection().filter(|rejection| rejection.reason() == CmReason::CONSUMER);
        let reason =
            by_consumer.and_then(|rejection| RejectReason::parse(rejection.private_data()));
        match (reason, InitiatorId::for_target(&self.port, &self.target)) {
            (Some(reason), Ok(initiator)) => Error::Refused { target, reason, initiator },
            _ => Error::Unreachable { target, cause: Arc::new(cause) },
        }
    }

    /// A login or a session here has failed, so the other paths get a head start.
    pub fn back_off(&mut self, now: Instant) {
        self.failed_at = Some(now);
        self.has_failed = self.link_failure().is_none();
        self.retry_at = Some(now + self.backoff);
        self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
    }

    /// A session on some path has been admitted.
    pub fn clear_failures(&mut self) {
        self.backoff = FIRST_BACKOFF;
        self.wrong_disks.clear();
    }

    pub fn cancel(&mut self) {
        self.login = None;
    }

    /// What becomes readable when a login that is under way needs a poll.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.login.as_ref().map(|login| login.connecting.as_fd())
    }

    /// When the next login is to start, unless one is under way, or a session stands by.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        if self.standby.session.is_some() {
            return Some(now + TICK);
        }
        self.login.is_none().then(|| self.retry_at.unwrap_or(now))
    }
}
