//! Running the peers, and reading their figures.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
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
    let path = std::env::var_os("PATH").unwrap_or_default();
    if !std::env::split_paths(&path).any(|folder| folder.join(program).is_file()) {
        return Err(Missing { program, package }.into());
    }
    let mut command = Command::new("taskset");
    command.args(["-c", &core.to_string(), program]).stdin(Stdio::null());
    Ok(command)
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

/// nbdkit's file plugin, on a Unix socket.
pub struct Nbdkit {
    _server: Process,
    folder: TempDir,
    client_core: usize,
}

impl Nbdkit {
    pub fn start(image: &Path, [client_core, server]: [usize; 2]) -> Result<Self> {
        let (folder, mut command) = (tempfile::tempdir()?, on(server, "nbdkit", "nbdkit")?);
        command.args(["--foreground", "--readonly", "--unix"]).arg(folder.path().join("socket"));
        Ok(Self { _server: serve(command.arg("file").arg(image))?, folder, client_core })
    }

    /// Random reads a second, under fio.
    pub fn reads(&self, size: usize, depth: usize, duration: Duration) -> Result<f64> {
        /// Where fio's terse format has the read IOPS.
        const READ_IOPS: usize = 7;
        let mut fio = on(self.client_core, "fio", "fio")?;
        fio.args(["--name=reads", "--ioengine=nbd", "--rw=randread", "--time_based", "--minimal"]);
        fio.arg(format!(
            "--uri=nbd+unix:///?socket={}",
            self.folder.path().join("socket").display()
        ));
        fio.args([format!("--bs={size}"), format!("--iodepth={depth}")]);
        fio.arg(format!("--runtime={}ms", duration.as_millis()));
        measure(&mut fio, |text| text.lines().last()?.split(';').nth(READ_IOPS)?.parse().ok())
    }
}
