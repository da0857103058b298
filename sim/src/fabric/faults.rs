//! Losing, repeating, delaying and damaging packets, from a seed.

use ferrib_wire::packet::{self, LinkLayer, Lrh, Route};
use zerocopy::FromBytes;

use super::error::Cause;
use super::switch::OwnedPacket;

/// How likely each packet is to meet each fault, from 0 to 1. By default none does.
///
/// Subnet management packets are spared, so that ports come up however bad the fabric is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Faults {
    loss: f64,
    duplicate: f64,
    reorder: f64,
    corrupt: f64,
}

impl Faults {
    /// The chance that a packet vanishes.
    pub fn loss(self, loss: f64) -> Self {
        Self { loss, ..self }
    }

    /// The chance that a packet arrives twice.
    pub fn duplicate(self, duplicate: f64) -> Self {
        Self { duplicate, ..self }
    }

    /// The chance that a packet is overtaken by its sender's next, if that comes within 1 ms.
    pub fn reorder(self, reorder: f64) -> Self {
        Self { reorder, ..self }
    }

    /// The chance that a bit of a packet flips, which its receiver finds by the CRC.
    pub fn corrupt(self, corrupt: f64) -> Self {
        Self { corrupt, ..self }
    }

    pub(super) fn check(self) -> Result<(), Cause> {
        let chances = [self.loss, self.duplicate, self.reorder, self.corrupt];
        match chances.into_iter().find(|chance| !(0.0..=1.0).contains(chance)) {
            Some(bad) => Err(Cause::Refused(format!("a fault's chance is 0 to 1, not {bad}"))),
            None => Ok(()),
        }
    }
}

pub(super) type Filter = Box<dyn FnMut(&[u8]) -> bool + Send>;

/// What the faults do to a packet.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    Passed,
    Lost,
    Doubled,
    Delayed,
}

pub(super) struct Injector {
    layer: LinkLayer,
    faults: Faults,
    filter: Option<Filter>,
    random: fastrand::Rng,
}

impl Injector {
    pub fn new(layer: LinkLayer, faults: Faults, seed: u64) -> Self {
        Self { layer, faults, filter: None, random: fastrand::Rng::with_seed(seed) }
    }

    pub fn set_faults(&mut self, faults: Faults) {
        self.faults = faults;
    }

    pub fn set_filter(&mut self, filter: Filter) {
        self.filter = Some(filter);
    }

    /// Whether it must see every packet.
    pub fn is_active(&self) -> bool {
        self.filter.is_some() || self.faults != Faults::default()
    }

    /// Decides what happens to a packet, and perhaps damages it.
    pub fn apply(&mut self, packet: &mut OwnedPacket) -> Effect {
        if self.filter.as_mut().is_some_and(|filter| filter(&packet.bytes)) {
            return Effect::Lost;
        }
        if self.is_spared(&packet.bytes) {
            return Effect::Passed;
        }
        let Faults { loss, duplicate, reorder, corrupt } = self.faults;
        let [lost, doubled, delayed, damaged] =
            [loss, duplicate, reorder, corrupt].map(|chance| self.random.f64() < chance);
        // Only RDMA packets have an ICRC; in other frames, Ethernet's own check finds the damage.
        let is_dropped = lost || damaged && self.damage(packet).is_none();
        if is_dropped {
            Effect::Lost
        } else if doubled {
            Effect::Doubled
        } else if delayed {
            Effect::Delayed
        } else {
            Effect::Passed
        }
    }

    fn is_spared(&self, bytes: &[u8]) -> bool {
        self.layer == LinkLayer::InfiniBand
            && Lrh::read_from_prefix(bytes).is_ok_and(|(lrh, _)| lrh.vl() == Lrh::MANAGEMENT_VL)
    }

    /// Flips a bit after the routing headers, so that the packet still reaches a port to count it.
    fn damage(&mut self, packet: &mut OwnedPacket) -> Option<()> {
        if !packet.sealed {
            packet::seal(self.layer, &mut packet.bytes).ok()?;
            packet.sealed = true;
        }
        let end = packet.bytes.len();
        let start = end - Route::parse(self.layer, &packet.bytes).ok()?.1.len();
        packet.bytes[self.random.choice(start..end)?] ^= 1 << self.random.u8(..8);
        Some(())
    }
}
