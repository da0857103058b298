//! Firmware as a driver meets it, through a bench that can make every mistake.

pub(crate) mod bench;
mod boot;
mod delivery;
mod ethernet;
mod faults;
mod fuzz;
mod management;
mod pages;
