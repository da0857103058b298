//! Safe RDMA verbs with a polling datapath.
//!
//! A registered [`Buffer`] moves into a queue when it is posted, and comes back in exactly one
//! [`Completion`] or [`Rejected`]. Peers reach only memory that is [`Exposed`] or a
//! [`SharedRegion`]. Handles carry no lifetimes and may be dropped in any order.
//!
//! | Type | In libibverbs | Job |
//! |---|---|---|
//! | [`Device`], [`Port`] | `ibv_context` | Attributes and [`Events`] |
//! | [`ProtectionDomain`] | `ibv_pd` | Makes memory, keys and queues that belong together |
//! | [`Buffer`], [`BufferPool`] | `ibv_mr`, `ibv_sge` | Local memory |
//! | [`KeyPool`], [`Exposed`], [`SharedRegion`] | `ibv_mw`, `ibv_mr` | Memory that peers reach |
//! | [`QueuePair`], [`QpControl`] | `ibv_qp` | Posting; state changes from any thread |
//! | [`SharedReceiveQueue`] | `ibv_srq` | Receives for many QPs |
//! | [`CompletionQueue`] | `ibv_cq`, `ibv_comp_channel` | Polling, and sleeping |
//! | [`AddressHandle`] | `ibv_ah` | Where a datagram goes |
//! | [`IpConfig`] | the netdev | The addresses and routes of an Ethernet port |
//!
//! This sends a datagram from a port to itself. The `ferrib` crate opens ports by name.
//!
//! ```
//! use std::time::Duration;
//! use ferrib_verbs::*;
//! use ferrib_wire::QKey;
//!
//! fn echo(port: &Port) -> Result<()> {
//!     let pd = port.device().create_pd()?;
//!     let mut cq = port.device().create_cq(32)?;
//!     let mut qp = pd.queue_pair(QpKind::Datagram).depth(16, 16).qkey(QKey(1)).build(port, &cq)?;
//!     let here = pd.address_handle(port, &Address::new(port.attributes()?.lid))?;
//!
//!     qp.post_receive(pd.buffer(256)?, 0)?;
//!     let qpn = qp.number();
//!     qp.post_send(SendRequest::send_inline(b"hello").to(&here, qpn, QKey(1)).unsignalled())?;
//!     let received = cq.wait(Duration::from_secs(1))?.into_result()?;
//!     assert_eq!(received.bytes(), b"hello");
//!     Ok(())
//! }
//! ```

mod address;
mod completion;
mod control;
mod cq;
mod device;
mod ethernet;
#[doc(hidden)]
pub mod ip;
mod memory;
mod pd;
mod port;
mod qp;
mod slots;
mod spin;
mod srq;

pub use address::{AddressHandle, Sender};
pub use completion::{Completion, Operation};
pub use control::Events;
#[doc(hidden)]
pub use control::{Service, ServiceHandle, Waker};
pub use cq::{CompletionQueue, CqHandle};
pub use device::Device;
pub use ethernet::IpConfig;
pub use ferrib_hca::attributes::*;
pub use ferrib_hca::{Error, ErrorKind, Result, WorkError, runtime};
#[doc(hidden)]
pub use ferrib_hca::{lock, mlx5::MadOutcome, page_size};
pub use memory::{Buffer, BufferPool, Exposed, KeyPool, RemoteBuffer, SharedRegion};
pub use pd::ProtectionDomain;
pub use port::Port;
pub use qp::{Batch, PostError, QpControl, QueuePair, QueuePairBuilder, Rejected, SendRequest};
pub use srq::SharedReceiveQueue;

/// The bytes at the start of a datagram's receive buffer that the network header takes up.
pub const DATAGRAM_HEADER_LEN: usize = ferrib_hca::mlx5::layout::segments::GRH_ROOM;

fn timed_out(what: impl std::fmt::Display, timeout: std::time::Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format_args!("waited {timeout:?} in vain for {what}"))
}

fn system_error(error: std::io::Error) -> Error {
    Error::system(format_args!("the system refused a descriptor or a thread: {error}"))
}
