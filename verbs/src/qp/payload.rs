//! The local side of a request.

use crate::{Buffer, SharedBuffer, Span};

#[derive(Debug)]
pub(super) enum Payload<'a> {
    Buffer(Buffer),
    Span(Span),
    Inline(&'a [u8]),
}

/// It is private, so that no program can get a span, which may be written, from a shared buffer.
pub(super) trait IntoPayload {
    fn into_payload(self) -> Payload<'static>;
}

/// What a send or a write takes its bytes from: a [`Buffer`], a [`&SharedBuffer`](SharedBuffer) or
/// a [`&Span`](Span). The request clones those two, so a refusal loses nothing.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Gather: IntoPayload {}

/// What a read or an atomic operation puts its bytes in: a [`Buffer`] or a [`&Span`](Span).
pub trait Scatter: Gather {}

impl IntoPayload for Buffer {
    #[inline(always)]
    fn into_payload(self) -> Payload<'static> {
        Payload::Buffer(self)
    }
}

impl IntoPayload for &SharedBuffer {
    #[inline]
    fn into_payload(self) -> Payload<'static> {
        Payload::Span(self.span().clone())
    }
}

impl IntoPayload for &Span {
    #[inline]
    fn into_payload(self) -> Payload<'static> {
        Payload::Span(self.clone())
    }
}

impl Gather for Buffer {}
impl Gather for &SharedBuffer {}
impl Gather for &Span {}
impl Scatter for Buffer {}
impl Scatter for &Span {}
