//! Open ports, their agents, and MADs.
//!
//! A port's descriptor is a stream to `ferrib run`. It carries libibumad's own buffers: a header,
//! whose length field counts the header too, and then the MAD.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_long, c_short, c_ulong};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::device::Description;
use super::{report, server};
use crate::errno::{EAGAIN, EINVAL, EIO, ENOSPC, EPERM, ETIMEDOUT};
use crate::sys::{MSG_NOSIGNAL, MSG_PEEK, recv};

const OPENIB_OUI: u32 = 0x00_1405;
const MAD_SIZE: usize = 256;
const POLLIN: c_short = 1;
const MSG_WAITALL: c_int = 0x100;

/// `ib_user_mad_t`. Only the server looks inside the address.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Header {
    agent: c_int,
    status: u32,
    timeout_ms: c_int,
    retries: c_int,
    length: u32,
    address: [u32; 9],
    pkey_index: u16,
    reserved: [u8; 6],
}

const HEADER: usize = size_of::<Header>();

/// `struct umad_reg_attr`.
#[repr(C)]
struct Registration {
    class: u8,
    class_version: u8,
    flags: u32,
    methods: [u64; 2],
    oui: u32,
    rmpp_version: u8,
}

#[repr(C)]
struct PollFd {
    fd: c_int,
    events: c_short,
    returned: c_short,
}

unsafe extern "C" {
    fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn send(fd: c_int, buffer: *const u8, len: usize, flags: c_int) -> isize;
}

/// Each direction has a lock, so that threads' messages do not interleave.
struct Session {
    id: String,
    stream: UnixStream,
    sending: Mutex<()>,
    receiving: Mutex<()>,
}

