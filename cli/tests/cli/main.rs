//! Tests of the `ferrib` program, a module for each topic.

mod adapter;
mod ats;
mod dump;
mod fabric;
mod kills;
mod management;
mod nfs;
mod output;
mod perf;
mod rig;
mod serve_hca;
mod signals;
mod srp;
mod srp_config;
mod srp_sessions;
mod srp_sparse;
mod srp_target;
mod up;
mod usage;
