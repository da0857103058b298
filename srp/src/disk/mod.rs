//! The disks that a target serves: SCSI's side of them, and the storage behind.

mod backend;
mod execution;
mod file;
mod identity;
mod lock;
mod mapping;
mod medium;
mod mode;
mod operation;
mod pages;
mod reservation_file;
mod reservations;
mod residency;
mod sigbus;
mod unit;
mod writeback;

pub use backend::Backend;
pub(crate) use execution::Execution;
pub use file::FileBackend;
pub(crate) use lock::lock;
pub(crate) use medium::{Fault, Medium};
pub(crate) use operation::Operation;
pub(crate) use reservations::{Change, Origin, Registrant, Reservations};
pub(crate) use unit::{Plan, Refusal, Unit, plan};
