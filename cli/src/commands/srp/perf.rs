//! `ferrib srp perf`.

use std::time::Duration;

use super::session::{SessionArgs, open_disk};
use crate::commands::perf::Measurement;
use crate::common::{Context, Result, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionArgs,

    /// The disk to read; by default the first. Nothing is written
    #[arg(long, value_name = "N")]
    lun: Option<u64>,

    /// The size of each read
    #[arg(long, default_value = "4096", value_name = "BYTES", value_parser = units::size)]
    size: u64,

    /// How many reads are in flight
    #[arg(long, default_value = "1", value_name = "N", value_parser = units::count::<1024>)]
    depth: usize,

    /// How long to measure
    #[arg(long, default_value = "5", value_name = "SECONDS", value_parser = units::seconds)]
    seconds: Duration,
}

pub fn run(args: Args, context: &Context) -> Result {
    let mut initiator = args.session.connect(context, Some(args.depth))?;
    let disk = open_disk(&mut initiator, args.lun)?;
    let size = args.size;
    let block = u64::from(disk.block_size());
    let most = disk.max_transfer() as u64;
    if !size.is_multiple_of(block) || !(block..=most).contains(&size) {
        return Err(format!(
            "--size must be whole blocks of {block} bytes, up to {most}, not {size}"
        )
        .into());
    }
    let mut measurement = Measurement::new(size)?;
    let record = &mut |latency| measurement.record(latency);
    let load = ferrib_perf::srp::Load { size: size as usize, depth: args.depth, batched: true };
    let totals = ferrib_perf::srp::run(&mut initiator, &disk, load, args.seconds, record)?;
    measurement.report(totals.operations, totals.elapsed, context)
}
