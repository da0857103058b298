//! A sleeping thread for a task.

use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tracing::dispatcher;
use tracing::subscriber::NoSubscriber;

use super::{Panicked, Signal, Task, Watch};

pub(super) struct Thread {
    stop: Arc<Stop>,
    handle: Option<JoinHandle<()>>,
}

/// The flag reaches a busy task with no system call, and the signal a sleeping one.
struct Stop {
    flag: AtomicBool,
    signal: Signal,
}

impl Thread {
    pub(super) fn spawn(
        name: &str,
        task: Box<dyn Task>,
        panicked: Arc<OnceLock<Panicked>>,
    ) -> io::Result<Self> {
        let stop = Arc::new(Stop { flag: AtomicBool::new(false), signal: Signal::new()? });
        let shared = Arc::clone(&stop);
        let builder = thread::Builder::new().name(name.replace('\0', ""));
        // A task logs where its starter does, even if only that one thread has a subscriber.
        let log = dispatcher::get_default(|log| (!log.is::<NoSubscriber>()).then(|| log.clone()));
        let who = format!("the thread {name}");
        let handle = builder.spawn(move || {
            let _log = log.as_ref().map(dispatcher::set_default);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run(task, &shared))) {
                let panicked = panicked.get_or_init(|| Panicked::new(who, &*panic));
                tracing::error!("{panicked}");
            }
        })?;
        Ok(Self { stop, handle: Some(handle) })
    }
}

fn run(mut task: Box<dyn Task>, stop: &Stop) {
    while !stop.flag.load(Ordering::Acquire) {
        let now = Instant::now();
        let next = task.step(now);
        if next.is_none_or(|next| next > now) {
            let mut watch = Watch::default();
            watch.readable(stop.signal.as_fd());
            task.watch(&mut watch);
            watch.wait(next);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.stop.flag.store(true, Ordering::Release);
        self.stop.signal.raise();
        // A task may drop its own handle; its thread then ends after the current step.
        let other = self.handle.take().filter(|it| it.thread().id() != thread::current().id());
        _ = other.map(JoinHandle::join);
    }
}
