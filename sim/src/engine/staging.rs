//! Copying to and from another process's memory, several packets at a time.
//!
//! Each copy is a system call, which costs about as much as moving a packet's bytes does.

use std::sync::Arc;

use ferrib_hca::ProcessPages;

use super::copy::Copier;
use super::span::{Sink, Source, append_from};

/// The most packets that share a system call: a QP's whole turn.
const PACKETS: usize = 32;
const FEWEST_PACKETS: usize = 4;
const CACHE_LINE: usize = 64;

/// When the bytes of a packet must be in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Landing {
    /// At once, in any order.
    Now,
    /// At once, and the last byte last: it ends an RDMA write, and programs poll on it.
    InOrder,
    /// Before its message ends, whose next packet goes on from there, and before any completion.
    Soon,
}

impl Landing {
    /// For bytes after which the message may go on somewhere else.
    #[inline(always)]
    pub(super) fn before_gap(self) -> Self {
        if self == Self::Soon { Self::Now } else { self }
    }

    /// That of a packet of a SEND, or of a READ's response.
    #[inline(always)]
    pub(super) fn by_completion(is_last: bool) -> Self {
        if is_last { Self::Now } else { Self::Soon }
    }
}

/// A copy of a run of another process's memory.
#[derive(Default)]
struct Run {
    pages: Option<Arc<ProcessPages>>,
    /// Of the byte that the next packet is expected at.
    next: u64,
    /// The copy follows so many bytes of `buffer`.
    padding: usize,
    buffer: Vec<u8>,
}

impl Run {
    /// Empties it for up to `len` bytes from `offset`, which are to lie in their cache lines as they
    /// do in the process. Otherwise the kernel's copy can be several times slower.
    fn restart(&mut self, offset: u64, len: usize) {
        self.buffer.clear();
        self.buffer.reserve(CACHE_LINE + len);
        self.padding = (offset as usize).wrapping_sub(self.buffer.as_ptr().addr()) % CACHE_LINE;
        self.buffer.resize(self.padding, 0);
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[self.padding..]
    }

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
        if !self.ahead.continues(pages, offset) || self.ahead.bytes().len() - self.sent < len {
            self.write_behind();
            self.forget_ahead();
            if following == 0 {
                return sink.fill_from(pages, offset);
            }
            // On a full link a turn is short, and what it leaves of the copy is wasted.
            let useful = (2 * self.sent).clamp(FEWEST_PACKETS * len, PACKETS * len);
            let useful = useful.min(len + following);
            self.ahead.restart(offset, useful);
            if append_from(pages, offset, useful, &mut self.ahead.buffer).is_none() {
                return sink.fill_from(pages, offset);
            }
            self.ahead.pages = Some(Arc::clone(pages));
            self.sent = 0;
        }
        sink.copy_payload(self.ahead.bytes()[self.sent..].into(), way);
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
        if !self.behind.continues(pages, offset) || self.behind.bytes().len() >= PACKETS * len {
            self.write_behind();
        }
        if landing == Landing::Soon || (landing == Landing::Now && self.behind.pages.is_some()) {
            pages.reaches(offset, len).then_some(())?;
            if self.behind.pages.is_none() {
                self.behind.restart(offset, PACKETS * len);
                self.behind.pages = Some(Arc::clone(pages));
            }
            self.behind.next = offset + len as u64;
            source.append_payload(&mut self.behind.buffer, way);
            return if landing == Landing::Now { self.write_behind_now().ok() } else { Some(()) };
        }
        self.write_behind_now().ok()?;
        // The kernel copies in no fixed order, so the last cache line gets a call of its own.
        let last_line = (offset as usize + len - 1) % CACHE_LINE + 1;
        let first = if landing == Landing::InOrder { len.saturating_sub(last_line) } else { 0 };
        if first > 0 {
            source.split(first).copy_to(pages, offset)?;
        }
        source.copy_to(pages, offset + first as u64)
    }

    /// Call it before a completion, and before the driver can have the adapter again. Either may
    /// take the memory away.
    #[inline(always)]
    pub(super) fn write_behind(&mut self) {
        if self.behind.pages.is_some() {
            self.write_behind_between_packets();
        }
    }

    /// No packet is there to fail with the copy, so the message's next one is made to.
    #[inline(never)]
    fn write_behind_between_packets(&mut self) {
        if let Err(pages) = self.write_behind_now() {
            let next = pages.address() + self.behind.next;
            pages.exclude(next..next + 1);
        }
    }

    fn write_behind_now(&mut self) -> Result<(), Arc<ProcessPages>> {
        let Some(pages) = self.behind.pages.take() else { return Ok(()) };
        let bytes = self.behind.bytes();
        Source::from(bytes).copy_to(&pages, self.behind.next - bytes.len() as u64).ok_or(pages)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use ferrib_hca::ProcessMemory;

    use super::*;

    #[test]
    fn a_copy_lies_in_its_cache_lines_as_it_does_in_the_process() {
        let mut run = Run::default();
        for (offset, len) in [(0, 128 << 10), (4096 + 17, 4096), (63, 1 << 20)] {
            run.restart(offset, len);
            run.buffer.resize(run.padding + len, 0);
            assert_eq!(run.bytes().as_ptr().addr() % CACHE_LINE, offset as usize % CACHE_LINE);
        }
    }

    #[test]
    fn a_message_fails_if_bytes_that_were_put_off_cannot_be_written() {
        let unwritable = ProcessMemory::new(File::open("/dev/zero").unwrap());
        let pages = ProcessPages::around(Some(Arc::new(unwritable)), 1 << 20, 1 << 20, true);
        let (pages, way) = (Arc::new(pages.unwrap()), &mut Copier::new(false));
        let mut staging = Staging::default();
        let mut write = |staging: &mut Staging, offset, landing| {
            staging.write(&pages, offset, [7; 256][..].into(), landing, way).is_some()
        };
        assert!(write(&mut staging, 0, Landing::Soon));
        staging.write_behind();
        assert!(!write(&mut staging, 256, Landing::Soon));
        assert!(write(&mut staging, 512, Landing::Soon));
        assert!(!write(&mut staging, 768, Landing::Now));
        assert!(pages.reaches(257, 4096), "a packet that has failed costs no bytes their reach");
    }
}
