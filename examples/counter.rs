//! A counter that clients advance with atomic operations, without the server's CPU.
//!
//! The server gives each client the counter's address and key in the private data of the
//! connection. The client draws tickets from it, and then resets it by compare-and-swap.
//!
//! Run it with no arguments, or as `server|client DEVICE IP:PORT`.

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use common::{Result, TIMEOUT};
use ferrib::cm::{Connection, Connector, Endpoint, Listener};
use ferrib::verbs::{Access, Port, QpKind, RemoteBuffer, SendRequest};

const TICKETS: u64 = 200;
/// Has a different value in each byte, so that a mistake in byte order would show.
const STEP: u64 = 0x0001_0203_0405_0607;
const DEPTH: u64 = 8;

fn main() -> ExitCode {
    common::run(std::env::args_os().skip(1), server, client)
}

fn server(port: &Port, listener: &Listener) -> Result {
    let pd = port.device().create_pd()?;
    let counter = pd.shared_region(size_of::<u64>(), Access::REMOTE_ATOMIC)?;
    let mut clients = Vec::new();
    while let Some(request) = listener.wait(Duration::MAX)? {
        clients.retain(|(connection, _): &(Connection, _)| connection.is_connected());
        let cq = port.device().create_cq(2)?;
        let qp = pd.queue_pair(QpKind::Reliable).depth(1, 1).build(port, &cq)?;
        match request.reply_data(&counter.remote().to_bytes()).accept(&qp) {
            Ok(connection) => clients.push((connection, qp)),
            Err(error) => eprintln!("{error}"),
        }
    }
    Ok(())
}

/// Waits for the oldest atomic operation, which must have found `expected` in the counter.
fn expect(server: &mut Endpoint, expected: u64) -> Result {
    match server.cq.wait(TIMEOUT)?.into_result()?.fetched() {
        Some(found) if found == expected => Ok(()),
        found => Err(format!("the counter held {found:x?}, not {expected:#x}").into()),
    }
}

/// Expects to be the only client.
fn client(port: &Port, address: SocketAddr) -> Result {
    let mut server = Connector::new(port, address).open(DEPTH as u32, 1)?;
    let counter = RemoteBuffer::from_bytes(server.connection.private_data());
    let counter = counter.ok_or("the server named no counter")?;
    let results = server.pd.pool(size_of::<u64>(), DEPTH as usize)?;
    let buffer = || results.take().ok_or("too many operations are outstanding");

    for first in (0..TICKETS).step_by(DEPTH as usize) {
        for _ in 0..DEPTH {
            server.qp.post_send(SendRequest::fetch_add(buffer()?, counter, STEP))?;
        }
        (first..first + DEPTH).try_for_each(|ticket| expect(&mut server, ticket * STEP))?;
    }

    // The first guess is wrong, and changes nothing. The third finds what the second stored.
    let total = TICKETS * STEP;
    for (guess, found) in [(1, total), (total, total), (total, 0)] {
        server.qp.post_send(SendRequest::compare_swap(buffer()?, counter, guess, 0))?;
        expect(&mut server, found)?;
    }
    println!("drew {TICKETS} tickets");
    server.connection.close(TIMEOUT);
    Ok(())
}

#[test]
fn runs() -> Result {
    common::both(server, client)
}
