//! An MSI-X vector and an event queue for one CQ, whose interrupts wake its waiter directly.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use super::Adapter;
use super::event_ring::EventRing;
use super::events::create_queue;
use super::firmware::Firmware;
use super::object::Object;
use super::uar::Uar;
use crate::{Error, ErrorKind, Result, lock};

pub(super) struct Vector {
    ring: Mutex<EventRing>,
    _queue: Object,
    /// These two are named by the queue.
    _uar: Arc<Uar>,
    lease: Lease,
}

/// A vector that is taken from its function's free ones.
struct Lease {
    number: u16,
    firmware: Arc<Firmware>,
}

impl Vector {
    /// One that raises `eventfd`, or `None` if vectors or event queues have run out.
    pub fn new(adapter: &Adapter, uar: &Arc<Uar>, eventfd: BorrowedFd<'_>) -> Result<Option<Self>> {
        let Adapter { firmware, capabilities, .. } = adapter;
        let function = &firmware.function;
        let Some(number) = lock(&function.free_vectors).pop() else { return Ok(None) };
        let lease = Lease { number, firmware: Arc::clone(firmware) };
        function.bus.set_interrupt(number, Some(eventfd)).map_err(Error::system)?;
        // A CQ has one event for each time that it is armed.
        match create_queue(firmware, capabilities, uar, 1, number, &[]) {
            Ok((_queue, ring)) => {
                Ok(Some(Self { ring: Mutex::new(ring), _queue, _uar: Arc::clone(uar), lease }))
            }
            Err(error) if error.kind() == ErrorKind::Exhausted => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The number of its event queue.
    pub fn queue(&self) -> u8 {
        lock(&self.ring).number()
    }

    /// See [`Cq::take_events`](crate::provider::Cq::take_events).
    pub fn take_events(&self, has_interrupted: bool) -> u8 {
        let function = &self.lease.firmware.function;
        let mut events = 0_u8;
        if !function.is_cut_off() {
            let count = |_: &_| events = events.wrapping_add(1);
            lock(&self.ring).drain(&*function.bus, has_interrupted, count);
        }
        events
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let function = &self.firmware.function;
        // Its next user replaces the eventfd in any case.
        _ = function.bus.set_interrupt(self.number, None);
        lock(&function.free_vectors).push(self.number);
    }
}
