//! How far apart two cores are just now.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::support::{Result, pin};

const ROUND_TRIPS: u64 = 20_000;
/// Cores that share a cache take 50 to 70 ns here, and others over 200.
const NEAR_NS: f64 = 140.0;
/// Two threads of one core take about 30 ns, and compete for its units.
const TWINS_NS: f64 = 45.0;

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

impl Line {
    fn wait_for(&self, value: u64) {
        while self.0.load(Ordering::Acquire) != value {}
    }
}

/// The nanoseconds in which a store on one core is seen on the other. The caller is on the first.
pub fn crossing(cores: [usize; 2]) -> Result<f64> {
    let (there, back) = (Line::default(), Line::default());
    std::thread::scope(|scope| {
        let echo = scope.spawn(|| {
            let pinned = pin(cores[1]);
            for turn in 1..=ROUND_TRIPS + 1 {
                there.wait_for(turn);
                back.0.store(turn, Ordering::Release);
            }
            pinned
        });
        let round_trip = |turn| {
            there.0.store(turn, Ordering::Release);
            back.wait_for(turn);
        };
        round_trip(1);
        let start = Instant::now();
        (2..=ROUND_TRIPS + 1).for_each(round_trip);
        let elapsed = start.elapsed();
        echo.join().map_err(|_| "the echoing thread panicked")??;
        Ok(elapsed.as_nanos() as f64 / (2 * ROUND_TRIPS) as f64)
    })
}

/// The state that these crossings agree on.
pub fn state(crossings: [f64; 3]) -> &'static str {
    let [first, second, third] = crossings.map(|crossing| match crossing {
        ..TWINS_NS => "twins",
        ..NEAR_NS => "near",
        _ => "far",
    });
    if first == second && first == third { first } else { "mixed" }
}
