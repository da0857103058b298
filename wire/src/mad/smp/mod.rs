//! Subnet management packets (SMPs), which travel on QP0.

mod node;
mod port;
mod route;

pub use node::{
    LinearForwardingTable, MulticastForwardingTable, NodeDescription, NodeInfo, NodeType, SmInfo,
    SmState, SwitchInfo,
};
pub use port::{
    Capabilities, GuidInfo, PKeyTable, PhysicalState, PortInfo, PortState, SlToVlTable,
    VlArbitrationTable,
};
pub use route::Hop;
