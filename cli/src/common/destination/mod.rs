//! Where `srp read` and `nfs get` put their copy.
//!
//! A file's copy is first made whole under another name, so that a failure costs nothing. It is then
//! renamed over the old file if it can be given all that the old file has but its bytes. Otherwise
//! `overwrite` moves the bytes into the old file.

mod attributes;
mod overwrite;

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::srp::internal;

use crate::common::{Context, Ending, Result, Stream, Temporary, stream};

/// A run of zeros this long is left as a hole.
static HOLE: [u8; 64 << 10] = [0; 64 << 10];
/// No signal interrupts a flush, so no more than about twice this is left for the last one.
const WRITEBACK_STEP: u64 = 64 << 20;
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

pub struct Destination {
    /// As the user gave it.
    path: PathBuf,
    kind: Kind,
    written: u64,
    since_writeback: u64,
}

enum Kind {
    Stdout(Stream),
    /// A pipe or a device, which can only be written in place.
    Stream(Stream),
    File(Partial),
}

/// A copy under a name that says that it is incomplete. Dropping it removes it.
struct Partial {
    file: File,
    name: Temporary,
    /// The file that it is to replace.
    old: Option<File>,
}

impl Destination {
    /// Checks that `path` may be written, and changes nothing of it yet.
    pub fn open(path: &Path, context: &Context) -> Result<Self> {
        let kind = Kind::open(path, context).map_err(|error| cannot_write(path, &error))?;
        Ok(Self { path: path.into(), kind, written: 0, since_writeback: 0 })
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.kind, Kind::Stdout(_))
    }

    /// Has a new file made with these permissions, less the umask. Nothing may be written yet.
    pub fn set_mode_if_new(&mut self, mode: u32) -> Result {
        if let Kind::File(partial @ Partial { old: None, .. }) = &mut self.kind {
            // Another file, since anybody may have opened this one.
            let created = Partial::create(&self.path, None, mode);
            *partial = created.map_err(|error| cannot_write(&self.path, &error))?;
        }
        Ok(())
    }

    /// Adds the next bytes of the copy.
    pub fn write(&mut self, bytes: &[u8]) -> Result {
        let start = self.written;
        self.written += bytes.len() as u64;
        let (outcome, file) = match &mut self.kind {
            Kind::Stdout(stream) => {
                stream.write_all(bytes)?;
                (Ok(()), stream.file())
            }
            Kind::Stream(stream) => (stream.write_all(bytes), stream.file()),
            Kind::File(partial) => (partial.write_at(start, bytes), &partial.file),
        };
        self.since_writeback += bytes.len() as u64;
        let is_due = self.since_writeback >= WRITEBACK_STEP;
        self.since_writeback %= WRITEBACK_STEP;
        let outcome = outcome.and_then(|()| if is_due { start_writeback(file) } else { Ok(()) });
        outcome.map_err(|error| self.kind.explain(&self.path, &error))
    }

    /// Adds as many zeros as `buffer` is long, whatever it holds.
    pub fn write_zeros(&mut self, buffer: &mut [u8]) -> Result {
        if !matches!(self.kind, Kind::File(_)) {
            buffer.fill(0);
            return self.write(buffer);
        }
        self.written += buffer.len() as u64;
        Ok(())
    }

    /// Makes the copy durable, under the name that it is to have.
    pub fn finish(self, context: &Context) -> Result {
        match self.kind {
            Kind::Stdout(stream) | Kind::Stream(stream) => {
                unless_unsupported(stream.file().sync_data())
                    .map_err(|error| cannot_write(&self.path, &error))
            }
            Kind::File(partial) => partial.finish(&self.path, self.written, context),
        }
    }
}

impl Kind {
    fn open(path: &Path, context: &Context) -> io::Result<Self> {
        let found = fs::metadata(path).ok();
        let stdout = context.stdout.file().metadata()?;
        // By any name, such as /dev/stdout. /dev/null is no output, whoever else writes to it.
        let is_stdout =
            |found: &Metadata| is_same(found, &stdout) && !found.file_type().is_char_device();
        if path == Path::new("-") || found.as_ref().is_some_and(is_stdout) {
            return Ok(Self::Stdout(context.stdout.clone()));
        }
        if let Some(fifo) = stream::open_fifo(path)? {
            return context.stream(fifo).map(Self::Stream);
        }
        match open_existing(path)? {
            Some(device) if !device.metadata()?.is_file() => {
                context.stream(device).map(Self::Stream)
            }
            old => Partial::create(path, old, 0o666).map(Self::File),
        }
    }

    fn explain(&self, path: &Path, error: &io::Error) -> crate::common::Error {
        match self {
            Self::File(partial) if partial.name.path().parent() == Some(&std::env::temp_dir()) => {
                let cure = "it is first copied to $TMPDIR, which must have room for it";
                format!("{}; {cure}", cannot_write(path, error)).into()
            }
            _ => cannot_write(path, error),
        }
    }
}

