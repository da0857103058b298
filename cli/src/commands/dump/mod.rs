//! `ferrib dump`: a line for each packet of a capture file or a running fabric.

mod file;
mod frame;
#[cfg(test)]
mod fuzz;
mod ip;
mod mad;
mod payload;
mod report;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::verbs::runtime::Runtime;
use ferrib::wire::packet::LinkLayer;
use ferrib_sim::fabric::Tap;
use pcap_file::DataLink;

use crate::frame::{Context, Result, device};
use file::Record;
use payload::Payloads;
use report::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A pcap or pcapng file; `-` is standard input
    #[arg(required_unless_present = "fabric", conflicts_with = "fabric")]
    file: Option<PathBuf>,

    /// Listen to this running fabric until stopped
    #[arg(long, value_name = "NAME", value_parser = device::fabric_name)]
    fabric: Option<String>,

    /// Stop after this many packets
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

pub fn run(args: Args, context: &Context) -> Result {
    let mut printer = Printer {
        out: BufWriter::new(&context.stdout),
        json: context.json,
        limit: args.count,
        shown: 0,
        start: None,
        payloads: Payloads::default(),
    };
    let outcome = match (&args.file, &args.fabric) {
        (Some(path), _) => from_file(path, &mut printer, context),
        (None, fabric) => from_fabric(fabric.as_deref().unwrap_or_default(), &mut printer, context),
    };
    printer.out.flush()?;
    outcome
}

fn from_file(path: &Path, printer: &mut Printer<'_>, context: &Context) -> Result {
    let input = if path == Path::new("-") { context.stdin.try_clone() } else { File::open(path) };
    let input = input.map_err(|error| format!("cannot open {}: {error}", path.display()))?;
    match file::read(input, |record| printer.show(&record)) {
        Ok(flow) => Ok(flow.break_value().transpose().map(drop)?),
        // A capture that is still being written, or whose writer was killed, ends so.
        Err(error @ file::FileError::CutOff) => {
            printer.out.flush()?;
            context.note(format_args!("warning: {} is cut off: {error}", path.display()));
            Ok(())
        }
        Err(error) => Err(format!("cannot read {}: {error}", path.display()).into()),
    }
}

fn from_fabric(name: &str, printer: &mut Printer<'_>, context: &Context) -> Result {
    let (stop, runtime) = (context.stop()?, Runtime::system());
    let mut tap = Tap::open(name)?;
    let link = match tap.layer() {
        LinkLayer::InfiniBand => DataLink::INFINIBAND,
        LinkLayer::Ethernet => DataLink::ETHERNET,
    };
    // Not on standard output, which holds only packets.
    context.note(format_args!("ready: listening to fabric {name}"));
    let mut skipped = 0;
    while !stop.is_requested() && !tap.has_ended() {
        let Some(packet) = tap.receive()? else {
            printer.out.flush()?;
            runtime.wait(&[tap.as_fd(), stop.as_fd()], runtime.deadline(Duration::MAX));
            continue;
        };
        if tap.skipped() > skipped {
            let missed = tap.skipped() - std::mem::replace(&mut skipped, tap.skipped());
            context.note(format_args!("warning: fell behind, and missed {missed} packets"));
        }
        let record = Record { time: packet.time(), link, bytes: packet.bytes(), snapped: false };
        if let ControlFlow::Break(outcome) = printer.show(&record) {
            return Ok(outcome?);
        }
    }
    if tap.has_ended() {
        context.note(format_args!("fabric {name} has stopped"));
    }
    Ok(())
}

struct Printer<'a> {
    out: BufWriter<&'a File>,
    json: bool,
    limit: Option<u64>,
    shown: u64,
    /// The time of the first packet.
    start: Option<Duration>,
    payloads: Payloads,
}

impl Printer<'_> {
    /// Prints a packet, and breaks off if it is the last that is wanted or can be written.
    fn show(&mut self, record: &Record<'_>) -> ControlFlow<io::Result<()>> {
        self.shown += 1;
        let start = *self.start.get_or_insert(record.time);
        let elapsed = record.time.saturating_sub(start).as_secs_f64();
        let mut report = Report::default();
        report.say(format_args!("{:5} {elapsed:11.6}", self.shown));
        report.field("number", self.shown).field("time", elapsed);
        frame::decode(record, &mut self.payloads, &mut report);

        let written = match self.json {
            true => writeln!(self.out, "{}", report.into_json()),
            false => writeln!(self.out, "{}", report.into_line()),
        };
        let more = written.is_ok() && self.limit != Some(self.shown);
        if more { ControlFlow::Continue(()) } else { ControlFlow::Break(written) }
    }
}
