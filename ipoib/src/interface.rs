//! The handle on a running interface.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_verbs::lock;
use ferrib_verbs::runtime::{Runtime, Signal, TaskHandle};
use ferrib_wire::{Gid, PKey};

use crate::counters::SharedCounters;
use crate::{Counters, Error, Lease, LinkAddress, Result};

/// The task gives up on its peers and on the subnet administrator well before this.
const LONGEST_STOP: Duration = Duration::from_secs(4);

/// What an interface is doing. It leaves each waiting state by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The port is not active, for the reason given.
    WaitingForPort(String),
    /// The port is no member of this partition, or of any if none was chosen.
    WaitingForPKey(Option<PKey>),
    /// It is joining the broadcast group.
    #[non_exhaustive]
    Joining {
        /// The group.
        group: Gid,
        /// Why the last attempt failed, if there was one.
        error: Option<String>,
    },
    /// It has carrier, and a lease if it uses DHCP.
    #[non_exhaustive]
    Up {
        /// Where it is on the fabric.
        address: LinkAddress,
        /// The longest IP packet.
        mtu: usize,
    },
    /// It has ended, because its adapter or its TUN device has, or an address was in use.
    Failed(String),
    /// It has been stopped.
    Stopped,
    /// It has joined, and is asking whether another host has one of its addresses.
    Probing,
    /// It has carrier, but no address from DHCP. Its other addresses work.
    #[non_exhaustive]
    WaitingForLease {
        /// What servers know it by, in hex with colons.
        client_id: String,
    },
}

impl Status {
    /// Whether it has ended for good.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Stopped)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WaitingForPort(why) => write!(f, "waiting for the port: {why}"),
            Self::WaitingForPKey(pkey) => {
                let which = pkey.map(|pkey| format!(" {pkey}")).unwrap_or_default();
                write!(f, "waiting for P_Key{which}, which the subnet manager must give the port")
            }
            Self::Joining { group, error: None } => {
                write!(f, "joining the broadcast group {group}")
            }
            Self::Joining { group, error: Some(error) } => {
                write!(f, "cannot join the broadcast group {group} yet: {error}")
            }
            Self::Probing => f.write_str("checking that no other host has its addresses"),
            Self::WaitingForLease { client_id } => {
                write!(f, "waiting for a DHCP server to lease an address to the client {client_id}")
            }
            Self::Up { address, mtu } => write!(f, "up with MTU {mtu} at {address}"),
            Self::Failed(why) => write!(f, "failed: {why}"),
            Self::Stopped => f.write_str("stopped"),
        }
    }
}

/// What the task and the handles share.
pub(crate) struct Shared {
    pub(crate) runtime: Runtime,
    pub(crate) counters: SharedCounters,
    /// Wakes the task.
    pub(crate) wake: Arc<Signal>,
    status: Mutex<Status>,
    lease: Mutex<Option<Lease>>,
    changed: Signal,
    stopping: AtomicBool,
    /// Set once each address has been stored in ATS, or refused.
    pub(crate) has_tried_ats: AtomicBool,
}

impl Shared {
    pub(crate) fn new(runtime: &Runtime) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            runtime: runtime.clone(),
            counters: SharedCounters::default(),
            wake: Arc::new(Signal::new().map_err(Error::System)?),
            status: Mutex::new(Status::WaitingForPort("it has not been looked at yet".into())),
            lease: Mutex::default(),
            changed: Signal::new().map_err(Error::System)?,
            stopping: AtomicBool::new(false),
            has_tried_ats: AtomicBool::new(false),
        }))
    }

    pub(crate) fn set_status(&self, status: Status) {
        let mut current = lock(&self.status);
        if *current != status {
            tracing::debug!("IPoIB: {status}");
            *current = status;
            self.changed.raise();
        }
    }

    pub(crate) fn set_lease(&self, lease: Option<Lease>) {
        if std::mem::replace(&mut *lock(&self.lease), lease) != lease {
            self.changed.raise();
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }
}

/// A running IPoIB interface. Dropping it stops it, as [`stop`](Self::stop) does.
///
/// Its descriptor is readable from a change of status or lease until the next call of
/// [`status`](Self::status), and fits epoll.
pub struct Interface {
    shared: Arc<Shared>,
    _task: TaskHandle,
}

impl Interface {
    pub(crate) fn new(shared: Arc<Shared>, task: TaskHandle) -> Self {
        Self { shared, _task: task }
    }

    /// What it is doing.
    pub fn status(&self) -> Status {
        self.shared.changed.clear();
        lock(&self.shared.status).clone()
    }

    /// The address that it has from [DHCP](crate::InterfaceBuilder::dhcp) at present.
    pub fn lease(&self) -> Option<Lease> {
        *lock(&self.shared.lease)
    }

    pub(crate) fn has_tried_ats(&self) -> bool {
        self.shared.has_tried_ats.load(Ordering::Acquire)
    }

    /// What has become of its packets.
    pub fn counters(&self) -> Counters {
        self.shared.counters.snapshot()
    }

    /// Waits until it has carrier, and a lease if it uses DHCP.
    ///
    /// # Errors
    ///
    /// After `timeout`, with what it is still waiting for, or as soon as it has failed.
    pub fn wait_up(&self, timeout: Duration) -> Result<()> {
        let is_up = |status: &Status| matches!(status, Status::Up { .. });
        let status = self.wait(self.shared.runtime.deadline(timeout), is_up);
        if is_up(&status) { Ok(()) } else { Err(Error::NotUp(status)) }
    }

    /// Stops it, leaves its groups and withdraws its addresses, within 5 s whatever the peers and
    /// the subnet administrator do. In the counters that it returns, no packet is pending.
    pub fn stop(self) -> Counters {
        let counters = self.shared.counters.clone();
        drop(self);
        counters.snapshot()
    }

    fn wait(&self, deadline: Instant, is_wanted: impl Fn(&Status) -> bool) -> Status {
        loop {
            let status = self.status();
            let done = is_wanted(&status) || status.is_final();
            if done || !self.shared.runtime.wait(&[self.as_fd()], deadline) {
                return status;
            }
        }
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Release);
        self.shared.wake.raise();
        self.wait(self.shared.runtime.deadline(LONGEST_STOP), Status::is_final);
    }
}

impl AsFd for Interface {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.changed.as_fd()
    }
}

impl AsRawFd for Interface {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Interface").field(&*lock(&self.shared.status)).finish()
    }
}
