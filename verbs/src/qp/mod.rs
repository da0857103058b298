//! Queue pairs.

#[cfg(feature = "tokio")]
mod asynchronous;
mod builder;
mod control;
mod payload;
mod receive;
mod rejected;
mod request;
mod send;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

#[cfg(feature = "tokio")]
pub use asynchronous::{AsyncQueuePair, Failed, Pending, Permit};
pub use builder::QueuePairBuilder;
pub use control::QpControl;
pub(crate) use control::QpCore;
use ferrib_hca::provider::{Qp, Transition};
use ferrib_wire::{Psn, QKey, Qpn};
pub use payload::{Gather, Scatter};
pub(crate) use receive::ReceiveLimits;
use receive::ReceiveQueue;
pub use rejected::{PostError, Rejected};
pub use request::SendRequest;
pub use send::Batch;
use send::SendQueue;

use crate::cq::Reservation;
use crate::srq::SharedSlots;
use crate::{Access, Buffer, Error, Exposed, KeyPool, ProtectionDomain, Result, Sending, Span};

/// A send queue and a receive queue, from [`ProtectionDomain::queue_pair`].
///
/// Dropping it stops the device's work on it. What was outstanding then completes on its CQ as
/// flushed, and keeps the QP's room there until it has been polled.
pub struct QueuePair {
    send: SendQueue,
    receive: Option<ReceiveQueue>,
    reservations: Vec<Reservation>,
    init: InitAttributes,
    control: QpControl,
    /// The buffers that the device may draw for this QP.
    _shared: Option<Arc<SharedSlots>>,
    pd: ProtectionDomain,
}

/// The settings that a new or reset QP is given.
#[derive(Clone, Copy)]
struct InitAttributes {
    pkey_index: u16,
    qkey: QKey,
    access: Access,
}

impl InitAttributes {
    fn apply(self, qp: &(dyn Qp + 'static)) -> Result<()> {
        let Self { pkey_index, qkey, access } = self;
        qp.transition(&Transition::Init { pkey_index, qkey, access })?;
        if !qp.kind().is_connected() {
            qp.transition(&Transition::ReadyToReceive(None))?;
            qp.transition(&Transition::ReadyToSend(Sending::new(Psn::new(0))))?;
        }
        Ok(())
    }
}

impl QueuePair {
    /// The number that peers send to, and that its completions bear.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.control.number()
    }

    /// The domain that its buffers and keys must belong to.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// What connects, stops and queries it. A clone can go to another thread.
    pub fn control(&self) -> &QpControl {
        &self.control
    }

    /// Posts a send, an RDMA operation or an atomic one, and rings the doorbell.
    ///
    /// # Errors
    ///
    /// A request that is not posted gives its buffer back.
    #[inline(always)]
    pub fn post_send(&mut self, request: SendRequest<'_>) -> Result<(), Rejected<Option<Buffer>>> {
        self.send.post(request)?;
        self.send.ring.ring_doorbell();
        Ok(())
    }

    /// Posts a receive that fills the capacity of `buffer`, then of those chained to it.
    ///
    /// For a datagram, the first [`DATAGRAM_HEADER_LEN`](crate::DATAGRAM_HEADER_LEN) bytes go to
    /// its header, and are no part of the contents afterwards.
    #[inline(always)]
    pub fn post_receive(&mut self, buffer: Buffer, tag: u64) -> Result<(), Rejected<Buffer>> {
        let posted = match &mut self.receive {
            Some(queue) => queue.post(buffer, tag),
            None => Err((PostError::NoReceiveQueue, buffer)),
        };
        posted.map_err(|(error, buffer)| Rejected::new(error, Some(self.number()), buffer))
    }

    /// Posts a receive into a span. Its completion has the message's
    /// [length](crate::Completion::received_len), and no buffer.
    ///
    /// A datagram's header stays in the span, and counts towards that length. Only a buffer
    /// tells its [sender](crate::Completion::sender).
    ///
    /// With [inline receives](crate::QueuePairBuilder::inline_receives), a short message is in the
    /// span only once its completion has been polled, and a raw span is refused.
    pub fn post_receive_into(&mut self, span: &Span, tag: u64) -> Result<(), Rejected<()>> {
        let queue = self.receive.as_mut().ok_or(PostError::NoReceiveQueue);
        let posted = queue.and_then(|queue| queue.post_span(span, tag));
        posted.map_err(|error| Rejected::new(error, Some(self.number()), ()))
    }

    /// Lets peers read or write the contents of `buffer`, with a key from `keys`.
    ///
    /// The key works, on every QP of the domain, before anything that is posted here later is
    /// sent. The QP must be reliable. The buffer may be of any domain of the device.
    #[inline]
    pub fn expose(
        &mut self,
        keys: &KeyPool,
        buffer: Buffer,
        access: Access,
    ) -> Result<Exposed, Rejected<Buffer>> {
        self.batch().expose(keys, buffer, access)
    }

    /// Invalidates a key that this QP exposed. The buffer comes back in the completion.
    #[inline]
    pub fn post_invalidate(&mut self, exposed: Exposed, tag: u64) -> Result<(), Rejected<Exposed>> {
        self.batch().post_invalidate(exposed, tag)
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_> {
        Batch::new(&mut self.send)
    }

    /// How many more requests the send queue takes now.
    #[inline]
    pub fn send_room(&self) -> u32 {
        self.send.slots.room()
    }

    /// How many more receives can be posted now.
    #[inline]
    pub fn receive_room(&self) -> u32 {
        self.receive.as_ref().map_or(0, |queue| queue.slots.room())
    }

    /// How many requests of its own queues have not been polled yet.
    pub fn outstanding(&self) -> u32 {
        self.send.slots.outstanding() + self.receive.as_ref().map_or(0, |it| it.slots.outstanding())
    }

    /// Makes the QP as it was when it was built, with the same number. That recovers it from error.
    ///
    /// # Errors
    ///
    /// If requests are [outstanding](Self::outstanding). Move the QP
    /// [to error](QpControl::to_error) and poll them first.
    pub fn reset(&mut self) -> Result<()> {
        if let outstanding @ 1.. = self.outstanding() {
            return Err(Error::invalid(format_args!(
                "QP {} cannot be reset while {outstanding} requests are outstanding; \
                 move it to error and poll their completions first",
                self.number()
            )));
        }
        self.control.0.change(|qp| {
            self.control.0.resets.fetch_add(1, Ordering::Relaxed);
            self.control.0.reset()?;
            self.send.ring.restart();
            self.control.0.sends.note_restart();
            self.receive.iter_mut().for_each(|queue| queue.ring.restart());
            self.init.apply(qp)
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let core = &self.control.0;
        core.close();
        // Receives from a shared queue are not counted, so some may still be in the CQ.
        let outstanding = self.outstanding() > 0 || core.has_srq;
        self.reservations.drain(..).for_each(|reservation| reservation.detach(core, outstanding));
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.control.fmt(f)
    }
}
