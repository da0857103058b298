//! `ferrib srp read`.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::progress::in_steps;
use super::session::{SessionArgs, open_disk};
use crate::frame::{Context, Result, units};

/// A run of zeros this long is left as a hole.
static HOLE: [u8; 64 << 10] = [0; 64 << 10];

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
    let mut initiator = args.session.connect(context, None)?;
    let disk = open_disk(&mut initiator, args.lun)?;
    let len = args.length.unwrap_or(disk.size().saturating_sub(args.offset));
    disk.check_range(args.offset, len)?;

    let failed = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot write {:?}: {error}", args.file))
    };
    let is_stdout = args.file == Path::new("-");
    // From here on, a signal must not leave the partial file behind.
    context.stop()?;
    let output = if is_stdout {
        context.stdout.try_clone().map(Output::Stream)
    } else {
        Output::create(&args.file)
    };
    let mut output = output.map_err(failed)?;
    let summary = in_steps(args.offset..args.offset + len, context, |offset, bytes| {
        initiator.read_at(&disk, offset, bytes)?;
        Ok(output.write(bytes).map_err(failed)?)
    })?;
    output.finish(len).map_err(failed)?;
    if is_stdout { Ok(()) } else { summary.report("read", context) }
}

enum Output {
    /// A pipe or a device, which can only be written in place.
    Stream(File),
    /// A file under a name that says that it is incomplete. Dropping it removes it.
    Partial { file: NamedTempFile, destination: PathBuf },
}

impl Output {
    fn create(path: &Path) -> io::Result<Self> {
        let (destination, kept) = match File::options().write(true).open(path) {
            Ok(file) if !file.metadata()?.is_file() => return Ok(Self::Stream(file)),
            Ok(file) => (fs::canonicalize(path)?, Some(file.metadata()?.permissions())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                (std::path::absolute(path)?, None)
            }
            Err(error) => return Err(error),
        };
        let (Some(folder), Some(name)) = (destination.parent(), destination.file_name()) else {
            return Err(io::ErrorKind::InvalidFilename.into());
        };
        let prefix = format!(".{}.", name.to_string_lossy().chars().take(50).collect::<String>());
        let mode = kept.as_ref().map_or(0o666, Permissions::mode);
        // Opened here, since the builder's own errors name the partial file.
        let open = |path: &Path| File::options().write(true).create_new(true).mode(mode).open(path);
        let file =
            tempfile::Builder::new().prefix(&prefix).suffix(".partial").make_in(folder, open)?;
        // The umask applies to a new file, but not to one that is replaced.
        kept.map(|permissions| file.as_file().set_permissions(permissions)).transpose()?;
        Ok(Self::Partial { file, destination })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file = match self {
            Self::Stream(file) => return file.write_all(bytes),
            Self::Partial { file, .. } => file.as_file_mut(),
        };
        bytes.chunks(HOLE.len()).try_for_each(|chunk| {
            if chunk == HOLE {
                file.seek_relative(HOLE.len() as i64)
            } else {
                file.write_all(chunk)
            }
        })
    }

    fn finish(self, len: u64) -> io::Result<()> {
        match self {
            // Pipes and terminals have nothing to flush.
            Self::Stream(file) => file.sync_data().or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput | io::ErrorKind::ReadOnlyFilesystem => Ok(()),
                _ => Err(error),
            }),
            Self::Partial { file, destination } => {
                file.as_file().set_len(len)?;
                file.as_file().sync_all()?;
                file.persist(destination).map(drop).map_err(|failure| failure.error)
            }
        }
    }
}
