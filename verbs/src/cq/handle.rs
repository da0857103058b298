//! The side of a CQ that other threads see: its reservations, and notices about its QPs.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use ferrib_hca::provider::Cq;
use ferrib_wire::Qpn;

use super::attached::AttachedQp;
use crate::qp::QpCore;
use crate::runtime::Signal;
use crate::{Device, Error, ErrorKind, Result, lock, services, system_error};

/// How interrupts, the control task and other threads reach a CQ's poller.
pub(crate) struct CompletionChannel {
    pub(super) signal: Signal,
    /// Completion events so far, which the device wants to hear when the CQ is armed.
    pub(super) events: AtomicU8,
    /// There are notices, or the device has failed, so an empty ring does not end a poll.
    pub(super) attention: AtomicBool,
}

impl CompletionChannel {
    pub(crate) fn new() -> Result<Self> {
        let signal = Signal::new().map_err(system_error)?;
        Ok(Self { signal, events: 0.into(), attention: false.into() })
    }

    pub(crate) fn events(&self) -> u8 {
        self.events.load(Ordering::Acquire)
    }

    pub(crate) fn count_event(&self) {
        self.events.fetch_add(1, Ordering::Release);
        self.signal.raise();
    }

    /// Makes the poller look at the device and at its notices.
    pub(crate) fn request_attention(&self) {
        self.attention.store(true, Ordering::SeqCst);
        self.signal.raise();
    }
}

/// Whom a CQ's interrupts are to wake.
#[derive(Clone, Copy)]
pub(crate) enum Waiter {
    /// Whoever sleeps on its descriptor.
    Any,
    ControlTask,
}

/// Names a [`CompletionQueue`](crate::CompletionQueue), so that any thread can build QPs on it
/// while another polls it.
#[derive(Clone)]
pub struct CqHandle(Arc<Shared>);

struct Shared {
    hardware: Arc<dyn Cq>,
    entries: u32,
    channel: Arc<CompletionChannel>,
    reservations: Mutex<Reservations>,
    /// `None` once nobody polls.
    notices: Mutex<Option<VecDeque<Notice>>>,
    device: Device,
}

#[derive(Default)]
struct Reservations {
    reserved: u32,
    /// How many QPs draw on each shared receive queue, whose depth counts once.
    shared: HashMap<u32, usize>,
}

/// What other threads tell the poller about the QPs of its CQ.
pub(super) enum Notice {
    /// A new QP completes here.
    Attached(Box<AttachedQp>),
    /// The QP is gone, and had nothing outstanding.
    Detached(Qpn),
    /// The QP is stopped, but its completions are still to be delivered.
    Draining(DrainingQp),
}

/// What a dropped QP keeps until its completions are gone: its number and its reservation.
pub(super) struct DrainingQp {
    pub core: Arc<QpCore>,
    _reservation: Reservation,
}

/// What one QP needs in a CQ.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    pub own: u32,
    /// The number and depth of the shared receive queue.
    pub shared: Option<(u32, u32)>,
}

/// Entries of a CQ that one QP has reserved, given back when dropped.
pub(crate) struct Reservation {
    cq: CqHandle,
    demand: Demand,
}

impl CqHandle {
    pub(super) fn new(device: &Device, entries: u32, waiter: Waiter) -> Result<Self> {
        let channel = Arc::new(
            CompletionChannel::new().map_err(|it| it.during("creating a completion queue"))?,
        );
        let hardware = match waiter {
            Waiter::Any => device.provider().create_cq_with_vector(entries, channel.signal.as_fd()),
            Waiter::ControlTask => device.provider().create_cq(entries),
        }?;
        lock(&device.dispatcher().channels).insert(hardware.number(), Arc::clone(&channel));
        Ok(Self(Arc::new(Shared {
            hardware,
            entries,
            channel,
            reservations: Mutex::default(),
            notices: Mutex::new(Some(VecDeque::new())),
            device: device.clone(),
        })))
    }

