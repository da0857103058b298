//! The software fabric beside the best that runs without an adapter: UCX, nbdkit and loopback TCP.
//!
//! ```text
//! cargo bench --bench peers [-- FILTER]
//! ```
//!
//! Virtual machines drift between states in which their cores are near or far. So short runs of
//! ours and the peer's alternate, the time that a cache line takes to cross is measured around
//! each pair, and the median ratio is reported for each state.

mod floor;
mod nbd;
mod programs;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use ferrib::cm::{Connector, Destination};
use ferrib::verbs::Port;
use ferrib::wire::ServiceId;
use ferrib_perf::Test;
use ferrib_perf::srp::Load;
use programs::{Fio, Missing, Nbdkit};
use support::{Ends, Outcome, Result};

const PAIRS: usize = 21;
const RUN: Duration = Duration::from_millis(300);
const MIB: usize = 1 << 20;

type Run<'a> = &'a dyn Fn() -> Result<f64>;

struct Bench {
    cores: [usize; 2],
    filter: String,
}

fn main() -> Result {
    support::serve_if_asked()?;
    nbd::serve_if_asked()?;
    let filter =
        std::env::args().skip(1).find(|argument| argument != "--bench").unwrap_or_default();
    let (cores, image) = (support::cores()?, support::image()?);
    if cores[0] == cores[1] {
        return Err("the comparisons need two cores".into());
    }
    let (bench, ends) = (Bench { cores, filter }, Ends::start(image.path(), cores, 0)?);
    println!(
        "{:46}{:7}{:>6}{:>9}{:>12}{:>12}{:>8}",
        "", "cores", "pairs", "floor", "ferrib", "peer", "ratio"
    );

    let median_of =
        |ends: &Ends, test| Ok(ends.verbs(test, 8, RUN)?.nanoseconds.value_at_quantile(0.5) as f64);
    let latency = |ends: &Ends| median_of(ends, Test::SendLatency);
    let rate = |test, size| Ok(ends.verbs(test, size, RUN)?.per_second);
    bench
        .compare("send latency, ns / TCP", &|| latency(&ends), &|| programs::tcp_latency(cores))?;
    bench.compare("send latency, ns / UCX", &|| latency(&ends), &|| {
        programs::ucx_latency(cores, "tag_lat", 500_000)
    })?;
    bench.compare("write latency, ns / UCX", &|| median_of(&ends, Test::WriteLatency), &|| {
        programs::ucx_latency(cores, "ucp_put_lat", 500_000)
    })?;
    bench.compare("8-byte messages a second / UCX", &|| rate(Test::SendRate, 8), &|| {
        programs::ucx_rate(cores, 8, 3_000_000)
    })?;
    let unbatched = || {
        let mut client = ends.client(Test::SendRate, 8)?;
        client.one_by_one = true;
        Ok(Ends::measure(client, RUN)?.per_second)
    };
    bench.compare("8-byte messages a second, unbatched / UCX", &unbatched, &|| {
        programs::ucx_rate(cores, 8, 3_000_000)
    })?;
    for (name, test) in [("writes", Test::WriteBandwidth), ("reads", Test::ReadBandwidth)] {
        bench.compare(&format!("1 MiB {name} a second / UCX"), &|| rate(test, MIB), &|| {
            programs::ucx_rate(cores, MIB, 3000)
        })?;
    }
    let nbdkit_reads = |size, depth| {
        let server = Nbdkit::start(image.path(), &cores[1..])?;
        Fio { writes: false, size, depth }.rate(&server.socket(), &cores[..1], 2 * RUN)
    };
    for (name, size, depth, batched) in [
        ("4 KiB reads a second", 4096, 1, false),
        ("4 KiB reads a second", 4096, 32, true),
        ("4 KiB reads, unbatched", 4096, 32, false),
    ] {
        bench.compare(
            &format!("SRP {name}, depth {depth} / nbdkit"),
            &|| Ok(ends.srp(Load { size, depth, batched }, RUN)?.per_second),
            &|| nbdkit_reads(size, depth),
        )?;
    }
    bench.compare(
        "SRP 1 MiB reads a second, depth 4 / memcpy",
        &|| Ok(ends.srp(Load { size: MIB, depth: 4, batched: false }, RUN)?.per_second),
        &|| floor::copies(image.path(), MIB, 4, RUN),
    )?;

    bench.nbd()?;

    // Means, since a median would hide the time slices that are lost.
    let mean = |outcome: Outcome| 1e9 / outcome.per_second;
    bench.beside_hogs(
        "mean send latency, ns / blocking TCP",
        &|| Ok(mean(ends.verbs(Test::SendLatency, 8, RUN)?)),
        &|| programs::blocking_tcp_latency(cores),
    )?;
    bench.beside_hogs(
        "mean SRP read, ns / nbdkit",
        &|| Ok(mean(ends.srp(Load { size: 4096, depth: 1, batched: false }, RUN)?)),
        &|| Ok(1e9 / nbdkit_reads(4096, 1)?),
    )?;

    bench.with_ends(
        "send latency, ns, 4,000 idle QPs / one",
        || Ends::start(image.path(), cores, 4000),
        &latency,
        &|| latency(&ends),
    )?;
    let crowded = || Ends::start(image.path(), cores, 0).and_then(Crowd::gather);
    bench.with_ends(
        "send latency, ns, 64 nodes / two",
        crowded,
        &|crowd| latency(&crowd.ends),
        &|| latency(&ends),
    )?;
    let one_core = [cores[0]; 2];
    bench.with_ends(
        "send latency, ns, one core / UCX",
        || Ends::start(image.path(), one_core, 0),
        &latency,
        &|| programs::ucx_latency(one_core, "tag_lat", 30),
    )
}

