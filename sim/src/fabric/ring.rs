//! A queue of packets in shared memory, with one writer and one reader.
//!
//! A slot starts with a word that holds its sequence number and the packet's length. A small
//! packet follows in the slot itself, so that one cache line brings both the header and the bytes.
//! Larger packets lie end to end in the bulk area, at offsets that each side works out alone.
//! That area is *narrow* at first. A busy ring widens it beyond a core's own cache, where lines
//! change hands faster. Most rings of a large fabric carry only a few packets, so a new one has
//! pages just for its start.
//!
//! A fence after stores that bypass the cache takes longer than a packet's bytes do. So such packets
//! go in *trains*: the first one's word is held back, which hides them all until their one fence.
//!
//! Nothing that the other side writes is used as an offset or a bound: whatever it stores, it can
//! only garble or lose the packets of this ring.

use std::cell::{Cell, UnsafeCell};
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::region::{Padded, Region, Shared};

/// The longest packet that a slot's word can describe.
pub(super) const MAX_PACKET: usize = (1 << 14) - 1;
/// Marks a packet that ends in its CRCs.
const SEALED: u32 = 1 << 15;
/// Marks a packet that was placed with the bulk area wide.
const WIDENED: u32 = 1 << 14;

const SLOTS: u32 = 512;
/// A writer that waits for room sleeps on while so many packets remain: half of what a wide ring
/// holds at the largest MTU, and more than lie between two of the reader's publications.
const BACKLOG: u32 = SLOTS / 4;
/// Far enough that the reader is not polling the slot, and near enough to be written soon.
const PREFETCH_SLOTS: u32 = 3;
/// The most packets that share a fence.
const TRAIN: u32 = 8;
const INLINE: usize = 124;
const NARROW: u32 = 256 << 10;
const WIDE: u32 = 1 << 20;
/// How far a ring gets with the pages that it has at first.
const FIRST_PAGES: Position = Position { slot: 28, bulk: 7 << 10 };
/// Both sizes put the `NARROW` bytes before this count in the same place, so it can widen here.
const WIDEN_AT: u32 = 2 * WIDE + NARROW;
/// An idle writer prefetches room for a packet of the largest MTU, a few lines at each poll.
const PREFETCH_BYTES: u32 = 4096 + 2 * LINE;
const LINES_PER_PREFETCH: u32 = 6;
const LINE: u32 = 64;
/// Puts the payload after an LRH and a BTH at the start of a cache line.
const LEAD: usize = 64 - 20;
/// A packet that starts near the end of the bulk area runs on into this, and so is never split.
const OVERHANG: usize = (LEAD + MAX_PACKET).next_multiple_of(128);

#[repr(C, align(128))]
struct Slot {
    word: AtomicU32,
    bytes: UnsafeCell<[u8; INLINE]>,
}

#[repr(C)]
struct Memory {
    /// The reader's [`Position`], published now and then.
    consumed: Padded<AtomicU64>,
    /// Set by a reader that has stopped looking at this ring, to its [`Position::request`].
    wants_packets: Padded<AtomicU32>,
    /// Set by a writer that has found the ring full.
    wants_room: Padded<AtomicU32>,
    slots: [Slot; SLOTS as usize],
    bulk: UnsafeCell<[u8; WIDE as usize + OVERHANG]>,
}

#[cfg(test)]
pub(super) const FIRST_SLOT: usize = offset_of!(Memory, slots);

// SAFETY: the cells are reached only through raw pointers, by copies that trust no content.
unsafe impl Sync for Memory {}
// SAFETY: it consists of atomics and cells of bytes.
unsafe impl Shared for Memory {
    // The reader looks at the slot after the last packet.
    const FIRST_PARTS: &[(usize, usize)] = &[
        (0, offset_of!(Self, slots) + (FIRST_PAGES.slot as usize + 1) * size_of::<Slot>()),
        (offset_of!(Self, bulk), FIRST_PAGES.bulk as usize),
    ];
}

