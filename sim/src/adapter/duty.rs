//! Whose cycles run the model: the caller's while it polls, and otherwise the adapter's own task.
//!
//! While the task is *on duty*, the link is asleep, so every packet wakes the task. A caller may
//! still lend a hand, but must leave the link asleep, or else wake the task. Once callers have come
//! often enough the task goes *off duty*: packets then cost their senders no system call, and the
//! task only looks in, without the lock, to see that callers are still coming.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrib_runtime::{Runtime, Signal, Task, Watch, earliest};

use super::backoff::Backoff;
use super::lock::Lock;
use crate::model::Model;

/// How often a task that is off duty looks in. It takes over one or two of these after a last poll.
const TICK: Duration = Duration::from_micros(700);
/// So many polls with no sleep between them show that a caller is polling.
const POLLS_TO_RELIEVE: u32 = 32;
/// How long anyone works through a backlog before letting others have the lock.
const POLLS_A_TURN: usize = 16;

struct State {
    model: Model,
    on_duty: bool,
    /// Callers' polls since the task came on duty.
    polls: u32,
    /// When the task will next step unless it is woken, while it is on duty.
    due: Option<Instant>,
}

/// A model, and all who run it.
pub(super) struct SharedModel {
    state: Lock<State>,
    /// Set by each poll, and cleared by the task when it looks in.
    polled: AtomicBool,
    /// Set by the task when it looks in: the next poll is to run the model's timers.
    tick: AtomicBool,
    backoff: Backoff,
    wake: Signal,
    /// Whether callers may do the model's work.
    lending: bool,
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
            lending: !model.works_late(),
            runtime: model.link().runtime().clone(),
            state: Lock::new(State { model, on_duty: true, polls: 0, due: None }),
        });
        Ok((Arc::clone(&shared), ModelTask { shared, link, next_tick: None }))
    }

    /// Lends the model one poll, and now and then gives up the CPU if there was nothing to do.
    #[inline]
    pub fn lend(&self) {
        if self.lending && self.try_poll() {
            self.backoff.note_work();
        } else {
            self.backoff.note_idleness(&self.runtime);
        }
    }

    #[inline]
    fn try_poll(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let worked = state.model.poll();
        if state.on_duty {
            state.polls = state.polls.saturating_add(1);
            self.leave_to_task(&mut state);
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
        state.model.link_mut().settle();
    }

    /// Reaches the model's registers, and sees to it that any work which results gets done.
    #[inline]
    pub fn visit<T>(&self, access: impl FnOnce(&mut Model) -> T) -> T {
        let mut state = self.state.lock();
        let result = access(&mut state.model);
        if state.on_duty {
            self.leave_to_task(&mut state);
        }
        result
    }

    /// Like [`Self::visit`], for a caller that is about to sleep: the task takes over at once.
    pub fn last_visit(&self, access: impl FnOnce(&mut Model)) {
        let mut state = self.state.lock();
        access(&mut state.model);
        if !state.on_duty {
            // The task is watching the link, and has a tick to come.
            (state.on_duty, state.due) = (true, None);
            self.polled.store(false, Relaxed);
        }
        state.polls = 0;
        self.leave_to_task(&mut state);
    }

    /// Ends a visit while the task is on duty.
    #[cold]
    fn leave_to_task(&self, state: &mut State) {
        // In virtual time nothing is gained by polling, and ticks would only slow the run.
        if state.polls > POLLS_TO_RELIEVE && !self.runtime.is_virtual() {
            state.on_duty = false;
            state.model.link().stay_awake();
            self.polled.store(true, Relaxed);
            return self.wake.raise();
        }
        let model = &mut state.model;
        let in_time = |deadline| state.due.is_some_and(|due| due <= deadline);
        let covered = !model.needs_step() && model.link().deadline().is_none_or(in_time);
        if !(covered && model.link_mut().sleep()) {
            self.wake.raise();
        }
    }
}

/// Runs the model when nobody else does.
pub(super) struct ModelTask {
    shared: Arc<SharedModel>,
    link: OwnedFd,
    /// Set while it is off duty.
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
        if ticked && self.shared.polled.swap(false, Relaxed) {
            self.shared.tick.store(true, Relaxed);
            return self.tick_after(now);
        }

        let shared = Arc::clone(&self.shared);
        shared.wake.clear();
        let state = &mut *shared.state.lock();
        state.model.link_mut().wake();
        if ticked && !state.on_duty {
            (state.on_duty, state.polls) = (true, 0);
        }
        if !state.on_duty {
            state.model.poll();
            return self.next_tick.or_else(|| self.tick_after(now));
        }

        self.next_tick = None;
        let idle = (0..POLLS_A_TURN).any(|_| !state.model.poll());
        let timers = state.model.step(now);
        let soon = state.model.needs_step().then(|| now + TICK);
        let link = state.model.link_mut();
        let due = earliest(earliest(timers, soon), link.deadline());
        state.due = if idle && link.sleep() { due } else { Some(now) };
        state.due
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.shared.wake.as_fd());
        watch.readable(self.link.as_fd());
    }
}
