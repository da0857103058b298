//! Memory keys.

use std::ops::Range;
use std::sync::Arc;

use super::Pd;
use super::layout::segments::{OCTWORD, umr};
use super::layout::{
    ADAPTER_PAGE_SHIFT, ANY_QP, CreateMkeyIn, DestroyMkeyIn, access_mode, command,
};
use super::object::Object;
use crate::attributes::Access;
use crate::dma::DmaMemory;
use crate::error::during;
use crate::{Error, Result};

const LARGEST_PAGE_SHIFT: u32 = 30;
/// The low bits of a key, which software chooses.
const TAG_BITS: u32 = 8;

/// The right to a range of memory, whose addresses under the key are its IOVAs.
pub struct Key {
    value: u32,
    object: Object,
    /// After `object`, which names one of the two.
    _pd: Arc<Pd>,
    moved_to: Option<Arc<Pd>>,
}

impl Key {
    /// A key to the bytes `range` of `memory`.
    pub fn new(
        pd: &Arc<Pd>,
        memory: Arc<DmaMemory>,
        range: Range<usize>,
        mut access: Access,
    ) -> Result<Self> {
        during(format_args!("registering {} bytes", range.len()), || {
            if range.is_empty() || range.end > memory.len() {
                return Err(Error::invalid("the range is empty, or leaves its memory"));
            }
            if access.contains(Access::REMOTE_ATOMIC) && !pd.adapter().attributes().atomics {
                return Err(Error::unsupported("the device has no atomic operations"));
            }
            if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
                access |= Access::LOCAL_WRITE;
            }
            let (start, len) = ((memory.iova() + range.start).0, range.len() as u64);
            let (page_shift, list) = translations(start, len);
            let units = (list.len() / OCTWORD) as u32;
            let mut request = CreateMkeyIn::new();
            request.set_translations_octword_actual_size(units);
            let context = request.mkc_mut();
            context.set_start_addr(start).set_len(len);
            context.set_log_page_size(page_shift).set_translations_octword_size(units);
            context.set_lw(access.contains(Access::LOCAL_WRITE));
            context.set_rw(access.contains(Access::REMOTE_WRITE));
            context.set_rr(access.contains(Access::REMOTE_READ));
            context.set_a(access.contains(Access::REMOTE_ATOMIC));
            Self::create(pd, request, &list, &[&memory])
        })
    }

    /// A key to nothing, for a work request to bind. The caller keeps what it is bound to.
    pub fn unbound(pd: &Arc<Pd>) -> Result<Self> {
        during("creating a key for fast registration", || {
            if !pd.adapter().attributes().fast_registration {
                return Err(Error::unsupported("the device does not allow it"));
            }
            let mut request = CreateMkeyIn::new();
            let context = request.mkc_mut();
            context.set_free(true).set_log_page_size(ADAPTER_PAGE_SHIFT);
            context.set_translations_octword_size((umr::ALIGNMENT / OCTWORD) as u32);
            Self::create(pd, request, &[], &[])
        })
    }

    fn create(
        pd: &Arc<Pd>,
        mut request: CreateMkeyIn,
        list: &[u8],
        memory: &[&Arc<DmaMemory>],
    ) -> Result<Self> {
        let adapter = pd.adapter();
        let tag = adapter.next_key_tag();
        let context = request.mkc_mut();
        context.set_access_mode_1_0(access_mode::MTT).set_lr(true).set_umr_en(true);
        context.set_pd(pd.number()).set_qpn(ANY_QP).set_mkey_7_0(tag);
        let index =
            adapter.firmware.run_with(command::CREATE_MKEY, &request, list, 0)?.0.mkey_index();
        let destroy = *DestroyMkeyIn::new().set_mkey_index(index);
        let object = Object::new(&adapter.firmware, command::DESTROY_MKEY, &destroy)
            .keeping(memory.iter().copied());
        let value = index << TAG_BITS | u32::from(tag);
        Ok(Self { value, object, _pd: pd.clone(), moved_to: None })
    }

    /// The lkey and rkey, with the tag that the key was created with.
    #[inline]
    pub fn value(&self) -> u32 {
        self.value
    }

    /// What all its values have in common. The device reuses it once the key is destroyed.
    pub fn index(&self) -> u32 {
        self.value >> TAG_BITS
    }

    /// Keeps a domain that a UMR may have moved the key to.
    pub(super) fn move_to(&mut self, pd: &Arc<Pd>) {
        self.moved_to = Some(pd.clone());
    }

    /// Ends the key. After `Ok` nothing can reach memory through it.
    pub fn destroy(mut self) -> Result<()> {
        during(format_args!("destroying key {:#x}", self.value), || self.object.destroy())
    }
}

/// The page size and the list of pages, padded to whole pairs, that cover a contiguous range.
fn translations(start: u64, len: u64) -> (u8, Vec<u8>) {
    let shift =
        len.next_power_of_two().ilog2().clamp(ADAPTER_PAGE_SHIFT.into(), LARGEST_PAGE_SHIFT);
    let pages = start >> shift..=(start + len - 1) >> shift;
    let mut list: Vec<u8> = pages.flat_map(|page| (page << shift).to_be_bytes()).collect();
    list.resize(list.len().next_multiple_of(OCTWORD), 0);
    (shift as u8, list)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(start: u64, len: u64) -> (u8, Vec<u64>) {
        let (shift, list) = translations(start, len);
        (shift, list.as_chunks().0.iter().map(|page| u64::from_be_bytes(*page)).collect())
    }

    #[test]
    fn a_few_large_pages_cover_any_range() {
        assert_eq!(pages(0x5fff, 1), (12, vec![0x5000, 0]));
        assert_eq!(pages(0x5fff, 2), (12, vec![0x5000, 0x6000]));
        assert_eq!(pages(0x30_0000, 0x10_0001), (21, vec![0x20_0000, 0x40_0000]));
        assert_eq!(pages(4 << 30, 3 << 30), (30, vec![4 << 30, 5 << 30, 6 << 30, 0]));
    }
}
