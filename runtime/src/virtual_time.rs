//! All tasks on one thread, in seeded order, under a clock that jumps.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Task, Watch};
use crate::lock;

/// What a look at the clock costs, so that a loop which polls until a deadline reaches it.
const TICK: Duration = Duration::from_micros(1);

thread_local! {
    /// The futures that run this thread's schedulers, while those have nothing to do.
    pub(super) static IDLE: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
}

/// Says that a task may have become ready, or due sooner. Whoever makes a task's descriptor
/// readable calls this, since no executor watches descriptors in virtual time.
pub fn note_activity() {
    IDLE.try_with(RefCell::take).unwrap_or_default().into_iter().for_each(Waker::wake);
}

pub(super) struct Scheduler {
    /// Never zero.
    pub(super) id: u64,
    state: Mutex<State>,
}

struct State {
    now: Instant,
    random: fastrand::Rng,
    next_id: u64,
    /// Counts the times that a task or the caller has run, and so may have made a descriptor ready.
    turns: u64,
    entries: BTreeMap<u64, Entry>,
    #[cfg(feature = "tokio")]
    executor: Option<crate::asynchronous::Executor>,
}

impl State {
    /// The time after `tick`, and after what has passed on the executor's clock.
    fn now_after(&mut self, tick: Duration) -> Instant {
        self.now += tick;
        #[cfg(feature = "tokio")]
        if let Some(executor) = &mut self.executor {
            self.now += executor.follow(tick);
        }
        self.now
    }

    fn next_due(&self, hardware_only: bool) -> Option<Instant> {
        let waiting = self.entries.values().filter(|entry| entry.may_run(hardware_only));
        waiting.filter_map(|entry| entry.due).min()
    }
}

struct Entry {
    /// Absent while the task is in a step further up the stack.
    task: Option<Box<dyn Task>>,
    due: Option<Instant>,
    /// The turn after which none of its descriptors was ready.
    unready_after: Option<u64>,
    hardware: bool,
}

impl Entry {
    fn may_run(&self, hardware_only: bool) -> bool {
        self.task.is_some() && (self.hardware || !hardware_only)
    }
}

/// Removes its task when dropped.
pub(super) struct Registration {
    scheduler: Arc<Scheduler>,
    id: u64,
}

impl Scheduler {
    pub(super) fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let state = Mutex::new(State {
            now: Instant::now(),
            random,
            next_id: 0,
            turns: 0,
            entries: BTreeMap::new(),
            #[cfg(feature = "tokio")]
            executor: None,
        });
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), state }
    }

    pub(super) fn now(&self) -> Instant {
        lock(&self.state).now_after(TICK)
    }

    pub(super) fn random(&self) -> u64 {
        lock(&self.state).random.u64(..)
    }

    pub(super) fn add(self: &Arc<Self>, task: Box<dyn Task>, hardware: bool) -> Registration {
        note_activity();
        let mut state = lock(&self.state);
        let id = state.next_id;
        let due = Some(state.now);
        state.next_id += 1;
        state.entries.insert(id, Entry { task: Some(task), due, unready_after: None, hardware });
        Registration { scheduler: Arc::clone(self), id }
    }

    /// Runs tasks until `watch` is ready (`true`) or the clock reaches `deadline`.
    pub(super) fn wait(
        &self,
        watch: &mut Watch<'_>,
        deadline: Instant,
        hardware_only: bool,
    ) -> bool {
        lock(&self.state).turns += 1;
        while !watch.is_ready() {
            if !self.step_ready_tasks(hardware_only) {
                let mut state = lock(&self.state);
                let next = state.next_due(hardware_only).map_or(deadline, |due| due.min(deadline));
                state.now = state.now_after(Duration::ZERO).max(next);
            }
            if self.now() >= deadline {
                return watch.is_ready();
            }
        }
        true
    }

    /// Steps each task that is due or has a ready descriptor, and says whether there was one.
    pub(super) fn round(&self) -> bool {
        lock(&self.state).turns += 1;
        self.step_ready_tasks(false)
    }

    fn step_ready_tasks(&self, hardware_only: bool) -> bool {
        let ids = {
            let mut state = lock(&self.state);
            let runnable = state.entries.iter().filter(|(_, entry)| entry.may_run(hardware_only));
            let mut ids: Vec<u64> = runnable.map(|(id, _)| *id).collect();
            state.random.shuffle(&mut ids);
            ids
        };
        ids.into_iter().filter(|id| self.step_if_ready(*id)).count() > 0
    }

    /// No lock is held while the task's code runs, since that code uses the runtime too.
    fn step_if_ready(&self, id: u64) -> bool {
        let (mut task, mut due, is_due, turn) = {
            let mut state = lock(&self.state);
            let (now, turn) = (state.now_after(Duration::ZERO), state.turns);
            let Some(entry) = state.entries.get_mut(&id) else { return false };
            let is_due = entry.due.is_some_and(|due| due <= now);
            let may_be_ready = is_due || entry.unready_after != Some(turn);
            let Some(task) = entry.task.take_if(|_| may_be_ready) else { return false };
            (task, entry.due, is_due, turn)
        };
        let ready = is_due || {
            let mut watch = Watch::default();
            task.watch(&mut watch);
            watch.is_ready()
        };
        if ready {
            due = task.step(self.now());
            note_activity();
        }
        let mut state = lock(&self.state);
        state.turns += u64::from(ready);
        if let Some(entry) = state.entries.get_mut(&id) {
            entry.task = Some(task);
            entry.due = due;
            entry.unready_after = (!ready).then_some(turn);
        }
        ready
    }
}

#[cfg(feature = "tokio")]
impl Scheduler {
    /// Changes or looks at what runs the tasks for an executor.
    pub(super) fn with_executor<T>(
        &self,
        access: impl FnOnce(&mut Option<crate::asynchronous::Executor>) -> T,
    ) -> T {
        access(&mut lock(&self.state).executor)
    }

    /// How long it is until a task is due.
    pub(super) fn idle_time(&self) -> Option<Duration> {
        let mut state = lock(&self.state);
        let now = state.now_after(Duration::ZERO);
        Some(state.next_due(false)?.saturating_duration_since(now))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let entry = lock(&self.scheduler.state).entries.remove(&self.id);
        // Outside the lock: a task may own other tasks' handles.
        drop(entry);
    }
}
