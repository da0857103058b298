//! What the benchmarks share: a client and a server, each pinned to a core.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use ferrib::sim::{Fabric, Testbed};
use ferrib::srp::{FileBackend, Initiator, Target, TargetAddress};
use ferrib::verbs::{Address, Peer, Port, QpKind, QueuePair, Sending};
use ferrib::wire::{Gid, Psn};
pub use ferrib_perf::Result;
use ferrib_perf::srp::Load;
use ferrib_perf::{self as perf, Client, Server, Test};
use hdrhistogram::Histogram;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::NamedTempFile;

const SERVE: &str = "--serve";
const LINK_WAIT: Duration = Duration::from_secs(60);
const IMAGE_MIB: usize = 256;

/// The client's core and the server's, which are one and the same if there is no other.
pub fn cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core));
    let first = cores.next().ok_or("this process may run on no core")?;
    Ok([first, cores.next().unwrap_or(first)])
}

/// Keeps this thread, and those that it starts, on `core`.
pub fn pin(core: usize) -> std::io::Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

/// A disk image of random bytes: in memory if there is room, and otherwise in the page cache.
pub fn image() -> Result<NamedTempFile> {
    image_in(Path::new("/dev/shm")).or_else(|_| image_in(&std::env::temp_dir()))
}

fn image_in(folder: &Path) -> Result<NamedTempFile> {
    let (mut file, mut chunk) = (NamedTempFile::new_in(folder)?, vec![0; 1 << 20]);
    for _ in 0..IMAGE_MIB {
        fastrand::fill(&mut chunk);
        file.write_all(&chunk)?;
    }
    file.as_file().sync_all()?;
    Ok(file)
}

/// A process that ends with this value.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// What one run measured.
pub struct Outcome {
    pub nanoseconds: Histogram<u64>,
    pub per_second: f64,
}

impl Outcome {
    /// Warms up for a tenth of `duration`, then measures.
    fn of(
        duration: Duration,
        mut run: impl FnMut(Duration, &mut Histogram<u64>) -> Result<perf::Totals>,
    ) -> Result<Self> {
        let mut nanoseconds = Histogram::new_with_max(1 << 40, 3)?;
        run(duration / 10, &mut nanoseconds)?;
        nanoseconds.reset();
        let totals = run(duration, &mut nanoseconds)?;
        Ok(Self {
            nanoseconds,
            per_second: totals.operations as f64 / totals.elapsed.as_secs_f64(),
        })
    }
}

/// Our port, and a measurement server and an SRP target to use it against.
pub struct Ends {
    pub port: Port,
    pub server: Gid,
    target: TargetAddress,
    _idle: Vec<QueuePair>,
    _server: Box<dyn std::any::Any>,
    pub testbed: Option<Testbed>,
}

impl Ends {
    /// Uses `FERRIB_DEVICE`, or else a software fabric with the server in a process of its own.
    ///
    /// Each side also has `idle_qps` connected queue pairs that do nothing.
    pub fn start(image: &Path, [ours, theirs]: [usize; 2], idle_qps: u32) -> Result<Self> {
        pin(ours)?;
        let (port, testbed, (line, _server)) = if let Ok(device) = std::env::var("FERRIB_DEVICE") {
            // Only one process can open a card, so its port talks to itself.
            let port = ferrib::open(&device)?;
            port.wait_active(LINK_WAIT)?;
            (port.clone(), None, ServerThread::start(port, image, theirs)?)
        } else {
            let name = format!("bench-{:08x}", fastrand::u32(..));
            let testbed = Testbed::on(Fabric::builder().name(&name).ports(64).build()?)?;
            let server = start_process(&format!("sim:{name}/server"), image, theirs, idle_qps)?;
            (testbed.port("client")?, Some(testbed), server)
        };
        let (server, target) = line.split_once(' ').ok_or("the server did not start")?;
        let _idle = idle_connections(&port, idle_qps)?;
        Ok(Self { server: server.parse()?, target: target.parse()?, port, _idle, _server, testbed })
    }

