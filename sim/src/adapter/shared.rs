//! Who runs the model: the driver's thread while it polls, and otherwise the adapter's own task.
//!
//! While the task is *active*, the link sleeps, so every packet wakes the task. A caller may still
//! poll the model, but must then put the link back to sleep or wake the task.
//!
//! After enough polls in a row the task becomes *inactive*, and packets cost their senders no
//! system call. It then only checks at each tick, without the lock, that callers still poll.
//!
//! One caller may *nap* on the link in the inactive task's place. Whoever else touches the model
//! meanwhile wakes it, since that may have completed what it waits for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrib_hca::bus::Sending;
use ferrib_runtime::polling::{self, Nap, Polled};
use ferrib_runtime::{Runtime, Signal, Task, Watch, earliest};

use super::backoff::Backoff;
use super::lock::Lock;
use crate::fabric::Link;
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
    /// Counts whatever may have written to a caller's memory. It wraps.
    work: u32,
    nap: NapState,
    /// Whether a caller has napped since the task was last active.
    is_link_lent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum NapState {
    None,
    Asleep,
    Woken,
}

/// A model that the driver's threads and the adapter's task take turns to run.
pub(super) struct SharedModel {
    state: Lock<State>,
    /// Set by each poll, and cleared by the task at each tick.
    polled: AtomicBool,
    /// Set by the task at each tick: the next poll is to run the model's timers.
    tick: AtomicBool,
    /// Set by each nap, and cleared by the task at each tick.
    napped: AtomicBool,
    backoff: Backoff,
    /// Callers nap only on an adapter that has one.
    links: Vec<OwnedFd>,
    wake: Signal,
    wake_napper: Signal,
    /// Whether callers may do the model's work.
    callers_may_poll: bool,
    runtime: Runtime,
}

impl SharedModel {
    pub fn new(model: Model) -> std::io::Result<(Arc<Self>, ModelTask)> {
        let links = model.links().map(|link| link.as_fd().try_clone_to_owned());
        let links = links.collect::<std::io::Result<_>>()?;
        let shared = Arc::new(Self {
            polled: AtomicBool::new(false),
            tick: AtomicBool::new(false),
            napped: AtomicBool::new(false),
            backoff: Backoff::new(),
            links,
            wake: Signal::new()?,
            wake_napper: Signal::new()?,
            callers_may_poll: !model.works_late(),
            runtime: model.link().runtime().clone(),
            state: Lock::new(State {
                model,
                task_is_active: true,
                polls: 0,
                due: None,
                work: 0,
                nap: NapState::None,
                is_link_lent: false,
            }),
        });
        Ok((Arc::clone(&shared), ModelTask { shared, watches_link: true, next_tick: None }))
    }

    /// Polls the model once, and now and then gives up the CPU if there was nothing to do.
    #[inline]
    pub fn progress(self: &Arc<Self>) {
        polling::note_poll(self);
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
        if worked {
            self.note_work(&mut state);
        }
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
        self.note_work(state);
    }

    #[inline(always)]
    fn note_work(&self, state: &mut State) {
        state.work = state.work.wrapping_add(1);
        if state.nap == NapState::Asleep {
            std::hint::cold_path();
            state.nap = NapState::Woken;
            self.wake_napper.raise();
        }
    }

    /// Runs `operation` on the model, and makes sure that any work which results gets done.
    #[inline]
    pub fn access<T>(&self, operation: impl FnOnce(&mut Model) -> T) -> T {
        let mut state = self.state.lock();
        let result = operation(&mut state.model);
        self.note_work(&mut state);
        if state.task_is_active {
            self.end_access(&mut state);
        }
        result
    }

    /// Like [`Self::access`], for a caller that is about to sleep: the task takes over at once.
    pub fn access_before_sleep(&self, operation: impl FnOnce(&mut Model)) {
        let mut state = self.state.lock();
        operation(&mut state.model);
        self.note_work(&mut state);
        if !state.task_is_active {
            // The task has a tick to come, and is watching the link unless callers have napped.
            state.task_is_active = true;
            state.due = None;
            self.polled.store(false, Relaxed);
            if std::mem::take(&mut state.is_link_lent) {
                self.wake.raise();
            }
        }
        state.polls = 0;
        self.end_access(&mut state);
    }

