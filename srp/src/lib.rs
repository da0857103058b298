//! The SCSI RDMA Protocol: an [`Initiator`] that uses remote disks, and a [`Target`] that serves
//! them. Both work with Linux's `ib_srp` and `ib_srpt`, by IB CM or RDMA CM.
//!
//! | Module | Job |
//! |---|---|
//! | [`scsi`] | SCSI's formats: LUNs, status, sense and INQUIRY data |
//! | `iu`, `address` | SRP's formats: information units, logins, target strings |
//! | `nexus` | the initiator's state machine: credits, tags, retries, recovery. No I/O, no clock |
//! | `initiator` | that machine on verbs and the CM: keys, channels, paths. It opens with a map of one read |
//! | `disk` | a SCSI disk with no I/O, and the [`Backend`] that stores it |
//! | `target` | disks on verbs and the CM: logins, transfers, task management, storage threads |
//! | `nbd` | [`NbdServer`]: an initiator's disks as Network Block Devices |
//! | `discovery` | [`discover`], and the agent that answers it |
//!
//! The hidden module `internal` exists for ferrib's own program and tests, and may change in any
//! release. So may the text of an error.
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]

mod address;
mod discovery;
mod disk;
mod error;
#[cfg(test)]
mod fuzz;
mod headroom;
mod id;
mod initiator;
#[doc(hidden)]
pub mod internal;
mod iu;
mod nbd;
mod nexus;
mod profile;
pub mod scsi;
mod status;
mod target;

pub use address::{AddressError, TargetAddress};
pub use discovery::discover;
pub use disk::{Backend, FileBackend};
pub use error::Error;
pub use id::InitiatorId;
pub use initiator::{
    Completion, Disk, DiskFile, Initiator, InitiatorBuilder, Rejected, Request, ReservationType,
};
pub use iu::RejectReason;
pub use nbd::NbdServer;
pub use target::{Target, TargetBuilder};
