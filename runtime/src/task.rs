//! Tasks: what ferrib's crates run by themselves.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::Watch;

/// Work that goes on by itself, in steps that never wait for another task.
pub trait Task: Send + 'static {
    /// Does what can be done now, and says when to come back at the latest.
    ///
    /// `Some(now)` asks for the next step at once. A step may come early, and it must consume
    /// whatever made a watched descriptor ready.
    fn step(&mut self, now: Instant) -> Option<Instant>;

    /// Names the descriptors whose readiness calls for a step.
    fn watch<'a>(&'a self, watch: &mut Watch<'a>);
}

/// Keeps a task running. Dropping it lets the current step end, then drops the task.
#[must_use = "the task stops when its handle is dropped"]
pub struct TaskHandle {
    pub(crate) _stop_on_drop: Box<dyn Send + Sync>,
    pub(crate) panicked: Arc<OnceLock<Panicked>>,
}

impl TaskHandle {
    /// Fails if a panic has ended the task's thread. In virtual time it reaches the waiter instead.
    pub fn check(&self) -> Result<(), Panicked> {
        self.panicked.get().cloned().map_or(Ok(()), Err)
    }
}

/// A panic in a task, as the cause of an error.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{who} panicked ({message}); this is a bug, so please report it")]
pub struct Panicked {
    who: String,
    message: String,
}

impl Panicked {
    /// Takes the message from what `catch_unwind` caught.
    pub fn new(who: impl Into<String>, panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
        Self { who: who.into(), message: text.unwrap_or("no message").to_owned() }
    }
}

impl fmt::Debug for TaskHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskHandle").finish_non_exhaustive()
    }
}

/// The earlier of two deadlines, where `None` is never.
pub fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
