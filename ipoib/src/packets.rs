//! A program as the host of an interface.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io};

use ferrib_verbs::lock;
use ferrib_verbs::runtime::Signal;

use crate::counters::CountGuard;
use crate::host::{Host, HostPacket};
use crate::interface::Shared;
use crate::{Error, MAX_MTU, Result, Status};

const MAX_OUTGOING: usize = 256;
const MAX_INCOMING: usize = 1024;
/// Each group costs the subnet administrator a record, and the switches an entry.
const MAX_GROUPS: usize = 512;

/// The program's end of an interface: whole IPv4 and IPv6 packets, in and out.
///
/// Its descriptor is readable while a packet may be waiting, and fits epoll.
#[derive(Clone)]
pub struct Packets(Arc<Channel>);

struct Channel {
    shared: Arc<Shared>,
    queues: Mutex<Queues>,
    sendable: Signal,
    receivable: Signal,
}

#[derive(Default)]
struct Queues {
    outgoing: VecDeque<(Vec<u8>, CountGuard)>,
    incoming: VecDeque<Vec<u8>>,
    groups: BTreeSet<IpAddr>,
    groups_changed: bool,
    closed: bool,
}

impl Packets {
    pub(crate) fn new(shared: Arc<Shared>) -> Result<(Self, impl Host)> {
        let sendable = Signal::new().map_err(Error::System)?;
        let receivable = Signal::new().map_err(Error::System)?;
        let channel = Arc::new(Channel { shared, queues: Mutex::default(), sendable, receivable });
        Ok((Self(Arc::clone(&channel)), Program(channel)))
    }

    /// Queues a packet. From then on the [counters](crate::Counters) account for it.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] while 256 are queued, and others if it exceeds [`MAX_MTU`] or the
    /// interface has stopped. Such a packet is not counted.
    pub fn send(&self, packet: &[u8]) -> Result<()> {
        if packet.len() > MAX_MTU {
            let len = packet.len();
            return Err(Error::Invalid(format!("a packet of {len} bytes exceeds {MAX_MTU}")));
        }
        let mut queues = lock(&self.0.queues);
        if queues.closed {
            return Err(Error::NotUp(Status::Stopped));
        }
        if queues.outgoing.len() >= MAX_OUTGOING {
            return Err(Error::Full);
        }
        if queues.outgoing.is_empty() {
            self.0.sendable.raise();
        }
        queues.outgoing.push_back((packet.to_vec(), self.0.shared.counters.accept()));
        Ok(())
    }

    /// The oldest packet that has arrived, or `None` if none comes within `timeout`. Beyond 1,024
    /// unread packets, further ones count as receive errors.
    ///
    /// # Errors
    ///
    /// Once the interface has ended and every packet has been read.
    pub fn receive(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let runtime = &self.0.shared.runtime;
        let deadline = runtime.deadline(timeout);
        loop {
            let mut queues = lock(&self.0.queues);
            if !queues.incoming.is_empty() || queues.closed {
                return queues.incoming.pop_front().map(Some).ok_or(Error::NotUp(Status::Stopped));
            }
            self.0.receivable.clear();
            drop(queues);
            if timeout.is_zero() || !runtime.wait(&[self.as_fd()], deadline) {
                return Ok(None);
            }
        }
    }

    /// Starts to receive a multicast group's packets. Sending to a group needs no join.
    ///
    /// # Errors
    ///
    /// If `group` is no multicast address, or 512 are joined already.
    pub fn join(&self, group: IpAddr) -> Result<()> {
        let mut queues = lock(&self.0.queues);
        let problem = match group.is_multicast() {
            false => "it is no multicast address",
            true if queues.groups.len() >= MAX_GROUPS && !queues.groups.contains(&group) => {
                "an interface can join 512 groups"
            }
            true => {
                queues.groups_changed |= queues.groups.insert(group);
                self.0.shared.wake.raise();
                return Ok(());
            }
        };
        Err(Error::Invalid(format!("cannot join {group}: {problem}")))
    }

    /// Undoes [`join`](Self::join).
    pub fn leave(&self, group: IpAddr) {
        let mut queues = lock(&self.0.queues);
        queues.groups_changed |= queues.groups.remove(&group);
        self.0.shared.wake.raise();
    }
}

impl AsFd for Packets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.receivable.as_fd()
    }
}

impl AsRawFd for Packets {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Packets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packets").finish_non_exhaustive()
    }
}

/// The interface's end of the channel.
struct Program(Arc<Channel>);

impl Host for Program {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.sendable.as_fd()
    }

    fn next_packet(&mut self, _buffer: &mut [u8]) -> io::Result<Option<(HostPacket, CountGuard)>> {
        let mut queues = lock(&self.0.queues);
        let next = queues.outgoing.pop_front();
        if next.is_some() && queues.outgoing.is_empty() {
            self.0.sendable.clear();
        }
        Ok(next.map(|(packet, guard)| (HostPacket::Owned(packet), guard)))
    }

    fn deliver(&mut self, packet: &[u8]) -> bool {
        let mut queues = lock(&self.0.queues);
        if queues.incoming.is_empty() {
            self.0.receivable.raise();
        }
        let has_room = queues.incoming.len() < MAX_INCOMING;
        if has_room {
            queues.incoming.push_back(packet.to_vec());
        }
        has_room
    }

    fn groups(&mut self, _now: Instant) -> Option<Vec<IpAddr>> {
        let mut queues = lock(&self.0.queues);
        std::mem::take(&mut queues.groups_changed).then(|| queues.groups.iter().copied().collect())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let mut queues = lock(&self.0.queues);
        queues.closed = true;
        queues.outgoing.clear();
        self.0.receivable.raise();
    }
}
