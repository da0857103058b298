//! What a thread does when it has polled and found nothing: spin, yield, nap, or go to sleep.
//!
//! Spinning is quickest while the thread has its core to itself. A yield suits a peer on the same
//! core, but hands anybody else a whole time slice. So a thread whose yields have lost it slices
//! counts its core as *contended* for a while. It then never yields, and spins only as long as that
//! has lately paid.
//!
//! A *nap* is a short sleep on the software adapters that the thread has been running by its polls.
//! A packet wakes the thread itself, where an armed CQ first takes a wake-up of the adapter's task.

use std::cell::{Cell, RefCell};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use crate::crowding::allow_core_changes;
use crate::crowding::{Crowding, change_core, may_change_cores};
use crate::{Runtime, Watch};

/// On a free core: several times what a wake-up costs.
const SPIN: Duration = Duration::from_micros(200);
/// A spin yields so often, however slow its turns are. Only a yield shows contention.
const YIELD_INTERVAL: Duration = Duration::from_micros(16);
/// The least and the most on a contended one.
const CONTENDED_SPINS: [Duration; 2] = [Duration::from_nanos(250), Duration::from_micros(16)];
/// After so many spins in vain the longest is tried, since two threads that nap keep each other slow.
const FAILURES_PER_TRIAL: u32 = 256;
/// A yield that takes this long has lost a time slice.
const SLICE: Duration = Duration::from_micros(500);
/// Two such yields within this time show contention. One may be the machine's hiccup.
const SLICES_WITHIN: Duration = Duration::from_millis(20);
/// For how long that is then assumed, at first and at most. Each new test loses a slice.
const HOLDS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// How long a loop naps before it sleeps properly: longer than others' slices hold up its peer.
const NAPS_LAST: Duration = Duration::from_millis(5);
/// A loop that is woken so often for nothing leaves the adapter to its task.
const MOST_NAPS: u32 = 16;
/// A loop that takes longer between two calls of [`give_way`] has other things to do.
const TIGHT_LOOP: Duration = Duration::from_micros(16);
/// A device ends each nap within this time.
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// So a nap has only this distant timer. A near one costs a virtual machine more than the wake-up.
const BACKSTOP: Duration = Duration::from_millis(100);

/// A device that works in the polls of its callers.
pub trait Polled: Send + Sync {
    /// Prepares for the caller to sleep. `seen` counts the device's work, as of the thread's last
    /// call: if there has been more, the caller has yet to look at its results.
    fn begin_nap(&self, seen: &mut u32) -> Nap;

    /// What becomes readable when there is work, when another thread has done some, and at the
    /// latest after 2 ms.
    fn descriptors(&self) -> [BorrowedFd<'_>; 2];

    /// Follows each [`Nap::Ready`].
    fn end_nap(&self);
}

/// A device's answer to a caller that wants to nap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nap {
    /// It may.
    Ready,
    /// It should poll once more.
    PollFirst,
    /// Another thread is napping.
    Taken,
}

thread_local! {
    static CORE: RefCell<Core> = const { RefCell::new(Core::new()) };
    /// The devices that this thread polls.
    static DEVICES: RefCell<Vec<Device>> = const { RefCell::new(Vec::new()) };
    /// The address of the one that it polled last, until its next nap.
    static LATEST: Cell<usize> = const { Cell::new(0) };
}

struct Device {
    device: Weak<dyn Polled>,
    seen: u32,
    was_polled: bool,
}

/// What a thread knows of its core.
struct Core {
    /// When a yield last lost a slice.
    lost_slice: Option<Instant>,
    contended_until: Option<Instant>,
    hold: Duration,
    /// How long to spin while it is contended.
    spin: Duration,
    failures: u32,
    /// Whether the latest spin has run out.
    has_failed: bool,
    /// When a [`Polling`] last had its turn. While one does, bare polls leave the napping to it.
    paced_at: Option<Instant>,
    /// Whether the thread waits for something that no nap could watch.
    never_naps: bool,
    crowding: Crowding,
}

