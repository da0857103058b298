//! The whole stack, on software adapters.

mod fabric;
mod rig;
mod subnet_manager;
