//! What an RC responder sends, in the order of the requests.

use ferrib_wire::Psn;
use ferrib_wire::packet::{Aeth, AtomicAckEth, Operation, Reth, Syndrome};

use super::responder::{DENIED, Responder};
use super::{BURST, Qp};
use crate::engine::Context;
use crate::engine::key::{KeyAccess, right};
use crate::engine::scheduler::Pending;
use crate::fabric::Link;

#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// The memory that a READ asks for.
    Data(Reth),
    /// What an atomic operation found.
    Word(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    /// The PSN of its first packet.
    psn: Psn,
    answer: Answer,
    /// That of its request, which on XRC need not be that of the next.
    pd: u32,
    messages: u32,
    /// How many packets have gone. Nothing else changes, since a load that spans several recent
    /// stores would wait until the last payload had reached the ring.
    sent: u32,
    /// It answers a request that came twice, and so perhaps one that the peer has forgotten.
    repeated: bool,
}

impl Response {
    fn next_psn(&self) -> Psn {
        self.psn + self.sent
    }
}

/// What became of an attempt to send one packet.
enum Attempt {
    Sent,
    LinkFull,
    KeyGone,
}

impl Responder {
    /// Whether there is more to send than an ACK, which can wait.
    #[inline(always)]
    pub(super) fn has_urgent_responses(&self) -> bool {
        !self.responses.is_empty() || !matches!(self.pending_ack, None | Some(Syndrome::Ack(_)))
    }

    pub(super) fn has_room(&self) -> bool {
        self.responses.iter().filter(|response| !response.repeated).count() < self.depth
    }

    /// Queues the answer to a new request. It acknowledges all before it.
    pub(super) fn respond(&mut self, psn: Psn, answer: Answer, pd: u32) {
        let messages = self.messages;
        self.responses.push_back(Response { psn, answer, pd, messages, sent: 0, repeated: false });
        self.pending_ack = None;
    }
}

impl Qp {
    /// Queues an answer that was lost, ahead of later ones and in place of its own remains.
    pub(super) fn respond_again(&mut self, cx: &mut Context, psn: Psn, answer: Answer) {
        let messages = self.responder.messages;
        let again =
            Response { psn, answer, pd: self.settings.pd, messages, sent: 0, repeated: true };
        let end = self.end_of(&again);
        let queued = &self.responder.responses;
        let place = queued.iter().position(|other| !self.end_of(other).precedes(end));
        let same = place.filter(|&place| self.end_of(&queued[place]) == end);
        let responses = &mut self.responder.responses;
        match same {
            Some(place) if psn.precedes(responses[place].next_psn()) => responses[place] = again,
            None if responses.len() < 2 * self.responder.depth => {
                responses.insert(place.unwrap_or(responses.len()), again);
            }
            _ => {}
        }
        self.schedule(cx, Pending::Send);
    }

    fn end_of(&self, response: &Response) -> Psn {
        match response.answer {
            Answer::Data(reth) => response.psn + self.packets(reth.length()),
            Answer::Word(_) => response.psn + 1,
        }
    }

    /// Sends up to a burst of pending responses. Returns whether that was all.
    #[inline(never)]
    pub(super) fn send_responses(&mut self, cx: &mut Context, link: &mut Link) -> bool {
        for _ in 0..BURST {
            let Some(&response) = self.responder.responses.front() else {
                return self.send_acknowledgement(cx, link);
            };
            match self.send_response(cx, link, response) {
                Attempt::Sent => {}
                Attempt::LinkFull => return false,
                Attempt::KeyGone if response.repeated => drop(self.responder.responses.pop_front()),
                Attempt::KeyGone if cx.shared.keys.is_orphaned(response.pd) => self.fail(cx),
                Attempt::KeyGone => {
                    let responder = &mut self.responder;
                    responder.responses.clear();
                    responder.expected = response.next_psn();
                    responder.fatal = Some(DENIED);
                    responder.pending_ack = Some(Syndrome::Nak(DENIED.nak));
                }
            }
        }
        false
    }

    /// Sends the ACK that was put off, unless earlier responses are waiting to take it along.
    #[inline(always)]
    pub(in crate::engine) fn acknowledge_peer(&mut self, cx: &mut Context, link: &mut Link) {
        if self.responder.responses.is_empty()
            && !self.is_failing
            && !self.send_acknowledgement(cx, link)
        {
            self.schedule(cx, Pending::Acknowledge);
        }
    }

    #[inline(always)]
    fn send_acknowledgement(&mut self, cx: &mut Context, link: &mut Link) -> bool {
        let Responder { pending_ack: Some(answer), expected, messages, .. } = self.responder else {
            return true;
        };
        let psn = expected - u32::from(matches!(answer, Syndrome::Ack(_)));
        let bth = self.bth(cx.port, Operation::Acknowledge, psn);
        let Some(mut packet) = self.settings.path.begin(link, cx.port, bth, Aeth::LEN) else {
            return false;
        };
        packet.put(Aeth::from_syndrome(answer, messages));
        packet.send();
        self.responder.pending_ack = None;
        if let Some(fatal) = self.responder.fatal {
            self.give_up(cx, fatal);
        }
        true
    }

    /// Sends the next packet of `response`, which is at the head of the queue.
    #[inline(always)]
    fn send_response(&mut self, cx: &mut Context, link: &mut Link, response: Response) -> Attempt {
        let offset = response.sent * self.mtu();
        let (operation, len) = match response.answer {
            Answer::Word(_) => (Operation::AtomicAcknowledge, AtomicAckEth::LEN as u32),
            Answer::Data(reth) => match (response.sent, reth.length() - offset) {
                (0, left) if left <= self.mtu() => (Operation::ReadResponseOnly, left),
                (0, _) => (Operation::ReadResponseFirst, self.mtu()),
                (_, left) if left <= self.mtu() => (Operation::ReadResponseLast, left),
                _ => (Operation::ReadResponseMiddle, self.mtu()),
            },
        };
        let bth = self.bth(cx.port, operation, response.next_psn());
        let body_len = usize::from(operation.has_aeth()) * Aeth::LEN + len as usize;
        let Some(mut packet) = self.settings.path.begin(link, cx.port, bth, body_len) else {
            return Attempt::LinkFull;
        };
        if operation.has_aeth() {
            packet.put(Aeth::from_syndrome(Syndrome::ACK_UNLIMITED, response.messages));
        }
        match response.answer {
            Answer::Word(word) => packet.put(AtomicAckEth::default().with_original(word)),
            Answer::Data(reth) => {
                let address = reth.address().wrapping_add(offset.into());
                let key_access = self.key_access(reth.rkey(), right::REMOTE_READ, address);
                let key_access = KeyAccess { pd: response.pd, ..key_access };
                let following = reth.length() - offset - len;
                if cx.shared.keys.read(cx.iommu, key_access, packet.payload(), following).is_none()
                {
                    cx.shared.keys.outbound.fence();
                    return Attempt::KeyGone;
                }
            }
        }
        packet.send_copied(&mut cx.shared.keys.outbound);
        match self.responder.responses.front_mut() {
            Some(Response { sent, .. }) if !operation.ends_message() => *sent += 1,
            _ => drop(self.responder.responses.pop_front()),
        }
        Attempt::Sent
    }
}
