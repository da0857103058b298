//! The requester's side of RPC-over-RDMA version 1 (RFC 8166 and 8797), for any RPC program.
//!
//! | Type | Job |
//! |---|---|
//! | [`Procedure`], [`results`] | The headers of RPC itself (RFC 5531), with AUTH_SYS |
//! | [`Requester`] | Credits, transport headers and chunks, with no I/O |
//! | [`Transport`] | A `Requester` on a queue pair, which exposes each call's buffers |
//!
//! Nothing here sends a call twice: what may be repeated is for the program to say. There are no
//! calls in the reverse direction.

mod message;
mod requester;
mod transport;

pub use message::{Credentials, Procedure, Refusal, results};
pub use requester::{Body, Chunks, Received, Requester};
pub use transport::{Data, Reply, Transport};
