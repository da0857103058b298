//! A store of tensors that clients fetch by RDMA READ, straight from a mapped file.
//!
//! The server registers a read-only mapping of 4 GiB in place, and tells each client where that is.
//! The adapter then serves them by itself, while the server goes on reading the same bytes.
//!
//! Run it with no arguments. The file is sparse, and takes 24 MiB.

use std::error::Error;
use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use ferrib::cm::{Connector, Listener, Request};
use ferrib::sim::Testbed;
use ferrib::verbs::{
    Access, Port, ProtectionDomain, QpKind, RemoteBuffer, SendRequest, UserMemory,
};
use memmap2::Mmap;
use tokio::task::JoinSet;
use tokio::time::timeout;

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TIMEOUT: Duration = Duration::from_secs(60);
const STORE_LEN: usize = 4 << 30;
const TENSORS: usize = 24;
const TENSOR_LEN: usize = 1 << 20;
const CLIENTS: u8 = 3;

#[tokio::main]
async fn main() -> Result {
    let file = create_store()?;
    // SAFETY: the file has no name, and this program does not change it again.
    let mapping = unsafe { Mmap::map(&file)? };

    let testbed = Testbed::new()?;
    let port = testbed.port("store,ip=192.0.2.1/24")?;
    let pd = port.device().create_pd()?;
    let weights = pd.shared_buffer_in(&mut UserMemory::new(mapping), Access::REMOTE_READ)?;
    let place = weights.remote().ok_or("peers may not read the store")?;
    let address = SocketAddr::from(([192, 0, 2, 1], 7471));
    let listener = Listener::bind_ip(&port, address)?;

    let mut tasks = JoinSet::new();
    for host in 2..2 + CLIENTS {
        let port = testbed.port(&format!("client{host},ip=192.0.2.{host}/24"))?;
        tasks.spawn(fetch_all(port, address));
    }
    for _ in 0..CLIENTS {
        let request = timeout(TIMEOUT, listener.wait_async()).await??;
        tasks.spawn(serve(request, port.clone(), pd.clone(), place));
    }

    // Peers can only read the mapping, so it is still a slice here.
    for index in 0..TENSORS {
        check(index, &weights[offset(index)..][..TENSOR_LEN])?;
    }
    println!("the server has read {TENSORS} tensors in place");
    tasks.join_all().await.into_iter().collect()
}

/// Keeps one client connected. Its reads need no code here.
async fn serve(request: Request, port: Port, pd: ProtectionDomain, store: RemoteBuffer) -> Result {
    let cq = port.device().create_cq(2)?;
    let qp = pd.queue_pair(QpKind::Reliable).depth(1, 1).build(&port, &cq)?;
    let connection = request.reply_data(&store.to_bytes()).start(&qp)?.wait_async().await?;
    Ok(connection.wait_for_end_async().await?)
}

/// Asks for every tensor at once, then checks each as it comes.
async fn fetch_all(port: Port, address: SocketAddr) -> Result {
    let server = Connector::new(&port, address).open_async(8, 1).await?;
    let store = RemoteBuffer::from_bytes(server.connection.private_data());
    let store = store.ok_or("the server named no store")?;
    let pool = server.pd.pool(TENSOR_LEN, TENSORS)?;

    let mut reads = Vec::new();
    for index in 0..TENSORS {
        let tensor = store.slice(offset(index) as u64, TENSOR_LEN as u64);
        let tensor = tensor.ok_or("the store is too small")?;
        let buffer = pool.take().ok_or("no buffer is free")?;
        // This waits while eight reads are on their way.
        reads.push(server.qp.reserve().await.post(SendRequest::read(buffer, tensor))?);
    }
    for (index, read) in reads.into_iter().enumerate() {
        check(index, read.await?.bytes())?;
    }
    println!("{} has fetched {TENSORS} tensors", port.device().name());
    Ok(server.connection.close_async().await?)
}

/// The tensors are spread from the start of the store to its very end.
fn offset(index: usize) -> usize {
    (STORE_LEN - TENSOR_LEN) * index / (TENSORS - 1)
}

fn tensor(index: usize) -> Vec<u8> {
    let weights = (0..TENSOR_LEN / size_of::<f32>()).map(|at| (at * TENSORS + index) as f32);
    weights.flat_map(f32::to_le_bytes).collect()
}

fn check(index: usize, bytes: &[u8]) -> Result {
    if bytes == tensor(index) { Ok(()) } else { Err(format!("tensor {index} differs").into()) }
}

fn create_store() -> Result<File> {
    let file = tempfile::tempfile()?;
    for index in 0..TENSORS {
        file.write_all_at(&tensor(index), offset(index) as u64)?;
    }
    Ok(file)
}

#[test]
fn runs() -> Result {
    main()
}
