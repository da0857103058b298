//! Tells Valgrind's memcheck which bytes of a chunk are in use, since it sees only whole mappings.
//!
//! It then reports an access to a freed piece, by the driver or by a software adapter.

use std::ptr::NonNull;

/// The client requests of `memcheck.h`.
#[derive(Clone, Copy)]
pub(super) enum Bytes {
    Free = 0x4d43_0000,
    InUse = 0x4d43_0002,
}

/// Does nothing outside Valgrind, in a release build, or on other CPUs than x86-64.
pub(super) fn mark(start: NonNull<u8>, len: usize, state: Bytes) {
    let _request = [state as usize, start.addr().get(), len, 0, 0, 0];
    // SAFETY: the rotations add up to two whole turns, so only the flags change. Valgrind knows the
    // sequence, reads the six words at `rax`, and answers in `rdx`.
    #[cfg(all(debug_assertions, target_arch = "x86_64"))]
    unsafe {
        std::arch::asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") _request.as_ptr(),
            out("rdx") _,
            options(nostack),
        );
    }
}
