//! A QP as its CQ sees it: matching entries with requests.

use std::sync::Arc;

use ferrib_hca::provider::{CompletionRing, Outcome, SendIndex, WorkCompletion};
use ferrib_wire::Qpn;
use ferrib_wire::packet::LinkLayer;

use crate::completion::Extra;
use crate::memory::ReceiveEpochs;
use crate::pd::PdId;
use crate::slots::{Consumer, Oldest, Receive, SendInfo, SendSlot};
use crate::srq::SharedSlots;
use crate::{
    Buffer, Completion, DATAGRAM_HEADER_LEN, Device, Exposed, Operation, QpKind, WorkError,
};

/// The queues of one QP that complete on one CQ.
pub(crate) struct AttachedQp {
    pub qpn: Qpn,
    pub kind: QpKind,
    pub link_layer: LinkLayer,
    pub pd: PdId,
    /// These two are [idle](Consumer::idle) for a queue that it lacks, or that has another CQ.
    pub sends: Consumer<SendSlot>,
    pub receives: Consumer<Receive>,
    pub shared: Option<Arc<SharedSlots>>,
    pub receive_epochs: ReceiveEpochs,
    /// Whether the requests that an error entry skips succeeded, once that is known.
    pub earlier_succeeded: Option<bool>,
}

/// What became of an entry.
pub(super) enum Match {
    Completed(Completion),
    /// A request has ended of which the program does not want to hear.
    Silent,
    /// The entry names no outstanding request.
    Unknown,
}

impl AttachedQp {
    /// Does what [`complete`](Self::complete) does, but only for a plain success of one request.
    ///
    /// With `Some` the entry is consumed and the slot is free. With `None` the entry stays, and
    /// only unreported sends before it may have ended.
    #[inline(always)]
    pub(super) fn complete_success(
        &mut self,
        entry: WorkCompletion,
        ring: &mut CompletionRing,
    ) -> Option<Completion> {
        match entry.outcome() {
            Outcome::Sent => {
                let is_it = |info: SendInfo| info.is_plain && info.index == entry.send_index();
                let mut oldest = self.sends.oldest()?;
                while !is_it(oldest.info) {
                    std::hint::cold_path();
                    oldest.skip_unreported(entry.send_index()).then_some(())?;
                }
                ring.consume();
                let SendSlot { buffer, exposed, info } = oldest.take();
                // A plain request has none.
                std::mem::forget(exposed);
                Some(Completion::new(self.qpn, info.operation, info.tag, buffer, None))
            }
            Outcome::Received if self.kind.is_connected() => {
                let received = entry.bytes();
                let mut oldest =
                    self.receives.oldest().filter(|it| it.buffer.holds_alone(received))?;
                let inline = entry.is_inline().then(|| ring.inline());
                // SAFETY: it holds so many bytes alone, and the entry is not consumed.
                unsafe { oldest.buffer.receive_alone(received, inline) }.then_some(())?;
                ring.consume();
                let Receive { tag, buffer } = oldest.take();
                let completion =
                    Completion::new(self.qpn, Operation::Receive, tag, Some(buffer), None);
                Some(Completion { received, ..completion })
            }
            _ => None,
        }
    }

