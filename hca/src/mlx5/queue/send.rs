//! Send queues.

use std::ptr::NonNull;

use ferrib_wire::Qpn;
use zerocopy::{Immutable, IntoBytes};

use super::registers::Record;
use super::{Registers, Sge};
use crate::attributes::QpKind;
use crate::bus::Iova;
use crate::error::at_most;
use crate::mlx5::layout::segments::{
    AddressVector, Atomic, Control, Data, EthernetSegment, INLINE, MAX_OCTWORDS, OCTWORD,
    OCTWORDS_PER_WQEBB, RemoteAddress, UmrControl, WQEBB, control, key_mask, opcode, record,
    translation, umr,
};
use crate::mlx5::layout::{Mkc, access_mode};
use crate::{Result, barrier};

/// Where a send queue lies, and how it is rung.
#[derive(Clone, Copy, Debug)]
pub struct SendGeometry {
    pub qpn: Qpn,
    pub ring: NonNull<u8>,
    /// A power of two.
    pub blocks: u32,
    pub record: NonNull<u8>,
    /// The offset in the BAR of the doorbell register's first half.
    pub doorbell: usize,
    /// The bit that selects the other half.
    pub doorbell_toggle: usize,
    /// The fence that this device needs before a key is bound.
    pub bind_fence: u8,
}

/// What a WQE asks for.
#[derive(Clone, Copy, Debug)]
pub enum SendOpcode {
    Send,
    SendImmediate(u32),
    SendInvalidate(u32),
    Write,
    WriteImmediate(u32),
    Read,
    CompareSwap,
    FetchAdd,
}

/// How a WQE is to be carried out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flags {
    pub signalled: bool,
    pub solicited: bool,
    /// Waits for earlier reads and atomics.
    pub fence: bool,
}

/// The memory and the rights that a free key is given.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// The key, with its new tag.
    pub key: u32,
    pub address: Iova,
    pub len: u32,
    pub remote_read: bool,
    pub remote_write: bool,
}

/// The producer's side of a send queue.
pub struct SendRing {
    ring: NonNull<u8>,
    /// The ring's size in bytes, less one.
    mask: usize,
    /// Blocks written so far.
    head: u16,
    /// The fence that the next WQE owes to a UMR before it.
    owed_fence: u8,
    bind_fence: u8,
    qpn: Qpn,
    /// The start of the newest WQE.
    newest: [u8; 8],
    record: Record,
    doorbell: usize,
    doorbell_toggle: usize,
    registers: Registers,
}

// SAFETY: the pointers name DMA memory, which belongs to no thread.
unsafe impl Send for SendRing {}

impl SendRing {
    /// The blocks that hold `depth` of the largest WQEs that such a QP can be given.
    ///
    /// `max_wqe_len` is the device's limit.
    pub fn blocks_for(
        kind: QpKind,
        depth: u32,
        pieces: u32,
        inline: u32,
        max_wqe_len: usize,
    ) -> Result<u32> {
        /// An RDMA read's WQE may be no longer than this, whatever the device allows for others.
        const MAX_READ_LEN: usize = 512;
        /// A 16-bit counter must tell all outstanding WQEs apart.
        const MAX_BLOCKS: u32 = 1 << 15;

        let (headers, least) = match kind {
            QpKind::Reliable => (
                size_of::<RemoteAddress>(),
                size_of::<UmrControl>() + size_of::<Mkc>() + umr::ALIGNMENT,
            ),
            QpKind::Unreliable => (size_of::<RemoteAddress>(), 0),
            _ => (size_of::<AddressVector>(), 0),
        };
        let room = |len: usize| len.saturating_sub(size_of::<Control>() + headers);
        let max_len = max_wqe_len.min(MAX_OCTWORDS * OCTWORD);
        at_most(
            "the number of pieces",
            pieces,
            (room(max_len.min(MAX_READ_LEN)) / OCTWORD) as u64,
        )?;
        at_most("the inline size", inline, room(max_len).saturating_sub(size_of::<u32>()) as u64)?;
        let payload = (pieces as usize * OCTWORD).max(size_of::<u32>() + inline as usize);
        let blocks = (size_of::<Control>() + least.max(headers + payload)).div_ceil(WQEBB) as u32;
        at_most("the send depth", depth, MAX_BLOCKS / blocks)?;
        Ok(depth * blocks)
    }

