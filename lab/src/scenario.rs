//! A scenario's name and needs.

use std::time::Duration;

use crate::Lab;

/// A named check, which fails by panicking.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) body: fn(&Lab),
    pub(crate) limit: Duration,
    pub(crate) alone: bool,
    pub(crate) profile: &'static str,
    pub(crate) examples: &'static [&'static str],
    pub(crate) benches: &'static [&'static str],
    pub(crate) conda: Option<&'static str>,
    pub(crate) arm64: bool,
}

impl Scenario {
    /// A scenario named `topic/behaviour`, with five minutes to run.
    pub const fn new(name: &'static str, body: fn(&Lab)) -> Self {
        let limit = Duration::from_secs(300);
        Self {
            name,
            body,
            limit,
            alone: false,
            profile: "lab",
            examples: &[],
            benches: &[],
            conda: None,
            arm64: false,
        }
    }

    /// Sets the deadline. Scenarios with a longer one start sooner.
    pub const fn seconds(mut self, seconds: u64) -> Self {
        self.limit = Duration::from_secs(seconds);
        self
    }

    /// Has no other scenario run beside it: it keeps two cores busy, measures, or meets a short timeout.
    pub const fn alone(mut self) -> Self {
        self.alone = true;
        self
    }

    /// Has its programs built with the release profile, for measurements.
    pub const fn release(mut self) -> Self {
        self.profile = "release";
        self
    }

    /// Puts these examples of the root package on the `PATH`, beside `ferrib`.
    pub const fn examples(mut self, examples: &'static [&'static str]) -> Self {
        self.examples = examples;
        self
    }

    /// Has a package of conda-forge installed, in the prefix that `LAB_CONDA` names.
    pub const fn conda(mut self, package: &'static str) -> Self {
        self.conda = Some(package);
        self
    }

    /// Has `ferrib` built for arm64 too, as the file that `LAB_ARM64` names.
    pub const fn arm64(mut self) -> Self {
        self.arm64 = true;
        self
    }

    /// Puts these benchmarks of the root package in `bin/`, with the suffix that Cargo gives them.
    pub const fn benches(mut self, benches: &'static [&'static str]) -> Self {
        self.benches = benches;
        self
    }
}
