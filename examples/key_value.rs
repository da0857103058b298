//! A key-value store that clients read by RDMA, without the server's CPU.
//!
//! The server keeps a hash table in a shared region, and gives each client its address and key in
//! the private data of the connection. A look-up is one RDMA READ for each slot that it probes.
//!
//! Run it with no arguments, or as `server|client DEVICE IP:PORT`.

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use common::{Result, TIMEOUT};
use ferrib::cm::{Connection, Connector, Endpoint, Listener};
use ferrib::verbs::{Access, BufferPool, Port, QpKind, RemoteBuffer, SendRequest};

const CAPITALS: [(&str, &str); 4] =
    [("Chile", "Santiago"), ("Ghana", "Accra"), ("Nepal", "Kathmandu"), ("Norway", "Oslo")];
const SLOTS: usize = 16;
/// A slot holds `key=value` and then zeros, or only zeros.
const SLOT_SIZE: usize = 64;

fn main() -> ExitCode {
    common::run(std::env::args_os().skip(1), server, client)
}

/// The offsets of the slots in which `key` may be, in order.
fn probes(key: &str) -> impl Iterator<Item = usize> {
    let hash = key.bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % SLOTS);
    (0..SLOTS).map(move |step| (hash + step) % SLOTS * SLOT_SIZE)
}

fn server(port: &Port, listener: &Listener) -> Result {
    let pd = port.device().create_pd()?;
    let table = pd.shared_region(SLOTS * SLOT_SIZE, Access::REMOTE_READ)?;
    for (key, value) in CAPITALS {
        let free =
            probes(key).find(|&slot| table.load(slot) == Ok(0)).ok_or("the table is full")?;
        table.write(free, format!("{key}={value}").as_bytes())?;
    }

    let mut clients = Vec::new();
    while let Some(request) = listener.wait(Duration::MAX)? {
        clients.retain(|(connection, _): &(Connection, _)| connection.is_connected());
        // The QP is in the table's domain, so the table's key works on it. Nothing is ever posted.
        let cq = port.device().create_cq(2)?;
        let qp = pd.queue_pair(QpKind::Reliable).depth(1, 1).build(port, &cq)?;
        match request.reply_data(&table.remote().to_bytes()).accept(&qp) {
            Ok(connection) => clients.push((connection, qp)),
            Err(error) => eprintln!("{error}"),
        }
    }
    Ok(())
}

struct Store {
    server: Endpoint,
    table: RemoteBuffer,
    buffers: BufferPool,
}

impl Store {
    fn open(port: &Port, address: SocketAddr) -> Result<Self> {
        let server = Connector::new(port, address).open(1, 1)?;
        let table = RemoteBuffer::from_bytes(server.connection.private_data());
        let buffers = server.pd.pool(SLOT_SIZE, 1)?;
        Ok(Self { server, table: table.ok_or("the server named no table")?, buffers })
    }

    fn get(&mut self, key: &str) -> Result<Option<String>> {
        for offset in probes(key) {
            let slot = self.table.slice(offset as u64, SLOT_SIZE as u64).ok_or("a short table")?;
            // A buffer returns to its pool when it is dropped, here with its completion.
            let buffer = self.buffers.take().ok_or("a read is still outstanding")?;
            self.server.qp.post_send(SendRequest::read(buffer, slot))?;
            let read = self.server.cq.wait(TIMEOUT)?.into_result()?;
            match str::from_utf8(read.bytes())?.trim_end_matches('\0').split_once('=') {
                Some((found, value)) if found == key => return Ok(Some(value.to_owned())),
                Some(_) => {}
                None => break,
            }
        }
        Ok(None)
    }
}

fn client(port: &Port, address: SocketAddr) -> Result {
    let mut store = Store::open(port, address)?;
    let known = CAPITALS.map(|(key, value)| (key, Some(value)));
    for (key, expected) in known.into_iter().chain([("Atlantis", None)]) {
        let value = store.get(key)?;
        println!("{key}: {value:?}");
        if value.as_deref() != expected {
            return Err(format!("expected {expected:?}").into());
        }
    }
    store.server.connection.close(TIMEOUT);
    Ok(())
}

#[test]
fn runs() -> Result {
    common::both(server, client)
}
