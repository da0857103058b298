//! A command's surroundings. Commands reach streams, signals and devices only through these.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use ferrib::DeviceName;
use ferrib::verbs::Port;

use super::{Result, Stop};

pub struct Context {
    pub stdin: File,
    pub stdout: File,
    pub stderr: File,
    pub json: bool,
    stop: Stop,
}

impl Context {
    pub fn of_process(json: bool) -> io::Result<Self> {
        let own = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map(File::from);
        Ok(Self {
            stdin: own(io::stdin().as_fd())?,
            stdout: own(io::stdout().as_fd())?,
            stderr: own(io::stderr().as_fd())?,
            json,
            stop: Stop::new()?,
        })
    }

    /// From now on SIGINT and SIGTERM ask the command to stop, and no longer end the process.
    pub fn stop(&self) -> Result<&Stop> {
        self.stop.catch_signals()?;
        Ok(&self.stop)
    }

    pub fn open(&self, name: &DeviceName) -> Result<Port> {
        Ok(name.open()?)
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
        let Err(error) = outcome else { return 0 };
        // Whoever closed the pipe has all that they wanted.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
        {
            return 0;
        }
        self.note(format_args!("error: {error}"));
        1
    }
}
