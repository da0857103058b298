//! Writing one send WQE, segment by segment.

use std::ptr::NonNull;

use ferrib_wire::Qpn;
use zerocopy::{Immutable, IntoBytes};

use crate::mlx5::layout::segments::{
    Data, EthernetSegment, INLINE, OCTWORD, OCTWORDS_PER_WQEBB, UmrControl, key_mask, translation,
    umr,
};
use crate::mlx5::layout::{Mkc, access_mode};
use crate::provider::{Binding, Sge};

/// A WQE that is being written. Segments are added in the device's order; the control segment,
/// which counts them, is written last.
pub(super) struct Wqe {
    ring: NonNull<u8>,
    /// The ring's size in bytes, less one.
    mask: usize,
    /// The offset of the control segment.
    start: usize,
    /// Its size so far, the control segment included.
    pub octwords: usize,
}

impl Wqe {
    /// # Safety
    ///
    /// `start` must be a WQEBB of the ring. From there on the ring must have room for all that is
    /// added, which the device is not reading.
    #[inline(always)]
    pub unsafe fn new(ring: NonNull<u8>, mask: usize, start: usize) -> Self {
        Self { ring, mask, start, octwords: 1 }
    }

    #[inline(always)]
    fn octword(&self, index: usize) -> NonNull<[u8; OCTWORD]> {
        let offset = self.start + index * OCTWORD;
        // The first WQEBB cannot wrap, which spares the common WQEs the mask.
        let offset = if index < OCTWORDS_PER_WQEBB { offset } else { offset & self.mask };
        // SAFETY: `start` is a WQEBB of the ring, and a masked offset is an octword of it.
        unsafe { self.ring.add(offset).cast() }
    }

    /// Writes the control segment.
    #[inline(always)]
    pub fn finish(self, control: [u64; 2]) {
        // SAFETY: `new` was promised room, so the device is not reading this octword.
        unsafe { self.octword(0).cast::<[u64; 2]>().write_unaligned(control) };
    }

    /// Adds bytes, and zeros up to a whole octword.
    #[inline(always)]
    fn push_bytes(&mut self, bytes: &[u8]) {
        let (whole, rest) = bytes.as_chunks::<OCTWORD>();
        whole.iter().for_each(|octword| self.push_octword(*octword));
        if !rest.is_empty() {
            self.push_octword(load_short(rest).to_le_bytes());
        }
    }

    #[inline(always)]
    fn push_octword(&mut self, octword: [u8; OCTWORD]) {
        // SAFETY: `new` was promised room, so the device is not reading this octword.
        unsafe { self.octword(self.octwords).write(octword) };
        self.octwords += 1;
    }

    #[inline(always)]
    pub fn push<T: IntoBytes + Immutable>(&mut self, segment: &T) {
        self.push_bytes(segment.as_bytes());
    }

    #[inline(always)]
    pub fn data(&mut self, sge: Sge) {
        self.push(&Data::from(sge));
    }

    /// Adds the payload itself.
    #[inline(always)]
    pub fn inline(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let (first, rest) = bytes.split_at(bytes.len().min(OCTWORD - size_of::<u32>()));
        let header = u32::from_le_bytes((INLINE | bytes.len() as u32).to_be_bytes());
        self.push_octword((load_short(first) << u32::BITS | u128::from(header)).to_le_bytes());
        self.push_bytes(rest);
    }

    /// Adds the start of a frame, on a raw send queue.
    pub fn ethernet(&mut self, headers: &[u8]) {
        let (&headers_start, rest) = headers.split_first_chunk().unwrap_or((&[0; 2], &[]));
        let headers_len = (headers.len() as u16).into();
        self.push(&EthernetSegment { headers_len, headers_start, ..EthernetSegment::default() });
        self.push_bytes(rest);
    }

    /// Adds the segments of a UMR that binds a free key.
    #[inline]
    pub fn bind(&mut self, binding: &Binding) {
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
        const TRANSLATION_OCTWORDS: u16 = (umr::ALIGNMENT / OCTWORD) as u16;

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
            .set_translations_octword_size(TRANSLATION_OCTWORDS.into())
            .set_log_page_size(log_page_size as u8);
        self.push(&UmrControl {
            flags: umr::EXPECT_FREE | umr::INLINE,
            translation_units: TRANSLATION_OCTWORDS.into(),
            key_mask: CHANGED.into(),
            ..UmrControl::default()
        });
        self.push(&context);
        self.push(&pages);
    }

    /// Adds the segments of a UMR that frees a key.
    #[inline]
    pub fn invalidate(&mut self) {
        let key_mask = key_mask::FREE.into();
        self.push(&UmrControl { flags: umr::INLINE, key_mask, ..UmrControl::default() });
        self.push(Mkc::new().set_free(true));
    }

    /// Adds the segments of a UMR that takes the fields in `mask` from `context`.
    pub fn change_key(&mut self, mask: u64, context: &Mkc) {
        // A key's rights can change only while it is in use.
        let expectation = if mask & key_mask::FREE == 0 { umr::EXPECT_BOUND } else { 0 };
        let flags = umr::INLINE | expectation;
        self.push(&UmrControl { flags, key_mask: mask.into(), ..UmrControl::default() });
        self.push(context);
    }
}

/// Fewer than 16 bytes as a little-endian number, read as two words that may overlap.
///
/// Putting an octword together in memory would take a call, and reading it back would stall.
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
