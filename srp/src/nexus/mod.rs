//! The initiator's side of SRP as a state machine, with no I/O and no clock.
//!
//! A command lives in a slot. It is queued, sent on one of the session's channels, and answered; then
//! its keys are withdrawn, and only then is it finished or queued again. [`recovery`] holds what
//! happens when answers do not come, [`survey`] the questions that tell which disk is which, and
//! [`binding`] what must hold before a command goes to one.

mod binding;
mod cache;
mod channel;
pub(crate) mod identity;
mod job;
mod recovery;
pub(crate) mod survey;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) use binding::{Binding, Reset};
pub(crate) use channel::ChannelState;
use job::Retry;
pub(crate) use job::{Class, Direction, Effect, Job, Outcome, Unit};
use recovery::Outage;
pub(crate) use recovery::{TICK, Timeouts};

use crate::Error;
use crate::iu::{InitiatorIu, ResponseIu, TargetIu};
use crate::scsi::{Lun, Sense};

/// A tag's low bits name its slot, and the rest make it unique.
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
pub(crate) enum Order {
    /// Send an IU that has no data.
    Send { channel: usize, iu: InitiatorIu<'static> },
    /// Kill the slot's keys, then call [`Nexus::withdrawn`].
    Withdraw { channel: usize, slot: usize },
}

#[derive(Debug)]
enum State {
    Queued,
    /// The target was busy. It is queued again at the next tick.
    Resting,
    Sent {
        channel: usize,
        tag: u64,
        lun: Lun,
    },
    Withdrawing {
        channel: usize,
        outcome: Outcome,
        retry: Retry,
    },
    Finished,
}

#[derive(Debug)]
struct Task {
    job: Job,
    state: State,
    /// The first tick that saw this state. So the fast path never reads a clock.
    since: Option<Instant>,
    retries: u8,
    /// The retries of [`Retry::Persistently`] that were made at once.
    prompt_retries: u8,
    rested: Duration,
    /// Whether the unit has been reset since the command was sent.
    may_be_cleared: bool,
    /// Whether it was pending when a loss of writes was accepted. A flush then still fails.
    follows_loss: bool,
}

impl Task {
    #[inline]
    fn new(job: Job, state: State) -> Self {
        Self {
            job,
            state,
            since: None,
            retries: 0,
            prompt_retries: 0,
            rested: Duration::ZERO,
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
    pub disks: Vec<Binding>,
    /// Whether the target has said that a LUN may be another disk, since admission last looked.
    pub have_luns_changed: bool,
    timeouts: Timeouts,
    tasks: Box<[Task]>,
    free: Vec<usize>,
    queue: VecDeque<usize>,
    orders: VecDeque<Order>,
    finished: VecDeque<(usize, Outcome)>,
    channels: Vec<ChannelState>,
    next_lane: usize,
    tags: u64,
    /// Whether the disks are known to be the right ones, so that commands may go.
    admitted: bool,
    outage: Option<Outage>,
    /// Why no session can ever come about again.
    halted: Option<Error>,
    starved_since: Option<Instant>,
}

impl Nexus {
    pub fn new(slots: usize, timeouts: Timeouts) -> Self {
        let idle = |_| Task::new(Job::flush(Unit::Lun(Lun(0))), State::Finished);
        Self {
            disks: Vec::new(),
            have_luns_changed: false,
            timeouts,
            tasks: (0..slots).map(idle).collect(),
            free: (0..slots).rev().collect(),
            queue: VecDeque::with_capacity(slots),
            orders: VecDeque::with_capacity(2 * slots),
            finished: VecDeque::with_capacity(slots),
            channels: Vec::new(),
            next_lane: 0,
            tags: 0,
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

    /// Gives them back. Unless it [is drained](Self::is_drained), use [`lose`](Self::lose).
    pub fn detach(&mut self) -> Vec<ChannelState> {
        self.doubt();
        self.starved_since = None;
        std::mem::take(&mut self.channels)
    }

    pub fn channels(&self) -> usize {
        self.channels.len()
    }

    /// Whether the session has no command, key or management request of ours.
    pub fn is_drained(&self) -> bool {
        let is_out = |it: &Task| matches!(it.state, State::Sent { .. } | State::Withdrawing { .. });
        self.orders.is_empty() && !self.is_managing() && !self.tasks.iter().any(is_out)
    }

    /// Where the next command goes.
    pub fn next_unit(&self) -> Option<Unit> {
        self.queue.front().map(|&slot| self.job(slot).unit)
    }

    pub fn is_admitted(&self) -> bool {
        self.admitted
    }

    pub fn admit(&mut self) {
        (self.admitted, self.outage) = (true, None);
    }

    /// Whether no slot is taken.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.tasks.len()
    }

    /// Queues a command and returns its slot, unless all are taken.
    #[inline]
    pub fn submit(&mut self, job: Job) -> Option<usize> {
        let slot = self.free.pop()?;
        self.tasks[slot] = Task::new(job, State::Queued);
        self.enqueue(slot, job.class == Class::Admission);
        Some(slot)
    }

    #[inline]
    pub fn job(&self, slot: usize) -> &Job {
        &self.tasks[slot].job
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
    pub fn next_order(&mut self) -> Option<Order> {
        self.orders.pop_front()
    }

    /// How many commands have yet to leave.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Whether any command awaits its response.
    #[inline]
    pub fn is_awaiting(&self) -> bool {
        self.channels.iter().any(|channel| channel.outstanding > 0)
    }

    #[inline]
    pub fn next_ready_command(&mut self) -> Option<ReadyCommand> {
        let slot = *self.queue.front()?;
        let job = &self.tasks[slot].job;
        if !self.admitted && job.class != Class::Admission {
            return None;
        }
        let (keys, count) = (usize::from(job.buffers), self.channels.len());
        let mut turns = (self.next_lane..count).chain(0..self.next_lane.min(count));
        let channel = turns.find(|&channel| self.channels[channel].takes_command(keys))?;
        let lun = match job.unit {
            Unit::Disk(disk) => {
                let disk = &mut self.disks[disk];
                if !disk.lets_pass(job.effect) {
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
        let accounts = &mut self.channels[channel];
        accounts.spend(0);
        accounts.free_keys -= keys;
        accounts.outstanding += 1;
        self.next_lane = channel + 1;
        Some(ReadyCommand { channel, slot, tag, lun })
    }

    #[inline]
    fn new_tag(&mut self, slot: usize) -> u64 {
        self.tags += 1;
        self.tags << SLOT_BITS | slot as u64
    }

    /// Takes what the target sent. After an error the session must be ended.
    #[inline]
    pub fn receive(&mut self, channel: usize, iu: TargetIu) -> Result<(), Error> {
        let (credits, iu) = match iu {
            TargetIu::Response(response) => return self.response(channel, &response),
            TargetIu::CreditRequest { tag, credits } => {
                (credits, InitiatorIu::CreditResponse { tag })
            }
            TargetIu::Event { tag, credits, lun, sense } => {
                self.note_sense(lun, sense, Effect::None);
                (credits, InitiatorIu::EventResponse { tag })
            }
            TargetIu::Logout { reason } => {
                return Err(Error::Disconnected(format!(
                    "the target logged out (reason {reason})"
                )));
            }
        };
        self.orders.push_back(Order::Send { channel, iu });
        self.grant(channel, credits)
    }

    #[inline]
    fn grant(&mut self, channel: usize, credits: i32) -> Result<(), Error> {
        self.channels[channel].grant(credits)?;
        self.send_management(channel);
        Ok(())
    }

    #[inline]
    fn response(&mut self, channel: usize, response: &ResponseIu) -> Result<(), Error> {
        self.grant(channel, response.credits)?;
        let Some((slot, lun)) = self.find_sent(channel, response.tag) else {
            return self.other_response(channel, response);
        };
        if !response.sense.is_empty() {
            self.note_failure(channel, lun, self.job(slot).effect, response);
        }
        let (mut outcome, mut retry) = self.tasks[slot].job.judge(lun, response)?;
        if outcome.error.is_none()
            && let Some(overruled) = self.note_success(slot, response.tag)
        {
            (outcome, retry) = overruled;
        }
        self.withdraw(channel, slot, outcome, retry);
        Ok(())
    }

    #[cold]
    fn note_failure(&mut self, channel: usize, lun: Lun, effect: Effect, response: &ResponseIu) {
        self.note_sense(lun, response.sense, effect);
        if Sense::parse(response.sense).is_some_and(Sense::is_reset) {
            self.note_reset(channel, lun, response.tag);
        }
    }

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

    #[inline]
    fn withdraw(&mut self, channel: usize, slot: usize, outcome: Outcome, retry: Retry) {
        self.channels[channel].outstanding -= 1;
        self.tasks[slot].enter(State::Withdrawing { channel, outcome, retry });
        self.orders.push_back(Order::Withdraw { channel, slot });
    }

    /// The target can no longer reach the slot's buffers.
    #[inline]
    pub fn withdrawn(&mut self, slot: usize) {
        let task = &mut self.tasks[slot];
        if let State::Withdrawing { channel, outcome, retry } = task.enter(State::Finished) {
            self.channels[channel].free_keys += usize::from(task.job.buffers);
            self.conclude(slot, outcome, retry);
        }
    }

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
            Retry::Later | Retry::Persistently if task.rested < self.timeouts.command => {
                task.rested += TICK;
                task.enter(State::Resting);
            }
            _ => self.finish(slot, outcome),
        }
    }

    /// Commands of admission stay ahead of all others, which wait for them.
    #[inline]
    fn enqueue(&mut self, slot: usize, early: bool) {
        let stopped = match self.tasks[slot].job.unit {
            Unit::Disk(disk) => self.disks[disk].stopped.as_ref(),
            Unit::Lun(_) => None,
        };
        if let Some(error) = stopped.or(self.halted.as_ref()) {
            return self.finish(slot, error.clone().into());
        }
        self.tasks[slot].enter(State::Queued);
        if early {
            let ahead =
                self.queue.front().is_some_and(|&first| self.job(first).class == Class::Admission);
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
