//! Running the peers, and reading their figures.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::support::{Process, Result};

const START: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("not measured: {program} is missing; Debian has it in {package}")]
pub struct Missing {
    program: &'static str,
    package: &'static str,
}

/// `program`, pinned to `core`.
fn on(core: usize, program: &'static str, package: &'static str) -> Result<Command> {
    within(&[core], program, package)
}

fn within(cores: &[usize], program: &'static str, package: &'static str) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    if !std::env::split_paths(&path).any(|folder| folder.join(program).is_file()) {
        return Err(Missing { program, package }.into());
    }
    Ok(confined(cores, program))
}

/// This benchmark again, on any of `cores`.
pub fn own_program(cores: &[usize]) -> Result<Command> {
    Ok(confined(cores, std::env::current_exe()?))
}

fn confined(cores: &[usize], program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("taskset");
    let list = Vec::from_iter(cores.iter().map(usize::to_string)).join(",");
    command.args(["-c", &list]).arg(program).stdin(Stdio::null());
    command
}

fn serve(command: &mut Command) -> Result<Process> {
    Ok(Process(command.stdout(Stdio::null()).spawn()?))
}

/// Runs a client until `figure` finds one in its output, since its server may not listen yet.
fn measure(command: &mut Command, figure: impl Fn(&str) -> Option<f64>) -> Result<f64> {
    let deadline = Instant::now() + START;
    loop {
        std::thread::sleep(Duration::from_millis(50));
        let output = command.output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        match figure(&text).filter(|figure| *figure > 0.0) {
            Some(figure) => return Ok(figure),
            None if Instant::now() < deadline => {}
            None => {
                let errors = String::from_utf8_lossy(&output.stderr);
                return Err(format!("{command:?} gave no figure:\n{text}{errors}").into());
            }
        }
    }
}

fn free_port() -> Result<String> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port().to_string())
}

/// A process that takes all of `core` that it is given.
pub fn hog(core: usize) -> Result<Process> {
    serve(on(core, "sh", "dash")?.args(["-c", "while :; do :; done"]))
}

/// The median half round trip of busy-polled loopback TCP, in nanoseconds.
pub fn tcp_latency(cores: [usize; 2]) -> Result<f64> {
    sockperf(cores, &["--nonblocked"], "percentile 50.000 =")
}

/// The mean half round trip of blocking loopback TCP, in nanoseconds.
pub fn blocking_tcp_latency(cores: [usize; 2]) -> Result<f64> {
    sockperf(cores, &[], "Summary: Latency is")
}

/// The microseconds that follow `label`, as nanoseconds. sockperf sends at least 14 bytes.
fn sockperf([client, server]: [usize; 2], options: &[&str], label: &str) -> Result<f64> {
    let port = free_port()?;
    let common = [&["--tcp", "--ip", "127.0.0.1", "--port", &port], options].concat();
    let _server = serve(on(server, "sockperf", "sockperf")?.arg("server").args(&common))?;
    let mut client = on(client, "sockperf", "sockperf")?;
    measure(
        client.arg("ping-pong").args(common).args(["--msg-size", "14", "--time", "1"]),
        |text| {
            Some(text.split_once(label)?.1.split_whitespace().next()?.parse::<f64>().ok()? * 1e3)
        },
    )
}

/// A column of ucx_perftest's last line, over shared memory and cross-memory attach.
fn ucx(
    [client, server]: [usize; 2],
    test: &str,
    size: usize,
    count: u32,
    column: usize,
) -> Result<f64> {
    let port = free_port()?;
    let program = |core| -> Result<Command> {
        let mut command = on(core, "ucx_perftest", "ucx-utils")?;
        command.env("UCX_TLS", "posix,cma,self").args(["-p", &port, "-c", &core.to_string()]);
        Ok(command)
    };
    let _server = serve(&mut program(server)?)?;
    let [size, warm_up, count] = [size as u32, count / 10, count].map(|number| number.to_string());
    let options = ["127.0.0.1", "-f", "-t", test, "-s", &size, "-w", &warm_up, "-n", &count];
    measure(program(client)?.args(options), |text| {
        text.lines().last()?.split_whitespace().filter_map(|word| word.parse().ok()).nth(column)
    })
}

/// The median half round trip, in nanoseconds.
pub fn ucx_latency(cores: [usize; 2], test: &str, count: u32) -> Result<f64> {
    Ok(ucx(cores, test, 8, count, 1)? * 1e3)
}

/// Messages a second, over the whole run.
pub fn ucx_rate(cores: [usize; 2], size: usize, count: u32) -> Result<f64> {
    ucx(cores, "tag_bw", size, count, 7)
}

/// nbdkit, on a Unix socket.
pub struct Nbdkit {
    _servers: Vec<Process>,
    folder: TempDir,
}

impl Nbdkit {
    /// The file plugin.
    pub fn start(image: &Path, cores: &[usize]) -> Result<Self> {
        Self::with_plugin(cores, &["file".as_ref(), image.as_ref()], Vec::new())
    }

    /// The nbd plugin, in front of the file plugin over loopback TCP.
    pub fn two_hops(image: &Path, cores: &[usize]) -> Result<Self> {
        let port = free_port()?;
        let mut far = within(cores, "nbdkit", "nbdkit")?;
        far.args(["--foreground", "--ipaddr", "127.0.0.1", "--port", &port, "file"]).arg(image);
        let plugin = ["nbd", "hostname=127.0.0.1", &format!("port={port}"), "retry=10"];
        Self::with_plugin(cores, &plugin.map(OsStr::new), vec![serve(&mut far)?])
    }

    fn with_plugin(cores: &[usize], plugin: &[&OsStr], mut servers: Vec<Process>) -> Result<Self> {
        let (folder, mut command) = (tempfile::tempdir()?, within(cores, "nbdkit", "nbdkit")?);
        command.args(["--foreground", "--unix"]).arg(folder.path().join("socket")).args(plugin);
        // It complains of each fio that leaves with requests in flight.
        servers.insert(0, serve(command.stderr(Stdio::null()))?);
        Ok(Self { _servers: servers, folder })
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }
}

/// What fio asks of an NBD server, at random offsets.
#[derive(Clone, Copy)]
pub struct Fio {
    pub writes: bool,
    pub size: usize,
    pub depth: usize,
}

impl Fio {
    /// Requests a second.
    pub fn rate(self, socket: &Path, cores: &[usize], duration: Duration) -> Result<f64> {
        // With where fio's terse format has their IOPS.
        let (pattern, column) = if self.writes { ("randwrite", 48) } else { ("randread", 7) };
        let mut fio = within(cores, "fio", "fio")?;
        fio.args(["--name=load", "--ioengine=nbd", "--time_based", "--minimal"]);
        fio.arg(format!("--uri=nbd+unix:///?socket={}", socket.display()));
        fio.args([format!("--bs={}", self.size), format!("--iodepth={}", self.depth)]);
        fio.args([format!("--rw={pattern}"), format!("--runtime={}ms", duration.as_millis())]);
        measure(&mut fio, |text| text.lines().last()?.split(';').nth(column)?.parse().ok())
    }
}
