//! The sending side of one RMPP transfer.

use std::time::{Duration, Instant};

use ferrib_wire::internal::rmpp::{Header, Kind, Reason};
use ferrib_wire::mad::{Mad, Record};

use super::outbox::Outbox;
use crate::{Address, Message};

/// A peer that only trickles segments or ACKs is not waited for beyond this.
pub(super) const LONGEST_TRANSFER: Duration = Duration::from_secs(120);
const ACK_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_RETRIES: u8 = 12;
/// However wide the peer's window, only this many segments wait in the outbox at once.
const MAX_BURST: u32 = 256;

pub(super) struct Sender {
    pub to: Address,
    pub message: Message,
    pub deadline: Instant,
    started: Instant,
    acknowledged: u32,
    sent: u32,
    window: u32,
    retries: u8,
}

impl Sender {
    pub fn start(now: Instant, to: Address, message: Message, outbox: &mut Outbox) -> Self {
        let mut sender = Self {
            to,
            message,
            deadline: now,
            started: now,
            acknowledged: 0,
            sent: 0,
            window: 1,
            retries: 0,
        };
        sender.fill_window(now, outbox);
        sender
    }

    fn segment_size(&self) -> usize {
        self.message.mad().data().len()
    }

    fn count(&self) -> u32 {
        self.message.data().len().div_ceil(self.segment_size()).max(1) as u32
    }

    /// A payload length counts the class header once in every segment.
    fn segment(&self, number: u32) -> Mad {
        let mad = self.message.mad();
        let data = self.message.data();
        let rest = &data[(number as usize - 1) * self.segment_size()..];
        let class_header = mad.bytes().len() - Header::END - self.segment_size();
        let first = number == 1;
        let last = number == self.count();
        let length = match (first, last) {
            (true, _) => self.count() as usize * class_header + data.len(),
            (_, true) => class_header + rest.len(),
            _ => 0,
        };
        let header = Header::of_kind(Kind::DATA).with_first(first).with_last(last);
        let header = header.with_segment(number).with_length_or_window(length as u32);
        mad.with_rmpp(header).with_data(rest)
    }

    fn fill_window(&mut self, now: Instant, outbox: &mut Outbox) {
        let end = self.window.min(self.count()).min(self.sent.saturating_add(MAX_BURST));
        while self.sent < end {
            self.sent += 1;
            outbox.push(self.to, self.segment(self.sent));
        }
        self.deadline = now + ACK_TIMEOUT;
    }

    /// Takes an ACK, and says whether the transfer is complete.
    pub fn acknowledge(
        &mut self,
        now: Instant,
        ack: Header,
        outbox: &mut Outbox,
    ) -> Result<bool, Reason> {
        let segment = ack.segment();
        let window = ack.length_or_window();
        if window < segment {
            return Err(Reason::WINDOW_TOO_SMALL);
        }
        if segment > self.count() || segment > self.window {
            return Err(Reason::SEGMENT_TOO_BIG);
        }
        if now >= self.started + LONGEST_TRANSFER {
            return Err(Reason::TOO_SLOW);
        }
        let news = segment > self.acknowledged || window > self.window;
        if news && segment >= self.acknowledged {
            self.acknowledged = segment;
            self.retries = 0;
            self.window = self.window.max(window);
            self.sent = self.sent.max(segment);
            self.fill_window(now, outbox);
        }
        Ok(self.acknowledged == self.count())
    }

    /// Goes on after a silence, and says whether it is worth waiting again.
    pub fn repeat(&mut self, now: Instant, outbox: &mut Outbox) -> bool {
        if self.sent == self.window.min(self.count()) {
            self.sent = self.acknowledged;
            self.retries += 1;
        }
        let patient = self.retries <= MAX_RETRIES;
        if patient {
            self.fill_window(now, outbox);
        }
        patient
    }
}
