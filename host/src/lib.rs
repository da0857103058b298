//! The owner of an adapter, serving other processes. It plays the kernel's part for rdma-core.
//!
//! This crate is what `ferrib run` is made of. It may change in any release.
//!
//! | Module | Job |
//! |---|---|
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
mod library;
mod link;
mod preload;
mod protocol;
mod server;
mod sysfs;
mod ucma;
mod uverbs;

pub use library::Library;
pub use preload::preload_obstacle;
pub use server::Server;

/// The variable that tells the [`Library`] the [`Server`]'s directory.
pub const DIRECTORY_VARIABLE: &str = protocol::DIRECTORY;

/// The adapter's name, to programs.
pub const DEVICE_NAME: &str = "ferrib0";

/// What a system call returns.
type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
