//! IP over InfiniBand, in datagram mode (RFC 4391) and connected mode (RFC 4755).
//!
//! An [`Interface`] runs on a task of its own, which answers neighbours and follows the port while
//! the program is busy. Its IP packets come from and go to either the program, through
//! [`Packets`], or the kernel, through a [TUN device](InterfaceBuilder::start_tun).
//!
//! # Inside
//!
//! | Module | Job |
//! |---|---|
//! | `builder`, `interface` | What users hold |
//! | `host` | The IP stack above: the program (`packets`), the kernel (`tun`) or none (`own_addresses`) |
//! | `task` | Follows the port and the `addresses`. Its `receive` and `transmit` are the path of a packet, each way |
//! | `link` | Queue pairs, multicast groups, paths and connections |
//! | `resolution` | ARP, neighbour discovery and probes for duplicates, with no I/O and no clock |
//! | `dhcp` | The DHCP client, also with no I/O and no clock |
//! | `address`, `network`, `ip`, `oversize` | Formats |
//! | `counters` | Counters that add up |
//! | `ats`, `cm_resolver` | For connections by IP address: our records in ATS, and ARP for the CM |
//! | `sa_query` | Answers of the subnet administrator that the task polls for |
//!
//! The text of an error, and its hidden fields, may change in any release.
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]

mod address;
mod ats;
mod builder;
mod cm_resolver;
mod counters;
mod dhcp;
mod error;
#[cfg(test)]
mod fuzz;
mod host;
mod interface;
mod ip;
mod link;
mod mode;
mod network;
mod oversize;
mod own_addresses;
mod packets;
mod resolution;
mod sa_query;
mod task;
mod tun;

pub use address::LinkAddress;
pub use builder::InterfaceBuilder;
pub use counters::{Counters, DropReason};
pub use dhcp::Lease;
pub use error::{Error, Result};
pub use interface::{Interface, Status};
pub use mode::Mode;
pub use network::Network;
pub use packets::Packets;

/// What the root crate needs of this one. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::own_addresses::answer_for;
    pub use crate::tun::netlink_message::{attribute, dump, socket, values};
}

/// The longest IP packet, which only connected mode carries whole.
pub const MAX_MTU: usize = 65_520;
