//! Who runs the model: the driver's thread while it polls, and otherwise the adapter's own task.
//!
//! While the task is *active*, the link sleeps, so every packet wakes the task. A caller may still
//! poll the model, but must then put the link back to sleep or wake the task.
//!
//! After enough polls in a row the task becomes *inactive*, and packets cost their senders no
//! system call. It then only checks at each tick, without the lock, that callers still poll.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrib_runtime::{Runtime, Signal, Task, Watch, earliest};

use super::backoff::Backoff;
use super::lock::Lock;
use crate::model::Model;

/// How often an inactive task checks for polls. It takes over within two of these after the last.
const TICK: Duration = Duration::from_micros(700);
/// So many polls with no sleep between them show that a caller is polling.
const POLLS_TO_TAKE_OVER: u32 = 32;
/// How long anyone works through a backlog before letting others have the lock.
const POLL_BUDGET: usize = 16;

struct State {
    model: Model,
    task_is_active: bool,
    /// Callers' polls since the task became active.
    polls: u32,
    /// When the task will next step unless it is woken, while it is active.
    due: Option<Instant>,
}

/// A model that the driver's threads and the adapter's task take turns to run.
pub(super) struct SharedModel {
    state: Lock<State>,
    /// Set by each poll, and cleared by the task at each tick.
    polled: AtomicBool,
    /// Set by the task at each tick: the next poll is to run the model's timers.
    tick: AtomicBool,
    backoff: Backoff,
    wake: Signal,
    /// Whether callers may do the model's work.
    callers_may_poll: bool,
    runtime: Runtime,
}

impl SharedModel {
    pub fn new(model: Model) -> std::io::Result<(Arc<Self>, ModelTask)> {
        let link = model.link().as_fd().try_clone_to_owned()?;
        let shared = Arc::new(Self {
            polled: AtomicBool::new(false),
            tick: AtomicBool::new(false),
            backoff: Backoff::new(),
            wake: Signal::new()?,
            callers_may_poll: !model.works_late(),
            runtime: model.link().runtime().clone(),
            state: Lock::new(State { model, task_is_active: true, polls: 0, due: None }),
        });
        Ok((Arc::clone(&shared), ModelTask { shared, link, next_tick: None }))
    }

    /// Polls the model once, and now and then gives up the CPU if there was nothing to do.
    #[inline]
    pub fn progress(&self) {
        let worked = self.callers_may_poll && self.try_poll();
        if worked {
            self.backoff.note_work();
        } else {
            self.backoff.note_idleness(&self.runtime);
        }
    }

    #[inline]
    fn try_poll(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let worked = state.model.poll();
        if state.task_is_active {
            state.polls = state.polls.saturating_add(1);
            self.end_access(&mut state);
        } else {
            self.polled.store(true, Relaxed);
            if self.tick.load(Relaxed) {
                self.run_timers(&mut state);
            }
        }
        worked
    }

    #[cold]
    fn run_timers(&self, state: &mut State) {
        self.tick.store(false, Relaxed);
        state.model.step(self.runtime.now());
        state.model.link_mut().sync();
    }

    /// Runs `operation` on the model, and makes sure that any work which results gets done.
    #[inline]
    pub fn access<T>(&self, operation: impl FnOnce(&mut Model) -> T) -> T {
        let mut state = self.state.lock();
        let result = operation(&mut state.model);
        if state.task_is_active {
            self.end_access(&mut state);
        }
        result
    }

    /// Like [`Self::access`], for a caller that is about to sleep: the task takes over at once.
    pub fn access_before_sleep(&self, operation: impl FnOnce(&mut Model)) {
        let mut state = self.state.lock();
        operation(&mut state.model);
        if !state.task_is_active {
            // The task is watching the link, and has a tick to come.
            state.task_is_active = true;
            state.due = None;
            self.polled.store(false, Relaxed);
        }
        state.polls = 0;
        self.end_access(&mut state);
    }

    /// Ends an access while the task is active: puts the link to sleep, or wakes the task. After
    /// enough polls it makes the task inactive instead, and leaves the work to the callers.
    #[cold]
    fn end_access(&self, state: &mut State) {
        // In virtual time nothing is gained by polling, and ticks would only slow the run.
        if state.polls > POLLS_TO_TAKE_OVER && !self.runtime.is_virtual() {
            state.task_is_active = false;
            state.model.link().stay_awake();
            self.polled.store(true, Relaxed);
            return self.wake.raise();
        }
        let model = &mut state.model;
        let in_time = |deadline| state.due.is_some_and(|due| due <= deadline);
        let covered = !model.needs_step() && model.link().deadline().is_none_or(in_time);
        let is_asleep = covered && model.link_mut().sleep();
        if !is_asleep {
            self.wake.raise();
        }
    }
}

/// Runs the model when nobody else does.
pub(super) struct ModelTask {
    shared: Arc<SharedModel>,
    link: OwnedFd,
    /// Set while it is inactive.
    next_tick: Option<Instant>,
}

impl ModelTask {
    fn tick_after(&mut self, now: Instant) -> Option<Instant> {
        self.next_tick = Some(now + TICK);
        self.next_tick
    }
}

impl Task for ModelTask {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        let ticked = self.next_tick.is_some_and(|tick| tick <= now);
        let callers_polled = ticked && self.shared.polled.swap(false, Relaxed);
        if callers_polled {
            self.shared.tick.store(true, Relaxed);
            return self.tick_after(now);
        }

        let shared = Arc::clone(&self.shared);
        shared.wake.clear();
        let state = &mut *shared.state.lock();
        state.model.link_mut().wake();
        if ticked && !state.task_is_active {
            state.task_is_active = true;
            state.polls = 0;
        }
        if !state.task_is_active {
            state.model.poll();
            return self.next_tick.or_else(|| self.tick_after(now));
        }

        self.next_tick = None;
        let idle = (0..POLL_BUDGET).any(|_| !state.model.poll());
        let timers = state.model.step(now);
        let soon = state.model.needs_step().then(|| now + TICK);
        let link = state.model.link_mut();
        let due = earliest(earliest(timers, soon), link.deadline());
        let is_asleep = idle && link.sleep();
        state.due = if is_asleep { due } else { Some(now) };
        state.due
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.shared.wake.as_fd());
        watch.readable(self.link.as_fd());
    }
}
