//! The datapath: writing WQEs, ringing doorbells and reading CQEs.
//!
//! What is `pub` here is the data half of [`provider`](crate::provider), and speaks its words.

mod completion;
mod receive;
mod registers;
mod send;
mod wqe;

pub(super) use completion::CompletionGeometry;
pub use completion::{CompletionRing, WorkCompletion};
pub(super) use receive::ReceiveGeometry;
pub use receive::{ReceiveRing, ReceiveSge, SharedRing};
pub(super) use registers::DoorbellRegister;
pub use registers::Registers;
pub use send::{Ah, SendRing};
pub(super) use send::{SendGeometry, wqebbs_per_request};

use super::layout::segments::Data;
use crate::provider::Sge;

impl From<Sge> for Data {
    #[inline(always)]
    fn from(sge: Sge) -> Self {
        Self { len: sge.len.into(), key: sge.key.into(), address: sge.address.into() }
    }
}
