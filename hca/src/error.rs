//! Why an operation on a device failed.

use std::sync::Arc;
use std::{fmt, io};

/// The outcome of an operation on a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text names the operation, the cause and, where one is known, the cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    text: Arc<str>,
}

/// The kinds of failure that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is out of range, or the object is in the wrong state. Nothing has changed.
    InvalidInput,
    /// This device or port cannot do that.
    Unsupported,
    /// Memory, or something of which the device has a limited number, has run out.
    Exhausted,
    /// The firmware refused a command.
    Refused,
    /// What was waited for did not happen in time.
    TimedOut,
    /// The device has stopped working. Drop everything that belongs to it, and open it again.
    DeviceFailed,
    /// A work request failed.
    Work(crate::WorkError),
    /// The operating system refused something.
    System,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// How ferrib's crates make errors.
#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self { kind, text: text.to_string().into() }
    }

    /// The kind that it has as an [`io::Error`].
    pub fn io_kind(&self) -> io::ErrorKind {
        match self.kind {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::DeviceFailed => io::ErrorKind::NetworkDown,
            ErrorKind::Work(error) => error.io_kind(),
            ErrorKind::Refused | ErrorKind::System => io::ErrorKind::Other,
        }
    }

    /// Puts the operation that failed before the text.
    #[must_use]
    pub fn during(self, operation: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{operation}: {self}"))
    }

    pub fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    pub fn unsupported(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, text)
    }

    pub fn system(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, text)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

/// Runs `work`, and names `operation` in its error.
pub(crate) fn during<T>(
    operation: impl fmt::Display,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    work().map_err(|error| error.during(operation))
}

/// Refuses a number above a limit.
pub(crate) fn at_most(what: &str, asked: impl Into<u64>, limit: impl Into<u64>) -> Result<()> {
    let asked = asked.into();
    let limit = limit.into();
    if asked > limit {
        return Err(Error::invalid(format_args!("{what} is {asked}, but can be at most {limit}")));
    }
    Ok(())
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}
