//! Running a program under Callgrind, and reading its counts.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::Result;

/// The totals of each function, callees included.
pub struct Counts(BTreeMap<String, Totals>);

#[derive(Default)]
struct Totals {
    calls: u64,
    instructions: u64,
    system_calls: u64,
}

pub fn count(program: &Path, arguments: &[&str]) -> Result<Counts> {
    let folder = tempfile::tempdir()?;
    let profile = folder.path().join("callgrind.out");
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--compress-strings=no", "--compress-pos=no"])
        .args(["--collect-systime=yes", "--zero-before=start_counting"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(program)
        .args(arguments)
        .status()
        .map_err(|error| format!("cannot run valgrind: {error}; install the package valgrind"))?;
    if !status.success() {
        return Err(format!("{} failed under valgrind: {status}", program.display()).into());
    }
    parse(&std::fs::read_to_string(profile)?)
        .ok_or("Callgrind's profile has an unknown form".into())
}

/// A call site is three lines: `cfn=NAME`, `calls=COUNT LINE` and `LINE INSTRUCTIONS SYSTEM_CALLS`.
/// Zeros at the end of the last are left out.
fn parse(profile: &str) -> Option<Counts> {
    let (mut counts, mut lines) = (BTreeMap::<String, Totals>::new(), profile.lines());
    while let Some(name) = lines.find_map(|line| line.strip_prefix("cfn=")) {
        let total = counts.entry(name.to_owned()).or_default();
        let calls = lines.next()?.strip_prefix("calls=")?.split(' ').next()?;
        total.calls += calls.parse::<u64>().ok()?;
        let mut costs = lines.next()?.split(' ').skip(1).map(|cost| cost.parse::<u64>().ok());
        total.instructions += costs.next()??;
        total.system_calls += costs.next().unwrap_or(Some(0))?;
    }
    Some(Counts(counts))
}

impl Counts {
    fn of(&self, function: &str) -> Result<&Totals> {
        Ok(self.0.get(function).ok_or(format!("{function} never ran"))?)
    }

    /// The instructions of all calls.
    pub fn total(&self, function: &str) -> Result<f64> {
        Ok(self.of(function)?.instructions as f64)
    }

    /// Those of one call of each of `functions`, which are named without their `measured_`.
    pub fn means(&self, functions: &[&str]) -> Result<Vec<f64>> {
        let mean = |function| {
            let total = self.of(&format!("measured_{function}"))?;
            Ok(total.instructions as f64 / total.calls as f64)
        };
        functions.iter().map(mean).collect()
    }

    /// The system calls of the `measured_` functions.
    pub fn system_calls(&self) -> u64 {
        let measured = self.0.iter().filter(|(name, _)| name.starts_with("measured_"));
        measured.map(|(_, total)| total.system_calls).sum()
    }
}
