//! A register-level software ConnectX and its fabric.

#[doc(hidden)]
pub mod fabric;
mod iommu;
mod monitor;
mod profile;
mod verdict;

#[doc(hidden)]
pub use {
    monitor::{CommandRecord, Fault, Monitor, When},
    profile::Profile,
    verdict::{Refusal, Status, Verdict},
};
