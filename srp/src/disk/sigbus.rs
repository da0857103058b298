//! The process's handler of SIGBUS, which lets a copy from a failing mapping come to its end.
//!
//! It puts a page of zeros in place of the one that faulted. Any other SIGBUS goes to the
//! handler that was there before, and ours stays installed unless that leaves the process to die.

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
            Self { page: ferrib_verbs::internal::page_size(), previous }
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
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr()) };
    // A fault comes again once the handler returns. A signal that was sent has no address.
    let is_fault = (libc::BUS_ADRALN..=libc::BUS_MCEERR_AR).contains(&code);
    if is_fault && handler.absorb(address) {
        return;
    }
    match handler.previous.sa_sigaction {
        libc::SIG_IGN if !is_fault => {}
        libc::SIG_DFL | libc::SIG_IGN => die(),
        _ => {
            let installed = exchange(None);
            // SAFETY: this is a function, and the arguments are those that the kernel gave us.
            unsafe { call(&handler.previous, signal, info, context) };
            // Rust's own handler restores the default action for whatever is no stack overflow.
            let has_given_up = exchange(Some(&installed)).sa_sigaction == libc::SIG_DFL
                || handler.previous.sa_flags & libc::SA_RESETHAND != 0;
            if is_fault && has_given_up {
                die();
            }
        }
    }
}

/// # Safety
///
/// `action` must name a function, and the rest must be the arguments of a handler.
unsafe fn call(
    action: &libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: SA_SIGINFO says which of the two types a handler has.
    unsafe {
        if action.sa_flags & libc::SA_SIGINFO != 0 {
            mem::transmute::<usize, Action>(action.sa_sigaction)(signal, info, context);
        } else {
            mem::transmute::<usize, extern "C" fn(c_int)>(action.sa_sigaction)(signal);
        }
    }
}

/// Returns the action for SIGBUS, and puts back one that it returned earlier.
fn exchange(earlier: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: all zeros is a valid sigaction, and `earlier` has been installed before.
    unsafe {
        let mut found = mem::zeroed();
        libc::sigaction(libc::SIGBUS, earlier.map_or(ptr::null(), ptr::from_ref), &mut found);
        found
    }
}

/// Ends the process by SIGBUS, as soon as the handler returns.
fn die() {
    // SAFETY: a handler may make both calls, and the default action runs no code of ours.
    unsafe {
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        libc::raise(libc::SIGBUS);
    }
}
