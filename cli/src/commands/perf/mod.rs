//! `ferrib perf`: latency and throughput of verbs between two ports.

mod measurement;

use std::net::IpAddr;
use std::time::Duration;

use ferrib::perf::{Client, MAX_SIZE, Server, Test};
use ferrib::wire::Gid;
use ferrib::wire::packet::LinkLayer;
pub use measurement::Measurement;

use crate::frame::{Context, DeviceArgs, Result, units};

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
}

#[derive(Debug, clap::Args)]
struct Run {
    #[command(flatten)]
    device: DeviceArgs,

    /// The GID or IP address that `ferrib perf serve` printed
    #[arg(long, value_parser = peer)]
    peer: Gid,

    /// The size of each message [default: 8, and 1MiB for write-bw]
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

fn peer(text: &str) -> Result<Gid> {
    Ok(text.trim().parse::<IpAddr>().map(Gid::from).or_else(|_| text.parse())?)
}

pub fn run(args: Args, context: &Context) -> Result {
    match args.command {
        Command::Serve(device) => serve(&device, context),
        Command::SendLat(run) => run.measure(Test::SendLatency, context),
        Command::WriteLat(run) => run.measure(Test::WriteLatency, context),
        Command::ReadLat(run) => run.measure(Test::ReadLatency, context),
        Command::SendRate(run) => run.measure(Test::SendRate, context),
        Command::WriteBw(run) => run.measure(Test::WriteBandwidth, context),
    }
}

fn serve(device: &DeviceArgs, context: &Context) -> Result {
    let port = device.open_active(context)?;
    let (server, stop, gid) = (Server::bind(&port)?, context.stop()?, port.gid(0)?);
    match port.link_layer() {
        LinkLayer::InfiniBand => context.print(format_args!("ready {gid}"))?,
        LinkLayer::Ethernet => context.print(format_args!("ready {}", gid.to_ip()))?,
    }
    server.run(&|| stop.is_requested())
}

impl Run {
    fn measure(&self, test: Test, context: &Context) -> Result {
        let size = self.size.unwrap_or(if test == Test::WriteBandwidth { 1 << 20 } else { 8 });
        let port = self.device.open_active(context)?;
        let mut client = Client::connect(&port, self.peer, test, size.try_into()?)?;
        // Caches and rings fill, and the server starts to poll.
        client.run((self.seconds / 10).min(Duration::from_millis(100)), &mut |_| {})?;
        let mut measurement = Measurement::new(size)?;
        let totals = client.run(self.seconds, &mut |latency| measurement.record(latency))?;
        client.close();
        measurement.report(totals.operations, totals.elapsed, context)
    }
}
