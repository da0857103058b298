//! The IP addresses of an InfiniBand port, for which an IPoIB interface answers.
//!
//! IPoIB stands above this crate, so a port finds its interface among its [services].

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, IpConfig, Port, Result, services};

/// An interface takes a few round trips and its probes for duplicates to come up.
const RECHECK: Duration = Duration::from_millis(10);
/// Far longer than that takes.
const LEAST_WAIT: Duration = Duration::from_secs(5);

/// The interface that answers for a port's own addresses.
pub struct OwnAddresses {
    /// What it was asked for.
    pub config: IpConfig,
    /// The addresses in that.
    pub addresses: Vec<IpAddr>,
    /// Keeps the interface, and says what it is still waiting for. An error is final.
    pub obstacle: Box<dyn Fn() -> Result<Option<String>> + Send + Sync>,
}

impl OwnAddresses {
    /// Those of `port`, if it has any.
    pub fn of(port: &Port) -> Option<Arc<Self>> {
        services::find(port.device(), port.number())
    }

    /// Waits until peers can find the addresses.
    pub(crate) fn wait(&self, port: &Port, deadline: Instant) -> Result<()> {
        let runtime = port.device().runtime();
        let deadline = deadline.max(runtime.deadline(LEAST_WAIT));
        while let Some(obstacle) = (self.obstacle)()? {
            if runtime.now() >= deadline {
                let text = format_args!("its IP addresses are not ready: {obstacle}");
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            runtime.sleep(RECHECK);
        }
        Ok(())
    }
}
