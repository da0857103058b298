//! Copying to and from another process's memory, several packets at a time.
//!
//! Each copy is a system call, which costs about as much as moving a packet's bytes does.

use std::sync::Arc;

use ferrib_hca::ProcessPages;

use super::copy::Copier;
use super::span::{Sink, Source};

/// How many packets share a system call: a QP's whole turn.
const PACKETS: usize = 32;
const CACHE_LINE: usize = 64;

/// When the bytes of a packet must be in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Landing {
    /// At once, in any order.
    Now,
    /// At once, and the last byte last: it ends an RDMA write, and programs poll on it.
    InOrder,
    /// Before its RDMA write ends. No completion hands these bytes to anybody meanwhile.
    Soon,
}

/// A copy of a run of another process's memory.
#[derive(Default)]
struct Run {
    pages: Option<Arc<ProcessPages>>,
    /// Of the byte that the next packet is expected at.
    next: u64,
    bytes: Vec<u8>,
}

impl Run {
    fn continues(&self, pages: &Arc<ProcessPages>, offset: u64) -> bool {
        self.next == offset && self.pages.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, pages))
    }
}

#[derive(Default)]
pub(super) struct Staging {
    /// Read for the next packets of a message, of which `sent` bytes have gone.
    ahead: Run,
    sent: usize,
    /// Received, and yet to be written.
    behind: Run,
}

impl Staging {
    /// Fills `sink`. So many `following` bytes belong to the same message, and cannot change.
    pub(super) fn read(
        &mut self,
        pages: &Arc<ProcessPages>,
        offset: u64,
        mut sink: Sink,
        following: usize,
        way: &mut Copier,
    ) -> Option<()> {
        let len = sink.len();
        if !self.ahead.continues(pages, offset) || self.ahead.bytes.len() - self.sent < len {
            self.write_behind();
            self.forget_ahead();
            self.ahead.bytes.resize(len + following.min((PACKETS - 1) * len), 0);
            if following == 0
                || Sink::from(&mut self.ahead.bytes[..]).fill_from(pages, offset).is_none()
            {
                return sink.fill_from(pages, offset);
            }
            self.ahead.pages = Some(Arc::clone(pages));
            self.sent = 0;
        }
        sink.copy_payload(self.ahead.bytes[self.sent..].into(), way);
        self.sent += len;
        self.ahead.next = offset + len as u64;
        Some(())
    }

    /// Call it when a QP's turn to send is over, since its message may end in an error.
    #[inline(always)]
    pub(super) fn forget_ahead(&mut self) {
        self.ahead.pages = None;
    }

    pub(super) fn write(
        &mut self,
        pages: &Arc<ProcessPages>,
        offset: u64,
        mut source: Source,
        landing: Landing,
        way: &mut Copier,
    ) -> Option<()> {
        let len = source.len();
        if !self.behind.continues(pages, offset) || self.behind.bytes.len() >= PACKETS * len {
            self.write_behind();
        }
        if landing == Landing::Soon {
            pages.reaches(offset, len).then_some(())?;
            self.behind.pages.get_or_insert_with(|| Arc::clone(pages));
            self.behind.next = offset + len as u64;
            source.append_payload(&mut self.behind.bytes, way);
            return Some(());
        }
        self.write_behind();
        // The kernel copies in no fixed order, so the last cache line gets a call of its own.
        let last_line = (offset as usize + len - 1) % CACHE_LINE + 1;
        let first = if landing == Landing::InOrder { len.saturating_sub(last_line) } else { 0 };
        if first > 0 {
            source.split(first).copy_to(pages, offset)?;
        }
        source.copy_to(pages, offset + first as u64)
    }

    /// Call it before the driver can have the adapter again, and so take the memory away.
    #[inline(always)]
    pub(super) fn write_behind(&mut self) {
        if self.behind.pages.is_some() {
            self.write_behind_now();
        }
    }

    /// If the process has just unmapped the pages, the bytes are lost, as in pages that are pinned.
    #[inline(never)]
    fn write_behind_now(&mut self) {
        let Run { pages, next, bytes } = &mut self.behind;
        if let Some(pages) = pages.take() {
            Source::from(&bytes[..]).copy_to(&pages, *next - bytes.len() as u64);
        }
        bytes.clear();
    }
}
