//! The adapter's structures, each field declared once.
//!
//! Structures, fields and constants bear the names that Linux and the adapter's manual give them,
//! and are documented there.

#![allow(missing_docs, reason = "the names are the hardware's own")]

mod boot;
mod capabilities;
pub mod command;
mod counters;
mod cq;
pub mod decode;
mod ethernet;
mod events;
mod interface;
mod key;
mod macros;
mod port;
mod qp;
mod registers;
mod rmp;
mod rss;
pub mod segments;
mod status;
mod steering;
mod umem;
mod xrc;

pub use boot::*;
pub use capabilities::*;
pub use command::{COMMANDS, Command, CommandInfo, Opcode};
pub use counters::*;
pub use cq::*;
pub use ethernet::*;
pub use events::*;
pub use interface::*;
pub use key::*;
pub use macros::*;
pub use port::*;
pub use qp::*;
pub use registers::*;
pub use rmp::*;
pub use rss::*;
pub use status::*;
pub use steering::*;
pub use umem::*;
pub use xrc::*;
