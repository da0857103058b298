//! PCI access, DMA memory and the ConnectX (mlx5) driver.
//!
//! Programs use this crate through `ferrib-verbs`. Whatever is hidden from these pages exists for
//! ferrib's other crates alone, and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`runtime`] | The clock, randomness and threads, real or virtual |
//! | [`attributes`] | Plain data that describes devices, ports, paths and events |
//! | `bus` | All that the driver can do to a PCI function |
//! | `dma` | Memory that a device can reach |
//! | `vfio` | The bus of a real card |
//! | `mlx5` | Everything that knows the hardware |
//!
//! ```
//! use std::time::Duration;
//! use ferrib_hca::runtime::Runtime;
//!
//! let runtime = Runtime::virtual_time(7);
//! let start = runtime.now();
//! runtime.sleep(Duration::from_secs(3600)); // returns at once
//! assert!(runtime.now() - start >= Duration::from_secs(3600));
//! ```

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
pub mod runtime;
mod status;
#[doc(hidden)]
pub mod vfio;

pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use host_memory::{HostMemory, page_size};
pub use status::WorkError;

/// Locks a mutex whose data stays consistent even if a holder panicked.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
