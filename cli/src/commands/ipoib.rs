//! `ferrib ipoib`: a network interface on the fabric.

use std::io::Write;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::ipoib::{Interface, InterfaceBuilder, Network, Status};
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::PKey;
use ferrib_sim::fabric::run_directory;
use serde_json::{Value, json};

use crate::frame::{Context, DeviceArgs, Result, SocketFile, socket, units};

/// Each running interface gives its report to whoever connects to a socket with this extension.
const SOCKET_EXTENSION: &str = "ipoib";
/// The usual wait for a join is shorter than this, and nobody needs to hear of it.
const QUIET_WAIT: Duration = Duration::from_millis(500);
/// How long an interface has to give its report.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,

    /// The name of the interface to create
    #[arg(long, value_name = "NAME", value_parser = interface_name)]
    ifname: String,

    /// An address of the interface; may be repeated
    #[arg(long, required = true, value_name = "ADDR/PREFIX")]
    addr: Vec<Network>,

    /// The router to other networks; one for each IP version
    #[arg(long, value_name = "ADDR")]
    gateway: Vec<IpAddr>,

    /// How unicast packets are sent
    #[arg(long, value_enum, default_value = "datagram")]
    mode: Mode,

    /// The partition. By default, the first that the port is in
    #[arg(long, value_name = "P", value_parser = units::partition)]
    pkey: Option<PKey>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Mode {
    Datagram,
    Connected,
}

fn interface_name(text: &str) -> Result<String, &'static str> {
    let allowed = |it: char| it.is_ascii_graphic() && !"/:%".contains(it);
    let valid = (1..libc::IFNAMSIZ).contains(&text.len()) && text.chars().all(allowed);
    valid.then(|| text.to_owned()).ok_or("use 1 to 15 characters, and no space, `/`, `:` or `%`")
}

pub fn run(args: Args, context: &Context) -> Result {
    let (port, stop) = (context.open(&args.device.device)?, context.stop()?);
    let interface = describe(&args, Interface::builder(&port)).start_tun(&args.ifname)?;
    let (_file, listener) = SocketFile::listen(&socket_path()?)?;
    listener.set_nonblocking(true)?;
    let report = || report(&args, &interface);

    let runtime = Runtime::system();
    let (quiet_until, give_up) = (runtime.deadline(QUIET_WAIT), runtime.deadline(args.device.wait));
    let (mut ready, mut shown) = (false, None);
    while !stop.wait(Duration::ZERO) {
        let (status, now) = (interface.status(), runtime.now());
        let port_is_late = !ready && now >= give_up && matches!(status, Status::WaitingForPort(_));
        if status.is_final() || port_is_late {
            return Err(format!("{} on {port}: {status}", args.ifname).into());
        } else if !ready && matches!(status, Status::Up { .. }) {
            context.print(format_args!("ready {}: {status}", args.ifname))?;
            (ready, shown) = (true, Some(status));
        } else if (ready || now >= quiet_until) && shown.as_ref() != Some(&status) {
            context.note(format_args!("{}: {status}", args.ifname));
            shown = Some(status);
        }
        while let Ok((mut reader, _)) = listener.accept() {
            // A reader that has left misses nothing.
            drop(reader.write_all(report().to_string().as_bytes()));
        }
        let next = [quiet_until, give_up].into_iter().filter(|&at| !ready && at > now).min();
        let descriptors = [stop.as_fd(), interface.as_fd(), listener.as_fd()];
        runtime.wait(&descriptors, next.unwrap_or(runtime.deadline(Duration::MAX)));
    }
    let counters = interface.stop();
    context.report(format_args!("{}: {counters}", args.ifname), &counts(&counters))
}

fn describe(args: &Args, builder: InterfaceBuilder) -> InterfaceBuilder {
    let builder = args.addr.iter().copied().fold(builder, InterfaceBuilder::address);
    let builder = args.gateway.iter().copied().fold(builder, InterfaceBuilder::gateway);
    args.pkey.into_iter().fold(builder, InterfaceBuilder::pkey).mode(match args.mode {
        Mode::Datagram => ferrib::ipoib::Mode::Datagram,
        Mode::Connected => ferrib::ipoib::Mode::Connected,
    })
}

/// Interfaces in different namespaces may share a name, and one process may run several.
fn socket_path() -> Result<PathBuf> {
    Ok(run_directory()?.join(format!("{:016x}.{SOCKET_EXTENSION}", Runtime::system().random())))
}

fn report(args: &Args, interface: &Interface) -> Value {
    let counters = interface.counters();
    json!({
        "device": args.device.device.adapter(),
        "name": args.ifname,
        "summary": counters.to_string(),
        "counters": counts(&counters),
    })
}

fn counts(counters: &ferrib::ipoib::Counters) -> Value {
    let drops = counters.drops().map(|(reason, count)| (reason.name().to_owned(), count.into()));
    json!({
        "accepted": counters.accepted,
        "completed": counters.completed,
        "failed": counters.failed,
        "dropped": Value::Object(drops.collect()),
        "pending": counters.pending(),
        "received": counters.received,
        "receive_errors": counters.receive_errors,
    })
}

/// The reports of this user's interfaces on `device`, by name.
pub fn running_on(device: &DeviceName) -> Vec<Value> {
    let entries = run_directory().ok().and_then(|directory| directory.read_dir().ok());
    let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
    let ask = |path: PathBuf| {
        let stream = match socket::connect(&path, PATIENCE) {
            // An interface that was killed has left it behind.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                return std::fs::remove_file(path).ok().and(None);
            }
            stream => stream.ok()?,
        };
        stream.set_read_timeout(Some(PATIENCE)).ok()?;
        serde_json::from_reader::<_, Value>(std::io::BufReader::new(stream)).ok()
    };
    let sockets = paths.filter(|path| path.extension().is_some_and(|it| it == SOCKET_EXTENSION));
    let mut reports: Vec<_> =
        sockets.filter_map(ask).filter(|it| it["device"] == device.adapter()).collect();
    reports.sort_by_key(|report| report["name"].to_string());
    reports
}
