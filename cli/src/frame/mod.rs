//! What all commands share: their surroundings, common options and units.

mod context;
mod device;
mod socket;
mod stop;
pub mod units;

pub use context::Context;
pub use device::DeviceArgs;
pub use socket::SocketFile;
pub use stop::Stop;

/// A failure, whose text names the cause and the cure.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T = (), E = Error> = std::result::Result<T, E>;
