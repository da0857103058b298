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
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

/// Runs the command on its adapter's holder, if there is one.
pub fn hand_over(matches: &ArgMatches, context: &Context) -> Option<Result> {
    let signals = context.signals()?;
    let levels = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    let (names, levels): (Vec<_>, Vec<_>) = levels.unzip();
    let options = levels.last().filter(|_| !NEVER_HANDED_OVER.contains(&names[0]))?;
    let mut devices = options.try_get_many::<DeviceName>("device").ok()??;
    let wait = options.try_get_one::<Duration>("wait").ok().flatten().copied();
    let patience = wait.unwrap_or_default().max(LEAST_PATIENCE);
    let connect = |device| match socket::connect(&holder::socket_path(device).ok()?, patience) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => None,
        outcome => Some(outcome),
    };
    let (device, socket) = devices.find_map(|device| Some((device, connect(device)?)))?;
    let holder = format!("the `ferrib up` that holds {}", device.adapter());
    let channel = match meet(socket, patience) {
        Ok(channel) => channel,
        Err(problem) => return Some(Err(format!("cannot use {holder}: {problem}").into())),
    };

    let mut arguments = Vec::from_iter(std::env::args_os().map(name_own_files));
    if options.value_source("device") == Some(ValueSource::EnvVariable) {
        // The holder has an environment of its own.
        let after = |start, name: &&str| {
            Some(start + arguments[start..].iter().position(|it| it == name)? + 1)
        };
        arguments.insert(names.iter().try_fold(1, after)?, format!("--device={device}").into());
    }
    signals.wait_for_unwinding(UNWIND_TIMEOUT);
    Some(Err(match attend(&channel, arguments, context, signals) {
        Ok(Some(ending)) => ending,
        Ok(None) if context.stop.is_requested() => Interrupted.into(),
        Ok(None) => format!("interrupted, because {holder} is stopping").into(),
        Err(error) => format!("lost {holder}: {error}").into(),
    }))
}

/// Waits until the holder is there to listen, so that it never runs a command that was given up.
fn meet(socket: io::Result<UnixStream>, patience: Duration) -> Result<Channel> {
    let greeted = socket.map(Channel).and_then(|channel| {
        channel.0.set_read_timeout(Some(patience))?;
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
            "it gave no answer in {patience:?}. Is its process stopped, or still opening the adapter?"
        ),
        Err(_) => "it ended before it answered".to_owned(),
    };
    Err(problem.into())
}

/// Paths such as `/dev/stdin` and `/dev/fd/63` would mean other files in the holder.
fn name_own_files(argument: OsString) -> OsString {
    let Some(text) = argument.to_str() else { return argument };
    let start = if text.starts_with("--") { text.find('=').map_or(0, |at| at + 1) } else { 0 };
    let (option, path) = text.split_at(start);
    let meanings = [
        ("/dev/stdin", "fd/0"),
        ("/dev/stdout", "fd/1"),
        ("/dev/stderr", "fd/2"),
        ("/dev/fd/", "fd/"),
        ("/proc/self/", ""),
    ];
    let own = meanings.iter().find_map(|(name, meaning)| Some((meaning, path.strip_prefix(name)?)));
    match own {
        Some((meaning, rest)) => {
            format!("{option}/proc/{}/{meaning}{rest}", std::process::id()).into()
        }
        None => argument,
    }
}

/// Sends the command, and does what the holder asks until it ends (`None` if it was cancelled).
fn attend(
    channel: &Channel,
    arguments: Vec<OsString>,
    context: &Context,
    signals: &Signals,
) -> Result<Option<Error>> {
    let directory = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let (mounts, network) = (File::open("/proc/self/ns/mnt")?, File::open("/proc/self/ns/net")?);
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
                let answer = Message::conclusion(program.run(signals, Some(channel)));
                // If the holder has gone, what it said last tells why.
                _ = channel.send(&answer);
            }
            Message::Exit(Ok(status)) => return Ok(Some(Exit(status).into())),
            Message::Exit(Err(problem)) => return Ok(Some(problem.into())),
            Message::Interrupted => return Ok(None),
            Message::Run { .. } => return Err("its answer makes no sense".into()),
        }
    }
}
