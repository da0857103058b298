//! Registered memory, and who may reach it.

mod buffer;
mod epoch;
mod keys;
mod pool;
mod registration;
mod remote;
mod shared;

pub use buffer::Buffer;
pub(crate) use epoch::{KeyClock, KeyEpoch, ReceiveEpochs};
pub(crate) use keys::KeyHistory;
pub use keys::{Exposed, KeyPool};
pub use pool::BufferPool;
pub(crate) use registration::Registration;
pub use remote::RemoteBuffer;
pub use shared::SharedRegion;
