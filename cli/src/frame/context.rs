//! A command's surroundings. Commands reach streams, signals and devices only through these.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use ferrib::DeviceName;
use ferrib::verbs::{Device, Port};

use super::channel::{Channel, Message};
use super::{Capture, Exit, Program, Result, Stop, Usage};

pub struct Context {
    pub stdin: File,
    pub stdout: File,
    pub stderr: File,
    pub json: bool,
    pub capture: Option<Capture>,
    pub(super) stop: Arc<Stop>,
    /// The way to the user's process, if `ferrib up` is running this command for it.
    pub(super) caller: Option<Channel>,
    /// The adapters that `ferrib up` holds, by name.
    pub(super) held: Held,
}

pub type Held = BTreeMap<String, Device>;

impl Context {
    pub fn of_process(json: bool, capture: Option<PathBuf>) -> io::Result<Self> {
        let own = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map(File::from);
        Ok(Self {
            stdin: own(io::stdin().as_fd())?,
            stdout: own(io::stdout().as_fd())?,
            stderr: own(io::stderr().as_fd())?,
            json,
            capture: capture.map(Capture::new),
            stop: Arc::new(Stop::new()?),
            caller: None,
            held: Held::new(),
        })
    }

    /// From now on SIGINT and SIGTERM ask the command to stop, and no longer end the process.
    pub fn stop(&self) -> Result<&Stop> {
        match &self.caller {
            None => self.stop.catch_signals()?,
            Some(caller) => caller.ask(&Message::CatchSignals).map(drop)?,
        }
        Ok(&self.stop)
    }

    /// Under `ferrib up`, a descriptor that becomes readable if the user's process dies.
    pub fn caller(&self) -> Option<BorrowedFd<'_>> {
        self.caller.as_ref().map(|caller| caller.0.as_fd())
    }

    pub fn open(&self, name: &DeviceName) -> Result<Port> {
        let port = match self.held.get(&name.adapter()) {
            Some(device) => name.port_of(device)?,
            None => name.open()?,
        };
        // From now on the port answers counter queries, and refuses what nobody serves.
        let mad = ferrib::mad::MadPort::open(&port)?;
        self.capture.iter().try_for_each(|capture| capture.follow(&mad))?;
        Ok(port)
    }

    /// Runs another program from the user's process, and fails with its status unless that is 0.
    pub fn run_program(&self, program: Program) -> Result {
        let status = match &self.caller {
            None => program.run()?,
            Some(caller) => caller.ask(&Message::Program(program))?,
        };
        if status == 0 { Ok(()) } else { Err(Exit(status).into()) }
    }

    /// Writes one line of the result.
    pub fn print(&self, line: impl Display) -> Result {
        let written = (&self.stdout).write_all(format!("{line}\n").as_bytes());
        Ok(written.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write to standard output: {error}"))
        })?)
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
        let outcome = outcome.and_then(|()| self.capture.iter().try_for_each(Capture::check));
        let Err(error) = outcome else { return 0 };
        if let Some(Exit(status)) = error.downcast_ref() {
            return *status;
        }
        // Whoever closed the pipe has all that they wanted.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
        {
            return 0;
        }
        self.note(format_args!("error: {error}"));
        if error.is::<Usage>() { 2 } else { 1 }
    }
}
