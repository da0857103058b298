//! `/dev/infiniband/rdma_cm`: the commands of librdmacm, with Linux's checks and error numbers.
//!
//! The port's one CM speaks to peers. The program moves its QPs through their states by itself.
//!
//! | Module | Job |
//! |---|---|
//! | `abi`, `command`, `address` | What commands look like |
//! | `ids`, `channel` | All programs' IDs, and the events that wait for each file |
//! | `binding`, `resolution`, `connection`, `multicast` | The commands |
//! | `notices` | Turns what peers do into events |

mod abi;
mod address;
mod binding;
mod channel;
mod command;
mod connection;
mod ids;
mod multicast;
mod notices;
mod resolution;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use channel::Channel;
use command::Command;
use ferrib_cm::internal::{ExternalCm, Notice};
use ferrib_mad::Lease;
use ferrib_verbs::internal::services::{self, Service, ServiceHandle, Waker};
use ferrib_verbs::{Event, Port, lock};
use ferrib_wire::internal::cm::CommId;
use ferrib_wire::mad::sa::McMemberRecord;
use ids::Ids;
use rustix::io::Errno;

use crate::Result;
use crate::call::Call;
use crate::server::{DeviceFile, Reporter};

/// What all files on a port share. The port keeps it, so that peers get answers between programs.
struct Manager {
    _worker: ServiceHandle,
    ids: Arc<Mutex<Ids>>,
    jobs: JobQueue,
    port: Port,
}

impl Manager {
    fn start(port: &Port) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let jobs = JobQueue { sender, waker: services::waker(port.device()) };
        let queue = jobs.clone();
        let cm = ExternalCm::open(port, move |conn, notice| queue.push(Job::Notice(conn, notice)));
        let cm = cm.inspect_err(|error| tracing::warn!("{error}")).or(Err(Errno::IO))?;
        let port = services::detached(port);
        let ids = Arc::new(Mutex::new(Ids::new(port.clone(), cm)));
        let _worker = services::start(port.device(), Worker { ids: Arc::clone(&ids), receiver });
        Ok(Self { _worker, ids, jobs, port })
    }
}

/// What the CM and the SA client report. They hold locks of their own meanwhile, so it is queued.
enum Job {
    Notice(CommId, Notice),
    Joined(u32, ferrib_mad::Result<Lease<McMemberRecord>>),
}

/// It holds a few jobs for each connection or MAD of the CM's, and those are bounded.
#[derive(Clone)]
struct JobQueue {
    sender: Sender<Job>,
    waker: Waker,
}

impl JobQueue {
    fn push(&self, job: Job) {
        if self.sender.send(job).is_ok() {
            self.waker.wake();
        }
    }
}

struct Worker {
    ids: Arc<Mutex<Ids>>,
    receiver: Receiver<Job>,
}

impl Service for Worker {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        for job in self.receiver.try_iter() {
            match job {
                Job::Notice(conn, notice) => lock(&self.ids).on_notice(conn, notice),
                Job::Joined(key, lease) => lock(&self.ids).on_joined(key, lease),
            }
        }
        None
    }

    fn on_event(&mut self, event: &Event, _now: Instant) {
        if let Event::Fatal(_) = event {
            lock(&self.ids).lose_device();
        }
    }
}

/// One opening of the device file: `rdma_event_channel`.
pub struct File {
    manager: Arc<Manager>,
    channel: usize,
}

impl File {
    pub fn open(port: &Port, call: &Call<'_>, connection: &Arc<OwnedFd>) -> Result<Self> {
        let manager = services::shared(port.device(), port.number(), || Manager::start(port))?;
        services::keep(port, Arc::clone(&manager));
        let channel = Channel::new(connection, inode(&call.borrow_file(call.descriptor)?)?);
        let channel = lock(&manager.ids).channels.insert(channel);
        Ok(Self { manager, channel })
    }

    /// Makes the file unreadable, if its last event has gone.
    fn take_token(&self, call: &Call<'_>) -> Result<()> {
        if !lock(&self.manager.ids).channels[self.channel].has_stale_token() {
            return Ok(());
        }
        let programs_end = call.borrow_file(call.descriptor)?;
        let inode = inode(&programs_end)?;
        let channel = &mut lock(&self.manager.ids).channels[self.channel];
        if channel.inode == inode {
            channel.take_token(&programs_end);
        }
        Ok(())
    }
}

impl DeviceFile for File {
    fn write(&mut self, call: &Call<'_>, bytes: &[u8]) -> Result<()> {
        let outcome = self.execute(&Command::parse(call, bytes)?);
        // If that fails, the next call tries again.
        _ = self.take_token(call);
        outcome
    }

    fn reporter(&self) -> Reporter {
        let ids = Arc::downgrade(&self.manager.ids);
        let channel = self.channel;
        Box::new(move |status| _ = ids.upgrade().map(|ids| lock(&ids).report_on(channel, status)))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        lock(&self.manager.ids).close_channel(self.channel);
    }
}

fn inode(file: &OwnedFd) -> Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_ino)
}
