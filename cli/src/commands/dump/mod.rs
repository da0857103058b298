//! `ferrib dump`: a line for each packet of a capture file or a running fabric.

mod compression;
mod file;
mod frame;
#[cfg(test)]
mod fuzz;
mod ip;
mod iser;
mod link;
mod mad;
mod nvme;
mod payload;
mod pcapng;
mod report;
mod rpc;
mod tunnel;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::verbs::runtime::Runtime;
use ferrib::wire::packet::LinkLayer;
use ferrib_sim::internal::Tap;

use crate::common::{Context, Result, Stream, device};
use file::Record;
use frame::Miss;
use payload::Payloads;
use report::Report;

/// How many different reasons for not understanding a packet are counted.
const MAX_MISSES: usize = 64;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A pcap, pcapng, ERF or snoop file, compressed or not; `-` is standard input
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
        elapsed: 0.0,
        understood: false,
        misses: BTreeMap::new(),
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
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
    let input = if is_stdin { context.stdin.try_clone() } else { File::open(path) };
    let input = input.map_err(|error| format!("cannot open {name}: {error}"))?;
    // A pipe may be slow to bring the next packet.
    let is_live = !input.metadata().is_ok_and(|it| it.is_file());
    let outcome = file::read(input, |record| {
        printer.show(&record)?;
        match if is_live { printer.out.flush() } else { Ok(()) } {
            Ok(()) => ControlFlow::Continue(()),
            failure => ControlFlow::Break(failure),
        }
    });
    printer.out.flush()?;
    match outcome {
        Ok(ControlFlow::Break(written)) => written?,
        Ok(ControlFlow::Continue(())) => {}
        Err(error @ file::FileError::CutOff) => {
            let causes = "It may still be being written, or its writer was killed";
            return Err(format!("{name} is cut off: {error}. {causes}").into());
        }
        Err(error) => return Err(format!("cannot read {name}: {error}").into()),
    }
    if let Some(why) = printer.why_nothing_was_understood() {
        context.note(format_args!("warning: {name} {why}"));
    }
    Ok(())
}

fn from_fabric(name: &str, printer: &mut Printer<'_>, context: &Context) -> Result {
    // This can block, so it comes while a signal still ends the process.
    let mut tap = Tap::open(name)?;
    let stop = context.stop()?;
    let runtime = Runtime::system();
    let link = match tap.layer() {
        LinkLayer::InfiniBand => link::INFINIBAND,
        LinkLayer::Ethernet => link::ETHERNET,
    };
    // Not on standard output, which holds only packets.
    context.note(format_args!("ready: listening to fabric {name}"));
    let mut skipped = 0;
    while !stop.is_requested() {
        let packet = tap.receive()?;
        if tap.skipped() > skipped {
            let missed = tap.skipped() - std::mem::replace(&mut skipped, tap.skipped());
            context.note(format_args!("warning: fell behind, and missed {missed} packets"));
        }
        if tap.has_ended() {
            context.note(format_args!("fabric {name} has stopped"));
            break;
        }
        let Some(packet) = packet else {
            printer.out.flush()?;
            runtime.wait(&[tap.as_fd(), stop.as_fd()], runtime.deadline(Duration::MAX));
            continue;
        };
        let time = packet.time();
        let bytes = packet.bytes();
        let record = Record { time: Some(time), link, bytes, original_len: bytes.len() };
        if let ControlFlow::Break(written) = printer.show(&record) {
            written?;
            break;
        }
    }
    if skipped > 0 {
        let cure = "`ferrib fabric --capture FILE` misses none";
        return Err(format!("the output lacks {skipped} packets; {cure}").into());
    }
    Ok(())
}

struct Printer<'a> {
    out: BufWriter<&'a Stream>,
    json: bool,
    limit: Option<u64>,
    shown: u64,
    /// The time of the first packet that has one.
    start: Option<Duration>,
    /// The seconds from then to the last such packet. A merged capture can go back in time.
    elapsed: f64,
    understood: bool,
    misses: BTreeMap<Miss, u64>,
    payloads: Payloads,
}

impl Printer<'_> {
    /// Prints a packet, and breaks off if it is the last that is wanted or can be written.
    fn show(&mut self, record: &Record<'_>) -> ControlFlow<io::Result<()>> {
        self.shown += 1;
        if let Some(time) = record.time {
            let start = *self.start.get_or_insert(time);
            let distance = time.abs_diff(start).as_secs_f64();
            self.elapsed = if time < start { -distance } else { distance };
        }
        let mut report = Report::default();
        report.say(format_args!("{:5} {:11.6}", self.shown, self.elapsed));
        report.field("number", self.shown).field("time", self.elapsed);
        match frame::decode(record, &mut self.payloads, &mut report) {
            Ok(()) => self.understood = true,
            Err(miss) if self.misses.len() < MAX_MISSES => {
                *self.misses.entry(miss).or_default() += 1
            }
            Err(_) => {}
        }

        let written = match self.json {
            true => writeln!(self.out, "{}", report.into_json()),
            false => writeln!(self.out, "{}", report.into_line()),
        };
        let more = written.is_ok() && self.limit != Some(self.shown);
        if more { ControlFlow::Continue(()) } else { ControlFlow::Break(written) }
    }

    /// Ends a sentence that starts with the file's name.
    fn why_nothing_was_understood(&self) -> Option<String> {
        if self.understood || self.limit == Some(self.shown) {
            return None;
        }
        let why = match self.misses.iter().max_by_key(|(_, count)| **count) {
            None => return Some("holds no packets".to_owned()),
            Some((Miss::Foreign, _)) => {
                "its packets belong to other protocols. An adapter's RDMA traffic bypasses its \
                 network interface, so capture on the RDMA device (`tcpdump -i mlx5_0`, or ibdump) \
                 or on a switch's mirror port"
            }
            Some((Miss::Snapped, _)) => {
                "the capture kept too little of each packet. Raise its snapshot length (`tcpdump -s`)"
            }
            Some((Miss::Unreadable(problem), _)) => problem,
        };
        Some(format!("shows no InfiniBand, RoCE or IPoIB: {why}"))
    }
}
