//! How the time to make connections grows with their number, on the software fabric.
//!
//! Each connection takes two QPs, a path query and the CM's handshake. All stay open to the end.
//! First two nodes make many, and then many nodes connect all to all and exchange a message.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrib::cm::{Connecting, Connection, Connector, Destination, Listener};
use ferrib::sim::{Fabric, Testbed};
use ferrib::verbs::{
    BufferPool, CompletionQueue, Port, ProtectionDomain, QpKind, QueuePair, SendRequest,
};
use ferrib::wire::ServiceId;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const COUNTS: [u32; 2] = [400, 4000];
const NODES: [u8; 2] = [64, 128];
const PATIENCE: Duration = Duration::from_secs(30);
const RUNS: usize = 5;
/// The handshakes that are under way at once.
const WINDOW: usize = 32;

fn main() -> Result<()> {
    // Each node has a descriptor for each of its peers.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

    let mut times = COUNTS.map(|_| Vec::new());
    for _ in 0..RUNS {
        for (count, times) in COUNTS.into_iter().zip(&mut times) {
            times.push(measure(count)?);
        }
    }
    let [few, many] = times.map(|mut times| *times.select_nth_unstable(RUNS / 2).1);
    for (count, time) in COUNTS.into_iter().zip([few, many]) {
        println!("{count:5} connections: {time:9.1?}, {:7.1?} each", time / count);
    }
    println!("ratio of the medians of {RUNS} runs: {:.1}", many.div_duration_f64(few));

    let mut times = NODES.map(|_| Vec::new());
    for _ in 0..RUNS {
        for (nodes, times) in NODES.into_iter().zip(&mut times) {
            times.push(all_to_all(nodes)?);
        }
    }
    // The most memory, since a later run may reuse what an earlier one has freed.
    let [few, many] = times.map(|mut runs| {
        let most = runs.iter().map(|(_, bytes)| *bytes).max().unwrap_or(0);
        (runs.select_nth_unstable(RUNS / 2).1.0, most)
    });
    for (nodes, (time, bytes)) in NODES.into_iter().zip([few, many]) {
        println!("{nodes:5} nodes, all to all: {time:9.1?}, {:5} MB", bytes / 1_000_000);
    }
    println!("ratio of the medians of {RUNS} runs: {:.1}", many.0.div_duration_f64(few.0));
    Ok(())
}

/// The time from the nodes' start to the last message, and the memory that all this has taken.
fn all_to_all(nodes: u8) -> Result<(Duration, u64)> {
    let (start, before) = (Instant::now(), memory_in_use()?);
    let testbed = Testbed::on(Fabric::builder().ports(nodes).build()?)?;
    let mut sides = Vec::new();
    for number in 0..nodes {
        let side = Side::new(testbed.port(&format!("node-{number}"))?, nodes.into())?;
        let pool = side.pd.pool(1, nodes.into())?;
        sides.push((Listener::bind(&side.port, ServiceId(1))?, pool, side));
    }
    for later in 1..sides.len() {
        let (earlier, [(_, pool, client), ..]) = sides.split_at_mut(later) else { continue };
        let mut attempts = Vec::new();
        for (_, _, server) in &*earlier {
            let destination = Destination::service(server.port.gid(0)?, ServiceId(1));
            attempts.push(
                Connector::new(&client.port.clone(), destination).start(client.add_qp(pool)?)?,
            );
        }
        let mut accepts = Vec::new();
        for (listener, pool, server) in &mut *earlier {
            let request = listener.wait(PATIENCE)?.ok_or("no request came")?;
            accepts.push(request.start(server.add_qp(pool)?)?);
        }
        for ((attempt, accept), (_, _, server)) in attempts.into_iter().zip(accepts).zip(earlier) {
            client.connections.push(attempt.wait()?);
            server.connections.push(accept.wait()?);
        }
    }
    for qp in sides.iter_mut().flat_map(|(_, _, side)| &mut side.qps) {
        qp.post_send(SendRequest::send_inline(b"x"))?;
    }
    for (_, _, side) in &mut sides {
        // Each connection's send, and its receive.
        (0..2 * (nodes - 1) as usize).try_for_each(|_| side.cq.wait(PATIENCE)?.check())?;
    }
    Ok((start.elapsed(), memory_in_use()?.saturating_sub(before)))
}

/// The machine's, since no process is charged for pages of a ring that it has not touched.
fn memory_in_use() -> Result<u64> {
    let table = std::fs::read_to_string("/proc/meminfo")?;
    let bytes = |name| -> Result<u64> {
        let kib = table.split_whitespace().skip_while(|word| *word != name).nth(1);
        Ok(kib.ok_or("/proc/meminfo lacks a line")?.parse::<u64>()? << 10)
    };
    Ok(bytes("MemTotal:")? - bytes("MemAvailable:")?)
}

fn measure(count: u32) -> Result<Duration> {
    let testbed = Testbed::new()?;
    let mut client = Side::new(testbed.port("client")?, count)?;
    let mut server = Side::new(testbed.port("server")?, count)?;
    let listener = Listener::bind(&server.port, ServiceId(1))?;
    let destination = Destination::service(server.port.gid(0)?, listener.service_id());
    let connector = Connector::new(&client.port, destination);

    let start = Instant::now();
    let accept =
        |qp: &QueuePair| Ok(listener.wait(PATIENCE)?.ok_or("no request came")?.start(qp)?);
    std::thread::scope(|scope| {
        let accepting = scope.spawn(|| server.make(count, accept));
        client.make(count, |qp| Ok(connector.start(qp)?))?;
        accepting.join().expect("the server panicked")
    })?;
    Ok(start.elapsed())
}

struct Side {
    connections: Vec<Connection>,
    qps: Vec<QueuePair>,
    cq: CompletionQueue,
    pd: ProtectionDomain,
    port: Port,
}

impl Side {
    fn new(port: Port, count: u32) -> Result<Self> {
        let (pd, cq) = (port.device().create_pd()?, port.device().create_cq(8 * count)?);
        Ok(Self { connections: Vec::new(), qps: Vec::new(), cq, pd, port })
    }

    /// A new QP, with a receive posted.
    fn add_qp(&mut self, pool: &BufferPool) -> Result<&QueuePair> {
        let mut qp =
            self.pd.queue_pair(QpKind::Reliable).depth(4, 4).build(&self.port, &self.cq)?;
        qp.post_receive(pool.take().ok_or("no buffer is free")?, 0)?;
        Ok(self.qps.push_mut(qp))
    }

    fn make(&mut self, count: u32, start: impl Fn(&QueuePair) -> Result<Connecting>) -> Result<()> {
        let mut window = VecDeque::new();
        for _ in 0..count {
            let qp =
                self.pd.queue_pair(QpKind::Reliable).depth(4, 4).build(&self.port, &self.cq)?;
            window.push_back(start(&qp)?);
            self.qps.push(qp);
            for oldest in window.drain(..window.len().saturating_sub(WINDOW)) {
                self.connections.push(oldest.wait()?);
            }
        }
        for connecting in window {
            self.connections.push(connecting.wait()?);
        }
        Ok(())
    }
}