impl Bench {
    /// fio over NBD. Ours is three processes, so here nothing is pinned to a single core.
    fn nbd(&self) -> Result {
        let cores = &self.cores;
        let start = || {
            let image = support::image()?;
            Ok((nbd::Stack::start(image.path(), cores)?, image))
        };
        let mut scene = None;
        for (name, size, depth) in [("4 KiB", 4096, 32), ("4 KiB", 4096, 1), ("1 MiB", MIB, 4)] {
            for (writes, two_hops) in [(false, false), (true, false), (false, true), (true, true)] {
                let kind = if writes { "writes" } else { "reads" };
                let peer = if two_hops { "two hops" } else { "nbdkit" };
                let name = format!("NBD {name} {kind}, depth {depth} / {peer}");
                if !name.contains(&self.filter) {
                    continue;
                }
                let started: Result<_> = scene.take().map_or_else(start, Ok);
                let (ours, image) = scene.insert(started?);
                let rate = |socket: PathBuf| Fio { writes, size, depth }.rate(&socket, cores, RUN);
                let start_peer = if two_hops { Nbdkit::two_hops } else { Nbdkit::start };
                let peer = match start_peer(image.path(), cores) {
                    Err(error) if error.is::<Missing>() => return Ok(println!("{name:46}{error}")),
                    peer => peer?,
                };
                self.compare(&name, &|| rate(ours.socket()), &|| rate(peer.socket()))?;
            }
        }
        Ok(())
    }

    /// Compares on ends that are made only if the comparison is wanted.
    fn with_ends<T>(
        &self,
        name: &str,
        start: impl FnOnce() -> Result<T>,
        ours: &dyn Fn(&T) -> Result<f64>,
        peer: Run<'_>,
    ) -> Result {
        let ends = name.contains(&self.filter).then(start).transpose()?;
        ends.map_or(Ok(()), |ends| self.compare(name, &|| ours(&ends), peer))
    }

    /// Compares while a process that never sleeps is pinned to each core.
    fn beside_hogs(&self, name: &str, ours: Run<'_>, peer: Run<'_>) -> Result {
        let hogged = |run: Run<'_>| {
            let _hogs = [programs::hog(self.cores[0])?, programs::hog(self.cores[1])?];
            run()
        };
        self.compare(&format!("hogs: {name}"), &|| hogged(ours), &|| hogged(peer))
    }

    fn compare(&self, name: &str, ours: Run<'_>, peer: Run<'_>) -> Result {
        let mut states = BTreeMap::<_, Vec<[f64; 4]>>::new();
        for _ in (0..PAIRS).filter(|_| name.contains(&self.filter)) {
            let before = floor::crossing(self.cores)?;
            let pair = ours().and_then(|ours| Ok((ours, floor::crossing(self.cores)?, peer()?)));
            let (ours, between, peer) = match pair {
                Err(error) if error.is::<Missing>() => return Ok(println!("{name:46}{error}")),
                outcome => outcome?,
            };
            let state = floor::state([before, between, floor::crossing(self.cores)?]);
            states.entry(state).or_default().push([between, ours, peer, ours / peer]);
        }
        for (state, pairs) in states {
            let [floor, ours, peer, ratio] =
                [0, 1, 2, 3].map(|at| median(pairs.iter().map(|pair| pair[at])));
            println!(
                "{name:46}{state:7}{:6}{floor:6.0} ns{ours:12.0}{peer:12.0}{ratio:8.3}",
                pairs.len()
            );
        }
        Ok(())
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// A fabric of 64 nodes, each of which has exchanged packets with both ends.
struct Crowd {
    _others: Vec<Port>,
    ends: Ends,
}

impl Crowd {
    fn gather(ends: Ends) -> Result<Self> {
        let testbed = ends.testbed.as_ref().ok_or("a crowd needs the software fabric")?;
        // This starts the client's CM, which answers the requests below.
        ends.verbs(Test::SendLatency, 8, Duration::ZERO)?;
        let join = |number| {
            let port = testbed.port(&format!("other-{number}"))?;
            for gid in [ends.server, ends.port.gid(0)?] {
                let refused =
                    Connector::new(&port, Destination::service(gid, ServiceId(1))).open(1, 1);
                refused.err().ok_or("a request for a service that nobody offers was accepted")?;
            }
            Ok(port)
        };
        // The subnet manager, the client and the server are the first three.
        Ok(Self { _others: (3..64).map(join).collect::<Result<_>>()?, ends })
    }
}
