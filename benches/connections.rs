//! How the time to make connections grows with their number, on the software fabric.
//!
//! Each connection takes two QPs, a path query and the CM's handshake. All stay open to the end.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrib::cm::{Connecting, Connection, Connector, Destination, Listener};
use ferrib::sim::Testbed;
use ferrib::verbs::{CompletionQueue, Port, ProtectionDomain, QpKind, QueuePair};
use ferrib::wire::ServiceId;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const COUNTS: [u32; 2] = [400, 4000];
const RUNS: usize = 5;
/// The handshakes that are under way at once.
const WINDOW: usize = 32;

fn main() -> Result<()> {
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
    Ok(())
}

fn measure(count: u32) -> Result<Duration> {
    let testbed = Testbed::new()?;
    let mut client = Side::new(testbed.port("client")?, count)?;
    let mut server = Side::new(testbed.port("server")?, count)?;
    let listener = Listener::bind(&server.port, ServiceId(1))?;
    let destination = Destination::service(server.port.gid(0)?, listener.service_id());
    let connector = Connector::new(&client.port, destination);

    let start = Instant::now();
    let accept = |qp: &QueuePair| {
        Ok(listener.wait(Duration::from_secs(30))?.ok_or("no request came")?.start(qp)?)
    };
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
