//! Trouble between driver and adapter: too little lockable memory, a bus that fails, a heartbeat
//! that stops, and DMA that does not.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ferrib_hca::bus::{BusError, Doorbell, Iova};
use ferrib_hca::{ErrorKind, HostMemory, Process, ProcessPages};
use ferrib_sim::internal::{Fault, ProfileExt, When};

use super::*;

const HEALTH_COUNTER: usize = 0x1010;

pub(super) struct Host {
    adapter: Arc<ferrib_sim::internal::Adapter>,
    /// In bytes.
    lockable: AtomicUsize,
    locked: Mutex<BTreeMap<Iova, Arc<HostMemory>>>,
    frozen: AtomicBool,
    /// Writes to configuration space and resets fail.
    deaf: AtomicBool,
    /// How many calls that can fail will succeed before one does not.
    good_calls: AtomicUsize,
    /// How many reads there have been, and the first that gives all ones.
    reads: AtomicUsize,
    first_lost_read: AtomicUsize,
    monitor: Monitor,
}

impl Host {
    pub(super) fn new(bench: &Bench, lockable: usize) -> Arc<Self> {
        Arc::new(Self {
            adapter: bench.bus.clone(),
            lockable: lockable.into(),
            locked: Mutex::default(),
            frozen: false.into(),
            deaf: false.into(),
            good_calls: usize::MAX.into(),
            reads: 0.into(),
            first_lost_read: usize::MAX.into(),
            monitor: bench.monitor.clone(),
        })
    }

    /// Counts a read, and says whether the device has gone by then.
    fn loses_read(&self) -> bool {
        let (read, first_lost) =
            (self.reads.fetch_add(1, Relaxed), self.first_lost_read.load(Relaxed));
        if read == first_lost {
            self.monitor.inject(Fault::Vanish, When::Now);
        }
        read >= first_lost
    }

    fn listen(&self) -> Result<(), BusError> {
        if self.deaf.load(Relaxed) { Err("no answer".into()) } else { self.call() }
    }

    fn call(&self) -> Result<(), BusError> {
        if self.good_calls.fetch_sub(1, Relaxed) == 0 { Err("a bus error".into()) } else { Ok(()) }
    }

    /// Writes memory that the adapter can reach. Nothing else may be using those bytes.
    pub(super) fn write_as_device<T: Copy>(&self, iova: Iova, value: T) {
        let locked = self.locked.lock().unwrap();
        let (start, memory) = locked.range(..=iova).next_back().unwrap();
        let offset = (iova.0 - start.0) as usize;
        assert!(offset + size_of::<T>() <= memory.size());
        // SAFETY: the range lies within the mapping, and in virtual time no other thread runs.
        unsafe { memory.start().add(offset).cast::<T>().write_unaligned(value) }
    }

    fn locked(&self) -> usize {
        self.locked.lock().unwrap().values().map(|memory| memory.size()).sum()
    }
}

macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.adapter.$name($($argument),*)
        }
    )*};
}

// SAFETY: only the bus inside reaches memory, and no unmapping or reset succeeds without it.
unsafe impl Bus for Host {
    pass_on! {
        name() -> &str;
        bar_len() -> usize;
        write32(offset: usize, value: [u8; 4]) -> ();
        mapped_bar() -> Option<NonNull<u8>>;
        iova_ranges() -> Vec<RangeInclusive<u64>>;
        map_process(iova: Iova, pages: Arc<ProcessPages>, process: &dyn Process) -> Result<(), BusError>;
    }

    fn read_config(&self, offset: usize, bytes: &mut [u8]) -> Result<(), BusError> {
        self.call().and_then(|()| self.adapter.read_config(offset, bytes))?;
        if self.loses_read() {
            bytes.fill(0xff);
        }
        Ok(())
    }

    fn enable_interrupts(&self, most: u16) -> Result<u16, BusError> {
        self.call().and_then(|()| self.adapter.enable_interrupts(most))
    }

    fn set_interrupt(&self, vector: u16, eventfd: Option<BorrowedFd<'_>>) -> Result<(), BusError> {
        self.call().and_then(|()| self.adapter.set_interrupt(vector, eventfd))
    }

    fn write_config(&self, offset: usize, bytes: &[u8]) -> Result<(), BusError> {
        self.listen().and_then(|()| self.adapter.write_config(offset, bytes))
    }

    fn reset(&self) -> Result<(), BusError> {
        self.listen().and_then(|()| self.adapter.reset())
    }

    fn read32(&self, offset: usize) -> [u8; 4] {
        if self.loses_read() {
            return [0xff; 4];
        }
        let frozen = offset == HEALTH_COUNTER && self.frozen.load(Relaxed);
        if frozen { [0, 0, 0, 7] } else { self.adapter.read32(offset) }
    }

    fn map(&self, iova: Iova, memory: Arc<HostMemory>) -> Result<(), BusError> {
        self.call()?;
        if self.locked() + memory.size() > self.lockable.load(Relaxed) {
            return Err("too little lockable memory".into());
        }
        self.locked.lock().unwrap().insert(iova, memory.clone());
        self.adapter.map(iova, memory)
    }

    fn unmap(&self, iova: Iova) -> Result<(), BusError> {
        self.locked.lock().unwrap().remove(&iova);
        self.adapter.unmap(iova)
    }
}

