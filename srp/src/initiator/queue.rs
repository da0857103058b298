//! The datapath, in the order in which a command passes through it: queue, send, poll, complete.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::earliest;
use ferrib_verbs::runtime::polling::Polling;
use ferrib_verbs::{Buffer, Operation};

use super::Initiator;
use super::request::{Checked, Completion, Rejected, Request};
use super::slot::Context;
use crate::Error;
use crate::nexus::{Action, Class, Outcome, ScsiCommand, TICK};
use crate::scsi::block::emit_unmap_list;

/// The most commands that leave together. A deep queue needs several batches under way, or the
/// two sides would take turns.
pub(crate) const BATCH: usize = 8;
/// While the CQ is never empty, the timers still run after this many polls.
const POLLS_PER_TIMER_RUN: u32 = 256;
/// How often a caller that waits polls the CQ between two readings of the clock.
const POLLS_PER_CLOCK_READ: usize = 16;

impl Initiator {
    /// Starts a request. It never blocks.
    ///
    /// # Errors
    ///
    /// A request that is invalid, or that finds the queue full, gives its buffer back.
    #[inline]
    pub fn submit(&mut self, request: Request<'_>) -> Result<(), Rejected> {
        self.queue_request(request, false)?;
        self.dispatch();
        // If the command waits for admission, its first query must leave now, so that the response
        // wakes a caller who has armed already.
        if !self.nexus.is_admitted() && self.active_path().is_some() {
            self.recover(self.runtime.now());
        }
        Ok(())
    }

    /// Like [`submit`](Self::submit), for a caller that keeps polling. It is much faster with many
    /// small requests.
    ///
    /// While others are in flight, requests wait to leave together: when there are enough, or at the
    /// next `submit`, [`arm`](Self::arm), or poll that finds no completion.
    ///
    /// # Errors
    ///
    /// As for `submit`.
    #[inline]
    pub fn enqueue(&mut self, request: Request<'_>) -> Result<(), Rejected> {
        self.queue_request(request, false)?;
        self.dispatch_if_due();
        Ok(())
    }

    /// Checks a request, and queues its command in the nexus. Nothing is sent yet.
    ///
    /// The requests of blocking calls have slots of their own, and do not count as pending.
    #[inline]
    pub(super) fn queue_request(
        &mut self,
        request: Request<'_>,
        is_blocking: bool,
    ) -> Result<(), Rejected> {
        if !is_blocking && self.pending == self.depth {
            return Err(Rejected { error: Error::QueueFull, buffer: request.buffer });
        }
        let Checked { command, unmap, then_flush } = match request.check(&self.disks) {
            Ok(checked) => checked,
            Err(error) => return Err(Rejected { error, buffer: request.buffer }),
        };
        let mut buffer = request.buffer;
        if let Some(blocks) = unmap {
            // The pool has a list for every slot.
            buffer = self.unmap_lists.take();
            buffer.iter_mut().for_each(|list| list.copy_from_slice(&emit_unmap_list(blocks)));
        }
        let is_unmap = unmap.is_some();
        let context =
            Context { tag: request.tag, is_blocking, is_unmap, then_flush, written: None };
        self.queue_command(command, buffer, context);
        self.pending += usize::from(!is_blocking);
        Ok(())
    }

    #[inline]
    pub(super) fn queue_command(
        &mut self,
        command: ScsiCommand,
        buffer: Option<Buffer>,
        context: Context,
    ) {
        let slot = self.nexus.submit(command).expect("each kind of command has slots set aside");
        self.slots[slot].context = context;
        self.slots[slot].local = buffer;
    }

    /// Sends a full batch, or whatever is queued if no response is awaited.
    #[inline]
    pub(super) fn dispatch_if_due(&mut self) {
        let queued = self.nexus.queued();
        if queued >= BATCH || (queued > 0 && !self.nexus.awaits_response()) {
            self.dispatch();
        }
    }

    /// Sends every command that may go, a batch at a time.
    pub(crate) fn dispatch(&mut self) {
        self.run_actions();
        let Some(session) = &mut self.multipath.session else { return };
        while let Some(first) = self.nexus.next_ready_command() {
            let sent = if self.nexus.queued() == 0 {
                session.channels[first.channel].send_command(first, &self.nexus, &mut self.slots)
            } else {
                let others = std::iter::from_fn(|| self.nexus.next_ready_command());
                self.batch.clear();
                self.batch.extend(std::iter::once(first).chain(others).take(BATCH));
                session.channels.iter_mut().try_for_each(|channel| {
                    channel.send_commands(&self.batch, &self.nexus, &mut self.slots)
                })
            };
            if let Err(error) = sent {
                return self.fail(error);
            }
        }
    }

