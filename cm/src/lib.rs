//! Connections for RDMA queue pairs: the InfiniBand CM, its IP service (RDMA-CM), and ATS.
//!
//! Each port has one CM, which runs on its device's control task. It resends, times out and
//! answers peers while the program is busy, and it moves QPs through their states.
//!
//! | Type | Job |
//! |---|---|
//! | [`Connector`], [`Destination`] | Connecting, by service ID or by IP address |
//! | [`Listener`], [`Request`] | Accepting and rejecting |
//! | [`Connecting`], [`Connection`] | A connection, before and after it is established |
//! | [`Endpoint`] | A connection with a QP that was made for it |
//! | `AsyncEndpoint`, `Stream` | The same for futures, and as a byte stream, with the feature `tokio` |
//! | [`Options`] | Read depths, retry counts and timeouts |
//! | [`Advertisement`], [`DatagramService`] | Offering and finding UD QPs (SIDR) |
//! | [`Ats`] | IP addresses on InfiniBand |
//!
//! Inside, `machine` is the protocol, with no I/O and no clock, and `agent` ties it to a port.
//! On an adapter that another process holds both run there, and `held` stands in for them.
//!
//! The hidden module `internal` exists for ferrib's other crates alone, and may change in any
//! release. So may the text of an error, and its hidden fields.
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]
#![forbid(unsafe_code)]

mod agent;
mod ats;
mod binding;
mod connection;
mod connector;
mod datagram;
mod destination;
mod endpoint;
mod error;
mod held;
#[doc(hidden)]
pub mod internal;
mod listener;
mod machine;
mod manager;
mod options;
mod progress;
mod resolver;
#[cfg(feature = "tokio")]
mod stream;

pub use ats::{Ats, AtsRegistration};
pub use connection::{Connecting, Connection};
pub use connector::Connector;
pub use datagram::{Advertisement, DatagramService, UDP_QKEY};
pub use destination::{Destination, Peer};
#[cfg(feature = "tokio")]
pub use endpoint::AsyncEndpoint;
pub use endpoint::Endpoint;
pub use error::{Cause, Error, Rejection, Result};
pub use ferrib_wire::cm::RejectReason;
pub use listener::{Listener, Request};
pub use options::Options;
#[cfg(feature = "tokio")]
pub use stream::Stream;