impl Core {
    const fn new() -> Self {
        Self {
            lost_slice: None,
            contended_until: None,
            hold: HOLDS[0],
            spin: CONTENDED_SPINS[1],
            failures: 0,
            has_failed: false,
            paced_at: None,
            never_naps: false,
            crowding: Crowding::new(),
        }
    }

    fn is_contended(&self, now: Instant) -> bool {
        self.contended_until.is_some_and(|until| now < until)
    }

    fn note_yield(&mut self, start: Instant, end: Instant) {
        self.crowding.note_yield(start, end);
        if end - start < SLICE || self.never_naps {
            return;
        }
        let is_recent =
            |then: Option<Instant>| then.is_some_and(|then| start < then + SLICES_WITHIN);
        if is_recent(self.contended_until) {
            self.hold = HOLDS[1].min(2 * self.hold);
        } else if is_recent(self.lost_slice.replace(end)) {
            self.hold = HOLDS[0];
        } else {
            return;
        }
        self.contended_until = Some(end + self.hold);
    }

    /// How long a spin that starts now may last.
    fn start_spin(&mut self, now: Instant) -> Duration {
        let has_failed = std::mem::take(&mut self.has_failed);
        if !self.is_contended(now) {
            return SPIN;
        }
        self.failures += u32::from(has_failed);
        self.spin = match has_failed {
            true if self.failures.is_multiple_of(FAILURES_PER_TRIAL) => CONTENDED_SPINS[1],
            true => CONTENDED_SPINS[0].max(self.spin / 2),
            false => CONTENDED_SPINS[1].min(self.spin + self.spin / 4),
        };
        self.spin
    }
}

/// Paces a loop that polls, from its first turn in vain until it finds something.
#[derive(Debug, Default)]
pub struct Polling {
    /// When the spinning ends.
    spins_until: Option<Instant>,
    yields_at: Option<Instant>,
    naps: u32,
}

impl Polling {
    /// Whether to poll again at once. In virtual time that never pays.
    pub fn spins(&mut self, runtime: &Runtime, now: Instant) -> bool {
        if runtime.is_virtual() {
            return false;
        }
        let spins = CORE.with_borrow_mut(|core| {
            core.paced_at = Some(now);
            let until = *self.spins_until.get_or_insert_with(|| now + core.start_spin(now));
            core.has_failed = now >= until;
            !core.has_failed
        });
        if spins && now >= *self.yields_at.get_or_insert(now + YIELD_INTERVAL) {
            yield_core();
            self.yields_at = None;
        }
        spins
    }

