//! What all commands share: their surroundings, common options and units.

mod capture;
mod context;
pub mod destination;
pub mod device;
pub mod logs;
pub mod owners;
mod port_name;
mod program;
pub mod progress;
pub mod resources;
mod signals;
pub mod socket;
mod stop;
pub mod stream;
mod temporary;
pub mod text;
pub mod units;

pub use capture::Capture;
pub use context::Context;
pub use device::DeviceArgs;
pub use port_name::PortName;
pub use program::Program;
pub use socket::SocketFile;
pub use stop::{Ending, GRACE, Stop};
pub use stream::Stream;
pub use temporary::Temporary;

/// A failure, whose text names the cause and the cure.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A mistake that the command line alone shows. It exits 2, as those do that the parser finds.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(String);

pub fn misuse(complaint: impl Into<String>) -> Error {
    Usage(complaint.into()).into()
}

/// Ends a command with this status and no message.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
pub struct Exit(pub u8);
