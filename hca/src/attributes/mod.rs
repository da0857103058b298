//! Plain data that describes devices, ports, paths and events, whatever the adapter's family.

mod address;
mod device;
mod event;
mod queue_pair;

pub use address::{Address, GlobalRoute};
pub use device::{DeviceAttributes, PortAttributes};
pub use event::{Event, PortChange, QpEvent, SrqEvent};
pub use queue_pair::{Access, Peer, QpAttributes, QpKind, QpState, Sending};
