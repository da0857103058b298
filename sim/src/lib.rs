//! A register-level software ConnectX and its fabric.
//!
//! Programs reach it through `ferrib::sim` and `sim:` device names. What only this crate exports
//! is for ferrib's own tests and tools, and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | `model`, `pci`, `iommu` | One adapter as a PCI function, with no thread of its own |
//! | `firmware` | The command queue, bring-up, pages and capabilities |
//! | `port`, `sma`, `pma` | The port, and the agents in firmware that answer for it |
//! | `engine` | Queues, keys and the transports |
//! | `profile`, `monitor`, `verdict` | How an adapter behaves, and what it thinks of its driver |
//! | `fabric` | The switch, and a cable to each adapter |
//! | `adapter`, `vfio_user` | The model as a bus in this process, and as a device for QEMU |
//!
//! ```
//! use ferrib_hca::bus::Bus;
//! use ferrib_sim::{Profile, fabric::Fabric};
//!
//! let fabric = Fabric::builder().build()?;
//! let adapter = fabric.adapter("node", Profile::default())?;
//! let mut vendor = [0; 2];
//! adapter.read_config(0, &mut vendor)?;
//! assert_eq!(u16::from_le_bytes(vendor), 0x15b3);
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```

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
