//! The host pages that firmware keeps its state in.

use std::collections::BTreeSet;

use ferrib_hca::mlx5::layout::{
    ADAPTER_PAGE_LEN, HealthSyndrome, Layout, ManagePagesIn, ManagePagesOut, Opcode, PagesReqEvent,
    QueryPagesIn, QueryPagesOut, event_type, manage_pages, query_pages,
};

use super::boot::check_own_function;
use super::call::{Call, Outcome};
use crate::Profile;
use crate::board::Board;
use crate::engine::Engine;
use crate::verdict::{Refusal, Status, require};

/// One command returns no more than this, however many it asks for.
const RECLAIM_BATCH: usize = 64;
const ADDRESS_LEN: usize = size_of::<u64>();
const CREATIONS: &[Opcode] =
    &[Opcode::CREATE_CQ, Opcode::CREATE_QP, Opcode::CREATE_MKEY, Opcode::CREATE_RMP];
const DESTRUCTIONS: &[Opcode] =
    &[Opcode::DESTROY_CQ, Opcode::DESTROY_QP, Opcode::DESTROY_MKEY, Opcode::DESTROY_RMP];

/// Whether a command has the pages that it needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Enough,
    Awaited,
    Denied,
}

#[derive(Default)]
pub(super) struct Pages {
    held: BTreeSet<u64>,
    /// How many of them firmware cannot give back.
    in_use: usize,
    /// How many more a stalled command needs.
    stalled_for: usize,
    /// Pages that an event has asked for and that have not come.
    requested: usize,
    /// Pages that have fallen out of use and have not been offered back.
    freed: usize,
    denied: bool,
    /// The page that was checked last. Each command checks the next.
    cursor: u64,
}

impl Pages {
    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    pub(super) fn first_within(&self, iova: u64, len: u64) -> Option<u64> {
        self.held.range(iova..iova.saturating_add(len)).next().copied()
    }

    pub(super) fn can_boot(&self, profile: &Profile) -> bool {
        self.held() >= needed_to_boot(profile).min(needed_to_run(profile))
    }

    pub(super) fn start(&mut self, board: &Board) -> Outcome {
        let held = self.held();
        let needed = needed_to_run(&board.profile);
        require!(held >= needed, NoResources, "firmware has {held} of {needed} pages");
        self.in_use = needed;
        Ok(())
    }

    pub(super) fn stop(&mut self) {
        *self = Self { held: std::mem::take(&mut self.held), ..Self::default() };
    }

    pub(super) fn query(&self, profile: &Profile, call: &mut Call) -> Outcome {
        check_own_function(call)?;
        let wanted = match call.request::<QueryPagesIn>().op_mod() {
            query_pages::BOOT => needed_to_boot(profile).max(self.held()),
            query_pages::INIT => needed_to_run(profile),
            query_pages::REGULAR => self.held() + self.shortfall(),
            other => return Err(Refusal::new(Status::BadOperation, format!("op_mod is {other}"))),
        };
        call.reply(QueryPagesOut::new().set_num_pages(wanted.wrapping_sub(self.held()) as u32))
    }

    pub(super) fn manage(&mut self, board: &mut Board, call: &mut Call) -> Outcome {
        check_own_function(call)?;
        let request: ManagePagesIn = call.request();
        let count = request.input_num_entries() as usize;
        match request.op_mod() {
            manage_pages::GIVE => self.accept(board, count, call.trailer::<ManagePagesIn>()),
            manage_pages::TAKE => self.give_back(board, count, call),
            manage_pages::CANNOT_GIVE => {
                self.denied = self.stalled_for > 0;
                self.requested = 0;
                Ok(())
            }
            other => Err(Refusal::new(Status::BadOperation, format!("op_mod is {other}"))),
        }
    }

    fn accept(&mut self, board: &Board, count: usize, list: &[u8]) -> Outcome {
        let list = list.as_chunks::<ADDRESS_LEN>().0;
        require!(count <= list.len(), BadInputLength, "it lists {} of {count} pages", list.len());
        let mut given = BTreeSet::new();
        for page in list[..count].iter().map(|bytes| u64::from_be_bytes(*bytes)) {
            let usable = page.is_multiple_of(ADAPTER_PAGE_LEN as u64);
            require!(usable, BadParameter, "{page:#x} cannot be a firmware page");
            // Linux says that firmware cannot use it, and libmlx5's VFIO driver gives it to cards.
            if page == 0 {
                board.verdicts.unproven("a firmware page is at address 0");
            }
            let new = !self.held.contains(&page) && given.insert(page);
            require!(new, BadParameter, "page {page:#x} is given twice");
            let (address, mark) = mark(page);
            let written = board.iommu.write(address, &mark);
            written.map_err(|fault| Refusal::new(Status::BadParameter, fault.to_string()))?;
        }
        self.held.extend(given);
        self.requested = self.requested.saturating_sub(count);
        Ok(())
    }

