//! An InfiniBand and RoCE stack that runs wholly in Linux userspace.
//!
//! [`open`] takes a ConnectX adapter by name, real or software, and the rest is in these crates:
//!
//! | Module | Job |
//! |---|---|
//! | [`verbs`] | Safe queue pairs, completion queues and memory |
//! | [`cm`] | Making connections |
//! | [`mad`] | Management datagrams, the subnet administrator, a subnet manager |
//! | [`srp`] | A SCSI RDMA initiator and target |
//! | [`nfs`] | An NFSv4.1 client, and RPC over RDMA |
//! | [`ipoib`] | IP over InfiniBand |
//! | [`wire`] | Addresses, and the formats of management datagrams |
//! | `sim` | The software ConnectX and its fabric, with the default feature `sim` |
//!
//! The feature `tokio` adds futures to `verbs`, `cm`, `srp` and `nfs`, and connections as byte streams.
//!
//! What these pages show is the promised API. Whatever they hide may change in any release.
//!
//! Tests need no card. Here two software adapters connect, and one reads the other's memory:
//!
//! ```
//! use std::time::Duration;
//!
//! use ferrib::verbs::{Access, QpKind, SendRequest};
//!
//! let testbed = ferrib::sim::Testbed::new()?;
//! let (a, b) = (testbed.port("a")?, testbed.port("b")?);
//! let (pd_a, pd_b) = (a.device().create_pd()?, b.device().create_pd()?);
//! let (mut cq_a, cq_b) = (a.device().create_cq(128)?, b.device().create_cq(128)?);
//! let mut qp_a = pd_a.queue_pair(QpKind::Reliable).build(&a, &cq_a)?;
//! let qp_b = pd_b.queue_pair(QpKind::Reliable).build(&b, &cq_b)?;
//! ferrib::sim::connect(&qp_a, &qp_b)?;
//!
//! let region = pd_b.shared_region(5, Access::REMOTE_READ)?;
//! region.write(0, b"hello")?;
//! qp_a.post_send(SendRequest::read(pd_a.buffer(5)?, region.remote()))?;
//! assert_eq!(cq_a.wait(Duration::from_secs(60))?.into_result()?.bytes(), b"hello");
//! # Ok::<(), ferrib::verbs::Error>(())
//! ```
//!
//! A card's port is used in the same way:
//!
//! ```no_run
//! use std::time::Duration;
//!
//! let port = ferrib::open("0000:03:00.0")?;
//! let attributes = port.wait_active(Duration::from_secs(60))?;
//! println!("{port} has LID {}", attributes.lid);
//! # Ok::<(), ferrib::verbs::Error>(())
//! ```

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod internal;
mod name;
#[cfg(feature = "sim")]
pub mod sim;

pub use name::DeviceName;
use verbs::{Port, Result};
pub use {
    ferrib_cm as cm, ferrib_ipoib as ipoib, ferrib_mad as mad, ferrib_nfs as nfs,
    ferrib_srp as srp, ferrib_verbs as verbs, ferrib_wire as wire,
};

/// Opens an adapter by its [name](DeviceName), and returns one of its ports.
///
/// Opening resets a card, so its link may take many seconds to return: see [`Port::wait_active`].
/// An adapter can be open only once. Clone the port to share it.
///
/// If `ferrib up` holds the adapter, this process becomes one of its clients instead. The link is
/// then left alone, and everything works on the port as it otherwise would.
pub fn open(name: &str) -> Result<Port> {
    name.parse::<DeviceName>()?.open()
}

#[cfg(doctest)]
#[doc = include_str!("../srp/src/example.md")]
#[doc = include_str!("../docs/srp.md")]
struct Srp;

/// Has the README's example compiled with the tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../verbs/src/example.md")]
#[doc = include_str!("../docs/verbs.md")]
#[doc = include_str!("../docs/roce.md")]
#[doc = include_str!("../docs/fabric.md")]
struct Verbs;

#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../docs/async.md")]
struct Async;

#[cfg(doctest)]
#[doc = include_str!("../mad/src/example.md")]
#[doc = include_str!("../cm/src/example.md")]
#[doc = include_str!("../ipoib/src/example.md")]
#[doc = include_str!("../docs/management.md")]
#[doc = include_str!("../docs/connections.md")]
#[doc = include_str!("../docs/ipoib.md")]
#[doc = include_str!("../docs/nfs.md")]
struct Protocols;
