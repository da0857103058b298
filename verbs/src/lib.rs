//! Safe RDMA verbs with a polling datapath.
//!
//! A registered [`Buffer`] moves into a queue when it is posted, and comes back in exactly one
//! [`Completion`] or [`Rejected`]. Peers reach only memory that is [`Exposed`] or was registered
//! for them. Handles carry no lifetimes and may be dropped in any order.
//!
//! | Type | In libibverbs | Job |
//! |---|---|---|
//! | [`Device`], [`Port`] | `ibv_context` | Attributes and [`Events`] |
//! | [`ProtectionDomain`] | `ibv_pd` | Makes memory, keys and queues that belong together |
//! | [`Buffer`], [`BufferPool`] | `ibv_mr`, `ibv_sge` | Local memory with one owner |
//! | [`SharedBuffer`], [`Span`] | `ibv_mr`, `ibv_sge` | Memory that many requests use at once |
//! | [`UserMemory`] | `ibv_reg_mr` | The program's own memory, registered in place |
//! | [`KeyPool`], [`Exposed`], [`SharedRegion`] | `ibv_mw`, `ibv_mr` | Memory that peers reach |
//! | [`QueuePair`], [`QpControl`] | `ibv_qp` | Posting; state changes from any thread |
//! | `AsyncQueuePair` | | Requests as futures, with the feature `tokio` |
//! | [`SharedReceiveQueue`] | `ibv_srq` | Receives for many QPs |
//! | [`CompletionQueue`] | `ibv_cq`, `ibv_comp_channel` | Polling, and sleeping |
//! | [`Clock`] | `ibv_query_rt_values_ex` | When requests ended |
//! | [`AddressHandle`] | `ibv_ah` | Where a datagram goes |
//! | [`IpConfig`] | the netdev | The addresses and routes of an Ethernet port |
//!
// The example needs a device, so it runs among the doctests of the `ferrib` crate.
#![cfg_attr(not(doctest), doc = include_str!("example.md"))]

mod address;
mod clock;
mod completion;
mod control;
mod cq;
mod device;
mod ethernet;
mod held;
#[doc(hidden)]
pub mod internal;
mod ipoib;
mod memory;
mod name;
mod pd;
mod port;
mod qp;
mod services;
mod slots;
mod spin;
mod srq;

pub use address::{AddressHandle, Sender};
pub use clock::Clock;
pub use completion::{Completion, Operation};
pub use control::Events;
pub use cq::{CompletionQueue, CqHandle};
pub use device::Device;
pub use ferrib_hca::attributes::*;
pub use ferrib_hca::{Error, ErrorKind, Result, WorkError};
pub use ferrib_inet::ethernet::IpConfig;
pub use ferrib_runtime as runtime;
#[doc(hidden)]
pub use ferrib_runtime::lock;
#[doc(no_inline)]
pub use ferrib_wire::LinkLayer;
#[doc(no_inline)]
pub use ferrib_wire::mad::smp::{PhysicalState, PortState};
pub use memory::{
    Buffer, BufferPool, Exposed, KeyPool, RemoteBuffer, SharedBuffer, SharedRegion, Span,
    UserMemory,
};
pub use pd::ProtectionDomain;
pub use port::Port;
#[cfg(feature = "tokio")]
pub use qp::{AsyncQueuePair, Failed, Pending, Permit};
pub use qp::{
    Batch, Gather, PostError, QpControl, QueuePair, QueuePairBuilder, Rejected, Scatter,
    SendRequest,
};
pub use srq::SharedReceiveQueue;

/// The bytes at the start of a datagram's receive buffer that the network header takes up.
pub const DATAGRAM_HEADER_LEN: usize = size_of::<ferrib_wire::packet::Grh>();

fn timed_out(what: impl std::fmt::Display, timeout: std::time::Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format_args!("waited {timeout:?} in vain for {what}"))
}

fn system_error(error: std::io::Error) -> Error {
    Error::system(format_args!("the system refused a descriptor or a thread: {error}"))
}

#[cfg(feature = "tokio")]
fn executor_error(error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::InvalidInput => Error::invalid(error),
        _ => Error::system(format_args!("tokio cannot wait: {error}")),
    }
}
