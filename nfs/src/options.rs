//! A client's settings.

use std::time::Duration;

use rustix::process::{getegid, geteuid, getgroups};

use crate::rpc::Credentials;

/// Longer ones are cut to this, so that a deadline can always be counted.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Whom a client acts as, and how long it waits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) credentials: Credentials,
    pub(crate) timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let groups: Vec<_> = getgroups().unwrap_or_default().iter().map(|it| it.as_raw()).collect();
        let credentials = Credentials::new(geteuid().as_raw(), getegid().as_raw(), &groups);
        Self { credentials, timeout: Duration::from_secs(300) }
    }
}

impl Options {
    /// The user that the server is told of. The default is this process's.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials, ..self }
    }

    /// How long operations wait while none is served. The default of five minutes outlasts a
    /// server's reboot and its grace period.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_TIMEOUT), ..self }
    }
}