impl Doorbell for Host {
    pass_on! {
        write64(offset: usize, value: [u8; 8]) -> ();
        progress() -> ();
    }
}

#[test]
fn opening_without_enough_memory_names_the_need_and_releases_the_rest() {
    for (lockable, need) in
        [(64 << 10, "DMA memory"), (8 << 20, "12868 pages: allocating 52707328 bytes")]
    {
        let bench = Bench::new(Profile::default().pages(6, 12_868));
        let host = Host::new(&bench, lockable);
        let error =
            provider::open(host.clone(), bench.runtime().clone()).err().unwrap().to_string();
        assert!(error.contains(need) && error.ends_with("too little lockable memory"), "{error}");
        assert_eq!(host.locked(), 0);
        bench.assert_blameless();
    }
}

#[test]
fn any_call_of_the_bus_may_fail() {
    let life = |good_calls| {
        let bench = Bench::new(Profile::default().pages(6, 1000));
        let host = Host::new(&bench, usize::MAX);
        host.good_calls.store(good_calls, Relaxed);
        let opened = provider::open(host.clone(), bench.runtime().clone());
        let opening = good_calls.wrapping_sub(host.good_calls.load(Relaxed));
        let error = opened.err();
        assert!(host.locked() == 0 && !bench.is_bus_master(), "call {good_calls}");
        bench.assert_blameless();
        (error, opening, good_calls.wrapping_sub(host.good_calls.load(Relaxed)))
    };
    let (None, opening @ 8.., all) = life(usize::MAX) else { panic!("{:?}", life(usize::MAX)) };
    for call in 0..all {
        let text = life(call).0.map(|error| error.to_string());
        assert_eq!(text.is_some(), call < opening, "call {call}: {text:?}");
        assert!(text.is_none_or(|it| it.starts_with("opening") && it.ends_with("a bus error")));
    }
}

#[test]
fn any_read_of_bring_up_may_be_the_first_to_give_all_ones() {
    let open = |first_lost_read| {
        let bench = Bench::new(Profile::default());
        let host = Host::new(&bench, usize::MAX);
        host.first_lost_read.store(first_lost_read, Relaxed);
        let (before, opened) =
            (bench.runtime().now(), provider::open(host.clone(), bench.runtime().clone()));
        // A function whose very first read gives all ones may still be in its reset.
        let limit = Duration::from_secs(if first_lost_read == 0 { 6 } else { 1 });
        assert!(bench.runtime().now() - before < limit, "read {first_lost_read}");
        let (reads, error) = (host.reads.load(Relaxed), opened.err());
        assert_eq!(host.locked(), 0, "read {first_lost_read}");
        (reads, error)
    };
    let mut steps = Vec::from_iter((0..open(usize::MAX).0).map(|read| {
        let error = open(read).1.unwrap_or_else(|| panic!("read {read} went unnoticed"));
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::DeviceFailed && text.contains("all ones"), "{text}");
        text.split(": ").nth(1).unwrap().to_owned()
    }));
    steps.dedup();
    let starting = "waiting for the firmware to start";
    let expected = [
        "enabling its PCI function",
        starting,
        "asking whose function it is",
        "setting up the command queue",
        starting,
        "checking its health",
    ];
    assert_eq!(steps, expected);
}

#[test]
fn pages_that_cannot_be_had_fail_one_command_and_no_more() {
    let bench = Bench::new(Profile::default().pages_in_mid_command(1000));
    let host = Host::new(&bench, 2 << 20);
    let adapter = provider::open(host.clone(), bench.runtime().clone()).unwrap();
    assert_eq!(adapter.create_cq(1).err().unwrap().kind(), ErrorKind::Exhausted);
    host.lockable.store(usize::MAX, Relaxed);
    drop((adapter.create_cq(1).unwrap(), adapter));
    assert_eq!(host.locked(), 0);
    bench.assert_blameless();
}

#[test]
fn a_heartbeat_may_pause_but_not_stop() {
    let bench = Bench::new(Profile::default());
    let host = Host::new(&bench, usize::MAX);
    let adapter = provider::open(host.clone(), bench.runtime().clone()).unwrap();
    for (frozen, seconds) in [(true, 58), (false, 4), (true, 58)] {
        host.frozen.store(frozen, Relaxed);
        bench.events(&adapter, Duration::from_secs(seconds));
        assert_eq!(adapter.check().err(), None);
    }
    let events = bench.events(&adapter, Duration::from_secs(4));
    assert!(matches!(&events[..], [Event::Fatal(why)] if why.to_string().contains("heartbeat")));
}

#[test]
fn a_failed_device_whose_dma_cannot_be_stopped_loses_every_mapping() {
    let bench = Bench::new(Profile::default());
    let host = Host::new(&bench, usize::MAX);
    let adapter = provider::open(host.clone(), bench.runtime().clone()).unwrap();
    let _objects = make_everything(&adapter).unwrap();
    let _large = adapter.dma().alloc(4 << 20, 64).unwrap();
    host.deaf.store(true, Relaxed);
    adapter.fail(&"it makes no sense");
    assert_eq!(host.locked(), 0);
    assert_eq!(adapter.dma().alloc(4 << 20, 64).unwrap_err().kind(), ErrorKind::DeviceFailed);
}
