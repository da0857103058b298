//! The state of one channel: its credits, its keys, and the requests that are not commands.

use std::time::Instant;

use crate::Error;
use crate::iu::TaskIu;
use crate::scsi::Lun;

/// Credits kept back from commands: one for task management, and one for a probe.
const RESERVED: i32 = 2;
/// More than any target has receive buffers for.
const MAX_CREDITS: i32 = 1 << 16;

/// A task management request, from when it is decided until it is answered.
#[derive(Debug)]
pub(super) struct Management {
    pub request: TaskIu,
    pub sent: bool,
    /// Whether a target may answer that it lacks the function.
    pub is_optional: bool,
    pub since: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct ChannelState {
    credits: i32,
    pub free_keys: usize,
    /// Commands that await their response.
    pub outstanding: usize,
    /// Aborted commands, each of which may yet be answered.
    pub abandoned: usize,
    pub(super) management: Option<Management>,
    /// The tag and the LUN of an unanswered probe.
    pub probe: Option<(u64, Lun)>,
    pub quiet_since: Option<Instant>,
}

impl ChannelState {
    pub fn new(credits: i32, keys: usize) -> Result<Self, Error> {
        let mut channel = Self {
            credits: 0,
            free_keys: keys,
            outstanding: 0,
            abandoned: 0,
            management: None,
            probe: None,
            quiet_since: None,
        };
        channel.grant(credits)?;
        Ok(channel)
    }

    #[inline]
    pub fn grant(&mut self, delta: i32) -> Result<(), Error> {
        self.credits = self.credits.saturating_add(delta);
        self.quiet_since = None;
        if !(-MAX_CREDITS..=MAX_CREDITS).contains(&self.credits) {
            return Err(Error::protocol(format!("it granted {delta} credits at once")));
        }
        Ok(())
    }

    /// A target returns an aborted command's credit only with a later response, so an idle
    /// channel may spend its reserve.
    #[inline]
    pub fn takes_command(&self, keys: usize) -> bool {
        let reserve = if self.outstanding == 0 { 0 } else { RESERVED };
        self.credits > reserve && self.free_keys >= keys && self.management.is_none()
    }

    /// Spends a credit, if more than `keep` are left.
    #[inline]
    pub fn spend(&mut self, keep: i32) -> bool {
        let enough = self.credits > keep;
        self.credits -= i32::from(enough);
        enough
    }

    /// Counts the task management request as sent and returns it, if it waits and has a credit.
    pub fn take_unsent_management(&mut self) -> Option<TaskIu> {
        let management = self.management.as_mut().filter(|it| !it.sent && self.credits > 0)?;
        management.sent = true;
        self.credits -= 1;
        Some(management.request)
    }

    pub fn is_starved(&self) -> bool {
        self.credits <= 0 && self.outstanding == 0
    }
}
