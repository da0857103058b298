//! The clock, randomness and threads, real or virtual.
//!
//! Everything in ferrib that runs by itself is a task, and everything that waits does so through
//! a [`Runtime`]. [`Runtime::system`] gives each task a sleeping thread.
//! [`Runtime::virtual_time`] runs them all on the waiting caller's thread, so a test takes no
//! longer than its work and a seed replays it.
//!
//! ```
//! use std::time::Duration;
//! use ferrib_runtime::Runtime;
//!
//! let runtime = Runtime::virtual_time(7);
//! let start = runtime.now();
//! runtime.sleep(Duration::from_secs(3600)); // returns at once
//! assert!(runtime.now() - start >= Duration::from_secs(3600));
//! ```

#[cfg(feature = "tokio")]
mod asynchronous;
mod cancel;
mod crowding;
#[doc(hidden)]
pub mod polling;
mod signal;
mod system;
mod task;
mod virtual_time;
mod watch;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

pub use signal::Signal;
use virtual_time::Scheduler;
// For ferrib's other crates.
#[doc(hidden)]
pub use {
    cancel::{Cancellation, cancellation_point},
    task::{Panicked, Task, TaskHandle, earliest},
    virtual_time::note_activity,
    watch::Watch,
};

/// Where time, randomness and concurrency come from. Clones share them.
#[derive(Clone, Default)]
pub struct Runtime(Option<Arc<Scheduler>>);

impl Runtime {
    /// The system's clock, and a thread for each task.
    pub fn system() -> Self {
        Self(None)
    }

    /// A clock that jumps to the next deadline, and tasks that run while the caller waits.
    ///
    /// Used from one thread, the same seed and the same calls give the same run. Futures need
    /// tokio's clock to be paused, and the two clocks then move together.
    pub fn virtual_time(seed: u64) -> Self {
        Self(Some(Arc::new(Scheduler::new(seed))))
    }

    /// Whether the clock is virtual.
    #[inline]
    pub fn is_virtual(&self) -> bool {
        self.0.is_some()
    }

    /// The time.
    #[inline]
    pub fn now(&self) -> Instant {
        match &self.0 {
            None => Instant::now(),
            Some(scheduler) => scheduler.now(),
        }
    }

    /// The time after `timeout`. One too long to count, such as `Duration::MAX`, is cut to decades.
    pub fn deadline(&self, timeout: Duration) -> Instant {
        self.now() + timeout.min(Duration::from_secs(1 << 30))
    }

    /// Waits until a descriptor is readable (`true`) or the deadline has passed (`false`).
    ///
    /// In virtual time other tasks run inside this call, so hold no lock that they need.
    pub fn wait(&self, readable: &[BorrowedFd<'_>], deadline: Instant) -> bool {
        let mut watch = Watch::default();
        readable.iter().for_each(|fd| watch.readable(*fd));
        match &self.0 {
            None => cancel::wait(watch, deadline),
            Some(scheduler) => scheduler.wait(&mut watch, deadline, false),
        }
    }

    /// Lets time pass, and tasks run.
    pub fn sleep(&self, duration: Duration) {
        self.wait(&[], self.deadline(duration));
    }

    /// A random name that no other program will have. In virtual time it comes from the seed.
    pub fn unique_id(&self) -> io::Result<u128> {
        if let Some(scheduler) = &self.0 {
            return Ok(u128::from(scheduler.random()) << 64 | u128::from(scheduler.random()));
        }
        let mut bytes = [0; 16];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
        Ok(u128::from_ne_bytes(bytes))
    }

    /// One turn of a polling loop: a hint to the CPU, or in virtual time a step for ready tasks.
    #[inline]
    pub fn relax(&self) {
        match &self.0 {
            None => std::hint::spin_loop(),
            Some(scheduler) => _ = scheduler.round(),
        }
    }
}

/// For ferrib's other crates.
#[doc(hidden)]
impl Runtime {
    /// A random number, not fit for secrets.
    pub fn random(&self) -> u64 {
        match &self.0 {
            None => fastrand::u64(..),
            Some(scheduler) => scheduler.random(),
        }
    }

    /// What tells this clock from others, whose instants cannot be compared with its own.
    pub fn clock_id(&self) -> u64 {
        self.0.as_ref().map_or(0, |scheduler| scheduler.id)
    }

    /// Starts a task. Its first step comes at once.
    pub fn spawn(&self, name: &str, task: impl Task) -> io::Result<TaskHandle> {
        self.start(name, Box::new(task), false)
    }

