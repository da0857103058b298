//! The raw verbs of an adapter, over PCI access, DMA memory and the ConnectX (mlx5) driver.
//!
//! Programs use this crate through `ferrib::verbs`. What that does not show is here for ferrib's
//! other crates, and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`attributes`] | Plain data that describes devices, ports, paths and events |
//! | [`provider`] | The raw verbs: all that the crates above know of an adapter |
//! | `mlx5` | The driver that answers them: everything that knows the hardware |
//! | `ipc` | What the owner of an adapter and its clients have between them |
//! | [`bus`] | All that the driver can do to a PCI function |
//! | [`vfio`] | The bus of a real card |
//! | [`dma`], [`barrier`] | Memory that a device can reach, and the order of accesses to it |

pub mod attributes;
pub mod barrier;
pub mod bus;
pub mod dma;
mod error;
mod host_memory;
#[doc(hidden)]
pub mod ipc;
// Only its layouts are public, for the model and for the checks of both.
#[doc(hidden)]
pub mod mlx5;
mod process;
pub mod provider;
mod status;
pub mod vfio;

pub use error::{Error, ErrorKind, Result};
pub use ferrib_runtime as runtime;
use ferrib_runtime::lock;
pub use host_memory::{HostMemory, page_size, physical_memory};
pub use process::{Process, ProcessMemory, ProcessPages};
pub use status::WorkError;