    /// `key` with the next of its 256 tags.
    #[inline]
    pub fn next_tag(key: u32) -> u32 {
        key & !0xff | u32::from((key as u8).wrapping_add(1))
    }

    /// # Safety
    ///
    /// `geometry` must describe a new or reset QP of the device behind `registers`. Its memory
    /// must outlive the value, and have no other producer.
    pub unsafe fn new(geometry: SendGeometry, registers: Registers) -> Self {
        Self {
            ring: geometry.ring,
            mask: geometry.blocks as usize * WQEBB - 1,
            head: 0,
            owed_fence: 0,
            bind_fence: geometry.bind_fence,
            qpn: geometry.qpn,
            newest: [0; 8],
            // SAFETY: a QP's record has both words, and the caller keeps it alive.
            record: unsafe { Record::new(geometry.record, record::SEND) },
            doorbell: geometry.doorbell,
            doorbell_toggle: geometry.doorbell_toggle,
            registers,
        }
    }

    /// Starts over, as the device does when the QP is reset.
    pub fn restart(&mut self) {
        (self.head, self.owed_fence) = (0, 0);
        self.record.publish(0);
    }

    /// What a CQE will call the next WQE.
    #[inline(always)]
    pub fn next_index(&self) -> u16 {
        self.head
    }

    /// Starts a WQE.
    ///
    /// # Safety
    ///
    /// The ring must have room for it, and the device must be free to use whatever it names until
    /// it has completed or the QP has been reset.
    #[inline(always)]
    pub unsafe fn begin(&mut self) -> Wqe<'_> {
        let start = (usize::from(self.head) * WQEBB) & self.mask;
        Wqe { ring: self.ring, start, units: 1, queue: self }
    }

    /// Hands the device all that was written.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) {
        // The adapter may fetch a WQE as soon as the record names it, before any doorbell.
        barrier::dma_write();
        self.record.publish(self.head.into());
        let doorbell = self.doorbell;
        self.doorbell ^= self.doorbell_toggle;
        // SAFETY: both halves of the QP's register lie in its UAR page, as `new` was promised.
        unsafe { self.registers.ring(doorbell, self.newest) }
    }
}

/// A WQE that is being written. Segments are added in the device's order; the control segment,
/// which counts them, comes last.
pub struct Wqe<'a> {
    queue: &'a mut SendRing,
    ring: NonNull<u8>,
    /// The offset of the control segment.
    start: usize,
    units: usize,
}

