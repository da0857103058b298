//! The safe verbs, over the driver and the model.

mod datagrams;
mod failure;
mod lifetimes;
mod queues;
mod remote_access;
mod transfers;