    pub fn verbs(&self, test: Test, size: usize, duration: Duration) -> Result<Outcome> {
        Self::measure(self.client(test, size)?, duration)
    }

    pub fn client(&self, test: Test, size: usize) -> Result<Client> {
        Client::connect(&self.port, self.server, test, size)
    }

    pub fn measure(mut client: Client, duration: Duration) -> Result<Outcome> {
        let outcome = Outcome::of(duration, |duration, histogram| {
            client.run(duration, &mut |latency| {
                histogram.saturating_record(latency.as_nanos() as u64)
            })
        });
        client.close();
        outcome
    }

    /// Random reads, each with a key of its own.
    pub fn srp(&self, load: Load, duration: Duration) -> Result<Outcome> {
        let mut initiator = Initiator::connect(&self.port, &self.target)?;
        let disk = initiator.open(0)?;
        Outcome::of(duration, |duration, histogram| {
            let mut record =
                |latency: Duration| histogram.saturating_record(latency.as_nanos() as u64);
            perf::srp::run(&mut initiator, &disk, load, duration, &mut record)
        })
    }
}

/// The server's first line, and what keeps it running.
type Started = (String, Box<dyn std::any::Any>);

fn start_process(device: &str, image: &Path, core: usize, idle_qps: u32) -> Result<Started> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([SERVE, device, &core.to_string(), &idle_qps.to_string()]).arg(image);
    let mut process = Process(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let output = process.0.stdout.take().ok_or("the server has no output")?;
    let line = BufReader::new(output).lines().next().unwrap_or(Ok(String::new()))?;
    Ok((line, Box::new(process)))
}

/// If this process was started as the server, is that until its parent ends, and exits.
pub fn serve_if_asked() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [mode, device, core, idle_qps, image] = &arguments[..] else { return Ok(()) };
    if mode != SERVE {
        return Ok(());
    }
    pin(core.parse()?)?;
    let port = ferrib::open(device)?;
    port.wait_active(LINK_WAIT)?;
    let _idle = idle_connections(&port, idle_qps.parse()?)?;
    let (line, _server) = ServerThread::start(port, Path::new(image), core.parse()?)?;
    println!("{line}");
    std::io::stdin().read_line(&mut String::new())?;
    std::process::exit(0)
}

struct ServerThread {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result>>,
}

impl ServerThread {
    fn start(port: Port, image: &Path, core: usize) -> Result<Started> {
        let (backend, stop) =
            (FileBackend::open_read_only(image)?.mapped(), Arc::new(AtomicBool::new(false)));
        let (stopped, (ready, line)) = (Arc::clone(&stop), std::sync::mpsc::channel());
        let thread = std::thread::spawn(move || {
            pin(core)?;
            let server = Server::bind(&port)?;
            let target = Target::builder().port(&port).lun(backend).allow_any().start()?;
            ready.send(format!("{} {}", port.gid(0)?, target.address()))?;
            server.run(&|| stopped.load(Ordering::Relaxed))
        });
        let server = Self { stop, thread: Some(thread) };
        Ok((line.recv_timeout(LINK_WAIT).unwrap_or_default(), Box::new(server)))
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            eprintln!("the server failed: {error}");
        }
    }
}

fn idle_connections(port: &Port, count: u32) -> Result<Vec<QueuePair>> {
    let (pd, cq) = (port.device().create_pd()?, port.device().create_cq(2 * count.max(1))?);
    let (attributes, builder) = (port.attributes()?, pd.queue_pair(QpKind::Reliable).depth(1, 1));
    let connect = |_| {
        let (qp, psn) = (builder.build(port, &cq)?, Psn::new(0));
        let itself =
            Peer::new(Address::new(attributes.lid), qp.number(), psn, attributes.active_mtu);
        qp.control().connect(&itself, &Sending::new(psn))?;
        Ok(qp)
    };
    (0..count).map(connect).collect()
}
