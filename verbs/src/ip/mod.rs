//! The part of IP that RoCE's host and IPoIB have in common. Outside the promise.

pub mod claim;
pub mod discovery;
pub mod neighbours;
mod network;

pub use network::{Network, address_problem, is_link_local, is_unicast, problem};
