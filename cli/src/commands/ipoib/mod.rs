//! `ferrib ipoib`: a network interface on the fabric.

mod reports;

use std::io::Write;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use ferrib::ipoib::{Interface, InterfaceBuilder, Network, Status};
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::PKey;

pub use self::reports::running_on;
use self::reports::{counts, report, socket_path};
use crate::common::{Context, DeviceArgs, Result, SocketFile, units};

/// Joining and probing usually take less than this, and nobody needs to hear of them.
const QUIET_WAIT: Duration = Duration::from_millis(800);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,

    /// The name of the interface to create
    #[arg(long, value_name = "NAME", value_parser = interface_name)]
    ifname: String,

    /// An address of the interface, or `dhcp` to lease one; may be repeated
    #[arg(long, required = true, value_name = "ADDR/PREFIX", value_parser = address)]
    addr: Vec<Address>,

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

#[derive(Clone, Copy, Debug)]
enum Address {
    Fixed(Network),
    Dhcp,
}

fn address(text: &str) -> Result<Address, String> {
    if text.eq_ignore_ascii_case("dhcp") {
        return Ok(Address::Dhcp);
    }
    let hint = if text.contains('/') { "" } else { ", nor `dhcp`" };
    text.parse().map(Address::Fixed).map_err(|error| format!("{error}{hint}"))
}

fn interface_name(text: &str) -> Result<String, &'static str> {
    let allowed = |it: char| it.is_ascii_graphic() && !"/:%".contains(it);
    let valid = (1..libc::IFNAMSIZ).contains(&text.len()) && text.chars().all(allowed);
    valid.then(|| text.to_owned()).ok_or("use 1 to 15 characters, and no space, `/`, `:` or `%`")
}

pub fn run(args: Args, context: &Context) -> Result {
    let port = context.open(&args.device.device)?;
    let stop = context.stop()?;
    let interface = describe(&args, Interface::builder(&port)).start_tun(&args.ifname)?;
    let (_file, listener) = SocketFile::listen(&socket_path()?)?;
    listener.set_nonblocking(true)?;
    let report = || report(&args, &interface);

    let runtime = Runtime::system();
    let quiet_until = runtime.deadline(QUIET_WAIT);
    let give_up = runtime.deadline(args.device.wait);
    let mut ready = false;
    let mut shown = None;
    let mut shown_lease = None;
    while !stop.wait(Duration::ZERO) {
        let status = interface.status();
        let lease = interface.lease();
        if let Some(lease) = lease.filter(|_| lease != shown_lease) {
            context.note(format_args!("{}: leased {lease}", args.ifname));
        }
        shown_lease = lease;
        let now = runtime.now();
        let port_is_late = !ready && now >= give_up && matches!(status, Status::WaitingForPort(_));
        if status.is_final() || port_is_late {
            return Err(format!("{} on {port}: {status}", args.ifname).into());
        } else if !ready && matches!(status, Status::Up { .. }) {
            context.print(format_args!("ready {}: {status}", args.ifname))?;
            crate::systemd::notify_ready();
            ready = true;
            shown = Some(status);
        } else if (ready || now >= quiet_until) && shown.as_ref() != Some(&status) {
            context.note(format_args!("{}: {status}{}", args.ifname, other_pkeys(&status, &port)));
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

/// What the port has, in case the P_Key that is waited for was mistyped.
fn other_pkeys(status: &Status, port: &Port) -> String {
    let Status::WaitingForPKey(Some(_)) = status else { return String::new() };
    let pkeys = port.pkeys().unwrap_or_default().into_iter().filter(|pkey| pkey.partition() != 0);
    let list = pkeys.map(|pkey| pkey.to_string()).collect::<Vec<_>>().join(", ");
    if list.is_empty() { list } else { format!(". It has {list}") }
}

fn describe(args: &Args, builder: InterfaceBuilder) -> InterfaceBuilder {
    let builder = args.addr.iter().fold(builder, |builder, address| match *address {
        Address::Fixed(network) => builder.address(network),
        Address::Dhcp => builder.dhcp(),
    });
    let builder = args.gateway.iter().copied().fold(builder, InterfaceBuilder::gateway);
    args.pkey.into_iter().fold(builder, InterfaceBuilder::pkey).mode(match args.mode {
        Mode::Datagram => ferrib::ipoib::Mode::Datagram,
        Mode::Connected => ferrib::ipoib::Mode::Connected,
    })
}
