//! Counting one thread's allocations and system calls.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

use crate::heap;

thread_local! {
    static SYSTEM_CALLS: Cell<u32> = const { Cell::new(0) };
}

extern "C" fn count_system_call(_: libc::c_int) {
    SYSTEM_CALLS.set(SYSTEM_CALLS.get() + 1);
}

/// From now on this thread's system calls are counted, and not made.
///
/// Reading the clock is let through, since it is a system call only on a few machines.
fn trap_system_calls() {
    let statement = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let allowed = [libc::SYS_rt_sigreturn, libc::SYS_exit, libc::SYS_clock_gettime];
    let mut program = vec![statement(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for (call, skip) in allowed.into_iter().zip((1..=allowed.len() as u8).rev()) {
        program.push(statement(BPF_JMP | BPF_JEQ | BPF_K, skip, call as u32));
    }
    program.push(statement(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_TRAP));
    program.push(statement(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    let filter =
        libc::sock_fprog { len: program.len() as u16, filter: program.leak().as_mut_ptr() };
    // SAFETY: the handler touches only a constant-initialised thread-local, and `filter` is valid.
    unsafe {
        libc::signal(libc::SIGSYS, count_system_call as *const () as libc::sighandler_t);
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as u64, &filter), 0);
    }
}

/// Runs `round` a few times to warm up, then many times, and counts allocations and system calls.
///
/// It runs on a thread that can never clean up, so it is leaked. `meanwhile` runs on this one.
pub fn allocations_and_system_calls(
    mut round: impl FnMut() + Send + 'static,
    meanwhile: impl Fn(),
) -> [u32; 2] {
    let (done, counts) =
        &*Box::leak(Box::new((AtomicBool::new(false), [const { AtomicU32::new(0) }; 2])));
    std::thread::spawn(move || {
        (0..3).for_each(|_| round());
        trap_system_calls();
        let before = heap::allocations();
        (0..20).for_each(|_| round());
        counts[0].store((heap::allocations() - before) as u32, Ordering::Relaxed);
        counts[1].store(SYSTEM_CALLS.get(), Ordering::Relaxed);
        done.store(true, Ordering::Release);
        // SAFETY: nothing refers to this thread's stack, which is simply never freed.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
    let deadline = Instant::now() + Duration::from_secs(120);
    while !done.load(Ordering::Acquire) {
        assert!(Instant::now() < deadline, "the watched thread is stuck, or has panicked");
        meanwhile();
        std::thread::sleep(Duration::from_micros(100));
    }
    counts.each_ref().map(|count| count.load(Ordering::Relaxed))
}
