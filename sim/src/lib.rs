//! A register-level software ConnectX and its fabric.

mod adapter;
mod engine;
#[doc(hidden)]
pub mod fabric;
mod firmware;
mod iommu;
mod model;
mod monitor;
mod pci;
mod pma;
mod port;
mod profile;
mod sma;
mod verdict;
#[doc(hidden)]
pub mod vfio_user;

#[doc(hidden)]
pub use {
    adapter::Adapter,
    iommu::{Access, MapError},
    model::Model,
    monitor::{CommandRecord, Fault, Monitor, When},
    pci::{BAR_SIZE, CONFIG_SIZE, MSIX_VECTORS},
    profile::Profile,
    verdict::{Refusal, Status, Verdict},
};
