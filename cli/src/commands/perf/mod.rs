//! `ferrib perf`: latency and throughput of verbs between two ports.

mod measurement;

use std::time::Duration;

use ferrib::mad::MadPort;
use ferrib::verbs::runtime::cancellation_point;
use ferrib::wire::packet::LinkLayer;
use ferrib_perf::{Client, MAX_SIZE, Server, Test};
pub use measurement::Measurement;

use crate::common::{Context, DeviceArgs, PortName, Result, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Answer measurements, one at a time; prints `ready PEER`
    Serve(DeviceArgs),
    /// Half the round trip of a send
    SendLat(Run),
    /// Half the round trip of an RDMA write
    WriteLat(Run),
    /// The time of an RDMA read
    ReadLat(Run),
    /// A stream of sends
    SendRate(Run),
    /// A stream of RDMA writes
    WriteBw(Run),
    /// A stream of RDMA reads
    ReadBw(Run),
}

#[derive(Debug, clap::Args)]
struct Run {
    #[command(flatten)]
    device: DeviceArgs,

    /// The port of `ferrib perf serve`: what that printed, or any LID, GUID, GID or IP address of it
    #[arg(long)]
    peer: PortName,

    /// The size of each message [default: 8, and 1MiB for write-bw and read-bw]
    #[arg(long, value_name = "BYTES", value_parser = message_size)]
    size: Option<u64>,

    /// How long to measure
    #[arg(long, default_value = "2", value_parser = units::seconds)]
    seconds: Duration,
}

fn message_size(text: &str) -> Result<u64, String> {
    let size = Some(units::size(text)?).filter(|size| (1..=MAX_SIZE as u64).contains(size));
    size.ok_or_else(|| format!("a message has 1 to {MAX_SIZE} bytes"))
}

impl Args {
    pub fn serves(&self) -> bool {
        matches!(self.command, Command::Serve(_))
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    match args.command {
        Command::Serve(device) => serve(&device, context),
        Command::SendLat(run) => run.measure(Test::SendLatency, context),
        Command::WriteLat(run) => run.measure(Test::WriteLatency, context),
        Command::ReadLat(run) => run.measure(Test::ReadLatency, context),
        Command::SendRate(run) => run.measure(Test::SendRate, context),
        Command::WriteBw(run) => run.measure(Test::WriteBandwidth, context),
        Command::ReadBw(run) => run.measure(Test::ReadBandwidth, context),
    }
}

fn serve(device: &DeviceArgs, context: &Context) -> Result {
    let port = device.open_active(context)?;
    let server = Server::bind(&port)?;
    let stop = context.stop()?;
    let gid = port.gid(0)?;
    match port.link_layer() {
        LinkLayer::InfiniBand => context.print(format_args!("ready {gid}"))?,
        LinkLayer::Ethernet => context.print(format_args!("ready {}", gid.to_ip()))?,
    }
    server.run(&|| stop.is_requested())
}

impl Run {
    fn measure(&self, test: Test, context: &Context) -> Result {
        let is_bulk = matches!(test, Test::WriteBandwidth | Test::ReadBandwidth);
        let size = self.size.unwrap_or(if is_bulk { 1 << 20 } else { 8 });
        let port = self.device.open_active(context)?;
        let peer = self.peer.gid(&MadPort::open(&port)?)?;
        let mut client = Client::connect(&port, peer, test, size.try_into()?)?;
        // Caches and rings fill, and the server starts to poll.
        client.run((self.seconds / 10).min(Duration::from_millis(100)), &mut |_| {
            cancellation_point()
        })?;
        let mut measurement = Measurement::new(size)?;
        let totals = client.run(self.seconds, &mut |latency| measurement.record(latency))?;
        client.close();
        measurement.report(totals.operations, totals.elapsed, context)
    }
}
