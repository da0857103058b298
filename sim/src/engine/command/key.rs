//! Memory keys.

use std::ops::RangeInclusive;

use ferrib_hca::mlx5::layout::segments::translation;
use ferrib_hca::mlx5::layout::{
    ANY_QP, CreateMkeyIn, CreateMkeyOut, DestroyMkeyIn, Layout, access_mode,
};

use super::{Call, Outcome};
use crate::engine::key::{Key, Translation};
use crate::iommu::Window;
use crate::verdict::{Refusal, Status, require};

/// The low bits of a page's address, which hold flags.
const PAGE_FLAGS: u64 = 7;
/// Bounds what one key can make the model allocate. It is 64 GiB in the smallest pages.
const MAX_PAGES: usize = 1 << 24;

impl Call<'_> {
    pub(super) fn create_key(&mut self) -> Outcome {
        let (request, list) = self.request::<CreateMkeyIn>();
        let context = request.mkc();
        let mode = context.access_mode_4_2() << 2 | context.access_mode_1_0();
        require!(context.qpn() == ANY_QP, BadParameter, "a key's qpn must be 0xffffff");
        require!(
            !(context.bsf_en() || request.mkey_umem_valid()),
            BadParameter,
            "signatures, and keys for user memory objects, are not offered"
        );
        let may_relax_reads =
            self.caps.relaxed_ordering_read() || self.caps.relaxed_ordering_read_pci_enabled();
        require!(
            (self.caps.relaxed_ordering_write() || !context.relaxed_ordering_write())
                && (may_relax_reads || !context.relaxed_ordering_read()),
            BadParameter,
            "the capabilities do not offer that relaxed ordering"
        );
        self.cx.shared.pds.find(context.pd())?;
        require!(
            mode == access_mode::PA || !context.length64(),
            BadParameter,
            "length64 needs physical addressing"
        );
        let translation = match mode {
            access_mode::PA => Translation::Physical,
            access_mode::MTT => page_list(&request, list, &self.cx.shared.keys.log_pages)?,
            access_mode::KLM if self.caps.imaicl() => {
                let octwords = context.translations_octword_size();
                require!(
                    octwords <= 1 << self.caps.log_max_klm_list_size(),
                    ExceedsLimit,
                    "the list is too long"
                );
                let (words, capacity) = words(&request, list)?;
                Translation::Indirect { words, capacity, qp: ANY_QP }
            }
            _ => {
                return Err(Refusal::new(
                    Status::BadParameter,
                    format!("access mode {mode} is not offered"),
                ));
            }
        };
        let key = Key {
            tag: context.mkey_7_0(),
            pd: context.pd(),
            rights: Key::rights_of(context),
            window: Window::default(),
            free: context.free(),
            start: context.start_addr(),
            len: Key::len_of(context),
            log_page: context.log_page_size(),
            translation,
            umr_enabled: context.umr_en(),
            remote_invalidate: context.en_rinval(),
            has_relaxed_writes: context.relaxed_ordering_write(),
        };
        let index =
            self.cx.shared.keys.table.insert(1 << self.caps.log_max_mkey().min(24), |_| key)?;
        self.cx.shared.pds.hold(context.pd());
        self.reply(CreateMkeyOut::new().set_mkey_index(index))
    }

    pub(super) fn destroy_key(&mut self) -> Outcome {
        let key =
            self.cx.shared.keys.table.remove(DestroyMkeyIn::parse(self.input).mkey_index())?;
        self.cx.shared.pds.release(key.pd);
        Ok(())
    }
}

/// The words of a key's translation, and how many it has room for. Both sizes count pairs of them.
fn words(request: &CreateMkeyIn, list: &[u8]) -> Result<(Vec<u64>, usize), Refusal> {
    let capacity = 2 * request.mkc().translations_octword_size() as usize;
    let given = 2 * request.translations_octword_actual_size() as usize;
    require!(capacity <= MAX_PAGES, ExceedsLimit, "the model has no key for {capacity} pages");
    require!(given <= capacity, BadParameter, "{given} pages are given to a key for {capacity}");
    require!(list.len() / 8 >= given, BadInputLength, "the command lacks some of {given} pages");
    let entries = list.as_chunks().0.iter().take(given);
    Ok((entries.map(|&page| u64::from_be_bytes(page)).collect(), capacity))
}

/// A key's pages, which must cover it.
fn page_list(
    request: &CreateMkeyIn,
    list: &[u8],
    log_pages: &RangeInclusive<u8>,
) -> Result<Translation, Refusal> {
    let context = request.mkc();
    let log_page = context.log_page_size();
    require!(
        log_pages.contains(&log_page),
        BadParameter,
        "log_page_size {log_page} is out of range: a key's is absolute, not relative to 4 KiB"
    );
    let (pages, capacity) = words(request, list)?;
    let given = pages.len();
    if !context.free() {
        let size = 1 << log_page;
        let needed = context.len().saturating_add(context.start_addr() % size).div_ceil(size);
        require!(needed <= given as u64, BadParameter, "the key needs {needed} pages, not {given}");
        require!(
            pages
                .iter()
                .take(needed as usize)
                .all(|page| (page & !PAGE_FLAGS).is_multiple_of(size)),
            BadParameter,
            "a page is not aligned to its size: IOVA and address must share their offset in it"
        );
        let present = translation::READ | translation::WRITE;
        let are_present = pages.iter().take(needed as usize).all(|page| page & present == present);
        require!(are_present || !request.pg_access(), BadParameter, "paging is not offered");
    }
    Ok(Translation::Pages { pages, capacity })
}
