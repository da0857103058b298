//! The state that the parts of a model share.

use std::time::Instant;

use ferrib_hca::mlx5::layout::HealthSyndrome;

use crate::fabric::Link;
use crate::iommu::Iommu;
use crate::pci::Interrupts;
use crate::port::{Port, PortEvent};
use crate::profile::Profile;
use crate::sma::Sma;
use crate::verdict_log::Verdicts;

/// What firmware, the SMA and the engine all work on.
pub(crate) struct Board {
    pub(crate) iommu: Iommu,
    pub(crate) port: Port,
    pub(crate) link: Link,
    pub(crate) interrupts: Interrupts,
    pub(crate) verdicts: Verdicts,
    pub(crate) profile: Profile,
    pub(crate) sma: Sma,
    /// Whether a doorbell only queues work, and a driver's poll does none.
    pub(crate) works_late: bool,
    /// Port events that the driver has yet to be sent.
    pub(crate) events: Vec<PortEvent>,
    /// Why the adapter has stopped, if it has.
    pub(crate) failure: Option<HealthSyndrome>,
    /// Set when the next completion entry is to make no sense.
    pub(crate) garble_completion: bool,
    /// Whether the value that an atomic operation fetches is stored in the host's byte order.
    pub(crate) host_endian_atomics: bool,
    /// Firmware has something to do. The datapath tests only this flag for that.
    pub(crate) firmware_pending: bool,
}

impl Board {
    /// Stops the adapter with a health report, until it is reset.
    pub(crate) fn fatal(&mut self, syndrome: HealthSyndrome) {
        self.failure.get_or_insert(syndrome);
        self.firmware_pending = true;
    }

    pub(crate) fn announce(&mut self, event: PortEvent) {
        self.events.push(event);
        self.firmware_pending = true;
    }

    /// Drops the link and forgets all that the driver and the subnet manager have set.
    pub(crate) fn reset_port(&mut self) {
        self.link.set_enabled(false);
        self.port = Port::new(&self.profile, &self.link);
        self.sma = Sma::new(&self.profile, &self.link);
        self.events.clear();
    }

    pub(crate) fn now(&self) -> Instant {
        self.link.runtime().now()
    }
}