impl Memory {
    const NARROW_LEN: usize = size_of::<Self>() - (WIDE - NARROW) as usize;

    #[inline(always)]
    fn word(&self, at: Position) -> &AtomicU32 {
        &self.slots[(at.slot % SLOTS) as usize].word
    }

    /// Where a packet lies. At least `len` bytes follow, if `len` is at most [`MAX_PACKET`].
    #[inline(always)]
    fn packet(&self, at: Position, len: usize, flags: u32) -> *mut u8 {
        if len <= INLINE {
            self.slots[(at.slot % SLOTS) as usize].bytes.get().cast()
        } else {
            self.bulk_byte(at.bulk, flags).wrapping_add(LEAD)
        }
    }

    #[inline(always)]
    fn bulk_byte(&self, count: u32, flags: u32) -> *mut u8 {
        self.bulk.get().cast::<u8>().wrapping_add((count & (bulk_len(flags) - 1)) as usize)
    }
}

#[inline(always)]
fn bulk_len(flags: u32) -> u32 {
    if flags & WIDENED == 0 { NARROW } else { WIDE }
}

/// Starts to take a cache line from the reader, so that a later store to it does not wait.
#[inline(always)]
fn prefetch_line<T>(_address: *mut T) {
    // SAFETY: a prefetch changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

#[inline(always)]
fn prefetch_to_read(_address: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// Puts the stores that have bypassed the cache before all later ones.
#[inline(always)]
pub(crate) fn fence_streams() {
    // SAFETY: every x86-64 has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Makes the memory of an empty ring.
pub(super) fn allocate() -> io::Result<OwnedFd> {
    Region::<Memory>::allocate("ferrib-ring")
}

/// How many slots and bulk bytes have gone by.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Position {
    slot: u32,
    bulk: u32,
}

impl Position {
    #[inline(always)]
    fn after(self, len: usize) -> Self {
        let bulk = if len <= INLINE { 0 } else { (LEAD + len + 63) as u32 & !63 };
        Self { slot: self.slot.wrapping_add(1), bulk: self.bulk.wrapping_add(bulk) }
    }

    /// Whether this is at most so many slots and bulk bytes ahead of `other`.
    #[inline(always)]
    fn is_within(self, other: Self, slots: u32, bulk: u32) -> bool {
        self.slot.wrapping_sub(other.slot) <= slots && self.bulk.wrapping_sub(other.bulk) <= bulk
    }

    /// The upper half of the word that fills this slot. Fresh memory matches no first lap.
    #[inline(always)]
    fn tag(self) -> u32 {
        self.slot.wrapping_add(1) & 0xffff
    }

    /// Asks for the packet in this slot. It is never zero.
    #[inline(always)]
    fn request(self) -> u32 {
        self.slot | 1 << 31
    }
}

/// The end that packets go into.
pub(super) struct Writer {
    memory: Region<Memory>,
    next: Position,
    consumed: Position,
    /// Whether it has only its first pages. `consumed` then leaves room for no more than those.
    is_new: bool,
    /// [`WIDENED`], or nothing.
    width: u32,
    /// The bulk count at which to try widening, until that has been done.
    widen_at: u32,
    /// The bulk count up to which lines have been prefetched.
    prefetched: u32,
    /// The slot of a train's first packet, and the word that it has yet to get.
    train: Cell<Option<(u32, u32)>>,
}

impl Writer {
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let Position { slot, bulk } = FIRST_PAGES;
        Ok(Self {
            memory: Region::map(file)?,
            next: Position::default(),
            consumed: Position { slot: slot.wrapping_sub(SLOTS), bulk: bulk.wrapping_sub(NARROW) },
            is_new: true,
            width: 0,
            widen_at: WIDEN_AT,
            prefetched: 0,
            train: Cell::new(None),
        })
    }

    /// Where to build a packet of `len` bytes, if there was room when [`Self::refresh`] last looked.
    #[inline(always)]
    pub fn reserve(&self, len: usize) -> Option<*mut u8> {
        let fits = self.next.after(len).is_within(self.consumed, SLOTS, bulk_len(self.width));
        (len <= MAX_PACKET && fits).then(|| self.memory.packet(self.next, len, self.width))
    }

    /// Hands over the packet that was built where [`Self::reserve`] said.
    #[inline(always)]
    pub fn commit(&mut self, len: usize, sealed: bool) {
        self.memory.word(self.next).store(self.word(len, sealed), Release);
        self.advance(len);
    }

    /// The same for a packet that is still to be [fenced](fence_streams). It and all later ones
    /// reach the reader at [the train's end](Self::end_train).
    pub fn commit_to_train(&mut self, len: usize) {
        // Headers are stored as usual, and all later stores would wait for their line.
        prefetch_line(self.memory.bulk_byte(self.next.after(len).after(len).bulk, self.width));
        let Some((first, _)) = self.train.get() else {
            self.train.set(Some((self.next.slot, self.word(len, false))));
            return self.advance(len);
        };
        self.commit(len, false);
        if self.next.slot.wrapping_sub(first) >= TRAIN {
            self.end_train();
        }
    }

    #[inline(always)]
    pub fn end_train(&self) {
        if let Some((slot, word)) = self.train.get() {
            std::hint::cold_path();
            self.train.set(None);
            fence_streams();
            self.memory.word(Position { slot, bulk: 0 }).store(word, Release);
        }
    }

    #[inline(always)]
    fn word(&self, len: usize, sealed: bool) -> u32 {
        self.next.tag() << 16 | self.width | if sealed { SEALED } else { 0 } | len as u32
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        self.next = self.next.after(len);
        let soon = Position { slot: self.next.slot.wrapping_add(PREFETCH_SLOTS), bulk: 0 };
        prefetch_line(self.memory.word(soon).as_ptr());
        if self.next.bulk >= self.widen_at {
            self.widen();
        }
    }

    /// Takes back the next slot, which the reader is polling, just ahead of a packet for it.
    #[inline(always)]
    pub fn prefetch_slot(&self) {
        prefetch_line(self.memory.word(self.next).as_ptr());
    }

    #[cold]
    fn widen(&mut self) {
        self.widen_at = u32::MAX;
        if self.memory.fill(size_of::<Memory>()).is_ok() {
            self.width = WIDENED;
        }
    }

    /// Spends an idle moment on making the next long packet quicker to write.
    #[inline(always)]
    pub fn prepare(&mut self) {
        let ahead = self.prefetched.wrapping_sub(self.next.bulk);
        if ahead != PREFETCH_BYTES {
            self.prefetch_bulk(if ahead < PREFETCH_BYTES { ahead } else { 0 });
        }
    }

    #[inline(never)]
    fn prefetch_bulk(&mut self, from: u32) {
        let to = (from + LINES_PER_PREFETCH * LINE).min(PREFETCH_BYTES);
        let start = self.memory.bulk_byte(self.next.bulk, self.width);
        (from..to)
            .step_by(LINE as usize)
            .for_each(|at| prefetch_line(start.wrapping_add(at as usize)));
        self.prefetched = self.next.bulk.wrapping_add(to);
    }

    /// Learns how far the reader has come, and says whether it has moved. Short of memory, a new
    /// ring stays full.
    pub fn refresh(&mut self) -> bool {
        if self.is_new {
            // Where the call is unknown or forbidden, each page is allocated as it is touched.
            if let Err(error) = self.memory.fill(Memory::NARROW_LEN)
                && matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EFAULT))
            {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| tracing::error!("a ring of the fabric cannot grow: {error}"));
                return false;
            }
            self.is_new = false;
        }
        let word = self.memory.consumed.load(Acquire);
        let consumed = Position { slot: (word >> 32) as u32, bulk: word as u32 };
        std::mem::replace(&mut self.consumed, consumed) != consumed
    }

    /// Asks to be told of room. Refresh afterwards, for room that was made meanwhile.
    pub fn want_room(&self) {
        self.memory.wants_room.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the reader must be told of what was committed. True once for each time it asks.
    #[inline(always)]
    pub fn reader_must_be_told(&self) -> bool {
        let request = self.memory.wants_packets.load(Relaxed);
        request != 0
            && request != self.next.request()
            && self.memory.wants_packets.swap(0, SeqCst) != 0
    }
}

