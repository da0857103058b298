//! A way to the target: logging in on it without blocking, and when to try again.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_cm::{Connecting, Connector, Destination, Options};
use ferrib_verbs::Port;
use ferrib_wire::cm::RejectReason as CmReason;

use super::channel::{Channel, IMMEDIATE_OFFSET, Shape};
use super::logins::Logins;
use super::session::Session;
use super::standby::Standby;
use crate::address::Route;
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

/// A login that is under way, one channel after another.
struct Dial {
    connecting: Connecting,
    channel: Channel,
    session: Session,
}

pub(super) struct Path {
    pub port: Port,
    pub target: TargetAddress,
    pub shape: Shape,
    /// The disks in whose place another answered here, since the last session was admitted.
    pub impostors: Vec<usize>,
    pub standby: Standby,
    /// When a login or a session last failed here.
    pub failed_at: Option<Instant>,
    logins: Logins,
    index: usize,
    channels: usize,
    timeout: Duration,
    dial: Option<Dial>,
    retry_at: Option<Instant>,
    backoff: Duration,
}

impl Path {
    pub fn new(
        index: usize,
        port: Port,
        target: TargetAddress,
        logins: Logins,
        shape: Shape,
        channels: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            port,
            target,
            shape,
            impostors: Vec::new(),
            standby: Standby::default(),
            failed_at: None,
            logins,
            index,
            channels,
            timeout,
            dial: None,
            retry_at: None,
            backoff: FIRST_BACKOFF,
        }
    }

    /// Takes the login a step further, starting one if that is due.
    ///
    /// `beside_others` says that this initiator has a session on another path, which must stay.
    pub fn poll(&mut self, now: Instant, beside_others: bool) -> Result<Option<Session>, Error> {
        match self.dial.take() {
            Some(dial) => self.continue_dial(dial),
            None if !self.is_due(now) => Ok(None),
            None => {
                let entries = self.shape.completions().saturating_mul(self.channels as u32);
                let session = Session::new(self.index, self.port.device().create_cq(entries)?);
                self.add_channel(session, beside_others)
            }
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.retry_at.is_none_or(|at| now >= at)
    }

    fn continue_dial(&mut self, mut dial: Dial) -> Result<Option<Session>, Error> {
        match dial.connecting.poll() {
            Ok(None) => self.dial = Some(dial),
            Ok(Some(connection)) => {
                dial.session.add(dial.channel, connection, self.shape.keys())?;
                return self.add_channel(dial.session, true);
            }
            // Linux, too, makes do with the channels that it gets.
            Err(error)
                if !dial.session.channel_states.is_empty() && error.rejection().is_some() =>
            {
                tracing::warn!(
                    "going on with {} channels: {}",
                    dial.session.channel_states.len(),
                    self.explain(error)
                );
                return Ok(Some(dial.session));
            }
            Err(error) => return Err(self.explain(error)),
        }
        Ok(None)
    }

    fn add_channel(
        &mut self,
        session: Session,
        beside_others: bool,
    ) -> Result<Option<Session>, Error> {
        let number = session.channel_states.len();
        if number == self.channels {
            return Ok(Some(session));
        }
        let channel = Channel::new(&self.port, &session.cq, self.shape, number)?;
        let initiator = InitiatorId::for_target(&self.port, &self.target)?;
        let target = self.target.target_id();
        let sharers = self.logins.enter((initiator, target));
        let login = LoginRequest {
            tag: 0,
            initiator,
            target,
            max_iu_len: self.shape.max_iu_len as u32,
            add_channel: number > 0
                || sharers.other_initiator
                || (beside_others && sharers.other_path),
            immediate_offset: self.shape.immediate.then_some(IMMEDIATE_OFFSET),
        };
        let (destination, format) = match self.target.route {
            Route::Ib { gid, pkey, service } => {
                (Destination::service(gid, service).pkey(pkey), LoginFormat::IbCm)
            }
            Route::Ip(address) => (Destination::from(address), LoginFormat::RdmaCm),
        };
        let connector = Connector::new(&self.port, destination).options(self.options());
        let started = connector.private_data(&login.emit(format)).start(&channel.qp);
        let connecting = started.map_err(|error| self.explain(error))?;
        self.dial = Some(Dial { connecting, channel, session });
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
        let target = self.target.route.to_string();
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
        self.retry_at = Some(now + self.backoff);
        self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
    }

    /// A session on some path has been admitted.
    pub fn forgive(&mut self) {
        self.backoff = FIRST_BACKOFF;
        self.impostors.clear();
    }

    pub fn cancel(&mut self) {
        self.dial = None;
    }

    /// What becomes readable when a login that is under way needs a poll.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.dial.as_ref().map(|dial| dial.connecting.as_fd())
    }

    /// When the next login is to start, unless one is under way, or a session stands by.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        if self.standby.session.is_some() {
            return Some(now + TICK);
        }
        self.dial.is_none().then(|| self.retry_at.unwrap_or(now))
    }
}
