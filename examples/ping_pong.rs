//! Sends a message back and forth over an RC connection, and times the round trips.
//!
//! Run it with no arguments, or as `server|client DEVICE IP:PORT`.

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use common::{Result, TIMEOUT};
use ferrib::cm::{Connector, Endpoint, Listener};
use ferrib::verbs::{Port, SendRequest};

const ROUNDS: u32 = 1000;
const DEPTH: u32 = 8;
const MESSAGE_SIZE: usize = 64;

fn main() -> ExitCode {
    common::run(std::env::args_os().skip(1), server, client)
}

fn server(port: &Port, listener: &Listener) -> Result {
    while let Some(request) = listener.wait(Duration::MAX)? {
        if let Err(error) = request.open(DEPTH, MESSAGE_SIZE).map_err(Into::into).and_then(echo) {
            eprintln!("{port}: {error}");
        }
    }
    Ok(())
}

/// Each buffer goes round: it is received into, sent from, and posted to receive again.
fn echo(mut client: Endpoint) -> Result {
    loop {
        let completion = client.cq.wait(TIMEOUT)?;
        if !client.connection.is_connected() {
            return Ok(());
        }
        let received = completion.is_receive();
        let mut buffer = completion.into_result()?.into_buffer().ok_or("no buffer came back")?;
        if received {
            client.qp.post_send(SendRequest::send(buffer))?;
        } else {
            buffer.reset();
            client.qp.post_receive(buffer, 0)?;
        }
    }
}

fn client(port: &Port, address: SocketAddr) -> Result {
    let Endpoint { connection, mut qp, mut cq, .. } =
        Connector::new(port, address).open(DEPTH, MESSAGE_SIZE)?;
    let start = Instant::now();
    for round in 0..ROUNDS {
        // A short message needs no buffer, and its send no completion.
        let ping = round.to_be_bytes();
        qp.post_send(SendRequest::send_inline(&ping).unsignalled())?;
        let pong = cq.wait(TIMEOUT)?.into_result()?;
        if pong.bytes() != ping {
            return Err(format!("round {round} was answered with {:?}", pong.bytes()).into());
        }
        let mut buffer = pong.into_buffer().ok_or("no buffer came back")?;
        buffer.reset();
        qp.post_receive(buffer, 0)?;
    }
    println!(
        "{ROUNDS} round trips to {}, {:.1?} each",
        connection.peer(),
        start.elapsed() / ROUNDS
    );
    connection.close(TIMEOUT);
    Ok(())
}

#[test]
fn runs() -> Result {
    common::both(server, client)
}
