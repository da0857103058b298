use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use ferrib_hca::runtime::{Runtime, TaskHandle};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use zerocopy::{FromZeros, IntoBytes};

use super::Server;
use super::message::*;
use crate::fabric::Fabric;
use crate::{Model, Profile};

const VENDOR_AND_DEVICE: RegionAccess = RegionAccess { offset: 0, region: 7, count: 4 };

struct Rig {
    address: SocketAddr,
    _server: TaskHandle,
    _fabric: Fabric,
}

impl Rig {
    fn new() -> Self {
        let fabric = Fabric::builder().build().unwrap();
        let model = Model::new(Profile::default(), fabric.link("guest").unwrap());
        let name = format!("ferrib-test-{:x}", fastrand::u64(..));
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let server = Server::new(model, UnixListener::bind_addr(&address).unwrap()).unwrap();
        Self {
            address,
            _server: Runtime::system().spawn("server", server).unwrap(),
            _fabric: fabric,
        }
    }

    fn connect(&self) -> Client {
        let socket = UnixStream::connect_addr(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Client(socket)
    }
}

struct Client(UnixStream);

fn message(command: u16, flags: u32, body: &[u8]) -> Vec<u8> {
    let header = Header { id: 9, command, size: 16 + body.len() as u32, flags, error: 0 };
    [header.as_bytes(), body].concat()
}

impl Client {
    fn call(&mut self, command: u16, body: &[u8], files: &[BorrowedFd<'_>]) -> Outcome {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(files)));
        let bytes = message(command, 0, body);
        sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::empty()).unwrap();
        self.reply(command)
    }

    fn reply(&mut self, command: u16) -> Outcome {
        let mut header = Header::new_zeroed();
        self.0.read_exact(header.as_mut_bytes()).unwrap();
        assert_eq!((header.id, header.command, header.flags & !ERROR), (9, command, REPLY));
        let mut body = vec![0; header.size as usize - 16];
        self.0.read_exact(&mut body).unwrap();
        if header.flags & ERROR == 0 {
            Ok(body)
        } else {
            Err(Errno::from_raw_os_error(header.error as i32))
        }
    }

    fn is_dropped(&mut self) -> bool {
        self.0
            .read(&mut [0])
            .map_or_else(|e| e.kind() == std::io::ErrorKind::ConnectionReset, |n| n == 0)
    }
}

#[test]
fn a_request_may_come_a_byte_at_a_time_and_a_posted_one_gets_no_reply() {
    let rig = Rig::new();
    let mut client = rig.connect();
    let bad_posted_write = message(REGION_WRITE, NO_REPLY, &[0; 3]);
    for byte in [bad_posted_write, message(REGION_READ, 0, VENDOR_AND_DEVICE.as_bytes())].concat() {
        client.0.write_all(&[byte]).unwrap();
    }
    assert_eq!(client.reply(REGION_READ).unwrap()[16..], [0xb3, 0x15, 0x13, 0x10]);
}

#[test]
fn a_mapping_must_lie_within_its_file_and_goes_with_its_client() {
    let rig = Rig::new();
    let file = memfd_create("ram", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, 0x2000).unwrap();
    let map = |client: &mut Client, offset| {
        let map = DmaMap { argsz: 32, flags: 3, offset, address: 0x5000, size: 0x1000 };
        client.call(DMA_MAP, map.as_bytes(), &[file.as_fd()])
    };
    for _ in 0..2 {
        let mut client = rig.connect();
        for beyond in [0x2000, 0x800, !0xfff] {
            assert_eq!(map(&mut client, beyond), Err(Errno::INVAL));
        }
        assert_eq!(map(&mut client, 0x1000), Ok(vec![]));
        assert_eq!(map(&mut client, 0), Err(Errno::INVAL), "the address is taken");
        assert!(rig.connect().is_dropped(), "the adapter has one client");
        client.0.write_all(&[0xff; 16]).unwrap();
        assert!(client.is_dropped(), "that size is impossible");
    }
}

#[test]
fn random_requests_are_each_answered() {
    let rig = Rig::new();
    let mut client = rig.connect();
    let mut random = fastrand::Rng::with_seed(1);
    let words = [0, 0, 0, 0, 1, 2, 4, 7, 8, 0x24, 0x1000, 1 << 31, u32::MAX];
    let mut accepted = 0;
    for _ in 0..5000 {
        let body = Vec::from_iter((0..random.usize(..9)).flat_map(|_| random.choice(words)));
        accepted += client.call(random.u16(..16), body.as_bytes(), &[]).is_ok() as u32;
    }
    assert!((500..4500).contains(&accepted), "{accepted} requests were valid");
    assert!(client.call(REGION_READ, VENDOR_AND_DEVICE.as_bytes(), &[]).is_ok());
}