    /// The number that the queue's events bear.
    pub fn number(&self) -> u32 {
        self.0.hardware.number()
    }

    /// How many entries no queue has reserved.
    pub fn room(&self) -> u32 {
        self.0.entries - lock(&self.0.reservations).reserved
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn hardware(&self) -> &Arc<dyn Cq> {
        &self.0.hardware
    }

    pub(super) fn channel(&self) -> &Arc<CompletionChannel> {
        &self.0.channel
    }

    pub(crate) fn reserve(&self, demand: Demand) -> Result<Reservation> {
        let mut reservations = lock(&self.0.reservations);
        let first_use = demand.shared.filter(|(srq, _)| !reservations.shared.contains_key(srq));
        let wanted = demand.own.saturating_add(first_use.map_or(0, |(_, depth)| depth));
        let entries = self.0.entries;
        let free = entries - reservations.reserved;
        if wanted > free {
            let text = format_args!(
                "its queues need {wanted} entries of a completion queue that has {free} of {entries} left; \
                 make that larger, or poll it to collect the completions of dropped queue pairs"
            );
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        reservations.reserved += wanted;
        if let Some((srq, _)) = demand.shared {
            *reservations.shared.entry(srq).or_default() += 1;
        }
        Ok(Reservation { cq: self.clone(), demand })
    }

    /// Takes the notices so far. With `last`, later ones are dropped.
    pub(super) fn take_notices(&self, last: bool) -> VecDeque<Notice> {
        let next = (!last).then(VecDeque::new);
        std::mem::replace(&mut *lock(&self.0.notices), next).unwrap_or_default()
    }

    /// Returns the notice that nobody will read, for dropping outside the lock.
    fn post(&self, notice: Notice) -> Option<Notice> {
        let mut notices = lock(&self.0.notices);
        let Some(notices) = notices.as_mut() else { return Some(notice) };
        if let Notice::Detached(qpn) = notice {
            // A CQ that is never polled must not grow with each QP that comes and goes.
            let attached = |it: &Notice| matches!(it, Notice::Attached(qp) if qp.qpn == qpn);
            if let Some(at) = notices.iter().rposition(attached) {
                return notices.remove(at);
            }
        }
        notices.push_back(notice);
        self.0.channel.attention.store(true, Ordering::SeqCst);
        None
    }
}

impl Reservation {
    /// Whether it is in `cq`, and all that is reserved there.
    #[cfg(feature = "tokio")]
    pub(crate) fn is_alone_in(&self, cq: &CqHandle) -> bool {
        self.cq == *cq && lock(&cq.0.reservations).reserved == self.demand.own
    }

    pub(crate) fn attach(&self, qp: AttachedQp) {
        self.cq.post(Notice::Attached(Box::new(qp)));
    }

    /// Detaches a QP that the device has stopped.
    pub(crate) fn detach(self, core: &Arc<QpCore>, outstanding: bool) {
        let cq = self.cq.clone();
        if outstanding {
            cq.post(Notice::Draining(DrainingQp { core: Arc::clone(core), _reservation: self }));
            cq.channel().request_attention();
            services::waker(cq.device()).wake();
        } else {
            cq.post(Notice::Detached(core.number()));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reservations = lock(&self.cq.0.reservations);
        reservations.reserved -= self.demand.own;
        let Some((srq, depth)) = self.demand.shared else { return };
        let users = reservations.shared.remove(&srq).unwrap_or(1) - 1;
        if users == 0 {
            reservations.reserved -= depth;
        } else {
            reservations.shared.insert(srq, users);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&self.device.dispatcher().channels).remove(&self.hardware.number());
    }
}

impl AsRef<Self> for CqHandle {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl PartialEq for CqHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CqHandle {}

impl fmt::Debug for CqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CQ {:#x} of {}", self.number(), self.device().name())
    }
}
