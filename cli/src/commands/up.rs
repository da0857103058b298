//! `ferrib up`: holds adapters, so that any number of processes can use each at once.

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::{DeviceNameExt, opener};
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Runtime;
use ferrib_host::Owner;

use crate::common::{Context, Result, SocketFile, device, misuse, resources, socket};

/// How long the clients have to stop in order.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE); may be repeated
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE", required = true)]
    #[arg(value_parser = device::name)]
    device: Vec<DeviceName>,
}

pub fn run(args: Args, context: &Context) -> Result {
    // For the adapters' threads, on which `srp nbd` depends. That command warns if this fails.
    _ = rustix::process::configure_io_flusher_behavior(true);
    resources::raise_file_limit();
    let mut sockets = Vec::new();
    let mut held = BTreeMap::<String, (UnixListener, Vec<Port>)>::new();
    for name in &args.device {
        if matches!(name.software(), Some((_, None))) {
            let cure = format!("call it {}/NODE", name.adapter());
            return Err(misuse(format!("no other command could name {name}; {cure}")));
        }
        if let Some((_, ports)) = held.get_mut(&name.adapter()) {
            ports.push(context.open_by(|| name.port_of(ports[0].device()))?);
            continue;
        }
        // Before the adapter is opened, so that a client started meanwhile waits for it.
        let (socket, listener) =
            SocketFile::listen(&socket::run_directory()?.join(name.socket_name()))
                .map_err(|error| format!("cannot hold {}: {error}", name.adapter()))?;
        sockets.push(socket);
        held.insert(name.adapter(), (listener, vec![context.open_by(|| name.own())?]));
    }
    let names = Vec::from_iter(held.keys().cloned()).join(" ");
    let ports = Vec::from_iter(held.values().flat_map(|(_, ports)| ports.clone()));
    let owners =
        held.into_values().map(|(socket, ports)| Owner::start(&ports, socket, opener(&ports)));
    let mut owners = owners.collect::<Result<Vec<_>, _>>()?;

    let stop = context.stop()?;
    context.print(format_args!("ready {names}"))?;
    crate::systemd::notify_ready();
    let served = stop.wait_while_well(|| ports.iter().try_for_each(|port| port.device().check()));
    drop(sockets);
    owners.iter_mut().for_each(Owner::ask_to_leave);
    let deadline = Runtime::system().deadline(STOP_TIMEOUT);
    let left: usize = owners.iter().map(|owner| owner.wait_for_clients(deadline)).sum();
    served?;
    match left {
        0 => Ok(()),
        _ => Err(format!("{left} commands did not stop within {STOP_TIMEOUT:?}").into()),
    }
}
