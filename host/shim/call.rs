//! One system call on a device file: the request, and the owner's orders until it returns.
//!
//! Nothing here allocates, since an allocator may be the caller.

use std::ffi::{c_int, c_ulong, c_void};
use std::mem::offset_of;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use crate::errno::{self, EAGAIN, EINTR, EINVAL, EIO, EMFILE, ENODEV, check};
use crate::protocol::{self, MESSAGE_LEN, Message};
use crate::sys::{self, IoVec, MessageHeader, Rights};
use crate::{datapath, mappings, network, reserve};

/// `VFIO_IOMMU_MAP_DMA`.
const MAP_DMA: c_ulong = 0x3b71;

/// `struct vfio_iommu_type1_dma_map`.
#[repr(C)]
struct DmaMap {
    size: u32,
    flags: u32,
    address: u64,
    iova: u64,
    len: u64,
}

const DMA_READ: u32 = 1;
const DMA_WRITE: u32 = 2;

/// A descriptor that is closed when this is dropped.
pub struct Owned(pub c_int);

impl Owned {
    /// Leaves it open, for the program.
    pub fn keep(self) -> c_int {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: nobody else knows the descriptor.
        unsafe { sys::close(self.0) };
    }
}

/// A new connection to the owner, with these flags of `socket`.
pub fn connect(flags: c_int) -> Result<Owned, c_int> {
    let directory = sys::owners_directory().ok_or(ENODEV)?;
    let path = sys::join(&[directory, b"/", protocol::SOCKET.as_bytes()]).ok_or(ENODEV)?;
    let address = sys::UnixAddress { family: sys::AF_UNIX as u16, path };
    let socket = Owned(check(network::socket(sys::AF_UNIX, sys::SOCK_SEQPACKET | flags, 0))?);
    loop {
        // SAFETY: the length is the address's.
        match check(unsafe { sys::connect(socket.0, &address, size_of_val(&address) as u32) }) {
            Ok(_) => return Ok(socket),
            Err(EINTR) => {}
            Err(_) => return Err(ENODEV),
        }
    }
}

/// Makes a request on the connection `fd`, and returns its value.
///
/// As in a system call, the thread is not cancelled, and signal handlers wait. One that made a
/// request of its own would wait for this one for ever.
pub fn call<const N: usize>(
    fd: c_int,
    kind: u32,
    arguments: [u64; N],
    data: IoVec,
) -> Result<u64, c_int> {
    let earlier_error = errno::get();
    let mut cancellation = 0;
    sys::pthread_setcancelstate(sys::PTHREAD_CANCEL_DISABLE, &mut cancellation);
    let mut signals = [0; _];
    sys::pthread_sigmask(sys::SIG_SETMASK, &[u64::MAX; _], &mut signals);
    let request = Message::new(kind, fd, arguments);
    let outcome = reserve::with_pair(|pair| converse(fd, pair, request, data));
    if kind == protocol::OPEN {
        reserve::fill();
    }
    sys::pthread_sigmask(sys::SIG_SETMASK, &signals, &mut [0; _]);
    sys::pthread_setcancelstate(cancellation, &mut 0);
    errno::set(earlier_error);
    outcome
}

/// For a request that is all in its arguments.
pub const NO_DATA: IoVec = IoVec(std::ptr::null(), 0);

fn converse(fd: c_int, pair: [Owned; 2], request: Message, data: IoVec) -> Result<u64, c_int> {
    let [ours, theirs] = pair;
    send(fd, request, data, Some(theirs.0))?;
    drop(theirs);
    loop {
        let (order, file) = receive(&ours)?;
        if order.kind == protocol::RETURN {
            return if order.number == 0 { Ok(order.arguments[0]) } else { Err(order.number) };
        }
        let reply = |error, value, file| {
            send(ours.0, Message::new(order.kind, error, [value]), NO_DATA, file)
        };
        let replied = match order.kind {
            protocol::SEND_MEMORY => own_memory()
                .and_then(|memory| reply(0, mappings::marker(order.arguments[0]), Some(memory.0))),
            protocol::SEND_FILE => reply(0, 0, Some(order.arguments[0] as c_int)),
            // SAFETY: the owner names only what the program has named in its request.
            _ => file.and_then(|file| reply(0, unsafe { execute(order, file) }?, None)),
        };
        replied.or_else(|error| reply(error, 0, None))?;
    }
}

/// By the thread's name for it, since the process's is gone once its first thread has exited.
fn own_memory() -> Result<Owned, c_int> {
    const O_RDWR: c_int = 2;
    // SAFETY: that is `open`'s type, and the path is a C string.
    check(unsafe {
        let open = next!(open: unsafe extern "C" fn(*const std::ffi::c_char, c_int, ...) -> c_int);
        open(c"/proc/thread-self/mem".as_ptr(), O_RDWR | sys::O_CLOEXEC)
    })
    .map(Owned)
}