/// The packet at the head of a ring. The writer may change its bytes at any time.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub start: *const u8,
    pub len: usize,
    /// Whether it ends in its CRCs, which `len` then includes.
    pub sealed: bool,
}

/// The end that packets come out of.
pub(super) struct Reader {
    memory: Region<Memory>,
    next: Position,
    published: Position,
}

impl Reader {
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let start = Position::default();
        Ok(Self { memory: Region::map(file)?, next: start, published: start })
    }

    /// The next packet, whose `len` bytes are mapped while this reader lives.
    #[inline(always)]
    pub fn peek(&self) -> Option<Head> {
        let word = self.memory.word(self.next).load(Acquire);
        (word >> 16 == self.next.tag()).then(|| {
            let len = word as usize & MAX_PACKET;
            Head {
                start: self.memory.packet(self.next, len, word),
                len,
                sealed: word & SEALED != 0,
            }
        })
    }

    /// While a long packet of `len` bytes is taken, starts to fetch the next and the slot after it.
    #[inline(never)]
    pub fn prefetch_after(&self, len: usize) {
        let second = self.next.after(len);
        let word = self.memory.word(second).load(Relaxed);
        let len = word as usize & MAX_PACKET;
        if word >> 16 == second.tag() {
            prefetch_to_read(self.memory.word(second.after(len)).as_ptr().cast());
            let start = self.memory.packet(second, len, word);
            (0..len).step_by(LINE as usize).for_each(|at| prefetch_to_read(start.wrapping_add(at)));
        }
    }

    /// A private copy of the next packet, and its place in the ring.
    pub fn copy(&self) -> Option<(Vec<u8>, Head)> {
        // SAFETY: `peek` gives a range inside the mapping, which `self` keeps alive.
        self.peek().map(|head| (unsafe { copy_out(head.start, head.len) }, head))
    }

    /// Moves past the packet that was peeked, and says whether it is time to [`Self::publish`].
    #[inline(always)]
    pub fn release(&mut self, len: usize) -> bool {
        self.next = self.next.after(len);
        !self.next.is_within(self.published, SLOTS / 8, NARROW / 8)
    }

    /// Returns the released room to the writer, and says whether the writer must be told.
    pub fn publish(&mut self) -> bool {
        self.published = self.next;
        let word = u64::from(self.next.slot) << 32 | u64::from(self.next.bulk);
        self.memory.consumed.store(word, Release);
        // Pairs with the fence in `want_room`.
        fence(SeqCst);
        self.memory.wants_room.load(Relaxed) != 0
            && !self.has_backlog()
            && self.memory.wants_room.swap(0, SeqCst) != 0
    }

    fn has_backlog(&self) -> bool {
        let later = Position { slot: self.next.slot.wrapping_add(BACKLOG), bulk: 0 };
        self.memory.word(later).load(Relaxed) >> 16 == later.tag()
    }

    /// Asks to be told of the next packet, unless it is there already (`false`).
    pub fn want_packets(&self) -> bool {
        self.memory.wants_packets.store(self.next.request(), Relaxed);
        fence(SeqCst);
        let empty = self.peek().is_none();
        if !empty {
            self.memory.wants_packets.store(0, Relaxed);
        }
        empty
    }

    /// Whether the writer has yet to answer [`Self::want_packets`].
    pub fn is_wanting(&self) -> bool {
        self.memory.wants_packets.load(Acquire) != 0
    }

    pub fn position(&self) -> Position {
        self.next
    }
}

