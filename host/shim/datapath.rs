//! Tells the owner of posts and polls, where doorbells cannot reach the adapter.
//!
//! libibverbs posts and polls through function pointers in its public structures. Those are
//! replaced by wrappers, which mark the queue in the context's [`Doorbells`]. On a card they stay.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::doorbells::{Doorbells, note_completion};
use crate::{errno, files};

/// `struct ibv_context`.
#[repr(C)]
struct Context {
    _device_to_alloc_mw: [usize; 9],
    bind_mw: AtomicUsize,
    _dealloc_mw_and_create_cq: [usize; 2],
    poll_cq: AtomicUsize,
    req_notify_cq: AtomicUsize,
    _cq_event_to_destroy_qp: [usize; 12],
    post_send: AtomicUsize,
    _post_recv_to_async_event: [usize; 6],
    cmd_fd: c_int,
}

/// `struct ibv_cq_ex`. libmlx5 makes every CQ so large, and leaves the rest zero.
#[repr(C)]
pub struct Cq {
    context: *const Context,
    _channel_and_cq_context: [usize; 2],
    handle: u32,
    _cqe: c_int,
    _mutex_and_cond: MutexAndCond,
    _events_to_status: [u32; 4],
    _wr_id: u64,
    start_poll: AtomicUsize,
    _next_poll_to_read_dlid_path_bits: [usize; 12],
    read_completion_ts: usize,
}

/// `struct ibv_qp_ex`. libmlx5 makes every QP so large, and leaves the rest zero.
#[repr(C)]
pub struct Qp {
    context: *const Context,
    _qp_context_and_pd: [usize; 2],
    cqs: [*const Cq; 2],
    _srq: usize,
    handle: u32,
    _number_to_type: [u32; 3],
    _mutex_and_cond: MutexAndCond,
    _events_to_flags: [u64; 4],
    _wr_atomic_to_set_sge_list: [usize; 17],
    wr_start: AtomicUsize,
    wr_complete: AtomicUsize,
}

type MutexAndCond = [u64; if cfg!(target_arch = "x86_64") { 11 } else { 12 }];

/// libmlx5's functions that have been wrapped. Wrapper `N` of any kind calls entry `N`.
///
/// libmlx5 has a few dozen in all, for the options of a CQ.
static WRAPPED: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; _];

/// The addresses of a wrapper's instances, one for each entry of [`WRAPPED`].
macro_rules! instances {
    ($wrapper:ident) => {
        instances!($wrapper: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26
            27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55
            56 57 58 59 60 61 62 63)
    };
    ($wrapper:ident: $($index:literal)*) => {
        const { &[$($wrapper::<$index> as *const ()),*] }
    };
}

/// Puts a wrapper around the function that `pointer` holds, unless it has one or is null.
#[inline]
fn wrap(pointer: &AtomicUsize, instances: &[*const (); 64]) {
    let function = pointer.load(Relaxed);
    for (entry, instance) in WRAPPED.iter().zip(instances) {
        if function == 0 || function == instance.addr() {
            return;
        }
        let held = match entry.load(SeqCst) {
            0 => entry.compare_exchange(0, function, SeqCst, SeqCst).err().unwrap_or(function),
            held => held,
        };
        if held == function {
            return pointer.store(instance.expose_provenance(), SeqCst);
        }
    }
}

/// # Safety
///
/// `F` is the type of the function in entry `index`.
#[inline]
unsafe fn wrapped<F>(index: usize) -> F {
    // SAFETY: the entry was filled before its wrapper was installed.
    unsafe { std::mem::transmute_copy(&WRAPPED[index].load(Relaxed)) }
}

/// # Safety
///
/// `qp` is a live QP of libmlx5's, and `doorbells` stay mapped for as long as its context lives.
pub unsafe fn watch_qp(qp: *const Qp, doorbells: *mut Doorbells) -> bool {
    // SAFETY: a live QP has live CQs.
    unsafe {
        wrap(&(*qp).wr_start, instances!(wr_start));
        (*qp).cqs.map(|cq| !cq.is_null() && watch_cq(cq, doorbells)).contains(&true)
    }
}

