//! Clients that flood the NBD server.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use ferrib::srp::{Initiator, NbdServer, Target};

use crate::gauge::Gauge;
use crate::memory::Memory;
use crate::rig::{PATIENCE, Rig, noise};

const SIZE: usize = 4096;
const THREAD: &str = "nbd-server";
const MAX_CLIENTS: usize = 32;

fn with_server(flood: impl FnOnce(&Path, &Rig)) {
    let (rig, folder) = (Rig::threaded(), tempfile::tempdir().unwrap());
    let (client, server, path) = (rig.port("client"), rig.port("server"), folder.path().join("s"));
    let memory = Memory::new(SIZE, 1);
    // On a busy machine the target would add a storage thread, with two descriptors.
    memory.state().is_quick = true;
    let target = Target::builder().port(&server).lun(memory).allow_any();
    let target = target.start().unwrap();
    let mut initiator = Initiator::connect(&client, target.address()).unwrap();
    let disk = initiator.open(0).unwrap();
    let server = NbdServer::new(initiator, disk, UnixListener::bind(&path).unwrap());
    let (server, (stop, stopper)) = (server.unwrap(), UnixStream::pair().unwrap());
    let serving = std::thread::Builder::new().name(THREAD.into()).spawn(move || server.run(stop));
    flood(&path, &rig);
    drop(stopper);
    serving.unwrap().join().unwrap().unwrap();
}

/// A connection that has had its greeting, unless the server closes it at once.
fn greeted(path: &Path) -> Option<UnixStream> {
    let mut socket = UnixStream::connect(path).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    match socket.read_exact(&mut [0; 18]) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => None,
        result => result.map(|()| Some(socket)).unwrap(),
    }
}

fn transmitting(path: &Path) -> UnixStream {
    let mut socket = greeted(path).unwrap();
    socket.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0").unwrap();
    socket.read_exact(&mut [0; 10]).unwrap();
    socket
}

fn request(kind: u8, len: u32) -> Vec<u8> {
    [&[0x25, 0x60, 0x95, 0x13, 0, 0, 0, kind][..], &[0; 16], &len.to_be_bytes()].concat()
}

/// Sends `bytes`, after which the server must hang up.
fn assert_dropped(mut socket: UnixStream, bytes: &[u8]) {
    socket.write_all(bytes).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[test]
fn clients_beyond_the_limit_and_oversized_messages_are_turned_away_at_once() {
    let gauge = Gauge::take();
    with_server(|path, _| {
        gauge.assert_flat(|| {
            let admitted: Vec<_> = (0..500).filter_map(|_| greeted(path)).collect();
            assert_eq!(admitted.len(), MAX_CLIENTS);
            let long_option = b"\0\0\0\x03IHAVEOPT\0\0\0\x07\0\0\x20\x01";
            admitted.into_iter().for_each(|socket| assert_dropped(socket, long_option));
            assert_dropped(transmitting(path), &request(1, (32 << 20) + 1));
        });
    });
}

#[test]
fn a_flood_of_requests_is_answered_and_leaves_nothing() {
    const COUNT: usize = 500;
    let gauge = Gauge::take();
    with_server(|path, _| {
        let (mut socket, expected) = (transmitting(path), noise(SIZE, 1));
        let mut reply = vec![0; 16 + SIZE];
        let (flood, mut before) = (request(0, SIZE as u32).repeat(COUNT), None);
        gauge.assert_flat(|| {
            socket.write_all(&flood).unwrap();
            for index in 0..COUNT {
                socket.read_exact(&mut reply).unwrap();
                assert!(reply[4..8] == [0; 4] && reply[16..] == expected);
                if index % 50 == 0 {
                    // Their data would be 2 MiB. The models' queues take a little.
                    let now = crate::heap::live_bytes();
                    assert!(now < *before.get_or_insert(now) + (256 << 10));
                }
            }
        });
    });
}

#[test]
fn the_server_sleeps_while_its_queue_is_full() {
    const COUNT: usize = 100;
    let _gauge = Gauge::take();
    let is_asleep = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut states = threads.flat_map(|it| std::fs::read_to_string(it.path().join("stat")));
        std::thread::sleep(Duration::from_millis(2));
        states.any(|state| state.contains(&format!("({THREAD}) S")))
    };
    with_server(|path, rig| {
        let mut socket = transmitting(path);
        rig.testbed.fabric().drop_packets(|_| true);
        socket.write_all(&request(0, SIZE as u32).repeat(COUNT)).unwrap();
        assert!((0..100).any(|_| (0..20).all(|_| is_asleep())));
        rig.testbed.fabric().drop_packets(|_| false);
        socket.read_exact(&mut vec![0; COUNT * (16 + SIZE)]).unwrap();
    });
}
