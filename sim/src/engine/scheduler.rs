//! Which QPs need attention, so that idle ones cost nothing.

use std::collections::VecDeque;

/// What a QP has yet to do.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pending {
    /// It has packets to send now.
    Send,
    /// It has an ACK to send, which waits for the next poll so that the application's reply goes first.
    Acknowledge,
    /// It has an ACK to send that the peer has not asked for, which waits for the next step.
    DelayedAck,
    /// It waits for an ACK, or after an RNR NAK.
    Timer,
    /// It is in error, and receives are posted without a doorbell.
    Flush,
}

const LISTS: usize = Pending::Flush as usize + 1;

/// The lists that one QP is on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scheduled([bool; LISTS]);

impl Scheduled {
    #[inline(always)]
    pub(super) fn clear(&mut self, pending: Pending) {
        self.0[pending as usize] = false;
    }
}

/// A queue of QP numbers for each kind of pending work. A number may outlive its QP.
#[derive(Debug, Default)]
pub(super) struct Scheduler {
    lists: [VecDeque<u32>; LISTS],
    /// Something waits for the next step, such as a timer that has not seen the clock.
    pub(super) needs_step: bool,
}

impl Scheduler {
    #[inline(always)]
    pub(super) fn add(&mut self, pending: Pending, number: u32, scheduled: &mut Scheduled) {
        if !scheduled.0[pending as usize] {
            scheduled.0[pending as usize] = true;
            self.lists[pending as usize].push_back(number);
        }
    }

    #[inline(always)]
    pub(super) fn len(&self, pending: Pending) -> usize {
        self.lists[pending as usize].len()
    }

    #[inline(always)]
    pub(super) fn next(&mut self, pending: Pending) -> Option<u32> {
        self.lists[pending as usize].pop_front()
    }

    pub(super) fn peek(&self, pending: Pending) -> Option<u32> {
        self.lists[pending as usize].front().copied()
    }

    /// Makes room for `count` QPs, so that the datapath never allocates.
    pub(super) fn reserve(&mut self, count: usize) {
        self.lists.iter_mut().for_each(|list| list.reserve(count.saturating_sub(list.len())));
    }
}
