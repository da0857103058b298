//! The deadline, and the logs that fail a scenario by themselves.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SCAN_INTERVAL: Duration = Duration::from_millis(500);

/// What marks trouble on a guest's console, which shows only warnings and worse.
pub const KERNEL_ALARMS: &[&str] =
    &["WARNING:", "BUG:", "Oops", "Call Trace:", "Kernel panic", "DMAR:", "mlx5", "infiniband"];

/// What marks a verdict of the model, or a bug, in a program's standard error.
pub const PROGRAM_ALARMS: &[&str] = &["adapter: refused:", "adapter: unproven:", "panicked at"];

/// A scenario's clock and logs.
pub struct Watch {
    start: Instant,
    limit: Duration,
    scanned: Cell<Instant>,
    logs: RefCell<Vec<(String, &'static [&'static str])>>,
    allowed: RefCell<Vec<String>>,
}

impl Watch {
    pub fn new(limit: Duration) -> Self {
        let start = Instant::now();
        let (logs, allowed) = Default::default();
        Self { start, limit, scanned: Cell::new(start), logs, allowed }
    }

    /// Adds a line to the transcript.
    pub fn note(&self, text: impl Display) {
        println!("[{:6.1}] {text}", self.start.elapsed().as_secs_f64());
    }

    /// Fails the scenario once a line of this file has one of the alarms.
    pub fn follow(&self, path: String, alarms: &'static [&'static str]) {
        self.logs.borrow_mut().push((path, alarms));
    }

    pub fn allow(&self, text: &str) {
        self.allowed.borrow_mut().push(text.to_owned());
    }

    #[track_caller]
    pub fn check_logs(&self) {
        self.scanned.set(Instant::now());
        for (path, alarms) in self.logs.borrow().iter() {
            let text = read_text(path);
            if let Some(line) = first_alarm(&text, alarms, &self.allowed.borrow()) {
                panic!("{path} reports trouble: {line}\nIt ends:\n{}", last_lines(&text, 25));
            }
        }
    }

    /// Polls until there is a value. Past the deadline, fails with the description of the wait.
    #[track_caller]
    pub fn wait<T>(&self, mut poll: impl FnMut() -> Option<T>, what: impl Fn() -> String) -> T {
        loop {
            if let Some(value) = poll() {
                return value;
            }
            if self.scanned.get().elapsed() > SCAN_INTERVAL {
                self.check_logs();
            }
            assert!(
                self.start.elapsed() < self.limit,
                "the deadline passed waiting for {}",
                what()
            );
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn first_alarm<'a>(text: &'a str, alarms: &[&str], allowed: &[String]) -> Option<&'a str> {
    whole_lines(text).find(|line| {
        alarms.iter().any(|alarm| line.contains(alarm))
            && !allowed.iter().any(|text| line.contains(text))
    })
}

/// The lines of a file that is still being written, without a last one that is not complete.
pub fn whole_lines(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(str::trim_end)
}

/// A file's text so far; none if it does not exist yet.
pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The end of a text, indented.
pub fn last_lines(text: &str, count: usize) -> String {
    let skipped = text.lines().count().saturating_sub(count);
    text.lines().skip(skipped).map(|line| format!("    | {line}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_that_are_not_allowed_raise_an_alarm() {
        let allowed = ["expected".to_owned()];
        let alarm = |text| first_alarm(text, KERNEL_ALARMS, &allowed);
        assert_eq!(alarm("fine\nWARNING: at x\r\n"), Some("WARNING: at x"));
        assert_eq!(alarm("WARNING: as expected\n"), None);
        assert_eq!(alarm("WARNING: as exp"), None);
    }
}
