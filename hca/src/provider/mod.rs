//! The raw verbs of any adapter, in the words of the InfiniBand specification.
//!
//! Control goes through traits, so that something other than a driver in this process can answer.
//! Data goes through concrete rings, which inline into their caller. They count nothing and own
//! nothing: the caller knows what is outstanding, and keeps alive whatever a request names.
//!
//! | Module | Job |
//! |---|---|
//! | `adapter` | [`Provider`]: an open adapter, its ports and its events |
//! | `objects` | What it creates: [`Pd`], [`Key`], [`Cq`], [`Srq`], [`Qp`], [`RawQueue`] |
//! | `modify` | Changing a QP by attributes and a mask, and which changes are legal |
//! | `transition` | The usual changes, by name |
//! | `user` | What a [`UserContext`] needs, to serve a client, or a program that is linked with rdma-core |
//! | `work` | Work requests and what their completions say |

mod adapter;
mod modify;
mod objects;
mod transition;
mod user;
mod work;

use std::sync::Arc;

pub use adapter::{MadOutcome, Notification, Provider};
use ferrib_runtime::Runtime;
pub use modify::{AlternatePath, Migration, MigrationState, QpChange, QpMask};
pub use objects::{Cq, Key, KeyConfig, MAX_MODERATION_PERIOD, Pd, Qp, QpConfig, RawQueue, Srq};
pub use transition::Transition;
pub use user::{ClientMemory, UserAttributes, UserData, UserMemory};
pub use work::{
    Binding, Destination, KEY_VALUES, Outcome, RemoteAddress, SendFlags, SendIndex, SendOpcode,
    Sge, Source, WorkRequest, next_key_value,
};

use crate::Result;
use crate::bus::Bus;
use crate::ipc::Connection;
// With one family of adapters, its rings are the rings.
pub use crate::mlx5::queue::{
    Ah, CompletionRing, ReceiveRing, ReceiveSge, Registers, SendRing, SharedRing, WorkCompletion,
};
pub use crate::mlx5::user::{MAX_USER_CQS, UserContext, UserCq, UserQp, XrcDomain};

/// The `tracing` target under which a driver logs each command that it gives its adapter.
pub const COMMAND_LOG: &str = "ferrib_hca::command";

/// Brings up the function on `bus`, which has just been reset, and its links.
pub fn open(bus: Arc<dyn Bus>, runtime: Runtime) -> Result<Arc<dyn Provider>> {
    Ok(Arc::new(crate::mlx5::Driver::open(bus, runtime)?))
}

/// Becomes a client of the owner at the other end of `connection`.
pub fn join(connection: Arc<Connection>) -> Result<Arc<dyn Provider>> {
    Ok(Arc::new(crate::mlx5::Client::open(connection)?))
}