    /// Naps until there may be something to poll, `others` can be read, or `deadline`. With `false`
    /// the loop should arm its queues and sleep instead.
    pub fn naps(
        &mut self,
        runtime: &Runtime,
        others: &[BorrowedFd<'_>],
        deadline: Option<Instant>,
    ) -> bool {
        if runtime.is_virtual() {
            return false;
        }
        let now = Instant::now();
        let end = *self.spins_until.get_or_insert(now) + NAPS_LAST;
        self.naps += 1;
        let near = deadline.filter(|&deadline| deadline < now + LONGEST_NAP);
        let has_napped =
            now < end && self.naps <= MOST_NAPS && nap(others, near.unwrap_or(now + BACKSTOP));
        CORE.with_borrow_mut(|core| core.paced_at = Some(Instant::now()));
        has_napped
    }
}

/// Naps on the devices that this thread has polled since its last nap. `false` if it cannot.
fn nap(others: &[BorrowedFd<'_>], deadline: Instant) -> bool {
    LATEST.set(0);
    let mut answer = None;
    let mut ready = Vec::new();
    // A thread that is ending naps no more.
    _ = DEVICES.try_with(|devices| {
        devices.borrow_mut().retain_mut(|Device { device, seen, was_polled }| {
            let Some(device) = device.upgrade().filter(|_| std::mem::take(was_polled)) else {
                return false;
            };
            let nap = device.begin_nap(seen);
            answer = answer.max(Some(nap));
            ready.extend((nap == Nap::Ready).then_some(device));
            true
        });
    });
    if answer == Some(Nap::Ready) {
        let mut watch = Watch::default();
        let own = ready.iter().flat_map(|device| device.descriptors());
        own.chain(others.iter().copied()).for_each(|fd| watch.readable(fd));
        watch.wait(Some(deadline));
    }
    ready.iter().for_each(|device| device.end_nap());
    answer.is_some_and(|answer| answer != Nap::Taken)
}

/// Notes that this thread runs `device` by its polls.
#[inline(always)]
pub fn note_poll<T: Polled + 'static>(device: &Arc<T>) {
    if LATEST.get() != Arc::as_ptr(device).addr() {
        add_device(Arc::downgrade(device) as _);
    }
}

#[cold]
fn add_device(device: Weak<dyn Polled>) {
    LATEST.set(device.as_ptr().addr());
    _ = DEVICES.try_with(|devices| {
        let devices = &mut *devices.borrow_mut();
        match devices.iter_mut().find(|known| known.device.ptr_eq(&device)) {
            Some(known) => known.was_polled = true,
            None => {
                devices.retain(|known| known.device.strong_count() > 0);
                devices.push(Device { device, seen: 0, was_polled: true });
            }
        }
    });
}

/// Lets others have the core, unless that would cost a time slice. Says whether it did.
pub(crate) fn yield_core() -> bool {
    let start = Instant::now();
    if CORE.with_borrow(|core| core.is_contended(start)) {
        return false;
    }
    std::thread::yield_now();
    CORE.with_borrow_mut(|core| core.note_yield(start, Instant::now()));
    true
}

/// Gives way after a few polls in vain, whoever made them. Says whether that was by a yield.
///
/// On a contended core it paces a loop that does nothing but poll, unless that paces itself.
/// `has_found_work` says that a poll has done so since the last call.
pub fn give_way(has_found_work: bool) -> bool {
    thread_local! {
        static BARE_LOOP: RefCell<(Polling, Option<Instant>)> = RefCell::default();
    }
    if yield_core() {
        return true;
    }
    let now = Instant::now();
    if CORE.with_borrow(|core| core.paced_at.is_some_and(|then| now < then + SLICE)) {
        return false;
    }
    BARE_LOOP.with_borrow_mut(|(polling, last_call)| {
        if has_found_work || last_call.is_none_or(|then| now >= then + TIGHT_LOOP) {
            *polling = Polling::default();
        }
        if !polling.spins(&Runtime::system(), now) && !nap(&[], now + BACKSTOP) {
            std::thread::yield_now();
        }
        *last_call = Some(Instant::now());
    });
    CORE.with_borrow_mut(|core| core.paced_at = None);
    false
}

/// Moves this thread to another core if its yields have lately gone to a busy one, the program
/// [allows](allow_core_changes) that, and it `would_gain`.
///
/// It is for a server's own thread, whose clients may run on the same machine.
pub fn leave_crowded_core(would_gain: impl FnOnce() -> bool) {
    let is_crowded = CORE.with_borrow_mut(|core| core.crowding.take_verdict());
    if is_crowded && may_change_cores() && would_gain() {
        change_core();
    }
}

/// Makes this thread yield whatever that costs, since no nap could watch what it waits for.
pub fn never_nap() {
    CORE.with_borrow_mut(|core| core.never_naps = true);
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::Mutex;

    use super::*;
    use crate::Signal;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn two_lost_slices_show_contention_which_is_assumed_for_longer_each_time() {
        let (mut core, start) = (Core::new(), Instant::now());
        let at = |ms: u32| start + ms * MS;
        core.note_yield(at(0), at(3));
        core.note_yield(at(4), at(4));
        core.note_yield(at(100), at(103));
        assert!(!core.is_contended(at(103)));
        core.note_yield(at(104), at(107));
        assert!(core.is_contended(at(126)) && !core.is_contended(at(127)));
        core.note_yield(at(127), at(130));
        assert!(core.is_contended(at(169)) && !core.is_contended(at(170)));
        core.note_yield(at(500), at(503));
        assert!(!core.is_contended(at(503)));
    }

    #[test]
    fn a_contended_thread_spins_as_long_as_pays_and_now_and_then_tries_the_longest() {
        let (mut core, now) = (Core::new(), Instant::now());
        assert_eq!(core.start_spin(now), SPIN);
        core.contended_until = Some(now + MS);
        let mut after = |has_failed| {
            core.has_failed = has_failed;
            core.start_spin(now)
        };
        let spins = Vec::from_iter((0..FAILURES_PER_TRIAL).map(|_| after(true)));
        assert_eq!(spins[spins.len() - 2..], CONTENDED_SPINS);
        assert!(after(true) < CONTENDED_SPINS[1]);
        assert_eq!((0..9).map(|_| after(false)).last(), Some(CONTENDED_SPINS[1]));
    }

    /// Has work at once, and notes what it is asked.
    struct Busy(Nap, Signal, Mutex<String>);

    impl Polled for Busy {
        fn begin_nap(&self, _: &mut u32) -> Nap {
            self.2.lock().unwrap().push('(');
            self.1.raise();
            self.0
        }

        fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
            [self.1.as_fd(); 2]
        }

        fn end_nap(&self) {
            self.2.lock().unwrap().push(')');
        }
    }

