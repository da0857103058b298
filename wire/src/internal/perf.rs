//! The bits of `ClassPortInfo::capabilities` in the performance management class.

/// All of `PortCountersExtended` is there.
pub const PERF_EXTENDED: u16 = 1 << 9;
/// `PortCountersExtended` lacks only its unicast and multicast counters.
pub const PERF_EXTENDED_NO_IETF: u16 = 1 << 10;
/// `PortCounters::transmit_wait` counts.
pub const PERF_TRANSMIT_WAIT: u16 = 1 << 12;
