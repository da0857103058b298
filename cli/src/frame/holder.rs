//! Running other processes' commands, each on a thread that takes on its caller's surroundings.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use clap::Parser;
use ferrib::DeviceName;
use rustix::fs::Mode;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::channel::{Channel, GREETING, Message};
use super::{Capture, Context, Held, Result, Stop, logs};
use crate::Cli;

/// How long a caller has to send its command.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// As much as a process's main thread gets.
const STACK: usize = 8 << 20;

/// Where an adapter's holder listens, in a directory that only this user can enter.
pub fn socket_path(device: &DeviceName) -> Result<PathBuf> {
    let name = device.adapter().replace('/', "+");
    Ok(ferrib_sim::fabric::run_directory()?.join(format!("{name}.up")))
}

/// Tells a caller why its command is not run.
pub fn turn_away(socket: UnixStream, why: &str) {
    _ = Channel(socket).greet(why);
}

/// A caller's command, in progress.
pub struct Job {
    thread: JoinHandle<()>,
    stop: Arc<OnceLock<Weak<Stop>>>,
}

impl Job {
    pub fn start(socket: UnixStream, held: Held) -> Result<Self> {
        let stop = Arc::new(OnceLock::new());
        let shared = Arc::clone(&stop);
        let channel = Channel(socket);
        let thread =
            thread::Builder::new().name("command".into()).stack_size(STACK).spawn(move || {
                let outcome = serve(&channel, held, &shared).map_err(|error| error.to_string());
                _ = channel.send(&Message::Exit(outcome));
            })?;
        Ok(Self { thread, stop })
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    /// Asks it to stop, as SIGTERM would, if it has begun.
    pub fn stop(&self) {
        self.stop.get().and_then(Weak::upgrade).inspect(|stop| stop.request());
    }
}

fn serve(channel: &Channel, held: Held, shared: &OnceLock<Weak<Stop>>) -> Result<u8> {
    channel.0.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    channel.greet(GREETING)?;
    let [stdin, stdout, stderr, stop, directory, mounts, network] = channel.receive_files()?;
    let Message::Run { arguments, umask, log_filter } = channel.receive()? else {
        return Err("that is no command".into());
    };
    channel.0.set_read_timeout(None)?;
    adopt(&directory, umask, [("mnt", mounts), ("net", network)])?;
    let cli = Cli::try_parse_from(arguments)?;
    let stop = Arc::new(Stop::of_caller(stop.into()));
    shared.get_or_init(|| Arc::downgrade(&stop));
    let context = Context {
        stdin: stdin.into(),
        stdout: stdout.into(),
        stderr: stderr.into(),
        json: cli.json,
        capture: cli.capture.map(Capture::new),
        stop: Arc::clone(&stop),
        caller: Some(Channel(channel.0.try_clone()?)),
        held,
    };
    let _logs = tracing::dispatcher::set_default(&logs::to(
        context.stderr.try_clone()?,
        cli.verbose,
        log_filter,
    ));
    // It ends at the latest when the caller does.
    thread::Builder::new().name("stop".into()).spawn(move || stop.follow())?;
    Ok(context.conclude(cli.command.run(&context)))
}

/// Gives this thread the caller's view of files and of the network.
fn adopt(directory: &OwnedFd, umask: u32, namespaces: [(&str, OwnedFd); 2]) -> Result {
    // SAFETY: only sharing the table of descriptors matters to safety, and that goes on.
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
