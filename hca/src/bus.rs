//! All that a driver can do to a PCI function.

use std::error::Error;
use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{HostMemory, Process, ProcessPages};

/// An address as the device sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Iova(pub u64);

impl std::ops::Add<usize> for Iova {
    type Output = Self;

    #[inline]
    fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

impl fmt::Display for Iova {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A bus's own account of a failure, which names the cause and the cure.
pub type BusError = Box<dyn Error + Send + Sync>;

/// A function, as the kernel's VFIO gives it.
#[derive(Clone, Copy, Debug)]
pub struct FunctionFiles<'a> {
    /// The function itself. The kernel resets it once nobody has this open or mapped.
    pub device: BorrowedFd<'a>,
    /// Where BAR 0 lies in that.
    pub bar: u64,
    /// Where configuration space does.
    pub config: u64,
    /// Its IOMMU domain.
    pub container: BorrowedFd<'a>,
}

/// How far a function has come that has more to send.
#[derive(Clone, Copy, Debug)]
pub struct Sending {
    /// The QP whose turn is next.
    pub qp: u32,
    /// The bytes that it has ever sent, on any QP.
    pub bytes: u64,
}

/// What the datapath needs of a function whose registers are not mapped.
pub trait Doorbell: Send + Sync {
    /// Writes an aligned register of BAR 0 in one transaction.
    fn write64(&self, offset: usize, value: [u8; 8]);

    /// Called by whoever polls memory for the device's answer and has found none.
    ///
    /// It does nothing on hardware.
    fn progress(&self) {}

    /// Called by whoever stops calling [`progress`](Self::progress) in order to sleep.
    ///
    /// It does nothing on hardware.
    fn end_progress(&self) {}

    /// What [`progress`](Self::progress) is in the midst of sending. On hardware there is nothing.
    fn sending(&self) -> Option<Sending> {
        None
    }
}

/// One PCI function.
///
/// Register values are bytes in the order in which they lie in the BAR.
///
/// # Safety
///
/// The safety of every buffer rests on these:
///
/// - [`mapped_bar`](Self::mapped_bar) names [`bar_len`](Self::bar_len) bytes that can be written
///   for as long as the bus lives.
/// - The device reaches no memory but what is mapped, and that only as the driver asks it to.
/// - It reaches no more of a mapping once [`unmap`](Self::unmap) has succeeded, and none at all
///   once [`reset`](Self::reset) has, until it is set up again.
pub unsafe trait Bus: Doorbell {
    /// What the user calls this function, for messages.
    fn name(&self) -> &str;

    /// Reads configuration space.
    fn read_config(&self, offset: usize, bytes: &mut [u8]) -> Result<(), BusError>;

    /// Writes configuration space.
    fn write_config(&self, offset: usize, bytes: &[u8]) -> Result<(), BusError>;

    /// The size of BAR 0.
    fn bar_len(&self) -> usize;

    /// Reads an aligned register of BAR 0. Anything else, and a vanished device, gives all ones.
    fn read32(&self, offset: usize) -> [u8; 4];

    /// Writes an aligned register of BAR 0.
    fn write32(&self, offset: usize, value: [u8; 4]);

    /// Where BAR 0 is mapped, for as long as the bus lives, if a plain store reaches it.
    ///
    /// The datapath then bypasses [`Doorbell::write64`] and never calls
    /// [`Doorbell::progress`].
    fn mapped_bar(&self) -> Option<NonNull<u8>>;

    /// The files by which another process can reach the function.
    ///
    /// Without them, somebody here must ring that process's doorbells.
    fn files(&self) -> Option<FunctionFiles<'_>> {
        None
    }

    /// The addresses that this function may map. No other user of the same IOMMU domain has them.
    fn iova_ranges(&self) -> Vec<RangeInclusive<u64>>;

    /// Lets the device read all of `memory` at `iova`, and keeps it alive meanwhile.
    ///
    /// The device can write it only if it [is writable](HostMemory::is_writable).
    fn map(&self, iova: Iova, memory: Arc<HostMemory>) -> Result<(), BusError>;

    /// Like [`map`](Self::map), for pages of `process`. It may wait for that.
    fn map_process(
        &self,
        iova: Iova,
        pages: Arc<ProcessPages>,
        process: &dyn Process,
    ) -> Result<(), BusError>;

    /// Undoes one mapping. After `Ok`, the device cannot reach the memory.
    fn unmap(&self, iova: Iova) -> Result<(), BusError>;

    /// Enables up to `most` MSI-X vectors, with no eventfds, and says how many. Zero disables MSI-X.
    fn enable_interrupts(&self, most: u16) -> Result<u16, BusError>;

    /// Makes a vector that is enabled add to `eventfd`, or to none.
    fn set_interrupt(&self, vector: u16, eventfd: Option<BorrowedFd<'_>>) -> Result<(), BusError>;

    /// Resets the function, which stops its DMA.
    fn reset(&self) -> Result<(), BusError>;
}
