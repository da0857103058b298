//! What can be shown without librdmacm. The lab has the real library, and Linux to compare with.

use std::cell::RefCell;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ferrib::sim::{Fabric, Profile, Testbed};
use ferrib_fuzz::{reached, run};
use ferrib_hca::ProcessMemory;
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Port, lock};
use ferrib_wire::internal::padded;
use ferrib_wire::{Gid, PKey};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socketpair};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::File;
use super::abi::command::*;
use super::abi::{self, ConnParam, Order, Query, event, space};
use super::address::Address;
use crate::Result;
use crate::call::{self, Call, Caller};
use crate::protocol::Message;
use crate::server::DeviceFile;

const PATIENCE: Duration = Duration::from_secs(60);
const RESPONSE: u64 = 8;

/// An open file, whose program has a file for its memory and a thread that lends its descriptor.
struct Program {
    file: File,
    readiness: OwnedFd,
    socket: OwnedFd,
    memory: Arc<ProcessMemory>,
    runtime: Runtime,
}

fn pair() -> (OwnedFd, OwnedFd) {
    socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

fn command<T: IntoBytes + Immutable>(command: u32, body: T) -> Vec<u8> {
    let header = abi::Header { command, in_len: size_of::<T>() as u16, out_len: 512 };
    [header.as_bytes(), body.as_bytes()].concat()
}

fn create() -> Vec<u8> {
    let space = space::TCP.get();
    command(CREATE_ID, abi::CreateId { uid: 1, response: RESPONSE, space, ..Default::default() })
}

fn bind(id: u32, address: Address) -> Vec<u8> {
    let bytes = address.emit();
    command(BIND, abi::Bind { id, size: bytes.len() as u16, reserved: 0, address: padded(&bytes) })
}

fn resolve(id: u32, address: Address) -> Vec<u8> {
    let bytes = address.emit();
    let destination_size = bytes.len() as u16;
    let destination = padded(&bytes);
    command(
        RESOLVE_ADDR,
        abi::ResolveAddress { id, destination_size, destination, ..Default::default() },
    )
}

fn connect(id: u32) -> Vec<u8> {
    let param = ConnParam { qp_num: 100 + id, valid: 1, ..Default::default() };
    command(CONNECT, abi::Connect { param, id, reserved: 0 })
}

fn query(code: u32, id: u32) -> Vec<u8> {
    command(code, Query { response: RESPONSE, id, argument: 0 })
}

/// A service of `port`, by InfiniBand's own address.
fn service(port: &Port) -> Address {
    Address::ib(port.gid(0).unwrap(), PKey::DEFAULT, space::TCP.service_id(7000))
}

impl Program {
    fn start(port: &Port) -> Self {
        let space = fs::File::from(memfd_create("program", MemfdFlags::CLOEXEC).unwrap());
        space.set_len(4096).unwrap();
        let memory = Arc::new(ProcessMemory::new(space));
        let [(connection, readiness), (socket, theirs)] = [pair(), pair()];
        let lent = readiness.try_clone().unwrap();
        std::thread::spawn(move || {
            while let Ok(order) = call::receive(theirs.as_fd(), RecvFlags::empty()) {
                let answer = Message::new(order.message.kind, 0, []);
                _ = call::send(theirs.as_fd(), answer, Some(lent.as_fd()));
            }
        });
        let caller = Caller { socket: socket.try_clone().unwrap(), connection: socket.as_fd() };
        let call = Call { caller: &caller, memory: &memory, descriptor: 0 };
        let file = File::open(port, &call, &Arc::new(connection)).unwrap();
        Self { file, readiness, socket, memory, runtime: port.device().runtime().clone() }
    }

    fn give(&mut self, command: &[u8]) -> Result<()> {
        let socket = self.socket.try_clone().unwrap();
        let caller = Caller { socket, connection: self.socket.as_fd() };
        self.file.write(&Call { caller: &caller, memory: &self.memory, descriptor: 0 }, command)
    }

    fn ask<Response: FromBytes + IntoBytes>(&mut self, command: &[u8]) -> Response {
        self.give(command).unwrap();
        let mut response = Response::new_zeroed();
        self.memory.read(RESPONSE, response.as_mut_bytes()).unwrap();
        response
    }

    fn is_readable(&self, timeout: Duration) -> bool {
        let mut watched = [PollFd::new(&self.readiness, PollFlags::IN)];
        let deadline = self.runtime.deadline(timeout);
        while poll(&mut watched, Some(&Timespec::default())) != Ok(1) {
            if self.runtime.now() >= deadline {
                return false;
            }
            self.runtime.wait(&[self.readiness.as_fd()], deadline);
        }
        true
    }

    fn next_event(&mut self) -> abi::Event {
        assert!(self.is_readable(PATIENCE));
        self.ask(&query(GET_EVENT, 0))
    }

    fn expect(&mut self, kind: u32, status: i32) {
        let found = self.next_event();
        assert_eq!((found.event, found.status), (kind, status));
    }

    fn listen(&mut self, at: Address, backlog: u32) -> u32 {
        let id = self.ask(&create());
        self.give(&bind(id, at)).unwrap();
        self.give(&command(LISTEN, Order { id, argument: backlog })).unwrap();
        id
    }

    fn request(&mut self, to: Address) -> u32 {
        let id = self.ask(&create());
        self.give(&resolve(id, to)).unwrap();
        self.expect(event::ADDR_RESOLVED, 0);
        self.give(&command(RESOLVE_ROUTE, Order { id, argument: 1 })).unwrap();
        self.expect(event::ROUTE_RESOLVED, 0);
        self.give(&connect(id)).unwrap();
        id
    }
}

fn programs(testbed: &Testbed) -> (Program, Program, Address) {
    let [a, b] = ["a", "b"].map(|node| testbed.port_with(node, Profile::default()).unwrap());
    (Program::start(&a), Program::start(&b), service(&a))
}

/// The sizes are what a C compiler makes of `rdma/rdma_user_cm.h`.
#[test]
fn responses_have_the_kernels_sizes() {
    let events = [size_of::<abi::Event>(), size_of::<abi::QpAttributes>()];
    let queries = [size_of::<abi::RouteResponse>(), size_of::<abi::AddressResponse>()];
    assert_eq!((events, queries), ([336, 144], [208, 280]));
}

#[test]
fn a_closed_file_disconnects_its_peers() {
    let testbed = Testbed::new().unwrap();
    let (mut server, mut client, at) = programs(&testbed);
    server.listen(at, 1);
    let id = client.request(at);
    let param = ConnParam { qp_num: 7, valid: 1, ..Default::default() };
    let accept = abi::Accept { uid: 2, param, id: server.next_event().id, reserved: 0 };
    server.give(&command(ACCEPT, accept)).unwrap();
    client.expect(event::CONNECT_RESPONSE, 0);
    client.give(&command(ACCEPT, abi::Accept { id, ..Default::default() })).unwrap();
    server.expect(event::ESTABLISHED, 0);
    assert!(!server.is_readable(Duration::ZERO));
    assert_eq!(server.give(&query(GET_EVENT, 0)), Err(Errno::AGAIN));
    drop(server);
    client.expect(event::DISCONNECTED, 0);
    client.expect(event::TIMEWAIT_EXIT, 0);
    assert_eq!(client.ask::<u32>(&query(DESTROY_ID, id)), 5);
}

#[test]
fn requests_beyond_the_backlog_or_left_unread_are_rejected() {
    let testbed = Testbed::new().unwrap();
    let (mut server, mut client, at) = programs(&testbed);
    let listener = server.listen(at, 1);
    client.request(at);
    assert!(server.is_readable(PATIENCE));
    client.request(at);
    client.expect(event::REJECTED, 28);
    assert_eq!(server.ask::<u32>(&query(DESTROY_ID, listener)), 0);
    assert!(!server.is_readable(Duration::ZERO));
    client.expect(event::REJECTED, 28);
    client.request(at);
    client.expect(event::REJECTED, 8);
}

#[test]
fn a_request_that_comes_just_before_its_listener_is_not_refused() {
    let runtime = Runtime::virtual_time(1);
    let testbed = Testbed::on(Fabric::builder().runtime(runtime.clone()).build().unwrap()).unwrap();
    let (mut server, mut client, at) = programs(&testbed);
    client.request(at);
    runtime.sleep(Duration::from_millis(100));
    server.listen(at, 1);
    server.expect(event::CONNECT_REQUEST, 0);
}

#[test]
fn a_peer_that_no_path_leads_to_is_an_address_error() {
    let testbed = Testbed::new().unwrap();
    let (_, mut client, _) = programs(&testbed);
    let nobody =
        Address::ib(Gid::link_local(ferrib_wire::Guid(9)), PKey::DEFAULT, Default::default());
    let id = client.ask(&create());
    client.give(&resolve(id, nobody)).unwrap();
    client.expect(event::ADDR_ERROR, -libc::EHOSTUNREACH);
}

thread_local! {
    static PORT: RefCell<Option<Port>> = const { RefCell::new(None) };
}

/// Whatever two files are given in turn, closing them leaves nothing behind.
fn commands(mut input: &[u8]) {
    let port = PORT.with_borrow(Clone::clone).unwrap();
    let mut programs = [Program::start(&port), Program::start(&port)];
    while let Ok((header, _)) = abi::Header::read_from_prefix(input) {
        let len = input.len().min(size_of_val(&header) + usize::from(header.in_len));
        let program = &mut programs[usize::from(header.out_len % 2)];
        let outcome = program.give(input.split_off(..len).unwrap());
        reached(if outcome.is_ok() { "served" } else { "refused" });
        // A fuzzed ID may have no name, and so no events.
        if outcome.is_ok() && matches!(header.command, RESOLVE_ADDR | CONNECT) {
            program.is_readable(Duration::from_millis(5));
        }
    }
    let manager = Arc::clone(&programs[0].file.manager);
    drop(programs);
    let ids = lock(&manager.ids);
    let tables =
        [ids.by_conn.len(), ids.by_service.len(), ids.lookups.len(), ids.memberships.len()];
    assert_eq!(tables, [0; 4]);
}

#[test]
fn fuzz_commands() {
    let testbed = Testbed::new().unwrap();
    let port = testbed.port("a").unwrap();
    let at = service(&port);
    let any = Address::Ip(SocketAddr::from(([0; 16], 7000)));
    let order = |code, id| command(code, Order { id, argument: 1 });
    let listening = [create(), bind(0, at), order(LISTEN, 0), create(), resolve(1, at)].concat();
    let requesting = [listening.clone(), order(RESOLVE_ROUTE, 1), connect(1)].concat();
    let events = query(GET_EVENT, 0).repeat(3);
    let samples = [
        [requesting.clone(), query(MIGRATE_ID, 0), query(DESTROY_ID, 2)].concat(),
        [requesting, events, query(INIT_QP_ATTR, 2), command(REJECT, abi::Reject::default())]
            .concat(),
        [listening, query(QUERY_ROUTE, 1), query(QUERY, 1), order(DISCONNECT, 1)].concat(),
        [create(), bind(0, any), order(LISTEN, 0), order(NOTIFY, 0), query(LEAVE_MCAST, 0)]
            .concat(),
    ];
    PORT.set(Some(port));
    run(commands, &samples, 200, &["served", "refused"]);
    PORT.take();
}
