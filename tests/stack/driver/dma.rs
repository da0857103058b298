//! DMA memory.

use std::ptr::NonNull;

use ferrib_hca::dma::{Dma, Rights};

use super::*;

fn bytes(memory: &mut DmaMemory) -> &mut [u8] {
    // SAFETY: no device has been told of this memory, and the borrow is exclusive.
    unsafe { std::slice::from_raw_parts_mut(memory.start().as_ptr(), memory.len()) }
}

#[test]
fn memory_is_zeroed_aligned_and_disjoint_however_it_is_reused() {
    let dma = Dma::new(Bench::new(Profile::default()).bus);
    let (mut random, mut held) = (fastrand::Rng::with_seed(5), Vec::<DmaMemory>::new());
    for _ in 0..600 {
        let (most, align) = (1 << random.u8(..=20), 1 << random.u8(..=13));
        let mut memory = dma.alloc(random.usize(..=most), align).unwrap();
        let (start, len) = (memory.iova(), memory.len());
        assert!(start.0 != 0 && start.0 % align as u64 == 0);
        assert_eq!(memory.start().addr().get() % 4096, start.0 as usize % 4096);
        assert!(
            held.iter()
                .all(|other| other.iova() + other.len() <= start || start + len <= other.iova())
        );
        assert!(bytes(&mut memory) == vec![0; len]);
        bytes(&mut memory).fill(0xa5);
        held.push(memory);
        if held.len() > 100 {
            held.swap_remove(random.usize(..100));
        }
    }
}

#[test]
fn leaked_addresses_are_never_handed_out_again() {
    let dma = Dma::new(Bench::new(Profile::default()).bus);
    for len in [64, 1 << 20] {
        let address = || dma.alloc(len, 64).unwrap().iova();
        let first = address();
        assert_eq!(address(), first);
        dma.alloc(len, 64).unwrap().leak();
        assert_ne!(address(), first);
    }
}

#[test]
fn foreign_memory_keeps_its_offset_and_too_much_is_an_error() {
    let dma = Dma::new(Bench::new(Profile::default()).bus);
    let mut own = vec![0_u8; 10_000];
    let start = NonNull::from(&mut own[13..]).cast::<u8>();
    // SAFETY: `own` outlives the mapping.
    let mapped = unsafe { dma.map_foreign(start, 9000, Rights::ReadWrite) }.unwrap();
    assert_eq!(
        (mapped.start(), mapped.iova().0 as usize % 4096),
        (start, start.addr().get() % 4096)
    );
    assert_eq!(dma.alloc(usize::MAX, 64).unwrap_err().kind(), ferrib_hca::ErrorKind::Exhausted);
}

#[test]
#[ignore = "`.ci/memcheck` runs it, to see Valgrind object"]
fn a_freed_piece_is_read() {
    let dma = Dma::new(Bench::new(Profile::default()).bus);
    let start = dma.alloc(64, 64).unwrap().start();
    // SAFETY: `dma` keeps its newest chunk mapped, and no device has been told of it.
    assert_eq!(unsafe { start.read_volatile() }, 0);
}
