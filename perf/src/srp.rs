//! Random reads of an SRP disk.

use std::time::Duration;

use ferrib_srp::internal;
use ferrib_srp::{Disk, Initiator, Request};

use super::{Result, Totals};

/// The reads of one run.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The length of each, in bytes.
    pub size: usize,
    /// How many are in flight.
    pub depth: usize,
    /// Whether they are enqueued, and so leave in batches, or submitted one by one.
    pub batched: bool,
}

/// Keeps `depth` reads of `size` bytes in flight for `duration`, at random multiples of the size.
///
/// Each latency, from submission to completion, is passed to `record`.
pub fn run(
    initiator: &mut Initiator,
    disk: &Disk,
    Load { size, depth, batched }: Load,
    duration: Duration,
    record: &mut impl FnMut(Duration),
) -> Result<Totals> {
    internal::check_range(disk, 0, size as u64)?;
    let runtime = internal::runtime(initiator).clone();
    let pool = initiator.pool(size, depth)?;
    let places = disk.size() / size as u64;
    let mut random = fastrand::Rng::with_seed(runtime.random());
    let mut read = |initiator: &mut Initiator, buffer, tag| {
        let request = Request::read(disk, random.u64(..places) * size as u64, buffer).tag(tag);
        if batched { initiator.enqueue(request) } else { initiator.submit(request) }
    };

    let start = runtime.now();
    let mut operations = 0;
    let clock = || (runtime.now() - start).as_nanos() as u64;
    while let Some(buffer) = pool.take() {
        read(initiator, buffer, clock())?;
    }
    while let Some(completion) = initiator.wait() {
        let now = clock();
        let completion = completion.into_result()?;
        let latency = Duration::from_nanos(now - completion.tag());
        if let Some(buffer) =
            completion.into_buffer().filter(|_| Duration::from_nanos(now) < duration)
        {
            read(initiator, buffer, now)?;
        }
        record(latency);
        operations += 1;
    }
    Ok(Totals { operations, elapsed: runtime.now() - start })
}
