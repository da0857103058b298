//! The target: serves disks to initiators, on one or more ports.

mod channel;
pub(crate) mod control;
mod counters;
mod exchange;
#[cfg(test)]
mod fuzz;
mod limits;
mod lun;
mod nexus;
mod portal;
mod queues;
mod server;
mod storage;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use control::Control;
use control::Request;
use ferrib_mad::MadPort;
use ferrib_verbs::runtime::TaskHandle;
use ferrib_verbs::{LinkLayer, Port};
pub use lun::{Acl, LunConfig};
use portal::Portal;
use server::Server;
use storage::Storage;

use crate::discovery::wait_for_listing;
use crate::disk::Backend;
use crate::{Error, InitiatorId, TargetAddress, headroom};

/// As far as SCSI's simplest way of numbering goes.
const MAX_LUNS: usize = 256;
/// How long the subnet manager is given to learn of a new target.
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);
/// How much of that it is given to forget an earlier one. Nobody is served meanwhile.
const DELISTING_TIMEOUT: Duration = Duration::from_secs(2);

/// A running SRP target. It serves from its own threads until it is stopped or dropped.
///
/// The [crate's example](crate) starts one.
pub struct Target {
    server: Option<TaskHandle>,
    addresses: Vec<TargetAddress>,
    control: Control,
    luns: Vec<LunConfig>,
}

impl Target {
    /// Starts describing a target, which as yet has no port, no LUN and nobody allowed.
    pub fn builder() -> TargetBuilder {
        TargetBuilder {
            ports: Vec::new(),
            luns: Vec::new(),
            acl: Acl::default(),
            block_size: 512,
            ip_port: None,
            max_channels: 256,
        }
    }

    /// What initiators reach the first port by.
    pub fn address(&self) -> &TargetAddress {
        &self.addresses[0]
    }

    /// What initiators reach each port by, in the order in which the ports were given.
    pub fn addresses(&self) -> &[TargetAddress] {
        &self.addresses
    }

    /// Fails if a panic, as in a backend's `try_read_at`, has ended the thread that serves.
    pub fn check(&self) -> Result<(), Error> {
        self.server.iter().try_for_each(TaskHandle::check).map_err(Error::invalid)
    }

    /// Disconnects every initiator, waits for the storage, and flushes each LUN.
    ///
    /// Dropping the target does the same, but only logs a flush that fails.
    pub fn stop(mut self) -> Result<(), Error> {
        let health = self.check();
        self.shut_down().and(health)
    }

    fn shut_down(&mut self) -> Result<(), Error> {
        self.server = None;
        flush_all(&std::mem::take(&mut self.luns))
    }

    pub(crate) fn control(&self) -> &Control {
        &self.control
    }

    /// Serves exactly `luns` from now on, unless one of them is refused.
    ///
    /// Once it returns, no write lands that a LUN no longer admits, and those taken out are flushed.
    pub(crate) fn reconfigure(&mut self, luns: Vec<LunConfig>) -> Result<(), Error> {
        check_distinct(&luns)?;
        let same = |lun: &LunConfig, luns: &[LunConfig]| {
            luns.iter().position(|it| it.number == lun.number)
        };
        for lun in &luns {
            lun.check_after(&self.luns)?;
            if same(lun, &self.luns)
                .is_some_and(|old| !Arc::ptr_eq(&self.luns[old].backend, &lun.backend))
            {
                return Err(Error::invalid(format_args!(
                    "LUN {} must keep its backend",
                    lun.number
                )));
            }
        }
        let settled = self.control.ask(|reply| Request::Configure(luns.clone(), reply))?;
        let mut removed = std::mem::replace(&mut self.luns, luns);
        removed.retain(|lun| same(lun, &self.luns).is_none());
        flush_all(&removed)?;
        settled.ok_or_else(|| {
            Error::invalid(
                "the LUNs have been changed, but a command that is no longer allowed has stalled in \
                 its storage, and may yet take effect",
            )
        })
    }
}

/// Tries every LUN, and returns the first failure.
fn flush_all(luns: &[LunConfig]) -> Result<(), Error> {
    luns.iter().map(LunConfig::flush).fold(Ok(()), Result::and)
}

fn check_distinct(luns: &[LunConfig]) -> Result<(), Error> {
    luns.iter().enumerate().try_for_each(|(index, lun)| lun.check_beside(&luns[..index]))
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::error!("{error}");
        }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

/// Describes a [`Target`].
#[must_use = "a target serves only once it is started"]
pub struct TargetBuilder {
    ports: Vec<Port>,
    luns: Vec<Arc<dyn Backend>>,
    acl: Acl,
    block_size: u32,
    ip_port: Option<u16>,
    max_channels: usize,
}

