//! The consumer's side of an event queue.

use std::sync::Arc;

use super::layout::{Eqe, Layout, uar};
use crate::barrier;
use crate::bus::Bus;
use crate::dma::DmaMemory;

/// The byte of an entry whose lowest bit says on which lap the device wrote it.
const OWNER: usize = Eqe::DESCRIPTION.field("owner").offset / 8;
/// The device hears of our progress at least this often, so a queue needs as many spare entries.
pub(super) const SPARE_ENTRIES: u32 = 128;

pub(super) struct EventRing {
    memory: Arc<DmaMemory>,
    number: u8,
    /// The offset of the queue's UAR page in the BAR.
    uar: usize,
    consumed: u32,
}

impl EventRing {
    /// Marks every entry as not yet written.
    pub fn prepare(memory: &DmaMemory) {
        (OWNER..memory.len()).step_by(Eqe::LEN).for_each(|offset| memory.store(offset, 1));
    }

    /// Takes over a queue that has just been created, and arms it.
    pub fn new(memory: Arc<DmaMemory>, number: u8, uar: usize, bus: &dyn Bus) -> Self {
        let ring = Self { memory, number, uar, consumed: 0 };
        ring.report(bus, uar::EQ_ARM);
        ring
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    fn entries(&self) -> u32 {
        (self.memory.len() / Eqe::LEN) as u32
    }

    /// Hands over up to a lap of entries. Arms the queue if there were any, or it has interrupted.
    pub fn drain(&mut self, bus: &dyn Bus, interrupted: bool, mut handle: impl FnMut(&Eqe)) {
        let mut count = 0;
        while count < self.entries()
            && let Some(entry) = self.pop()
        {
            handle(&entry);
            count += 1;
            if count % SPARE_ENTRIES == 0 {
                self.report(bus, uar::EQ_UPDATE);
            }
        }
        if interrupted || count > 0 {
            self.report(bus, uar::EQ_ARM);
        }
    }

    fn pop(&mut self) -> Option<Eqe> {
        let offset = (self.consumed % self.entries()) as usize * Eqe::LEN;
        let lap = u8::from(self.consumed & self.entries() != 0);
        if self.memory.load(offset + OWNER) & 1 != lap {
            return None;
        }
        barrier::dma_read();
        let mut bytes = [0; Eqe::LEN];
        self.memory.read(offset, &mut bytes);
        self.consumed = self.consumed.wrapping_add(1);
        Some(Eqe::parse(&bytes))
    }

    fn report(&self, bus: &dyn Bus, register: usize) {
        let mut value = self.consumed.to_be_bytes();
        value[0] = self.number;
        barrier::dma_read();
        bus.write32(self.uar + register, value);
    }
}