    /// The next completion, if there is one. It does not wait for one.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        let completion = self.deferred.pop_front().or_else(|| Some(self.next_completion()?.0))?;
        self.pending -= 1;
        Some(completion)
    }

    /// Polls until a request ends or the CQ is empty. Also says whether it was a blocking call's.
    #[inline]
    pub(super) fn next_completion(&mut self) -> Option<(Completion, bool)> {
        loop {
            if let Some((slot, outcome)) = self.nexus.take_finished() {
                let is_blocking = self.slots[slot].context.is_blocking;
                if let Some(completion) = self.complete(slot, outcome) {
                    return Some((completion, is_blocking));
                }
            }
            let had_completion = self.poll_cq();
            self.polls = self.polls.wrapping_add(1);
            if !had_completion || self.polls.is_multiple_of(POLLS_PER_TIMER_RUN) {
                self.run_timers();
                // With no command to end, a target's requests could keep this loop busy for ever.
                if !self.nexus.has_finished() && (!had_completion || self.nexus.is_idle()) {
                    return None;
                }
            }
        }
    }

    /// Handles one entry of the CQ, and returns `true`. With none, it sends what is queued.
    #[inline]
    fn poll_cq(&mut self) -> bool {
        let Some(session) = &mut self.multipath.session else { return false };
        let Some(completion) = session.cq.poll() else {
            if self.nexus.queued() > 0 {
                self.dispatch();
            }
            return false;
        };
        // The tag of a receive is its channel, and that of an invalidation its slot.
        let index = completion.tag() as usize;
        let status = completion.status();
        let mut result = Ok(());
        match completion.operation() {
            // The flushed receives of a further channel that the target refused.
            Operation::Receive if index >= session.channels.len() => return true,
            Operation::Receive | Operation::ReceiveWrite if status.is_ok() => {
                if let Some(iu) = completion.into_buffer() {
                    result = session.channels[index].receive(iu, &mut self.nexus);
                }
            }
            Operation::Invalidate => {
                let slot = &mut self.slots[index];
                slot.take_invalidated(completion.into_buffer());
                if slot.is_local() {
                    self.nexus.invalidated(index);
                }
            }
            // A send needs nothing: a long IU's buffer returns to its pool as the completion drops.
            _ => {}
        }
        if let Err(error) = status {
            result = Err(Error::ended(session.connections(), error));
        }
        match result {
            Ok(()) => {
                self.run_actions();
                self.dispatch_if_due();
            }
            Err(error) => self.fail(error),
        }
        true
    }

    /// Does what the nexus asks for, apart from sending commands.
    #[inline]
    fn run_actions(&mut self) {
        let Some(session) = &mut self.multipath.session else { return };
        while let Some(action) = self.nexus.next_action() {
            let result = match action {
                Action::Send { channel, iu } => session.channels[channel].send(iu),
                // The command had no data, or carried them itself.
                Action::Invalidate { slot, .. } if self.slots[slot].is_local() => {
                    self.nexus.invalidated(slot);
                    Ok(())
                }
                // The doorbell rings as the batch is dropped.
                Action::Invalidate { channel, slot } => {
                    self.slots[slot].invalidate(&mut session.channels[channel].qp.batch(), slot)
                }
            };
            if let Err(error) = result {
                return self.fail(error);
            }
        }
    }

    /// The completion of a finished command, unless it was admission's or a flush must follow it.
    #[inline]
    fn complete(&mut self, slot: usize, mut outcome: Outcome) -> Option<Completion> {
        let command = self.nexus.command(slot);
        let context = self.slots[slot].context;
        let buffer = self.slots[slot].take_buffer(command, outcome.transferred);
        let buffer = buffer.filter(|_| !context.is_unmap);
        if context.then_flush && outcome.error.is_none() {
            let written = Some(outcome.transferred);
            let context = Context { then_flush: false, written, ..context };
            self.queue_command(ScsiCommand::flush(command.unit), buffer, context);
            self.dispatch();
            return None;
        }
        outcome.transferred = context.written.unwrap_or(outcome.transferred);
        let completion = Completion { tag: context.tag, outcome, buffer };
        if command.class == Class::Admission {
            self.multipath.admission.record(completion);
            return None;
        }
        Some(completion)
    }

    /// The next completion. It polls for a moment, then sleeps.
    ///
    /// It returns `None` only if nothing is pending: every request ends within the timeouts.
    #[inline]
    pub fn wait(&mut self) -> Option<Completion> {
        if self.pending == 0 {
            return None;
        }
        self.wait_timeout(Duration::MAX)
    }

    /// The next completion, or `None` after `timeout`. It waits even if nothing is pending, and
    /// meanwhile answers the target and reconnects.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Completion> {
        self.poll().or_else(|| self.wait_for(timeout, Self::poll))
    }

    /// Repeats `attempt` until it succeeds. It spins at first, and later sleeps between attempts.
    pub(super) fn wait_for<T>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let mut limit = None;
        let mut polling = Polling::default();
        loop {
            if !self.nexus.has_finished() {
                for _ in 0..POLLS_PER_CLOCK_READ {
                    if self.poll_cq() {
                        break;
                    }
                }
            }
            if let Some(found) = attempt(self) {
                return Some(found);
            }
            let runtime = &self.runtime;
            let now = runtime.now();
            let deadline = *limit.get_or_insert_with(|| runtime.deadline(timeout));
            if now >= deadline {
                return None;
            }
            if !polling.spins(runtime, now) && !self.naps(&mut polling, &[], deadline) {
                let wake_at = self.prepare_to_sleep().map_or(deadline, |due| due.min(deadline));
                self.runtime.wait(&[self.as_fd()], wake_at);
            }
        }
    }

    /// As [`Polling::naps`], unless recovery is under way, which needs timers and other descriptors.
    pub(crate) fn naps(
        &self,
        polling: &mut Polling,
        others: &[BorrowedFd<'_>],
        deadline: Instant,
    ) -> bool {
        self.nexus.is_admitted() && polling.naps(&self.runtime, others, Some(deadline))
    }

    /// Prepares for sleeping in an event loop. Call it when [`poll`](Self::poll) has returned `None`.
    ///
    /// Then poll again once the initiator's descriptor is readable, or after the time that this
    /// returns, if it returns one. The descriptor stays the same over reconnects.
    pub fn arm(&mut self) -> Option<Duration> {
        if !self.deferred.is_empty() {
            return Some(Duration::ZERO);
        }
        Some(self.prepare_to_sleep()?.saturating_duration_since(self.runtime.now()))
    }

    /// Sends what is queued, arms the descriptor, and returns when to poll at the latest.
    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        if self.multipath.has_link_news() {
            self.check_links();
        }
        self.dispatch();
        let now = self.runtime.now();
        let paths_due = self.multipath.arm(&self.nexus, now);
        if self.nexus.has_finished() {
            return Some(now);
        }
        let needs_ticks = !self.nexus.is_idle() || self.nexus.is_managing();
        earliest(paths_due, needs_ticks.then_some(self.next_tick))
    }

    /// Runs the timeouts, the standby sessions and recovery. At rest it does not read the clock.
    #[inline]
    fn run_timers(&mut self) {
        if self.multipath.has_link_news() {
            self.check_links();
        }
        let standbys_due = self.multipath.standbys_due;
        if self.nexus.is_admitted() && self.nexus.is_idle() && standbys_due.is_none() {
            return;
        }
        let now = self.runtime.now();
        let is_tick = now >= self.next_tick;
        if is_tick {
            self.next_tick = now + TICK;
            self.nexus.tick(now).unwrap_or_else(|error| self.fail(error));
            self.dispatch();
        }
        let is_due = is_tick || standbys_due.is_some_and(|due| now >= due);
        if is_due && self.nexus.is_admitted() {
            self.multipath.maintain_standbys(&mut self.nexus, now);
        }
        if !self.nexus.is_admitted() && !self.nexus.is_halted() {
            self.recover(now);
        }
    }

    #[cold]
    fn check_links(&mut self) {
        self.multipath.check_links(self.runtime.now()).unwrap_or_else(|error| self.fail(error));
    }

    /// Takes one step towards a session that is admitted.
    #[cold]
    fn recover(&mut self, now: Instant) {
        self.multipath.find_session(&mut self.nexus, now);
        self.dispatch();
        match self.multipath.step_admission(&mut self.nexus, now) {
            Ok(Some((query, buffer))) => {
                self.queue_command(query, Some(buffer), Context::default())
            }
            Ok(None) => {}
            Err(error) => self.fail(error),
        }
        self.dispatch();
    }

    /// Ends the session. Its commands are queued again, or fail.
    #[cold]
    fn fail(&mut self, error: Error) {
        self.multipath.end_session(error, &mut self.nexus, &mut self.slots);
    }
}
