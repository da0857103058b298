//! The state that the parts of a model share.

use std::time::Instant;

use ferrib_hca::mlx5::layout::HealthSyndrome;
use ferrib_wire::Guid;

use crate::fabric::Link;
use crate::iommu::Iommu;
use crate::pci::Interrupts;
use crate::port::{Port, PortEvent};
use crate::profile::Profile;
use crate::sma::Sma;
use crate::verdict_log::Verdicts;

/// What firmware, the SMA and the engine all work on.
///
/// `port`, `link` and `sma` are those of port 1, except within [`on_port`](Self::on_port).
pub(crate) struct Board {
    pub(crate) iommu: Iommu,
    pub(crate) port: Port,
    pub(crate) link: Link,
    pub(crate) interrupts: Interrupts,
    pub(crate) verdicts: Verdicts,
    pub(crate) profile: Profile,
    pub(crate) sma: Sma,
    /// The same three of a function's other port, if it has two.
    pub(crate) other: Option<Box<(Port, Link, Sma)>>,
    pub(crate) node_guid: Guid,
    pub(crate) description: [u8; 64],
    /// Whether a doorbell only queues work, and a driver's poll does none.
    pub(crate) works_late: bool,
    /// Port events that the driver has yet to be sent, with their ports' numbers.
    pub(crate) events: Vec<(u8, PortEvent)>,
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
        self.events.push((self.port.number, event));
        self.firmware_pending = true;
    }

    pub(crate) fn port_count(&self) -> u8 {
        1 + u8::from(self.other.is_some())
    }

    /// Does `work` on the port with this number, or on the present one if there is none such.
    #[cold]
    pub(crate) fn on_port<T>(&mut self, number: u8, work: impl FnOnce(&mut Self) -> T) -> T {
        if self.other.as_ref().is_none_or(|other| other.0.number != number) {
            return work(self);
        }
        self.swap_ports();
        let outcome = work(self);
        self.swap_ports();
        outcome
    }

    pub(crate) fn on_each_port(&mut self, mut work: impl FnMut(&mut Self)) {
        (1..=self.port_count()).for_each(|number| self.on_port(number, &mut work));
    }

    /// Turns to the other port, if there is one, once what this one has sent is on its way.
    #[cold]
    pub(crate) fn swap_ports(&mut self) {
        if let Some((port, link, sma)) = self.other.as_deref_mut() {
            self.link.flush();
            std::mem::swap(&mut self.port, port);
            std::mem::swap(&mut self.link, link);
            std::mem::swap(&mut self.sma, sma);
        }
    }

    /// Drops the links and forgets all that the driver and the subnet manager have set.
    pub(crate) fn reset_ports(&mut self) {
        self.on_each_port(|board| {
            board.link.set_enabled(false);
            board.port = Port::new(board.port.number, &board.profile, &board.link);
            board.sma = Sma::new();
        });
        self.description = description(&self.profile, &self.link);
        self.events.clear();
    }

    pub(crate) fn now(&self) -> Instant {
        self.link.runtime().now()
    }
}

/// The node's description until the driver sets one.
pub(crate) fn description(profile: &Profile, link: &Link) -> [u8; 64] {
    let text = profile.description.as_deref().unwrap_or(link.name());
    let mut description = [0; 64];
    description.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
    description
}
