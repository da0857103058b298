mod extensions;
mod memory;

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::{Runtime, Signal};
pub use memory::Memory;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::event::epoll::EventFlags;

use super::client::Client;
use super::protocol::{Operation, RequestHeader, Terms};
use super::requests::Requests;
use super::server::Server;
use super::socket::Socket;
use super::storage::Export;

const SIZE: u64 = 40 << 20;
pub const EXPORT: Export = Export {
    id: 0,
    size: SIZE,
    block_size: 512,
    read_only: false,
    max_transfer: 128 << 10,
    max_trim: 4096,
    max_zeroes: 4096,
    has_holes: true,
};
pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISCONNECT: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const ZERO: u16 = 6;
pub const BLOCK_STATUS: u16 = 7;
/// The data of options about the export `x`.
pub const INFO: &[u8] = b"\0\0\0\x01x\0\x01\0\x03";
pub const CONTEXT: &[u8] = b"\0\0\0\x01x\0\0\0\x01\0\0\0\x0fbase:allocation";

struct Rig {
    address: SocketAddr,
    stop: Arc<Signal>,
    server: JoinHandle<Memory>,
}

impl Rig {
    fn new(export: Export) -> Self {
        Self::with_room(export, 8)
    }

    fn with_room(export: Export, room: usize) -> Self {
        let name = format!("ferrib-test-{:x}", fastrand::u64(..));
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let stop = Arc::new(Signal::new().unwrap());
        let stopped = stop.clone();
        let server = std::thread::spawn(move || {
            let disk = Memory::new(export, room);
            let mut server = Server::new(Runtime::system(), listener, disk).unwrap();
            server.run(stopped.as_fd()).unwrap();
            std::mem::replace(server.storage(), Memory::new(Export { size: 0, ..export }, 0))
        });
        Self { address, stop, server }
    }

    fn greeted(&self) -> Peer {
        let mut peer = Peer(UnixStream::connect_addr(&self.address).unwrap());
        peer.0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert_eq!(peer.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        peer
    }

    /// A client that has sent NBD_OPT_EXPORT_NAME, and the export's flags.
    fn connect(&self) -> (Peer, u16) {
        let mut peer = self.greeted();
        peer.0.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0").unwrap();
        assert_eq!(peer.take(8), SIZE.to_be_bytes());
        let flags = peer.take(2);
        (peer, u16::from_be_bytes([flags[0], flags[1]]))
    }

    fn stop(self) -> Memory {
        self.stop.raise();
        self.server.join().unwrap()
    }
}

struct Peer(UnixStream);

pub fn request(kind: u16, flags: u16, offset: u64, len: u32) -> Vec<u8> {
    let head = [&[0x25, 0x60, 0x95, 0x13], &flags.to_be_bytes()[..], &kind.to_be_bytes()].concat();
    [&head[..], &offset.to_be_bytes(), &offset.to_be_bytes(), &len.to_be_bytes()].concat()
}

pub fn option(number: u8, data: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT\0\0\0", &[number, 0, 0, 0, data.len() as u8][..], data].concat()
}

impl Peer {
    fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Sends a request whose cookie is its offset. A write's bytes are all `fill`.
    fn send(&mut self, kind: u16, flags: u16, offset: u64, len: u32, fill: u8) {
        self.0.write_all(&request(kind, flags, offset, len)).unwrap();
        self.0.write_all(&vec![fill; if kind == WRITE { len as usize } else { 0 }]).unwrap();
    }

    /// The next reply's cookie and error.
    fn reply(&mut self) -> (u64, u8) {
        let reply = self.take(16);
        assert_eq!(reply[..7], [0x67, 0x44, 0x66, 0x98, 0, 0, 0]);
        (u64::from_be_bytes(reply[8..].try_into().unwrap()), reply[7])
    }

    fn call(&mut self, kind: u16, flags: u16, offset: u64, len: u32) -> u8 {
        self.send(kind, flags, offset, len, 0xab);
        let (cookie, error) = self.reply();
        assert_eq!(cookie, offset);
        error
    }

