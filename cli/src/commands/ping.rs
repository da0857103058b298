//! `ferrib ping`: pings a port over QP1, or answers pings.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib::mad::ping::{self, Responder};
use ferrib::mad::{Address, Error, MadPort};
use ferrib::verbs::runtime::{Runtime, Signal};
use ferrib::wire::mad::Status;
use serde_json::json;

use crate::common::{Context, DeviceArgs, PortName, Result, Stop, units};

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

    /// A LID, a GUID, a GID or an IP address
    #[arg(required_unless_present = "serve")]
    peer: Option<PortName>,
}

impl Args {
    pub fn serves(&self) -> bool {
        self.serve
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    let port = MadPort::open(&args.device.open_active(context)?)?;
    match &args.peer {
        Some(peer) => send(&args, &port, &peer.address(&port)?, context),
        None => serve(&port, context),
    }
}

fn serve(port: &MadPort, context: &Context) -> Result {
    let _responder = Responder::start(port)?;
    let stop = context.stop()?;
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
        self.received += 1;
        self.total += time;
        self.host = Some(host);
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
    let stop = context.stop()?;
    let mut tally = Tally::default();
    let mut failure = None;
    tracing::info!("pinging {to}");
    loop {
        let start = Instant::now();
        tally.sent += 1;
        let Some(outcome) = ping_once(port, to, args.timeout, stop)? else { break };
        let time = start.elapsed();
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
    match failure {
        _ if tally.received > 0 => Ok(()),
        Some(error) => Err(error.into()),
        None => Err(format!("interrupted before {to} answered").into()),
    }
}

/// The answer, or why there is none; `None` if the request to stop comes first.
fn ping_once(
    port: &MadPort,
    to: &Address,
    timeout: Duration,
    stop: &Stop,
) -> Result<Option<Result<String, Error>>> {
    let runtime = Runtime::system();
    let ended = Arc::new(Signal::new()?);
    let mut pending = ping::ping(port, to, timeout);
    pending.notify(&ended);
    runtime.wait(&[ended.as_fd(), stop.as_fd()], runtime.deadline(timeout));
    Ok(pending.poll().or_else(|| (!stop.is_requested()).then(|| pending.wait())))
}
