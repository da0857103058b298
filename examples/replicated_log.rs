//! A leader that writes each record to two replicas, and never copies it.
//!
//! Each replica registers a `Vec` of its own as its log, and names it in the private data of the
//! connection. The leader fills a buffer once, and shares it between two RDMA writes. The buffer
//! returns to its pool when both have completed, and the record is then in both replicas' memory.
//!
//! Run it with no arguments.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use ferrib::cm::{Connection, Connector, Listener};
use ferrib::sim::Testbed;
use ferrib::verbs::{Access, Port, QpKind, QueuePair, RemoteBuffer, SendRequest, UserMemory};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TIMEOUT: Duration = Duration::from_secs(60);
const RECORDS: usize = 1000;
const RECORD_SIZE: usize = 64;
/// How many records may be on their way at once.
const WINDOW: u32 = 16;

fn main() -> Result {
    let testbed = Testbed::new()?;
    let mut addresses = Vec::new();
    let mut replicas = Vec::new();
    for host in [1, 2] {
        let port = testbed.port(&format!("replica{host},ip=192.0.2.{host}/24"))?;
        let address = SocketAddr::from(([192, 0, 2, host], 7471));
        let listener = Listener::bind_ip(&port, address)?;
        addresses.push(address);
        replicas.push(std::thread::spawn(move || replica(&port, &listener)));
    }
    leader(&testbed.port("leader,ip=192.0.2.3/24")?, &addresses)?;

    let expected = String::from_iter((0..RECORDS).map(|index| format!("set x = {index}\n")));
    for (replica, address) in replicas.into_iter().zip(addresses) {
        let log = replica.join().map_err(|_| "a replica panicked")??;
        if !log.starts_with(expected.as_bytes()) {
            return Err(format!("the log of {address} differs").into());
        }
        println!("{address} has all {RECORDS} records");
    }
    Ok(())
}

/// Lets one leader write to its log, and returns that when the leader has left.
fn replica(port: &Port, listener: &Listener) -> Result<Vec<u8>> {
    let (pd, cq) = (port.device().create_pd()?, port.device().create_cq(2)?);
    let mut memory = UserMemory::new(vec![0; RECORDS * RECORD_SIZE]);
    let log = pd.shared_region_in(&mut memory, Access::REMOTE_WRITE)?;

    let qp = pd.queue_pair(QpKind::Reliable).depth(1, 1).build(port, &cq)?;
    let request = listener.wait(TIMEOUT)?.ok_or("no leader came")?;
    let connection = request.reply_data(&log.remote().to_bytes()).accept(&qp)?;
    if !connection.wait_for_end(TIMEOUT)? {
        return Err("the leader never finished".into());
    }
    drop(log);
    Ok(memory.into_inner().map_err(|_| "the log is still registered")?)
}

/// The leader's way to one replica.
struct Follower {
    connection: Connection,
    qp: QueuePair,
    log: RemoteBuffer,
}

fn leader(port: &Port, replicas: &[SocketAddr]) -> Result {
    let pd = port.device().create_pd()?;
    let mut cq = port.device().create_cq((WINDOW + 1) * replicas.len() as u32)?;
    let mut followers = Vec::new();
    for &address in replicas {
        let qp = pd.queue_pair(QpKind::Reliable).depth(WINDOW, 1).build(port, &cq)?;
        let connection = Connector::new(port, address).connect(&qp)?;
        let log = RemoteBuffer::from_bytes(connection.private_data()).ok_or("it named no log")?;
        followers.push(Follower { connection, qp, log });
    }

    let pool = pd.pool(RECORD_SIZE, WINDOW as usize)?;
    let mut end = 0;
    for index in 0..RECORDS {
        let mut record = loop {
            match pool.take() {
                Some(buffer) => break buffer,
                None => cq.wait(TIMEOUT)?.check()?,
            }
        };
        record.set_contents(format!("set x = {index}\n").as_bytes())?;
        let record = record.share();
        for Follower { qp, log, .. } in &mut followers {
            let place = log.slice(end, record.len() as u64).ok_or("a replica's log is full")?;
            qp.post_send(SendRequest::write(&record, place))?;
        }
        end += record.len() as u64;
    }
    while pool.available() < pool.capacity() {
        cq.wait(TIMEOUT)?.check()?;
    }
    followers.into_iter().for_each(|follower| _ = follower.connection.close(TIMEOUT));
    Ok(())
}

#[test]
fn runs() -> Result {
    main()
}
