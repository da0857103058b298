//! Subnet management packets (SMPs), which travel on QP0.

mod node;
mod port;
mod route;

#[doc(hidden)]
pub use node::{LinearForwardingTable, MulticastForwardingTable, SmInfo, SwitchInfo};
pub use node::{NodeDescription, NodeInfo, NodeType, SmState};
pub use port::{Capabilities, PhysicalState, PortInfo, PortState};
#[doc(hidden)]
pub use port::{GuidInfo, PKeyTable, SlToVlTable, VlArbitrationTable};
#[doc(hidden)]
pub use route::Hop;
