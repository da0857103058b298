//! The kernel as the host of an interface.

mod device;
mod host_groups;
mod netlink;
mod offload;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrib_inet::{Network, is_link_local};

use self::device::Device;
use self::netlink::Netlink;
use self::offload::{Joiner, Offload, Splitter};
use crate::host::{Host, Taken};
use crate::ledger::{Ledger, Ticket};
use crate::{Error, MAX_MTU, Mode, Result};

/// The MTU of the usual broadcast group, until the real one is known.
const USUAL_MTU: usize = 2044;
/// The host does not report every leave, so its groups are also read this often.
const GROUPS_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Tun {
    name: String,
    device: Device,
    netlink: Netlink,
    ledger: Ledger,
    mtu: usize,
    /// Absent in connected mode, whose packets are large without it.
    splitter: Option<Splitter>,
    joiner: Joiner,
    /// When the groups are read next; at once, if `None`.
    groups_due: Option<Instant>,
}

impl Tun {
    /// Makes an interface that is up, with no carrier.
    pub(crate) fn new(
        name: &str,
        mode: Mode,
        networks: &[Network],
        ledger: Ledger,
    ) -> Result<Self> {
        let forbidden = |c: char| !c.is_ascii_graphic() || "/:%".contains(c);
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(forbidden) {
            let rule = "it has 1 to 15 characters, and no space, slash, colon or percent sign";
            return Err(Error::Invalid(format!("{name:?} cannot name an interface: {rule}")));
        }
        let made = Self::create(name, mode, networks, ledger);
        made.map_err(|cause| Error::Tun { name: name.to_owned(), cause })
    }

    fn create(name: &str, mode: Mode, networks: &[Network], ledger: Ledger) -> io::Result<Self> {
        if Netlink::open(name).is_ok() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let (device, netlink) = (Device::create(name)?, Netlink::open(name)?);
        let (mtu, splitter) = match mode {
            Mode::Connected => (MAX_MTU, None),
            Mode::Datagram => {
                (USUAL_MTU, Some(device.accept_offloads().map(|()| Splitter::new())?))
            }
        };
        device.set_carrier(false)?;
        netlink.set_mtu(mtu)?;
        let has_ipv6 = netlink.suppress_link_local().is_ok();
        netlink.bring_up()?;
        for network in networks {
            // A host without IPv6 is not asked for the link-local address that we add ourselves.
            let ours = is_link_local(network.address);
            match netlink.add_address(network.address, network.prefix_len) {
                Err(error)
                    if ours && (!has_ipv6 || error.kind() == io::ErrorKind::PermissionDenied) => {}
                outcome => outcome?,
            }
        }
        let (name, joiner) = (name.to_owned(), Joiner::new());
        Ok(Self { name, device, netlink, ledger, mtu, splitter, joiner, groups_due: None })
    }

    fn read(&mut self, room: &mut [u8]) -> io::Result<Taken> {
        let Some(splitter) = &mut self.splitter else {
            return Ok(Taken::InPlace(self.device.read(room)?.1));
        };
        if splitter.is_empty() {
            splitter.fill(|packet| self.device.read(packet))?;
        }
        let len = splitter.next_len();
        if let Some(room) = room.get_mut(..len) {
            splitter.write_next(room);
            return Ok(Taken::InPlace(len));
        }
        let mut packet = vec![0; len];
        splitter.write_next(&mut packet);
        Ok(Taken::Apart(packet))
    }
}

/// The kernel counts what it refuses, as when the interface has been set down.
fn write(device: &Device) -> impl FnMut(Offload, &[u8]) {
    |offload, packet| drop(device.write(offload, packet))
}

impl Host for Tun {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    fn take(&mut self, room: &mut [u8]) -> io::Result<Option<(Taken, Ticket)>> {
        let taken = match self.read(room) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            taken => taken?,
        };
        if matches!(taken, Taken::InPlace(len) if host_groups::may_have_changed(&room[..len])) {
            self.groups_due = None;
        }
        Ok(Some((taken, self.ledger.accept())))
    }

    fn deliver(&mut self, packet: &[u8]) -> bool {
        self.joiner.push(packet, &mut write(&self.device));
        true
    }

    fn flush(&mut self) {
        self.joiner.flush(&mut write(&self.device));
    }

    fn set_carrier(&mut self, mtu: Option<usize>) {
        // An MTU that the administrator has set stays, unless the link's own changes.
        let changed = mtu.filter(|&mtu| std::mem::replace(&mut self.mtu, mtu) != mtu);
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

    fn deadline(&self) -> Option<Instant> {
        self.groups_due
    }
}
