//! The ConnectX (mlx5) family.
//!
//! | Module | Job |
//! |---|---|
//! | [`layout`] | Every structure that driver and adapter share |
//! | `driver` | The answer to [`Provider`](crate::provider::Provider), from the modules below |
//! | `function`, `health` | Registers, and the watch for failure |
//! | `firmware` | Commands, firmware pages, bring-up and teardown |
//! | `adapter`, `events` | An open adapter and its event queues |
//! | `port`, `path` | Ports of either link layer, and the ways from them to peers |
//! | `pd`, `key`, `cq`, `qp`, `srq`, `xrc` | Creating, changing and destroying objects |
//! | `umr` | The driver's own send queue, for changing keys |
//! | `raw` | The frames that an Ethernet port leaves to the host |
//! | `user` | Queues that another process keeps, with libmlx5 or as a client |
//! | `client` | That client: the same datapath, on an adapter that another process holds |
//! | `queue_memory`, `queue` | Those objects' memory, and the datapath over it |

mod adapter;
mod client;
mod cq;
mod driver;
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
pub(crate) mod queue;
mod queue_memory;
mod raw;
mod srq;
mod uar;
mod umr;
pub(crate) mod user;
mod vector;
mod xrc;

use adapter::Adapter;
pub(crate) use client::Client;
use cq::Cq;
pub(crate) use driver::Driver;
use key::Key;
use pd::Pd;
pub(crate) use product::Product;
use qp::Qp;
use raw::RawQueue;
use srq::Srq;
use umr::UmrQueue;
