//! `ferrib nfs put`. The copy is made whole under another name, and then renamed.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::nfs::{self, Cause, Client, File, FileKind, Pending, Status};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Buffer, Port};
use rustix::fs::Mode;

use super::rights::{self, PERMISSIONS};
use super::{ClientArgs, STEP, Url, WINDOW, changed, lookup};
use crate::common::destination::names_directory;
use crate::common::progress::{Progress, Summary};
use crate::common::{Context, Ending, Error, Result, Stop, stream};

/// How long an interrupted copy has to remove its partial file.
const GRACE: Duration = Duration::from_secs(10);
/// The smallest buffer. Files under /proc claim to be empty, and are not.
const MIN_STEP: u64 = 64 << 10;
/// How often a change is tried, if the server reboots each time before it answers.
const MAX_TRIES: usize = 3;
const PRIVATE: u32 = 0o600;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: ClientArgs,

    /// What to copy; `-` is standard input
    file: PathBuf,

    /// The copy, which appears only once it is complete, or its directory, as `nfs://ADDRESS[:PORT]/PATH`
    #[arg(value_parser = Url::parser())]
    url: Url,
}

pub fn run(args: &Args, context: &Context) -> Result {
    context.if_cancelled(Ending::Failure("interrupted before anything was written".into()));
    let mut source = Source::open(&args.file, context)?;
    let (port, mut client) = args.client.connect(&args.url, context)?;
    let path = &destination(&mut client, args)?;

    let partial = path.with_file_name(partial_name(path.file_name().unwrap_or_default()));
    let left_behind = format!("The server may be left with {partial:?}, which can be removed.");
    let stop = context.stop()?;
    stop.set_grace(GRACE);
    context.if_cancelled(Ending::Failure(format!("interrupted\n{left_behind}")));
    let mut copy = || -> Result<_> {
        let file = create(&mut client, &partial)?;
        let summary = write(&mut client, &port, &file, &mut source, context)?;
        source.check_unchanged()?;
        // A copy takes long, and the old file's rights may have changed meanwhile.
        match replaceable(find(&mut client, path)?, path)? {
            Some(old) => rights::copy(&mut client, &old, &file, context)?,
            None => client.set_mode(&file, source.mode)?,
        }
        check(stop)?;
        Ok((file, summary))
    };
    let (file, summary) = match copy() {
        Ok(copied) => copied,
        Err(error) => return Err(tidy_up(&mut client, &partial, path, &error, &left_behind, true)),
    };
    let in_doubt = format!("{path:?} may already have been replaced. {left_behind}");
    context.if_cancelled(Ending::Failure(format!("interrupted\n{in_doubt}")));
    if let Err(error) = rename(&mut client, &file, path) {
        return Err(tidy_up(&mut client, &partial, path, &error.into(), &in_doubt, false));
    }
    context.if_cancelled(Ending::Success);
    summary.report("wrote", context)
}

/// The copy's path, which it may take. In a directory, it has the name of its source.
fn destination(client: &mut Client, args: &Args) -> Result<PathBuf> {
    let mut path = args.url.path.clone();
    let mut found =
        if names_directory(&path) { Some(lookup(client, &path)?) } else { find(client, &path)? };
    if found.as_ref().is_some_and(|it| it.attributes().kind == FileKind::Directory)
        && let Some(name) = args.file.file_name().filter(|_| args.file != Path::new("-"))
    {
        path.push(name);
        found = find(client, &path)?;
    }
    replaceable(found, &path)?;
    Ok(path)
}

/// Removes the partial file, and adds to `error` what is known of the server's files.
///
/// Once a rename has been sent, only the removal of that file shows that it did not run.
fn tidy_up(
    client: &mut Client,
    partial: &Path,
    path: &Path,
    error: &Error,
    otherwise: &str,
    may_be_absent: bool,
) -> Error {
    let is_silent =
        matches!(error.downcast_ref().map(nfs::Error::cause), Some(Cause::TimedOut { .. }));
    let is_gone = !is_silent
        && (client.remove(partial).is_ok()
            || may_be_absent && matches!(find(client, partial), Ok(None)));
    match is_gone {
        true => format!("{error}\n{path:?} is as it was.").into(),
        false => format!("{error}\n{otherwise}").into(),
    }
}

fn check(stop: &Stop) -> Result {
    if stop.is_requested() { Err("interrupted".into()) } else { Ok(()) }
}

fn partial_name(name: &OsStr) -> String {
    let start: String = name.to_string_lossy().chars().take(50).collect();
    format!(".{start}.{:016x}.partial", RandomState::new().hash_one(()))
}

