//! Ordering between the CPU and a device.
//!
//! Rust's fences order CPUs only: on arm64 they cover the inner-shareable domain, which a PCI
//! device is outside of. Each function here is also a compiler barrier.

use std::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("ferrib has DMA barriers for x86-64 and arm64 only");

macro_rules! barrier {
    ($x86_64:literal, $aarch64:literal) => {
        // SAFETY: a barrier instruction changes no register and no memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($aarch64, options(nostack, preserves_flags));
        }
    };
}

/// The device sees earlier writes to memory before later ones: a WQE before its record.
#[inline(always)]
pub fn dma_write() {
    barrier!("", "dmb oshst");
}

/// Later accesses come after earlier reads: an ownership bit before the entry that it guards, and
/// the entry before the index that gives it back.
///
/// x86-64 keeps loads from ordinary memory in order, so Linux's `dma_rmb`, with which its
/// mlx5 Ethernet driver reads CQEs, is empty there too.
#[inline(always)]
pub fn dma_read() {
    barrier!("", "dmb oshld");
}

/// The device sees earlier writes to memory before a later write to a register.
#[inline(always)]
pub fn before_mmio() {
    barrier!("sfence", "dsb st");
}
