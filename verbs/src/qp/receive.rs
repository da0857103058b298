//! Posting receives.

use ferrib_hca::provider::ReceiveRing;

use crate::pd::PdId;
use crate::slots::{Producer, Receive};
use crate::{Buffer, DATAGRAM_HEADER_LEN, PostError, ProtectionDomain, Span};

/// What a receive queue can take.
pub(crate) struct ReceiveLimits {
    pd: PdId,
    pub max_pieces: u32,
    min_capacity: usize,
}

impl ReceiveLimits {
    pub(crate) fn new(pd: &ProtectionDomain, max_pieces: u32, datagrams: bool) -> Self {
        let min_capacity = if datagrams { DATAGRAM_HEADER_LEN } else { 0 };
        Self { pd: pd.id(), max_pieces: max_pieces.max(1), min_capacity }
    }

    #[inline(always)]
    pub(crate) fn check(&self, buffer: &Buffer) -> Result<(), PostError> {
        if buffer.capacity() < self.min_capacity {
            return Err(PostError::NoHeaderRoom);
        }
        buffer.check_list(self.pd, self.max_pieces)
    }

    pub(crate) fn check_span(&self, span: &Span) -> Result<(), PostError> {
        if span.len() < self.min_capacity {
            return Err(PostError::NoHeaderRoom);
        }
        span.check(self.pd, self.max_pieces)
    }
}

pub(super) struct ReceiveQueue {
    pub ring: ReceiveRing,
    pub slots: Producer<Receive>,
    pub limits: ReceiveLimits,
    /// Whether short messages come in their completions, and the CQ copies them.
    pub is_inline: bool,
}

impl ReceiveQueue {
    #[inline(always)]
    pub(super) fn post(&mut self, buffer: Buffer, tag: u64) -> Result<(), (PostError, Buffer)> {
        // The usual case has its own path, where the compiler knows the number of SGEs.
        if buffer.is_lone(self.limits.pd) {
            self.post_up_to::<1>(buffer, tag)
        } else {
            self.post_list(buffer, tag)
        }
    }

    #[inline(never)]
    fn post_list(&mut self, list: Buffer, tag: u64) -> Result<(), (PostError, Buffer)> {
        self.post_up_to::<{ usize::MAX }>(list, tag)
    }

    /// `buffer` has at most `PIECES`.
    #[inline(always)]
    fn post_up_to<const PIECES: usize>(
        &mut self,
        buffer: Buffer,
        tag: u64,
    ) -> Result<(), (PostError, Buffer)> {
        if let Err(error) = self.limits.check(&buffer) {
            return Err((error, buffer));
        }
        if !self.slots.has_room() {
            return Err((PostError::Full, buffer));
        }
        // SAFETY: there is room for the request and its SGEs, and the slot keeps the buffer.
        unsafe {
            self.ring.write(buffer.capacity_sges().take(PIECES));
            self.slots.push(Receive { tag, buffer });
        }
        self.ring.publish();
        Ok(())
    }

    pub(super) fn post_span(&mut self, span: &Span, tag: u64) -> Result<(), PostError> {
        self.limits.check_span(span)?;
        if self.is_inline && span.is_raw() {
            return Err(PostError::InlineReceives);
        }
        if !self.slots.has_room() {
            return Err(PostError::Full);
        }
        // SAFETY: as in `post_up_to`. The stand-in is a list, and so completes on the general path,
        // which drops it.
        unsafe {
            self.ring.write(span.sges().map(Into::into));
            self.slots.push(Receive { tag, buffer: Buffer::stand_in_for(span, true) });
        }
        self.ring.publish();
        Ok(())
    }
}