    /// Ends the oldest request that `entry` covers, and consumes the entry with its last one.
    ///
    /// An entry is consumed before its slot is freed, which is why a CQ with a place for every
    /// slot cannot overflow.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        entry: WorkCompletion,
        ring: &mut CompletionRing,
        device: &Device,
    ) -> Match {
        let received = match entry.outcome() {
            Outcome::Sent => return self.complete_send(entry.send_index(), None, ring),
            Outcome::SendFailed => {
                return self.complete_send(entry.send_index(), Some(entry.error()), ring);
            }
            Outcome::Unexpected => None,
            Outcome::ReceivedInvalidate => self.complete_invalidation(entry, ring, device),
            outcome => self.complete_receive(entry, outcome, ring),
        };
        received.map_or(Match::Unknown, Match::Completed)
    }

    /// Ends the oldest send that an entry for request `index` covers. `error` is that entry's.
    #[inline(always)]
    fn complete_send(
        &mut self,
        index: SendIndex,
        error: Option<WorkError>,
        ring: &mut CompletionRing,
    ) -> Match {
        let earlier_succeeded = error.is_none() || self.earlier_succeeded_before_error(index);
        let Some(mut oldest) = self.sends.oldest() else { return Match::Unknown };
        while earlier_succeeded && oldest.skip_unreported(index) {}
        let failure = if oldest.info.index == index {
            ring.consume();
            // Nothing succeeds after a failure, until the queue has been started again.
            self.earlier_succeeded = error.map(|_| false);
            error
        } else if !index.is_among(oldest.info.index, oldest.newest().info.index)
            || (oldest.info.signalled && earlier_succeeded)
        {
            return Match::Unknown;
        } else {
            // An earlier request ends, and the entry stays.
            (!earlier_succeeded).then_some(WorkError::Flushed)
        };
        let SendSlot { buffer, exposed, info: SendInfo { tag, operation, reported, .. } } =
            oldest.take();
        let buffer = match (buffer, exposed, failure) {
            (None, None, None) if !reported => return Match::Silent,
            (.., Some(WorkError::Flushed)) if operation == Operation::Expose => {
                return Match::Silent;
            }
            // SAFETY: only an invalidation holds a key, and this one has succeeded.
            (_, Some(exposed), None) => Some(unsafe { exposed.release() }),
            (buffer, exposed, _) => returned(buffer, exposed),
        };
        Match::Completed(Completion::new(self.qpn, operation, tag, buffer, failure))
    }

    /// An entry also ends the requests before the one that it names, and those have succeeded. But
    /// a signalled success has an entry of its own. So if an error entry skips a signalled request,
    /// nothing is known of any that it skips, and they count as flushed.
    #[cold]
    fn earlier_succeeded_before_error(&mut self, index: SendIndex) -> bool {
        if self.sends.take_restart() {
            self.earlier_succeeded = None;
        }
        *self.earlier_succeeded.get_or_insert_with(|| !self.sends.has_signalled_before(index))
    }

    /// Ends a receive whose message has invalidated a key.
    fn complete_invalidation(
        &mut self,
        entry: WorkCompletion,
        ring: &mut CompletionRing,
        device: &Device,
    ) -> Option<Completion> {
        let after = match &self.shared {
            None => self.receive_epochs.of_oldest(&self.receives, device.key_clock()),
            Some(shared) => shared.epoch_of(entry.srq_slot())?,
        };
        let mut completion = self.complete_receive(entry, Outcome::Received, ring)?;
        completion.extra = Extra::Invalidated { key: entry.immediate(), pd: self.pd, after };
        Some(completion)
    }

    /// Consumes `entry` and ends its receive: the oldest of the QP's own, or the shared one that it
    /// names. `None` if there is no such receive.
    #[inline(never)]
    fn complete_receive(
        &mut self,
        entry: WorkCompletion,
        outcome: Outcome,
        ring: &mut CompletionRing,
    ) -> Option<Completion> {
        let connected = self.kind.is_connected();
        // SAFETY: the entry is not consumed yet.
        let inline = entry.is_inline().then(|| unsafe { ring.inline().read() });
        let Receive { tag, mut buffer } = match &self.shared {
            None => self.receives.oldest().inspect(|_| ring.consume())?.take(),
            Some(shared) => shared.take(entry.srq_slot(), || ring.consume())?,
        };
        let mut error = (outcome == Outcome::ReceiveFailed).then(|| entry.error());
        // An RDMA write reports its length, but its bytes are not in this buffer.
        let written = outcome == Outcome::WrittenImmediate;
        if let Some(room) = inline.filter(|_| error.is_none() && !written) {
            let message = room.get(..entry.bytes() as usize);
            let has_fitted = message.is_some_and(|message| buffer.scatter(message));
            error = (!has_fitted).then_some(WorkError::LocalLength);
        }
        let claimed = if error.is_none() { entry.bytes() } else { 0 };
        let stored = buffer.mark_received(if written { 0 } else { claimed });
        let mut received = if written { claimed } else { stored };
        let mut extra = match outcome {
            Outcome::ReceivedImmediate | Outcome::WrittenImmediate => {
                Extra::Immediate(entry.immediate())
            }
            _ => Extra::None,
        };
        let mut source = None;
        if !connected && error.is_none() {
            received = received.saturating_sub(buffer.len().min(DATAGRAM_HEADER_LEN) as u32);
            buffer.advance(DATAGRAM_HEADER_LEN);
            source = Some((entry.source(), self.link_layer));
            if self.kind != QpKind::Datagram {
                extra = Extra::Partition(entry.pkey());
            }
        }
        let operation = if written { Operation::ReceiveWrite } else { Operation::Receive };
        let qp = self.qpn;
        let buffer = buffer.unless_stand_in();
        Some(Completion { tag, buffer, qp, operation, error, received, extra, source })
    }

    /// Ends one request that the device will never complete.
    ///
    /// # Safety
    ///
    /// The device must have stopped this QP, and with [`WorkError::DeviceFailed`] all others too.
    pub(super) unsafe fn flush(&mut self, error: WorkError) -> Option<Completion> {
        let mut sends = std::iter::from_fn(|| self.sends.oldest().map(Oldest::take));
        if let Some(SendSlot { buffer, exposed, info }) =
            sends.find(|slot| slot.info.operation != Operation::Expose)
        {
            let buffer = returned(buffer, exposed);
            return Some(Completion::new(self.qpn, info.operation, info.tag, buffer, Some(error)));
        }
        let Receive { tag, mut buffer } = match &self.shared {
            None => self.receives.oldest()?.take(),
            Some(shared) if error == WorkError::DeviceFailed => shared.take_any()?,
            Some(_) => return None,
        };
        buffer.mark_received(0);
        let buffer = buffer.unless_stand_in();
        Some(Completion::new(self.qpn, Operation::Receive, tag, buffer, Some(error)))
    }
}

/// What the program gets back of a send's slot. A key that was not invalidated is revoked.
#[inline(always)]
fn returned(buffer: Option<Buffer>, exposed: Option<Exposed>) -> Option<Buffer> {
    exposed.map(Exposed::revoke).or(buffer.and_then(Buffer::unless_stand_in))
}
