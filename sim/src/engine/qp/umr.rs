//! UMR: binding, changing and invalidating a key from a send queue.

use ferrib_hca::mlx5::layout::segments::{OCTWORD, UmrControl, control, key_mask, syndrome, umr};
use ferrib_hca::mlx5::layout::{ANY_QP, Mkc};
use zerocopy::IntoBytes;

use super::send_queue::SendWqe;
use super::{Kind, Qp};
use crate::engine::Context;
use crate::engine::key::{Key, Translation, right};
use crate::engine::sg_list::{Failure, SgList};
use crate::iommu::Window;

/// Where the parts of a UMR WQE start, in octwords.
const CONTROL_OCTWORD: u32 = 1;
const CONTEXT_OCTWORD: u32 = 4;
const TRANSLATION_OCTWORD: u32 = 8;
const PAGES_PER_OCTWORD: usize = 2;

const RIGHTS: [(u64, u8); 5] = [
    (key_mask::LOCAL_READ, right::LOCAL_READ),
    (key_mask::LOCAL_WRITE, right::LOCAL_WRITE),
    (key_mask::REMOTE_READ, right::REMOTE_READ),
    (key_mask::REMOTE_WRITE, right::REMOTE_WRITE),
    (key_mask::ATOMIC, right::ATOMIC),
];

impl Qp {
    /// Carries out a UMR WQE of this many octwords. One that fails leaves the key as it was.
    pub(super) fn change_key(
        &mut self,
        cx: &mut Context,
        work: &SendWqe,
        octwords: u32,
    ) -> Result<(), Failure> {
        let translation_octwords = octwords.checked_sub(TRANSLATION_OCTWORD);
        let translation_octwords = translation_octwords.ok_or(syndrome::LOCAL_OPERATION)?;
        let control: UmrControl = self.segment(cx, work, CONTROL_OCTWORD)?;
        let context: Mkc = self.segment(cx, work, CONTEXT_OCTWORD)?;
        let mask = control.key_mask.get();
        let binds = mask & key_mask::FREE != 0 && !context.free();
        let is_indirect = cx.shared.keys.table.get(work.immediate >> 8).map(Key::is_indirect);
        self.check_umr(cx, &control, &context, is_indirect.ok_or(syndrome::BIND)?).map_err(
            |mistake| {
                self.verdicts(cx).refused(format!("QP {:#x}: a UMR {mistake}", self.number));
                syndrome::LOCAL_OPERATION
            },
        )?;

        let list =
            SgList { at: work.position(TRANSLATION_OCTWORD), octwords: translation_octwords };
        self.fetch_translation(cx, &control, list)?;
        let shared = &mut *cx.shared;
        let key = shared.keys.table.get_mut(work.immediate >> 8).ok_or(syndrome::BIND)?;
        let expectation = if key.free { umr::EXPECT_BOUND } else { umr::EXPECT_FREE };
        let foreign = self.kind != Kind::Umr && key.pd != self.settings.pd;
        let homeless = mask & key_mask::PD != 0 && shared.pds.get(context.pd()).is_none();
        let untied = control.flags & umr::CHECK_QPN != 0 && key.owner() != Some(self.number);
        if !key.umr_enabled || untied || foreign || homeless || control.flags & expectation != 0 {
            return Err(syndrome::BIND);
        }
        key.load(&control, &shared.translation).ok_or(syndrome::BIND)?;
        if mask & key_mask::PD != 0 {
            shared.pds.release(std::mem::replace(&mut key.pd, context.pd()));
            shared.pds.hold(key.pd);
        }
        key.apply(mask, &context);
        // A fenced invalidation counts as the fence after an earlier binding, as in Linux.
        let fenced = work.flags & control::FENCE_MASK != 0;
        self.requester.needs_fence = binds || (self.requester.needs_fence && !fenced);
        Ok(())
    }

