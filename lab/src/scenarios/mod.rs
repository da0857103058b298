//! The scenarios, one file a topic.

use ferrib_lab::Scenario;

mod harness;
mod mlx5;

pub fn all() -> Vec<Scenario> {
    let mut all = Vec::new();
    all.extend(harness::SCENARIOS);
    all.extend(mlx5::SCENARIOS);
    all
}
