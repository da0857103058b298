//! What the measuring commands report.

use std::time::Duration;

use ferrib::verbs::runtime::cancellation_point;
use hdrhistogram::Histogram;
use indicatif::{DecimalBytes, HumanCount};
use serde_json::json;

use crate::common::{Context, Result};

const LONGEST: Duration = Duration::from_secs(3600);

/// The latencies of operations of one size.
pub struct Measurement {
    nanoseconds: Histogram<u64>,
    size: u64,
}

impl Measurement {
    pub fn new(size: u64) -> Result<Self> {
        tracing::info!("measuring operations of {size} bytes");
        Ok(Self { nanoseconds: Histogram::new_with_max(LONGEST.as_nanos() as u64, 3)?, size })
    }

    /// A measurement never sleeps, so this is where it can be cancelled.
    #[inline]
    pub fn record(&mut self, latency: Duration) {
        cancellation_point();
        self.nanoseconds.saturating_record(latency.as_nanos() as u64);
    }

    pub fn report(&self, operations: u64, elapsed: Duration, context: &Context) -> Result {
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|q| self.nanoseconds.value_at_quantile(q));
        let rate = operations as f64 / elapsed.as_secs_f64().max(1e-9);
        let size = self.size;
        let throughput = rate * self.size as f64;
        let [a, b, c] = [p50, p99, p999].map(Duration::from_nanos);
        context.report(
            format_args!(
                "{size} bytes: p50 {a:.2?}, p99 {b:.2?}, p99.9 {c:.2?}; {} operations/s, {}/s",
                HumanCount(rate as u64),
                DecimalBytes(throughput as u64),
            ),
            &json!({
                "size": size, "operations": operations, "seconds": elapsed.as_secs_f64(),
                "p50_ns": p50, "p99_ns": p99, "p999_ns": p999,
                "ops_per_s": rate, "bytes_per_s": throughput,
            }),
        )
    }
}
