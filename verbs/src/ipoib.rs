//! The IP addresses of an InfiniBand port, for which an IPoIB interface answers.
//!
//! IPoIB stands above this crate, so a port finds its interface among its [services].

use std::net::IpAddr;
use std::sync::Arc;

use crate::{IpConfig, Port, Result, services};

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
    /// Those of `port`, if it has any and this process holds it.
    pub fn of(port: &Port) -> Option<Arc<Self>> {
        services::find(port.device(), port.number())
    }
}
