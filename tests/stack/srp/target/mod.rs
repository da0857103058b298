//! The target, as any initiator sees it.

mod verifier;
