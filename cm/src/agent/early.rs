//! Requests that come just before another process listens for them.
//!
//! Programs such as perftest start to listen as their peer starts to connect. Under Linux the
//! listener wins, with two system calls against a QP and a path. Here its calls wait for threads to
//! be scheduled, so a request for an unknown service is held for a moment before it is refused.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrib_mad::Address;
use ferrib_wire::ServiceId;
use ferrib_wire::internal::cm::Message;
use ferrib_wire::mad::Mad;

use super::CmState;

const GRACE: Duration = Duration::from_millis(250);
/// Further ones are refused at once.
const MAX_HELD: usize = 256;

#[derive(Default)]
pub(super) struct EarlyRequests {
    /// Whether the port has served another process.
    pub are_held: bool,
    /// The oldest is first.
    held: VecDeque<Held>,
}

struct Held {
    until: Instant,
    service: ServiceId,
    from: Address,
    mad: Mad,
}

impl EarlyRequests {
    pub fn deadline(&self) -> Option<Instant> {
        self.held.front().map(|held| held.until)
    }
}

impl CmState {
    /// Keeps `mad`, and says so, if it is such a request.
    pub(super) fn hold_if_early(&mut self, now: Instant, from: Address, mad: &Mad) -> bool {
        if !self.early.are_held || self.early.held.len() >= MAX_HELD {
            return false;
        }
        let service = match Message::parse(mad) {
            Ok(Message::Request(request)) => request.service_id(),
            Ok(Message::SidrRequest(request)) => request.service_id(),
            _ => return false,
        };
        let is_early = !self.machine.serves(service);
        if is_early {
            self.early.held.push_back(Held { until: now + GRACE, service, from, mad: *mad });
        }
        is_early
    }

    /// Answers those that have a listener now, or have waited long enough.
    pub(super) fn release_early(&mut self, now: Instant) {
        for held in std::mem::take(&mut self.early.held) {
            if held.until <= now || self.machine.serves(held.service) {
                self.deliver(now, held.from, &held.mad);
            } else {
                self.early.held.push_back(held);
            }
        }
    }
}
