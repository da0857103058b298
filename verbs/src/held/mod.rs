//! A port of an adapter that another process holds. Its addresses and neighbours are the owner's.
//!
//! This is the client's side, and `session` is the owner's.

mod session;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_hca::ipc::Connection;
use ferrib_hca::messages;
use ferrib_inet::ethernet::IpConfigExt;
pub use session::{Opener, Session};

use crate::{Address, IpConfig, Port, Result};

/// How often a client asks whether a neighbour has answered. Its owner never keeps it waiting.
const RECHECK: Duration = Duration::from_millis(1);

messages! {
    pub(crate) enum Call in Port {
        /// Gives the port the addresses in this name of it.
        Open { name: String },
        Addresses,
        /// The reply is why peers cannot find those yet, if that is so.
        Obstacle,
        /// With `is_anew`, the peer is asked even if it was silent a moment ago.
        Resolve { peer: IpAddr, source: Option<IpAddr>, is_anew: bool },
        /// The reply is how many other [names](crate::internal::Name) are the same.
        TakeName { name: Vec<u8> },
        DropName { name: Vec<u8> },
    }
}

impl Port {
    /// The way to the process that holds its adapter, unless this one does.
    pub(crate) fn owner(&self) -> Option<&Arc<Connection>> {
        self.device().provider().owner()
    }

    /// Has the owner give it these settings, as if they were in its name.
    pub(crate) fn ask_for_settings(&self, owner: &Connection, config: &IpConfig) -> Result<()> {
        let name = format!("{},port={},{}", owner.adapter(), self.number(), config.options());
        owner.call(self.number(), &Call::Open { name })
    }

    /// Tries `attempt` until it has an address, or the deadline has passed.
    pub(crate) fn poll_owner(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut() -> Result<Option<Address>>,
    ) -> Result<Option<Address>> {
        let runtime = self.device().runtime();
        loop {
            match attempt()? {
                None if runtime.now() < deadline => runtime.sleep(RECHECK),
                address => return Ok(address),
            }
        }
    }
}
