//! Whole messages and their descriptors, from a socket that never blocks.

use std::io::{self, IoSliceMut};
use std::mem::take;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use ferrib_hca::ipc::descriptors::{self, MAX_FILES};
use ferrib_runtime::Watch;
use rustix::io::Errno;
use rustix::net::{RecvFlags, ReturnFlags, SendFlags};

use super::message::{Header, MAX_MESSAGE, Request, parse};

const HEADER: usize = size_of::<Header>();

pub struct Connection {
    socket: UnixStream,
    /// The part of the next request that has come, and its descriptors.
    incoming: Vec<u8>,
    files: Vec<OwnedFd>,
    /// The part of one reply that is not sent. No request is read meanwhile.
    outgoing: Vec<u8>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, incoming: Vec::new(), files: Vec::new(), outgoing: Vec::new() }
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        if self.outgoing.is_empty() {
            watch.readable(self.socket.as_fd());
        } else {
            watch.writable(self.socket.as_fd());
        }
    }

    /// The next request, if all of it has come.
    pub fn receive(&mut self) -> io::Result<Option<Request>> {
        if !self.flush()? || !self.fill(HEADER)? {
            return Ok(None);
        }
        let (header, _) = parse::<Header>(&self.incoming)?;
        let size = header.size as usize;
        if !(HEADER..=MAX_MESSAGE).contains(&size) {
            return Err(invalid(format!("a message claims {size} bytes")));
        }
        if !self.fill(size)? {
            return Ok(None);
        }
        let body = self.incoming.drain(..).skip(HEADER).collect();
        Ok(Some(Request { header, body, files: take(&mut self.files) }))
    }

    /// Reads no further than `len`, so that descriptors stay with their own message.
    fn fill(&mut self, len: usize) -> io::Result<bool> {
        while self.incoming.len() < len {
            let mut bytes = vec![0; len - self.incoming.len()];
            let slices = &mut [IoSliceMut::new(&mut bytes)];
            let (got, files) = match descriptors::receive(&self.socket, slices, RecvFlags::DONTWAIT)
            {
                Err(Errno::AGAIN) => return Ok(false),
                result => result?,
            };
            if got.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.incoming.extend(bytes.iter().take(got.bytes));
            self.files.extend(files);
            if got.flags.contains(ReturnFlags::CTRUNC) || self.files.len() > MAX_FILES {
                return Err(invalid("a message has more descriptors than can be taken".into()));
            }
        }
        Ok(true)
    }

    /// Answers the request that was just received.
    pub fn send(&mut self, reply: Vec<u8>) -> io::Result<()> {
        self.outgoing = reply;
        self.flush().map(drop)
    }

    fn flush(&mut self) -> io::Result<bool> {
        while !self.outgoing.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::send(&self.socket, &self.outgoing, flags) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                result => self.outgoing.drain(..result?),
            };
        }
        Ok(true)
    }
}

fn invalid(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text)
}
