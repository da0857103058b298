//! Copying payloads to and from a ring that another core has in its cache.
//!
//! Only the speed of a copy depends on anything here.

use std::ptr;

/// Below this, the C library's copy is as good as any.
#[cfg(target_arch = "x86_64")]
const LONG: usize = 1024;

/// # Safety
///
/// `len` bytes must be readable at `from` and writable at `to`. If they overlap, they are garbled.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the memory, and each arm has as many bytes as it needs.
    unsafe {
        match len {
            8..=16 => return ends::<8>(from, to, len),
            17..=32 => return ends::<16>(from, to, len),
            33..=64 => return ends::<32>(from, to, len),
            _ => {}
        }
    }
    #[cfg(target_arch = "x86_64")]
    if len >= LONG && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller vouches for the memory, the length is enough, and the CPU has AVX2.
        return unsafe { x86::through_cache(from, to, len) };
    }
    // SAFETY: the caller vouches for the memory.
    unsafe { ptr::copy(from, to, len) }
}

/// Copies `N` to `2 * N` bytes as two runs that may overlap, which spares a call.
///
/// # Safety
///
/// As for [`copy`], and `len` must be at least `N`.
#[inline(always)]
unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    for at in [0, len - N] {
        // SAFETY: the run ends at or before `len`.
        unsafe { ptr::copy(from.add(at), to.add(at), N) }
    }
}

/// Chooses how payloads go into a ring.
///
/// Between cores that share a cache, ordinary stores are twice as fast as those that bypass it,
/// and between others half as fast. A virtual machine's cores move, so both are tried now and then.
#[derive(Debug, Default)]
pub(super) struct Outbound {
    #[cfg(target_arch = "x86_64")]
    trial: x86::Trial,
}

impl Outbound {
    /// # Safety
    ///
    /// As for [`copy`].
    #[inline(always)]
    pub(super) unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if len >= LONG && is_x86_feature_detected!("avx2") {
            // SAFETY: the caller vouches for the memory, the length is enough, and the CPU has AVX2.
            return unsafe { self.trial.copy(from, to, len) };
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { copy(from, to, len) }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256, _rdtsc,
    };

    const LINE: usize = 64;
    /// Copies in each phase of a trial. Each way has one phase to settle, and one that is timed.
    const PHASE: u32 = 128;
    /// Copies from one trial to the next.
    const PERIOD: u32 = 16_384;
    /// A longer gap between two copies, in cycles, is a pause that neither way is to blame for.
    const LONGEST: u64 = 50_000;

    /// The pace of the whole stream is timed, since bypassing is quick for the writer even where it
    /// slows the reader.
    #[derive(Debug, Default)]
    pub(super) struct Trial {
        copies: u32,
        last_start: u64,
        /// The cycles that the timed phases took, through the cache and past it.
        cycles: [u64; 2],
    }

    impl Trial {
        /// # Safety
        ///
        /// As for [`through_cache`].
        #[target_feature(enable = "avx2")]
        pub(super) unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize) {
            let bypass = match self.copies / PHASE {
                phase @ 0..4 => self.time(phase),
                _ => self.cycles[1] < self.cycles[0] / 8 * 7,
            };
            self.copies = (self.copies + 1) % PERIOD;
            // SAFETY: the caller makes the promises of both.
            unsafe { if bypass { past_cache(from, to, len) } else { through_cache(from, to, len) } }
        }

        /// Counts the time since the last copy, and says whether this phase bypasses the cache.
        fn time(&mut self, phase: u32) -> bool {
            // SAFETY: every x86-64 has the counter.
            let now = unsafe { _rdtsc() };
            let gap = now.wrapping_sub(std::mem::replace(&mut self.last_start, now)).min(LONGEST);
            let bypass = phase >= 2;
            let timed = phase % 2 == 1;
            let cycles = &mut self.cycles[usize::from(bypass)];
            *cycles = if timed { *cycles + gap } else { 0 };
            bypass
        }
    }

    /// glibc uses `rep movsb` at these sizes, which takes lines from another core at half the speed.
    ///
    /// # Safety
    ///
    /// As for [`super::copy`], and `len` must be at least a line.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn through_cache(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each line that is copied ends at or before `len`.
        let line = |at: usize| unsafe {
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
            _mm256_storeu_si256(to, halves[0]);
            _mm256_storeu_si256(to.add(1), halves[1]);
            // Keeps the compiler from turning the loop back into a call of the C library.
            std::arch::asm!("", options(nostack, preserves_flags));
        };
        (0..len - LINE).step_by(LINE).for_each(line);
        line(len - LINE);
    }

    /// # Safety
    ///
    /// As for [`through_cache`].
    #[target_feature(enable = "avx2")]
    unsafe fn past_cache(from: *const u8, to: *mut u8, len: usize) {
        let head = to.addr().wrapping_neg() % LINE;
        let tail = len - (len - head) % LINE;
        // SAFETY: the three parts make up `len`, and the middle one is whole aligned lines. The
        // fence puts its stores before whichever store announces the packet.
        unsafe {
            std::ptr::copy(from, to, head);
            for at in (head..tail).step_by(size_of::<__m256i>()) {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
            std::ptr::copy(from.add(tail), to.add(tail), len - tail);
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Outbound;

    const ROOM: usize = 4300;

    /// An `Outbound` that has made this many long copies, which decides how it makes the next.
    fn after_copies(count: usize) -> Outbound {
        let mut outbound = Outbound::default();
        let mut sink = [0; 1024];
        for _ in 0..count {
            // SAFETY: both arrays have that length.
            unsafe { outbound.copy([0; 1024].as_ptr(), sink.as_mut_ptr(), 1024) };
        }
        outbound
    }

    proptest! {
        #![proptest_config(crate::seeded(400))]

        #[test]
        fn every_way_copies_exactly_its_bytes_at_any_alignment(
            len in prop_oneof![0..70_usize, 0..=4200_usize],
            from in 0..64_usize,
            to in 0..64_usize,
            earlier_copies in prop::option::of(prop::sample::select(&[0, 300][..])),
        ) {
            let source: Vec<u8> = (0..ROOM).map(|at| (at % 251 + 1) as u8).collect();
            let mut sink = vec![0; ROOM];
            // SAFETY: both ranges lie within their vectors.
            unsafe {
                let (from, to) = (source.as_ptr().add(from), sink.as_mut_ptr().add(to));
                match earlier_copies {
                    Some(count) => after_copies(count).copy(from, to, len),
                    None => super::copy(from, to, len),
                }
            }
            let mut expected = vec![0; ROOM];
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            prop_assert!(sink == expected);
        }
    }
}
