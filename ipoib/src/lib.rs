//! IP over InfiniBand, in datagram mode (RFC 4391) and connected mode (RFC 4755).
//!
//! An [`Interface`] runs on a task of its own, which answers neighbours and follows the port while
//! the program is busy. Its IP packets come from and go to either the program, through
//! [`Packets`], or the kernel, through a [TUN device](InterfaceBuilder::start_tun).
//!
//! | Module | Job |
//! |---|---|
//! | `builder`, `interface`, `packets`, `tun` | What users hold, and the two kinds of host |
//! | `task` | Follows the port, and moves packets between the host and the link |
//! | `link` | Queue pairs, groups, paths and connections |
//! | `resolution` | ARP, neighbour discovery and probes for duplicates, with no I/O and no clock |
//! | `address`, `network`, `ip`, `oversize` | Formats |
//! | `ledger` | Counters that add up |
//! | `directory` | The interface's addresses in ATS, and its neighbours for the CM |
//!
//! Whatever is hidden from these pages exists for ferrib's other crates alone, and may change in
//! any release. So may the text of an error.
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]

mod address;
mod awaited;
mod builder;
mod directory;
mod error;
#[cfg(test)]
mod fuzz;
mod host;
mod interface;
mod ip;
mod ledger;
mod link;
mod network;
mod oversize;
mod packets;
mod resolution;
mod task;
mod tun;

pub use address::LinkAddress;
pub use builder::{InterfaceBuilder, Mode};
pub use error::{Error, Result};
pub use interface::{Interface, Status};
pub use ledger::{Counters, DropReason};
pub use network::Network;
pub use packets::Packets;

/// The longest IP packet, which only connected mode carries whole.
pub const MAX_MTU: usize = 65_520;