impl Partial {
    fn create(path: &Path, old: Option<File>, new_mode: u32) -> io::Result<Self> {
        let real = follow_links(path)?;
        let is_folder = names_directory(path) || names_directory(&real);
        let (Some(folder), Some(name), false) = (real.parent(), real.file_name(), is_folder) else {
            return Err(io::Error::other("there is no such directory"));
        };
        let prefix = format!(".{}.", name.to_string_lossy().chars().take(50).collect::<String>());
        // Nobody else reads the copy before it has the old file's permissions.
        let mode = if old.is_some() { 0o600 } else { new_mode };
        // Opened here, since the builder's own errors name the partial file.
        let open = |path: &Path| {
            File::options().read(true).write(true).create_new(true).mode(mode).open(path)
        };
        let create_in = |folder: &Path| {
            let mut builder = tempfile::Builder::new();
            let builder = builder.prefix(&prefix).suffix(".partial");
            Temporary::create(|| Ok(builder.make_in(folder, open)?.keep()?))
        };
        let (file, name) = match create_in(folder) {
            Err(error) if old.is_some() => create_in(&std::env::temp_dir()).map_err(|_| {
                io::Error::other(format!(
                    "the copy cannot first be made beside it ({error}), or in $TMPDIR; set TMPDIR"
                ))
            })?,
            outcome => outcome?,
        };
        Ok(Self { file, name, old })
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let chunks = (offset..).step_by(HOLE.len()).zip(bytes.chunks(HOLE.len()));
        let mut data = chunks.filter(|(_, chunk)| *chunk != HOLE);
        data.try_for_each(|(offset, chunk)| self.file.write_all_at(chunk, offset))
    }

    fn finish(mut self, path: &Path, len: u64, context: &Context) -> Result {
        let is_renamed =
            self.rename(path, len, context).map_err(|error| cannot_write(path, &error))?;
        match self.old.take() {
            Some(old) if !is_renamed => self.overwrite(&old, path, context),
            _ => Ok(()),
        }
    }

    /// Gives the copy its name, unless something of the old file would be lost by that.
    fn rename(&mut self, path: &Path, len: u64, context: &Context) -> io::Result<bool> {
        self.file.set_len(len)?;
        self.file.sync_all()?;
        // A copy takes long, and another file may have taken the name meanwhile.
        if !self.old.as_ref().is_some_and(|old| is_at(old, path)) {
            self.old = open_existing(path)?;
        }
        let real = follow_links(path)?;
        if let Some(old) = &self.old {
            let found = old.metadata()?;
            if !found.is_file() {
                return Err(io::Error::other("something that is no file has taken its place"));
            }
            let is_only_name = found.nlink() == 1 && is_at(old, &real);
            let is_beside = self.name.path().parent() == real.parent();
            if !is_only_name || !is_beside || attributes::copy(old, &self.file).is_err() {
                return Ok(false);
            }
            self.file.sync_all()?;
        }
        context.check_cancelled();
        match fs::rename(self.name.path(), &real) {
            // The old file may be a mount point, or its folder closed to us.
            Err(_) if self.old.is_some() => return Ok(false),
            outcome => outcome?,
        }
        // A folder may be writable and not readable, and then it cannot be flushed.
        let folder = real.parent().and_then(|folder| File::open(folder).ok());
        folder.map_or(Ok(()), |folder| unless_unsupported(folder.sync_all())).map(|()| true)
    }

    /// From the first changed byte until the last, the copy is the only whole file, and is kept.
    fn overwrite(self, old: &File, path: &Path, context: &Context) -> Result {
        context.check_cancelled();
        overwrite::reserve(&self.file, old).map_err(|error| cannot_write(path, &error))?;
        // To stop now would leave neither the old bytes nor the new, so only a second signal does.
        context.stop()?.set_grace(Duration::MAX);
        let copy = self.name.keep();
        let advice = format!("{path:?} is partly overwritten; the whole copy is in {copy:?}");
        context.if_cancelled(Ending::Failure(format!("interrupted\n{advice}")));
        overwrite::copy(&self.file, old, &|| context.check_cancelled())
            .map_err(|error| format!("{}\n{advice}", cannot_write(path, &error)))?;
        _ = fs::remove_file(copy);
        context.if_cancelled(Ending::Failure(format!("interrupted after {path:?} was complete")));
        context.stop()?.set_grace(Duration::ZERO);
        Ok(())
    }
}

/// Opens what is at `path` for writing, and changes nothing.
///
/// A file or a block device is locked, so that no target or QEMU uses it now or while it is open.
fn open_existing(path: &Path) -> io::Result<Option<File>> {
    let file = match File::options().write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            let text = "it is a directory; add the name that the copy is to have";
            return Err(io::Error::new(error.kind(), text));
        }
        outcome => outcome?,
    };
    let file_type = file.metadata()?.file_type();
    if !file_type.is_file() && !file_type.is_block_device() {
        return Ok(Some(file));
    }
    // The locks need a descriptor that can read.
    let Ok(readable) = File::options().read(true).write(true).open(path) else {
        return Ok(Some(file));
    };
    match internal::lock_for_writing(&readable) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Err(error),
        // A filesystem that has no locks has nobody's.
        _ => Ok(Some(readable)),
    }
}

/// Whether only a directory can have this path, which [`Path::components`] does not tell.
pub fn names_directory(path: &Path) -> bool {
    matches!(path.as_os_str().as_encoded_bytes(), [.., b'/'] | [.., b'/', b'.'])
}

/// The absolute path that `path` leads to, whether or not anything is there.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(a), Ok(b)) if is_same(&a, &b))
}

/// Waits for the writeback that was started last time, and starts that of what has come since.
fn start_writeback(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
    let status = unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) };
    unless_unsupported(if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) })
}

/// Pipes, terminals and some filesystems have nothing to flush.
fn unless_unsupported(flushed: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, NotSeekable, Unsupported};
    match flushed {
        Err(error) if matches!(error.kind(), InvalidInput | NotSeekable | Unsupported) => Ok(()),
        outcome => outcome,
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> crate::common::Error {
    format!("cannot write {path:?}: {error}").into()
}
