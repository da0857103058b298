//! The settings of an initiator.

use std::time::Duration;

use ferrib_verbs::Port;

use super::channel::ChannelConfig;
use super::multipath::{LoginTable, Path};
use super::{Initiator, OWN_SLOTS};
use crate::nexus::Timeouts;
use crate::{Error, TargetAddress};

const DEFAULT_DEPTH: usize = 64;
const MAX_DEPTH: usize = 1024;
const MAX_CHANNELS: usize = 64;

/// Describes an [`Initiator`].
///
/// What is not set here is taken from the target string's `queue_size`, `max_cmd_per_lun` and
/// `ch_count`, if it has them.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it connects"]
pub struct InitiatorBuilder {
    pub(super) paths: Vec<(Port, TargetAddress)>,
    depth: Option<usize>,
    channels: Option<usize>,
    immediate_data: bool,
    pub(super) timeouts: Timeouts,
    path_timeout: Duration,
}

impl InitiatorBuilder {
    pub(super) fn new() -> Self {
        let timeouts =
            Timeouts { command: Duration::from_secs(30), reconnect: Duration::from_secs(60) };
        Self {
            paths: Vec::new(),
            depth: None,
            channels: None,
            immediate_data: false,
            timeouts,
            path_timeout: Duration::from_secs(8),
        }
    }

    /// Adds a way to the target. One path is in use at a time, an optimised one if ALUA tells.
    ///
    /// On a path through another adapter than the buffers are registered with, data are copied.
    pub fn path(mut self, port: &Port, target: &TargetAddress) -> Self {
        self.paths.push((port.clone(), target.clone()));
        self
    }

    /// How many requests may be pending, up to 1,024. The default is 64.
    ///
    /// Those that the target has no credits for wait in the initiator.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth: Some(depth), ..self }
    }

    /// How many connections share the commands, up to 64. The default is 1.
    pub fn channels(self, channels: usize) -> Self {
        Self { channels: Some(channels), ..self }
    }

    /// Copies writes of up to 8 KiB into their commands, if the target allows it, to save a round
    /// trip. It is off by default.
    ///
    /// With several paths it stays off, because no revoked key could stop such a write.
    pub fn immediate_data(self, immediate_data: bool) -> Self {
        Self { immediate_data, ..self }
    }

    /// How long a command may go unanswered before it is aborted. The default is 30 seconds.
    pub fn command_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.command = timeout;
        self
    }

    /// How long the target's adapter may acknowledge nothing before its path is given up.
    ///
    /// The default is 8 seconds. Adapters count in powers of two, and may take as little as a quarter.
    pub fn path_timeout(self, path_timeout: Duration) -> Self {
        Self { path_timeout, ..self }
    }

    /// How long requests wait while no path works, before they fail. The default is 60 seconds.
    ///
    /// The initiator goes on trying after that, and later requests succeed once a path is back.
    pub fn reconnect_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.reconnect = timeout;
        self
    }

    /// Logs in on the first path that works.
    ///
    /// Any number of initiators may share a port and its ID.
    pub fn connect(self) -> Result<Initiator, Error> {
        if self.timeouts.command.is_zero() || self.path_timeout.is_zero() {
            return Err(Error::invalid(
                "an SRP initiator's command and path timeouts must be more than 0",
            ));
        }
        let stated =
            self.lowest("queue_size").into_iter().chain(self.lowest("max_cmd_per_lun")).min();
        let depth = within("depth", self.depth, stated.unwrap_or(DEFAULT_DEPTH), MAX_DEPTH)?;
        let channels = within(
            "number of channels",
            self.channels,
            self.lowest("ch_count").unwrap_or(1),
            MAX_CHANNELS,
        )?;
        let slots = depth + OWN_SLOTS;
        let immediate = self.immediate_data && self.paths.len() == 1;
        let logins = LoginTable::default();
        let paths = self.paths.iter().cloned().enumerate().map(|(index, (port, target))| {
            let config = ChannelConfig::new(slots, immediate, target.tuning("max_it_iu_size"));
            Path::new(index, port, target, logins.clone(), config, channels, self.path_timeout)
        });
        Initiator::log_in(paths.collect(), depth, self)
    }

    /// The lowest value that any path's target string gives a key.
    pub(super) fn lowest(&self, key: &str) -> Option<usize> {
        self.paths.iter().filter_map(|(_, target)| target.tuning(key)).min()
    }
}

fn within(what: &str, chosen: Option<usize>, default: usize, most: usize) -> Result<usize, Error> {
    match chosen.unwrap_or(default.min(most)) {
        value if (1..=most).contains(&value) => Ok(value),
        value => Err(Error::invalid(format_args!(
            "an SRP initiator's {what} is from 1 to {most}, not {value}"
        ))),
    }
}
