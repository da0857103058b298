//! The scenarios, one file a topic.

use ferrib_lab::Scenario;

mod harness;

pub fn all() -> Vec<Scenario> {
    let mut all = Vec::new();
    all.extend(harness::SCENARIOS);
    all
}
