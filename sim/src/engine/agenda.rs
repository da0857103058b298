//! Which QPs need attention, so that idle ones cost nothing.

use std::collections::VecDeque;

/// Why a QP is listed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Duty {
    /// It has packets to send now.
    Send,
    /// It owes an ACK, which waits for the next poll so that the application's reply goes first.
    Acknowledge,
    /// It owes an ACK that the peer has not asked for, which waits for the next step.
    Volunteer,
    /// It waits for an ACK, or after an RNR NAK.
    Time,
    /// It is in error, and receives are posted without a doorbell.
    Flush,
}

const DUTIES: usize = Duty::Flush as usize + 1;

/// The lists that one QP is on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Listed([bool; DUTIES]);

impl Listed {
    #[inline(always)]
    pub(super) fn strike(&mut self, duty: Duty) {
        self.0[duty as usize] = false;
    }
}

/// A queue of QP numbers for each duty. A number may outlive its QP.
#[derive(Debug, Default)]
pub(super) struct Agenda {
    lists: [VecDeque<u32>; DUTIES],
    /// Something waits for the next step, such as a timer that has not seen the clock.
    pub(super) needs_step: bool,
}

impl Agenda {
    #[inline(always)]
    pub(super) fn add(&mut self, duty: Duty, number: u32, listed: &mut Listed) {
        if !std::mem::replace(&mut listed.0[duty as usize], true) {
            self.lists[duty as usize].push_back(number);
        }
    }

    #[inline(always)]
    pub(super) fn len(&self, duty: Duty) -> usize {
        self.lists[duty as usize].len()
    }

    #[inline(always)]
    pub(super) fn next(&mut self, duty: Duty) -> Option<u32> {
        self.lists[duty as usize].pop_front()
    }

    /// Makes room for `count` QPs, so that the datapath never allocates.
    pub(super) fn reserve(&mut self, count: usize) {
        self.lists.iter_mut().for_each(|list| list.reserve(count.saturating_sub(list.len())));
    }
}