static SESSIONS: Mutex<BTreeMap<c_int, Arc<Session>>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn session(fd: c_int) -> Result<Arc<Session>, c_int> {
    lock(&SESSIONS).get(&fd).cloned().ok_or(EINVAL)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_open_port(name: *const c_char, number: c_int) -> c_int {
    // SAFETY: the manual says that `name` is null or a C string.
    report(unsafe { Description::find(name, number) }.and_then(|_| {
        let (fields, stream) = server::ask("open", EIO)?;
        let fd = stream.as_raw_fd();
        let id = fields.concat();
        let session = Session { id, stream, sending: Mutex::new(()), receiving: Mutex::new(()) };
        // The program closed any older entry's descriptor itself. Dropping that would close ours.
        std::mem::forget(lock(&SESSIONS).insert(fd, Arc::new(session)));
        Ok(fd)
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_open_smi_port(name: *const c_char, number: c_int) -> c_int {
    // SAFETY: the two ask the same of their callers.
    unsafe { umad_open_port(name, number) }
}

#[unsafe(no_mangle)]
extern "C" fn umad_close_port(fd: c_int) -> c_int {
    report(lock(&SESSIONS).remove(&fd).map(|_| 0).ok_or(EINVAL))
}

#[unsafe(no_mangle)]
extern "C" fn umad_get_fd(fd: c_int) -> c_int {
    fd
}

type Methods = [c_long; 16 / size_of::<c_long>()];

fn register(fd: c_int, class: c_int, oui: u32, methods: u128) -> Result<c_int, c_int> {
    let request = format!("register {} {class} {oui} {methods}", session(fd)?.id);
    server::ask(&request, EPERM)?.0.concat().parse().map_err(|_| EIO)
}

fn bits(methods: Option<&Methods>) -> u128 {
    let words = methods.into_iter().flatten().rev();
    words.fold(0, |bits, &word| bits << c_long::BITS | u128::from(word as c_ulong))
}

#[unsafe(no_mangle)]
extern "C" fn umad_register(
    fd: c_int,
    class: c_int,
    _version: c_int,
    _rmpp: u8,
    methods: Option<&Methods>,
) -> c_int {
    report(register(fd, class, OPENIB_OUI, bits(methods)))
}

#[unsafe(no_mangle)]
extern "C" fn umad_register_oui(
    fd: c_int,
    class: c_int,
    _rmpp: u8,
    oui: Option<&[u8; 3]>,
    methods: Option<&Methods>,
) -> c_int {
    let oui = oui.filter(|_| (0x30..=0x4f).contains(&class)).ok_or(EINVAL);
    report(oui.and_then(|&[a, b, c]| {
        register(fd, class, u32::from_be_bytes([0, a, b, c]), bits(methods))
    }))
}

/// Unlike the others, this returns a positive error number.
#[unsafe(no_mangle)]
extern "C" fn umad_register2(
    fd: c_int,
    asked: Option<&mut Registration>,
    agent: *mut c_int,
) -> c_int {
    let Some(asked) = asked.filter(|_| !agent.is_null()) else { return EINVAL };
    // The one flag asks to do RMPP oneself. The answer to such a request is the flags we support.
    if std::mem::take(&mut asked.flags) != 0 {
        return EINVAL;
    }
    let methods = u128::from(asked.methods[1]) << 64 | u128::from(asked.methods[0]);
    let id = register(fd, asked.class.into(), asked.oui, methods);
    // SAFETY: `agent` is not null, so the manual says that it can be written.
    id.map(|id| unsafe { agent.write(id) }).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn umad_unregister(fd: c_int, agent: c_int) -> c_int {
    let ask =
        |session: Arc<Session>| server::ask(&format!("unregister {} {agent}", session.id), EINVAL);
    report(session(fd).and_then(ask).map(|_| 0))
}

#[unsafe(no_mangle)]
extern "C" fn umad_size() -> usize {
    HEADER
}

#[unsafe(no_mangle)]
extern "C" fn umad_get_mad(buffer: *mut Header) -> *mut Header {
    buffer.wrapping_add(1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_set_pkey(buffer: *mut Header, index: c_int) -> c_int {
    // SAFETY: a buffer starts with a header, though perhaps not an aligned one.
    unsafe { (&raw mut (*buffer).pkey_index).write_unaligned(index as u16) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_pkey(buffer: *const Header) -> c_int {
    // SAFETY: a buffer starts with a header, though perhaps not an aligned one.
    unsafe { (&raw const (*buffer).pkey_index).read_unaligned() }.into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_send(
    fd: c_int,
    agent: c_int,
    buffer: *mut Header,
    length: c_int,
    timeout_ms: c_int,
    retries: c_int,
) -> c_int {
    report(session(fd).and_then(|session| {
        let length = HEADER + usize::try_from(length).map_err(|_| EINVAL)?;
        // SAFETY: the buffer is a header and `length` bytes, which only this thread uses now.
        let bytes = unsafe {
            let header = Header {
                agent,
                timeout_ms,
                retries,
                length: length as u32,
                ..buffer.read_unaligned()
            };
            buffer.write_unaligned(header);
            std::slice::from_raw_parts(buffer.cast::<u8>(), length)
        };
        session.send(bytes).map(|()| 0)
    }))
}

impl Session {
    /// Not `write_all`, which would raise SIGPIPE in a program that does not expect it.
    fn send(&self, mut bytes: &[u8]) -> Result<(), c_int> {
        let _guard = lock(&self.sending);
        while !bytes.is_empty() {
            // SAFETY: the pointer and the length are one slice's.
            let sent =
                unsafe { send(self.stream.as_raw_fd(), bytes.as_ptr(), bytes.len(), MSG_NOSIGNAL) };
            match usize::try_from(sent) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(_)
                    if std::io::Error::last_os_error().kind()
                        == std::io::ErrorKind::Interrupted => {}
                Err(_) => return Err(EIO),
            }
        }
        Ok(())
    }

    /// The next message, or if it is longer than `room` only its start, which then stays queued.
    ///
    /// # Safety
    ///
    /// `buffer` has room for a header and `room` bytes.
    unsafe fn receive(&self, buffer: *mut Header, room: &mut c_int) -> Result<c_int, c_int> {
        let _guard = lock(&self.receiving);
        let fd = self.stream.as_raw_fd();
        wait(fd, 0).map_err(|_| EAGAIN)?;
        let mut header = Header::default();
        // SAFETY: the length is that of `header`, for which any bytes will do.
        if unsafe { recv(fd, (&raw mut header).cast(), HEADER, MSG_PEEK | MSG_WAITALL) }
            != HEADER as isize
        {
            // `ferrib run` has gone, and callers tend to ask again at once.
            std::thread::sleep(Duration::from_millis(100));
            return Err(EIO);
        }
        let length = (header.length as usize).saturating_sub(HEADER);
        let needed = c_int::try_from(length).map_err(|_| EIO)?;
        let capacity = std::mem::replace(room, needed);
        let capacity = usize::try_from(capacity).map_err(|_| EINVAL)?;
        if length > capacity {
            // SAFETY: this is no more than the caller has room for.
            unsafe { recv(fd, buffer.cast(), HEADER + capacity.min(MAD_SIZE), MSG_PEEK) };
            return Err(ENOSPC);
        }
        let mut message = vec![0; HEADER + length];
        (&self.stream).read_exact(&mut message).map_err(|_| EIO)?;
        // SAFETY: the caller has room for it.
        unsafe { buffer.cast::<u8>().copy_from(message.as_ptr(), message.len()) };
        Ok(header.agent)
    }
}

/// A thread may be cancelled in here, so no caller holds anything that must be dropped.
fn wait(fd: c_int, timeout_ms: c_int) -> Result<c_int, c_int> {
    // SAFETY: the pointer is to one entry.
    match unsafe { poll(&mut PollFd { fd, events: POLLIN, returned: 0 }, 1, timeout_ms) } {
        1 => Ok(0),
        0 => Err(ETIMEDOUT),
        _ => Err(EIO),
    }
}

#[unsafe(no_mangle)]
extern "C" fn umad_poll(fd: c_int, timeout_ms: c_int) -> c_int {
    report(wait(fd, timeout_ms))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_recv(
    fd: c_int,
    buffer: *mut Header,
    room: Option<&mut c_int>,
    timeout_ms: c_int,
) -> c_int {
    let Some(room) = room.filter(|_| !buffer.is_null()) else { return report(Err(EINVAL)) };
    let ready = if timeout_ms == 0 { Ok(0) } else { wait(fd, timeout_ms) };
    // SAFETY: the manual says that the buffer has room for a header and `room` bytes.
    report(ready.and_then(|_| unsafe { session(fd)?.receive(buffer, room) }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::Shutdown;

    use ferrib_fuzz::{reached, run};

    use super::*;

    const UNWRITTEN: u8 = 0xa5;

    /// Messages arrive whole and in order, and nothing is written beyond the program's buffer.
    ///
    /// The first two bytes of the input are the buffer's size, and the rest is the server's stream.
    fn stream(input: &[u8]) {
        let Some((&size, rest)) = input.split_first_chunk() else { return };
        let mut rest = &rest[..rest.len().min(8192)];
        let (mut server, stream) = UnixStream::pair().unwrap();
        server.write_all(rest).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        let session = Session {
            id: String::new(),
            stream,
            sending: Mutex::new(()),
            receiving: Mutex::new(()),
        };
        let size = c_int::from(i16::from_le_bytes(size));
        let end = HEADER + size.max(0) as usize;
        // At the end of the stream `receive` sleeps.
        while rest.len() >= HEADER {
            let mut buffer = vec![UNWRITTEN; end + 8192];
            let mut room = size;
            // SAFETY: the buffer has room for a header and `room` bytes.
            let outcome = unsafe { session.receive(buffer.as_mut_ptr().cast(), &mut room) };
            assert!(buffer[end..] == [UNWRITTEN; 8192]);
            if outcome == Err(ENOSPC) {
                reached("too long");
                assert!(room > size, "the program is told to try again with {room} bytes");
            }
            if outcome.is_err() {
                return;
            }
            reached("received");
            let message;
            (message, rest) = rest.split_at(HEADER + room as usize);
            assert!(buffer.starts_with(message));
        }
    }

    fn message(len: usize) -> Vec<u8> {
        with_length(vec![1; HEADER + len], (HEADER + len) as u32)
    }

    fn with_length(mut bytes: Vec<u8>, length: u32) -> Vec<u8> {
        let length = length.to_ne_bytes();
        bytes[std::mem::offset_of!(Header, length)..][..4].copy_from_slice(&length);
        bytes
    }

    #[test]
    fn fuzz_streams() {
        let size = (MAD_SIZE as i16).to_le_bytes();
        let samples = [
            [message(24), message(MAD_SIZE)],
            [message(MAD_SIZE), message(600)],
            // As an `int`, this length is negative.
            [message(24), with_length(message(0), 0xd3d3_d3d3)],
        ];
        let samples = samples.map(|messages| [&size[..], &messages.concat()].concat());
        run(stream, &samples, 2000, &["received", "too long"]);
    }
}
