//! What the machine allows just now: how far apart two cores are, and how fast one copies.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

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

/// How many pieces of `len` bytes one core copies in a second, from random places in the bytes of
/// `image` to each of `depth` buffers in turn.
pub fn copies(image: &Path, len: usize, depth: usize, duration: Duration) -> Result<f64> {
    let (source, mut buffers) = (std::fs::read(image)?, vec![vec![1; len]; depth]);
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < duration {
        let piece = &source[fastrand::usize(..source.len() / len) * len..][..len];
        std::hint::black_box(&mut buffers[count % depth]).copy_from_slice(piece);
        count += 1;
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}
