//! The whole stack, on software adapters.

mod administrator;
mod cm;
mod driver;
mod ethernet;
mod fabric;
mod futures;
mod held;
mod io_errors;
mod ipoib;
mod management;
mod nfs;
mod rig;
mod srp;
mod subnet_manager;
mod transport;
mod verbs;
