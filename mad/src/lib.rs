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
//! Whatever is hidden from these pages exists for ferrib's other crates alone, and may change in
//! any release. So may the text of an error.
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]
#![forbid(unsafe_code)]

mod address;
mod agent;
mod counters;
mod dispatch;
mod engine;
mod error;
#[cfg(test)]
mod fuzz;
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

pub use address::Address;
pub use agent::Claim;
pub use counters::Counters;
pub use engine::Retry;
pub use error::{Error, Result};
pub use inbox::Inbox;
#[doc(hidden)]
pub use message::Summary;
pub use message::{Message, Received};
pub use pending::Pending;
pub use port::MadPort;
pub use sa::{Lease, Sa};
pub use sm::{Partitions, SubnetManager};
#[doc(hidden)]
pub use {
    address::Global,
    agent::{Agent, Context},
    port::Registration,
    trace::Observer,
};
