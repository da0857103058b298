//! What the `ferrib` program and ferrib's tests use of this crate.
//!
//! Programs need none of it, and any of it may change in any release.

pub use crate::name::{DeviceNameExt, opener};
#[cfg(feature = "sim")]
pub use crate::sim::testbed::close_testbed;
