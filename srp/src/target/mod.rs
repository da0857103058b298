//! The target: serves disks to initiators, on one or more ports.

mod attention;
mod channel;
mod exchange;
#[cfg(test)]
mod fuzz;
mod limits;
mod portal;
mod queues;
mod server;
mod storage;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrib_mad::MadPort;
use ferrib_verbs::runtime::TaskHandle;
use ferrib_verbs::{LinkLayer, Port};
use portal::{Acl, Portal};
use server::Server;
use storage::Storage;

use crate::discovery::wait_for_listing;
use crate::disk::{Backend, Unit};
use crate::scsi::Identifier;
use crate::scsi::block::Capacity;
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
    backends: Vec<Arc<dyn Backend>>,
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
        let writable =
            self.backends.drain(..).enumerate().filter(|(_, backend)| !backend.is_read_only());
        let flushed = writable.map(|(lun, backend)| {
            backend
                .flush()
                .map_err(|cause| Error::Flush { lun: (lun as u64).into(), cause: cause.into() })
        });
        flushed.collect::<Vec<_>>().into_iter().collect()
    }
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
        let units = self.units()?;
        let first =
            self.ports.first().ok_or_else(|| Error::invalid("an SRP target needs a port"))?;
        if self.max_channels == 0 || !self.acl.anyone && self.acl.allowed.is_empty() {
            return Err(Error::invalid(
                "nobody could log in to this SRP target; it needs `allow` or `allow_any`, and \
                 `max_channels` of at least 1",
            ));
        }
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
        let storage = Storage::new(runtime, units, &self.luns).map_err(Error::system)?;
        let addresses = portals.iter().map(|portal| portal.address.clone()).collect();
        let server = Server::new(runtime, portals, storage, self.acl, self.max_channels);
        let server = runtime.spawn("srp-target", server).map_err(Error::system)?;
        let target = Target { server: Some(server), addresses, backends: self.luns };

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

    fn units(&self) -> Result<Vec<Unit>, Error> {
        let block_size = self.block_size;
        let count = self.luns.len();
        if !Capacity::is_block_size(block_size) {
            return Err(Error::invalid(format_args!(
                "a block size is a power of two from 512 to 65536, not {block_size}"
            )));
        }
        if !(1..=MAX_LUNS).contains(&count) {
            return Err(Error::invalid(format_args!(
                "an SRP target serves 1 to {MAX_LUNS} LUNs, not {count}"
            )));
        }
        let describe = |(lun, backend): (usize, &Arc<dyn Backend>)| {
            let size = backend.size();
            let read_only = backend.is_read_only();
            if size == 0 || !size.is_multiple_of(block_size.into()) {
                return Err(Error::invalid(format_args!(
                    "LUN {lun} has {size} bytes, but must be one or more whole blocks of {block_size}; \
                     `truncate -s %{block_size} FILE` pads a file"
                )));
            }
            let capacity =
                Capacity { blocks: size / u64::from(block_size), block_size, thin: !read_only };
            let identifier = Identifier::local(backend.identity());
            Ok(Unit { capacity, identifier, serial: backend.serial().map(Into::into), read_only })
        };
        let units: Vec<_> = self.luns.iter().enumerate().map(describe).collect::<Result<_, _>>()?;
        for (lun, unit) in units.iter().enumerate() {
            if let Some(twin) = units[..lun].iter().position(|it| it.identifier == unit.identifier)
            {
                return Err(Error::invalid(format_args!(
                    "LUNs {twin} and {lun} are both {}, so initiators would take one for the other; \
                     serve each file once, and give each LUN its own serial or identity",
                    unit.identifier
                )));
            }
        }
        Ok(units)
    }
}

impl fmt::Debug for TargetBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TargetBuilder");
        fields.field("luns", &self.luns.len()).field("acl", &self.acl).finish_non_exhaustive()
    }
}
