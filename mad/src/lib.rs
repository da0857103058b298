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
//! # Inside
//!
//! A received MAD passes these modules in turn, all on the device's control task:
//!
//! | Module | Step |
//! |---|---|
//! | `queues` | Takes it from QP0 or QP1, notes its sender, and posts the buffer again |
//! | `service` | Advances a directed SMP, and lets the `firmware` answer if it can |
//! | `dispatch` | Finds the agent that has claimed it, or refuses it |
//! | `engine` | Reassembles RMPP, and matches a response to its request by transaction ID |
//! | `dispatch` | Gives a request to its agent, and a response to whoever sent the request |
//!
//! `engine`, `dispatch` and the agents have no I/O and no clock. What they send waits in the
//! engine's outbox until `service` posts it. Other threads reach them by sending `service` a command.
//! In a client of a held adapter, `held` takes the place of `queues` and `firmware`.
//!
//! The hidden module `internal` exists for ferrib's other crates alone, and may change in any
//! release. So may the text of an error, and its hidden fields.
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]
#![forbid(unsafe_code)]

mod address;
mod agent;
mod cached_port;
mod counters;
mod dispatch;
mod engine;
mod error;
mod firmware;
#[cfg(test)]
mod fuzz;
mod held;
mod inbox;
#[doc(hidden)]
pub mod internal;
mod message;
mod pending;
pub mod ping;
mod port;
mod queues;
mod sa;
mod service;
mod sm;
mod trace;

pub use address::Address;
pub use agent::Claim;
pub use counters::Counters;
pub use engine::Retry;
pub use error::{Error, Result};
pub use inbox::Inbox;
pub use message::{Message, Received, Summary};
pub use pending::Pending;
pub use port::MadPort;
pub use sa::{Lease, Sa};
pub use sm::{Partitions, SubnetManager};
