//! Completion queues.

mod attached;
mod handle;
mod qp_table;

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub(crate) use attached::AttachedQp;
use attached::Match;
use ferrib_hca::provider::{CompletionRing, MAX_MODERATION_PERIOD, SendIndex};
use ferrib_wire::Qpn;
pub use handle::CqHandle;
pub(crate) use handle::{CompletionChannel, Demand, Reservation, Waiter};
use handle::{DrainingQp, Notice};
use qp_table::QpTable;

use crate::runtime::polling::Polling;
use crate::{Clock, Completion, Device, Error, Result, WorkError};

/// A look at the clock costs as much as several polls.
const POLLS_PER_CLOCK_READ: u32 = 8;

/// Where the work requests of one or more QPs end.
///
/// Each queue reserves its depth here when it is built, so a CQ cannot overflow.
///
/// To sleep in an event loop, call [`arm`](Self::arm) whenever [`poll`](Self::poll) has returned
/// `None`, then wait for the descriptor to be readable.
pub struct CompletionQueue {
    ring: CompletionRing,
    qp_table: QpTable,
    /// Dropped QPs whose requests have not all been delivered.
    draining: VecDeque<DrainingQp>,
    /// What [`find_completion`](Self::find_completion) has found, until `poll` returns it.
    found: Option<Completion>,
    /// The timestamp of what the slow path found last.
    found_at: Option<u64>,
    channel: Arc<CompletionChannel>,
    handle: CqHandle,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, entries: u32, waiter: Waiter) -> Result<Self> {
        let handle = CqHandle::new(device, entries, waiter)?;
        // SAFETY: the CQ is new, and `handle` keeps it for as long as the ring.
        let ring = unsafe { handle.hardware().ring() };
        let channel = Arc::clone(handle.channel());
        Ok(Self {
            ring,
            qp_table: QpTable::new(1),
            draining: VecDeque::new(),
            found: None,
            found_at: None,
            channel,
            handle,
        })
    }

    /// A name for this queue that can go to other threads.
    pub fn handle(&self) -> &CqHandle {
        &self.handle
    }

    /// The next completion, if there is one. It does not wait for one.
    ///
    /// On a software adapter, a loop that polls in vain now and then lets others have its core.
    ///
    /// Each queue's requests complete in the order in which they were posted. Those of a QP that
    /// has been dropped, or of a device that has failed, complete with an error. If that is an
    /// invalidation, its key is first [revoked](crate::Exposed::revoke), which waits for firmware.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        loop {
            match self.ring.peek() {
                // The fast path: one request has succeeded.
                Some(entry) => {
                    if let Some(qp) = self.qp_table.in_place(entry.qpn())
                        && let Some(completion) = qp.complete_success(entry, &mut self.ring)
                    {
                        return Some(completion);
                    }
                }
                None if self.channel.attention.load(Ordering::Relaxed) => {}
                // On a software adapter this runs the adapter, which may write an entry.
                None if self.ring.progress() && self.ring.peek().is_some() => continue,
                None => return None,
            }
            self.find_completion();
            return self.found.take();
        }
    }

    /// Like [`poll`](Self::poll), with the time on the device's `clock` when the request ended.
    ///
    /// Sends that one entry reports together have its time. There is none for a request that
    /// failed, or if `clock` is another device's.
    pub fn poll_timestamped(&mut self, clock: &Clock) -> Option<(Completion, Option<Duration>)> {
        if self.ring.peek().is_none() {
            self.ring.progress();
        }
        self.found_at = None;
        self.find_completion();
        let ticks = self.found_at.filter(|_| clock.device() == self.handle.device());
        Some((self.found.take()?, ticks.map(|ticks| clock.time(ticks))))
    }

    /// Polls for whatever the fast path leaves: a displaced QP, an error, several requests at once.
    ///
    /// If it returned the completion, the fast path would have to build its own in memory too.
    #[inline(never)]
    fn find_completion(&mut self) {
        self.found = match self.next_completion() {
            Ok(None) if !self.channel.attention.load(Ordering::Relaxed) => None,
            Ok(Some(completion)) => Some(completion),
            // An unknown entry may belong to a new QP, whose notice has not been read.
            Ok(None) | Err(_) => self.poll_with_notices(),
        };
    }

    /// The next completion from the ring. An entry that ends several requests stays there until
    /// the last of them. `Err` has an unknown request that an entry names, which stays too.
    #[inline(always)]
    fn next_completion(&mut self) -> Result<Option<Completion>, (Qpn, SendIndex)> {
        while let Some(entry) = self.ring.peek() {
            let named = (entry.qpn(), entry.send_index());
            let qp = self.qp_table.find(entry.qpn()).ok_or(named)?;
            match qp.complete(entry, &mut self.ring, self.handle.device()) {
                Match::Completed(completion) => {
                    self.found_at = entry.ticks();
                    return Ok(Some(completion));
                }
                Match::Silent => {}
                Match::Unknown => return Err(named),
            }
        }
        Ok(None)
    }

    /// Polls when QPs have come or gone, or the device has failed.
    #[cold]
    #[inline(never)]
    fn poll_with_notices(&mut self) -> Option<Completion> {
        // Unlike a store, a swap also acquires what was done before the flag was set.
        self.channel.attention.swap(false, Ordering::SeqCst);
        let mut failed = self.handle.device().check().is_err();
        self.read_notices();
        self.ring.progress();
        // Whatever was stopped before this point has all its entries in the ring by now.
        let stopped = self.draining.len();
        let completion = self.next_completion_or_fail().unwrap_or_else(|()| {
            failed = true;
            None
        });
        let completion = completion.or_else(|| self.flush(stopped, failed));
        if failed || !self.draining.is_empty() {
            self.channel.attention.store(true, Ordering::Relaxed);
        }
        completion
    }

    /// The next completion from the ring. An entry that makes no sense ends the device.
    fn next_completion_or_fail(&mut self) -> Result<Option<Completion>, ()> {
        loop {
            let (qpn, index) = match self.next_completion() {
                Ok(completion) => return Ok(completion),
                Err(named) => named,
            };
            // A QP's notice comes before its first request, so with none the entry is wrong.
            if !self.read_notices() {
                self.handle.device().fail(format_args!(
                    "{:?} has a completion for request {index} of QP {qpn}, which is not outstanding",
                    self.handle
                ));
                // Empty the ring. After a flush, this entry could otherwise match another request.
                self.ring.discard();
                return Err(());
            }
        }
    }

    /// Brings the table of QPs up to date, and says whether there were any notices.
    fn read_notices(&mut self) -> bool {
        let notices = self.handle.take_notices(false);
        let any = !notices.is_empty();
        for notice in notices {
            match notice {
                Notice::Attached(qp) => self.qp_table.insert(qp),
                Notice::Detached(qpn) => self.qp_table.remove(qpn),
                Notice::Draining(qp) => self.draining.push_back(qp),
            }
        }
        any
    }

    /// Ends one request of the first `stopped` draining QPs, or if the device has `failed` of any.
    fn flush(&mut self, stopped: usize, failed: bool) -> Option<Completion> {
        for _ in 0..stopped {
            let qpn = self.draining.front()?.core.number();
            // SAFETY: a QP is reset, or its device stopped, before it is reported as draining.
            let flushed =
                self.qp_table.find(qpn).and_then(|it| unsafe { it.flush(WorkError::Flushed) });
            if flushed.is_some() {
                return flushed;
            }
            self.qp_table.remove(qpn);
            self.draining.pop_front();
        }
        let mut qps = self.qp_table.iter_mut().take_while(|_| failed);
        // SAFETY: a device's DMA is stopped before its failure is known.
        qps.find_map(|qp| unsafe { qp.flush(WorkError::DeviceFailed) })
    }

    /// The next completion. It polls for a moment, then sleeps.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`, or the device's failure once all
    /// requests have been delivered. A request that failed is a completion, not an error.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        let mut polling = Polling::default();
        let mut limit = None;
        loop {
            let runtime = self.handle.device().runtime();
            let polls =
                if runtime.is_virtual() || timeout.is_zero() { 1 } else { POLLS_PER_CLOCK_READ };
            for _ in 0..polls {
                if let Some(completion) = self.poll() {
                    return Ok(completion);
                }
                self.handle.device().runtime().relax();
            }
            let runtime = self.handle.device().runtime();
            let now = runtime.now();
            let deadline = *limit.get_or_insert_with(|| runtime.deadline(timeout));
            let polls_again = now < deadline
                && (polling.spins(runtime, now) || polling.naps(runtime, &[], Some(deadline)));
            if !polls_again {
                return self.sleep_until(deadline)?.ok_or_else(|| {
                    crate::timed_out(format_args!("a completion on {self:?}"), timeout)
                });
            }
        }
    }

    fn sleep_until(&mut self, deadline: Instant) -> Result<Option<Completion>> {
        let device = self.handle.device().clone();
        let runtime = device.runtime();
        loop {
            self.arm();
            let woken = runtime.wait(&[self.as_fd()], deadline);
            if let completion @ Some(_) = self.poll_with_notices() {
                return Ok(completion);
            }
            device.check()?;
            if !woken || runtime.now() >= deadline {
                return Ok(None);
            }
        }
    }

    /// The next completion. It polls for a moment, between the executor's other tasks, then sleeps.
    ///
    /// Dropping the future loses no completion.
    ///
    /// # Errors
    ///
    /// The device's failure once all requests have been delivered, or that of
    /// [`Runtime::readable`](crate::runtime::Runtime::readable).
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        // A queue that is never empty must not keep other tasks waiting.
        tokio::task::coop::consume_budget().await;
        if let Some(completion) = self.poll() {
            return Ok(completion);
        }
        let runtime = self.handle.device().runtime().clone();
        let mut polling = Polling::default();
        while polling.spins(&runtime, runtime.now()) {
            runtime.relax_async().await;
            if let Some(completion) = self.poll() {
                return Ok(completion);
            }
        }
        loop {
            self.arm();
            runtime.readable(self.as_fd()).await.map_err(crate::executor_error)?;
            if let Some(completion) = self.poll_with_notices() {
                return Ok(completion);
            }
            self.handle.device().check()?;
        }
    }

    /// Makes the descriptor readable once there may be something to poll, which may be at once.
    ///
    /// It stays readable until the next call, and always once the device has failed. No wake-up is
    /// lost, whenever the completion came.
    pub fn arm(&mut self) {
        self.request_event(false);
    }

    /// Like [`arm`](Self::arm), but of later completions only failures and
    /// [solicited](crate::SendRequest::solicited) messages count.
    pub fn arm_solicited(&mut self) {
        self.request_event(true);
    }

    /// Has the device put off a wake-up until there are `count` completions, for at most `period`.
    ///
    /// A busy sleeper then wakes less often. Polling is not affected. A zero `period` ends it, and
    /// with a zero `count` only the period counts.
    ///
    /// # Errors
    ///
    /// If `period` is over 4,095 µs, or the device has no
    /// [`cq_moderation`](crate::DeviceAttributes::cq_moderation).
    pub fn moderate(&self, count: u16, period: Duration) -> Result<()> {
        let microseconds = period.as_nanos().div_ceil(1000).try_into();
        let most = MAX_MODERATION_PERIOD;
        let microseconds = microseconds.ok().filter(|&it| it <= most).ok_or_else(|| {
            let problem = format_args!("the period is at most {most} µs, not {period:?}");
            Error::invalid(problem).during(format_args!("moderating {self:?}"))
        })?;
        self.handle.hardware().moderate(count, microseconds)
    }

    fn request_event(&mut self, solicited_only: bool) {
        let was_raised = self.channel.signal.clear();
        let taken = self.handle.hardware().take_events(was_raised);
        let events = self.channel.events.fetch_add(taken, Ordering::AcqRel).wrapping_add(taken);
        self.ring.arm(events, solicited_only);
        if self.channel.attention.load(Ordering::SeqCst) || self.ring.peek().is_some() {
            self.channel.signal.raise();
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.handle.take_notices(true);
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.signal.as_fd()
    }
}

impl std::os::fd::AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl AsRef<CqHandle> for CompletionQueue {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
