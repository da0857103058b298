//! The ConnectX (mlx5) family.
//!
//! | Module | Job |
//! |---|---|
//! | [`layout`] | Every structure that driver and adapter share |
//! | `function`, `health` | Registers, and the watch for failure |
//! | `firmware` | Commands, firmware pages, bring-up and teardown |
//! | `adapter`, `events` | An open adapter and its event queues |
//! | `port`, `path` | Ports of either link layer, and the ways from them to peers |
//! | `pd`, `key`, `cq`, `qp`, `srq` | Creating, changing and destroying objects |
//! | `umr` | The driver's own send queue, for changing keys |
//! | `raw` | The frames that an Ethernet port leaves to the host |
//! | [`queue`] | The datapath over those objects' memory |

mod adapter;
mod cq;
mod event_ring;
mod events;
mod firmware;
mod function;
mod health;
mod key;
pub mod layout;
mod object;
mod path;
mod pd;
mod port;
mod product;
mod qp;
pub mod queue;
mod raw;
mod srq;
mod umr;

pub use adapter::Adapter;
pub use cq::Cq;
pub use firmware::COMMAND_LOG;
pub use key::Key;
pub use pd::Pd;
pub use port::MadOutcome;
pub use product::Product;
pub use qp::{Qp, QpConfig, Transition};
pub use raw::RawQueue;
pub use srq::Srq;
pub use umr::UmrQueue;
