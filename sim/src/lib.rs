//! A register-level software ConnectX and its fabric.
//!
//! Programs reach it through `sim:` device names and `ferrib::sim`, whose `Testbed` boots adapters
//! on a [`Fabric`].
//!
//! | Module | Job |
//! |---|---|
//! | `model`, `pci`, `iommu`, `clock` | One adapter as a PCI function, with no thread of its own |
//! | `board` | The state that firmware, the agents and the engine share |
//! | `firmware` | The command queue, bring-up, pages and capabilities |
//! | `port`, `sma`, `pma` | The port, and the agents in firmware that answer for it |
//! | `engine` | Queues, keys and the transports |
//! | `profile`, `card`, `monitor`, `verdict`, `verdict_log` | How an adapter behaves, and what it thinks of its driver |
//! | `fabric` | The switch, and a cable to each adapter |
//! | `adapter`, `vfio_user` | The model as a bus in this process, and as a device for QEMU |
//! | `internal` | What ferrib's own crates and tests use, which may change in any release |
//!
//! ```
//! use ferrib_sim::{Fabric, Faults, LinkLayer};
//!
//! let lossy = Faults::default().loss(0.02).reorder(0.01);
//! let fabric = Fabric::builder().layer(LinkLayer::Ethernet).faults(lossy).seed(7).build()?;
//! // `ferrib::sim::Testbed::on(fabric.clone())` would plug adapters in here.
//! fabric.set_faults(Faults::default())?;
//!
//! let error = fabric.set_cable("nobody", false).unwrap_err();
//! assert!(error.to_string().contains("no such node"));
//! # Ok::<(), ferrib_sim::FabricError>(())
//! ```

mod adapter;
mod board;
mod card;
mod clock;
mod engine;
mod fabric;
mod firmware;
#[doc(hidden)]
pub mod internal;
mod iommu;
mod model;
mod monitor;
mod pci;
mod pma;
mod port;
mod profile;
mod sma;
mod verdict;
mod verdict_log;
mod vfio_user;

pub use card::{Card, UnknownCard};
pub use fabric::{Captured, Fabric, FabricBuilder, FabricError, Faults, LinkLayer};
pub use profile::Profile;

/// A quick property test that tries the same inputs on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..<_>::default() }
}
