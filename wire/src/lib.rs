//! InfiniBand and RoCE formats. Bytes only: no I/O and no state.
//!
//! The identities at the root ([`Lid`], [`Guid`], [`Gid`], [`Qpn`], ...) print as the field's
//! tools print them. Parsers return a [`ParseError`] and never panic. [`mad`] has what a program
//! needs to ask a fabric's agents, or to be one.
//!
//! Two modules are hidden from these pages: `packet`, and `internal`, which has CM messages among
//! others. They exist for ferrib's other crates alone, and may change in any release.
//!
//! ```
//! use ferrib_wire::{Gid, Guid};
//!
//! let guid: Guid = "0x0002c90300001235".parse()?;
//! assert_eq!(Gid::link_local(guid).to_string(), "fe80::2:c903:0:1235");
//! # Ok::<(), ferrib_wire::ParseError>(())
//! ```

#![forbid(unsafe_code)]

pub mod cm;
mod error;
mod flags;
#[cfg(test)]
mod fuzz;
mod id;
#[doc(hidden)]
pub mod internal;
pub mod mad;
#[doc(hidden)]
pub mod packet;
mod record;
mod text;

pub use error::ParseError;
pub use id::{Gid, Guid, Lid, LinkLayer, Mac, Mtu, PKey, Psn, QKey, Qpn, ServiceId};
