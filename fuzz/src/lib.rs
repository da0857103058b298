//! The driver that all of ferrib's fuzz tests share.
//!
//! A target is a `fn(&[u8])` that panics when a property fails, and calls [`reached`] on the paths
//! that accept input. [`run`] feeds it mutations of valid samples.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FERRIB_FUZZ_ROUNDS` | How many inputs each target gets |
//! | `FERRIB_FUZZ_SEED` | Which inputs. The default is 0 |

mod mutate;
mod script;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};

pub use script::Step;

thread_local! {
    static REACHED: RefCell<BTreeMap<&'static str, u64>> = const { RefCell::new(BTreeMap::new()) };
}

/// Counts that the running target has come to the place called `path`.
pub fn reached(path: &'static str) {
    REACHED.with_borrow_mut(|counts| *counts.entry(path).or_default() += 1);
}

/// Feeds `target` each of `samples`, then `rounds` mutations of them, and prints the counts.
///
/// # Panics
///
/// If the target does, with the seed and the input; or if no mutation reached one of `paths`.
pub fn run(target: fn(&[u8]), samples: &[impl AsRef<[u8]>], rounds: u64, paths: &[&str]) {
    let rounds = setting("FERRIB_FUZZ_ROUNDS").unwrap_or(rounds);
    let seed = seed();
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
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
        feed(&mutate::mutation(&mut random, &samples), round);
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
        let complaint = complaint(|| run(|it| assert_eq!(it.len(), 4), &[b"good"], 1000, &[]));
        assert!(complaint.starts_with("FERRIB_FUZZ_SEED="), "{complaint}");
        assert_ne!(from_hex(complaint.rsplit(' ').next().unwrap()).len(), 4);
    }

    #[test]
    fn a_path_that_nothing_reaches_is_a_failure() {
        let complaint = complaint(|| run(|_| reached("this"), &[b"good"], 10, &["this", "that"]));
        assert!(complaint.ends_with("reached \"that\""), "{complaint}");
    }
}
