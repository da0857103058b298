//! `ferrib srp write`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::srp::internal;
use ferrib::srp::{Disk, Error, Initiator};
use ferrib::verbs::runtime::Runtime;

use super::progress::in_steps;
use super::session::{SessionArgs, open_unambiguous_disk};
use super::signature;
use crate::common::{Context, Ending, Result, resources, stream, units};

/// How many times the input is written, if the target keeps losing its cache.
const MAX_PASSES: usize = 3;
/// What filesystems commonly allocate at once.
const SMALLEST_HOLE: u32 = 4096;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionArgs,

    /// The disk to write; needed if the target has several
    #[arg(long, value_name = "N")]
    lun: Option<u64>,

    /// Where on the disk to start
    #[arg(long, default_value = "0", value_name = "BYTES", value_parser = units::size)]
    offset: u64,

    /// Write even if the disk holds a filesystem or a partition table
    #[arg(long)]
    force: bool,

    /// Write exactly this much of FILE. Without it, a pipe is first copied to a temporary file, to
    /// see whether it fits
    #[arg(long, value_name = "BYTES", value_parser = units::size)]
    length: Option<u64>,

    /// What to write; `-` is standard input
    file: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Result {
    context.if_cancelled(Ending::Failure("interrupted before anything was written".into()));
    let unreadable = |error: io::Error| format!("cannot read {:?}: {error}", args.file);
    let input = if args.file == Path::new("-") {
        context.stdin.try_clone()
    } else {
        // Without O_NONBLOCK, nothing could interrupt the wait for a FIFO's writer.
        let flags = if stream::is_fifo(&args.file) { libc::O_NONBLOCK } else { 0 };
        File::options().read(true).custom_flags(flags).open(&args.file)
    };
    let mut input = input.map_err(unreadable)?;
    let known = remaining(&mut input).map_err(unreadable)?;

    let mut initiator = args.session.connect(context, None)?;
    let disk = choose_disk(&mut initiator, &args)?;
    let room = disk.size() - args.offset;
    let (file, len) = match (args.length, known) {
        (Some(wanted), Some(len)) if wanted > len => {
            return Err(format!("{:?} has only {len} bytes, not {wanted}", args.file).into());
        }
        (Some(len), _) | (None, Some(len)) => (input, len),
        (None, None) => spool(Input(input), room + 1).map_err(|error| {
            format!(
                "cannot copy {:?} to a temporary file: {error}; set TMPDIR, or give --length",
                args.file
            )
        })?,
    };
    if len > room {
        let size = args.length.or(known).map_or(format!("more than {room}"), |len| len.to_string());
        return Err(format!(
            "{:?} does not fit: it has {size} bytes, and LUN {} has {room} from offset {} to its end. Nothing was written",
            args.file, disk.lun(), args.offset
        )
        .into());
    }

    let is_repeatable = known.is_some() || args.length.is_none();
    let mut input = Input(file);
    let start = is_repeatable.then(|| input.0.stream_position()).transpose().map_err(unreadable)?;
    let range = args.offset..args.offset + len;
    let lun = disk.lun();
    let consequence = format!("\nLUN {lun} may be partly written.");
    let mut passes = 0;
    let summary = loop {
        let copied = in_steps(range.clone(), &consequence, context, |offset, bytes| {
            let len = bytes.len() as u64;
            if is_repeatable && input.skip_hole(len).map_err(unreadable)? {
                return Ok(initiator.write_zeroes(&disk, offset, len)?);
            }
            input.read_exact(bytes).map_err(unreadable)?;
            context.check_cancelled();
            Ok(write_thinly(&mut initiator, &disk, offset, bytes)?)
        });
        let summary = copied.map_err(|error| format!("{error}{consequence}"))?;
        passes += 1;
        match initiator.flush(&disk) {
            Ok(()) => break summary,
            Err(Error::WritesLost { .. }) => {}
            Err(error) => return Err(format!("{error}{consequence}").into()),
        }
        let lost = format!("the target may have lost writes to LUN {lun} from its cache");
        let Some(start) = start else {
            let cure = "run the command again, with the same input";
            return Err(format!(
                "{lost}, and {:?} cannot be read twice; {cure}{consequence}",
                args.file
            )
            .into());
        };
        if passes == MAX_PASSES {
            let cure = "find out why its sessions end, and run the command again";
            return Err(format!("{lost}, {passes} times in a row; {cure}{consequence}").into());
        }
        context.note(format_args!("warning: {lost}; writing everything again"));
        initiator.accept_lost_writes(&disk);
        input.0.seek(SeekFrom::Start(start)).map_err(unreadable)?;
    };
    summary.report("wrote", context)?;
    context.if_cancelled(Ending::Success);
    Ok(())
}

