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
//! | [`Options`] | Read depths, retry counts and timeouts |
//! | [`Advertisement`], [`DatagramService`] | Offering and finding UD QPs (SIDR) |
//! | [`Ats`] | IP addresses on InfiniBand |
//!
//! Inside, `machine` is the protocol, with no I/O and no clock, and `agent` ties it to a port.
//!
//! ```
//! use std::time::Duration;
//! use ferrib_cm::{Connector, Listener};
//! use ferrib_verbs::{Port, SendRequest};
//!
//! const PATIENCE: Duration = Duration::from_secs(10);
//!
//! fn server(port: &Port) -> Result<(), Box<dyn std::error::Error>> {
//!     let listener = Listener::bind_ip(port, "0.0.0.0:7471".parse()?)?;
//!     let mut client = listener.wait(PATIENCE)?.ok_or("nobody came")?.open(16, 4096)?;
//!     assert_eq!(client.cq.wait(PATIENCE)?.into_result()?.bytes(), b"hello");
//!     Ok(())
//! }
//!
//! fn client(port: &Port, server: std::net::SocketAddr) -> Result<(), Box<dyn std::error::Error>> {
//!     let mut server = Connector::new(port, server).open(16, 4096)?;
//!     server.qp.post_send(SendRequest::send_inline(b"hello"))?;
//!     server.cq.wait(PATIENCE)?.into_result()?;
//!     Ok(())
//! }
//! ```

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
mod listener;
mod machine;
mod options;
mod progress;
mod resolver;

#[doc(hidden)]
pub use ats::ats_address;
pub use ats::{Ats, AtsRegistration};
pub use connection::{Connecting, Connection};
pub use connector::Connector;
pub use datagram::{Advertisement, DatagramService, UDP_QKEY};
pub use destination::{Destination, Peer};
pub use endpoint::Endpoint;
pub use error::{Cause, Error, Rejection, Result};
pub use ferrib_wire::cm::RejectReason;
pub use listener::{Listener, Request};
pub use options::Options;
#[doc(hidden)]
pub use resolver::{Answer, Resolved, Resolver, add_resolver};
