//! The datapath as a driver meets it, through a host that can make every mistake.

mod fuzz;
mod host;
mod keys;
mod prediction;
mod queues;
mod transport;
mod work;
