//! The IP stack above an interface.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use crate::ledger::Ticket;

/// Where a host has put a packet.
pub(crate) enum Taken {
    /// In the room that it was offered, with this length.
    InPlace(usize),
    Apart(Vec<u8>),
}

pub(crate) trait Host: Send + 'static {
    /// Readable when [`take`](Self::take) may have a packet.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// The next packet to send, which is from now on accounted for. An error ends the interface.
    fn take(&mut self, room: &mut [u8]) -> io::Result<Option<(Taken, Ticket)>>;

    /// Passes a packet up, now or at the next [`flush`](Self::flush). False if there is no room.
    fn deliver(&mut self, packet: &[u8]) -> bool;

    fn flush(&mut self) {}

    /// Hears of carrier, with the MTU, and of its loss.
    fn set_carrier(&mut self, _mtu: Option<usize>) {}

    /// The multicast groups that the host wants, if they may have changed.
    fn groups(&mut self, now: Instant) -> Option<Vec<IpAddr>>;

    /// When to ask for the groups at the latest.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}
