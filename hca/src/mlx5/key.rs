//! Memory keys.

use std::sync::Arc;

use super::layout::segments::{OCTWORD, umr};
use super::layout::{
    ADAPTER_PAGE_SHIFT, ANY_QP, CreateMkeyIn, DestroyMkeyIn, Mkc, access_mode, command,
};
use super::object::Object;
use super::{Adapter, Pd};
use crate::attributes::Access;
use crate::bus::Iova;
use crate::dma::{DmaMemory, Rights};
use crate::error::during;
use crate::provider::{self, KeyConfig};
use crate::{Error, Result};

const LARGEST_PAGE_SHIFT: u32 = 30;
/// The low bits of a key, which software chooses.
pub(super) const TAG_BITS: u32 = 8;

pub struct Key {
    pub value: u32,
    object: Object,
    /// After `object`. Its domain, and any other that a failed UMR may have moved it to.
    pub(super) pds: Vec<Arc<Pd>>,
}

impl Key {
    pub fn new(pd: &Arc<Pd>, config: KeyConfig) -> Result<Self> {
        let KeyConfig { memory, range, start, mut access, is_relaxed } = config;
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
            if access.contains(Access::LOCAL_WRITE) && memory.rights() == Rights::Read {
                return Err(Error::invalid("the memory is read-only, but the key is for writing"));
            }
            let len = range.len() as u64;
            let (page_shift, list) = translations(memory.iova() + range.start, start, len)?;
            let octwords = (list.len() / OCTWORD) as u32;
            let mut request = CreateMkeyIn::new();
            request.set_translations_octword_actual_size(octwords);
            let context = request.mkc_mut();
            context.set_access_mode_1_0(access_mode::MTT).set_start_addr(start).set_len(len);
            context.set_log_page_size(page_shift).set_translations_octword_size(octwords);
            set_rights(context, access);
            Self::create(pd, request, is_relaxed, &list, &[&memory])
        })
    }

    pub fn unbound(pd: &Arc<Pd>) -> Result<Self> {
        during("creating a key for fast registration", || {
            if !pd.adapter().attributes().fast_registration {
                return Err(Error::unsupported("the device does not allow it"));
            }
            let mut request = CreateMkeyIn::new();
            let context = request.mkc_mut();
            context.set_free(true).set_access_mode_1_0(access_mode::MTT);
            context.set_log_page_size(ADAPTER_PAGE_SHIFT);
            context.set_translations_octword_size((umr::ALIGNMENT / OCTWORD) as u32);
            // Only a completion shows that an exposed buffer has been filled.
            Self::create(pd, request, true, &[], &[])
        })
    }

    /// A memory window, which a request binds to a part of another key.
    ///
    /// One of type 2 `is_invalidated` by requests too, its peer's among them.
    pub fn window(pd: &Arc<Pd>, is_invalidated: bool) -> Result<Self> {
        during("creating a memory window", || {
            if !pd.adapter().capabilities.general.imaicl() {
                return Err(Error::unsupported("the device has none"));
            }
            let mut request = CreateMkeyIn::new();
            let context = request.mkc_mut();
            context.set_free(true).set_access_mode_1_0(access_mode::KLM);
            context.set_translations_octword_size((umr::ALIGNMENT / OCTWORD) as u32);
            context.set_en_rinval(is_invalidated);
            Self::create(pd, request, false, &[], &[])
        })
    }

    fn create(
        pd: &Arc<Pd>,
        mut request: CreateMkeyIn,
        is_relaxed: bool,
        list: &[u8],
        memory: &[&Arc<DmaMemory>],
    ) -> Result<Self> {
        let adapter = pd.adapter();
        let tag = adapter.next_key_tag();
        let context = request.mkc_mut();
        context.set_lr(true).set_umr_en(true);
        context.set_pd(pd.number).set_qpn(ANY_QP).set_mkey_7_0(tag);
        let general = &adapter.capabilities.general;
        context.set_relaxed_ordering_write(is_relaxed && general.relaxed_ordering_write());
        context.set_relaxed_ordering_read(is_relaxed && general.relaxed_ordering_read());
        let index =
            adapter.firmware.run_with(command::CREATE_MKEY, &request, list, 0)?.0.mkey_index();
        let destroy = *DestroyMkeyIn::new().set_mkey_index(index);
        let object = Object::new(&adapter.firmware, command::DESTROY_MKEY, &destroy)
            .keeping(memory.iter().copied());
        let value = index << TAG_BITS | u32::from(tag);
        Ok(Self { value, object, pds: vec![pd.clone()] })
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        self.pds[0].adapter()
    }
}

pub(super) fn set_rights(context: &mut Mkc, access: Access) {
    context.set_lw(access.contains(Access::LOCAL_WRITE));
    context.set_rw(access.contains(Access::REMOTE_WRITE));
    context.set_rr(access.contains(Access::REMOTE_READ));
    context.set_a(access.contains(Access::REMOTE_ATOMIC));
}

impl provider::Key for Key {
    fn value(&self) -> u32 {
        self.value
    }

    fn index(&self) -> u32 {
        self.value >> TAG_BITS
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        let value = self.value;
        during(format_args!("destroying key {value:#x}"), || self.object.destroy())
    }
}

/// The page size and the list of pages, padded to whole pairs, for `len` bytes at `iova` that a key
/// names from `start` on.
///
/// The adapter takes the offset in a page from the key's address, so both must have the same.
fn translations(Iova(iova): Iova, start: u64, len: u64) -> Result<(u8, Vec<u8>)> {
    let common_bits = (iova ^ start).trailing_zeros();
    if common_bits < ADAPTER_PAGE_SHIFT.into() {
        let problem = format_args!("the address {start:#x} has another offset in its page");
        return Err(Error::invalid(problem));
    }
    if start.checked_add(len).is_none() {
        return Err(Error::invalid(format_args!("the addresses from {start:#x} on wrap around")));
    }
    let largest = common_bits.min(LARGEST_PAGE_SHIFT);
    let shift = len.next_power_of_two().ilog2().clamp(ADAPTER_PAGE_SHIFT.into(), largest);
    let pages = iova >> shift..=(iova + len - 1) >> shift;
    let mut list: Vec<u8> = pages.flat_map(|page| (page << shift).to_be_bytes()).collect();
    list.resize(list.len().next_multiple_of(OCTWORD), 0);
    Ok((shift as u8, list))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(start: u64, len: u64) -> (u8, Vec<u64>) {
        let (shift, list) = translations(Iova(start), start, len).unwrap();
        (shift, list.as_chunks().0.iter().map(|page| u64::from_be_bytes(*page)).collect())
    }

    #[test]
    fn a_few_large_pages_cover_any_range() {
        assert_eq!(pages(0x5fff, 1), (12, vec![0x5000, 0]));
        assert_eq!(pages(0x5fff, 2), (12, vec![0x5000, 0x6000]));
        assert_eq!(pages(0x30_0000, 0x10_0001), (21, vec![0x20_0000, 0x40_0000]));
        assert_eq!(pages(4 << 30, 3 << 30), (30, vec![4 << 30, 5 << 30, 6 << 30, 0]));
    }

    #[test]
    fn pages_are_no_larger_than_the_offset_that_address_and_iova_share() {
        let shift = |start| translations(Iova(0x40_0010), start, 1 << 20).map(|found| found.0);
        assert_eq!([shift(0x10), shift(0x8010), shift(0x1010)], [Ok(20), Ok(15), Ok(12)]);
        assert!(shift(0x11).is_err());
        assert!(shift(0xffff_ffff_ffff_f010).is_err());
    }
}
