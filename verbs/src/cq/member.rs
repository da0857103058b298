//! A QP as its CQ sees it: matching entries with requests.

use std::sync::Arc;

use ferrib_hca::mlx5::queue::{CompletionRing, Entry, Outcome};
use ferrib_wire::Qpn;
use ferrib_wire::packet::LinkLayer;

use crate::completion::Extra;
use crate::pd::PdId;
use crate::slots::{Consumer, Held, Slot};
use crate::srq::SharedSlots;
use crate::{Completion, DATAGRAM_HEADER_LEN, Operation, QpKind, WorkError};

/// The queues of one QP that complete on one CQ.
pub(crate) struct Member {
    pub qpn: Qpn,
    pub kind: QpKind,
    pub link_layer: LinkLayer,
    pub pd: PdId,
    pub sends: Option<Consumer>,
    pub receives: Option<Consumer>,
    pub shared: Option<Arc<SharedSlots>>,
}

/// What became of an entry.
pub(super) enum Match {
    Completed(Completion),
    /// A request has ended of which the program does not want to hear.
    Silent,
    /// The entry names no outstanding request.
    Unknown,
}

impl Member {
    /// Ends the oldest request that `entry` covers, and consumes the entry with its last one.
    ///
    /// An entry is consumed before its slot is freed, which is why a CQ with a place for every
    /// slot cannot overflow.
    #[inline(always)]
    pub(super) fn complete(&mut self, entry: &Entry, ring: &mut CompletionRing) -> Match {
        match entry.outcome() {
            Outcome::Sent => self.complete_send(entry, None, ring),
            Outcome::SendFailed => self.complete_send(entry, Some(entry.error()), ring),
            Outcome::Nonsense => Match::Unknown,
            outcome => self.complete_receive(entry, outcome, ring),
        }
    }

    #[inline(always)]
    fn complete_send(
        &mut self,
        entry: &Entry,
        error: Option<WorkError>,
        ring: &mut CompletionRing,
    ) -> Match {
        let Some(sends) = &mut self.sends else { return Match::Unknown };
        let mut outcome = None;
        let slot = sends.take_if(|oldest, newest| {
            let ahead = entry.index().wrapping_sub(oldest.index);
            if ahead == 0 {
                ring.consume();
                outcome = error;
                return true;
            }
            !oldest.signalled && ahead <= newest.index.wrapping_sub(oldest.index)
        });
        let Some(Slot { tag, mut held, operation, reported, .. }) = slot else {
            return Match::Unknown;
        };
        if operation == Operation::Expose && outcome == Some(WorkError::Flushed) {
            return Match::Silent;
        }
        if outcome.is_none() {
            held = match held {
                Held::Nothing if !reported => return Match::Silent,
                Held::Exposed(exposed) => {
                    // SAFETY: only an invalidation holds a key, and this one has succeeded.
                    unsafe { exposed.release() }.map_or_else(Held::Exposed, Held::Buffer)
                }
                other => other,
            };
        }
        Match::Completed(Completion::new(self.qpn, operation, tag, held, outcome))
    }

    #[inline(always)]
    fn complete_receive(
        &mut self,
        entry: &Entry,
        outcome: Outcome,
        ring: &mut CompletionRing,
    ) -> Match {
        let slot = match (&mut self.receives, &self.shared) {
            (Some(receives), _) => receives.take_if(|_, _| {
                ring.consume();
                true
            }),
            (None, Some(shared)) => shared.take(entry.index(), || ring.consume()),
            (None, None) => None,
        };
        let Some(Slot { tag, held: Held::Buffer(mut buffer), .. }) = slot else {
            return Match::Unknown;
        };
        let mut completion =
            Completion::new(self.qpn, Operation::Receive, tag, Held::Nothing, None);
        let mut scattered = entry.bytes();
        completion.received = scattered;
        match outcome {
            Outcome::ReceivedImmediate => completion.extra = Extra::Immediate(entry.immediate()),
            Outcome::ReceivedInvalidate => {
                completion.extra = Extra::Invalidated(entry.immediate(), self.pd);
            }
            Outcome::WrittenImmediate => {
                completion.operation = Operation::ReceiveWrite;
                (completion.extra, scattered) = (Extra::Immediate(entry.immediate()), 0);
            }
            Outcome::ReceiveFailed => {
                (completion.error, completion.received, scattered) = (Some(entry.error()), 0, 0);
            }
            _ => {}
        }
        buffer.mark_received(scattered);
        if !self.kind.is_connected() && completion.error.is_none() {
            buffer.advance(DATAGRAM_HEADER_LEN);
            completion.received = scattered.saturating_sub(DATAGRAM_HEADER_LEN as u32);
            completion.source = Some((entry.source(), self.link_layer));
            if self.kind != QpKind::Datagram {
                completion.extra = Extra::Partition(entry.pkey());
            }
        }
        completion.held = Held::Buffer(buffer);
        Match::Completed(completion)
    }

    /// Ends one request that the device will never complete.
    ///
    /// # Safety
    ///
    /// The device must have stopped this QP, and with [`WorkError::DeviceFailed`] all others too.
    pub(super) unsafe fn flush(&mut self, error: WorkError) -> Option<Completion> {
        let queues = [&mut self.sends, &mut self.receives].into_iter().flatten();
        let mut own = queues.flat_map(|queue| std::iter::from_fn(|| queue.take_if(|_, _| true)));
        let shared = self.shared.as_ref().filter(|_| error == WorkError::DeviceFailed);
        let slot =
            own.find(|slot| slot.operation != Operation::Expose).or_else(|| shared?.take_any())?;
        let Slot { tag, mut held, operation, .. } = slot;
        if let (Operation::Receive, Held::Buffer(buffer)) = (operation, &mut held) {
            buffer.mark_received(0);
        }
        Some(Completion::new(self.qpn, operation, tag, held, Some(error)))
    }
}
