//! Firmware as a driver meets it, through a bench that can make every mistake.

mod boot;
mod delivery;
mod ethernet;
mod faults;
pub(crate) mod fixture;
mod fuzz;
mod management;
mod pages;