/// Copies bytes that another process may be writing.
///
/// # Safety
///
/// `len` bytes must be mapped at `start`.
pub(super) unsafe fn copy_out(start: *const u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the caller vouches for the source, and the new vector cannot overlap it.
    unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
    bytes
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const SIZES: [usize; 6] = [0, 28, INLINE, INLINE + 1, 4116, MAX_PACKET];

    fn ring() -> (Writer, Reader) {
        let file = allocate().unwrap();
        (Writer::map(&file).unwrap(), Reader::map(&file).unwrap())
    }

    fn push(writer: &mut Writer, bytes: &[u8]) -> bool {
        writer.refresh();
        let Some(start) = writer.reserve(bytes.len()) else { return false };
        // SAFETY: `reserve` gave room for this many bytes.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        writer.commit(bytes.len(), false);
        true
    }

    fn pop(reader: &mut Reader) -> Option<Vec<u8>> {
        let (bytes, head) = reader.copy()?;
        if reader.release(head.len) {
            reader.publish();
        }
        Some(bytes)
    }

    proptest! {
        #![proptest_config(crate::seeded(8))]

        /// Each round fills the ring with packets of some sizes in turn, and takes some out.
        #[test]
        fn packets_of_every_size_come_out_whole_and_in_order(
            rounds in vec((vec(select(&SIZES[..]), 1..6), 0..600), 1..60),
        ) {
            let (mut writer, mut reader) = ring();
            let mut expected = VecDeque::new();
            for (sizes, taken) in rounds {
                for size in sizes.into_iter().cycle() {
                    let packet = vec![writer.next.slot as u8; size];
                    if !push(&mut writer, &packet) {
                        prop_assert!(!expected.is_empty(), "an empty ring is never full");
                        break;
                    }
                    expected.push_back(packet);
                }
                for _ in 0..taken {
                    prop_assert!(pop(&mut reader) == expected.pop_front());
                }
            }
        }

        #[test]
        fn whatever_the_other_side_stores_every_packet_lies_inside_the_ring(
            steps in vec((any::<u16>(), 0..WIDE, 0..2 * MAX_PACKET), 0..5000),
        ) {
            let (mut writer, mut reader) = ring();
            for (flags_and_len, error, len) in steps {
                let word = reader.next.tag() << 16 | u32::from(flags_and_len);
                reader.memory.word(reader.next).store(word, Relaxed);
                let head = reader.peek().unwrap();
                prop_assert!(is_inside(&reader.memory, head.start, head.len));
                reader.release(head.len);

                let lie = u64::from(writer.next.slot) << 32 | u64::from(writer.next.bulk ^ error);
                writer.memory.consumed.store(lie, Relaxed);
                writer.refresh();
                if let Some(start) = writer.reserve(len) {
                    prop_assert!(is_inside(&writer.memory, start, len));
                    writer.commit(len, false);
                }
            }
        }
    }

    fn is_inside(memory: &Memory, start: *const u8, len: usize) -> bool {
        start as usize - std::ptr::from_ref(memory) as usize + len <= size_of::<Memory>()
    }

    #[test]
    fn packets_keep_their_order_when_the_sequence_number_wraps() {
        let (mut writer, mut reader) = ring();
        for number in 0..70_000_u32 {
            assert!(push(&mut writer, &number.to_le_bytes()));
            assert_eq!(pop(&mut reader).unwrap(), number.to_le_bytes());
            assert_eq!(pop(&mut reader), None);
        }
    }

    #[test]
    fn a_train_hides_its_packets_and_those_behind_until_it_ends_or_is_full() {
        let (mut writer, mut reader) = ring();
        let add = |writer: &mut Writer, len| {
            writer.reserve(len).unwrap();
            writer.commit_to_train(len);
        };
        let mut lengths = || Vec::from_iter(std::iter::from_fn(|| Some(pop(&mut reader)?.len())));
        assert!(push(&mut writer, b"a"));
        add(&mut writer, 2000);
        assert!(push(&mut writer, b"bc"));
        assert_eq!(lengths(), [1]);
        writer.end_train();
        assert_eq!(lengths(), [2000, 2]);
        (0..=TRAIN).for_each(|_| add(&mut writer, 1024));
        assert_eq!(lengths(), [1024; TRAIN as usize]);
    }

    #[test]
    fn a_new_ring_touches_only_the_few_pages_that_it_has() {
        for (len, count) in [(INLINE, 28), (290, 18), (4116, 1)] {
            let file = allocate().unwrap();
            let mut writer = Writer::map(&file).unwrap();
            let mut reader = Reader::map(&file).unwrap();
            let bytes = || rustix::fs::fstat(&file).unwrap().st_blocks as usize * 512;
            let at_first = bytes();
            let mut sent = 0;
            while let Some(start) = writer.reserve(len) {
                // SAFETY: `reserve` gave room for this many bytes.
                unsafe { start.write_bytes(7, len) };
                writer.commit(len, false);
                sent += 1;
            }
            assert_eq!([sent, std::iter::from_fn(|| pop(&mut reader)).count()], [count; 2]);
            assert!(bytes() == at_first && at_first <= 3 * rustix::param::page_size());
            assert!(push(&mut writer, &[7; 4116]));
        }
    }

    #[test]
    fn a_ring_takes_its_full_memory_only_once_it_is_busy() {
        let file = allocate().unwrap();
        let mut writer = Writer::map(&file).unwrap();
        let mut reader = Reader::map(&file).unwrap();
        let kib = || rustix::fs::fstat(&file).unwrap().st_blocks / 2;
        let mut lap = || {
            let packets = (0..).take_while(|&turn| push(&mut writer, &[turn as u8; 4116])).count();
            (0..packets).for_each(|turn| assert_eq!(pop(&mut reader).unwrap(), [turn as u8; 4116]));
            packets
        };
        assert!((0..8).all(|_| lap() < 64) && kib() < 350);
        let widest = (0..4).map(|_| lap()).max();
        // An old kernel cannot widen it.
        match Region::<Memory>::map(allocate().unwrap()).unwrap().fill(size_of::<Memory>()) {
            Ok(()) => assert!(widest > Some(240) && kib() > 1024),
            Err(_) => assert!(widest < Some(64) && kib() < 350),
        }
    }

    #[test]
    fn each_side_is_told_once_and_only_when_it_asked() {
        let (mut writer, mut reader) = ring();
        assert!(push(&mut writer, b"a") && !writer.reader_must_be_told());
        assert!(!reader.want_packets() && pop(&mut reader).is_some() && reader.want_packets());
        assert!(!writer.reader_must_be_told(), "it has all that there is");
        assert!(push(&mut writer, b"b") && writer.reader_must_be_told());
        assert!(!writer.reader_must_be_told() && !reader.publish());
        writer.want_room();
        assert!(reader.publish() && !reader.publish());
    }

    #[test]
    fn a_writer_that_waits_is_told_once_most_of_the_ring_is_free() {
        let (mut writer, mut reader) = ring();
        let filled = (0..).take_while(|_| push(&mut writer, b"a")).count() as u32;
        assert_eq!(filled, SLOTS);
        writer.want_room();
        let mut is_told = |_: &u32| reader.release(1) && reader.publish();
        let left = (0..SLOTS).rev().find(&mut is_told).expect("it is never told");
        assert!((1..=BACKLOG).contains(&left), "{left} packets were left");
    }

    #[test]
    fn memory_that_could_shrink_is_refused() {
        let flags = rustix::fs::MemfdFlags::ALLOW_SEALING;
        let unsealed = rustix::fs::memfd_create("unsealed", flags).unwrap();
        rustix::fs::ftruncate(&unsealed, size_of::<Memory>() as u64).unwrap();
        assert!(Reader::map(&unsealed).is_err());
        assert!(rustix::fs::ftruncate(allocate().unwrap(), 0).is_err());
    }
}
