//! Doorbells, for an adapter that has no registers to map.
//!
//! The library that `ferrib run` preloads compiles this file too, so it uses only `std` and libc.

use std::cell::Cell;
use std::ffi::{c_int, c_long};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// A thread yields or sleeps after so many empty polls. That doubles while its sleeps are in vain,
/// so one that has other things to look at is slowed less and less.
const FEWEST_POLLS: u32 = 4;
const MOST_POLLS: u32 = 4096;
/// The longest that a thread sleeps for a completion, before it polls again.
pub const WAIT: Duration = Duration::from_micros(200);

/// A set of handles. Those that are equal modulo [`Marks::LEN`] share a bit.
#[repr(C, align(64))]
pub struct Marks(pub [AtomicU64; 8]);

impl Marks {
    /// The number of bits.
    pub const LEN: u32 = 512;

    /// The word and the bit of `handle`.
    #[inline]
    pub fn place(&self, handle: u32) -> (&AtomicU64, u64) {
        (&self.0[(handle % Self::LEN / 64) as usize], 1 << (handle % 64))
    }
}

/// How a program's doorbells reach an adapter that has no registers to map.
///
/// A store to memory wakes nobody, and the next one overwrites it. So the program marks the queue
/// here, and the owner's relay rings the doorbell that the queue's record describes.
///
/// A thread that polls in vain needs the relay to run, perhaps on its own core. Yielding to each
/// other is ten times as quick as sleeping and waking, but hands a whole time slice to anyone else
/// who wants the core. So both yield until that happens twice running, and then sleep for a while.
#[repr(C)]
pub struct Doorbells {
    /// The QPs with new sends, and the CQs that were armed.
    pub rung: Marks,
    /// The CQs that threads have found empty.
    pub awaited: Marks,
    /// A futex. The relay sleeps while it is 1, and whoever clears it wakes the relay.
    pub relay_sleeps: AtomicU32,
    /// How many threads are sleeping on `completions`. The relay runs the adapter meanwhile.
    pub waiters: AtomicU32,
    /// The value of `completions` that the latest of them has seen. With another they are waking.
    pub seen: AtomicU32,
    /// A futex that the relay moves on when an awaited CQ has a completion.
    pub completions: AtomicU32,
    /// By [`now`], when a thread last began to sleep.
    pub waited_at: AtomicU64,
    /// When one last yielded to the relay, or 0 if one has armed a CQ since.
    pub yielded_at: AtomicU64,
    /// When a yield last came back late, and until when nobody is to yield.
    delayed_at: AtomicU64,
    sleep_until: AtomicU64,
}

thread_local! {
    /// This thread's empty polls since it last gave way, and how many it makes before it does.
    static POLLS: Cell<(u32, u32)> = const { Cell::new((0, FEWEST_POLLS)) };
}

/// Notes that a poll of this thread has found something.
#[inline]
pub fn note_completion() {
    POLLS.set((0, FEWEST_POLLS));
}

impl Doorbells {
    /// Where they lie in the page that stands for a doorbell page. No register is there.
    pub const OFFSET: usize = 0x400;

    /// Those in `page`.
    ///
    /// # Safety
    ///
    /// It must be the start of a page that stays mapped, and writable, while the result is used.
    pub unsafe fn in_page<'a>(page: *const u8) -> &'a Self {
        // SAFETY: they lie in the page, aligned, and are atomics for which any bytes will do.
        unsafe { &*page.add(Self::OFFSET).cast() }
    }

    /// Has the relay ring the doorbell of the queue `handle`.
    #[inline]
    pub fn ring(&self, handle: u32) {
        let (word, bit) = self.rung.place(handle);
        word.fetch_or(bit, SeqCst);
        self.wake_relay();
    }

    /// Notes that a thread has armed a CQ. It is about to sleep, so the relay need not stay for it.
    #[inline]
    pub fn note_arming(&self) {
        self.yielded_at.store(0, SeqCst);
    }

