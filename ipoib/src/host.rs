//! The IP stack above an interface.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ferrib_inet::Network;

use crate::counters::CountGuard;

/// Where a host has put a packet.
pub(crate) enum HostPacket {
    /// In the buffer that it was offered, with this length.
    InBuffer(usize),
    /// In a vector of its own, which costs a copy.
    Owned(Vec<u8>),
}

pub(crate) trait Host: Send + 'static {
    /// Readable when [`next_packet`](Self::next_packet) may have a packet.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// The next packet to send, which now counts as accepted. An error ends the interface.
    fn next_packet(&mut self, buffer: &mut [u8]) -> io::Result<Option<(HostPacket, CountGuard)>>;

    /// Passes a packet up, now or at the next [`flush`](Self::flush). False if there is no room.
    fn deliver(&mut self, packet: &[u8]) -> bool;

    /// Passes up what [`deliver`](Self::deliver) has held back. It follows each batch.
    fn flush(&mut self) {}

    /// `Some` gives the MTU while there is carrier, and `None` means that there is none.
    fn set_carrier(&mut self, _mtu: Option<usize>) {}

    /// The multicast groups that the host wants, if they may have changed.
    fn groups(&mut self, now: Instant) -> Option<Vec<IpAddr>>;

    /// All of the host's addresses on the interface, if they may have changed.
    fn networks(&mut self, _now: Instant) -> Option<Vec<Network>> {
        None
    }

    /// Readable when [`networks`](Self::networks) may have news.
    fn networks_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Gives the host the address from DHCP, in place of the last one.
    fn set_leased(&mut self, _network: Option<Network>) {}

    /// When to ask for the groups at the latest.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}
