//! `rping`: the server reads a text from the client by RDMA, and writes it back.
//!
//! The client names each buffer in a 16-byte message, and the server answers each with one.

use std::net::SocketAddr;
use std::time::Duration;

use ferrib::cm::{Connector, Endpoint, Listener};
use ferrib::verbs::{Access, Buffer, Port, RemoteBuffer, SendRequest};

use crate::common::{Result, TIMEOUT};

const PINGS: u32 = 100;
/// Several packets, so that faults strike inside messages too. The server needs `-S` as large.
const SIZE: usize = 8192;
/// The most that `rping -S` takes.
const LARGEST: usize = 65_536;
const MESSAGE_SIZE: usize = 16;

pub fn server(_: &Port, listener: &Listener) -> Result {
    while let Some(request) = listener.wait(Duration::MAX)? {
        let mut client = request.open(4, MESSAGE_SIZE)?;
        let mut pings = 0;
        let mut text = client.pd.buffer(LARGEST)?;
        let error = loop {
            match echo(&mut client, text) {
                Ok(buffer) => (text, pings) = (buffer, pings + 1),
                Err(error) => break error,
            }
        };
        if client.connection.is_connected() {
            return Err(error);
        }
        println!("served {pings} pings to {}", client.connection.peer());
    }
    Ok(())
}

fn echo(client: &mut Endpoint, mut text: Buffer) -> Result<Buffer> {
    let source = receive(client)?;
    text.set_len(source.len().try_into()?)?;
    let text = transfer(client, SendRequest::read(text, source))?;
    send(client, RemoteBuffer::default())?;

    // The client compares once it has our message, which the fabric keeps behind the data.
    let sink = receive(client)?;
    let text = transfer(client, SendRequest::write(text, sink))?;
    send(client, RemoteBuffer::default())?;
    Ok(text)
}

pub fn client(port: &Port, address: SocketAddr) -> Result {
    let mut server = Connector::new(port, address).open(4, MESSAGE_SIZE)?;
    let source = server.pd.shared_region(SIZE, Access::REMOTE_READ)?;
    let sink = server.pd.shared_region(SIZE, Access::REMOTE_WRITE)?;
    for ping in 0..PINGS {
        let mut text = format!("rdma-ping-{ping}: ").into_bytes();
        text.extend((b'A'..=b'z').cycle().skip(ping as usize).take(SIZE - 1 - text.len()));
        text.push(0);
        source.write(0, &text)?;
        for region in [&source, &sink] {
            send(&mut server, region.remote())?;
            receive(&mut server)?;
        }
        let mut echoed = [0; SIZE];
        sink.read(0, &mut echoed)?;
        if echoed[..] != text {
            return Err(format!("ping {ping} came back changed").into());
        }
    }
    println!("verified {PINGS} pings");
    server.connection.close(TIMEOUT);
    Ok(())
}

fn send(peer: &mut Endpoint, buffer: RemoteBuffer) -> Result {
    let key = buffer.key().to_be_bytes();
    let size = u32::try_from(buffer.len())?.to_be_bytes();
    let message = [&buffer.address().to_be_bytes()[..], &key, &size].concat();
    Ok(peer.qp.post_send(SendRequest::send_inline(&message).unsignalled())?)
}

fn receive(peer: &mut Endpoint) -> Result<RemoteBuffer> {
    let message = peer.cq.wait(TIMEOUT)?.into_result()?;
    let fields = u128::from_be_bytes(message.bytes().try_into()?);
    let named =
        RemoteBuffer::new((fields >> 64) as u64, (fields >> 32) as u32, (fields as u32).into());
    peer.qp.post_receive(message.into_buffer().ok_or("no buffer came back")?, 0)?;
    Ok(named)
}

fn transfer(peer: &mut Endpoint, request: SendRequest<'_>) -> Result<Buffer> {
    peer.qp.post_send(request)?;
    Ok(peer.cq.wait(TIMEOUT)?.into_result()?.into_buffer().ok_or("no buffer came back")?)
}
