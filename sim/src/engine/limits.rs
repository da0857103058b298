//! Limits that the engine keeps, and that the capabilities state.

/// How many indirect keys may lead to one another.
pub(crate) const INDIRECTION: u8 = 4;
/// The longest frame that is cut into segments.
pub(crate) const LOG_LSO_LEN: u8 = 18;
pub(crate) const LOG_RQT_LEN: u8 = 9;
pub(crate) const LOG_FLOW_TABLE_LEN: u8 = 16;
pub(crate) const LOG_FLOW_TABLES: u8 = 9;
