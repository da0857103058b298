//! An Ethernet switch's port to one of the host's network interfaces.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use ferrib_wire::packet::Ethernet;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netdevice, sockopt};

use super::error::Cause;
use super::ring::MAX_PACKET;

const RECEIVE_BUFFER: usize = 8 << 20;
const TAG_LEN: usize = 4;
/// Where a VLAN tag goes: after the two addresses.
const TAG_OFFSET: usize = 12;

/// Whole frames to and from an interface, without blocking.
pub(super) struct Uplink {
    name: String,
    file: OwnedFd,
    /// Whether `file` is a tap's, rather than a packet socket.
    is_tap: bool,
    /// The last failure that was logged.
    complaint: Option<Errno>,
}

impl Uplink {
    /// A tap that no program holds is attached to, so the host is the peer. On any other interface
    /// a packet socket is opened, so the peer is whatever is at its far end.
    pub fn open(name: &str) -> Result<Self, Cause> {
        let refuse = |why: &str| Cause::Refused(format!("uplink {name:?} {why}"));
        let probe = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)?;
        let index = netdevice::name_to_index(&probe, name)
            .map_err(|_| refuse("does not exist. `ip link` lists the interfaces"))?;
        let hardware = interface_request(probe.as_fd(), libc::SIOCGIFHWADDR, name, 0)?;
        if hardware != libc::ARPHRD_ETHER {
            return Err(refuse("is not an Ethernet interface. Use a tap, a veth or a real one"));
        }
        if interface_request(probe.as_fd(), libc::SIOCGIFFLAGS, name, 0)? & libc::IFF_UP as u16 == 0
        {
            tracing::warn!("uplink {name} is down. Raise it with `ip link set {name} up`");
        }
        let tap = attach_to_tap(name).ok();
        let is_tap = tap.is_some();
        let file =
            tap.map_or_else(|| packet_socket(index), Ok).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => refuse(
                    "needs CAP_NET_RAW. Without it, use a tap of your own: \
                 `sudo ip tuntap add NAME mode tap user $USER`",
                ),
                _ => refuse(&format!("cannot be opened: {error}")),
            })?;
        Ok(Self { name: name.to_owned(), file, is_tap, complaint: None })
    }

    /// The next frame from outside.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        let mut buffer = [0; MAX_PACKET + 1 - TAG_LEN];
        loop {
            let received = match self.is_tap {
                true => rustix::io::read(&self.file, &mut buffer).map(|len| Some((len, None))),
                false => receive_packet(self.file.as_fd(), &mut buffer),
            };
            match received {
                Ok(Some((len, tag))) if (Ethernet::LEN..buffer.len()).contains(&len) => {
                    let tag = tag.as_ref().map_or(&[][..], |tag| tag);
                    return Some([&buffer[..TAG_OFFSET], tag, &buffer[TAG_OFFSET..len]].concat());
                }
                // It was on its way out, or is no frame that a port could take.
                Ok(_) => {}
                // A packet socket reports once that its interface went down, and then goes on.
                Err(Errno::NETDOWN) => self.complain(Errno::NETDOWN),
                Err(Errno::AGAIN) => return None,
                Err(error) => {
                    self.complain(error);
                    return None;
                }
            }
        }
    }

    /// Sends or drops a frame. Returns `false` if it should be offered again.
    pub fn send(&mut self, frame: &[u8]) -> bool {
        match rustix::io::write(&self.file, frame) {
            Err(Errno::AGAIN) => return false,
            // A queue that overflows is ordinary loss.
            Ok(_) | Err(Errno::NOBUFS) => {}
            Err(error) => self.complain(error),
        }
        true
    }

    fn complain(&mut self, error: Errno) {
        if self.complaint.replace(error) != Some(error) {
            let cure = match error {
                Errno::MSGSIZE => "Raise its MTU, or lower the nodes' `mtu`",
                _ => "Is it still there, and up?",
            };
            tracing::warn!("uplink {} drops frames: {error}. {cure}", self.name);
        }
    }
}

