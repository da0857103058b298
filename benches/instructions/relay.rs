//! A software adapter that looks to the datapath like a card: its doorbells are plain stores.

use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ferrib_hca::HostMemory;
use ferrib_hca::bus::{Bus, BusError, Iova};
use ferrib_hca::mlx5::layout::segments::{Control, uar};
use ferrib_sim::Adapter;

const UAR_PAGE: usize = 4096;

pub struct Relay {
    adapter: Adapter,
    bar: HostMemory,
}

impl Relay {
    pub fn new(adapter: Adapter) -> std::io::Result<Self> {
        Ok(Self { bar: HostMemory::anonymous(adapter.bar_len())?, adapter })
    }

    /// Passes on the send doorbells that were stored since the last call, oldest first.
    pub fn forward(&self) {
        let pages = (0..self.bar.size()).step_by(UAR_PAGE);
        let registers = pages.flat_map(|page| (page + uar::SEND..page + UAR_PAGE).step_by(0x100));
        // SAFETY: each register lies within `bar`, which only the calling thread stores to.
        let take = |at| unsafe { self.bar.start().add(at).cast::<[u8; 8]>().replace([0; 8]) };
        let mut rung: Vec<_> =
            registers.map(|at| (at, take(at))).filter(|it| it.1 != [0; 8]).collect();
        rung.sort_by_key(|(_, value)| Control::from_doorbell(*value).index());
        rung.into_iter().for_each(|(at, value)| self.adapter.write64(at, value));
    }
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $output)? {
            self.adapter.$name($($argument),*)
        }
    )*};
}

impl Bus for Relay {
    fn mapped_bar(&self) -> Option<NonNull<u8>> {
        Some(self.bar.start())
    }

    delegate! {
        fn name() -> &str;
        fn read_config(offset: usize, bytes: &mut [u8]) -> Result<(), BusError>;
        fn write_config(offset: usize, bytes: &[u8]) -> Result<(), BusError>;
        fn bar_len() -> usize;
        fn read32(offset: usize) -> [u8; 4];
        fn write32(offset: usize, value: [u8; 4]);
        fn write64(offset: usize, value: [u8; 8]);
        fn iova_ranges() -> Vec<RangeInclusive<u64>>;
        fn map(iova: Iova, memory: Arc<HostMemory>) -> Result<(), BusError>;
        fn unmap(iova: Iova) -> Result<(), BusError>;
        fn set_interrupts(vectors: &[BorrowedFd<'_>]) -> Result<(), BusError>;
        fn reset() -> Result<(), BusError>;
    }
}
