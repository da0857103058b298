//! The SCSI RDMA Protocol: an [`Initiator`] that uses remote disks, and a [`Target`] that serves
//! them. Both work with Linux's `ib_srp` and `ib_srpt`, by IB CM or RDMA CM.
//!
//! | Module | Job |
//! |---|---|
//! | [`scsi`] | SCSI's formats: CDBs, sense, INQUIRY, capacity |
//! | `iu`, `address` | SRP's formats: information units, logins, target strings |
//! | `nexus` | the initiator's state machine: credits, tags, retries, recovery. No I/O, no clock |
//! | `initiator` | that machine on verbs and the CM: keys, channels, paths, the public calls |
//! | `disk` | a SCSI disk with no I/O, and the [`Backend`] that stores it |
//! | `target` | disks on verbs and the CM: logins, transfers, task management, storage threads |
//! | `nbd` | [`NbdServer`]: an initiator's disk as a Network Block Device |
//! | `discovery` | [`discover`], and the agent that answers it |
//!
//! ```no_run
//! use ferrib_srp::{Initiator, Request};
//!
//! # fn run(port: &ferrib_verbs::Port, text: &str) -> Result<(), Box<dyn std::error::Error>> {
//! let mut initiator = Initiator::connect(port, &text.parse()?)?;
//! let disk = initiator.open(0)?;
//!
//! // Blocking calls take any range of bytes.
//! initiator.write_at(&disk, 1000, b"hello")?;
//! initiator.flush(&disk)?;
//!
//! // Requests move whole blocks, many at a time and with no copy.
//! let pool = initiator.pool(4096, 32)?;
//! for (offset, buffer) in (0..).step_by(4096).zip(std::iter::from_fn(|| pool.take())) {
//!     initiator.submit(Request::read(&disk, offset, buffer).tag(offset))?;
//! }
//! while let Some(completion) = initiator.wait() {
//!     let read = completion.into_result()?;
//!     println!("byte {} is {}", read.tag(), read.bytes()[0]);
//! }
//! # Ok(()) }
//! ```

mod address;
mod discovery;
mod disk;
mod error;
mod id;
mod initiator;
#[doc(hidden)]
pub mod iu;
mod nbd;
mod nexus;
pub mod scsi;
mod target;

pub use address::{AddressError, TargetAddress};
pub use discovery::discover;
pub use disk::{Backend, FileBackend};
pub use error::Error;
pub use id::InitiatorId;
pub use initiator::{Completion, Disk, Initiator, InitiatorBuilder, Rejected, Request};
pub use iu::RejectReason;
pub use nbd::NbdServer;
pub use target::{Target, TargetBuilder};
