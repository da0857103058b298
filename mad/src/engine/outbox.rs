//! MADs on their way to the queue pairs.

use std::collections::VecDeque;

use ferrib_wire::mad::Mad;

use crate::Address;

/// The most MADs that wait to be sent, and the most requests that wait for an answer.
pub(crate) const QUEUE_LIMIT: usize = 8192;

/// Past the limit, MADs are lost, as on a wire.
#[derive(Default)]
pub(super) struct Outbox(pub VecDeque<(Address, Mad)>);

impl Outbox {
    pub fn push(&mut self, to: Address, mad: Mad) {
        if self.0.len() < QUEUE_LIMIT {
            self.0.push_back((to, mad));
        }
    }
}
