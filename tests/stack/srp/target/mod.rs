//! The target, as any initiator sees it.

pub mod channel;
mod commands;
mod discovery;
mod logins;
mod luns;
mod reconfiguration;
mod reservations;
mod short_reads;
mod verifier;
