//! Running other processes' commands, each on a thread with its caller's files and namespaces.

#[cfg(test)]
mod fuzz;

use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use clap::Parser;
use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::runtime::{Runtime, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::channel::{Channel, FILES, GREETING, Message};
use super::context::User;
use super::stop::{ENFORCE_INTERVAL, Interrupted};
use super::{Capture, Context, Held, Result, Stop, Stream, logs, resources};
use crate::Cli;

/// How long a caller has to send its command.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new command waits for those of dead callers to release what they hold.
const UNWIND_TIMEOUT: Duration = Duration::from_secs(10);
const UNWIND_INTERVAL: Duration = Duration::from_millis(5);
/// As much as a process's main thread gets.
const STACK: usize = 8 << 20;

/// Where an adapter's holder listens, in a directory that only this user can enter.
pub fn socket_path(device: &DeviceName) -> Result<PathBuf> {
    let name = device.adapter().replace('/', "+");
    Ok(super::socket::run_directory()?.join(format!("{name}.up")))
}

/// Tells a caller why its command is not run.
pub fn refuse(socket: UnixStream, why: &str) {
    _ = Channel(socket).greet(why);
}

/// A caller's command, in progress. Its threads keep its channel alive, and nothing else does.
#[derive(Clone)]
pub struct Job(Weak<Channel>);

impl Job {
    /// Starts the command that comes over `socket`. Raising `stopping` asks it to stop.
    pub fn start(
        socket: UnixStream,
        held: Held,
        stopping: &Arc<Signal>,
        others: &[Self],
    ) -> Result<Self> {
        let channel = Arc::new(Channel(socket));
        let shared = Arc::clone(&channel);
        let stopping = Arc::clone(stopping);
        let orphans = Vec::from_iter(others.iter().filter(|job| job.is_orphaned()).cloned());
        let command = move || {
            let channel = ShutdownOnDrop(shared);
            let outcome = serve(&channel.0, held, stopping, &orphans);
            _ = channel.0.send(&Message::from_outcome(outcome));
        };
        let started =
            thread::Builder::new().name("command".into()).stack_size(STACK).spawn(command);
        let Err(error) = started.map_err(resources::no_thread) else {
            return Ok(Self(Arc::downgrade(&channel)));
        };
        _ = channel.greet(&format!("it {error}"));
        Err(error.into())
    }

    pub fn is_running(&self) -> bool {
        self.0.strong_count() > 0
    }

    fn is_orphaned(&self) -> bool {
        self.0.upgrade().is_some_and(|channel| channel.is_closed())
    }
}

/// Shuts the channel down, which ends the thread that watches the caller, even after a panic.
struct ShutdownOnDrop(Arc<Channel>);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        _ = self.0.0.shutdown(Shutdown::Both);
    }
}

/// What a caller asks for.
struct Request {
    files: [OwnedFd; FILES],
    cli: Cli,
    umask: u32,
    log_filter: Option<String>,
}

impl Request {
    fn receive(channel: &Channel) -> Result<Self> {
        let files = channel.receive_files()?;
        let Message::Run { arguments, umask, log_filter } = channel.receive()? else {
            return Err("that is no command".into());
        };
        Ok(Self { files, cli: Cli::try_parse_from(arguments)?, umask, log_filter })
    }
}

fn serve(channel: &Arc<Channel>, held: Held, stopping: Arc<Signal>, orphans: &[Job]) -> Result<u8> {
    channel.0.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    channel.greet(GREETING)?;
    let Request { files, cli, umask, log_filter } = Request::receive(channel)?;
    let [stdin, stdout, stderr, stop_request, directory, mounts, network] = files;
    channel.0.set_read_timeout(None)?;
    let stop = Stop::new(Some(channel))?;
    let context = Context {
        stdin: stdin.into(),
        stdout: Stream::stdout(stdout.into(), &stop)?,
        stderr: Stream::new(stderr.into(), &stop)?,
        json: cli.json,
        capture: cli.capture.map(Capture::new),
        stop: Arc::clone(&stop),
        user: User::Caller(Arc::clone(channel)),
        held,
    };
    enter_caller_context(&directory, umask, [("mnt", mounts), ("net", network)])?;
    let _logs = tracing::dispatcher::set_default(&logs::to(
        context.stderr.clone(),
        cli.verbose,
        log_filter,
    ));
    let caller = Arc::clone(channel);
    resources::spawn("caller", move || watch_caller(&caller, &stop_request, &stopping, &stop))?;

    let outcome = context.run(|| {
        // Whoever kills a command and starts another expects the first to be gone.
        wait_until_ended(orphans);
        cli.command.run(&context)
    });
    match outcome {
        Err(error) if error.is::<Interrupted>() => Err(error),
        outcome => Ok(context.conclude(outcome)),
    }
}

fn wait_until_ended(jobs: &[Job]) {
    let runtime = Runtime::system();
    let deadline = runtime.deadline(UNWIND_TIMEOUT);
    while jobs.iter().any(Job::is_running) && runtime.now() < deadline {
        runtime.sleep(UNWIND_INTERVAL);
    }
}

/// Passes on the caller's request to stop, or the holder's, until the caller or the command ends.
fn watch_caller(caller: &Channel, stop_request: &OwnedFd, stopping: &Signal, stop: &Stop) {
    let mut watched = [
        PollFd::new(&caller.0, PollFlags::RDHUP),
        PollFd::new(stop_request, PollFlags::IN),
        PollFd::new(stopping, PollFlags::IN),
    ];
    while poll(&mut watched, None).is_err() {}
    let interval = Timespec::try_from(ENFORCE_INTERVAL).unwrap_or_default();
    while !stop.cancel_if_orphaned() {
        stop.request();
        _ = poll(&mut watched[..1], Some(&interval));
    }
}

/// Gives this thread the caller's working directory, umask and namespaces.
fn enter_caller_context(
    directory: &OwnedFd,
    umask: u32,
    namespaces: [(&str, OwnedFd); 2],
) -> Result {
    // SAFETY: only unsharing the table of descriptors would be unsafe, and `FS` leaves it shared.
    unsafe { unshare_unsafe(UnshareFlags::FS) }.map_err(|error| {
        format!("`ferrib up` cannot give the command a working directory of its own: {error}")
    })?;
    let own =
        namespaces.each_ref().map(|(kind, _)| rustix::fs::stat(format!("/proc/self/ns/{kind}")));
    for ((kind, theirs), own) in namespaces.iter().zip(own) {
        if rustix::fs::fstat(theirs)?.st_ino != own?.st_ino {
            move_into_link_name_space(theirs.as_fd(), None).map_err(|error| {
                format!("`ferrib up` cannot enter this command's {kind} namespace: {error}; run both in one")
            })?;
        }
    }
    rustix::process::umask(Mode::from_bits_truncate(umask));
    Ok(rustix::process::fchdir(directory)?)
}