impl AsFd for Uplink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

const FLAGS: SocketFlags = super::control::Socket::FLAGS;

fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Runs an ioctl whose `ifreq` starts with 16 bits (flags, or an address family), and returns them.
fn interface_request(
    file: BorrowedFd<'_>,
    request: libc::c_ulong,
    name: &str,
    value: u16,
) -> io::Result<u16> {
    // SAFETY: all zeros is a valid `ifreq`.
    let mut ifreq: libc::ifreq = unsafe { std::mem::zeroed() };
    let field = ifreq.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    field.zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
    ifreq.ifr_ifru.ifru_flags = value as libc::c_short;
    // SAFETY: each request of this module reads and writes one `ifreq`, whose name ends in a zero.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), request as _, &mut ifreq) })?;
    // SAFETY: the whole union is initialised, and any bits are a `c_short`.
    Ok(unsafe { ifreq.ifr_ifru.ifru_flags } as u16)
}

fn attach_to_tap(name: &str) -> io::Result<OwnedFd> {
    let mut options = File::options();
    let tun = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as u16;
    interface_request(tun.as_fd(), libc::TUNSETIFF as _, name, flags)?;
    Ok(tun.into())
}

fn packet_socket(index: u32) -> io::Result<OwnedFd> {
    // With no protocol it hears nothing until it is bound, so nothing from other interfaces.
    let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, FLAGS, None)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER))?;
    set_packet_option(socket.as_fd(), libc::PACKET_AUXDATA, &1)?;
    let promiscuous = libc::packet_mreq {
        mr_ifindex: index as libc::c_int,
        mr_type: libc::PACKET_MR_PROMISC as u16,
        mr_alen: 0,
        mr_address: [0; 8],
    };
    set_packet_option(socket.as_fd(), libc::PACKET_ADD_MEMBERSHIP, &promiscuous)?;

    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index as libc::c_int,
        ..NO_ADDRESS
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer is to `len` initialised bytes.
    checked(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
    Ok(socket)
}

// SAFETY: it consists of integers.
const NO_ADDRESS: libc::sockaddr_ll = unsafe { std::mem::zeroed() };

fn set_packet_option<T>(socket: BorrowedFd<'_>, option: libc::c_int, value: &T) -> io::Result<()> {
    let fd = socket.as_raw_fd();
    let len = size_of::<T>() as libc::socklen_t;
    let value = std::ptr::from_ref(value).cast();
    // SAFETY: the kernel only reads `len` bytes at `value`.
    checked(unsafe { libc::setsockopt(fd, libc::SOL_PACKET, option, value, len) })
}

/// An incoming frame's length, and the VLAN tag that the kernel took out of it.
type Incoming = (usize, Option<[u8; TAG_LEN]>);

fn receive_packet(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<Option<Incoming>, Errno> {
    #[repr(C)]
    struct Ancillary(libc::cmsghdr, libc::tpacket_auxdata);

    // SAFETY: both consist of integers and null pointers.
    let (mut message, mut ancillary): (libc::msghdr, Ancillary) = unsafe { std::mem::zeroed() };
    let mut source = NO_ADDRESS;
    let mut vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    message.msg_iov = &raw mut vector;
    message.msg_iovlen = 1;
    message.msg_name = (&raw mut source).cast();
    message.msg_namelen = size_of_val(&source) as _;
    message.msg_control = (&raw mut ancillary).cast();
    message.msg_controllen = size_of_val(&ancillary) as _;
    // SAFETY: each pointer in `message` is to a live local or to `buffer`, with its true length.
    let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, 0) };
    let failure = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    let len = usize::try_from(len).map_err(failure)?;

    let details = ancillary.1;
    let tag =
        (u32::from(details.tp_vlan_tpid) << 16 | u32::from(details.tp_vlan_tci)).to_be_bytes();
    let tag = (details.tp_status & libc::TP_STATUS_VLAN_VALID != 0).then_some(tag);
    Ok((source.sll_pkttype != libc::PACKET_OUTGOING).then_some((len, tag)))
}
