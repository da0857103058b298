//! The host memory in which the firmware keeps its tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::TryLockError;
use std::time::Duration;

use super::{Firmware, encode, exchange};
use crate::dma::{Dma, DmaMemory};
use crate::error::during;
use crate::mlx5::event_ring::EventRing;
use crate::mlx5::layout::{
    ADAPTER_PAGE_LEN, Layout, ManagePagesIn, ManagePagesOut, PagesReqEvent, QueryPagesIn, command,
    event_type, manage_pages,
};
use crate::{Error, ErrorKind, Result, lock};

const ADDRESS_LEN: usize = size_of::<u64>();
/// Sixteen GiB. A request for more is a firmware's mistake.
const MOST_PAGES: usize = 1 << 22;
/// How many pages to ask back at a time when closing, as in Linux.
const RECLAIM_BATCH: usize = 768;
/// The most that one event makes us take back, as in Linux.
const MOST_RECLAIMED: usize = 50_000;
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Pages {
    blocks: Vec<DmaMemory>,
    /// The addresses of pages in those blocks that the firmware does not have.
    spare: Vec<u64>,
    /// The addresses of those that it has, and the functions for which it has them.
    given: BTreeMap<u64, u16>,
    /// Where it asks for more.
    requests: Option<EventRing>,
}

impl Pages {
    fn take_spare(&mut self, dma: &Dma, count: usize) -> Result<Vec<u64>> {
        if self.given.len().saturating_add(count) > MOST_PAGES {
            return Err(Error::new(ErrorKind::Exhausted, "that is beyond reason"));
        }
        let missing = count.saturating_sub(self.spare.len());
        if missing > 0 {
            let block = dma.alloc(missing * ADAPTER_PAGE_LEN, ADAPTER_PAGE_LEN)?;
            self.spare.extend((0..missing).map(|page| (block.iova() + page * ADAPTER_PAGE_LEN).0));
            self.blocks.push(block);
        }
        Ok(self.spare.split_off(self.spare.len() - count))
    }
}

impl Firmware {
    /// Gives the pages that the firmware needs for one stage of bring-up.
    pub(super) fn give_startup_pages(&self, stage: u16) -> Result<()> {
        let wanted = self.run(command::QUERY_PAGES, QueryPagesIn::new().set_op_mod(stage))?;
        // Some firmware asks for a negative number here, and is content with none.
        match usize::try_from(wanted.num_pages().cast_signed()) {
            Ok(count @ 1..) => self.give(&mut lock(&self.pages), wanted.function_id(), count),
            _ => Ok(()),
        }
    }

    /// Says where page requests arrive from now on.
    pub fn set_page_requests(&self, requests: Option<EventRing>) {
        lock(&self.pages).requests = requests;
    }

    /// Answers the page requests that have come.
    pub fn serve_pages(&self) {
        self.answer_requests(&mut lock(&self.pages), true);
    }

    /// The same, unless another thread is doing so.
    pub(super) fn try_serve_pages(&self) {
        match self.pages.try_lock() {
            Ok(mut pages) => self.answer_requests(&mut pages, false),
            Err(TryLockError::Poisoned(pages)) => {
                self.answer_requests(&mut pages.into_inner(), false)
            }
            Err(TryLockError::WouldBlock) => {}
        }
    }

    fn answer_requests(&self, pages: &mut Pages, interrupted: bool) {
        let Some(ring) = &mut pages.requests else { return };
        let mut requests = Vec::new();
        ring.drain(&*self.function.bus, interrupted, |entry| {
            if entry.event_type() == event_type::PAGE_REQUEST {
                requests.push(PagesReqEvent::parse(entry.event_data()));
            }
        });
        for request in requests {
            let function = request.function_id();
            let count = request.num_pages().cast_signed();
            let outcome = match (count.is_negative(), count.unsigned_abs() as usize) {
                (_, 0) => Ok(()),
                (true, count) => self.take_back(pages, function, count.min(MOST_RECLAIMED)),
                (false, count) => self.give_or_decline(pages, function, count),
            };
            // Whichever command needed the pages fails in its turn.
            if let (Err(error), Ok(())) = (outcome, self.function.ensure_working()) {
                tracing::warn!("{}: {error}", self.function.bus.name());
            }
        }
    }

    fn give_or_decline(&self, pages: &mut Pages, function: u16, count: usize) -> Result<()> {
        self.give(pages, function, count).inspect_err(|error| {
            // A firmware that has refused the gift is no longer waiting for it.
            if error.kind() != ErrorKind::Refused {
                _ = self.manage_pages(manage_pages::CANNOT_GIVE, function, 0, &[]);
            }
        })
    }

    fn give(&self, pages: &mut Pages, function: u16, count: usize) -> Result<()> {
        during(format_args!("giving the firmware {count} pages"), || {
            let addresses = pages.take_spare(&self.function.dma, count)?;
            let list: Vec<u8> = addresses.iter().flat_map(|page| page.to_be_bytes()).collect();
            let outcome = self.manage_pages(manage_pages::GIVE, function, count, &list);
            match outcome {
                Ok(_) => pages.given.extend(addresses.into_iter().map(|page| (page, function))),
                Err(_) => pages.spare.extend(addresses),
            }
            outcome.map(drop)
        })
    }

    /// The firmware may return fewer than `count`.
    fn take_back(&self, pages: &mut Pages, function: u16, count: usize) -> Result<()> {
        let reply = self.manage_pages(manage_pages::TAKE, function, count, &[])?;
        let returned = ManagePagesOut::parse(&reply).output_num_entries() as usize;
        for address in reply[ManagePagesOut::LEN..].as_chunks().0.iter().take(returned) {
            let address = u64::from_be_bytes(*address);
            if pages.given.remove(&address).is_none() {
                let cause =
                    format_args!("its firmware returned a page that it never had ({address:#x})");
                return Err(self.function.fail(cause));
            }
            pages.spare.push(address);
        }
        Ok(())
    }

    /// Takes back every page.
    pub(super) fn reclaim_pages(&self) -> Result<()> {
        let pages = &mut *lock(&self.pages);
        for function in pages.given.values().copied().collect::<BTreeSet<_>>() {
            let mut held = pages.given.values().filter(|&&owner| owner == function).count();
            while held > 0 {
                let before = pages.given.len();
                let progressed = self.function.poll(RECLAIM_TIMEOUT, |_| {
                    self.take_back(pages, function, RECLAIM_BATCH)?;
                    Ok(pages.given.len() < before)
                })?;
                if !progressed {
                    let text = format_args!("the firmware keeps {held} of its pages");
                    return Err(Error::new(ErrorKind::TimedOut, text));
                }
                held = held.saturating_sub(before - pages.given.len());
            }
        }
        Ok(())
    }

    /// Keeps every page from reuse, because the firmware may still have some.
    pub(super) fn leak_pages(&self) {
        lock(&self.pages).blocks.iter().for_each(DmaMemory::leak);
    }

    fn manage_pages(
        &self,
        operation: u16,
        function: u16,
        count: usize,
        list: &[u8],
    ) -> Result<Vec<u8>> {
        let mut request = ManagePagesIn::new();
        request.set_op_mod(operation).set_function_id(function).set_input_num_entries(count as u32);
        let request = encode(command::MANAGE_PAGES, &request, list);
        let returned_len = if operation == manage_pages::TAKE { count * ADDRESS_LEN } else { 0 };
        exchange(&request, ManagePagesOut::LEN + returned_len, |reply| {
            self.queue.execute_for_pages(&self.function, &request, reply)
        })
    }
}
