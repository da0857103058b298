//! The process's handler of SIGBUS, which lets a copy from a failing mapping come to its end.
//!
//! It puts a page of zeros in place of the one that faulted. Any other fault goes to the handler
//! that was there before.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::{mem, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Installs the handler, unless that has been done.
pub(super) fn install() {
    HANDLER.get_or_init(Handler::install);
}

/// The addresses whose faults this thread expects.
struct Guard {
    start: AtomicUsize,
    end: AtomicUsize,
    faulted: AtomicBool,
}

thread_local! {
    // Constant and without a destructor, so a signal handler may use it.
    static GUARD: Guard = const {
        Guard { start: AtomicUsize::new(0), end: AtomicUsize::new(0), faulted: AtomicBool::new(false) }
    };
}

/// Runs `work`, and also says whether it faulted within `addresses`.
///
/// # Safety
///
/// The addresses must be a mapping of the caller's own, whose pages may be replaced.
#[inline]
pub(super) unsafe fn guarded<T>(addresses: Range<usize>, work: impl FnOnce() -> T) -> (T, bool) {
    GUARD.with(|guard| {
        guard.faulted.store(false, Relaxed);
        guard.start.store(addresses.start, Relaxed);
        guard.end.store(addresses.end, Relaxed);
        compiler_fence(SeqCst);
        let result = work();
        compiler_fence(SeqCst);
        guard.end.store(0, Relaxed);
        (result, guard.faulted.load(Relaxed))
    })
}

struct Handler {
    page: usize,
    previous: libc::sigaction,
}

static HANDLER: OnceLock<Handler> = OnceLock::new();

type Action = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

impl Handler {
    fn install() -> Self {
        // SAFETY: all zeros is a valid sigaction, and `on_fault` does only what a handler may.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
            action.sa_sigaction = on_fault as Action as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            Self { page: ferrib_verbs::page_size(), previous }
        }
    }

    fn absorb(&self, address: *mut c_void) -> bool {
        GUARD.with(|guard| {
            if !(guard.start.load(Relaxed)..guard.end.load(Relaxed)).contains(&address.addr()) {
                return false;
            }
            guard.faulted.store(true, Relaxed);
            let page = address.map_addr(|address| address & !(self.page - 1));
            let flags = MapFlags::PRIVATE | MapFlags::FIXED;
            // SAFETY: the page lies in the range that this thread has given to `guarded`.
            unsafe { mmap_anonymous(page, self.page, ProtFlags::READ, flags) }.is_ok()
        })
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(handler) = HANDLER.get() else { return };
    // SAFETY: with SA_SIGINFO the kernel passes a valid `info`.
    if handler.absorb(unsafe { (*info).si_addr() }) {
        return;
    }
    let previous = &handler.previous;
    let is_function = ![libc::SIG_DFL, libc::SIG_IGN].contains(&previous.sa_sigaction);
    if is_function && previous.sa_flags & libc::SA_SIGINFO != 0 {
        // SAFETY: a handler that was installed with SA_SIGINFO has this type.
        let action = unsafe { mem::transmute::<usize, Action>(previous.sa_sigaction) };
        action(signal, info, context);
    } else {
        // SAFETY: this is the action that was there. The access faults again, and meets it.
        unsafe { libc::sigaction(signal, previous, ptr::null_mut()) };
    }
}
