//! The machine's answers to trouble: probes, aborts, resets, unit attentions and lost sessions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Management;
use super::command::Retry;
use super::{Action, Class, DiskState, Effect, NO_SLOT, Nexus, Reset, State, Task, Unit};
use crate::Error;
use crate::iu::{CommandIu, Data, InitiatorIu, ResponseIu, TaskFunction, TaskIu, TaskResult};
use crate::scsi::cdb::Command;
use crate::scsi::{Lun, Sense};

/// How often [`Nexus::tick`] is to be called while there are commands.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// A target that dies after acknowledging every command is noticed only by sending it another.
const PROBE_AFTER: Duration = Duration::from_millis(250);
/// Even late in an outage, a new command waits this long for a login that may be under way.
const GRACE: Duration = Duration::from_secs(2);
/// A command that a reset may have cleared has this long for a response that is on its way.
const AFTER_RESET: Duration = Duration::from_secs(1);
/// Linux waits as long.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub command: Duration,
    pub reconnect: Duration,
}

/// The time from the loss of a session until another is admitted.
#[derive(Debug)]
pub(super) struct Outage {
    since: Instant,
    cause: Arc<Error>,
}

/// How long something has been waiting, counted from the first time that this was asked.
fn waited(since: &mut Option<Instant>, now: Instant) -> Duration {
    now.saturating_duration_since(*since.get_or_insert(now))
}

impl Nexus {
    /// Looks at everything that waits. After an error the session must be ended.
    pub fn tick(&mut self, now: Instant) -> Result<(), Error> {
        self.expire(now);
        for slot in 0..self.tasks.len() {
            self.check_task(slot, now)?;
        }
        for channel in 0..self.channels.len() {
            self.check_management(channel, now)?;
        }
        let starved =
            !self.queue.is_empty() && self.channels.iter().all(|channel| channel.is_starved());
        if !starved || self.channels.is_empty() {
            self.starved_since = None;
        } else if waited(&mut self.starved_since, now) >= self.timeouts.command {
            return Err(Error::protocol(
                "it grants no credits, though it has no command to answer",
            ));
        }
        Ok(())
    }

    fn check_task(&mut self, slot: usize, now: Instant) -> Result<(), Error> {
        let task = &mut self.tasks[slot];
        let age = waited(&mut task.since, now);
        match task.state {
            State::Delayed if !age.is_zero() => self.enqueue(slot, true),
            State::Sent { channel, tag, lun } if self.channels[channel].management.is_none() => {
                if task.may_be_cleared && age >= AFTER_RESET {
                    self.start_management(channel, lun, TaskFunction::ABORT_TASK, tag);
                } else if age >= self.timeouts.command {
                    tracing::warn!(
                        "{} on LUN {lun} has timed out; aborting it",
                        task.command.describe()
                    );
                    self.start_management(channel, lun, TaskFunction::ABORT_TASK, tag);
                } else if age >= PROBE_AFTER {
                    self.probe(channel, lun, now);
                }
            }
            State::Invalidating { .. } if age >= self.timeouts.command.max(ABORT_TIMEOUT) => {
                return Err(Error::disconnected("the adapter did not invalidate a key"));
            }
            _ => {}
        }
        Ok(())
    }

    /// Its answer does not matter. If the target is gone, sending it fails.
    fn probe(&mut self, channel: usize, lun: Lun, now: Instant) {
        let state = &mut self.channels[channel];
        let quiet = waited(&mut state.quiet_since, now) >= PROBE_AFTER;
        if !quiet || state.probe.is_some() {
            return;
        }
        let has_credit = state.spend(1);
        if has_credit {
            let tag = self.new_tag(NO_SLOT);
            let cdb = Command::TestUnitReady.emit();
            self.channels[channel].probe = Some((tag, lun));
            let iu = InitiatorIu::Command(CommandIu { tag, lun, cdb, data: Data::None });
            self.actions.push_back(Action::Send { channel, iu });
        }
    }

    /// Resets a LUN. It has succeeded once [`is_managing`](Self::is_managing) turns false.
    pub fn reset(&mut self, lun: Lun, is_optional: bool) {
        self.start_management(0, lun, TaskFunction::LUN_RESET, 0);
        self.channels[0].management.iter_mut().for_each(|it| it.is_optional = is_optional);
    }

    pub fn is_managing(&self) -> bool {
        self.channels.iter().any(|channel| channel.management.is_some())
    }

    /// A request covers only what was sent before it on its own channel, since channels overtake each
    /// other. The channel takes no command until it is answered.
    fn start_management(
        &mut self,
        channel: usize,
        lun: Lun,
        function: TaskFunction,
        task_tag: u64,
    ) {
        let request = TaskIu { tag: self.new_tag(NO_SLOT), lun, function, task_tag };
        self.channels[channel].management =
            Some(Management { request, sent: false, is_optional: false, since: None });
        self.send_management(channel);
    }

