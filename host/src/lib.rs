//! The owner of an adapter, serving other processes. It plays the kernel's part for rdma-core.
//!
//! This crate is what `ferrib run` is made of. It may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | `../shim` | The library that programs get preloaded. It passes their system calls on |
//! | `protocol` | What the two say to each other |
//! | `server` | Accepts connections, and gives each open device file a thread |
//! | `call` | One system call, and what can be done in its caller's name |
//! | `uverbs` | `/dev/infiniband/uverbs0`: the commands of libibverbs |

mod call;
mod protocol;
mod server;
mod uverbs;

pub use server::Server;

/// The shared library that a program must have preloaded.
pub const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
/// The variable that tells that library the [`Server`]'s directory.
pub const DIRECTORY_VARIABLE: &str = protocol::DIRECTORY;

/// The adapter's name, to programs.
pub const DEVICE_NAME: &str = "ferrib0";

/// What a system call returns.
type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
