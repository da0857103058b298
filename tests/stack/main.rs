//! The whole stack, on software adapters.

mod rig;
mod subnet_manager;
