//! The side of a CQ that other threads see: its room, and news of its QPs.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use ferrib_hca::mlx5::Cq;
use ferrib_wire::Qpn;

use super::member::Member;
use crate::qp::QpCore;
use crate::runtime::Signal;
use crate::{Device, Error, ErrorKind, Result, lock, system_error};

/// How the control task and other threads reach a CQ's poller.
pub(crate) struct Alarm {
    pub(super) signal: Signal,
    /// Completion events so far, which the device wants to hear when the CQ is armed.
    pub(super) events: AtomicU8,
    /// An empty poll must look further than the ring.
    pub(super) attention: AtomicBool,
}

impl Alarm {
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

    pub(crate) fn call(&self) {
        self.attention.store(true, Ordering::SeqCst);
        self.signal.raise();
    }
}

/// Names a [`CompletionQueue`](crate::CompletionQueue), so that any thread can build QPs on it
/// while another polls it.
#[derive(Clone)]
pub struct CqHandle(Arc<Shared>);

struct Shared {
    hardware: Arc<Cq>,
    entries: u32,
    alarm: Arc<Alarm>,
    ledger: Mutex<Ledger>,
    /// `None` once nobody polls.
    notices: Mutex<Option<VecDeque<Notice>>>,
    device: Device,
}

#[derive(Default)]
struct Ledger {
    reserved: u32,
    /// How many QPs draw on each shared receive queue, whose depth counts once.
    shared: HashMap<u32, usize>,
}

pub(super) enum Notice {
    Joined(Box<Member>),
    /// The QP is gone, and had nothing outstanding.
    Left(Qpn),
    /// The QP is stopped, but its completions are still to be delivered.
    Retired(Retirement),
}

/// What a dropped QP keeps until its completions are gone: its number and its room.
pub(super) struct Retirement {
    pub core: Arc<QpCore>,
    _room: Room,
}

/// What one QP needs in a CQ.
#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    pub own: u32,
    /// The number and depth of the shared receive queue.
    pub shared: Option<(u32, u32)>,
}

/// Room in a CQ, given back when dropped.
pub(crate) struct Room {
    cq: CqHandle,
    need: Need,
}

impl CqHandle {
    pub(super) fn new(device: &Device, entries: u32) -> Result<Self> {
        let alarm = Arc::new(Alarm::new().map_err(|it| it.during("creating a completion queue"))?);
        let hardware = Cq::new(device.adapter(), entries)?;
        lock(&device.hub().alarms).insert(hardware.number(), Arc::clone(&alarm));
        let (ledger, notices) = (Mutex::default(), Mutex::new(Some(VecDeque::new())));
        Ok(Self(Arc::new(Shared {
            hardware,
            entries,
            alarm,
            ledger,
            notices,
            device: device.clone(),
        })))
    }

    /// The number that the queue's events bear.
    pub fn number(&self) -> u32 {
        self.0.hardware.number()
    }

    /// How many entries no queue has reserved.
    pub fn room(&self) -> u32 {
        self.0.entries - lock(&self.0.ledger).reserved
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn hardware(&self) -> &Arc<Cq> {
        &self.0.hardware
    }

    pub(super) fn alarm(&self) -> &Arc<Alarm> {
        &self.0.alarm
    }

    pub(crate) fn reserve(&self, need: Need) -> Result<Room> {
        let mut ledger = lock(&self.0.ledger);
        let first_use = need.shared.filter(|(srq, _)| !ledger.shared.contains_key(srq));
        let wanted = need.own.saturating_add(first_use.map_or(0, |(_, depth)| depth));
        let (entries, free) = (self.0.entries, self.0.entries - ledger.reserved);
        if wanted > free {
            let text = format_args!(
                "its queues need {wanted} entries of a completion queue that has {free} of {entries} left; \
                 make that larger, or poll it to collect the completions of dropped queue pairs"
            );
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        ledger.reserved += wanted;
        if let Some((srq, _)) = need.shared {
            *ledger.shared.entry(srq).or_default() += 1;
        }
        Ok(Room { cq: self.clone(), need })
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
        if let Notice::Left(qpn) = notice {
            // A CQ that is never polled must not grow with each QP that comes and goes.
            let joined = |it: &Notice| matches!(it, Notice::Joined(member) if member.qpn == qpn);
            if let Some(at) = notices.iter().rposition(joined) {
                return notices.remove(at);
            }
        }
        notices.push_back(notice);
        self.0.alarm.attention.store(true, Ordering::SeqCst);
        None
    }
}

impl Room {
    pub(crate) fn join(&self, member: Member) {
        self.cq.post(Notice::Joined(Box::new(member)));
    }

    /// Ends the membership of a QP that the device has stopped.
    pub(crate) fn leave(self, core: &Arc<QpCore>, outstanding: bool) {
        let cq = self.cq.clone();
        if outstanding {
            cq.post(Notice::Retired(Retirement { core: Arc::clone(core), _room: self }));
            cq.alarm().call();
            cq.device().waker().wake();
        } else {
            cq.post(Notice::Left(core.number()));
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut ledger = lock(&self.cq.0.ledger);
        ledger.reserved -= self.need.own;
        let Some((srq, depth)) = self.need.shared else { return };
        let users = ledger.shared.remove(&srq).unwrap_or(1) - 1;
        if users == 0 {
            ledger.reserved -= depth;
        } else {
            ledger.shared.insert(srq, users);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&self.device.hub().alarms).remove(&self.hardware.number());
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
