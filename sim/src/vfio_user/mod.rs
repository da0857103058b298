//! The software ConnectX as a virtual machine's PCI device, over QEMU's vfio-user protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `message` | The formats |
//! | `connection` | Whole messages and their descriptors, from a socket that never blocks |
//! | `device` | What each request does to the model |

mod connection;
mod device;
mod message;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use ferrib_runtime::{Task, Watch, earliest};

use crate::fabric::Link;
use crate::model::Model;
use connection::Connection;
use device::Device;

/// The most requests between two steps of the model.
const BATCH: usize = 64;
/// How soon a model with work left over is stepped again.
const TICK: Duration = Duration::from_millis(1);

/// Serves one client at a time. When it leaves, the adapter is reset for the next.
///
/// The client shares its memory by descriptor, sealed against shrinking.
pub struct Server {
    listener: UnixListener,
    client: Option<Connection>,
    device: Device,
}

impl Server {
    /// A server that is ready to be spawned.
    pub fn new(model: Model, listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, client: None, device: Device::new(model) })
    }

    fn accept(&mut self) {
        let Ok((socket, _)) = self.listener.accept() else { return };
        if self.client.is_some() {
            tracing::warn!("turning a second vfio-user client away: the adapter is in use");
        } else {
            self.client = Some(Connection::new(socket));
        }
    }

    fn serve(&mut self) -> io::Result<()> {
        let Some(client) = &mut self.client else { return Ok(()) };
        for _ in 0..BATCH {
            let Some(request) = client.receive()? else { break };
            let header = request.header;
            let outcome = self.device.handle(request);
            if let Err(errno) = outcome {
                tracing::debug!("vfio-user request {} failed: {errno}", header.command);
            }
            client.send(header.reply(outcome))?;
        }
        Ok(())
    }
}

impl Task for Server {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.device.model.links_mut().for_each(Link::wake);
        if let Err(error) = self.serve() {
            if error.kind() == io::ErrorKind::InvalidData {
                tracing::warn!("dropping the vfio-user client: {error}");
            }
            self.client = None;
            self.device.unplug();
        }
        self.accept();
        let model = &mut self.device.model;
        let timer = model.step(now);
        if model.poll() || !model.links_mut().all(Link::sleep) {
            return Some(now);
        }
        let soon = model.needs_step().then(|| now + TICK);
        earliest(earliest(timer, soon), model.link_deadline())
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.listener.as_fd());
        self.device.model.links().for_each(|link| watch.readable(link.as_fd()));
        if let Some(client) = &self.client {
            client.watch(watch);
        }
    }
}
