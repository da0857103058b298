//! What only ferrib's other crates use. Any of it may change in any release.
//!
//! Most of it runs code on the device's control task, which a program's code must never do: one
//! callback that blocks there stops every protocol of the device.

pub use crate::address::{AddressExt, Global};
pub use crate::agent::{Agent, Context};
pub use crate::held::Session;
pub use crate::message::MessageExt;
pub use crate::pending::PendingExt;
pub use crate::port::{MadPortExt, Registration};
pub use crate::trace::Observer;
