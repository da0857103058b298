//! What all commands share: their surroundings, common options and units.

pub mod caller;
mod capture;
mod channel;
mod context;
mod device;
pub mod holder;
pub mod logs;
mod port_name;
mod program;
mod socket;
mod stop;
pub mod units;

pub use capture::Capture;
pub use context::{Context, Held};
pub use device::DeviceArgs;
pub use port_name::PortName;
pub use program::{Exit, Program};
pub use socket::SocketFile;
pub use stop::Stop;

/// A failure, whose text names the cause and the cure.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T = (), E = Error> = std::result::Result<T, E>;
