//! PCI access, DMA memory and the ConnectX (mlx5) driver.
//!
//! Programs use this crate through `ferrib-verbs`. Whatever is hidden from these pages exists for
//! ferrib's other crates alone, and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`attributes`] | Plain data that describes devices, ports, paths and events |
//! | `bus` | All that the driver can do to a PCI function |
//! | `dma` | Memory that a device can reach |
//! | `vfio` | The bus of a real card |
//! | `mlx5` | Everything that knows the hardware |

pub mod attributes;
#[doc(hidden)]
pub mod barrier;
#[doc(hidden)]
pub mod bus;
#[doc(hidden)]
pub mod dma;
mod error;
mod host_memory;
#[doc(hidden)]
pub mod mlx5;
mod status;
#[doc(hidden)]
pub mod vfio;

pub use error::{Error, ErrorKind, Result};
pub use ferrib_runtime as runtime;
use ferrib_runtime::lock;
#[doc(hidden)]
pub use host_memory::{HostMemory, page_size};
pub use status::WorkError;
