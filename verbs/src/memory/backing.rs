//! What keeps registered bytes alive.

use super::Registration;
use crate::{Buffer, ProtectionDomain};

/// Shared by all that names some of the bytes. The key and the memory go with the last.
pub(crate) enum Backing {
    Registration(Registration),
    /// One that is shared, or one of a pool that is split. Nothing reaches its bytes through it.
    Buffer(Buffer),
    /// The program answers for the memory and its key.
    Raw(ProtectionDomain),
}

impl Backing {
    pub(crate) fn pd(&self) -> &ProtectionDomain {
        match self {
            Self::Registration(registration) => registration.pd(),
            Self::Buffer(buffer) => buffer.pd(),
            Self::Raw(pd) => pd,
        }
    }
}
