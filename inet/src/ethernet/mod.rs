//! What a kernel's network stack does for a RoCE port: addresses, routes and neighbours.
//!
//! | Module | Job |
//! |---|---|
//! | `config` | The settings, and their checks |
//! | `frame` | ARP, neighbour discovery and echo, as bytes |
//! | `host` | What to answer and ask |

mod config;
mod frame;
mod host;
#[cfg(test)]
mod tests;

pub use config::{IpConfig, IpConfigExt};
pub use frame::Frame;
pub use host::{Host, Route};

/// Why a host cannot use its addresses, or reach a peer.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An address or a setting cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The link is down, or the next hop is silent.
    #[error("{0}")]
    Unreachable(String),
    /// The neighbour table has no room.
    #[error("{0}")]
    Full(String),
}

impl Error {
    fn invalid(problem: impl ToString) -> Self {
        Self::Invalid(problem.to_string())
    }
}

type Result<T> = std::result::Result<T, Error>;
