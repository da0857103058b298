//! Evidence for real silicon: our structures and our commands, beside Linux's.

mod commands;
mod differences;
mod headers;
mod life;

use ferrib_lab::Scenario;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("layouts/headers", headers::compare).quick(),
    Scenario::new("layouts/commands", commands::compare).seconds(900),
];
