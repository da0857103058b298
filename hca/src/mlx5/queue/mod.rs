//! The datapath: writing WQEs, ringing doorbells and reading CQEs.
//!
//! These types know the formats and nothing else. Their caller counts what is outstanding, and
//! keeps alive both the queue's memory and whatever a WQE names.

mod completion;
mod receive;
mod registers;
mod send;

pub use completion::{CompletionGeometry, CompletionRing, Entry, Outcome, Source};
pub use receive::{ReceiveGeometry, ReceiveRing, SharedRing};
pub use registers::Registers;
pub use send::{Binding, Flags, SendGeometry, SendOpcode, SendRing, Wqe};

use super::layout::segments::Data;
use crate::bus::Iova;

/// Registered memory that a WQE names.
#[derive(Clone, Copy, Debug)]
pub struct Sge {
    pub address: Iova,
    /// Never zero, which the device would read as 2 GiB.
    pub len: u32,
    pub key: u32,
}

impl From<Sge> for Data {
    #[inline(always)]
    fn from(piece: Sge) -> Self {
        Self { len: piece.len.into(), key: piece.key.into(), address: piece.address.0.into() }
    }
}
