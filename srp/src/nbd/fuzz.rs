//! Any bytes from a client, through the negotiation and on to the disk.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use ferrib_fuzz::{reached, run};
use rustix::event::epoll::EventFlags;

use super::client::Client;
use super::protocol::Operation;
use super::requests::Requests;
use super::socket::Socket;
use super::storage::Export;
use super::tests::*;

const SMALL: Export =
    Export { size: 8192, block_size: 16, max_transfer: 1024, max_trim: 2048, ..EXPORT };

fn target(input: &[u8]) {
    let (mut theirs, ours) = UnixStream::pair().unwrap();
    theirs.write_all(input).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    theirs.set_nonblocking(true).unwrap();
    let mut requests = Requests::new(Memory::new(SMALL, 2), Instant::now());
    let mut client = Client::new(0, Socket::new(ours).unwrap());
    let ending = (0..100_000).find_map(|_| {
        client.socket.notice(EventFlags::RDHUP);
        requests.reap();
        let outcome = client.exchange(&mut requests, true);
        requests.start();
        while theirs.read(&mut [0; 4096]).is_ok() {}
        match outcome {
            Ok(_) => client.is_finished(&requests.accounts[0]).then_some("goodbye"),
            Err(error) if error.kind() == ErrorKind::InvalidData => Some("violation"),
            Err(_) => Some("cut short"),
        }
    });
    reached(ending.expect("the connection never ends"));
    requests.abandon(0);
    let has_ended =
        (0..100_000).any(|_| !(requests.start() | requests.reap()) && requests.is_empty());
    assert!(has_ended && requests.accounts.is_empty(), "a request or its memory has leaked");
    for operation in &requests.storage.history {
        reached(match operation {
            Operation::Read => "read",
            Operation::Write { .. } => "write",
            Operation::Zero { .. } => "zero",
            Operation::Trim { .. } => "trim",
            Operation::Flush => "flush",
            Operation::BlockStatus { .. } => "map",
            Operation::Other => panic!("a disk got an unknown command"),
        });
    }
}

#[test]
fn a_clients_bytes() {
    let flags = vec![0, 0, 0, 3];
    let options = [option(3, &[]), option(8, &[]), option(10, CONTEXT), option(6, INFO)];
    let haggling = [flags.clone(), options.concat()].concat();
    let old = [flags, option(1, b"x")].concat();
    let new = [haggling.clone(), option(7, INFO)].concat();
    let goodbye = request(DISCONNECT, 0, 0, 0);
    let samples = [
        [haggling, option(2, &[])].concat(),
        [old.clone(), request(READ, 0, 16, 4096), goodbye.clone()].concat(),
        [old, request(TRIM, 1, 0, 8192), request(FLUSH, 0, 0, 0), request(READ, 0, 0, 0)].concat(),
        [new.clone(), request(WRITE, 1, 32, 16), vec![7; 16], goodbye.clone()].concat(),
        [new, request(ZERO, 0, 5, 99), request(BLOCK_STATUS, 0, 3, 200), goodbye].concat(),
    ];
    let operations = ["read", "write", "zero", "trim", "flush", "map"];
    run(
        target,
        &samples,
        2000,
        &[&operations[..], &["goodbye", "violation", "cut short"]].concat(),
    );
}
