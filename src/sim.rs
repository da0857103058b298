//! The software ConnectX and its fabric, for programs and tests that have no adapter.

pub use ferrib_sim::Profile;
pub use ferrib_sim::fabric::{Fabric, FabricBuilder, FabricError, Faults};