    /// Sends the channel's task management request, if it has not left and there is a credit.
    #[cold]
    pub(super) fn send_management(&mut self, channel: usize) {
        if let Some(request) = self.channels[channel].take_unsent_management() {
            self.actions.push_back(Action::Send { channel, iu: InitiatorIu::Task(request) });
        }
    }

    fn check_management(&mut self, channel: usize, now: Instant) -> Result<(), Error> {
        let Some(management) = &mut self.channels[channel].management else { return Ok(()) };
        // A reset waits for the storage, and nothing but giving up the session comes after it.
        let timeout = match management.request.function {
            TaskFunction::ABORT_TASK => ABORT_TIMEOUT.min(self.timeouts.command),
            _ => ABORT_TIMEOUT.max(self.timeouts.command),
        };
        if waited(&mut management.since, now) < timeout {
            return Ok(());
        }
        let request = management.request;
        self.channels[channel].abandoned += 1;
        self.finish_management(channel, request, None)
    }

    /// A response that is not for a command in a slot.
    #[cold]
    pub(super) fn receive_other_response(
        &mut self,
        channel: usize,
        response: &ResponseIu,
    ) -> Result<(), Error> {
        let state = &mut self.channels[channel];
        let tag = response.tag;
        if let Some(Management { request, sent: true, is_optional, .. }) = state.management
            && request.tag == tag
        {
            if is_optional && response.result == Some(TaskResult::UNSUPPORTED) {
                tracing::warn!(
                    "the target cannot reset LUN {}, so a write that a dead process left there \
                     could still land",
                    request.lun
                );
                state.management = None;
                return Ok(());
            }
            return self.finish_management(channel, request, response.result);
        }
        if let Some((_, lun)) = state.probe.take_if(|probe| probe.0 == tag) {
            self.note_response_sense(channel, lun, Effect::None, response);
        } else {
            let unknown =
                || Error::protocol(format!("it answered tag {tag:#x}, which no command has"));
            state.abandoned = state.abandoned.checked_sub(1).ok_or_else(unknown)?;
        }
        Ok(())
    }

    fn finish_management(
        &mut self,
        channel: usize,
        request: TaskIu,
        result: Option<TaskResult>,
    ) -> Result<(), Error> {
        let done = result == Some(TaskResult::DONE);
        let TaskIu { lun, function, task_tag, .. } = request;
        self.channels[channel].management = None;
        if function == TaskFunction::ABORT_TASK {
            // Linux calls the abort of a command that has just been answered a failure.
            match self.find_sent(channel, task_tag) {
                Some((slot, _)) if done => self.abandon(channel, slot, lun),
                // LIO and SCST also fail the abort of a command that they no longer have. To answer
                // another's reset with our own would clear that one's commands, and so on for ever.
                Some((slot, _))
                    if result == Some(TaskResult::FAILED) && self.tasks[slot].may_be_cleared =>
                {
                    self.abandon(channel, slot, lun)
                }
                Some(_) => self.start_management(channel, lun, TaskFunction::LUN_RESET, 0),
                None => {}
            }
            return Ok(());
        }
        if !done {
            return Err(Error::disconnected(format!(
                "the target did not complete a reset of LUN {lun}"
            )));
        }
        for slot in 0..self.tasks.len() {
            if matches!(self.tasks[slot].state, State::Sent { channel: on, lun: to, .. } if (on, to) == (channel, lun))
            {
                self.abandon(channel, slot, lun);
            }
        }
        let state = &mut self.channels[channel];
        state.abandoned += usize::from(state.probe.take().is_some());
        Ok(())
    }

    /// The target has said that it will not carry the command out.
    fn abandon(&mut self, channel: usize, slot: usize, lun: Lun) {
        let command = self.tasks[slot].command;
        let error =
            Error::TimedOut { command: command.describe(), lun, timeout: self.timeouts.command };
        let retry = if command.class == Class::Raw { Retry::Never } else { Retry::Now };
        self.channels[channel].abandoned += 1;
        self.begin_invalidation(channel, slot, error.into(), retry);
    }

    /// Takes a response that has sense data.
    #[cold]
    pub(super) fn note_response_sense(
        &mut self,
        channel: usize,
        lun: Lun,
        effect: Effect,
        response: &ResponseIu,
    ) {
        self.note_sense(lun, response.sense, effect);
        if !Sense::parse(response.sense).is_some_and(Sense::is_reset) {
            return;
        }
        // The reset may have ended earlier commands with no response.
        for task in &mut self.tasks {
            if let State::Sent { channel: on, tag, lun: to } = task.state {
                task.may_be_cleared |= on == channel && to == lun && tag < response.tag;
            }
        }
    }

