//! Pages of doorbells, and which queues get which.

use std::sync::{Arc, Mutex, Weak};

use super::Adapter;
use super::firmware::{Capabilities, Firmware};
use super::layout::{ADAPTER_PAGE_LEN, CommandHeader, DeallocUarIn, command};
use super::object::Object;
use crate::{ErrorKind, Result, lock};

/// A virtual function has few pages, and other processes need theirs.
const MOST_QUEUE_PAGES: usize = 16;

/// A page of doorbells. Each is written in one store, so any queues and threads can share it.
pub(super) struct Uar {
    pub number: u32,
    /// Where it starts in the BAR.
    pub offset: usize,
    _object: Object,
}

impl Uar {
    pub fn new(firmware: &Arc<Firmware>, capabilities: &Capabilities) -> Result<Self> {
        let number = firmware.run(command::ALLOC_UAR, &CommandHeader::new())?.uar();
        let _object =
            Object::new(firmware, command::DEALLOC_UAR, DeallocUarIn::new().set_uar(number));
        let offset = capabilities.uar_offset(number);
        if offset + ADAPTER_PAGE_LEN > firmware.function.bus.bar_len() {
            let cause = format_args!("its firmware chose UAR {number}, which is outside BAR 0");
            return Err(firmware.function.fail(cause));
        }
        Ok(Self { number, offset, _object })
    }
}

/// The pages that this driver's CQs have.
#[derive(Default)]
pub(super) struct QueueUars(Mutex<Vec<Weak<Uar>>>);

impl Adapter {
    /// The page for a new CQ and the send queues that complete on it. Threads that share no CQ
    /// then ring no common register, for as long as there are pages.
    pub(super) fn queue_uar(&self) -> Result<Arc<Uar>> {
        let mut pages = lock(&self.queue_uars.0);
        pages.retain(|page| page.strong_count() > 0);
        if pages.len() < MOST_QUEUE_PAGES {
            match Uar::new(&self.firmware, &self.capabilities).map(Arc::new) {
                Err(error) if error.kind() == ErrorKind::Exhausted => {}
                made => return made.inspect(|page| pages.push(Arc::downgrade(page))),
            }
        }
        let least_used = pages.iter().min_by_key(|page| page.strong_count());
        Ok(least_used.and_then(Weak::upgrade).unwrap_or_else(|| Arc::clone(&self.uar)))
    }
}
