//! The events that wait on one open file.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrib_wire::internal::padded;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use zerocopy::IntoBytes;

use super::abi::{self, ConnParam, UdParam};
use crate::Result;
use crate::uverbs::abi::AhAttributes;

/// With so many unread, a program can start nothing that would add to them.
const MAX_EVENTS: usize = 1 << 16;

pub struct Event {
    /// The ID that counts it once it is read. That of a request is its listener.
    pub owner: u32,
    pub record: abi::Event,
}

impl abi::Event {
    pub fn new(event: u32, status: i32) -> Self {
        Self { event, status, ..Self::default() }
    }

    pub fn failure(event: u32, error: Errno) -> Self {
        Self::new(event, -error.raw_os_error())
    }

    pub fn with_connection(self, mut param: ConnParam, data: &[u8]) -> Self {
        param.private_data = padded(data);
        param.private_data_len = data.len() as u8;
        Self { param: padded(param.as_bytes()), ..self }
    }

    pub fn with_datagram(self, qp_num: u32, qkey: u32, address: AhAttributes, data: &[u8]) -> Self {
        let private_data = padded(data);
        let private_data_len = data.len() as u8;
        let param =
            UdParam { qp_num, qkey, address, private_data, private_data_len, reserved: [0; 7] };
        Self { param, ..self }
    }

    pub fn is_of_group(&self) -> bool {
        matches!(self.event, abi::event::MULTICAST_JOIN | abi::event::MULTICAST_ERROR)
    }
}

/// The file is readable while an event waits, because its connection then holds one byte: the token.
pub struct Channel {
    events: VecDeque<Event>,
    connection: Arc<OwnedFd>,
    /// Of the program's end of the connection.
    pub inode: u64,
    has_token: bool,
}

impl Channel {
    pub fn new(connection: &Arc<OwnedFd>, inode: u64) -> Self {
        Self {
            events: VecDeque::new(),
            connection: Arc::clone(connection),
            inode,
            has_token: false,
        }
    }

    pub fn check_room(&self) -> Result<()> {
        if self.events.len() < MAX_EVENTS { Ok(()) } else { Err(Errno::NOMEM) }
    }

    pub fn push(&mut self, event: Event) {
        self.events.push_back(event);
        if !self.has_token {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            self.has_token = send(&self.connection, &[0], flags).is_ok();
        }
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Removes the events that are `wanted`.
    pub fn extract(&mut self, wanted: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        let taken;
        (taken, self.events) = self.events.drain(..).partition(wanted);
        taken
    }

    pub fn has_stale_token(&self) -> bool {
        self.has_token && self.events.is_empty()
    }

    /// Takes the token out of `programs_end`, unless an event has come meanwhile.
    pub fn take_token(&mut self, programs_end: &OwnedFd) {
        if self.has_stale_token() {
            _ = recv(programs_end, &mut [0], RecvFlags::DONTWAIT);
            self.has_token = false;
        }
    }
}
