//! Unmodified programs of libibverbs and librdmacm, under `ferrib run`.
//!
//! Those of the host have Debian 12's rdma-core 44, and `debian` runs those of rdma-core 56.

mod failures;
pub mod linux;
mod middleware;
mod nodes;
pub mod speed;
mod tools;

use ferrib_lab::Scenario;

pub fn all() -> Vec<Scenario> {
    [
        tools::SCENARIOS,
        middleware::SCENARIOS,
        linux::SCENARIOS,
        failures::SCENARIOS,
        speed::SCENARIOS,
    ]
    .concat()
}

/// The source of a C program, after what they all share.
fn c_program(parts: &[&str]) -> String {
    [include_str!("common.c"), &parts.concat()].concat()
}
