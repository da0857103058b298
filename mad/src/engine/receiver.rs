//! The receiving side of one RMPP transfer.

use std::time::{Duration, Instant};

use ferrib_wire::internal::data_offset;
use ferrib_wire::internal::rmpp::{Header, Kind, Reason, reverse_method};
use ferrib_wire::mad::Mad;

use super::outbox::Outbox;
use crate::{Address, Message};

const WINDOW: u32 = 32;
/// As long as Linux allows.
const TOTAL_TIME: Duration = Duration::from_secs(40);

/// What an RMPP packet led to.
pub(super) enum Progress {
    None,
    Advanced,
    Complete(Box<Message>),
    Aborted(Reason),
}

/// A packet without data that flows against `mad`.
pub(super) fn reply_to(mad: &Mad, header: Header) -> Mad {
    mad.with_method(reverse_method(mad.method())).with_rmpp(header).with_data(&[])
}

pub(super) struct Receiver {
    pub from: Address,
    pub first: Mad,
    pub deadline: Instant,
    data: Vec<u8>,
    received: u32,
    acknowledged: u32,
    window: u32,
}

/// Acknowledges everything up to `segment` in the transfer that `data` belongs to.
pub(super) fn ack(data: &Mad, segment: u32, window: u32) -> Mad {
    reply_to(data, Header::of_kind(Kind::ACK).with_segment(segment).with_length_or_window(window))
}

impl Receiver {
    pub fn new(now: Instant, from: Address, first: Mad) -> Self {
        let deadline = now + TOTAL_TIME;
        Self { from, first, deadline, data: Vec::new(), received: 0, acknowledged: 0, window: 1 }
    }

    /// How many bytes it holds.
    pub fn len(&self) -> usize {
        self.data.len()
    }

    /// The ACK that was last sent, or would be sent now.
    pub fn ack(&self) -> Mad {
        ack(&self.first, self.received, self.window)
    }

    /// Takes a segment that brings at most `room` bytes. One out of order is dropped.
    pub fn accept(
        &mut self,
        mad: &Mad,
        room: usize,
        outbox: &mut Outbox,
    ) -> Result<Progress, Reason> {
        let header = mad.rmpp();
        if header.segment() != self.received + 1 {
            // One ACK answers a whole repeated window, and tells the sender where to go on.
            if header.segment() <= self.acknowledged + 1 || header.segment() == self.received {
                self.send_ack(outbox);
            }
            return Ok(Progress::None);
        }
        self.append(mad, room)?;
        self.received += 1;
        if header.last() {
            self.send_ack(outbox);
            let data = std::mem::take(&mut self.data);
            return Ok(Progress::Complete(Box::new(Message::long(self.first, data))));
        }
        if self.received == self.window {
            self.window += WINDOW;
            self.send_ack(outbox);
        }
        Ok(Progress::Advanced)
    }

    fn send_ack(&mut self, outbox: &mut Outbox) {
        self.acknowledged = self.received;
        outbox.push(self.from, self.ack());
    }

    fn append(&mut self, mad: &Mad, room: usize) -> Result<(), Reason> {
        let mut data = mad.data();
        if mad.rmpp().last() {
            let class_header = data_offset(mad.class()) - Header::END;
            let length = (mad.rmpp().length_or_window() as usize).saturating_sub(class_header);
            // Like Linux, take a length that is too large to mean a full segment.
            data = data.get(..length).unwrap_or(data);
        }
        if data.len() > room {
            return Err(Reason::RESOURCES);
        }
        self.data.extend_from_slice(data);
        Ok(())
    }
}
