//! Subnet administration (SA): the records that describe a subnet, and queries for them.

pub(crate) mod query;
mod records;
pub(crate) mod topology;

pub use query::Query;
pub use records::{JoinState, McMemberRecord, PathRecord, Selector, ServiceRecord};
pub use topology::{LinkRecord, NodeRecord, PortInfoRecord};
