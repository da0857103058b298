//! The safe verbs, over the driver and the model.

mod datagrams;
mod failure;
mod inline_receives;
mod interrupts;
mod lifetimes;
mod own_memory;
mod queues;
mod remote_access;
mod shared_buffers;
mod timestamps;
mod transfers;
