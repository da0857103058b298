//! The system calls of a TUN device. It disappears with its descriptor.
//!
//! tun-rs 2.8 cannot set the carrier or `IFF_TUN_EXCL`, so it would attach to a persistent device of
//! the same name. It also creates `/dev/net/tun` if that is missing, and ignores the offloads of a
//! descriptor that it is handed. It would bring 15 more crates in place of these three ioctls.

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use zerocopy::IntoBytes;

use super::offload::VnetHeader;

const PATH: &str = "/dev/net/tun";

pub(super) struct Device(File);

impl Device {
    /// Creates the interface `name`, which must be shorter than `IFNAMSIZ` and not exist.
    pub(super) fn create(name: &str) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(PATH)?;
        // SAFETY: an `ifreq` is integers, arrays and raw pointers, for all of which zero is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        let room = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        room.zip(name.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
        let flags = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
        request.ifr_ifru.ifru_flags = flags as libc::c_short;
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
        check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        Ok(Self(file))
    }

    /// Lets the kernel leave checksums and TCP segmentation to us.
    pub(super) fn accept_offloads(&self) -> io::Result<()> {
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
        // SAFETY: TUNSETOFFLOAD takes its argument by value, and touches no memory of ours.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })
    }

    pub(super) fn set_carrier(&self, on: bool) -> io::Result<()> {
        let on = libc::c_int::from(on);
        // SAFETY: TUNSETCARRIER reads one `int`, which outlives the call.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETCARRIER, &raw const on) })
    }

    pub(super) fn read(&self, packet: &mut [u8]) -> io::Result<(VnetHeader, usize)> {
        let mut vnet = VnetHeader::default();
        let room = packet.len();
        let parts = &mut [IoSliceMut::new(vnet.as_mut_bytes()), IoSliceMut::new(packet)];
        let len = (&self.0).read_vectored(parts)?;
        Ok((vnet, len.saturating_sub(size_of::<VnetHeader>()).min(room)))
    }

    pub(super) fn write(&self, vnet: VnetHeader, packet: &[u8]) -> io::Result<()> {
        (&self.0).write_vectored(&[IoSlice::new(vnet.as_bytes()), IoSlice::new(packet)]).map(drop)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
