//! What a host does to find its IP neighbours, for RoCE and IPoIB. No I/O and no clock.
//!
//! It exists for ferrib's other crates alone, and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`conflict`] | Address conflict detection |
//! | [`discovery`] | ARP and IPv6 neighbour discovery, as bytes |
//! | [`neighbours`] | The neighbour table |
//! | `echo` | Answering ping |
//! | `network` | Addresses with their prefixes, and the settings that cannot work |
//! | [`ethernet`] | A whole host for a RoCE port |

#![forbid(unsafe_code)]

pub mod conflict;
pub mod discovery;
mod echo;
pub mod ethernet;
pub mod neighbours;
mod network;

pub use echo::echo_reply;
pub use network::{Network, address_problem, is_link_local, is_unicast, problem};
