//! A command's surroundings. Commands reach streams, signals and devices only through these.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::Port;
use ferrib::verbs::runtime::{Signal, cancellation_point};

use super::owners::{self, Owners};
use super::signals::{Signals, TEARDOWN_TIMEOUT, UNWIND_TIMEOUT};
use super::stop::Interrupted;
use super::{Capture, Ending, Exit, Program, Result, Stop, Stream, Usage, stream};

pub struct Context {
    pub stdin: File,
    pub stdout: Stream,
    pub stderr: Stream,
    pub json: bool,
    pub capture: Option<Capture>,
    /// How long the owner of a held adapter has to answer.
    pub patience: Duration,
    stop: Arc<Stop>,
    signals: Arc<Signals>,
    owners: Owners,
}

impl Context {
    pub fn new(json: bool, capture: Option<PathBuf>, patience: Duration) -> io::Result<Self> {
        let own = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map(File::from);
        let stop = Stop::new()?;
        let stderr = Stream::new(own(io::stderr().as_fd())?, &stop)?;
        Ok(Self {
            stdin: own(io::stdin().as_fd())?,
            stdout: Stream::stdout(own(io::stdout().as_fd())?, &stop)?,
            signals: Signals::catch(Arc::clone(&stop), stderr.clone())?,
            stderr,
            json,
            capture: capture.map(Capture::new),
            patience,
            stop,
            owners: Owners::default(),
        })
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
        if owners::all().is_empty() {
            self.signals.wait_for_unwinding(TEARDOWN_TIMEOUT);
        }
        self.stop.make_orderly();
        self.check_cancelled();
        Ok(&self.stop)
    }

    /// From now on SIGHUP raises this signal, and no longer stops the command.
    pub fn hangups(&self) -> io::Result<Arc<Signal>> {
        self.signals.take_hangups()
    }

    /// Sets the command's outcome in case it is cancelled from now on.
    pub fn if_cancelled(&self, ending: Ending) {
        self.stop.set_ending(ending);
    }

    /// Unwinds if the command has been cancelled. Call it before each change that
    /// the user could see.
    pub fn check_cancelled(&self) {
        cancellation_point();
    }

    /// Wraps a pipe or a device that the command writes to.
    pub fn stream(&self, file: File) -> io::Result<Stream> {
        Stream::new(file, &self.stop)
    }

    /// Opens an adapter, or joins the `ferrib up` that holds it.
    pub fn open(&self, name: &DeviceName) -> Result<Port> {
        self.open_by(|| name.open_within(self.patience))
    }

    /// Opens a port in whatever way.
    pub fn open_by(&self, open: impl FnOnce() -> ferrib::verbs::Result<Port>) -> Result<Port> {
        self.signals.wait_for_unwinding(UNWIND_TIMEOUT);
        let port = open()?;
        self.owners.follow(port.device(), &self.stop)?;
        // From now on the port answers counter queries, and refuses what nobody serves.
        let mad = ferrib::mad::MadPort::open(&port)?;
        self.capture.iter().try_for_each(|capture| capture.follow(&mad, self))?;
        Ok(port)
    }

    /// Runs another program, and fails with its status unless that is 0.
    pub fn run_program(&self, program: Program) -> Result {
        let status = program.run(&self.signals, &self.stop)?;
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
        if error.is::<Interrupted>() {
            self.signals.die();
        }
        self.note(format_args!("error: {error}"));
        if error.is::<Usage>() { 2 } else { 1 }
    }
}