/// # Safety
///
/// The addresses in `order` are those of things that the program has handed to the adapter.
unsafe fn execute(order: Message, file: Option<Owned>) -> Result<u64, c_int> {
    let [address, len, third, fourth] = order.arguments;
    let start = with_exposed_provenance_mut::<c_void>(address as usize);
    let doorbells = with_exposed_provenance_mut(len as usize);
    match order.kind {
        protocol::KEEP_FILE => Ok(file.ok_or(EINVAL)?.keep() as u64),
        // SAFETY: a fixed address is that of a ring or of doorbell records.
        protocol::MAP => unsafe {
            mappings::replace(start, len as usize, file, third as i64, fourth != 0)
        },
        protocol::FAULT_IN => {
            mappings::note_registered(address, len);
            let advice =
                if third != 0 { sys::MADV_POPULATE_WRITE } else { sys::MADV_POPULATE_READ };
            // SAFETY: this advice changes no byte.
            check(unsafe { sys::madvise(start, len as usize, advice) }).map(|_| 0)
        }
        protocol::MAP_DMA => {
            let flags = if third != 0 { DMA_READ | DMA_WRITE } else { DMA_READ };
            let size = size_of::<DmaMap>() as u32;
            let map = DmaMap { size, flags, address, iova: fourth, len };
            let container = file.ok_or(EINVAL)?;
            // SAFETY: this is the request's structure, and the program is registering the pages.
            check(unsafe { sys::ioctl(container.0, MAP_DMA, &map) }).map(|_| 0)
        }
        protocol::WATCH_QP => {
            // SAFETY: the program is modifying this QP, and the owner has had that page mapped.
            Ok(unsafe { datapath::watch_qp(start.cast(), doorbells) }.into())
        }
        protocol::WATCH_CQ => {
            // SAFETY: the program is naming this CQ, and the owner has had that page mapped.
            Ok(unsafe { datapath::watch_cq(start.cast(), doorbells) }.into())
        }
        _ => Err(EINVAL),
    }
}

const RIGHTS_LEN: usize = offset_of!(Rights, fd) + size_of::<c_int>();

fn header(parts: &[IoVec], rights: Option<&mut Rights>) -> MessageHeader {
    MessageHeader {
        name: [0; 2],
        parts: parts.as_ptr(),
        part_count: parts.len(),
        control_len: if rights.is_some() { size_of::<Rights>() } else { 0 },
        control: rights.map_or(null_mut(), std::ptr::from_mut),
        flags: 0,
    }
}

fn send(fd: c_int, message: Message, data: IoVec, file: Option<c_int>) -> Result<(), c_int> {
    const EPIPE: c_int = 32;
    const ECONNRESET: c_int = 104;
    let bytes = message.to_bytes();
    let parts = [IoVec(bytes.as_ptr(), MESSAGE_LEN), data];
    let mut rights = file.map(|fd| Rights {
        len: RIGHTS_LEN,
        level: sys::SOL_SOCKET,
        kind: sys::SCM_RIGHTS,
        fd,
    });
    let header = header(&parts, rights.as_mut());
    loop {
        // SAFETY: the kernel only reads, and reports an address that it cannot read.
        match check(unsafe { sys::sendmsg(fd, &header, sys::MSG_NOSIGNAL) }) {
            Ok(_) => return Ok(()),
            Err(EINTR) => {}
            // The program has made the file non-blocking, and hundreds of threads are using it.
            Err(EAGAIN) => std::thread::yield_now(),
            // As from a device that was removed.
            Err(EPIPE | ECONNRESET) => return Err(EIO),
            Err(error) => return Err(error),
        }
    }
}

/// The next order, and the descriptor that came with it or why that was lost.
fn receive(socket: &Owned) -> Result<(Message, Result<Option<Owned>, c_int>), c_int> {
    let mut bytes = [0; MESSAGE_LEN];
    let mut rights = Rights::default();
    let parts = [IoVec(bytes.as_mut_ptr(), MESSAGE_LEN)];
    let mut header = header(&parts, Some(&mut rights));
    loop {
        // SAFETY: the header names `bytes` and `rights`, with their sizes.
        match check(unsafe { sys::recvmsg(socket.0, &mut header, sys::MSG_CMSG_CLOEXEC) }) {
            Ok(len) if len as usize == MESSAGE_LEN => break,
            Err(EINTR) => {}
            _ => return Err(EIO),
        }
    }
    let file = (rights.len == RIGHTS_LEN).then(|| Owned(rights.fd));
    let file = if header.flags & sys::MSG_CTRUNC == 0 { Ok(file) } else { Err(EMFILE) };
    Ok((Message::from_bytes(bytes), file))
}
