//! An NFSv4.1 client over RDMA, for programs and copies.
//!
//! A [`Client`] looks up, lists, creates, reads, writes, renames and removes a server's files. File
//! data moves straight to and from the caller's [buffers](ferrib_verbs::Buffer). With the feature
//! `tokio`, `AsyncClient` does the same with futures. There is no mounting, and no cache, lock or
//! delegation.
//!
//! | Module | Job |
//! |---|---|
//! | [`rpc`] | RPC-over-RDMA version 1, for any RPC program |
//! | `xdr`, `compound`, `attributes`, `acl` | The bytes of requests and results |
//! | `session` | Slots, resending and recovery, with no I/O |
//! | `engine` | A session on a connection that is made again when it breaks |
//! | `client` | The operations, written once as futures, and the two ways to wait for them |
//!
//! ```no_run
//! use ferrib_nfs::{Client, Options};
//!
//! fn first_page(port: &ferrib_verbs::Port) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
//!     let mut client = Client::connect(port, "192.0.2.1:20049".parse()?, Options::default())?;
//!     let file = client.lookup("/export/data")?;
//!     let buffer = port.device().create_pd()?.buffer(4096)?;
//!     Ok(client.read(&file, 0, buffer)?.to_vec())
//! }
//! ```

#![forbid(unsafe_code)]

mod acl;
mod attributes;
mod client;
mod compound;
mod engine;
mod error;
mod file;
#[cfg(test)]
mod fuzz;
mod options;
pub mod rpc;
mod session;
mod status;
mod xdr;

pub use acl::Acl;
pub use attributes::{Attributes, Entry, FileKind};
#[cfg(feature = "tokio")]
pub use client::AsyncClient;
pub use client::{Client, Pending};
pub use error::{Cause, Error, Result};
use ferrib_verbs::lock;
pub use file::File;
pub use options::Options;
pub use status::Status;

/// The port on which NFS servers listen for RDMA.
pub const PORT: u16 = 20049;