impl Wqe<'_> {
    #[inline(always)]
    fn unit(&self, index: usize) -> NonNull<[u8; OCTWORD]> {
        let offset = self.start + index * OCTWORD;
        // The first block cannot wrap, which spares the common WQEs the mask.
        let offset = if index < OCTWORDS_PER_WQEBB { offset } else { offset & self.queue.mask };
        // SAFETY: `start` is a block of the ring, and a masked offset is a unit of it.
        unsafe { self.ring.add(offset).cast() }
    }

    /// Adds bytes, and zeros up to a whole unit.
    #[inline(always)]
    fn push_bytes(&mut self, bytes: &[u8]) {
        let (whole, rest) = bytes.as_chunks::<OCTWORD>();
        whole.iter().for_each(|unit| self.push_unit(*unit));
        if !rest.is_empty() {
            self.push_unit(load_short(rest).to_le_bytes());
        }
    }

    #[inline(always)]
    fn push_unit(&mut self, unit: [u8; OCTWORD]) {
        // SAFETY: `begin` was promised room, so the device is not reading this unit.
        unsafe { self.unit(self.units).write(unit) };
        self.units += 1;
    }

    #[inline(always)]
    fn push<T: IntoBytes + Immutable>(&mut self, segment: &T) {
        self.push_bytes(segment.as_bytes());
    }

    #[inline(always)]
    pub fn destination(&mut self, vector: &AddressVector) {
        self.push(vector);
    }

    #[inline(always)]
    pub fn remote(&mut self, address: u64, key: u32) {
        self.push(&RemoteAddress { address: address.into(), key: key.into(), reserved: [0; 4] });
    }

    #[inline(always)]
    pub fn operands(&mut self, swap_or_add: u64, compare: u64) {
        self.push(&Atomic { swap_or_add: swap_or_add.into(), compare: compare.into() });
    }

    #[inline(always)]
    pub fn piece(&mut self, piece: Sge) {
        self.push(&Data::from(piece));
    }

    /// Adds the payload itself.
    #[inline(always)]
    pub fn inline(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let (first, rest) = bytes.split_at(bytes.len().min(OCTWORD - size_of::<u32>()));
        let header = u32::from_le_bytes((INLINE | bytes.len() as u32).to_be_bytes());
        self.push_unit((load_short(first) << u32::BITS | u128::from(header)).to_le_bytes());
        self.push_bytes(rest);
    }

    /// Adds the start of a frame, on a raw send queue.
    pub fn ethernet(&mut self, headers: &[u8]) {
        let (&headers_start, rest) = headers.split_first_chunk().unwrap_or((&[0; 2], &[]));
        let headers_len = (headers.len() as u16).into();
        self.push(&EthernetSegment { headers_len, headers_start, ..EthernetSegment::default() });
        self.push_bytes(rest);
    }

    /// Ends a WQE that moves data.
    #[inline(always)]
    pub fn finish(self, operation: SendOpcode, flags: Flags) {
        let (opcode, immediate) = match operation {
            SendOpcode::Send => (opcode::SEND, 0),
            SendOpcode::SendImmediate(data) => (opcode::SEND_IMMEDIATE, data),
            SendOpcode::SendInvalidate(key) => (opcode::SEND_INVALIDATE, key),
            SendOpcode::Write => (opcode::WRITE, 0),
            SendOpcode::WriteImmediate(data) => (opcode::WRITE_IMMEDIATE, data),
            SendOpcode::Read => (opcode::READ, 0),
            SendOpcode::CompareSwap => (opcode::COMPARE_SWAP, 0),
            SendOpcode::FetchAdd => (opcode::FETCH_ADD, 0),
        };
        let fence = match (flags.fence, std::mem::take(&mut self.queue.owed_fence)) {
            (false, owed) => owed,
            (true, 0) => control::FENCE,
            (true, _) => control::SMALL_FENCE_AND_FENCE,
        };
        let solicited = if flags.solicited { control::SOLICITED } else { 0 };
        self.close(opcode, fence | solicited, flags.signalled, immediate);
    }

    /// Makes this a WQE that binds a free key.
    #[inline]
    pub fn bind(mut self, binding: &Binding, signalled: bool) {
        const PAGES: usize = umr::ALIGNMENT / size_of::<u64>();
        const CHANGED: u64 = key_mask::LEN
            | key_mask::PAGE_SIZE
            | key_mask::START
            | key_mask::REMOTE_INVALIDATE
            | key_mask::TAG
            | key_mask::LOCAL_READ
            | key_mask::LOCAL_WRITE
            | key_mask::REMOTE_READ
            | key_mask::REMOTE_WRITE
            | key_mask::SMALL_FENCE
            | key_mask::FREE;
        const TRANSLATION_UNITS: u16 = (umr::ALIGNMENT / OCTWORD) as u16;

        // The addresses are contiguous, so pages of a quarter of the length keep the list inline.
        let log_page_size = (binding.len | 1).ilog2().saturating_sub(1).max(12);
        let first = binding.address.0 >> log_page_size;
        let last = (binding.address.0 + u64::from(binding.len.saturating_sub(1))) >> log_page_size;
        let mut pages = [0_u64; PAGES];
        for (entry, page) in pages.iter_mut().zip(first..last + 1) {
            *entry = (page << log_page_size | translation::READ | translation::WRITE).to_be();
        }

        let mut context = Mkc::new();
        context
            .set_umr_en(true)
            .set_lr(true)
            .set_lw(binding.remote_write)
            .set_rr(binding.remote_read)
            .set_rw(binding.remote_write)
            .set_access_mode_1_0(access_mode::MTT)
            .set_qpn(Qpn::MULTICAST.get())
            .set_mkey_7_0(binding.key as u8)
            .set_en_rinval(true)
            .set_start_addr(binding.address.0)
            .set_len(binding.len.into())
            .set_translations_octword_size(TRANSLATION_UNITS.into())
            .set_log_page_size(log_page_size as u8);
        self.push(&UmrControl {
            flags: umr::EXPECT_FREE | umr::INLINE,
            translation_units: TRANSLATION_UNITS.into(),
            key_mask: CHANGED.into(),
            ..UmrControl::default()
        });
        self.push(&context);
        self.push(&pages);
        self.queue.owed_fence = control::SMALL_FENCE;
        let fence = self.queue.bind_fence;
        self.close(opcode::UMR, fence, signalled, binding.key);
    }

    /// Makes this a WQE that frees a key.
    #[inline]
    pub fn invalidate(mut self, key: u32, signalled: bool) {
        let key_mask = key_mask::FREE.into();
        self.push(&UmrControl { flags: umr::INLINE, key_mask, ..UmrControl::default() });
        self.push(Mkc::new().set_free(true));
        let fence = std::mem::take(&mut self.queue.owed_fence);
        self.close(opcode::UMR, fence, signalled, key);
    }

    /// Makes this a signalled WQE that frees a key and moves it to the domain `pd`.
    ///
    /// Only a QP of the type REG_UMR may do that.
    pub fn revoke(mut self, key: u32, pd: u32) {
        let key_mask = (key_mask::FREE | key_mask::PD).into();
        self.push(&UmrControl { flags: umr::INLINE, key_mask, ..UmrControl::default() });
        let mut context = Mkc::new();
        context.set_free(true).set_pd(pd).set_qpn(Qpn::MULTICAST.get()).set_mkey_7_0(key as u8);
        self.push(&context);
        self.close(opcode::UMR, control::SMALL_FENCE, true, key);
    }

    #[inline(always)]
    fn close(self, opcode: u8, flags: u8, signalled: bool, immediate: u32) {
        let flags = flags | if signalled { control::SIGNALLED } else { 0 };
        let (head, qpn) = (self.queue.head, self.queue.qpn);
        let halves = Control::halves(opcode, head, qpn, self.units as u8, flags, immediate);
        // SAFETY: `begin` was promised room, so the device is not reading this unit.
        unsafe { self.unit(0).cast::<[u64; 2]>().write_unaligned(halves) };
        self.queue.newest = halves[0].to_ne_bytes();
        self.queue.head = head.wrapping_add(self.units.div_ceil(OCTWORDS_PER_WQEBB) as u16);
    }
}

