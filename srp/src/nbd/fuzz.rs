//! Any bytes from a client, through the negotiation and on to the disk.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use ferrib_fuzz::{reached, run};

use super::client::Client;
use super::disk::{Disk, Geometry, Operation, Piece};
use super::protocol::Failure;
use super::requests::Requests;
use super::tests::{DISCONNECT, FLUSH, READ, TRIM, WRITE, request};

const GEOMETRY: Geometry =
    Geometry { size: 8192, block_size: 16, read_only: false, max_transfer: 1024, max_trim: 2048 };

/// Takes two pieces at a time, each of which must be within its limits.
struct Strict(Vec<Piece>);

impl Disk for Strict {
    fn start(&mut self, piece: Piece, data: &[u8]) -> bool {
        let (name, limit, data_len) = match piece.operation {
            Operation::Read => ("read", GEOMETRY.max_transfer, 0),
            Operation::Write { .. } => ("write", GEOMETRY.max_transfer, piece.len),
            Operation::Trim { .. } => ("trim", GEOMETRY.max_trim, 0),
            Operation::Flush => ("flush", 0, 0),
        };
        reached(name);
        assert_eq!(data.len(), data_len as usize);
        if piece.operation != Operation::Flush {
            let len = u64::from(piece.len);
            assert!((1..=limit).contains(&piece.len) && piece.offset + len <= GEOMETRY.size);
            assert!((piece.offset | len).is_multiple_of(GEOMETRY.block_size.into()));
        }
        (self.0.len() < 2).then(|| self.0.push(piece)).is_some()
    }

    fn reap(&mut self, mut ended: impl FnMut(u64, Result<&[u8], Failure>)) {
        let data = [0; GEOMETRY.max_transfer as usize];
        for piece in self.0.drain(..) {
            ended(piece.tag, Ok(data.get(..piece.len as usize).unwrap_or_default()));
        }
    }

    fn wait(&mut self, _: BorrowedFd<'_>, _: Instant) {
        unreachable!("only the server's loop waits")
    }
}

fn target(input: &[u8]) {
    let (mut theirs, ours) = UnixStream::pair().unwrap();
    theirs.write_all(input).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    [&theirs, &ours].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let (mut requests, mut disk) = (Requests::new(GEOMETRY).unwrap(), Strict(Vec::new()));
    let mut client = Client::new(0, ours);
    let ending = (0..10_000).find_map(|_| {
        let outcome = client.exchange(&mut requests, true);
        requests.drive(&mut disk);
        std::iter::from_fn(|| requests.take_done()).for_each(|slot| client.queue_reply(slot));
        while theirs.read(&mut [0; 4096]).is_ok() {}
        match outcome {
            Ok(()) => client.is_finished().then_some("goodbye"),
            Err(error) if error.kind() == ErrorKind::InvalidData => Some("violation"),
            Err(_) => Some("cut short"),
        }
    });
    reached(ending.expect("the connection never ends"));
    requests.abandon(0);
    while requests.drive(&mut disk) {}
    while let Some(slot) = requests.take_done() {
        requests.release(slot);
    }
    assert!(requests.is_empty(), "a slot or its memory has leaked");
}

#[test]
fn a_clients_bytes() {
    let option = |number: u8, data: &[u8]| {
        [b"IHAVEOPT\0\0\0", &[number, 0, 0, 0, data.len() as u8][..], data].concat()
    };
    let (flags, info) = (vec![0, 0, 0, 3], b"\0\0\0\x01x\0\x01\0\x03");
    let haggling = [flags.clone(), option(3, &[]), option(8, &[]), option(6, info)].concat();
    let (old, new) =
        ([flags, option(1, b"x")].concat(), [haggling.clone(), option(7, info)].concat());
    let samples = [
        [haggling, option(2, &[])].concat(),
        [old.clone(), request(READ, 0, 16, 4096), request(DISCONNECT, 0, 0, 0)].concat(),
        [old, request(TRIM, 1, 0, 8192), request(FLUSH, 0, 0, 0), request(READ, 0, 0, 0)].concat(),
        [new, request(WRITE, 1, 32, 16), vec![7; 16], request(DISCONNECT, 0, 0, 0)].concat(),
    ];
    let paths = ["read", "write", "trim", "flush", "goodbye", "violation", "cut short"];
    run(target, &samples, 2000, &paths);
}
