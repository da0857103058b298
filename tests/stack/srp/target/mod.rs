//! The target, as any initiator sees it.

mod channel;
mod discovery;
mod logins;
mod luns;
mod reconfiguration;
mod short_reads;
mod verifier;