/// Fewer than 16 bytes as a little-endian number, read as two words that may overlap.
///
/// Putting a unit together in memory would take a call, and reading it back would stall.
#[inline(always)]
fn load_short(bytes: &[u8]) -> u128 {
    #[inline(always)]
    fn ends<const N: usize>(bytes: &[u8]) -> Option<u128> {
        let widen = |word: &[u8; N]| {
            let mut wide = [0; size_of::<u64>()];
            wide[..N].copy_from_slice(word);
            u128::from(u64::from_le_bytes(wide))
        };
        Some(
            widen(bytes.first_chunk()?)
                | widen(bytes.last_chunk()?) << (8 * ((bytes.len() - N) % N)),
        )
    }

    ends::<8>(bytes)
        .or_else(|| ends::<4>(bytes))
        .or_else(|| ends::<2>(bytes))
        .or_else(|| ends::<1>(bytes))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn short_bytes_of_every_length_are_loaded_in_order_and_padded_with_zeros() {
        let bytes: Vec<u8> = (0xe1..0xf0).collect();
        for len in 0..=bytes.len() {
            let expected = [&bytes[..len], &[0; 16][len..]].concat();
            assert_eq!(super::load_short(&bytes[..len]).to_le_bytes()[..], expected);
        }
    }
}
