//! The limits that ferrib's target works to, and states in its logins and its I/O controller profile.

/// How many requests a channel may have outstanding.
pub(crate) const CREDITS: usize = 128;
/// Room for 8 KiB of immediate data. Linux's target takes as much, and its initiator assumes it.
pub(crate) const LONGEST_REQUEST: usize = 8276;
pub(crate) const LONGEST_RESPONSE: usize = 64;
/// The most that moves through one buffer. Longer transfers stream through several.
pub(crate) const LONGEST_SEGMENT: u32 = 128 << 10;
/// How many RDMA reads a channel has in flight.
pub(crate) const READ_DEPTH: u8 = 16;
