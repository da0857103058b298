//! An adapter's event queues, and the meaning of their entries.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrib_wire::Qpn;

use super::event_ring::{EventRing, SPARE_ENTRIES};
use super::firmware::{Capabilities, Firmware};
use super::function::{COMPLETION_VECTOR, CONTROL_VECTOR};
use super::health::Monitor;
use super::layout::{
    CompEvent, CqError, CreateEqIn, DestroyEqIn, Eqe, Layout, PortStateChangeEvent, QpEvents,
    command, event_queue_type, event_type, port_change,
};
use super::object::{Object, log_ceiling};
use super::queue_memory::{allocate_ring, page_list};
use super::uar::Uar;
use crate::attributes::{Event, PortChange, QpEvent, SrqEvent};
use crate::provider::Notification;
use crate::{Result, lock};

/// Room for an event from each of several thousand queues at once.
const ENTRIES: u32 = 4096;
const ASYNCHRONOUS_EVENTS: &[u8] = &[
    event_type::PATH_MIGRATED,
    event_type::COMMUNICATION_ESTABLISHED,
    event_type::SQ_DRAINED,
    event_type::CQ_ERROR,
    event_type::WQ_CATASTROPHIC_ERROR,
    event_type::PATH_MIGRATION_FAILED,
    event_type::PORT_CHANGE,
    event_type::WQ_INVALID_REQUEST,
    event_type::WQ_ACCESS_ERROR,
    event_type::SRQ_CATASTROPHIC_ERROR,
    event_type::SRQ_LAST_WQE,
    event_type::SRQ_LIMIT,
];

pub(super) struct Events {
    firmware: Arc<Firmware>,
    /// The number of the queue for all CQs that have no [`Vector`](super::vector::Vector).
    pub completion_queue: u8,
    state: Mutex<State>,
    _queues: [Object; 2],
    /// Last, since any command may need pages.
    _pages: Option<PageQueue>,
}

struct State {
    /// By MSI-X vector.
    rings: [EventRing; 2],
    health: Monitor,
    reported_failure: bool,
}

/// The event queue for page requests, whose ring the firmware's commands poll.
struct PageQueue {
    firmware: Arc<Firmware>,
    _queue: Object,
}

impl Drop for PageQueue {
    fn drop(&mut self) {
        self.firmware.set_page_requests(None);
    }
}

impl Events {
    pub fn new(firmware: &Arc<Firmware>, capabilities: &Capabilities, uar: &Uar) -> Result<Self> {
        let create = |events, vector, types| {
            create_queue(firmware, capabilities, uar, events, vector, types)
        };
        let mut pages = None;
        if !capabilities.general.page_request_disable() {
            let (_queue, ring) = create(1, CONTROL_VECTOR, &[event_type::PAGE_REQUEST])?;
            firmware.set_page_requests(Some(ring));
            pages = Some(PageQueue { firmware: firmware.clone(), _queue });
        }
        let asynchronous = create(ENTRIES, CONTROL_VECTOR, ASYNCHRONOUS_EVENTS)?;
        let completions = create(ENTRIES, COMPLETION_VECTOR, &[])?;
        let health = Monitor::new(firmware.function.runtime.now());
        let completion_queue = completions.1.number();
        let rings = [asynchronous.1, completions.1];
        Ok(Self {
            firmware: firmware.clone(),
            completion_queue,
            state: Mutex::new(State { rings, health, reported_failure: false }),
            _queues: [completions.0, asynchronous.0],
            _pages: pages,
        })
    }

    /// Takes what has happened, and says when to look again at the latest.
    pub fn collect(&self, now: Instant, found: &mut Vec<Notification>) -> Option<Instant> {
        let function = &self.firmware.function;
        let state = &mut *lock(&self.state);
        let interrupted = function.interrupts.each_ref().map(|signal| signal.clear());
        let mut due = None;
        if function.ensure_working().is_ok() {
            for (ring, interrupted) in state.rings.iter_mut().zip(interrupted) {
                ring.drain(&*function.bus, interrupted, |entry| found.extend(translate(entry)));
            }
            if interrupted[usize::from(CONTROL_VECTOR)] {
                self.firmware.serve_pages();
            }
            due = state.health.step(function, now).ok();
        }
        let Err(failure) = function.ensure_working() else { return due };
        if !std::mem::replace(&mut state.reported_failure, true) {
            found.push(Notification::Event(Event::Fatal(failure)));
        }
        None
    }
}

