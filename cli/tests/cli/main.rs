//! Tests of the `ferrib` program, a module for each topic.

mod fabric;
pub mod rig;