    fn check_umr(
        &self,
        cx: &Context,
        control: &UmrControl,
        context: &Mkc,
        is_indirect: bool,
    ) -> Result<(), &str> {
        let mask = control.key_mask.get();
        let len = usize::from(control.translation_units.get()) * OCTWORD;
        if !self.context.fre() && !is_indirect && control.flags & umr::CHECK_QPN == 0 {
            Err("needs a QP that was created with `fre`")
        } else if !len.is_multiple_of(umr::ALIGNMENT) {
            Err("has a translation that is not a multiple of 64 bytes")
        } else if mask & key_mask::PAGE_SIZE != 0
            && !is_indirect
            && !cx.shared.keys.log_pages.contains(&context.log_page_size())
        {
            Err("has a page size out of range: a key's is absolute, not relative to 4 KiB")
        } else if mask & cx.shared.frozen_key_fields != 0 {
            Err("changes a field that the capabilities say it cannot")
        } else if mask & key_mask::QPN != 0 && context.qpn() != ANY_QP && !is_indirect {
            Err("ties a key that is no memory window to one QP")
        } else {
            Ok(())
        }
    }

    /// Copies the WQE's page list, as it is in memory, to the shared scratch space.
    fn fetch_translation(
        &mut self,
        cx: &mut Context,
        control: &UmrControl,
        list: SgList,
    ) -> Result<(), Failure> {
        let octwords = control.translation_units.get();
        let mut pages = std::mem::take(&mut cx.shared.translation);
        pages.clear();
        pages.resize(usize::from(octwords) * PAGES_PER_OCTWORD, 0);
        let sink = pages.as_mut_bytes().into();
        let scope = self.send_scope(cx)?;
        let fetched = if control.flags & umr::INLINE == 0 {
            list.gather(scope, 0, sink)
        } else if u32::from(octwords) <= list.octwords {
            scope.ring.copy(scope.iommu, list.at, sink).ok_or(syndrome::LOCAL_OPERATION)
        } else {
            Err(syndrome::LOCAL_OPERATION)
        };
        cx.shared.keys.outbound.fence();
        cx.shared.translation = pages;
        fetched
    }
}

impl Key {
    /// Stores the big-endian words of a translation, if the key has room for them.
    fn load(&mut self, control: &UmrControl, given: &[u64]) -> Option<()> {
        if given.is_empty() {
            return Some(());
        }
        let (Translation::Pages { pages, capacity }
        | Translation::Indirect { words: pages, capacity, .. }) = &mut self.translation
        else {
            return None;
        };
        let offset = (control.translation_offset_high.get() as usize) << 16
            | usize::from(control.translation_offset.get());
        let start = if control.flags & umr::TRANSLATION_OFFSET == 0 { 0 } else { offset };
        let range = start * PAGES_PER_OCTWORD..start * PAGES_PER_OCTWORD + given.len();
        // A list is padded to 64 bytes, even for a key that was created with less room.
        if range.end > capacity.next_multiple_of(umr::ALIGNMENT / size_of::<u64>()) {
            return None;
        }
        pages.resize(pages.len().max(range.end), 0);
        pages[range].iter_mut().zip(given).for_each(|(page, given)| *page = u64::from_be(*given));
        Some(())
    }

    /// Takes from `context` the fields that `mask` names.
    fn apply(&mut self, mask: u64, context: &Mkc) {
        fn take<T>(chosen: u64, field: &mut T, value: T) {
            if chosen != 0 {
                *field = value;
            }
        }
        take(mask & key_mask::LEN, &mut self.len, Self::len_of(context));
        take(mask & key_mask::START, &mut self.start, context.start_addr());
        take(mask & key_mask::PAGE_SIZE, &mut self.log_page, context.log_page_size());
        take(mask & key_mask::TAG, &mut self.tag, context.mkey_7_0());
        take(mask & key_mask::FREE, &mut self.free, context.free());
        take(mask & key_mask::REMOTE_INVALIDATE, &mut self.remote_invalidate, context.en_rinval());
        if let Translation::Indirect { qp, .. } = &mut self.translation {
            take(mask & key_mask::QPN, qp, context.qpn());
        }
        let changed: u8 =
            RIGHTS.iter().map(|&(field, right)| if mask & field == 0 { 0 } else { right }).sum();
        self.rights = self.rights & !changed | Self::rights_of(context) & changed;
        self.window = Window::default();
    }
}
