//! PCI access, DMA memory and the ConnectX (mlx5) driver.
//!
//! Programs use this crate through `ferrib-verbs`. Whatever is hidden from these pages exists for
//! ferrib's other crates alone, and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`runtime`] | The clock, randomness and threads, real or virtual |
//! | `bus` | All that the driver can do to a PCI function |
//! | `mlx5` | Everything that knows the hardware |

#[doc(hidden)]
pub mod barrier;
#[doc(hidden)]
pub mod bus;
mod host_memory;
#[doc(hidden)]
pub mod mlx5;
pub mod runtime;

#[doc(hidden)]
pub use host_memory::HostMemory;

/// Locks a mutex whose data stays consistent even if a holder panicked.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
