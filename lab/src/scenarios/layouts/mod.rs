//! Evidence for real silicon: our structures, commands and WQEs, beside Linux's.
//!
//! | Module | Job |
//! |---|---|
//! | `headers` | Offsets and widths, by Linux's headers |
//! | `commands` | Gets both drivers' commands, and compares their fields |
//! | `sequences` | Compares their order |
//! | `roce` | Both of those on Ethernet, beside mlx5e and mlx5_ib |
//! | `wqes` | Gets both drivers' send WQEs, and compares their fields |
//! | `life`, `posts` | What our driver is made to do. Linux does the same in the C file of that name |
//! | `differences`, `roce_differences` | What may differ, and why |

mod commands;
mod differences;
mod headers;
mod life;
mod posts;
mod roce;
mod roce_differences;
mod sequences;
mod wqes;

use ferrib_lab::Scenario;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("layouts/headers", headers::compare),
    Scenario::new("layouts/commands", commands::compare),
    Scenario::new("layouts/roce", roce::compare),
    Scenario::new("layouts/wqes", wqes::compare),
];

/// A column of one of the logs of `ferrib serve-hca`.
fn from_hex(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).expect("hexadecimal");
    (0..hex.len()).step_by(2).map(byte).collect()
}

#[track_caller]
fn assert_none(differences: &[String]) {
    assert!(differences.is_empty(), "differences from Linux:\n{}", differences.join("\n"));
}
