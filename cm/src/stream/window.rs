//! The stream's protocol: what may be sent, and what may have come. No I/O.
//!
//! Each side has a ring of [`RING_LEN`] bytes, which the other fills in order. There is one kind of
//! message, an RDMA write with immediate data, which may have no bytes. The immediate data say how
//! much of its own ring the sender has freed, and whether its bytes end here.

use std::ops::Range;

pub(super) const RING_LEN: usize = 256 << 10;
/// The most bytes in one message, so that the two sides work on a long write together.
pub(super) const MESSAGE_LEN: usize = RING_LEN / 4;
/// Less freed room than this is not worth a message of its own.
const WORTH_REPORTING: u64 = RING_LEN as u64 / 4;
const END: u32 = 1 << 31;

/// A message to send: these bytes of our ring go to the same place in the peer's.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub bytes: Range<usize>,
    pub immediate: u32,
}

/// How far the two directions have come, in bytes from their start.
#[derive(Debug, Default)]
pub(super) struct Window {
    /// Ours: given by the program, posted, and read by the peer's program.
    written: u64,
    posted: u64,
    freed: u64,
    /// The peer's: arrived, read by the program, and reported as such.
    received: u64,
    read: u64,
    reported: u64,
    /// Whether the program has written its last, and whether that is posted.
    pub is_shut: bool,
    is_end_posted: bool,
    /// Whether the program has gone, so that what it has read is reported however little that is.
    pub is_closing: bool,
    has_peer_ended: bool,
}

/// The bytes of a ring from `from` on, as far as `to`, the ring's end, and one message go.
fn place(from: u64, to: u64) -> Range<usize> {
    let start = (from % RING_LEN as u64) as usize;
    start..RING_LEN.min(start + MESSAGE_LEN.min((to - from) as usize))
}

impl Window {
    /// Where the program may write next.
    pub fn writable(&self) -> Range<usize> {
        place(self.written, self.freed + RING_LEN as u64)
    }

    pub fn note_written(&mut self, len: usize) {
        self.written += len as u64;
    }

    /// What the program may read next.
    pub fn readable(&self) -> Range<usize> {
        place(self.read, self.received)
    }

    pub fn note_read(&mut self, len: usize) {
        self.read += len as u64;
    }

    /// Whether the peer has sent its last.
    pub fn has_peer_ended(&self) -> bool {
        self.has_peer_ended
    }

    /// Whether all that the program has written has been posted, and its end too if it has one.
    pub fn is_posted(&self) -> bool {
        self.posted == self.written && self.is_end_posted == self.is_shut
    }

    /// Whether the peer has said that its program read all that ours wrote.
    pub fn is_read_by_peer(&self) -> bool {
        self.freed == self.written
    }

    /// The next message, if one is due. It counts as posted.
    pub fn next_message(&mut self) -> Option<Message> {
        let freed = self.read - self.reported;
        if self.is_posted() && freed < if self.is_closing { 1 } else { WORTH_REPORTING } {
            return None;
        }
        let bytes = place(self.posted, self.written);
        self.posted += bytes.len() as u64;
        self.reported = self.read;
        self.is_end_posted = self.is_shut && self.posted == self.written;
        Some(Message { bytes, immediate: freed as u32 | if self.is_end_posted { END } else { 0 } })
    }

    /// Takes a message of `len` bytes, unless it breaks the rules. Nothing changes then.
    pub fn receive(&mut self, len: usize, immediate: u32) -> Result<(), &'static str> {
        let freed = self.freed + u64::from(immediate & !END);
        let allowed = place(self.received, self.reported + RING_LEN as u64);
        if freed > self.posted {
            return Err("it has freed more than was sent");
        }
        if len > allowed.len() {
            return Err("it has sent more than there was room for");
        }
        if len > 0 && self.has_peer_ended {
            return Err("it has sent bytes after their end");
        }
        self.freed = freed;
        self.received += len as u64;
        self.has_peer_ended |= immediate & END != 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_writer_stalls_only_once_three_quarters_of_the_ring_are_unread() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut writer, mut reader) = (Window::default(), Window::default());
        let mut wire = VecDeque::new();
        let mut stalls = 0;
        for _ in 0..100_000 {
            let len = random.usize(..MESSAGE_LEN) >> random.u8(..12);
            match random.u8(..4) {
                0 => writer.note_written(writer.writable().len().min(len)),
                1 => reader.note_read(reader.readable().len().min(len)),
                2 => wire.extend(writer.next_message()),
                _ => {
                    let Some(Message { bytes, immediate }) = wire.pop_front() else { continue };
                    assert_eq!(bytes.start as u64, reader.received % RING_LEN as u64);
                    reader.receive(bytes.len(), immediate).unwrap();
                }
            }
            while let Some(report) = reader.next_message() {
                writer.receive(report.bytes.len(), report.immediate).unwrap();
            }
            let unread = (writer.written - reader.read) as usize;
            assert!(unread <= RING_LEN);
            assert!(!writer.writable().is_empty() || unread > RING_LEN / 4 * 3);
            stalls += usize::from(writer.writable().is_empty());
        }
        assert!(stalls > 0 && reader.read > 100 * RING_LEN as u64);
    }

    #[test]
    fn the_end_comes_with_the_last_bytes() {
        let mut window = Window::default();
        window.note_written(MESSAGE_LEN);
        window.note_written(5);
        window.is_shut = true;
        let messages = Vec::from_iter(std::iter::from_fn(|| window.next_message()));
        let last = Message { bytes: 65_536..65_541, immediate: 0x8000_0000 };
        assert_eq!(messages, [Message { bytes: 0..65_536, immediate: 0 }, last]);
    }

    #[test]
    fn a_peer_that_breaks_the_rules_is_refused() {
        let mut window = Window::default();
        assert!(window.receive(0, 1).unwrap_err().contains("freed more"));
        (0..4).for_each(|_| window.receive(MESSAGE_LEN, 0).unwrap());
        assert!(window.receive(1, 0).unwrap_err().contains("room"));
        window.note_read(MESSAGE_LEN);
        assert!(window.next_message().is_some());
        window.receive(1, END).unwrap();
        assert!(window.receive(1, 0).unwrap_err().contains("after their end"));
    }
}
