//! An epoll set, so that the initiator's descriptor stays the same over reconnects.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll;

use crate::Error;

pub(super) struct PollSet {
    epoll: OwnedFd,
    /// Duplicates, so that each can be removed whatever has become of its original.
    watched: Vec<OwnedFd>,
}

impl PollSet {
    pub fn new() -> Result<Self, Error> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::system)?;
        Ok(Self { epoll, watched: Vec::new() })
    }

    pub fn clear(&mut self) {
        for fd in self.watched.drain(..) {
            // It was added, so it can be removed.
            _ = epoll::delete(&self.epoll, fd);
        }
    }

    /// Watches these and no others.
    pub fn watch<'a>(&mut self, fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> io::Result<()> {
        self.clear();
        for fd in fds {
            let fd = fd.try_clone_to_owned()?;
            epoll::add(&self.epoll, &fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            self.watched.push(fd);
        }
        Ok(())
    }

    /// Watches these, unless as many are watched already.
    pub fn watch_once(&mut self, fds: [BorrowedFd; 2]) -> io::Result<()> {
        if self.watched.len() < fds.len() { self.watch(fds) } else { Ok(()) }
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
