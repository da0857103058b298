//! What one side asks of a connection.

use std::time::Duration;

use ferrib_wire::mad::Timeout;

/// The settings of one side of a connection. Values beyond the protocol's or the adapter's limits
/// are cut to fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) ack_timeout: Option<Timeout>,
    pub(crate) response_timeout: Timeout,
    pub(crate) retries: u8,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            responder_resources: 16,
            initiator_depth: 16,
            retry_count: 7,
            rnr_retry_count: 7,
            ack_timeout: None,
            response_timeout: Timeout::new(18),
            retries: 15,
        }
    }
}

impl Options {
    /// How many RDMA reads and atomics the peer may have outstanding here. Zero forbids them.
    /// The default is 16.
    pub fn responder_resources(self, count: u8) -> Self {
        Self { responder_resources: count, ..self }
    }

    /// How many this side may have outstanding at the peer, if the peer allows as many.
    /// The default is 16.
    pub fn initiator_depth(self, count: u8) -> Self {
        Self { initiator_depth: count, ..self }
    }

    /// How often both QPs resend a packet that is not acknowledged: at most 7, the default.
    /// The connecting side decides.
    pub fn retry_count(self, count: u8) -> Self {
        Self { retry_count: count.min(7), ..self }
    }

    /// How often the *peer* resends when no receive is posted here. The default, 7, is for ever.
    pub fn rnr_retry_count(self, count: u8) -> Self {
        Self { rnr_retry_count: count.min(7), ..self }
    }

    /// How long both QPs wait for an acknowledgement. By default it follows from the path's
    /// packet lifetime. The connecting side decides.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        // An exponent of zero would mean "for ever" to a QP.
        Self { ack_timeout: Some(Timeout::at_least(timeout).max(Timeout::new(1))), ..self }
    }

    /// How long both CMs wait for an answer before they resend: from 4 ms to 17 s, rounded up to
    /// 4.096 µs × 2ⁿ. The default is 1.07 s. The connecting side decides.
    pub fn response_timeout(self, timeout: Duration) -> Self {
        Self { response_timeout: reasonable(Timeout::at_least(timeout)), ..self }
    }

    /// How often both CMs resend a message: at most 15, the default. The connecting side decides.
    pub fn retries(self, count: u8) -> Self {
        Self { retries: count.min(15), ..self }
    }

    /// As the setters would have left them, if another process has made them.
    pub(crate) fn within_limits(self) -> Self {
        let Self { retry_count, rnr_retry_count, retries, .. } = self;
        let options = Self { response_timeout: reasonable(self.response_timeout), ..self };
        options.retry_count(retry_count).rnr_retry_count(rnr_retry_count).retries(retries)
    }
}

/// Keeps a timeout from making the CM flood the fabric, or hold a dead connection for hours.
pub(crate) fn reasonable(timeout: Timeout) -> Timeout {
    timeout.clamp(Timeout::new(10), Timeout::new(22))
}
