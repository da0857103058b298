//! The initiator's side of SRP as a state machine, with no I/O and no clock.
//!
//! "Nexus" is SCSI's word for what joins an initiator to a target. A command is a [`Task`] in a
//! slot, and passes through these states:
//!
//! ```text
//! submit -> Queued -> next_ready_command -> Sent -> receive -> Invalidating -> invalidated -> Finished
//!             ^                                                                     |
//!             '------------------- a retry, at once or by way of Delayed -----------'
//! ```
//!
//! This file has that path. [`recovery`] has the rest of the machine: timeouts, task management,
//! unit attentions and lost sessions. [`scan`] has the queries that tell which disk is which.

mod cache;
mod channel;
mod command;
mod disk;
pub(crate) mod identity;
mod recovery;
pub(crate) mod registration;
pub(crate) mod scan;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) use channel::ChannelState;
use command::Retry;
pub(crate) use command::{Class, Direction, Effect, Outcome, ScsiCommand, Unit};
pub(crate) use disk::{DiskState, Reset};
use recovery::Outage;
pub(crate) use recovery::{TICK, Timeouts};

use crate::Error;
use crate::iu::{InitiatorIu, ResponseIu, TargetIu};
use crate::scsi::Lun;

/// A tag's low bits name its slot, and the rest are a sequence number.
const SLOT_BITS: u32 = 16;
const NO_SLOT: usize = (1 << SLOT_BITS) - 1;
/// How often a command is sent again after a unit attention, an abort or a lost session.
const MAX_RETRIES: u8 = 8;

/// A command whose turn has come. The transport is to expose the slot's buffers, and send it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReadyCommand {
    pub channel: usize,
    pub slot: usize,
    pub tag: u64,
    pub lun: Lun,
}

/// What else the transport is to do, before any command that has yet to leave.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Send an IU that has no data.
    Send { channel: usize, iu: InitiatorIu<'static> },
    /// Invalidate the slot's keys, then call [`Nexus::invalidated`].
    Invalidate { channel: usize, slot: usize },
}

#[derive(Debug)]
enum State {
    Queued,
    /// The target was busy. It is queued again at the next tick.
    Delayed,
    Sent {
        channel: usize,
        tag: u64,
        lun: Lun,
    },
    Invalidating {
        channel: usize,
        outcome: Outcome,
        retry: Retry,
    },
    Finished,
}

#[derive(Debug)]
struct Task {
    command: ScsiCommand,
    state: State,
    /// When a tick first saw it in this state. The datapath never reads a clock.
    since: Option<Instant>,
    retries: u8,
    /// The retries of [`Retry::Persistently`] that were made at once.
    prompt_retries: u8,
    /// How long it has spent in [`State::Delayed`], in all.
    delayed: Duration,
    /// Whether the unit has been reset since the command was sent.
    may_be_cleared: bool,
    /// Whether it was pending when a loss of writes was accepted. A flush then still fails.
    follows_loss: bool,
}

impl Task {
    #[inline]
    fn new(command: ScsiCommand, state: State) -> Self {
        Self {
            command,
            state,
            since: None,
            retries: 0,
            prompt_retries: 0,
            delayed: Duration::ZERO,
            may_be_cleared: false,
            follows_loss: false,
        }
    }

    #[inline]
    fn enter(&mut self, state: State) -> State {
        self.since = None;
        self.may_be_cleared = false;
        std::mem::replace(&mut self.state, state)
    }
}

#[derive(Debug)]
pub(crate) struct Nexus {
    pub disks: Vec<DiskState>,
    /// Whether the target has said that a LUN may be another disk, since admission last looked.
    pub have_luns_changed: bool,
    /// How often the target has said that its LUNs, or the size of one, have changed.
    pub lun_changes: u64,
    timeouts: Timeouts,
    tasks: Box<[Task]>,
    free: Vec<usize>,
    queue: VecDeque<usize>,
    actions: VecDeque<Action>,
    finished: VecDeque<(usize, Outcome)>,
    channels: Vec<ChannelState>,
    next_channel: usize,
    /// The sequence number of the newest tag.
    sequence: u64,
    /// Whether the disks are known to be the right ones, so that commands may go.
    admitted: bool,
    outage: Option<Outage>,
    /// Why no session can ever come about again.
    halted: Option<Error>,
    starved_since: Option<Instant>,
}

impl Nexus {
    pub fn new(slots: usize, timeouts: Timeouts) -> Self {
        let idle = |_| Task::new(ScsiCommand::flush(Unit::Lun(Lun(0))), State::Finished);
        Self {
            disks: Vec::new(),
            have_luns_changed: false,
            lun_changes: 0,
            timeouts,
            tasks: (0..slots).map(idle).collect(),
            free: (0..slots).rev().collect(),
            queue: VecDeque::with_capacity(slots),
            actions: VecDeque::with_capacity(2 * slots),
            finished: VecDeque::with_capacity(slots),
            channels: Vec::new(),
            next_channel: 0,
            sequence: 0,
            admitted: false,
            outage: None,
            halted: None,
            starved_since: None,
        }
    }

