//! Logs in to an SRP target, reads its first disk, and says how fast that was.
//!
//! With no `--device`, it runs its own software fabric and target. The rest is the same code that
//! drives a real adapter.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use ferrib::sim::Testbed;
use ferrib::srp::{Disk, FileBackend, Initiator, InitiatorId, Request, Target, TargetAddress};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const SCRATCH_SIZE: usize = 16 << 20;
/// How much of somebody else's disk is read in bulk. With the timed reads, it stays under 64 MiB.
const SAMPLE_SIZE: u64 = 32 << 20;

#[derive(Parser)]
struct Args {
    /// A disk image to serve, and to check what is read against. It is never written
    #[arg(long)]
    image: Option<PathBuf>,
    /// An adapter, such as 0000:03:00.0
    #[arg(long, requires = "target")]
    device: Option<String>,
    /// A target string, as `ferrib srp discover` prints it
    #[arg(long, requires = "device")]
    target: Option<TargetAddress>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match (&args.device, &args.target) {
        (Some(device), Some(target)) => use_adapter(device, target, args.image.as_deref()),
        _ => use_testbed(args.image.as_deref()),
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn use_adapter(device: &str, target: &TargetAddress, image: Option<&Path>) -> Result {
    let port = ferrib::open(device)?;
    println!("waiting for the link of {port}");
    port.wait_active(Duration::from_secs(60))?;
    let (mut initiator, disk) = log_in(&port, target)?;
    read_disk(&mut initiator, &disk, disk.size().min(SAMPLE_SIZE), image)?;
    time_reads(&mut initiator, &disk)
}

fn use_testbed(image: Option<&Path>) -> Result {
    let scratch = tempfile::NamedTempFile::new()?;
    scratch.as_file().set_len(SCRATCH_SIZE as u64)?;
    let backend = image.map_or_else(|| FileBackend::open(&scratch), FileBackend::open_read_only)?;

    let testbed = Testbed::new()?;
    let client = testbed.port("client")?;
    let server = testbed.port("server")?;
    let target = Target::builder().port(&server).lun(backend.mapped());
    let target = target.allow(InitiatorId::of(&client)?).start()?;

    let (mut initiator, disk) = log_in(&client, target.address())?;
    if image.is_none() {
        // The blocking calls copy, and take any range of bytes.
        let mut written = vec![0; SCRATCH_SIZE];
        let mut read = vec![0; SCRATCH_SIZE];
        fastrand::fill(&mut written);
        initiator.write_at(&disk, 0, &written)?;
        initiator.flush(&disk)?;
        initiator.read_at(&disk, 0, &mut read)?;
        if read != written {
            return Err("what was read back is not what was written".into());
        }
        println!("wrote {SCRATCH_SIZE} bytes and read them back");
    }
    read_disk(&mut initiator, &disk, disk.size(), Some(image.unwrap_or(scratch.path())))?;
    time_reads(&mut initiator, &disk)
}

/// Connecting asks the SA for a path, and sends the login in the CM's request.
fn log_in(port: &ferrib::verbs::Port, target: &TargetAddress) -> Result<(Initiator, Disk)> {
    let mut initiator = Initiator::connect(port, target)?;
    let lun = *initiator.luns()?.first().ok_or("the target has no LUN for us")?;
    let disk = initiator.open(lun)?;
    println!("logged in to {target}\n{disk}");
    Ok((initiator, disk))
}

fn time_reads(initiator: &mut Initiator, disk: &Disk) -> Result {
    // A buffer moves into its request, and comes back once the target can no longer reach it.
    let size = disk.size().min(disk.block_size().max(4096).into());
    let mut buffer = initiator.buffer(size as usize)?;
    let mut latencies = Vec::new();
    for _ in 0..500 {
        let start = Instant::now();
        let completion = initiator.execute(Request::read(disk, 0, buffer))?;
        latencies.push(start.elapsed());
        buffer = completion.into_buffer().expect("a read returns its buffer");
    }
    latencies.sort();
    let [p50, p99] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);
    println!("latency of {size}-byte reads: p50 {p50:.1?}, p99 {p99:.1?}");
    Ok(())
}

fn read_disk(initiator: &mut Initiator, disk: &Disk, len: u64, image: Option<&Path>) -> Result {
    // Keep every buffer of a pool in flight. One that is dropped goes back to the pool.
    let pool = initiator.pool(disk.max_transfer().min(256 << 10), 8)?;
    let file = image.map(File::open).transpose()?;
    let mut expected = vec![0; pool.buffer_size()];
    let mut offset = 0;
    let start = Instant::now();
    loop {
        while offset < len
            && let Some(mut buffer) = pool.take()
        {
            buffer.truncate((len - offset) as usize);
            let next = offset + buffer.len() as u64;
            initiator.submit(Request::read(disk, offset, buffer).tag(offset))?;
            offset = next;
        }
        let Some(completion) = initiator.wait() else { break };
        let read = completion.into_result()?;
        if let Some(file) = &file {
            let expected = &mut expected[..read.bytes().len()];
            file.read_exact_at(expected, read.tag())?;
            if read.bytes() != expected {
                return Err(format!("disk and file differ after byte {}", read.tag()).into());
            }
        }
    }
    let throughput = len as f64 / start.elapsed().as_secs_f64() / 1e6;
    let verdict = if file.is_some() { "; they match the file" } else { "" };
    println!("read {len} bytes, throughput {throughput:.0} MB/s{verdict}");
    Ok(())
}

#[test]
fn an_image_is_read_and_left_as_it_was() {
    let image = tempfile::NamedTempFile::new().unwrap();
    let bytes = b"ferrib".repeat(51_200);
    std::fs::write(&image, &bytes).unwrap();
    use_testbed(Some(image.path())).unwrap();
    assert!(std::fs::read(&image).unwrap() == bytes);
}