    /// Notes that a poll, perhaps of a CQ, has found nothing. After enough of those it lets the
    /// adapter have this core.
    #[inline]
    pub fn note_empty_poll(&self, cq: Option<u32>) {
        let seen = self.completions.load(SeqCst);
        if let Some((word, bit)) = cq.map(|handle| self.awaited.place(handle))
            && word.load(SeqCst) & bit == 0
        {
            word.fetch_or(bit, SeqCst);
        }
        let (polls, limit) = POLLS.get();
        if polls + 1 < limit {
            return POLLS.set((polls + 1, limit));
        }
        let was_in_vain = self.give_way(seen);
        POLLS.set((0, if was_in_vain { MOST_POLLS.min(2 * limit) } else { FEWEST_POLLS }));
    }

    /// Yields or sleeps, and returns whether it has slept in vain.
    fn give_way(&self, seen: u32) -> bool {
        let start = now();
        if self.may_yield(start) {
            self.yielded_at.store(start, SeqCst);
            self.wake_relay();
            std::thread::yield_now();
            self.note_turn(start, now());
            return false;
        }
        self.waited_at.store(start, SeqCst);
        self.seen.store(seen, SeqCst);
        self.waiters.fetch_add(1, SeqCst);
        self.wake_relay();
        futex_wait(&self.completions, seen, WAIT);
        self.waiters.fetch_sub(1, SeqCst);
        self.completions.load(SeqCst) == seen
    }

    /// Wakes the relay, if it sleeps.
    #[inline]
    pub fn wake_relay(&self) {
        if self.relay_sleeps.load(SeqCst) != 0 && self.relay_sleeps.swap(0, SeqCst) != 0 {
            futex_wake(&self.relay_sleeps);
        }
    }

    /// Whether threads are to yield, rather than sleep.
    #[inline]
    pub fn may_yield(&self, now: u64) -> bool {
        now >= self.sleep_until.load(Relaxed)
    }

    /// Notes that a thread which may have yielded at `start` ran again at `end`.
    #[inline]
    pub fn note_turn(&self, start: u64, end: u64) {
        const LATE: u64 = Duration::from_micros(500).as_nanos() as u64;
        const SLEEPING: u64 = Duration::from_millis(100).as_nanos() as u64;
        if end.saturating_sub(start) > LATE {
            let pause = start.checked_sub(self.delayed_at.swap(end, Relaxed));
            if pause.is_some_and(|pause| pause < LATE) {
                self.sleep_until.store(end + SLEEPING, Relaxed);
            }
        }
    }
}

/// Nanoseconds of a clock that all processes share.
#[inline]
pub fn now() -> u64 {
    unsafe extern "C" {
        safe fn clock_gettime(clock: i32, seconds_and_nanoseconds: &mut [u64; 2]) -> i32;
    }
    const CLOCK_MONOTONIC: i32 = 1;
    let mut time = [0; 2];
    clock_gettime(CLOCK_MONOTONIC, &mut time);
    time[0] * 1_000_000_000 + time[1]
}

const SYS_FUTEX: c_long = if cfg!(target_arch = "x86_64") { 202 } else { 98 };
const FUTEX_WAIT: c_int = 0;
const FUTEX_WAKE: c_int = 1;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

/// Sleeps while `word` holds `value`, for at most `timeout`. Other processes can wake it.
pub fn futex_wait(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout = [timeout.as_secs() as c_long, timeout.subsec_nanos().into()];
    // SAFETY: the kernel reads the word and a `timespec`.
    unsafe { syscall(SYS_FUTEX, word, FUTEX_WAIT, value, &timeout) };
}

/// Wakes all that sleep on `word`.
pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the kernel uses only the word's address.
    unsafe { syscall(SYS_FUTEX, word, FUTEX_WAKE, c_int::MAX) };
}