fn find(client: &mut Client, path: &Path) -> nfs::Result<Option<File>> {
    match client.lookup(path) {
        Err(error) if error.status() == Some(Status::NOENT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Fails if the name is that of something that a copy must not replace.
fn replaceable(old: Option<File>, path: &Path) -> Result<Option<File>> {
    match old.as_ref().map(|old| old.attributes().kind) {
        None | Some(FileKind::Regular) => Ok(old),
        Some(FileKind::Directory) => {
            Err(format!("{path:?} is a directory; add the name that the copy is to have").into())
        }
        Some(_) => Err(format!("{path:?} is not a regular file, and is left alone").into()),
    }
}

fn is_unknown<T>(outcome: &nfs::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| matches!(error.cause(), Cause::OutcomeUnknown))
}

/// Nobody else has this name, so it shows whether an unanswered request has run.
fn create(client: &mut Client, partial: &Path) -> nfs::Result<File> {
    for _ in 1..MAX_TRIES {
        let outcome = client.create(partial, PRIVATE);
        if !is_unknown(&outcome) {
            return outcome;
        }
        if let Some(file) = find(client, partial)? {
            return Ok(file);
        }
    }
    client.create(partial, PRIVATE)
}

fn rename(client: &mut Client, file: &File, path: &Path) -> nfs::Result<()> {
    for _ in 1..MAX_TRIES {
        let outcome = client.rename(file.path(), path);
        if !is_unknown(&outcome) {
            return outcome;
        }
        if find(client, path)?.is_some_and(|found| found.handle() == file.handle()) {
            return Ok(());
        }
    }
    client.rename(file.path(), path)
}

fn write(
    client: &mut Client,
    port: &Port,
    file: &File,
    source: &mut Source,
    context: &Context,
) -> Result<Summary> {
    let step = source.len.map_or(STEP, |len| len.clamp(MIN_STEP, STEP));
    let pd = port.device().create_pd()?;
    let stop = context.stop()?;
    let mut progress = Progress::start(source.len, context)?;
    let mut writes = VecDeque::<Pending>::new();
    let mut finish = |write: Pending| -> Result<Buffer> {
        let buffer = write.wait()?;
        progress.advance(buffer.len() as u64);
        Ok(buffer)
    };
    let mut offset = 0;
    loop {
        let is_full = writes.len() == WINDOW;
        let mut buffer = match writes.pop_front_if(|_| is_full) {
            Some(oldest) => finish(oldest)?,
            None => pd.buffer(step as usize)?,
        };
        source.fill(&mut buffer, stop)?;
        let len = buffer.len() as u64;
        writes.push_back(client.start_write(file, offset, buffer));
        offset += len;
        if len < step {
            break;
        }
    }
    for write in writes {
        finish(write)?;
        check(stop)?;
    }
    Ok(progress.finish())
}

struct Source<'a> {
    path: &'a Path,
    file: fs::File,
    /// That of a regular file. The copy ends where reading does, whatever this says.
    len: Option<u64>,
    /// Its `ctime`, which a writer cannot set back.
    changed: (i64, i64),
    /// What `cp` would give a new copy.
    mode: u32,
}

impl<'a> Source<'a> {
    fn open(path: &'a Path, context: &Context) -> Result<Self> {
        let file = if path == Path::new("-") {
            context.stdin.try_clone()
        } else {
            // Without O_NONBLOCK, nothing could interrupt the wait for a FIFO's writer.
            let flags = if stream::is_fifo(path) { libc::O_NONBLOCK } else { 0 };
            fs::File::options().read(true).custom_flags(flags).open(path)
        };
        let file = file.map_err(|error| unreadable(path, &error))?;
        let metadata = file.metadata().map_err(|error| unreadable(path, &error))?;
        if metadata.is_dir() {
            return Err(unreadable(path, &io::ErrorKind::IsADirectory.into()));
        }
        // The mask can only be read by setting it.
        let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
        rustix::process::umask(umask);
        let mode = if metadata.is_file() { metadata.mode() & PERMISSIONS } else { 0o666 };
        let len = metadata.is_file().then_some(metadata.len());
        Ok(Self { path, file, len, changed: ctime(&metadata), mode: mode & !umask.bits() })
    }

    fn check_unchanged(&self) -> Result {
        let now = self.file.metadata().map_err(|error| unreadable(self.path, &error))?;
        match self.len.is_none_or(|len| (len, self.changed) == (now.len(), ctime(&now))) {
            true => Ok(()),
            false => Err(changed(self.path)),
        }
    }

    /// Fills the whole buffer, unless the input ends.
    fn fill(&mut self, buffer: &mut Buffer, stop: &Stop) -> Result {
        let runtime = Runtime::system();
        buffer.reset();
        let mut filled = 0;
        while filled < buffer.len() {
            runtime.wait(&[self.file.as_fd(), stop.as_fd()], runtime.deadline(Duration::MAX));
            check(stop)?;
            match self.file.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(len) => filled += len,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) => {}
                Err(error) => return Err(unreadable(self.path, &error)),
            }
        }
        buffer.truncate(filled);
        Ok(())
    }
}

fn ctime(metadata: &fs::Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    format!("cannot read {path:?}: {error}").into()
}