    /// Takes the sense data of an event, or of the response to a command with this effect.
    #[cold]
    pub(super) fn note_sense(&mut self, lun: Lun, sense: &[u8], effect: Effect) {
        let Some(sense) = Sense::parse(sense) else { return };
        // The medium, the unit or the list of LUNs has changed.
        let has_list_changed = matches!(sense.unit_attention(), Some((0x28 | 0x3f, _)));
        let is_in_use = |disk: &DiskState| disk.lun == lun && disk.is_checked;
        let has_gone = sense.is(Sense::NO_SUCH_LUN) && self.disks.iter().any(is_in_use);
        if has_list_changed || has_gone {
            self.revalidate();
            self.have_luns_changed = true;
        }
        if has_list_changed || has_gone || sense.unit_attention() == Some((0x2a, 0x09)) {
            tracing::info!("LUN {lun} reports: {sense}");
            self.lun_changes += 1;
        }
        for disk in self.disks.iter_mut().filter(|disk| disk.lun == lun) {
            let needs_check = disk.note_sense(sense, effect);
            self.admitted &= !needs_check;
        }
    }

    /// Lets the flushes that are submitted from now on succeed, if one has reported a loss.
    pub fn accept_loss(&mut self, disk: usize) {
        let was_reported = self.disks[disk].cache.accept_loss();
        if was_reported {
            let tasks = self.tasks.iter_mut().filter(|task| task.command.unit == Unit::Disk(disk));
            tasks.for_each(|task| task.follows_loss = true);
        }
    }

    /// The session has ended, or a login has failed. Every key must be dead by now.
    pub fn lose_session(&mut self, cause: Error, now: Instant) {
        let cause = Arc::new(cause);
        let since = self.outage.as_ref().map_or(now, |outage| outage.since);
        let was_working = self.outage.is_none();
        self.outage = Some(Outage { since, cause: Arc::clone(&cause) });
        let had_session = !self.detach().is_empty();
        self.actions.clear();
        if had_session {
            self.queue.clear();
            (0..self.tasks.len()).rev().for_each(|slot| self.interrupt(slot, &cause, was_working));
        }
    }

    fn interrupt(&mut self, slot: usize, cause: &Arc<Error>, was_working: bool) {
        let Task { command, since, .. } = self.tasks[slot];
        let mut may_repeat = command.class.outlives_a_session();
        match self.tasks[slot].enter(State::Finished) {
            State::Finished => return,
            State::Invalidating { outcome, retry: Retry::Never, .. } => {
                return self.finish(slot, outcome);
            }
            State::Sent { .. } if command.effect.modifies() => {
                if let Unit::Disk(disk) = command.unit {
                    self.disks[disk].reset = Reset::Needed;
                }
            }
            // It only waited for a session that was never admitted.
            State::Queued if !was_working && command.class != Class::Admission => {
                self.enqueue(slot, true);
                self.tasks[slot].since = since;
                return;
            }
            // It has not started. It spends a retry, or a target that takes nothing would keep it.
            State::Queued => may_repeat = command.class != Class::Admission,
            _ => {}
        }
        let error = Error::Interrupted { command: command.describe(), cause: Arc::clone(cause) };
        let retry = if may_repeat { Retry::Now } else { Retry::Never };
        self.conclude(slot, error.into(), retry);
    }

    /// Whether there has been no path for the reconnect timeout.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.has_had_no_path_for(self.timeouts.reconnect, now)
    }

    pub fn has_had_no_path_for(&self, duration: Duration, now: Instant) -> bool {
        let lasted = |outage: &Outage| now.saturating_duration_since(outage.since);
        self.outage.as_ref().is_some_and(|outage| lasted(outage) >= duration)
    }

    fn expire(&mut self, now: Instant) {
        let Some(outage) = self.outage.as_ref().filter(|_| self.is_overdue(now)) else { return };
        let timeout = self.timeouts.reconnect;
        let error = Error::NoPath { timeout, cause: Arc::clone(&outage.cause) };
        self.fail_queued(&error, |task| {
            task.command.class != Class::Admission
                && waited(&mut task.since, now) >= GRACE.min(timeout)
        });
    }

    /// Fails all that waits for a disk, and all that is submitted for it from now on.
    pub fn stop(&mut self, disk: usize, error: Error) {
        tracing::warn!("{error}");
        self.fail_queued(&error, |task| task.command.unit == Unit::Disk(disk));
        self.disks[disk].cache.mark_uncertain();
        self.disks[disk].stopped = Some(error);
    }

    /// Fails everything, now and from now on. The session must have been lost.
    pub fn halt(&mut self, error: Error) {
        self.fail_queued(&error, |_| true);
        self.halted = Some(error);
    }

    pub fn is_halted(&self) -> bool {
        self.halted.is_some()
    }

    fn fail_queued(&mut self, error: &Error, mut chosen: impl FnMut(&mut Task) -> bool) {
        for _ in 0..self.queue.len() {
            match self.queue.pop_front() {
                Some(slot) if chosen(&mut self.tasks[slot]) => {
                    self.finish(slot, error.clone().into())
                }
                slot => self.queue.extend(slot),
            }
        }
    }
}