    fn give_back(&mut self, board: &mut Board, asked: usize, call: &mut Call) -> Outcome {
        let room = (call.output.len() - ManagePagesOut::LEN) / ADDRESS_LEN;
        require!(asked <= room, BadOutputLength, "the output has room for {room} of {asked} pages");
        let spare = self.held().saturating_sub(self.in_use + self.stalled_for);
        let count = asked.min(spare).min(RECLAIM_BATCH);
        let pages = std::iter::from_fn(|| self.held.pop_last()).take(count);
        let list: Vec<u8> =
            pages.inspect(|&page| check(board, page)).flat_map(u64::to_be_bytes).collect();
        call.reply_with(ManagePagesOut::new().set_output_num_entries(count as u32), &list)
    }

    pub(super) fn supply(&self, profile: &Profile, opcode: Opcode) -> Supply {
        let running = self.in_use > 0 || needed_to_run(profile) == 0;
        let needy = running && CREATIONS.contains(&opcode);
        match needy && self.held() < self.in_use + per_object(profile) {
            false => Supply::Enough,
            true if self.denied => Supply::Denied,
            true => Supply::Awaited,
        }
    }

    pub(super) fn set_stalled(&mut self, profile: &Profile, stalled: bool) {
        self.stalled_for = if stalled { per_object(profile) } else { self.stalled_for };
    }

    /// One command has failed for the driver's refusal; the next may ask again.
    pub(super) fn forget_denial(&mut self) {
        self.denied = false;
        self.stalled_for = 0;
    }

    /// Books the pages of a command that succeeded, and looks at one of those in use.
    pub(super) fn account(&mut self, board: &mut Board, opcode: Opcode) {
        let pages = per_object(&board.profile);
        if CREATIONS.contains(&opcode) {
            self.in_use += pages;
            self.stalled_for = 0;
        } else if DESTRUCTIONS.contains(&opcode) {
            self.in_use = self.in_use.saturating_sub(pages);
            self.freed += pages;
        }
        if let Some(&page) = self.held.range(self.cursor + 1..).next().or(self.held.first()) {
            self.cursor = page;
            check(board, page);
        }
    }

    /// Asks for what a stalled command lacks, in two requests, or offers what is spare.
    pub(super) fn negotiate(&mut self, board: &mut Board, engine: &mut Engine) {
        let count = match self.shortfall() {
            0 => -(std::mem::take(&mut self.freed) as i32),
            _ if self.requested > 0 || self.denied => 0,
            lacking => lacking.min(self.stalled_for.div_ceil(2)) as i32,
        };
        let mut event = PagesReqEvent::new();
        event.set_num_pages(count as u32);
        if count != 0 && engine.post_event(board, event_type::PAGE_REQUEST, 0, event.bytes()) {
            self.requested += count.max(0) as usize;
        }
    }

    fn shortfall(&self) -> usize {
        (self.in_use + self.stalled_for).saturating_sub(self.held())
    }
}

/// The pages of a virtual function come from the driver of its physical function.
fn own_share(profile: &Profile, pages: i64) -> usize {
    if profile.virtual_function { 0 } else { pages.max(0) as usize }
}

fn needed_to_boot(profile: &Profile) -> usize {
    own_share(profile, profile.boot_pages.into())
}

fn needed_to_run(profile: &Profile) -> usize {
    own_share(profile, i64::from(profile.boot_pages) + i64::from(profile.init_pages))
}

fn per_object(profile: &Profile) -> usize {
    own_share(profile, profile.pages_per_object.into())
}

/// Where in a page firmware leaves its mark, which differs from page to page, and the mark.
fn mark(page: u64) -> (u64, [u8; 8]) {
    let hash = page.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (page + (hash >> 55) * 8, (!hash).to_ne_bytes())
}

fn check(board: &mut Board, page: u64) {
    let (address, mark) = mark(page);
    let mut found = [0; 8];
    if board.iommu.read(address, &mut found).is_err() {
        board.fatal(HealthSyndrome::PAGE_FETCH);
    } else if found != mark {
        board.verdicts.refused(format!("the host wrote to firmware page {page:#x}"));
        board.fatal(HealthSyndrome::PAGE_ERROR);
    }
}
