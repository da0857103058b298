//! Event queues, and the interrupts that they raise.

use ferrib_hca::mlx5::layout::segments::record::CQ_COUNTER_MASK;
use ferrib_hca::mlx5::layout::{Eqe, HealthSyndrome, QpEvents, event_queue_type};

use super::ring::Ring;
use super::table::Table;
use crate::iommu::Iommu;
use crate::pci::Interrupts;

pub(super) const EQE_LEN: u32 = 64;

#[derive(Debug)]
pub(super) struct Eq {
    pub(super) ring: Ring,
    pub(super) log_len: u8,
    pub(super) uar: u32,
    pub(super) vector: u16,
    /// One bit for each type of asynchronous event.
    pub(super) subscriptions: u64,
    pub(super) ignores_overrun: bool,
    pub(super) produced: u32,
    pub(super) consumed: u32,
    pub(super) armed: bool,
}

impl Eq {
    fn wants(&self, kind: u8) -> bool {
        self.subscriptions.checked_shr(kind.into()).is_some_and(|bits| bits & 1 != 0)
    }

    fn push(&mut self, host: Notifier, mut entry: Eqe) -> Result<(), HealthSyndrome> {
        if self.waiting() >= 1 << self.log_len && !self.ignores_overrun {
            return Err(HealthSyndrome::EQ_OVERRUN);
        }
        entry.set_owner(self.produced >> self.log_len & 1 != 0);
        // The IOMMU reports a blocked write, and as on a real bus the device carries on.
        self.ring.publish(host.iommu, self.produced.wrapping_mul(EQE_LEN), &entry, None);
        self.produced = self.produced.wrapping_add(1);
        self.interrupt(host.interrupts);
        Ok(())
    }

    /// Takes the driver's consumer index, and perhaps its request for one interrupt.
    pub(super) fn update(&mut self, interrupts: &Interrupts, consumed: u32, arm: bool) {
        self.consumed = consumed;
        self.armed |= arm;
        self.interrupt(interrupts);
    }

    fn waiting(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed) & CQ_COUNTER_MASK
    }

    fn interrupt(&mut self, interrupts: &Interrupts) {
        if self.armed && self.waiting() > 0 {
            self.armed = false;
            interrupts.raise(self.vector);
        }
    }
}

/// The two ways in which the adapter gets the host's attention.
#[derive(Clone, Copy)]
pub(super) struct Notifier<'a> {
    pub(super) iommu: &'a Iommu,
    pub(super) interrupts: &'a Interrupts,
}

/// Every event queue.
pub(super) struct Events {
    pub(super) queues: Table<Eq>,
    /// What firmware has yet to report in the health buffer.
    pub(super) failure: Option<HealthSyndrome>,
}

impl Events {
    pub(super) fn subscribed(&self, kind: u8) -> bool {
        self.queues.iter().any(|queue| queue.wants(kind))
    }

    /// Writes an asynchronous event to each queue that asked for its type.
    pub(super) fn broadcast(&mut self, host: Notifier, kind: u8, subtype: u8, data: &[u8]) {
        let entry = entry(kind, subtype, data);
        for queue in self.queues.iter_mut().filter(|queue| queue.wants(kind)) {
            self.failure = self.failure.or(queue.push(host, entry).err());
        }
    }

    /// Reports something that befell a QP or a shared receive queue.
    #[cold]
    pub(super) fn of_queue(&mut self, host: Notifier, kind: u8, number: u32) {
        let mut data = QpEvents::new();
        data.set_kind(event_queue_type::QP).set_qpn_rqn_sqn(number);
        self.broadcast(host, kind, 0, data.bytes());
    }

    /// Writes an event to one queue, whatever it subscribes to.
    pub(super) fn direct(&mut self, host: Notifier, number: u32, kind: u8, data: &[u8]) {
        if let Some(queue) = self.queues.get_mut(number) {
            self.failure = self.failure.or(queue.push(host, entry(kind, 0, data)).err());
        }
    }
}

fn entry(kind: u8, subtype: u8, data: &[u8]) -> Eqe {
    let mut entry = Eqe::new();
    entry.set_event_type(kind).set_event_sub_type(subtype);
    entry.event_data_mut().iter_mut().zip(data).for_each(|(byte, given)| *byte = *given);
    entry
}
