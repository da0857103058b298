//! The driver that all of ferrib's fuzz tests share.
//!
//! A target is a `fn(&[u8])` that panics when a property fails, and calls [`reached`] on the paths
//! that accept input. [`run`] feeds it mutations of valid samples: a few seeded ones under
//! `cargo test`, and libFuzzer's, with coverage guidance, under `.ci/fuzz`.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FERRIB_FUZZ_ROUNDS` | How many inputs each target gets |
//! | `FERRIB_FUZZ_SEED` | Which inputs. The default is 0 |
//! | `FERRIB_FUZZ_INPUT` | A file. Each target gets its samples, and then only this |

#[cfg(fuzzing)]
mod guided;
mod mutate;
mod script;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};

pub use script::Step;

thread_local! {
    static HAS_RUN: Cell<bool> = const { Cell::new(false) };
    static REACHED: RefCell<BTreeMap<&'static str, u64>> = const { RefCell::new(BTreeMap::new()) };
}

/// Counts that the running target has come to the place called `path`.
pub fn reached(path: &'static str) {
    // libFuzzer would take the counting for coverage of the target.
    if cfg!(not(fuzzing)) {
        REACHED.with_borrow_mut(|counts| *counts.entry(path).or_default() += 1);
    }
}

/// Feeds `target` each of `samples`, then `rounds` mutations of them, and prints the counts.
///
/// `.ci/fuzz` finds a target by its test, which must have "fuzz" in its path and call this once.
///
/// # Panics
///
/// If the target does, with the seed and the input; or if no mutation reached one of `paths`.
pub fn run(target: fn(&[u8]), samples: &[impl AsRef<[u8]>], rounds: u64, paths: &[&str]) {
    check_test_is_listed();
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    if let Some(file) = std::env::var_os("FERRIB_FUZZ_INPUT") {
        let input = std::fs::read(&file)
            .unwrap_or_else(|error| panic!("cannot read FERRIB_FUZZ_INPUT, {file:?}: {error}"));
        samples.iter().for_each(|sample| target(sample));
        return target(&input);
    }
    #[cfg(fuzzing)]
    if let Some(directory) = std::env::var_os("FERRIB_FUZZ_DIRECTORY") {
        let seconds = setting("FERRIB_FUZZ_SECONDS").expect("FERRIB_FUZZ_SECONDS is set");
        guided::run(target, &samples, directory.as_ref(), std::time::Duration::from_secs(seconds));
    }
    run_seeded(target, &samples, setting("FERRIB_FUZZ_ROUNDS").unwrap_or(rounds), paths);
}

/// Fails a test whose target `.ci/fuzz` would miss.
fn check_test_is_listed() {
    let thread = std::thread::current();
    // The test harness names a test's thread after the test, unless that is the main thread.
    let Some(test) = thread.name().filter(|name| *name != "main") else { return };
    assert!(test.contains("fuzz"), "put \"fuzz\" in the name of {test}, for .ci/fuzz to find it");
    assert!(!HAS_RUN.replace(true), "give each target of {test} a test of its own");
}

fn run_seeded(target: fn(&[u8]), samples: &[&[u8]], rounds: u64, paths: &[&str]) {
    let seed = seed();
    let feed = |input: &[u8], round: u64| {
        if panic::catch_unwind(AssertUnwindSafe(|| target(input))).is_err() {
            let input: String = input.iter().map(|byte| format!("{byte:02x}")).collect();
            panic!("FERRIB_FUZZ_SEED={seed} FERRIB_FUZZ_ROUNDS={round} fails on the input {input}");
        }
    };
    samples.iter().for_each(|sample| feed(sample, 0));
    REACHED.take();
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 1..=rounds {
        feed(&mutate::mutation(&mut random, samples), round);
    }
    let counts = REACHED.take();
    println!("seed {seed}, {rounds} rounds, reached {counts:?}");
    for path in paths {
        assert!(counts.contains_key(path), "no input of seed {seed} reached \"{path}\"");
    }
}

/// The seed of this run, for a test that makes its own inputs.
pub fn seed() -> u64 {
    setting("FERRIB_FUZZ_SEED").unwrap_or(0)
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is \"{text}\", which is not a number")))
}

/// The input that a failure printed, to keep as a regression case. White space is skipped.
pub fn from_hex(text: &str) -> Vec<u8> {
    let digits = text.chars().filter(|digit| !digit.is_whitespace());
    let digits: Vec<u32> = digits.map(|digit| digit.to_digit(16).expect("a hex digit")).collect();
    let (pairs, []) = digits.as_chunks() else { panic!("an odd number of hex digits") };
    pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(test: fn()) -> String {
        *panic::catch_unwind(test).unwrap_err().downcast().unwrap()
    }

    #[test]
    fn a_failure_prints_an_input_that_fails_again() {
        let complaint =
            complaint(|| run_seeded(|it| assert_eq!(it.len(), 4), &[b"good"], 1000, &[]));
        assert!(complaint.starts_with("FERRIB_FUZZ_SEED="), "{complaint}");
        assert_ne!(from_hex(complaint.rsplit(' ').next().unwrap()).len(), 4);
    }

    #[test]
    fn a_path_that_nothing_reaches_is_a_failure() {
        let complaint =
            complaint(|| run_seeded(|_| reached("this"), &[b"good"], 10, &["this", "that"]));
        assert!(complaint.ends_with("reached \"that\""), "{complaint}");
    }

    #[test]
    fn a_target_that_the_script_would_miss_is_a_failure() {
        let complaint_of = |name: &str, test: fn()| {
            let thread = std::thread::Builder::new().name(name.into());
            thread.spawn(move || complaint(test)).unwrap().join().unwrap()
        };
        fn once() {
            run(|_| (), &[b"good"], 1, &[]);
        }
        assert!(complaint_of("parses", once).starts_with("put \"fuzz\" in the name of parses"));
        assert!(complaint_of("fuzz_two", || (0..2).for_each(|_| once())).starts_with("give each"));
    }
}
