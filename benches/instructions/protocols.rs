//! SRP, NFS and IPoIB, in virtual time, so that no task polls in vain and every run counts the same.
//!
//! Each process ends without dropping anything, since its tasks' last steps would be counted.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use ferrib::cm::Listener;
use ferrib::ipoib::{Interface, Mode};
use ferrib::nfs::{Client, File, Options, Pending};
use ferrib::sim::{Fabric, Profile, Testbed};
use ferrib::srp::{Disk, FileBackend, Initiator, Request, Target};
use ferrib::verbs::runtime::{Runtime, Task, TaskHandle, Watch};
use ferrib::verbs::{BufferPool, Port};
use ferrib_hca::bus::Doorbell;
use ferrib_sim::internal::{FabricExt, ProfileExt};

use crate::Result;
use crate::relay::Relay;
use crate::server::{Server, Shared};

/// How many reads or packets are under way together.
const DEPTH: usize = 32;
const ROUNDS: usize = 16;
/// How many are counted.
pub const OPERATIONS: usize = ROUNDS * DEPTH;
const BLOCK: usize = 4096;
const FORWARDING_INTERVAL: Duration = Duration::from_micros(500);
/// Time for every packet of a round to arrive.
const SETTLING: Duration = Duration::from_millis(3);
const PATIENCE: Duration = Duration::from_secs(60);

/// Passes doorbells on to the adapter.
struct Forwarder(Arc<Relay>);

impl Task for Forwarder {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.0.forward();
        // Where two QPs have rung the same register, the adapter finds the first by its record.
        self.0.adapter().progress();
        Some(now + FORWARDING_INTERVAL)
    }

    fn watch<'a>(&'a self, _watch: &mut Watch<'a>) {}
}

struct Rig {
    runtime: Runtime,
    ports: [Port; 2],
    _forwarders: [TaskHandle; 2],
    _testbed: Testbed,
}

impl Rig {
    fn new() -> Result<Self> {
        let runtime = Runtime::virtual_time(1);
        let testbed = Testbed::on(Fabric::builder().runtime(runtime.clone()).build()?)?;
        let open = |name| -> Result<_> {
            let profile = Profile::default().early_fetch(true).late_work(false);
            let relay = Arc::new(Relay::new(testbed.fabric().adapter(name, profile)?, true)?);
            let forwarder = runtime.spawn_hardware(name, Forwarder(relay.clone()))?;
            let port = ferrib::verbs::internal::open(relay, runtime.clone())?.port(1)?;
            port.wait_active(PATIENCE)?;
            Ok((port, forwarder))
        };
        let (ports, _forwarders) = {
            let (a, b) = (open("a")?, open("b")?);
            ([a.0, b.0], [a.1, b.1])
        };
        Ok(Self { runtime, ports, _forwarders, _testbed: testbed })
    }

    /// Runs only the adapters, so that a task then finds a whole round waiting.
    fn deliver(&self) {
        self.runtime.pause(SETTLING);
    }

    /// Runs the tasks too.
    fn serve(&self) {
        self.runtime.sleep(SETTLING);
    }
}

/// Callgrind forgets all that came before this.
#[inline(never)]
#[unsafe(no_mangle)]
fn start_counting() {
    std::hint::black_box(());
}

/// Runs a few rounds to warm up, and then those that count.
fn count(mut round: impl FnMut() -> Result) -> Result {
    (0..4).try_for_each(|_| round())?;
    start_counting();
    (0..ROUNDS).try_for_each(|_| round())?;
    std::process::exit(0)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_submit(initiator: &mut Initiator, disk: &Disk, pool: &BufferPool, at: u64) -> bool {
    pool.take().is_some_and(|buffer| initiator.submit(Request::read(disk, at, buffer)).is_ok())
}

/// Whether a read has succeeded. Its buffer returns to the pool.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured_collect(initiator: &mut Initiator) -> bool {
    initiator.poll().is_some_and(|completion| completion.status().is_ok())
}

