use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use ferrib_fuzz::{reached, run};
use ferrib_hca::ipc::descriptors;
use ferrib_hca::mlx5::layout::{CmdQueueEntry, Opcode};
use ferrib_runtime::{Runtime, Task, TaskHandle};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::net::SendFlags;
use vfio_bindings::bindings::vfio::*;
use zerocopy::{FromZeros, IntoBytes};

use super::Server;
use super::message::*;
use crate::Profile;
use crate::fabric::Fabric;
use crate::model::Model;

const VENDOR_AND_DEVICE: RegionAccess = RegionAccess { offset: 0, region: 7, count: 4 };

struct Rig {
    address: SocketAddr,
    _server: TaskHandle,
    _fabric: Fabric,
}

impl Rig {
    fn new() -> Self {
        let fabric = Fabric::builder().build().unwrap();
        let (server, address) = server(&fabric);
        Self {
            address,
            _server: Runtime::system().spawn("server", server).unwrap(),
            _fabric: fabric,
        }
    }

    fn connect(&self) -> Client {
        Client::connect(&self.address)
    }
}

fn server(fabric: &Fabric) -> (Server, SocketAddr) {
    let model = Model::new(Profile::default(), fabric.link("guest").unwrap());
    let name = format!("ferrib-test-{:x}", fastrand::u64(..));
    let address = SocketAddr::from_abstract_name(name).unwrap();
    (Server::new(model, UnixListener::bind_addr(&address).unwrap()).unwrap(), address)
}

struct Client(UnixStream);

fn message(command: u16, flags: u32, body: &[u8]) -> Vec<u8> {
    let header = Header { id: 9, command, size: 16 + body.len() as u32, flags, error: 0 };
    [header.as_bytes(), body].concat()
}

impl Client {
    fn connect(address: &SocketAddr) -> Self {
        let socket = UnixStream::connect_addr(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(socket)
    }

    fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) {
        descriptors::send(&self.0, bytes, files, SendFlags::empty()).unwrap();
    }