/// Writes `bytes`, but has a thin disk free the blocks that are all zeros.
fn write_thinly(
    initiator: &mut Initiator,
    disk: &Disk,
    mut offset: u64,
    mut bytes: &[u8],
) -> Result<(), Error> {
    if !internal::frees_zeroes(disk) {
        return initiator.write_at(disk, offset, bytes);
    }
    let grain = u64::from(disk.block_size().max(SMALLEST_HOLE));
    let is_zero = |grain: &[u8]| grain.iter().fold(0, |all, byte| all | byte) == 0;
    while !bytes.is_empty() {
        let (first, rest) = bytes.split_at(bytes.len().min((grain - offset % grain) as usize));
        let is_hole = is_zero(first);
        let alike = rest.chunks(grain as usize).take_while(|it| is_zero(it) == is_hole);
        let (run, rest) = bytes.split_at(first.len() + alike.map(<[u8]>::len).sum::<usize>());
        match is_hole {
            true => initiator.write_zeroes(disk, offset, run.len() as u64)?,
            false => initiator.write_at(disk, offset, run)?,
        }
        offset += run.len() as u64;
        bytes = rest;
    }
    Ok(())
}

/// Opens the disk, if it is clear which is meant and it may be written.
fn choose_disk(initiator: &mut Initiator, args: &Args) -> Result<Disk> {
    let disk = open_unambiguous_disk(initiator, args.lun)?;
    internal::check_range(&disk, args.offset, 0)?;
    if disk.is_read_only() {
        return Err(
            format!("LUN {} is read-only (write protected) at the target", disk.lun()).into()
        );
    }
    if !args.force {
        let mut start = resources::zeroed(disk.size().min(signature::SCAN_LEN as u64) as usize)?;
        initiator.read_at(&disk, 0, &mut start)?;
        if let Some(found) = signature::identify(&start) {
            return Err(
                format!("LUN {} holds {found}; give --force to write over it", disk.lun()).into()
            );
        }
    }
    Ok(disk)
}

/// How much is left to read, unless only reading it can tell.
fn remaining(input: &mut File) -> io::Result<Option<u64>> {
    let metadata = input.metadata()?;
    if metadata.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    // Files under /proc claim to be empty.
    if !metadata.file_type().is_block_device() && (!metadata.is_file() || metadata.len() == 0) {
        return Ok(None);
    }
    let here = input.stream_position()?;
    let end = input.seek(SeekFrom::End(0))?;
    input.seek(SeekFrom::Start(here))?;
    Ok(Some(end.saturating_sub(here)))
}

/// Waits for its bytes where the command can be cancelled.
struct Input(File);

impl Input {
    /// Moves past the next `len` bytes if they lie in a hole, and says whether it did.
    fn skip_hole(&mut self, len: u64) -> io::Result<bool> {
        let here = self.0.stream_position()?;
        let hole_end = match rustix::fs::seek(&self.0, rustix::fs::SeekFrom::Data(here)) {
            Ok(data) => data,
            Err(rustix::io::Errno::NXIO) => self.0.metadata()?.len(),
            // It cannot tell where its holes are.
            Err(_) => here,
        };
        let is_hole = hole_end >= here + len;
        self.0.seek(SeekFrom::Start(if is_hole { here + len } else { here }))?;
        Ok(is_hole)
    }
}

impl Read for Input {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let runtime = Runtime::system();
        loop {
            runtime.wait(&[self.0.as_fd()], runtime.deadline(Duration::MAX));
            match self.0.read(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }
}

fn spool(input: Input, limit: u64) -> io::Result<(File, u64)> {
    tracing::info!("copying the input to a temporary file, to see whether it fits");
    let mut copy = tempfile::tempfile()?;
    let len = io::copy(&mut input.take(limit), &mut copy)?;
    copy.rewind()?;
    Ok((copy, len))
}