    fn is_closed(&mut self) -> bool {
        self.0
            .read(&mut [0])
            .map_or_else(|e| e.kind() == io::ErrorKind::ConnectionReset, |n| n == 0)
    }
}

#[test]
fn more_pipelined_requests_than_there_are_slots_each_get_their_own_data() {
    let rig = Rig::new(EXPORT);
    let (mut peer, _) = rig.connect();
    let (count, len) = (200, 257 * 512);
    let offset = |index: u64| index * u64::from(len);
    (0..count).for_each(|index| peer.send(WRITE, 0, offset(index), len, index as u8));
    (0..count).for_each(|_| assert_eq!(peer.reply().1, 0));
    (0..count).for_each(|index| peer.send(READ, 0, offset(index), len, 0));
    peer.send(DISCONNECT, 0, 0, 0, 0);
    for _ in 0..count {
        let (cookie, error) = peer.reply();
        let fill = (cookie / u64::from(len)) as u8;
        assert!(error == 0 && peer.take(len as usize) == vec![fill; len as usize]);
    }
    assert!(peer.is_closed());
    assert_eq!(rig.stop().history.last(), Some(&Operation::Flush));
}

#[test]
fn at_most_128_requests_of_a_client_are_in_progress_however_many_the_disk_would_take() {
    let rig = Rig::with_room(EXPORT, usize::MAX);
    let (mut peer, _) = rig.connect();
    peer.0.write_all(&request(TRIM, 0, 0, 512).repeat(500)).unwrap();
    (0..500).for_each(|_| assert_eq!(peer.reply(), (0, 0)));
    assert_eq!(rig.stop().most_pending, 128);
}

#[test]
fn the_longest_reads_take_turns_at_the_memory() {
    let rig = Rig::new(EXPORT);
    let readers = [rig.connect().0, rig.connect().0].map(|mut peer| {
        std::thread::spawn(move || {
            assert_eq!(peer.call(READ, 0, 0, 32 << 20), 0);
            peer.take(32 << 20);
        })
    });
    readers.into_iter().for_each(|reader| reader.join().unwrap());
    rig.stop();
}

/// Clients that leave their replies unread or their writes half sent, and so hold the whole pool.
fn stalled_clients(rig: &Rig) -> Vec<Peer> {
    let lens = [32 << 20, 2 << 20, 2 << 20, 32 << 20];
    let mut peers = Vec::from_iter(lens.map(|len| {
        let (mut peer, _) = rig.connect();
        peer.0.write_all(&request(READ, 0, 0, len).repeat(200)).unwrap();
        assert_eq!(peer.reply(), (0, 0));
        peer
    }));
    let (mut writer, _) = rig.connect();
    writer.0.write_all(&[request(WRITE, 0, 0, 32 << 20), vec![1; 4096]].concat()).unwrap();
    peers.push(writer);
    peers
}

#[test]
fn stalled_clients_stop_no_request_of_any_length() {
    let rig = Rig::new(EXPORT);
    let mut stalled = stalled_clients(&rig);
    let (mut peer, _) = rig.connect();
    for len in [512, 256 << 10, (256 << 10) + 512, 32 << 20] {
        let mut data = vec![0; len as usize];
        fastrand::Rng::with_seed(len.into()).fill(&mut data);
        peer.0.write_all(&[&request(WRITE, 0, 4096, len)[..], &data].concat()).unwrap();
        assert_eq!(peer.reply(), (4096, 0));
        // The flush is behind the read in the socket, and its reply may not cut into the data.
        peer.0.write_all(&[request(READ, 0, 4096, len), request(FLUSH, 0, 0, 0)].concat()).unwrap();
        for _ in 0..2 {
            match peer.reply() {
                (4096, 0) => assert!(peer.take(len as usize) == data, "{len} bytes"),
                other => assert_eq!(other, (0, 0)),
            }
        }
    }
    // It was never dropped to make room.
    assert!(stalled[0].take(32 << 20) == vec![0; 32 << 20]);
    drop(stalled);
    rig.stop();
}

#[test]
fn a_request_that_fails_in_one_of_its_parts_never_passes_for_a_success() {
    let rig = Rig::new(EXPORT);
    let stalled = stalled_clients(&rig);
    let (mut peer, _) = rig.connect();
    assert_eq!(peer.call(WRITE, 0, SIZE - (1 << 20), 1 << 20), 5);
    assert_eq!(peer.call(WRITE, 2, 0, 1 << 20), 22);
    assert_eq!(peer.call(READ, 0, SIZE - 4096, 4096), 5);
    assert_eq!(peer.call(READ, 0, SIZE - (16 << 20), 16 << 20), 0);
    assert!(io::copy(&mut peer.0, &mut io::sink()).unwrap() < 16 << 20);
    drop(stalled);
    rig.stop();
}

#[test]
fn a_bad_request_gets_its_error_and_the_connection_lives() {
    let rig = Rig::new(EXPORT);
    let (mut peer, flags) = rig.connect();
    assert_eq!(flags, 0x96d);
    assert_eq!(peer.call(WRITE, 0, SIZE - 512, 1024), 28);
    assert_eq!(peer.call(WRITE, 2, 0, 512), 22);
    assert_eq!(peer.call(READ, 0, u64::MAX - 511, 1024), 22);
    assert_eq!(peer.call(READ, 0, 0, 33 << 20), 22);
    assert_eq!(peer.call(99, 0, 0, 0), 22);
    assert_eq!(peer.call(READ, 0, SIZE - (1 << 20), 1 << 20), 5);
    assert_eq!(peer.call(FLUSH, 0, u64::MAX, u32::MAX), 0);
    assert!(rig.stop().bytes == vec![0; SIZE as usize]);
}

#[test]
fn a_read_only_disk_is_never_written_or_flushed() {
    let rig = Rig::new(Export { read_only: true, ..EXPORT });
    let (mut peer, flags) = rig.connect();
    assert_eq!((flags, peer.call(WRITE, 0, 0, 512), peer.call(TRIM, 0, 0, 512)), (0x103, 1, 1));
    assert_eq!(rig.stop().history, []);
}

#[test]
fn fua_reaches_the_disk_with_every_piece() {
    let rig = Rig::new(EXPORT);
    let (mut peer, _) = rig.connect();
    assert_eq!((peer.call(WRITE, 1, 0, 512), peer.call(TRIM, 1, 0, 8192)), (0, 0));
    let (write, trim) = (Operation::Write { fua: true }, Operation::Trim { fua: true });
    assert_eq!(rig.stop().history, [write, trim, trim, Operation::Flush]);
}

#[test]
fn half_a_write_is_not_carried_out() {
    let rig = Rig::new(EXPORT);
    for _ in 0..200 {
        let (mut peer, _) = rig.connect();
        peer.0.write_all(&[request(WRITE, 0, 0, 1 << 20), vec![1; 4096]].concat()).unwrap();
        peer.0.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(peer.is_closed());
    }
    assert_eq!(rig.stop().history, [Operation::Flush]);
}

#[test]
fn half_a_request_header_is_a_stall() {
    let (mut theirs, ours) = UnixStream::pair().unwrap();
    let mut client = Client::new(0, Socket::new(ours).unwrap());
    let mut requests = Requests::new(Memory::new(EXPORT, 1), Instant::now());
    let mut waits_after = |bytes: &[u8]| {
        theirs.write_all(bytes).unwrap();
        client.socket.notice(EventFlags::IN);
        (0..2).for_each(|_| _ = client.exchange(&mut requests, true).unwrap());
        client.waits_for_peer(&requests.accounts[0])
    };
    let flush = request(FLUSH, 0, 0, 0);
    assert!(!waits_after(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0"));
    assert!(waits_after(&flush[..10]));
    assert!(!waits_after(&flush[10..]));
}

#[test]
fn random_bytes_harm_no_other_client() {
    let rig = Rig::new(EXPORT);
    let good = RefCell::new(rig.connect().0);
    let go = b"\0\0\0\x01IHAVEOPT\0\0\0\x07\0\0\0\x09\0\0\0\x01x\0\x01\0\x03";
    let session =
        [go, &*request(WRITE, 1, 512, 512), &[7; 512], &request(TRIM, 0, 0, 512)].concat();
    let config = ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(index in 0..60_usize, byte: u8)| {
        let mut bytes = session.clone();
        bytes[index] = byte;
        let mut peer = rig.greeted();
        _ = peer.0.write_all(&bytes).and_then(|()| peer.0.shutdown(std::net::Shutdown::Write));
        _ = io::copy(&mut peer.0, &mut io::sink());
        prop_assert_eq!(good.borrow_mut().call(WRITE, 0, 0, 512), 0);
    });
    assert_eq!(rig.stop().bytes[..512], [0xab; 512]);
}

#[test]
fn only_a_few_commands_wait_for_others_and_only_behind_a_batch() {
    let terms = Terms { export: EXPORT, is_structured: false, has_allocation: false };
    let mut requests = Requests::new(Memory::new(EXPORT, 64), Instant::now());
    let mut waits_after = |count, then_start: bool| {
        for _ in 0..count {
            assert!(requests.admit(0, &terms, &RequestHeader::flush()));
            requests.cut(0);
        }
        let waits = requests.has_few_queued();
        assert!(!then_start || requests.start());
        waits
    };
    assert!(!waits_after(7, true) && !waits_after(1, true), "too few are under way");
    assert!(!waits_after(0, false) && waits_after(1, false) && waits_after(6, false));
    assert!(!waits_after(1, true), "they are a batch");
}