    /// Starts a task that stands for hardware, and so also runs during [`pause`](Self::pause).
    pub fn spawn_hardware(&self, name: &str, task: impl Task) -> io::Result<TaskHandle> {
        self.start(name, Box::new(task), true)
    }

    fn start(&self, name: &str, task: Box<dyn Task>, hardware: bool) -> io::Result<TaskHandle> {
        let panicked = Arc::default();
        let _stop_on_drop: Box<dyn Send + Sync> = match &self.0 {
            None => Box::new(system::Thread::spawn(name, task, Arc::clone(&panicked))?),
            Some(scheduler) => Box::new(scheduler.add(task, hardware)),
        };
        Ok(TaskHandle { _stop_on_drop, panicked })
    }

    /// Waits for hardware alone, so it may be called under a lock and from a task's step.
    ///
    /// A zero duration merely gives up the CPU, unless that would cost a time slice.
    pub fn pause(&self, duration: Duration) {
        match &self.0 {
            None if duration.is_zero() => _ = polling::yield_core(),
            None => std::thread::sleep(duration),
            Some(scheduler) => {
                scheduler.wait(&mut Watch::default(), self.deadline(duration), true);
            }
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Runtime(virtual time)" } else { "Runtime(system)" })
    }
}

/// Locks a mutex whose data stays consistent even if a holder panicked.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::Mutex;

    use super::*;

    /// Passes a signal on after a delay, and notes that it did.
    struct Relay {
        name: u8,
        input: Arc<Signal>,
        output: Arc<Signal>,
        due: Option<Instant>,
        log: Arc<Mutex<Vec<u8>>>,
    }

    impl Task for Relay {
        fn step(&mut self, now: Instant) -> Option<Instant> {
            self.log.lock().unwrap().push(self.name);
            if self.input.clear() {
                self.due = Some(now + Duration::from_millis(2));
            }
            if self.due.take_if(|due| *due <= now).is_some() {
                self.output.raise();
            }
            self.due
        }

        fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
            watch.readable(self.input.as_fd());
        }
    }

    fn relay_through_eight_tasks(runtime: &Runtime) -> Vec<u8> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let signals: Vec<_> = (0..9).map(|_| Arc::new(Signal::new().unwrap())).collect();
        let relays = signals.windows(2).zip(0..).map(|(pair, name)| {
            let (input, output) = (pair[0].clone(), pair[1].clone());
            runtime.spawn("relay", Relay { name, input, output, due: None, log: log.clone() })
        });
        let handles: Vec<_> = relays.map(Result::unwrap).collect();
        let start = runtime.now();
        signals[0].raise();
        assert!(runtime.wait(&[signals[8].as_fd()], runtime.deadline(Duration::from_secs(60))));
        assert!(runtime.now() - start >= Duration::from_millis(16));
        drop(handles);
        Arc::into_inner(log).expect("stopped tasks are dropped").into_inner().unwrap()
    }

    #[test]
    fn threads_wake_on_descriptors_and_deadlines() {
        assert!(relay_through_eight_tasks(&Runtime::system()).len() >= 16);
    }

    #[test]
    fn a_seed_fixes_the_order_of_steps() {
        let run = |seed| relay_through_eight_tasks(&Runtime::virtual_time(seed));
        assert_eq!(run(1), run(1));
        assert_ne!(run(1), run(2));
    }

    #[test]
    fn a_panic_on_a_tasks_thread_shows_in_its_handle() {
        struct Broken;
        impl Task for Broken {
            fn step(&mut self, _: Instant) -> Option<Instant> {
                panic!("step {}", std::hint::black_box(1))
            }
            fn watch<'a>(&'a self, _: &mut Watch<'a>) {}
        }
        let runtime = Runtime::system();
        let handle = runtime.spawn("broken", Broken).unwrap();
        let deadline = runtime.deadline(Duration::from_secs(60));
        while handle.check().is_ok() && runtime.now() < deadline {
            runtime.sleep(Duration::from_millis(1));
        }
        assert!(handle.check().unwrap_err().to_string().contains("broken panicked (step 1)"));
    }

    #[test]
    fn a_wait_ends_at_its_deadline() {
        for runtime in [Runtime::system(), Runtime::virtual_time(0)] {
            let (silent, deadline) =
                (Signal::new().unwrap(), runtime.deadline(Duration::from_millis(5)));
            assert!(!runtime.wait(&[silent.as_fd()], deadline));
            assert!(runtime.now() >= deadline);
        }
    }
}
