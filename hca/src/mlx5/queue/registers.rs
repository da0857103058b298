//! The datapath's way to the device: doorbell registers and their records.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::barrier;
use crate::bus::{Bus, Doorbell, Sending};

/// BAR 0, or a client's page of it, reached by a plain store where the bus allows it.
#[derive(Clone)]
pub struct Registers {
    mapped: Option<NonNull<u8>>,
    bus: Arc<dyn Doorbell>,
}

// SAFETY: `mapped` lives as long as `bus`, and any thread may store to a register.
unsafe impl Send for Registers {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registers {}

impl Registers {
    pub(in crate::mlx5) fn new(bus: Arc<dyn Bus>) -> Self {
        Self { mapped: bus.mapped_bar(), bus }
    }

    /// # Safety
    ///
    /// `keeper` must keep `mapped`, if there is that, writable as far as any doorbell's offset.
    pub(in crate::mlx5) unsafe fn of_client(
        mapped: Option<NonNull<u8>>,
        keeper: Arc<dyn Doorbell>,
    ) -> Self {
        Self { mapped, bus: keeper }
    }

    /// The doorbell at `offset`.
    ///
    /// # Safety
    ///
    /// `offset` must be a multiple of 8 that lies within the BAR.
    pub(in crate::mlx5) unsafe fn doorbell(&self, offset: usize) -> DoorbellRegister {
        // SAFETY: the caller keeps the offset inside the BAR.
        let mapped = self.mapped.map(|bar| unsafe { bar.add(offset) }.cast());
        DoorbellRegister { mapped, offset, bus: Arc::clone(&self.bus) }
    }

    /// Calls [`Doorbell::progress`] if the BAR is not mapped, which lets a software adapter work on this
    /// thread. Returns whether it did so, in which case the caller should poll again.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        if self.mapped.is_none() {
            self.bus.progress();
        }
        self.mapped.is_none()
    }

    /// Calls [`Doorbell::end_progress`].
    pub fn end_progress(&self) {
        self.bus.end_progress();
    }

    /// Calls [`Doorbell::sending`].
    pub fn sending(&self) -> Option<Sending> {
        self.bus.sending()
    }
}

/// One doorbell of a UAR page.
pub(in crate::mlx5) struct DoorbellRegister {
    mapped: Option<NonNull<u64>>,
    offset: usize,
    bus: Arc<dyn Doorbell>,
}

// SAFETY: `mapped` lives as long as `bus`, and any thread may store to a register.
unsafe impl Send for DoorbellRegister {}
// SAFETY: as for `Send`.
unsafe impl Sync for DoorbellRegister {}

impl DoorbellRegister {
    /// Writes it, after everything that was written to memory.
    #[inline(always)]
    pub fn ring(&self, value: [u8; 8]) {
        let Some(register) = self.mapped else { return self.bus.write64(self.offset, value) };
        barrier::before_mmio();
        // SAFETY: the register is aligned and inside the BAR, which `bus` keeps mapped.
        unsafe { register.write_volatile(u64::from_ne_bytes(value)) }
    }
}

/// One word of a doorbell record.
pub(super) struct Record(NonNull<u32>);

impl Record {
    /// # Safety
    ///
    /// `record` must hold word `index`, aligned, for as long as the value is used.
    pub(super) unsafe fn new(record: NonNull<u8>, index: usize) -> Self {
        // SAFETY: the caller vouches that the word is part of the record.
        Self(unsafe { record.cast::<u32>().add(index) })
    }

    #[inline(always)]
    pub(super) fn publish(&self, value: u32) {
        // SAFETY: `new` was promised an aligned, live word, and the device only reads it.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr()) }.store(value.to_be(), Ordering::Release);
    }
}