    /// What callers' polls are in the midst of sending.
    pub fn sending(&self) -> Option<Sending> {
        let model = &self.callers_may_poll.then(|| self.state.lock())?.model;
        Some(Sending { qp: model.next_sender()?, bytes: model.link().counters().xmit_bytes })
    }

    /// Ends an access while the task is active: puts the link to sleep, or wakes the task. After
    /// enough polls it makes the task inactive instead, and leaves the work to the callers.
    #[cold]
    fn end_access(&self, state: &mut State) {
        // In virtual time nothing is gained by polling, and ticks would only slow the run.
        if state.polls > POLLS_TO_TAKE_OVER && !self.runtime.is_virtual() {
            return self.take_over(state);
        }
        let model = &mut state.model;
        let in_time = |deadline| state.due.is_some_and(|due| due <= deadline);
        let covered = !model.needs_step() && model.link_deadline().is_none_or(in_time);
        let is_asleep = covered && model.links_mut().all(Link::sleep);
        if !is_asleep {
            self.wake.raise();
        }
    }

    /// Makes the task inactive.
    fn take_over(&self, state: &mut State) {
        state.task_is_active = false;
        state.model.link().stay_awake();
        self.polled.store(true, Relaxed);
        self.wake.raise();
    }
}

impl Polled for SharedModel {
    fn begin_nap(&self, seen: &mut u32) -> Nap {
        // Not `try_lock`: whoever has the lock, or waits for it, may need this very core.
        let mut state = self.state.lock();
        if state.nap != NapState::None || !self.callers_may_poll {
            return Nap::Taken;
        }
        if std::mem::replace(seen, state.work) != state.work {
            return Nap::PollFirst;
        }
        state.is_link_lent = true;
        self.napped.store(true, Relaxed);
        if state.task_is_active {
            self.take_over(&mut state);
        }
        if state.model.poll() || !state.model.link_mut().sleep() {
            state.model.link().stay_awake();
            self.note_work(&mut state);
            return Nap::PollFirst;
        }
        state.nap = NapState::Asleep;
        Nap::Ready
    }

    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.links[0].as_fd(), self.wake_napper.as_fd()]
    }

    fn end_nap(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.nap, NapState::None) == NapState::Woken {
            self.wake_napper.clear();
        }
        if !state.task_is_active {
            state.model.link_mut().wake_briefly();
        }
    }
}

/// Runs the model when nobody else does.
pub(super) struct ModelTask {
    shared: Arc<SharedModel>,
    /// Not while callers nap on it, or each packet would wake both.
    watches_link: bool,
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
            self.watches_link |= !self.shared.napped.swap(false, Relaxed);
            return self.tick_after(now);
        }

        let shared = Arc::clone(&self.shared);
        shared.wake.clear();
        let state = &mut *shared.state.lock();
        state.model.links_mut().for_each(Link::wake);
        shared.note_work(state);
        if ticked && !state.task_is_active {
            state.task_is_active = true;
            state.polls = 0;
        }
        state.is_link_lent &= !state.task_is_active;
        self.watches_link = !state.is_link_lent;
        if !state.task_is_active {
            state.model.poll();
            return self.next_tick.or_else(|| self.tick_after(now));
        }

        self.next_tick = None;
        let idle = (0..POLL_BUDGET).any(|_| !state.model.poll());
        let timers = state.model.step(now);
        let soon = state.model.needs_step().then(|| now + TICK);
        let due = earliest(earliest(timers, soon), state.model.link_deadline());
        let is_asleep = idle && state.model.links_mut().all(Link::sleep);
        state.due = if is_asleep { due } else { Some(now) };
        state.due
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.shared.wake.as_fd());
        if self.watches_link {
            self.shared.links.iter().for_each(|link| watch.readable(link.as_fd()));
        }
    }
}
