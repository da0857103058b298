//! `ferrib up`: holds adapters, so that several commands can use each at once.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::mad::MadPort;
use ferrib::mad::ping::Responder;
use ferrib::verbs::runtime::{Runtime, Signal};

use crate::common::holder::{self, Job};
use crate::common::{Context, Held, Result, SocketFile, Stop, device, misuse, resources};

/// The most commands at once. Later ones are turned away.
const MAX_JOBS: usize = 128;
/// How often the adapters are checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the commands have to stop in order.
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
    let mut held = Held::new();
    let mut sockets = Vec::new();
    let mut listeners = Vec::new();
    let mut responders = Vec::new();
    for name in &args.device {
        if matches!(name.software(), Some((_, None))) {
            let cure = format!("call it {}/NODE", name.adapter());
            return Err(misuse(format!("no other command could name {name}; {cure}")));
        }
        if !held.contains_key(&name.adapter()) {
            // Before the adapter is opened, so that a command started meanwhile waits for it.
            let (socket, listener) = SocketFile::listen(&holder::socket_path(name)?)
                .map_err(|error| format!("cannot hold {}: {error}", name.adapter()))?;
            listener.set_nonblocking(true)?;
            sockets.push(socket);
            listeners.push(listener);
        }
        let port = match held.get(&name.adapter()) {
            Some(device) => name.port_of(device)?,
            None => context.open(name)?,
        };
        held.insert(name.adapter(), port.device().clone());
        responders.push((Responder::start(&MadPort::open(&port)?)?, port));
    }
    let stopping = Arc::new(Signal::new()?);
    let stop = context.stop()?;
    context.print(format_args!("ready {}", Vec::from_iter(held.keys().cloned()).join(" ")))?;
    crate::systemd::notify_ready();

    let mut jobs = Vec::new();
    let served = serve(&listeners, &held, &mut jobs, &stopping, stop);
    drop((sockets, listeners));
    stopping.raise();
    let stopped = wait_for_all(jobs);
    served.and(stopped)
}

/// Until it is told to stop, or an adapter fails.
fn serve(
    listeners: &[UnixListener],
    held: &Held,
    jobs: &mut Vec<Job>,
    stopping: &Arc<Signal>,
    stop: &Stop,
) -> Result {
    let runtime = Runtime::system();
    while !stop.is_requested() {
        held.values().try_for_each(|device| device.check())?;
        let watched = Vec::from_iter(listeners.iter().map(AsFd::as_fd).chain([stop.as_fd()]));
        runtime.wait(&watched, runtime.deadline(CHECK_INTERVAL));
        jobs.retain(Job::is_running);
        for (socket, _) in listeners.iter().flat_map(UnixListener::accept) {
            if jobs.len() >= MAX_JOBS {
                holder::refuse(socket, &format!("it runs {MAX_JOBS} commands already; stop one"));
                continue;
            }
            match Job::start(socket, held.clone(), stopping, jobs) {
                Ok(job) => jobs.push(job),
                Err(error) => tracing::warn!("cannot start a command: {error}"),
            }
        }
    }
    Ok(())
}

fn wait_for_all(mut jobs: Vec<Job>) -> Result {
    let runtime = Runtime::system();
    let deadline = runtime.deadline(STOP_TIMEOUT);
    while runtime.now() < deadline {
        jobs.retain(Job::is_running);
        if jobs.is_empty() {
            return Ok(());
        }
        runtime.sleep(Duration::from_millis(20));
    }
    Err(format!("{} commands did not stop within {STOP_TIMEOUT:?}", jobs.len()).into())
}
