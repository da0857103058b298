//! The kernel as the host of an interface.

mod device;
mod host_addresses;
mod host_groups;
mod netlink;
pub(crate) mod netlink_message;
mod offload;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrib_inet::{Network, is_link_local};

use self::device::Device;
use self::host_addresses::HostAddresses;
use self::netlink::Netlink;
use self::offload::{Coalescer, Segmenter, VnetHeader};
use crate::counters::{CountGuard, SharedCounters};
use crate::host::{Host, HostPacket};
use crate::{Error, MAX_MTU, Mode, Result};

/// The MTU of the usual broadcast group, until the real one is known.
const USUAL_MTU: usize = 2044;
/// The host does not report every leave, so its groups are also read this often.
const GROUPS_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Tun {
    name: String,
    device: Device,
    netlink: Netlink,
    addresses: HostAddresses,
    leased: Option<Network>,
    counters: SharedCounters,
    mtu: usize,
    /// Absent in connected mode, whose packets are large without it.
    segmenter: Option<Segmenter>,
    coalescer: Coalescer,
    /// When the groups are read next; at once, if `None`.
    groups_due: Option<Instant>,
}

impl Tun {
    /// Makes an interface that is up, with no carrier.
    pub(crate) fn new(
        name: &str,
        mode: Mode,
        networks: &[Network],
        counters: SharedCounters,
    ) -> Result<Self> {
        let forbidden = |c: char| !c.is_ascii_graphic() || "/:%".contains(c);
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(forbidden) {
            let rule = "it has 1 to 15 characters, and no space, slash, colon or percent sign";
            return Err(Error::Invalid(format!("{name:?} cannot name an interface: {rule}")));
        }
        let made = Self::create(name, mode, networks, counters);
        made.map_err(|cause| Error::Tun { name: name.to_owned(), cause })
    }

    fn create(
        name: &str,
        mode: Mode,
        networks: &[Network],
        counters: SharedCounters,
    ) -> io::Result<Self> {
        if Netlink::open(name).is_ok() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let device = Device::create(name)?;
        let netlink = Netlink::open(name)?;
        let (mtu, segmenter) = match mode {
            Mode::Connected => (MAX_MTU, None),
            Mode::Datagram => {
                (USUAL_MTU, Some(device.accept_offloads().map(|()| Segmenter::new())?))
            }
        };
        device.set_carrier(false)?;
        netlink.set_mtu(mtu)?;
        let has_ipv6 = netlink.suppress_link_local().is_ok();
        netlink.bring_up()?;
        for network in networks {
            // A host without IPv6 is not asked for the link-local address that we add ourselves.
            let ours = is_link_local(network.address);
            match netlink.add_address(*network) {
                Err(error)
                    if ours && (!has_ipv6 || error.kind() == io::ErrorKind::PermissionDenied) => {}
                outcome => outcome?,
            }
        }
        Ok(Self {
            name: name.to_owned(),
            device,
            addresses: HostAddresses::watch(netlink.index)?,
            leased: None,
            netlink,
            counters,
            mtu,
            segmenter,
            coalescer: Coalescer::new(),
            groups_due: None,
        })
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<HostPacket> {
        let Some(segmenter) = &mut self.segmenter else {
            return Ok(HostPacket::InBuffer(self.device.read(buffer)?.1));
        };
        if segmenter.is_empty() {
            segmenter.fill(|packet| self.device.read(packet))?;
        }
        let len = segmenter.next_len();
        if let Some(buffer) = buffer.get_mut(..len) {
            segmenter.write_next(buffer);
            return Ok(HostPacket::InBuffer(len));
        }
        let mut packet = vec![0; len];
        segmenter.write_next(&mut packet);
        Ok(HostPacket::Owned(packet))
    }
}

/// The kernel counts what it refuses, as when the interface has been set down.
fn write(device: &Device) -> impl FnMut(VnetHeader, &[u8]) {
    |vnet, packet| drop(device.write(vnet, packet))
}

impl Host for Tun {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    fn next_packet(&mut self, buffer: &mut [u8]) -> io::Result<Option<(HostPacket, CountGuard)>> {
        let packet = match self.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            packet => packet?,
        };
        if matches!(packet, HostPacket::InBuffer(len) if host_groups::may_have_changed(&buffer[..len]))
        {
            self.groups_due = None;
        }
        Ok(Some((packet, self.counters.accept())))
    }

    fn deliver(&mut self, packet: &[u8]) -> bool {
        self.coalescer.push(packet, &mut write(&self.device));
        true
    }

    fn flush(&mut self) {
        self.coalescer.flush(&mut write(&self.device));
    }

    fn set_carrier(&mut self, mtu: Option<usize>) {
        // An MTU that the administrator has set stays, unless the link's own changes.
        let changed = mtu.filter(|&mtu| mtu != self.mtu);
        self.mtu = mtu.unwrap_or(self.mtu);
        let outcome = changed.map_or(Ok(()), |mtu| self.netlink.set_mtu(mtu));
        if let Err(error) = outcome.and(self.device.set_carrier(mtu.is_some())) {
            tracing::warn!("cannot set the MTU and carrier of {}: {error}", self.name);
        }
    }

    fn groups(&mut self, now: Instant) -> Option<Vec<IpAddr>> {
        self.groups_due.is_none_or(|due| due <= now).then(|| {
            self.groups_due = Some(now + GROUPS_PERIOD);
            host_groups::read(&self.name)
        })
    }

    fn networks(&mut self, now: Instant) -> Option<Vec<Network>> {
        let warn = |error| tracing::warn!("cannot read the addresses of {}: {error}", self.name);
        self.addresses.changes(now).map_err(warn).ok()?
    }

    fn networks_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.addresses.as_fd())
    }

    fn set_leased(&mut self, network: Option<Network>) {
        let old = std::mem::replace(&mut self.leased, network).filter(|&old| Some(old) != network);
        let removed = old.map_or(Ok(()), |old| self.netlink.remove_address(old));
        let added = network.map_or(Ok(()), |new| self.netlink.add_address(new));
        if let Err(error) = removed.and(added) {
            tracing::warn!("cannot change the leased address of {}: {error}", self.name);
        }
        self.addresses.invalidate();
    }

    fn deadline(&self) -> Option<Instant> {
        self.groups_due
    }
}