    /// Takes up the channels of a session.
    pub fn attach(&mut self, channels: Vec<ChannelState>) {
        self.channels = channels;
    }

    /// Gives them back. Unless it [is drained](Self::is_drained), use [`lose_session`](Self::lose_session).
    pub fn detach(&mut self) -> Vec<ChannelState> {
        self.revalidate();
        self.starved_since = None;
        std::mem::take(&mut self.channels)
    }

    pub fn channels(&self) -> usize {
        self.channels.len()
    }

    /// Whether the session has no command, key or management request of ours.
    pub fn is_drained(&self) -> bool {
        let is_out =
            |it: &Task| matches!(it.state, State::Sent { .. } | State::Invalidating { .. });
        self.actions.is_empty() && !self.is_managing() && !self.tasks.iter().any(is_out)
    }

    /// Where the next command goes.
    pub fn next_unit(&self) -> Option<Unit> {
        self.queue.front().map(|&slot| self.command(slot).unit)
    }

    pub fn is_admitted(&self) -> bool {
        self.admitted
    }

    pub fn admit(&mut self) {
        self.admitted = true;
        self.outage = None;
    }

    /// Holds back all commands until every disk has been checked again.
    pub fn revalidate(&mut self) {
        self.disks.iter_mut().for_each(|disk| disk.is_checked = false);
        self.admitted = false;
    }

    /// Whether the present path is slow for some disk, and the best for none.
    pub fn is_non_optimised(&self) -> bool {
        let mut served = self.disks.iter().filter(|it| it.is_checked && it.stopped.is_none());
        served.clone().next().is_some() && served.all(|disk| disk.is_non_optimised)
    }

