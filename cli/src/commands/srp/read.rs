//! `ferrib srp read`.

use std::collections::VecDeque;
use std::path::PathBuf;

use ferrib::srp::internal::{self, Extent};
use ferrib::srp::{Disk, Initiator};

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

    let mut source = Source { initiator, disk, extents: VecDeque::new() };
    let summary = in_steps(args.offset..args.offset + len, "", context, |offset, bytes| {
        let has_data = source.read(offset, bytes)?;
        context.check_cancelled();
        if has_data { destination.write(bytes) } else { destination.write_zeros(bytes) }
    })?;
    let is_stdout = destination.is_stdout();
    destination.finish(context)?;
    if !is_stdout {
        summary.report("read", context)?;
    }
    context.if_cancelled(Ending::Success);
    Ok(())
}

/// A disk that is read from front to back, but for its holes.
struct Source {
    initiator: Initiator,
    disk: Disk,
    /// What the target has said of the bytes that come next.
    extents: VecDeque<Extent>,
}

impl Source {
    /// Fills `bytes`, or leaves them alone and returns `false` if all of them lie in a hole.
    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> Result<bool> {
        let end = offset + bytes.len() as u64;
        let mut at = offset;
        while at < end {
            let Some(&extent) = self.extents.front() else {
                self.extents = internal::extents(&mut self.initiator, &self.disk, at)?.into();
                continue;
            };
            self.extents.pop_front_if(|extent| extent.end <= end);
            let stop = extent.end.min(end);
            let part = &mut bytes[(at - offset) as usize..(stop - offset) as usize];
            match extent.is_hole {
                true if (at, stop) == (offset, end) => return Ok(false),
                true => part.fill(0),
                false => self.initiator.read_at(&self.disk, at, part)?,
            }
            at = stop;
        }
        Ok(true)
    }
}
