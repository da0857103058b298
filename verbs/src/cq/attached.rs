//! A QP as its CQ sees it: matching entries with requests.

use std::sync::Arc;

use ferrib_hca::provider::{CompletionRing, Outcome, SendIndex, WorkCompletion};
use ferrib_wire::Qpn;
use ferrib_wire::packet::LinkLayer;

use crate::completion::Extra;
use crate::memory::ReceiveEpochs;
use crate::pd::PdId;
use crate::slots::{Consumer, Held, Receive, SendInfo, SendSlot};
use crate::srq::SharedSlots;
use crate::{Completion, DATAGRAM_HEADER_LEN, Device, Operation, QpKind, WorkError};

/// The queues of one QP that complete on one CQ.
pub(crate) struct AttachedQp {
    pub qpn: Qpn,
    pub kind: QpKind,
    pub link_layer: LinkLayer,
    pub pd: PdId,
    pub sends: Option<Consumer<SendSlot>>,
    pub receives: Option<Consumer<Receive>>,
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
    /// With `Some` the entry is consumed and the slot is free. With `None` nothing has changed.
    #[inline(always)]
    pub(super) fn complete_success(
        &mut self,
        entry: WorkCompletion,
        ring: &mut CompletionRing,
    ) -> Option<Completion> {
        match entry.outcome() {
            Outcome::Sent => {
                let SendSlot { held, info } =
                    self.sends.as_mut()?.take_if(|SendSlot { info, .. }, _| {
                        let matches = info.is_plain && info.index == entry.send_index();
                        // The entry must go before `take_if` frees the slot.
                        if matches {
                            ring.consume();
                        }
                        matches
                    })?;
                Some(Completion::new(self.qpn, info.operation, info.tag, held, None))
            }
            Outcome::Received if self.kind.is_connected() => {
                let Receive { tag, mut buffer } =
                    self.receives.as_mut()?.take_if(|oldest, _| {
                        let is_lone = !oldest.buffer.is_chained();
                        if is_lone {
                            ring.consume();
                        }
                        is_lone
                    })?;
                let received = buffer.mark_received_alone(entry.bytes());
                let held = Held::Buffer(buffer);
                let mut completion = Completion::new(self.qpn, Operation::Receive, tag, held, None);
                completion.received = received;
                Some(completion)
            }
            _ => None,
        }
    }

    /// Ends the oldest request that `entry` covers, and consumes the entry with its last one.
    ///
    /// An entry is consumed before its slot is freed, which is why a CQ with a place for every
    /// slot cannot overflow.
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
    #[inline]
    fn complete_send(
        &mut self,
        index: SendIndex,
        error: Option<WorkError>,
        ring: &mut CompletionRing,
    ) -> Match {
        let Some(sends) = &mut self.sends else { return Match::Unknown };
        if error.is_some() && sends.take_restart() {
            self.earlier_succeeded = None;
        }
        // An entry also ends the requests before the one that it names, and those have succeeded.
        // But a signalled success has an entry of its own. So if an error entry skips a signalled
        // request, nothing is known of any that it skips, and they count as flushed.
        let earlier_succeeded = error.is_none()
            || *self.earlier_succeeded.get_or_insert_with(|| !sends.has_signalled_before(index));
        if earlier_succeeded {
            sends.skip_unreported(index);
        }
        // This holds for a request before `index`. The one at `index` gets the entry's own status.
        let mut failure = (!earlier_succeeded).then_some(WorkError::Flushed);
        let slot = sends.take_if(|SendSlot { info: oldest, .. }, SendSlot { info: newest, .. }| {
            let ahead = index.distance_from(oldest.index);
            if ahead == 0 {
                ring.consume();
                // Nothing succeeds after a failure, until the queue has been started again.
                self.earlier_succeeded = error.map(|_| false);
                failure = error;
                return true;
            }
            // An earlier request ends and the entry stays, provided that `index` is outstanding.
            let may_be_skipped = !oldest.signalled || !earlier_succeeded;
            may_be_skipped && ahead <= newest.index.distance_from(oldest.index)
        });
        let Some(SendSlot { held, info: SendInfo { tag, operation, reported, .. } }) = slot else {
            return Match::Unknown;
        };
        let held = match (held, failure) {
            (Held::Nothing, None) if !reported => return Match::Silent,
            (Held::Nothing, Some(WorkError::Flushed)) if operation == Operation::Expose => {
                return Match::Silent;
            }
            (Held::Exposed(exposed), None) => {
                // SAFETY: only an invalidation holds a key, and this one has succeeded.
                Held::Buffer(unsafe { exposed.release() })
            }
            (held, _) => held.without_stand_in(),
        };
        Match::Completed(Completion::new(self.qpn, operation, tag, held, failure))
    }

    /// Ends a receive whose message has invalidated a key.
    fn complete_invalidation(
        &mut self,
        entry: WorkCompletion,
        ring: &mut CompletionRing,
        device: &Device,
    ) -> Option<Completion> {
        let after = match &self.receives {
            Some(receives) => self.receive_epochs.of_oldest(receives, device.key_clock()),
            None => self.shared.as_ref()?.epoch_of(entry.srq_slot())?,
        };
        let mut completion = self.complete_receive(entry, Outcome::Received, ring)?;
        completion.extra = Extra::Invalidated { key: entry.immediate(), pd: self.pd, after };
        Some(completion)
    }

    /// Consumes `entry` and ends its receive: the oldest of the QP's own, or the shared one that it
    /// names. `None` if there is no such receive.
    #[inline(always)]
    fn complete_receive(
        &mut self,
        entry: WorkCompletion,
        outcome: Outcome,
        ring: &mut CompletionRing,
    ) -> Option<Completion> {
        let connected = self.kind.is_connected();
        let Receive { tag, mut buffer } = match &mut self.receives {
            Some(receives) => receives.take_if(|_, _| {
                ring.consume();
                true
            })?,
            None => self.shared.as_ref()?.take(entry.srq_slot(), || ring.consume())?,
        };
        let error = (outcome == Outcome::ReceiveFailed).then(|| entry.error());
        let claimed = if error.is_none() { entry.bytes() } else { 0 };
        // An RDMA write reports its length, but its bytes are not in this buffer.
        let written = outcome == Outcome::WrittenImmediate;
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
        let held = Held::Buffer(buffer).without_stand_in();
        Some(Completion { tag, held, qp, operation, error, received, extra, source })
    }

    /// Ends one request that the device will never complete.
    ///
    /// # Safety
    ///
    /// The device must have stopped this QP, and with [`WorkError::DeviceFailed`] all others too.
    pub(super) unsafe fn flush(&mut self, error: WorkError) -> Option<Completion> {
        let mut sends = std::iter::from_fn(|| self.sends.as_mut()?.take_if(|_, _| true));
        if let Some(SendSlot { held, info }) =
            sends.find(|slot| slot.info.operation != Operation::Expose)
        {
            let held = held.without_stand_in();
            return Some(Completion::new(self.qpn, info.operation, info.tag, held, Some(error)));
        }
        let Receive { tag, mut buffer } = match &mut self.receives {
            Some(receives) => receives.take_if(|_, _| true)?,
            None => {
                self.shared.as_ref().filter(|_| error == WorkError::DeviceFailed)?.take_any()?
            }
        };
        buffer.mark_received(0);
        let held = Held::Buffer(buffer).without_stand_in();
        Some(Completion::new(self.qpn, Operation::Receive, tag, held, Some(error)))
    }
}
