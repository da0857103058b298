//! `ferrib ping`: pings a port over QP1, or answers pings.

use std::time::{Duration, Instant};

use ferrib::mad::ping::{self, Responder};
use ferrib::mad::{Address, Error, MadPort};
use ferrib::wire::mad::Status;
use serde_json::json;

use crate::frame::{Context, DeviceArgs, PortName, Result, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,

    /// Answer `ferrib ping`, ibping and ibsysstat until stopped
    #[arg(long, conflicts_with_all = ["peer", "count"])]
    serve: bool,

    /// Stop after this many pings, rather than when interrupted
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// The time between pings
    #[arg(short, long, default_value = "1", value_name = "SECONDS", value_parser = units::seconds)]
    interval: Duration,

    /// How long each ping waits for its answer
    #[arg(long, default_value = "4", value_name = "SECONDS", value_parser = units::timeout)]
    timeout: Duration,

    /// A LID, a port GUID, a GID or an IP address
    #[arg(required_unless_present = "serve")]
    peer: Option<PortName>,
}

pub fn run(args: Args, context: &Context) -> Result {
    let port = MadPort::open(&args.device.open_active(context)?)?;
    match &args.peer {
        Some(peer) => send(&args, &port, &peer.address(&port)?, context),
        None => serve(&port, context),
    }
}

fn serve(port: &MadPort, context: &Context) -> Result {
    let (_responder, stop) = (Responder::start(port)?, context.stop()?);
    context.print(format_args!("ready {}", port.port().gid(0)?))?;
    Ok(stop.wait_while_well(|| port.port().device().check())?)
}

#[derive(Default)]
struct Tally {
    sent: u64,
    received: u64,
    total: Duration,
    shortest: Option<Duration>,
    longest: Option<Duration>,
    host: Option<String>,
}

impl Tally {
    fn add(&mut self, host: String, time: Duration) {
        (self.received, self.total, self.host) = (self.received + 1, self.total + time, Some(host));
        self.shortest = Some(self.shortest.unwrap_or(time).min(time));
        self.longest = self.longest.max(Some(time));
    }

    fn report(&self, context: &Context) -> Result {
        let Self { sent, received, host, .. } = self;
        let mean = (*received > 0).then(|| self.total.div_f64(*received as f64));
        let mut text = format!("{sent} sent, {received} answered");
        if let (Some(min), Some(mean), Some(max)) = (self.shortest, mean, self.longest) {
            text += &format!("; round trip min {min:.1?}, mean {mean:.1?}, max {max:.1?}");
        }
        let [min, mean, max] =
            [self.shortest, mean, self.longest].map(|it| it.map(|it| it.as_nanos() as u64));
        let json = json!({
            "sent": sent, "received": received, "host": host,
            "min_ns": min, "mean_ns": mean, "max_ns": max,
        });
        context.report(text, &json)
    }
}

fn send(args: &Args, port: &MadPort, to: &Address, context: &Context) -> Result {
    let (stop, mut tally, mut failure) = (context.stop()?, Tally::default(), None);
    loop {
        let start = Instant::now();
        let outcome = ping::ping(port, to, args.timeout).wait();
        let time = start.elapsed();
        tally.sent += 1;
        let line = match outcome {
            Ok(host) => {
                let line = format!("answer from {host} ({to}) in {time:.1?}");
                tally.add(host, time);
                line
            }
            Err(error) if error.status() == Some(Status::UNSUPPORTED) => {
                let cure = "Start `ferrib ping --serve` or `ibping -S` there";
                return Err(format!("{to} is up, but nothing there answers pings. {cure}").into());
            }
            Err(
                error @ (Error::NoAnswer { .. }
                | Error::PortDown { .. }
                | Error::NoSubnetManager { .. }),
            ) => failure.insert(error).to_string(),
            Err(error) => return Err(error.into()),
        };
        if !context.json {
            context.print(line)?;
        }
        if Some(tally.sent) == args.count || stop.wait(args.interval.saturating_sub(time)) {
            break;
        }
    }
    tally.report(context)?;
    failure.filter(|_| tally.received == 0).map_or(Ok(()), |error| Err(error.into()))
}