/// An armed queue with room for so many `events`: those of `types`, and of the CQs that name it.
pub(super) fn create_queue(
    firmware: &Arc<Firmware>,
    capabilities: &Capabilities,
    uar: &Uar,
    events: u32,
    vector: u16,
    types: &[u8],
) -> Result<(Object, EventRing)> {
    let most = capabilities.general.log_max_eq_sz().max(log_ceiling(SPARE_ENTRIES));
    let log_entries = log_ceiling(events + SPARE_ENTRIES).min(most);
    let memory = allocate_ring(&firmware.function.dma, Eqe::LEN << log_entries)?;
    EventRing::prepare(&memory);
    let mut request = CreateEqIn::new();
    request.set_events(types.iter().fold(0, |mask, kind| mask | 1 << kind));
    request.eqc_mut().set_log_eq_size(log_entries).set_uar_page(uar.number).set_intr(vector);
    let number =
        firmware.run_with(command::CREATE_EQ, &request, &page_list(&memory), 0)?.0.eq_number();
    let object =
        Object::new(firmware, command::DESTROY_EQ, DestroyEqIn::new().set_eq_number(number));
    let object = object.keeping([&memory]);
    Ok((object, EventRing::new(memory, number, uar.offset, &*firmware.function.bus)))
}

fn translate(entry: &Eqe) -> Option<Notification> {
    match entry.event_type() {
        event_type::COMPLETION => {
            Some(Notification::Completion(CompEvent::parse(entry.event_data()).cq_number()))
        }
        _ => translate_event(entry).map(Notification::Event),
    }
}

fn translate_event(entry: &Eqe) -> Option<Event> {
    let data = entry.event_data();
    let queue = QpEvents::parse(data);
    let qp = |event| {
        let qpn = Qpn::new(queue.qpn_rqn_sqn());
        (queue.kind() == event_queue_type::QP).then_some(Event::QueuePair { qpn, event })
    };
    let srq = |event| Some(Event::SharedReceiveQueue { srq: queue.qpn_rqn_sqn(), event });
    match entry.event_type() {
        event_type::CQ_ERROR => {
            Some(Event::CompletionQueueError { cq: CqError::parse(data).cqn() })
        }
        event_type::COMMUNICATION_ESTABLISHED => qp(QpEvent::Established),
        event_type::SRQ_LAST_WQE => qp(QpEvent::LastReceive),
        event_type::WQ_INVALID_REQUEST => qp(QpEvent::InvalidRequest),
        event_type::WQ_ACCESS_ERROR => qp(QpEvent::AccessViolation),
        event_type::WQ_CATASTROPHIC_ERROR => qp(QpEvent::Failed),
        event_type::PATH_MIGRATED => qp(QpEvent::Migrated),
        event_type::PATH_MIGRATION_FAILED => qp(QpEvent::MigrationFailed),
        event_type::SRQ_LIMIT => srq(SrqEvent::LimitReached),
        event_type::SRQ_CATASTROPHIC_ERROR => srq(SrqEvent::Failed),
        event_type::PORT_CHANGE => Some(Event::Port {
            port: PortStateChangeEvent::parse(data).port_num(),
            change: translate_port_change(entry.event_sub_type())?,
        }),
        _ => None,
    }
}

fn translate_port_change(subtype: u8) -> Option<PortChange> {
    Some(match subtype {
        port_change::DOWN => PortChange::Down,
        port_change::INITIALIZED => PortChange::Initialized,
        port_change::ACTIVE => PortChange::Active,
        port_change::LID => PortChange::Lid,
        port_change::PKEY => PortChange::PKeyTable,
        port_change::GUID => PortChange::GidTable,
        port_change::CLIENT_REREGISTER => PortChange::ClientReregister,
        _ => return None,
    })
}