    #[test]
    fn a_nap_is_on_all_the_devices_that_were_polled_since_the_last_or_on_none() {
        let device = |nap| Arc::new(Busy(nap, Signal::new().unwrap(), Mutex::default()));
        let [a, b, taken] = [Nap::Ready, Nap::Ready, Nap::Taken].map(device);
        let naps_after = |polled: &[&Arc<Busy>]| {
            polled.iter().for_each(|device| note_poll(device));
            Polling::default().naps(&Runtime::system(), &[], None)
        };
        assert!(!naps_after(&[]));
        assert!(naps_after(&[&a, &b, &a]));
        assert!(naps_after(&[&a]));
        assert!(!naps_after(&[&b, &taken]));
        assert_eq!([a, b, taken].map(|it| it.2.lock().unwrap().clone()), ["()()", "()()", "("]);
    }

    #[test]
    fn a_thread_that_is_ending_does_not_nap() {
        struct NapsOnDrop(Arc<Busy>);
        impl Drop for NapsOnDrop {
            fn drop(&mut self) {
                note_poll(&self.0);
                let has_napped = Polling::default().naps(&Runtime::system(), &[], None);
                *self.0.2.lock().unwrap() = format!("{has_napped}");
            }
        }
        thread_local!(static FIRST: RefCell<Option<NapsOnDrop>> = const { RefCell::new(None) });
        let device = Arc::new(Busy(Nap::Ready, Signal::new().unwrap(), Mutex::default()));
        let polled = Arc::clone(&device);
        let thread = std::thread::spawn(move || {
            FIRST.set(Some(NapsOnDrop(Arc::clone(&polled))));
            note_poll(&polled);
        });
        thread.join().unwrap();
        assert_eq!(*device.2.lock().unwrap(), "false");
    }

    #[test]
    fn a_bare_loop_naps_only_if_it_does_nothing_else() {
        let device = Arc::new(Busy(Nap::Ready, Signal::new().unwrap(), Mutex::default()));
        CORE.with_borrow_mut(|core| core.contended_until = Some(Instant::now() + 600_000 * MS));
        let has_napped = || {
            note_poll(&device);
            assert!(!give_way(false));
            !device.2.lock().unwrap().is_empty()
        };
        assert!(!(0..20).inspect(|_| std::thread::sleep(TIGHT_LOOP)).any(|_| has_napped()));
        assert!((0..1_000_000).any(|_| has_napped()));
    }

    #[test]
    fn a_loop_that_is_woken_for_nothing_stops_napping() {
        let device = Arc::new(Busy(Nap::Ready, Signal::new().unwrap(), Mutex::default()));
        let mut polling = Polling::default();
        let naps = (0..1000).take_while(|_| {
            note_poll(&device);
            polling.naps(&Runtime::system(), &[], None)
        });
        assert!((1..=MOST_NAPS as usize).contains(&naps.count()));
    }
}
