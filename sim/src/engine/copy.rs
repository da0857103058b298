//! Copying payloads to and from a ring that another core has in its cache.
//!
//! Only the speed of a copy depends on anything here.

use std::ptr;

use crate::fabric::fence_streams;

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

/// Chooses how payloads go into a ring, or come out of one.
///
/// Between cores that share a cache, ordinary stores are twice as fast as those that bypass it,
/// and between others a quarter as fast. Processors differ, and a virtual machine's cores move, so
/// each way is tried now and then.
#[derive(Debug)]
pub(super) struct Copier {
    #[cfg(target_arch = "x86_64")]
    trial: x86::Trial,
    /// Whether stores have bypassed the cache, and so may yet be overtaken by later ones.
    is_unfenced: bool,
}

impl Copier {
    /// Only one that `is_outbound` bypasses the cache.
    pub(super) fn new(_is_outbound: bool) -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            trial: x86::Trial::new(_is_outbound),
            is_unfenced: false,
        }
    }

    /// # Safety
    ///
    /// As for [`copy`]. Nobody may read outbound bytes until they have had their
    /// [`fence`](Self::fence), or the one that is [handed on](Self::take_unfenced).
    #[inline(always)]
    pub(super) unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if len >= LONG && is_x86_feature_detected!("avx2") {
            // SAFETY: the caller vouches for the memory, the length is enough, and the CPU has AVX2.
            self.is_unfenced |= unsafe { self.trial.copy(from, to, len) };
            return;
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { copy(from, to, len) }
    }

    /// Whether the copies so far need a [`fence_streams`], which is then the caller's to make.
    #[inline(always)]
    pub(super) fn take_unfenced(&mut self) -> bool {
        std::mem::take(&mut self.is_unfenced)
    }

    #[inline(always)]
    pub(super) fn fence(&mut self) {
        if self.take_unfenced() {
            fence_streams();
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{
        __m256i, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256, _rdtsc,
    };

    const LINE: usize = 64;
    const WAYS: [Way; 3] = [Way::Vectors, Way::String, Way::PastCache];
    /// Copies in each phase of a trial. Each way has one phase to settle, and one that is timed.
    const PHASE: u32 = 128;
    /// Copies from one trial to the next.
    const PERIOD: u32 = 32_768;
    /// A longer gap between two copies, in cycles, is a pause that no way is to blame for.
    const LONGEST: u64 = 50_000;

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    enum Way {
        Vectors,
        /// `rep movsb`, with which some processors write whole lines without fetching them.
        String,
        PastCache,
    }

    /// The pace of the whole stream is timed, since bypassing is quick for the writer even where it
    /// slows the reader.
    #[derive(Debug)]
    pub(super) struct Trial {
        ways: &'static [Way],
        way: Way,
        copies: u32,
        last_start: u64,
        /// The cycles that each way's timed phase took.
        cycles: [u64; WAYS.len()],
    }

    impl Trial {
        pub(super) fn new(is_outbound: bool) -> Self {
            // The two ends of a stream try their ways at different times.
            let (ways, copies) =
                if is_outbound { (&WAYS[..], 0) } else { (&WAYS[..2], PERIOD / 2) };
            Self { ways, way: Way::Vectors, copies, last_start: 0, cycles: [u64::MAX; WAYS.len()] }
        }

        /// Says whether the stores have bypassed the cache.
        ///
        /// # Safety
        ///
        /// As for [`through_cache`].
        #[target_feature(enable = "avx2")]
        pub(super) unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize) -> bool {
            if self.copies <= 2 * PHASE * self.ways.len() as u32 {
                self.choose();
            }
            self.copies = (self.copies + 1) % PERIOD;
            // SAFETY: the caller makes the promises of each.
            unsafe {
                match self.way {
                    Way::Vectors => through_cache(from, to, len),
                    Way::String => as_string(from, to, len),
                    Way::PastCache => past_cache(from, to, len),
                }
            }
            self.way == Way::PastCache
        }

        /// Counts the time since the last copy, and takes this phase's way, or at the end the best.
        fn choose(&mut self) {
            let phase = (self.copies / PHASE) as usize;
            let Some(&way) = self.ways.get(phase / 2) else {
                let [vectors, string, past_cache] = self.cycles;
                self.way = match vectors.min(string) {
                    best if past_cache < best / 8 * 7 => Way::PastCache,
                    best if best == vectors => Way::Vectors,
                    _ => Way::String,
                };
                return;
            };
            // SAFETY: every x86-64 has the counter.
            let now = unsafe { _rdtsc() };
            let gap = now.wrapping_sub(std::mem::replace(&mut self.last_start, now)).min(LONGEST);
            let (cycles, is_timed) = (&mut self.cycles[phase / 2], phase % 2 == 1);
            *cycles = if is_timed { *cycles + gap } else { 0 };
            self.way = way;
        }
    }

    /// # Safety
    ///
    /// As for [`super::copy`].
    #[inline]
    unsafe fn as_string(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: it moves exactly those bytes, upwards, since the direction flag is clear in Rust.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// glibc uses `rep movsb` at these sizes, which can take lines from another core at half the speed.
    ///
    /// # Safety
    ///
    /// As for [`super::copy`], and `len` must be at least a line.
    #[target_feature(enable = "avx2")]
    unsafe fn through_cache(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each line that is copied ends at or before `len`.
        let line = |at: usize| unsafe {
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
            _mm256_storeu_si256(to, halves[0]);
            _mm256_storeu_si256(to.add(1), halves[1]);
            // Keeps the compiler from turning the loop back into a call of the C library.
            asm!("", options(nostack, preserves_flags));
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
        // SAFETY: the three parts make up `len`, and the middle one is whole aligned lines.
        unsafe {
            std::ptr::copy(from, to, head);
            for at in (head..tail).step_by(size_of::<__m256i>()) {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
            std::ptr::copy(from.add(tail), to.add(tail), len - tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Copier;

    const ROOM: usize = 4300;

    /// An outbound `Copier` that has made this many long copies, which decides how it makes the next.
    fn after_copies(count: usize) -> Copier {
        let mut outbound = Copier::new(true);
        let mut sink = [0; 1024];
        for _ in 0..count {
            // SAFETY: both arrays have that length.
            unsafe { outbound.copy([0; 1024].as_ptr(), sink.as_mut_ptr(), 1024) };
            outbound.fence();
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
            earlier_copies in prop::option::of(prop::sample::select(&[0, 300, 600][..])),
        ) {
            let source: Vec<u8> = (0..ROOM).map(|at| (at % 251 + 1) as u8).collect();
            let mut sink = vec![0; ROOM];
            // SAFETY: both ranges lie within their vectors.
            unsafe {
                let (from, to) = (source.as_ptr().add(from), sink.as_mut_ptr().add(to));
                match earlier_copies {
                    Some(count) => {
                        let mut outbound = after_copies(count);
                        outbound.copy(from, to, len);
                        outbound.fence();
                    }
                    None => super::copy(from, to, len),
                }
            }
            let mut expected = vec![0; ROOM];
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            prop_assert!(sink == expected);
        }
    }
}
