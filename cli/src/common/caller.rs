//! Handing a command to the `ferrib up` that holds its adapter.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use clap::ArgMatches;
use clap::parser::ValueSource;
use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use rustix::fs::{Mode, OFlags};

use super::channel::{Channel, GREETING, Message};
use super::signals::{Signals, UNWIND_TIMEOUT};
use super::stop::Interrupted;
use super::{Context, Error, Exit, Result, holder, logs, socket};

/// Commands that take an adapter for themselves.
const NEVER_HANDED_OVER: [&str; 3] = ["up", "selftest", "serve-hca"];
/// How long a holder has to answer, unless `--wait` gives it longer.
const MIN_GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs the command on its adapter's holder, if there is one.
pub fn hand_over(matches: &ArgMatches, context: &Context) -> Option<Result> {
    let signals = context.signals()?;
    let levels = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    let (names, levels): (Vec<_>, Vec<_>) = levels.unzip();
    let options = levels.last().filter(|_| !NEVER_HANDED_OVER.contains(&names[0]))?;
    let mut devices = options.try_get_many::<DeviceName>("device").ok()??;
    let wait = options.try_get_one::<Duration>("wait").ok().flatten().copied();
    let timeout = wait.unwrap_or_default().max(MIN_GREETING_TIMEOUT);
    let connect = |device| match socket::connect(&holder::socket_path(device).ok()?, timeout) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => None,
        outcome => Some(outcome),
    };
    let (device, socket) = devices.find_map(|device| Some((device, connect(device)?)))?;
    let holder = format!("the `ferrib up` that holds {}", device.adapter());
    let channel = match receive_greeting(socket, timeout) {
        Ok(channel) => channel,
        Err(problem) => return Some(Err(format!("cannot use {holder}: {problem}").into())),
    };

    let mut arguments = Vec::from_iter(std::env::args_os().map(with_own_pid));
    if options.value_source("device") == Some(ValueSource::EnvVariable) {
        // The holder does not see our environment, so name the device after the subcommand.
        let after = |start, name: &&str| {
            Some(start + arguments[start..].iter().position(|it| it == name)? + 1)
        };
        arguments.insert(names.iter().try_fold(1, after)?, format!("--device={device}").into());
    }
    signals.wait_for_unwinding(UNWIND_TIMEOUT);
    Some(Err(match run_on_holder(&channel, arguments, context, signals) {
        Ok(Some(ending)) => ending,
        Ok(None) if context.stop.is_requested() => Interrupted.into(),
        Ok(None) => format!("interrupted, because {holder} is stopping").into(),
        Err(error) => format!("lost {holder}: {error}").into(),
    }))
}

/// The command is sent only after the greeting, so a slow holder never runs one that timed out.
pub(super) fn receive_greeting(
    socket: io::Result<UnixStream>,
    timeout: Duration,
) -> Result<Channel> {
    let greeted = socket.map(Channel).and_then(|channel| {
        channel.0.set_read_timeout(Some(timeout))?;
        let greeting = channel.greeting()?;
        channel.0.set_read_timeout(None)?;
        Ok((channel, greeting))
    });
    let problem = match greeted {
        Ok((channel, greeting)) if greeting == GREETING => return Ok(channel),
        Ok((_, other)) if other.starts_with("ferrib ") => {
            format!("it is {other}, and this is {GREETING}. Restart it with this program")
        }
        Ok((_, refusal)) => refusal,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => format!(
            "it gave no answer in {timeout:?}. Is its process stopped, or still opening the adapter?"
        ),
        Err(_) => "it ended before it answered".to_owned(),
    };
    Err(problem.into())
}

/// Rewrites paths such as `/dev/stdin` to `/proc/PID/fd/0`, or the holder would open its own files.
fn with_own_pid(argument: OsString) -> OsString {
    let Some(text) = argument.to_str() else { return argument };
    let start = if text.starts_with("--") { text.find('=').map_or(0, |at| at + 1) } else { 0 };
    let (option, path) = text.split_at(start);
    let prefixes = [
        ("/dev/stdin", "fd/0"),
        ("/dev/stdout", "fd/1"),
        ("/dev/stderr", "fd/2"),
        ("/dev/fd/", "fd/"),
        ("/proc/self/", ""),
    ];
    let own = prefixes.iter().find_map(|(name, in_proc)| Some((in_proc, path.strip_prefix(name)?)));
    match own {
        Some((in_proc, rest)) => {
            format!("{option}/proc/{}/{in_proc}{rest}", std::process::id()).into()
        }
        None => argument,
    }
}

/// Sends the command, and does what the holder asks until it ends (`None` if it was cancelled).
fn run_on_holder(
    channel: &Channel,
    arguments: Vec<OsString>,
    context: &Context,
    signals: &Signals,
) -> Result<Option<Error>> {
    let directory = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mounts = File::open("/proc/self/ns/mnt")?;
    let network = File::open("/proc/self/ns/net")?;
    let Context { stdin, stdout, stderr, stop, .. } = context;
    channel.send_files([
        stdin.as_fd(),
        stdout.as_fd(),
        stderr.as_fd(),
        stop.as_fd(),
        directory.as_fd(),
        mounts.as_fd(),
        network.as_fd(),
    ])?;
    // The umask can be read only by setting it.
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    channel.send(&Message::Run { arguments, umask: umask.bits(), log_filter: logs::filter() })?;
    loop {
        match channel.receive().map_err(|_| "it ended before this command did")? {
            Message::Grace(grace) => {
                stop.set_grace(grace);
                stop.make_orderly();
            }
            Message::Program(program) => {
                let answer = Message::from_outcome(program.run(signals, Some(channel)));
                // If the holder has gone, the next `receive` reports why.
                _ = channel.send(&answer);
            }
            Message::Exit(Ok(status)) => return Ok(Some(Exit(status).into())),
            Message::Exit(Err(problem)) => return Ok(Some(problem.into())),
            Message::Interrupted => return Ok(None),
            Message::Run { .. } => return Err("its answer makes no sense".into()),
        }
    }
}
