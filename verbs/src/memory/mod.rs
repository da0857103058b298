//! Registered memory, and who may reach it.

mod atomic_bytes;
mod backing;
mod buffer;
mod epoch;
mod free_buffers;
mod keys;
mod pool;
mod received;
mod registration;
mod remote;
mod shared_buffer;
mod shared_region;
mod span;
mod split;
mod user;

pub(crate) use backing::Backing;
pub use buffer::Buffer;
pub(crate) use epoch::{KeyClock, KeyEpoch, ReceiveEpochs};
pub(crate) use keys::KeyHistory;
pub use keys::{Exposed, KeyPool};
pub use pool::{BufferPool, GrowingPool};
pub(crate) use registration::{Registration, Usage};
pub use remote::RemoteBuffer;
pub use shared_buffer::SharedBuffer;
pub use shared_region::SharedRegion;
pub use span::Span;
pub use user::UserMemory;
