//! The owner of an adapter, serving other processes: clients that are linked with ferrib, and
//! programs that are linked with rdma-core, for which it plays the kernel's part.
//!
//! This crate is what `ferrib up` and `ferrib run` are made of. It may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | `owner` | Serves clients |
//! | `client` | What the `ferrib` program asks of it |
//! | `status` | Who uses the adapter, and with what |
//! | `relay`, `shared_pages`, `queue` | Rings doorbells for clients and programs that cannot, and what that takes |
//! | `resident` | Keeps a process in memory |
//! | `../shim` | The library that programs get preloaded. It passes their system calls on |
//! | `library`, `preload` | Where it is loaded from, and which programs cannot have it |
//! | `protocol` | What the two say to each other |
//! | `server` | Accepts connections, and gives each open device file a thread |
//! | `call` | One system call, and what can be done in its caller's name |
//! | `sysfs`, `link` | The files by which programs find the adapter, and read its state |
//! | `ucma` | `/dev/infiniband/rdma_cm`: the commands of librdmacm |
//! | `uverbs` | `/dev/infiniband/uverbs0`: the commands of libibverbs |

/// Declares structures of the kernel's ABI. They have no padding, and are zero by default.
macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        pub struct $name { $(pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

mod call;
mod client;
mod library;
mod link;
mod owner;
mod preload;
mod protocol;
mod queue;
mod relay;
mod resident;
mod server;
mod shared_pages;
mod status;
mod sysfs;
mod ucma;
mod uverbs;

pub use client::{Dismissal, Programs, follow_owner, lock_memory, remove_if_dead, spare, status};
pub use library::Library;
pub use owner::{Owner, remove_if_same};
pub use preload::preload_obstacle;
pub use status::{ConnectionStatus, Counts, ProcessStatus, QpStatus};

/// The variable that tells the [`Library`] the directory of [`Programs`].
pub const DIRECTORY_VARIABLE: &str = protocol::DIRECTORY;

/// The adapter's name, to programs.
pub const DEVICE_NAME: &str = "ferrib0";

/// What a system call returns.
type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