impl TargetBuilder {
    /// Adds a port, which should be active. Every LUN is served on every port.
    ///
    /// An InfiniBand port takes logins by IB CM and can be [discovered](crate::discover). An
    /// Ethernet port takes them by RDMA CM.
    pub fn port(mut self, port: &Port) -> Self {
        self.ports.push(port.clone());
        self
    }

    /// Adds a disk. LUNs are numbered from 0 in the order in which they are added.
    pub fn lun(mut self, backend: impl Backend) -> Self {
        self.luns.push(Arc::new(backend));
        self
    }

    /// Lets an initiator log in. An ID whose extension is zero, or the subnet's prefix, admits its
    /// port with any extension.
    ///
    /// SRP has no authentication: an initiator states its own ID.
    pub fn allow(mut self, initiator: InitiatorId) -> Self {
        self.acl.allowed.push(initiator);
        self
    }

    /// Lets every initiator log in.
    pub fn allow_any(mut self) -> Self {
        self.acl.anyone = true;
        self
    }

    /// The size of every LUN's blocks: a power of two from 512, the default, to 65,536.
    pub fn block_size(self, block_size: u32) -> Self {
        Self { block_size, ..self }
    }

    /// The port number for logins by RDMA CM. The default is 5555 on Ethernet, and on InfiniBand
    /// to take none.
    pub fn ip_port(self, number: u16) -> Self {
        Self { ip_port: Some(number), ..self }
    }

    /// How many channels all initiators together may have. Each takes about 3.5 MiB of registered
    /// memory. The default is 256.
    ///
    /// One port of an initiator gets up to an eighth of them, and at least 4 while any are free.
    pub fn max_channels(self, max_channels: usize) -> Self {
        Self { max_channels, ..self }
    }

    /// Starts serving.
    ///
    /// It returns once [`discover`](crate::discover) finds the target on each active InfiniBand
    /// port. If the subnet manager has not taken note within 5 s, it logs that and returns anyway.
    pub fn start(self) -> Result<Target, Error> {
        let count = self.luns.len();
        if !(1..=MAX_LUNS).contains(&count) {
            return Err(Error::invalid(format_args!(
                "an SRP target serves 1 to {MAX_LUNS} LUNs, not {count}"
            )));
        }
        let luns = (0..=u8::MAX).zip(&self.luns).map(|(number, backend)| {
            LunConfig::new(number, Arc::clone(backend), self.block_size, self.acl.clone())
        });
        let luns = luns.collect::<Result<_, _>>()?;
        if self.max_channels == 0 || self.acl == Acl::default() {
            return Err(Error::invalid(
                "nobody could log in to this SRP target; it needs `allow` or `allow_any`, and \
                 `max_channels` of at least 1",
            ));
        }
        self.start_with(luns)
    }

    /// Serves `luns`, in place of the builder's own LUNs, block size and ACL.
    pub(crate) fn start_with(self, luns: Vec<LunConfig>) -> Result<Target, Error> {
        check_distinct(&luns)?;
        let first =
            self.ports.first().ok_or_else(|| Error::invalid("an SRP target needs a port"))?;
        let runtime = first.device().runtime();
        headroom::check().map_err(Error::invalid)?;
        let [delisted_by, listed_by] =
            [DELISTING_TIMEOUT, LISTING_TIMEOUT].map(|it| runtime.deadline(it));
        let managed = self.ports.iter().filter(|port| port.link_layer() != LinkLayer::Ethernet);
        let managed = managed.map(MadPort::open).collect::<Result<Vec<_>, _>>()?;
        // The listing of a target that has just stopped would pass for ours, and then be withdrawn.
        for mad in &managed {
            wait_for_listing(mad, false, delisted_by)?;
        }
        let portals = self.ports.iter().map(|port| Portal::open(port, self.ip_port));
        let portals = portals.collect::<Result<Vec<_>, _>>()?;
        let ports = self.ports.iter().map(|port| port.attributes().map(|it| it.guid));
        let ports = ports.collect::<Result<_, _>>()?;
        let storage = Storage::new(runtime, ports, luns.clone()).map_err(Error::system)?;
        let addresses = portals.iter().map(|portal| portal.address.clone()).collect();
        let (control, requests) = Control::new(runtime)?;
        let server = Server::new(runtime, portals, storage, requests, self.max_channels);
        let server = runtime.spawn("srp-target", server).map_err(Error::system)?;
        let target = Target { server: Some(server), addresses, control, luns };

        for mad in &managed {
            if !wait_for_listing(mad, true, listed_by)? {
                let port = mad.port();
                tracing::warn!(
                    "the SRP target on {port} serves, but cannot be discovered until the subnet \
                     manager takes note of it; is that running?"
                );
            }
        }
        Ok(target)
    }
}

impl fmt::Debug for TargetBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TargetBuilder");
        fields.field("luns", &self.luns.len()).field("acl", &self.acl).finish_non_exhaustive()
    }
}