/// Returns whether the program reads its timestamps, of which libmlx5 tells the kernel nothing.
///
/// # Safety
///
/// `cq` is a live CQ of libmlx5's, and `doorbells` stay mapped for as long as its context lives.
pub unsafe fn watch_cq(cq: *const Cq, doorbells: *mut Doorbells) -> bool {
    // SAFETY: a live CQ has a live context.
    unsafe {
        let context = (*cq).context;
        let Some(file) = files::entry((*context).cmd_fd) else { return false };
        file.doorbells.store(doorbells, SeqCst);
        wrap(&(*context).post_send, instances!(post_send));
        // It posts too, and takes a QP and two pointers as well.
        wrap(&(*context).bind_mw, instances!(post_send));
        wrap(&(*context).poll_cq, instances!(poll_cq));
        wrap(&(*context).req_notify_cq, instances!(req_notify_cq));
        wrap(&(*cq).start_poll, instances!(start_poll));
        (*cq).read_completion_ts != 0
    }
}

/// # Safety
///
/// `context` is live, and stays so while the result is used.
#[inline]
unsafe fn doorbells<'a>(context: *const Context) -> Option<&'a Doorbells> {
    // SAFETY: `watch_cq` was promised that they live as long as the context.
    unsafe { files::entry((*context).cmd_fd)?.doorbells.load(Relaxed).as_ref() }
}

/// # Safety
///
/// `context` is live.
#[inline]
unsafe fn ring(context: *const Context, handle: u32) {
    // SAFETY: as this function's caller promised.
    unsafe { doorbells(context) }.inspect(|doorbells| doorbells.ring(handle));
}

/// After enough empty polls, lets the adapter have this core.
///
/// # Safety
///
/// `cq` is live.
#[inline]
unsafe fn note_poll(cq: *const Cq, was_empty: bool) {
    if !was_empty {
        return note_completion();
    }
    // SAFETY: a live CQ has a live context.
    let (Some(doorbells), handle) = (unsafe { (doorbells((*cq).context), (*cq).handle) }) else {
        return;
    };
    let earlier_error = errno::get();
    doorbells.note_empty_poll(Some(handle));
    errno::set(earlier_error);
}

unsafe extern "C" fn post_send<const N: usize>(
    qp: *const Qp,
    requests: *mut c_void,
    failed: *mut c_void,
) -> c_int {
    type PostSend = unsafe extern "C" fn(*const Qp, *mut c_void, *mut c_void) -> c_int;
    // SAFETY: this wraps such a function, whose caller vouches for the QP.
    unsafe {
        // Another thread may destroy the QP as soon as the send is complete.
        let (context, handle) = ((*qp).context, (*qp).handle);
        let error = wrapped::<PostSend>(N)(qp, requests, failed);
        ring(context, handle);
        error
    }
}

/// libmlx5 replaces `wr_complete` whenever the QP's state changes.
unsafe extern "C" fn wr_start<const N: usize>(qp: *const Qp) {
    // SAFETY: this wraps such a function, whose caller vouches for the QP.
    unsafe {
        wrapped::<unsafe extern "C" fn(*const Qp)>(N)(qp);
        wrap(&(*qp).wr_complete, instances!(wr_complete));
    }
}

unsafe extern "C" fn wr_complete<const N: usize>(qp: *const Qp) -> c_int {
    // SAFETY: this wraps such a function, whose caller vouches for the QP.
    unsafe {
        let (context, handle) = ((*qp).context, (*qp).handle);
        let error = wrapped::<unsafe extern "C" fn(*const Qp) -> c_int>(N)(qp);
        ring(context, handle);
        error
    }
}

unsafe extern "C" fn req_notify_cq<const N: usize>(cq: *const Cq, solicited: c_int) -> c_int {
    // SAFETY: this wraps such a function, whose caller vouches for the CQ.
    unsafe {
        let error = wrapped::<unsafe extern "C" fn(*const Cq, c_int) -> c_int>(N)(cq, solicited);
        if let Some(doorbells) = doorbells((*cq).context) {
            doorbells.note_arming();
            doorbells.ring((*cq).handle);
        }
        error
    }
}

unsafe extern "C" fn poll_cq<const N: usize>(cq: *const Cq, room: c_int, to: *mut c_void) -> c_int {
    type PollCq = unsafe extern "C" fn(*const Cq, c_int, *mut c_void) -> c_int;
    // SAFETY: this wraps such a function, whose caller vouches for the CQ.
    unsafe {
        let count = wrapped::<PollCq>(N)(cq, room, to);
        note_poll(cq, count == 0);
        count
    }
}

unsafe extern "C" fn start_poll<const N: usize>(cq: *const Cq, options: *mut c_void) -> c_int {
    const ENOENT: c_int = 2;
    // SAFETY: this wraps such a function, whose caller vouches for the CQ.
    unsafe {
        let error =
            wrapped::<unsafe extern "C" fn(*const Cq, *mut c_void) -> c_int>(N)(cq, options);
        note_poll(cq, error == ENOENT);
        error
    }
}
