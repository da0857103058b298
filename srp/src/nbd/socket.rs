//! A client's socket, which never blocks and is used with as few system calls as may be.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, readv};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg, sockopt};

/// One read takes this much beyond what is wanted: many requests, or some short writes.
const READ_AHEAD: usize = 64 << 10;
/// With the default, a long reply would stop several times for its client to be woken.
const SEND_BUFFER: usize = 1 << 20;

pub struct Socket {
    input: Box<[u8]>,
    /// What has been read ahead, in `input`.
    unread: Range<usize>,
    /// How much to read ahead. Those bytes are copied, so that does not pay before long writes.
    read_ahead: usize,
    /// What epoll's edges have told.
    is_readable: bool,
    is_writable: bool,
    has_hung_up: bool,
    /// Whether it can take no reply either.
    pub is_closed: bool,
    /// How many bytes have moved since this was last taken.
    pub moved: usize,
    /// Last, so that the client's memory is free by the time that it sees the end.
    stream: UnixStream,
}

impl Socket {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER)?;
        Ok(Self {
            stream,
            input: vec![0; READ_AHEAD].into(),
            unread: 0..0,
            read_ahead: READ_AHEAD,
            is_readable: true,
            is_writable: true,
            has_hung_up: false,
            is_closed: false,
            moved: 0,
        })
    }

    /// What epoll is to watch. Were room always watched, each reply that is read would wake the server.
    pub fn interest(&self) -> EventFlags {
        let room = if self.is_writable { EventFlags::empty() } else { EventFlags::OUT };
        EventFlags::IN | EventFlags::RDHUP | EventFlags::ET | room
    }

    pub fn notice(&mut self, events: EventFlags) {
        let has_ended = events.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.has_hung_up |= has_ended;
        self.is_closed |= events.intersects(EventFlags::HUP | EventFlags::ERR);
        self.is_readable |= has_ended || events.contains(EventFlags::IN);
        self.is_writable |= has_ended || events.contains(EventFlags::OUT);
    }

    /// Takes it that the next request's data are as long as this one's.
    pub fn expect_payloads_of(&mut self, len: usize, header_len: usize) {
        self.read_ahead = if len < READ_AHEAD / 2 { READ_AHEAD } else { header_len };
    }

    pub fn expects_long_payloads(&self) -> bool {
        self.read_ahead < READ_AHEAD
    }

    /// Reads on into `bytes`, and returns whether it is full.
    pub fn fill(&mut self, bytes: &mut [u8], filled: &mut usize) -> io::Result<bool> {
        let count = self.unread.len().min(bytes.len() - *filled);
        bytes[*filled..][..count].copy_from_slice(&self.input[self.unread.start..][..count]);
        self.unread.start += count;
        *filled += count;
        self.moved += count;
        while *filled < bytes.len() && self.is_readable {
            let wanted = bytes.len() - *filled;
            let parts = [&mut bytes[*filled..], &mut self.input[..self.read_ahead]];
            match readv(&self.stream, &mut parts.map(IoSliceMut::new)) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => {
                    *filled += count.min(wanted);
                    self.moved += count.min(wanted);
                    self.unread = 0..count.saturating_sub(wanted);
                    // A short read has emptied the socket, but for an end that has had its edge.
                    self.is_readable = self.has_hung_up || count == wanted + self.read_ahead;
                }
                Err(Errno::AGAIN) => self.is_readable = false,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(*filled == bytes.len())
    }

    /// Whether more may be read at once.
    pub fn has_input(&self) -> bool {
        self.is_readable || !self.unread.is_empty()
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Returns how many bytes the socket took, which is none if it is full.
    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let control = &mut SendAncillaryBuffer::default();
        let count = match sendmsg(&self.stream, parts, control, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => 0,
            result => result?,
        };
        self.is_writable = count > 0;
        self.moved += count;
        Ok(count)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