    fn call(&mut self, command: u16, body: &[u8], files: &[BorrowedFd<'_>]) -> Outcome {
        self.send(&message(command, 0, body), files);
        self.reply(command)
    }

    fn reply(&mut self, command: u16) -> Outcome {
        self.reply_to(9, command)
    }

    fn reply_to(&mut self, id: u16, command: u16) -> Outcome {
        let mut header = Header::new_zeroed();
        self.0.read_exact(header.as_mut_bytes()).unwrap();
        assert_eq!((header.id, header.command, header.flags & !ERROR), (id, command, REPLY));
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

/// Two pages of a guest's memory.
fn ram(seals: SealFlags) -> std::os::fd::OwnedFd {
    let file = memfd_create("ram", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, 0x2000).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let rig = Rig::new();
    let mut client = rig.connect();
    let map = DmaMap { argsz: 32, flags: 3, offset: 0, address: 0x5000, size: 0x1000 };
    let mut map = |seals| client.call(DMA_MAP, map.as_bytes(), &[ram(seals).as_fd()]);
    assert_eq!(map(SealFlags::GROW), Err(Errno::PERM));
    assert_eq!(map(SealFlags::SHRINK), Ok(vec![]));
}

#[test]
fn a_mapping_must_lie_within_its_file_and_goes_with_its_client() {
    let (rig, file) = (Rig::new(), ram(SealFlags::SHRINK));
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

/// Sends `input` as a client's stream, with the descriptors that its commands call for.
fn session(mut input: &[u8]) {
    let fabric = Fabric::builder().runtime(Runtime::virtual_time(1)).build().unwrap();
    let (mut server, address) = server(&fabric);
    let mut serve = || (0..2).for_each(|_| _ = server.step(fabric.runtime().now()));
    let ram = ram(SealFlags::SHRINK);
    let mut slot = CmdQueueEntry::new();
    slot.set_kind(7).set_ownership(true).set_input_length(16).set_output_length(16);
    slot.command_input_inline_data_mut()[..2].copy_from_slice(&Opcode::ENABLE_HCA.0.to_be_bytes());
    rustix::io::pwrite(&ram, slot.bytes(), 0).unwrap();
    let interrupt = eventfd(0, EventfdFlags::CLOEXEC).unwrap();

    let mut client = Client::connect(&address);
    serve();
    while let Ok((header, _)) = parse::<Header>(input) {
        let size = header.size as usize;
        let is_possible = (16..=MAX_MESSAGE).contains(&size);
        let Some((request, rest)) = input.split_at_checked(size).filter(|_| is_possible) else {
            client.send(input, &[]);
            serve();
            assert!(is_possible || client.is_dropped());
            reached("broken off");
            break;
        };
        match header.command {
            DMA_MAP => client.send(request, &[ram.as_fd()]),
            DEVICE_SET_IRQS => client.send(request, &[interrupt.as_fd()]),
            _ => client.send(request, &[]),
        }
        serve();
        if header.flags & NO_REPLY == 0 {
            let outcome = client.reply_to(header.id, header.command);
            reached(if outcome.is_ok() { "obeyed" } else { "refused" });
        }
        input = rest;
    }
    rustix::io::pread(&ram, slot.as_mut_bytes(), 0).unwrap();
    if !slot.ownership() {
        reached("firmware ran");
    }

    drop(client);
    let mut next = Client::connect(&address);
    next.send(&message(REGION_READ, 0, VENDOR_AND_DEVICE.as_bytes()), &[]);
    serve();
    assert_eq!(next.reply(REGION_READ).unwrap()[16..], [0xb3, 0x15, 0x13, 0x10]);
}

#[test]
fn fuzzed_requests_are_answered_and_leave_the_adapter_to_the_next_client() {
    let write = |region, offset, data: &[u8]| {
        let access = RegionAccess { offset, region, count: data.len() as u32 };
        message(REGION_WRITE, NO_REPLY, &[access.as_bytes(), data].concat())
    };
    let (address, size, index) = (0x5000, 0x2000, VFIO_PCI_MSIX_IRQ_INDEX);
    let flags = VFIO_IRQ_SET_ACTION_TRIGGER | VFIO_IRQ_SET_DATA_EVENTFD;
    let requests = [
        message(VERSION, 0, Version { major: 0, minor: 1 }.as_bytes()),
        message(DEVICE_GET_INFO, 0, DeviceInfo::default().as_bytes()),
        message(DEVICE_GET_REGION_INFO, 0, RegionInfo::default().as_bytes()),
        message(DEVICE_GET_IRQ_INFO, 0, IrqInfo { index, ..IrqInfo::default() }.as_bytes()),
        message(
            DEVICE_SET_IRQS,
            0,
            IrqSet { argsz: 20, flags, index, start: 0, count: 1 }.as_bytes(),
        ),
        message(DMA_MAP, 0, DmaMap { argsz: 32, flags: 3, offset: 0, address, size }.as_bytes()),
        write(VFIO_PCI_CONFIG_REGION_INDEX, 4, &[0b110, 0]),
        write(0, 0x10, &[0; 4]),
        write(0, 0x14, &(address as u32).to_be_bytes()),
        write(0, 0x18, &1_u32.to_be_bytes()),
        message(REGION_READ, 0, RegionAccess { offset: 0x1fc, region: 0, count: 4 }.as_bytes()),
        write(0, 0x1_0800, &[0; 8]),
        message(DMA_UNMAP, 0, DmaUnmap { argsz: 24, flags: 0, address, size }.as_bytes()),
        message(DEVICE_RESET, 0, &[]),
    ];
    // Mutations favour the start of an input, so each request gets to be first.
    let samples = Vec::from_iter(
        (0..requests.len())
            .map(|first| [&requests[first..=first], &requests[..]].concat().concat()),
    );
    run(session, &samples, 500, &["obeyed", "refused", "broken off", "firmware ran"]);
}
