//! InfiniBand management: datagrams (MADs) on QP0 and QP1, and what is built on them.
//!
//! | Start at | To |
//! |---|---|
//! | [`MadPort`] | send requests of any class, serve them, and send SMPs |
//! | [`Sa`] | ask the subnet administrator for paths and records, join groups, register services |
//! | [`Counters`] | read a port's counters |
//! | [`ping`] | ping a port, or answer `ibping` and `ibsysstat` |
//! | [`SubnetManager`] | manage a fabric with one switch |
//!
//! Each request returns a [`Pending`] result, to wait for or to poll.
//!
//! Inside, `engine` (transactions and RMPP), `dispatch` and the agents are state machines with no
//! I/O and no clock. `service` runs them on the device's control task, and `queues` ties that to
//! verbs.
//!
//! ```
//! use ferrib_mad::MadPort;
//! use ferrib_wire::mad::sa::{NodeRecord, Query};
//!
//! fn list_nodes(port: &ferrib_verbs::Port) -> ferrib_mad::Result<()> {
//!     let sa = MadPort::open(port)?.sa()?;
//!     for node in sa.table(Query::<NodeRecord>::new()).wait()? {
//!         println!("LID {}: {}", node.lid(), node.description().text());
//!     }
//!     Ok(())
//! }
//! ```

#![forbid(unsafe_code)]

mod address;
mod agent;
mod counters;
mod dispatch;
mod engine;
mod error;
mod inbox;
mod local;
mod message;
mod pending;
pub mod ping;
mod port;
mod queues;
mod sa;
mod service;
mod sm;
mod trace;
mod view;

pub use address::{Address, Global};
pub use agent::{Agent, Claim, Context};
pub use counters::Counters;
pub use engine::Retry;
pub use error::{Error, Result};
pub use inbox::Inbox;
pub use message::{Message, Received, Summary};
pub use pending::Pending;
pub use port::{MadPort, Registration};
pub use sa::{Lease, Sa};
pub use sm::{Partitions, SubnetManager};
#[doc(hidden)]
pub use trace::Observer;
