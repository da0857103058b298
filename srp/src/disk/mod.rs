//! The disks that a target serves: SCSI's side of them, and the storage behind.

mod backend;
mod file;
mod identity;
mod lock;
mod mapping;
mod mode;
mod operation;
mod residency;
mod sigbus;
mod unit;
mod writeback;

pub use backend::Backend;
pub use file::FileBackend;
pub(crate) use lock::lock;
pub(crate) use operation::Operation;
pub(crate) use unit::{Plan, Unit, failure_sense, plan};
