//! Subnet management packets (SMPs), which travel on QP0.

pub(crate) mod header;
pub(crate) mod node;
pub(crate) mod port;

pub use node::{NodeDescription, NodeInfo, NodeType, SmState};
pub use port::{Capabilities, PhysicalState, PortInfo, PortState};
