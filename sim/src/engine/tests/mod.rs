//! The datapath as a driver meets it, through a host that can make every mistake.

mod fast_path;
mod fuzz;
mod host;
mod keys;
mod process;
mod queues;
mod transport;
mod work;
