//! Running a program under Callgrind, and reading its counts.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::Result;

const PREFIX: &str = "cfn=measured_";

/// For each measured function, its calls and their instructions, callees included.
pub struct Counts(BTreeMap<String, (u64, u64)>);

pub fn count(program: &Path, arguments: &[&str]) -> Result<Counts> {
    let folder = tempfile::tempdir()?;
    let profile = folder.path().join("callgrind.out");
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--compress-strings=no", "--compress-pos=no"])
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

/// A call site is three lines: `cfn=NAME`, `calls=COUNT LINE` and `LINE INSTRUCTIONS`.
fn parse(profile: &str) -> Option<Counts> {
    let (mut counts, mut lines) = (BTreeMap::<String, (u64, u64)>::new(), profile.lines());
    while let Some(name) = lines.find_map(|line| line.strip_prefix(PREFIX)) {
        let total = counts.entry(name.to_owned()).or_default();
        total.0 += lines.next()?.strip_prefix("calls=")?.split(' ').next()?.parse::<u64>().ok()?;
        total.1 += lines.next()?.split(' ').nth(1)?.parse::<u64>().ok()?;
    }
    Some(Counts(counts))
}

impl Counts {
    fn mean(&self, function: &str) -> Result<f64> {
        let (calls, total) =
            self.0.get(function).ok_or(format!("measured_{function} never ran"))?;
        Ok(*total as f64 / *calls as f64)
    }

    pub fn sum(&self, functions: &[&str]) -> Result<f64> {
        functions.iter().map(|function| self.mean(function)).sum()
    }

    pub fn list(&self, functions: &[&str]) -> String {
        let means = functions.iter().filter_map(|function| self.mean(function).ok());
        means.map(|mean| format!("{mean:.0}")).collect::<Vec<_>>().join(" + ")
    }
}
