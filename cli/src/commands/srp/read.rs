//! `ferrib srp read`.

use std::path::PathBuf;

use super::destination::Destination;
use super::progress::in_steps;
use super::session::{SessionArgs, open_disk};
use crate::common::{Context, Ending, Result, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionArgs,

    /// The disk to read; by default the first
    #[arg(long, value_name = "N")]
    lun: Option<u64>,

    /// Where on the disk to start
    #[arg(long, default_value = "0", value_name = "BYTES", value_parser = units::size)]
    offset: u64,

    /// How much to read; by default all the rest
    #[arg(long, value_name = "BYTES", value_parser = units::size)]
    length: Option<u64>,

    /// The file, which appears only once it is complete; `-` is standard output
    file: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Result {
    context.if_cancelled(Ending::Failure("interrupted before anything was read".into()));
    let mut destination = Destination::open(&args.file, context)?;
    let mut initiator = args.session.connect(context, None)?;
    let disk = open_disk(&mut initiator, args.lun)?;
    let len = args.length.unwrap_or(disk.size().saturating_sub(args.offset));
    internal::check_range(&disk, args.offset, len)?;

    let summary = in_steps(args.offset..args.offset + len, "", context, |offset, bytes| {
        initiator.read_at(&disk, offset, bytes)?;
        context.check_cancelled();
        destination.write(bytes)
    })?;
    let is_stdout = destination.is_stdout();
    destination.finish(context)?;
    if !is_stdout {
        summary.report("read", context)?;
    }
    context.if_cancelled(Ending::Success);
    Ok(())
}
use ferrib::srp::internal;
