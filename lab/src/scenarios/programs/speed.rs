//! perftest under `ferrib run`, and the clients of `ferrib up`, in turns with their peers. Nothing is
//! pinned, as nothing is by default.

use std::time::Instant;

use ferrib_lab::{Lab, Scenario, Shell};

use super::nodes::{INFINIBAND, Nodes, ROCE};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("speed/programs", on_the_host).release().alone().seconds(600),
    Scenario::new("speed/programs-beside-rxe", in_a_guest).release().alone().seconds(900),
    Scenario::new("speed/held", on_held_adapters).release().alone().seconds(600),
];

/// perftest's options, and the column of its result: the median in µs, or the mean in Gb/s.
type Test = (&'static str, usize);
const SEND: Test = ("ib_send_lat -F -s 8", 4);
const WRITE: Test = ("ib_write_lat -F -s 8", 4);
const STREAM: Test = ("ib_write_bw -F -s 1048576 --report_gbits", 3);
const SENDS: Test = ("ib_send_bw -F -s 1048576 --report_gbits", 3);
const READS: Test = ("ib_read_bw -F -s 1048576 --report_gbits", 3);

/// Runs a server and its client, which meet by TCP, and returns what the client prints.
fn pair(shell: &Shell, server: &str, client: &str) -> String {
    shell.run(&format!(
        "{server} > /dev/null & until ss -Hltn | grep -q .; do kill -0 $!; sleep 0.05; done
         {client}"
    ))
}

/// The number at `index` in the last line that has so many.
fn figure(output: &str, index: usize) -> f64 {
    let number = |line: &str| line.split_whitespace().filter_map(|it| it.parse().ok()).nth(index);
    output.lines().rev().find_map(number).unwrap_or_else(|| panic!("no figure in {output}"))
}

/// `sides` come before the server's command and the client's.
fn perftest(shell: &Shell, sides: &[String; 2], (test, column): Test, count: u32) -> f64 {
    let [server, client] = sides.each_ref().map(|side| format!("{side} {test} -n {count}"));
    figure(&pair(shell, &server, &format!("{client} 127.0.0.1; wait $!")), column)
}

/// The median half round trip, in µs. sockperf sends at least 14 bytes.
fn blocking_tcp(shell: &Shell) -> f64 {
    let client = "sockperf ping-pong --tcp -i 127.0.0.1 -m 14 -t 1 | grep 'percentile 50.000'
                  kill -INT $!; wait $!";
    figure(&pair(shell, "sockperf server --tcp -i 127.0.0.1", client), 1)
}

/// In Gb/s, over shared memory and cross-memory attach.
fn ucx(shell: &Shell) -> f64 {
    let program = "UCX_TLS=posix,cma,self ucx_perftest";
    let client = format!("{program} 127.0.0.1 -f -t tag_bw -s 1048576 -w 300 -n 3000; wait $!");
    figure(&pair(shell, program, &client), 7) * f64::from(8 << 20) / 1e9
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints the medians of runs that alternate, and returns the median of their ratios.
pub fn compare(name: &str, pairs: usize, ours: impl Fn() -> f64, peer: impl Fn() -> f64) -> f64 {
    let runs = Vec::from_iter((0..pairs).map(|_| (ours(), peer())));
    let ratio = median(runs.iter().map(|(ours, peer)| ours / peer));
    let ours = median(runs.iter().map(|run| run.0));
    let peer = median(runs.iter().map(|run| run.1));
    println!("{name}: {ours:.2} beside {peer:.2}, ratio {ratio:.3}");
    ratio
}

/// The seconds that a client takes, from its start to its end after one exchange.
fn start_up(nodes: &Nodes<'_>, name: &str, device: &str) -> f64 {
    let seconds = median((0..11).map(|_| {
        let program = "ibv_rc_pingpong --gid-idx 0 --iters 1";
        let server = nodes.spawn("a", program);
        nodes.await_tcp(&server);
        let start = Instant::now();
        nodes.lab.host.run(&format!("ferrib run --device {device} -- {program} 127.0.0.1"));
        let taken = start.elapsed();
        server.finish();
        taken.as_secs_f64()
    }));
    println!("start-up on {name}: {seconds:.3} s");
    seconds
}

fn on_the_host(lab: &Lab) {
    let (nodes, host) = (Nodes::new(lab, INFINIBAND), &lab.host);
    let sides = ["a", "b"].map(|it| format!("ferrib run --device {} --", nodes.fabric.device(it)));
    let ours = |test, count| perftest(host, &sides, test, count);
    let send = compare("ib_send_lat, µs / TCP", 11, || ours(SEND, 20_000), || blocking_tcp(host));
    let write = compare("ib_write_lat, µs / TCP", 11, || ours(WRITE, 1000), || blocking_tcp(host));
    let stream = compare("ib_write_bw, Gb/s / UCX", 11, || ours(STREAM, 2000), || ucx(host));
    compare("ib_send_bw, Gb/s / UCX", 11, || ours(SENDS, 2000), || ucx(host));
    compare("ib_read_bw, Gb/s / UCX", 11, || ours(READS, 2000), || ucx(host));
    let roce = Nodes::new(lab, ROCE);
    let starts = [
        start_up(&nodes, "InfiniBand", &nodes.fabric.device("b")),
        start_up(&nodes, "InfiniBand with ip=", &nodes.device("b")),
        start_up(&roce, "RoCE", &roce.device("b")),
    ];
    let is_met = [send <= 1.0, write <= 10.0, stream >= 0.3, starts.iter().all(|it| *it < 0.3)];
    assert_eq!(is_met, [true; 4], "a target is missed");
}

fn on_held_adapters(lab: &Lab) {
    let (fabric, host) = (lab.fabric_without_capture(""), &lab.host);
    let [a, b] = ["a", "b"].map(|node| format!("--device {}", fabric.device(node)));
    let _owners = [&a, &b].map(|device| host.serve(&format!("ferrib up {device}")));
    let server = host.serve(&format!("ferrib perf serve {a}"));
    let client = format!("ferrib perf send-lat {b} --peer {} --size 8", server.ready());
    let library = || {
        let report = host.run(&format!("{client} --seconds 1 --json"));
        let report: serde_json::Value = serde_json::from_str(&report).expect("JSON");
        report["p50_ns"].as_f64().expect("a median") / 1e3
    };
    let library = compare("ferrib perf send-lat, µs / TCP", 11, library, || blocking_tcp(host));
    let sides = [&a, &b].map(|device| format!("ferrib run {device} --"));
    let ours = || perftest(host, &sides, SEND, 20_000);
    let program = compare("ib_send_lat, µs / TCP", 11, ours, || blocking_tcp(host));

    // A stream goes on meanwhile, and a watcher would see the link change.
    let watcher = host.spawn(&format!("exec ferrib run {b} -- stdbuf -oL ibv_asyncwatch"));
    watcher.wait_for("async event FD");
    let (opens, cleanups): (Vec<_>, Vec<_>) = (0..11)
        .map(|_| {
            let stream = host.spawn(&format!("exec {client} --seconds 999"));
            host.until(&format!("ferrib status {b} | grep 'RC RTS'"));
            let open = milliseconds(host, &format!("ferrib info {b}"));
            let cleanup = format!(
                "kill -KILL {}; while ((SECONDS < 5)) && ferrib status {b} | grep 'QP 0x'; do :; done",
                stream.pid()
            );
            (open, milliseconds(host, &cleanup))
        })
        .unzip();
    let (open, cleanup) = (median(opens.into_iter()), cleanups.into_iter().fold(0.0, f64::max));
    println!("`ferrib info`: {open:.1} ms. The slowest cleanup after a kill: {cleanup:.1} ms");
    assert!(!watcher.stdout().contains("event_type"), "{}", watcher.stdout());
    let is_met = [library <= 1.0, program <= 1.0, open < 50.0, cleanup < 1000.0];
    assert_eq!(is_met, [true; 4], "a target is missed");
}

fn milliseconds(shell: &Shell, script: &str) -> f64 {
    let timed = format!("TIMEFORMAT=%3R; {{ time {{ {script}; }} > /dev/null; }} 2>&1");
    figure(&shell.run(&timed), 0) * 1e3
}

/// The fabric, both adapters and both programs are all in the guest.
fn in_a_guest(lab: &Lab) {
    let guest = lab.guest("a").cpus(2).memory(2048).rxe("192.0.2.1/24").boot();
    guest.run("ip link set lo up; ip link set eth0 mtu 9000");
    lab.compile_for_guests("switch", include_str!("switch.c"), "-O2");
    let switch = median((0..5).map(|_| figure(&guest.run("./switch"), 0)));
    println!("a bare switch between processes: {switch:.1} µs");
    guest.serve("ferrib fabric inside");
    let ours = ["a", "b"].map(|node| format!("ferrib run --device sim:inside/{node} --"));
    let rxe = [String::new(), String::new()];
    let ratio = |name, test, count| {
        let run = |sides| perftest(&guest, sides, test, count);
        compare(name, 5, || run(&ours), || run(&rxe))
    };
    let is_met = [
        ratio("ib_send_lat, µs / rxe", SEND, 1000) < 1.0,
        ratio("ib_write_lat, µs / rxe", WRITE, 300) < 1.0,
        ratio("ib_write_bw, Gb/s / rxe", STREAM, 100) > 1.0,
    ];
    assert_eq!(is_met, [true; 3], "a target is missed");
}
