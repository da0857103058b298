//! A software adapter that, like a card, does nothing in the thread that rings its doorbells.
//!
//! What that thread does is then the driver's doing alone, and can be counted.

use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use ferrib_hca::bus::{Bus, BusError, Doorbell, Iova};
use ferrib_hca::mlx5::layout::segments::uar;
use ferrib_hca::{HostMemory, Process, ProcessPages};
use ferrib_sim::internal::Adapter;

const UAR_PAGE: usize = 4096;
/// No driver here has pages beyond these.
const UAR_PAGES: usize = 256;

pub struct Relay {
    adapter: Adapter,
    /// Takes doorbells as plain stores, of which only the latest in each register is kept.
    bar: Option<HostMemory>,
    rung: ArrayQueue<(usize, [u8; 8])>,
}

impl Relay {
    /// With `mapped`, the driver takes exactly the path that it takes on a card.
    pub fn new(adapter: Adapter, mapped: bool) -> std::io::Result<Self> {
        let bar = mapped.then(|| HostMemory::anonymous(adapter.bar_len())).transpose()?;
        Ok(Self { adapter, bar, rung: ArrayQueue::new(1 << 16) })
    }

    #[allow(dead_code, reason = "only the benchmark needs it")]
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Passes on the doorbells that were rung since the last call, oldest first.
    pub fn forward(&self) {
        let stored = self.bar.iter().flat_map(take_doorbells);
        let queued = std::iter::from_fn(|| self.rung.pop());
        stored.chain(queued).for_each(|(at, value)| self.adapter.write64(at, value));
    }
}

fn take_doorbells(bar: &HostMemory) -> Vec<(usize, [u8; 8])> {
    let pages = (0..bar.size()).step_by(UAR_PAGE).take(UAR_PAGES);
    let registers = pages.flat_map(|page| [page + uar::SEND, page + uar::CQ_ARM]);
    // SAFETY: each register lies within `bar`, which only the calling thread stores to.
    let take = |at| unsafe { bar.start().add(at).cast::<[u8; 8]>().replace([0; 8]) };
    registers.map(|at| (at, take(at))).filter(|it| it.1 != [0; 8]).collect()
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $output)? {
            self.adapter.$name($($argument),*)
        }
    )*};
}

// SAFETY: the relay owns the memory that stands for the BAR, and only the bus inside does DMA.
unsafe impl Bus for Relay {
    fn mapped_bar(&self) -> Option<NonNull<u8>> {
        self.bar.as_ref().map(HostMemory::start)
    }

    delegate! {
        fn name() -> &str;
        fn read_config(offset: usize, bytes: &mut [u8]) -> Result<(), BusError>;
        fn write_config(offset: usize, bytes: &[u8]) -> Result<(), BusError>;
        fn bar_len() -> usize;
        fn read32(offset: usize) -> [u8; 4];
        fn write32(offset: usize, value: [u8; 4]);
        fn iova_ranges() -> Vec<RangeInclusive<u64>>;
        fn map(iova: Iova, memory: Arc<HostMemory>) -> Result<(), BusError>;
        fn map_process(iova: Iova, pages: Arc<ProcessPages>, process: &dyn Process) -> Result<(), BusError>;
        fn unmap(iova: Iova) -> Result<(), BusError>;
        fn enable_interrupts(most: u16) -> Result<u16, BusError>;
        fn set_interrupt(vector: u16, eventfd: Option<BorrowedFd<'_>>) -> Result<(), BusError>;
        fn reset() -> Result<(), BusError>;
    }
}

impl Doorbell for Relay {
    fn write64(&self, offset: usize, value: [u8; 8]) {
        self.rung.push((offset, value)).expect("doorbells are forwarded");
    }
}
