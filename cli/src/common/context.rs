//! A command's surroundings. Commands reach streams, signals and devices only through these.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::runtime::{Runtime, cancellation_point};
use ferrib::verbs::{Device, Port};

use super::channel::{Channel, Message};
use super::signals::{Signals, TEARDOWN_TIMEOUT, UNWIND_TIMEOUT};
use super::stop::Interrupted;
use super::{Capture, Ending, Exit, Program, Result, Stop, Stream, Usage, stream};

pub struct Context {
    pub stdin: File,
    pub stdout: Stream,
    pub stderr: Stream,
    pub json: bool,
    pub capture: Option<Capture>,
    pub(super) stop: Arc<Stop>,
    pub(super) user: User,
    /// The adapters that `ferrib up` holds, by name.
    pub(super) held: Held,
}

/// Where the user's process is.
pub(super) enum User {
    /// It is this one.
    Here(Arc<Signals>),
    /// It has called on `ferrib up` to run the command.
    Caller(Arc<Channel>),
}

pub type Held = BTreeMap<String, Device>;

impl Context {
    pub fn of_process(json: bool, capture: Option<PathBuf>) -> io::Result<Self> {
        let own = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map(File::from);
        let stop = Stop::new(None)?;
        let stderr = Stream::new(own(io::stderr().as_fd())?, &stop)?;
        Ok(Self {
            stdin: own(io::stdin().as_fd())?,
            stdout: Stream::stdout(own(io::stdout().as_fd())?, &stop)?,
            user: User::Here(Signals::catch(Arc::clone(&stop), stderr.clone())?),
            stderr,
            json,
            capture: capture.map(Capture::new),
            stop,
            held: Held::new(),
        })
    }

    pub(super) fn signals(&self) -> Option<&Signals> {
        match &self.user {
            User::Here(signals) => Some(signals),
            User::Caller(_) => None,
        }
    }

    /// Runs a command, until it ends or is cancelled.
    pub fn run(&self, command: impl FnOnce() -> Result) -> Result {
        self.stop.run(command)
    }

    /// Says that the command serves until it is stopped, which may then take as long as `grace`.
    /// So it is no failure if it is stopped before it is ready.
    pub fn serves(&self, grace: Duration) {
        self.stop.set_grace(grace);
        self.if_cancelled(Ending::Success);
    }

    /// From now on SIGINT, SIGTERM and SIGHUP ask the command to stop, and leave it time to.
    pub fn stop(&self) -> Result<&Stop> {
        self.signals().inspect(|signals| signals.wait_for_unwinding(TEARDOWN_TIMEOUT));
        self.stop.make_orderly();
        self.check_cancelled();
        Ok(&self.stop)
    }

    /// Sets the command's outcome in case it is cancelled from now on.
    pub fn if_cancelled(&self, ending: Ending) {
        self.stop.set_ending(ending);
    }

    /// Unwinds if the command has been cancelled, or its caller has died. Call it before each change
    /// that the user could see.
    pub fn check_cancelled(&self) {
        self.stop.cancel_if_orphaned();
        cancellation_point();
    }

    /// Wraps a pipe or a device that the command writes to.
    pub fn stream(&self, file: File) -> io::Result<Stream> {
        Stream::new(file, &self.stop)
    }

    pub fn open(&self, name: &DeviceName) -> Result<Port> {
        self.signals().inspect(|signals| signals.wait_for_unwinding(UNWIND_TIMEOUT));
        let port = match self.held.get(&name.adapter()) {
            Some(device) => name.port_of(device)?,
            None => name.open()?,
        };
        // From now on the port answers counter queries, and refuses what nobody serves.
        let mad = ferrib::mad::MadPort::open(&port)?;
        self.capture.iter().try_for_each(|capture| capture.follow(&mad, self))?;
        Ok(port)
    }

    /// Runs another program from the user's process, and fails with its status unless that is 0.
    pub fn run_program(&self, program: Program) -> Result {
        let status = match &self.user {
            User::Here(signals) => program.run(signals, None)?,
            User::Caller(caller) => {
                caller.send(&Message::Program(program))?;
                let runtime = Runtime::system();
                runtime.wait(&[caller.0.as_fd()], runtime.deadline(Duration::MAX));
                match caller.receive()? {
                    Message::Exit(outcome) => outcome?,
                    Message::Interrupted => return Err(Interrupted.into()),
                    _ => return Err("the caller's answer makes no sense".into()),
                }
            }
        };
        if status == 0 { Ok(()) } else { Err(Exit(status).into()) }
    }

    /// Writes one line of the result.
    pub fn print(&self, line: impl Display) -> Result {
        Ok((&self.stdout).write_all(format!("{line}\n").as_bytes())?)
    }

    /// Writes the result in the form that was asked for.
    pub fn report(&self, text: impl Display, json: &serde_json::Value) -> Result {
        if self.json { self.print(json) } else { self.print(text) }
    }

    /// Tells the user something that is no part of the result.
    pub fn note(&self, line: impl Display) {
        _ = (&self.stderr).write_all(format!("{line}\n").as_bytes());
    }

    /// Reports a command's failure, and gives its exit status.
    pub fn conclude(&self, outcome: Result) -> u8 {
        let outcome = match outcome {
            Err(error) if !stream::is_closed_output(&error) => Err(error),
            _ => self.capture.iter().try_for_each(Capture::check),
        };
        let Err(error) = outcome else { return 0 };
        if let Some(Exit(status)) = error.downcast_ref() {
            return *status;
        }
        if let Some(signals) = self.signals().filter(|_| error.is::<Interrupted>()) {
            signals.die();
        }
        self.note(format_args!("error: {error}"));
        if error.is::<Usage>() { 2 } else { 1 }
    }
}