/// A copy like the target's.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured_copy(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_start_read(client: &mut Client, file: &File, pool: &BufferPool) -> Option<Pending> {
    Some(client.start_read(file, 0, pool.take()?))
}

/// Whether a read has succeeded. Its buffer returns to the pool.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured_wait(read: Pending) -> bool {
    read.wait().is_ok_and(|buffer| buffer.len() == BLOCK)
}

pub fn nfs() -> Result {
    /// Within the credits of the tests' server.
    const TOGETHER: usize = 4;

    let rig = Rig::new()?;
    let address = "192.0.2.1:20049".parse()?;
    let listener = Listener::publish(&rig.ports[0], address)?;
    let mut shared = Shared { has_private_data: true, ..Shared::default() };
    shared.files.add(b"file", &[1; BLOCK]);
    let server = Server::new(rig.ports[0].clone(), listener, Arc::new(Mutex::new(shared)));
    let _server = rig.runtime.spawn("nfs", server)?;
    let mut client = Client::connect(&rig.ports[1], address, Options::default())?;
    let file = client.lookup("file")?;
    let pool = rig.ports[1].device().create_pd()?.pool(BLOCK, TOGETHER)?;
    count(|| {
        for _ in 0..DEPTH / TOGETHER {
            let reads = [(); TOGETHER].map(|()| measured_start_read(&mut client, &file, &pool));
            rig.serve();
            if !reads.into_iter().all(|read| read.is_some_and(measured_wait)) {
                return Err("an NFS read failed".into());
            }
        }
        Ok(())
    })
}

pub fn srp() -> Result {
    let rig = Rig::new()?;
    let mut image = tempfile::NamedTempFile::new()?;
    image.write_all(&vec![1; 256 * BLOCK])?;
    let backend = FileBackend::open_read_only(image.path())?.mapped();
    image.close()?;
    let target = Target::builder().port(&rig.ports[0]).lun(backend).allow_any().start()?;
    let mut initiator = Initiator::connect(&rig.ports[1], target.address())?;
    let disk = initiator.open(0)?;
    let pool = initiator.pool(BLOCK, DEPTH)?;
    let (from, mut to) = (initiator.buffer(BLOCK)?, initiator.buffer(BLOCK)?);
    let mut random = fastrand::Rng::with_seed(1);
    count(|| {
        for _ in 0..DEPTH {
            let at = random.u64(..256) * BLOCK as u64;
            assert!(measured_submit(&mut initiator, &disk, &pool, at));
            measured_copy(&from, &mut to);
        }
        rig.deliver();
        rig.serve();
        rig.deliver();
        // This takes the responses, and posts the invalidation of their keys.
        assert!(!measured_collect(&mut initiator));
        rig.deliver();
        assert!((0..DEPTH).all(|_| measured_collect(&mut initiator)));
        Ok(())
    })
}

/// Each of two interfaces sends the other half of the packets.
pub fn ipoib(mode: Mode) -> Result {
    let rig = Rig::new()?;
    let start = |host: u8| -> Result<_> {
        let builder = Interface::builder(&rig.ports[usize::from(host) - 1]).mode(mode);
        let (interface, packets) =
            builder.address(format!("192.0.2.{host}/24").parse()?).start()?;
        interface.wait_up(PATIENCE)?;
        let mut packet = Vec::new();
        let headers = PacketBuilder::ipv4([192, 0, 2, host], [192, 0, 2, 3 - host], 64).udp(9, 9);
        headers.write(&mut packet, &[0; 64])?;
        Ok((interface, packets, packet))
    };
    let ends = [start(1)?, start(2)?];
    count(|| {
        for (_, packets, packet) in &ends {
            (0..DEPTH / 2).try_for_each(|_| packets.send(packet))?;
        }
        rig.serve();
        for (_, packets, _) in &ends {
            for _ in 0..DEPTH / 2 {
                packets.receive(PATIENCE)?.ok_or("a packet was lost")?;
            }
        }
        Ok(())
    })
}