    /// Whether no slot is taken.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.tasks.len()
    }

    /// Queues a command and returns its slot, unless all are taken.
    #[inline]
    pub fn submit(&mut self, command: ScsiCommand) -> Option<usize> {
        let slot = self.free.pop()?;
        self.tasks[slot] = Task::new(command, State::Queued);
        self.enqueue(slot, command.class == Class::Admission);
        Some(slot)
    }

    #[inline]
    pub fn command(&self, slot: usize) -> &ScsiCommand {
        &self.tasks[slot].command
    }

    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Takes the next finished command. Its slot is free from then on.
    #[inline]
    pub fn take_finished(&mut self) -> Option<(usize, Outcome)> {
        self.finished.pop_front().inspect(|(slot, _)| self.free.push(*slot))
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// How many commands have yet to leave.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Whether any command awaits its response.
    #[inline]
    pub fn awaits_response(&self) -> bool {
        self.channels.iter().any(|channel| channel.outstanding > 0)
    }

    /// Takes the first queued command, if a channel has a credit and keys for it.
    ///
    /// The command counts as sent from here on. If its disk must first be checked or reset, it stays
    /// queued and the session stops being admitted, which holds back the others too.
    #[inline(always)]
    pub fn next_ready_command(&mut self) -> Option<ReadyCommand> {
        let slot = *self.queue.front()?;
        let command = &self.tasks[slot].command;
        if !self.admitted && command.class != Class::Admission {
            return None;
        }
        let keys = usize::from(command.buffers);
        let count = self.channels.len();
        let mut round_robin = (self.next_channel..count).chain(0..self.next_channel.min(count));
        let channel = round_robin.find(|&channel| self.channels[channel].takes_command(keys))?;
        let lun = match command.unit {
            Unit::Disk(disk) => {
                let disk = &mut self.disks[disk];
                if !disk.takes_command(command.effect) {
                    disk.note_held_back(command.effect);
                    self.admitted = false;
                    return None;
                }
                disk.lun
            }
            Unit::Lun(lun) => lun,
        };
        let tag = self.new_tag(slot);
        self.queue.pop_front();
        self.tasks[slot].enter(State::Sent { channel, tag, lun });
        let state = &mut self.channels[channel];
        // `takes_command` has seen the credit.
        state.spend(0);
        state.free_keys -= keys;
        state.outstanding += 1;
        self.next_channel = channel + 1;
        Some(ReadyCommand { channel, slot, tag, lun })
    }

    #[inline]
    fn new_tag(&mut self, slot: usize) -> u64 {
        self.sequence += 1;
        self.sequence << SLOT_BITS | slot as u64
    }

    /// Takes what the target sent. After an error the session must be ended.
    #[inline]
    pub fn receive(&mut self, channel: usize, iu: TargetIu) -> Result<(), Error> {
        let (credits, iu) = match iu {
            TargetIu::Response(response) => return self.receive_response(channel, &response),
            TargetIu::CreditRequest { tag, credits } => {
                (credits, InitiatorIu::CreditResponse { tag })
            }
            TargetIu::Event { tag, credits, lun, sense } => {
                self.note_sense(lun, sense, Effect::None);
                (credits, InitiatorIu::EventResponse { tag })
            }
            TargetIu::Logout { reason } => {
                return Err(Error::disconnected(format!(
                    "the target logged out (reason {reason})"
                )));
            }
        };
        self.actions.push_back(Action::Send { channel, iu });
        self.grant(channel, credits)
    }

    #[inline]
    fn grant(&mut self, channel: usize, credits: i32) -> Result<(), Error> {
        self.channels[channel].grant(credits)?;
        if self.channels[channel].management.is_some() {
            self.send_management(channel);
        }
        Ok(())
    }

    #[inline]
    fn receive_response(&mut self, channel: usize, response: &ResponseIu) -> Result<(), Error> {
        self.grant(channel, response.credits)?;
        let Some((slot, lun)) = self.find_sent(channel, response.tag) else {
            return self.receive_other_response(channel, response);
        };
        if !response.sense.is_empty() {
            self.note_response_sense(channel, lun, self.command(slot).effect, response);
        }
        let Task { command, follows_loss, .. } = &self.tasks[slot];
        let (mut outcome, mut retry) = if response.is_plainly_good() {
            (Outcome { transferred: command.len, error: None }, Retry::Never)
        } else {
            command.interpret(lun, response)?
        };
        if let (None, Unit::Disk(disk)) = (&outcome.error, command.unit) {
            match command.effect {
                Effect::None | Effect::DurableWrite => {}
                Effect::Write => self.disks[disk].cache.note_write(self.sequence),
                Effect::ModeSelect => self.disks[disk].cache.assume_on(),
                Effect::Flush { is_whole } => {
                    let sequence = response.tag >> SLOT_BITS;
                    let failure = self.disks[disk].note_flush(sequence, is_whole, *follows_loss);
                    (outcome, retry) = failure.unwrap_or((outcome, retry));
                }
            }
        }
        self.begin_invalidation(channel, slot, outcome, retry);
        Ok(())
    }

    /// The slot and the LUN of the command that awaits a response with this tag.
    #[inline]
    fn find_sent(&self, on: usize, wanted: u64) -> Option<(usize, Lun)> {
        let slot = wanted as usize & NO_SLOT;
        match self.tasks.get(slot)?.state {
            State::Sent { channel, tag, lun } if (channel, tag) == (on, wanted) => {
                Some((slot, lun))
            }
            _ => None,
        }
    }

    /// Keeps a command's outcome until its keys are dead. Only then is it finished or retried.
    #[inline]
    fn begin_invalidation(&mut self, channel: usize, slot: usize, outcome: Outcome, retry: Retry) {
        self.channels[channel].outstanding -= 1;
        self.tasks[slot].enter(State::Invalidating { channel, outcome, retry });
        self.actions.push_back(Action::Invalidate { channel, slot });
    }

    /// Finishes or retries a command whose buffers the target can no longer reach. It must be in
    /// [`State::Invalidating`].
    #[inline]
    pub fn invalidated(&mut self, slot: usize) {
        let task = &mut self.tasks[slot];
        if let State::Invalidating { channel, outcome, retry } = task.enter(State::Finished) {
            self.channels[channel].free_keys += usize::from(task.command.buffers);
            self.conclude(slot, outcome, retry);
        }
    }

    /// Queues a command again if it is to be retried, and else finishes it.
    #[inline]
    fn conclude(&mut self, slot: usize, outcome: Outcome, retry: Retry) {
        let task = &mut self.tasks[slot];
        match retry {
            Retry::Now if task.retries < MAX_RETRIES => {
                task.retries += 1;
                self.enqueue(slot, true);
            }
            Retry::Persistently if task.prompt_retries < MAX_RETRIES => {
                task.prompt_retries += 1;
                self.enqueue(slot, true);
            }
            Retry::Later | Retry::Persistently if task.delayed < self.timeouts.command => {
                task.delayed += TICK;
                task.enter(State::Delayed);
            }
            _ => self.finish(slot, outcome),
        }
    }

    /// Queues a command, or fails it at once if its disk is stopped or the nexus has halted.
    ///
    /// `at_front` still leaves an admission query first, since nothing else may go before that.
    #[inline]
    fn enqueue(&mut self, slot: usize, at_front: bool) {
        let stopped = match self.tasks[slot].command.unit {
            Unit::Disk(disk) => self.disks[disk].stopped.as_ref(),
            Unit::Lun(_) => None,
        };
        if let Some(error) = stopped.or(self.halted.as_ref()) {
            return self.finish(slot, error.clone().into());
        }
        self.tasks[slot].enter(State::Queued);
        if at_front {
            let ahead = self
                .queue
                .front()
                .is_some_and(|&first| self.command(first).class == Class::Admission);
            self.queue.insert(ahead.into(), slot);
        } else {
            self.queue.push_back(slot);
        }
    }

    #[inline]
    fn finish(&mut self, slot: usize, outcome: Outcome) {
        self.tasks[slot].enter(State::Finished);
        self.finished.push_back((slot, outcome));
    }
}
