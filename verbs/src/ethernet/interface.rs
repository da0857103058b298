//! A [`Host`] at work on a port's raw queue.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ferrib_hca::mlx5::{Adapter, RawQueue};
use ferrib_inet::ethernet::{Frame, Host, IpConfig, Route};
use ferrib_wire::mad::smp::PortState;
use ferrib_wire::{Gid, Mac};

use super::host_error;
use crate::control::Hub;
use crate::cq::Alarm;
use crate::runtime::{Signal, earliest};
use crate::{
    Address, Error, Event, GlobalRoute, Port, Result, Service, ServiceHandle, Waker, lock,
    system_error,
};

/// A flood must leave the control task time for its other services.
const FRAMES_PER_STEP: usize = 64;
/// A link may come up without an event, so one that is down is looked at this often.
const LINK_POLL: Duration = Duration::from_millis(250);

/// The IP side of one Ethernet port. It does not keep the device open.
pub(crate) struct Interface {
    pub(super) config: IpConfig,
    service: ServiceHandle,
    shared: Arc<Shared>,
    _gids: GidTable,
}

struct Shared {
    adapter: Arc<Adapter>,
    host: Mutex<Host>,
    waiters: Mutex<Vec<Weak<Signal>>>,
}

/// Entries of the port's GID table, cleared when this is dropped.
struct GidTable {
    adapter: Arc<Adapter>,
    port: u8,
    len: u16,
}

impl Drop for GidTable {
    fn drop(&mut self) {
        // If this fails, so has the device.
        (0..self.len)
            .for_each(|index| _ = self.adapter.set_roce_address(self.port, index, None, None));
    }
}

impl Interface {
    pub(super) fn start(port: &Port, config: &IpConfig) -> Result<Self> {
        let (adapter, hub, number) = (port.device().adapter(), port.device().hub(), port.number());
        let attributes = port.attributes()?;
        let mac =
            attributes.mac.ok_or_else(|| Error::unsupported("the port has no MAC address"))?;
        let host = Host::new(mac.0, Gid::link_local(attributes.guid).0.into(), config.clone());
        let mut gids = GidTable { adapter: adapter.clone(), port: number, len: 0 };
        for address in host.addresses() {
            adapter.set_roce_address(number, gids.len, Some(address), config.vlan_id())?;
            gids.len += 1;
        }
        let queue = RawQueue::new(adapter, number, &host.groups())?;
        let alarm = Arc::new(Alarm::new()?);
        lock(&hub.alarms).insert(queue.cq_number(), alarm.clone());
        let shared = Arc::new(Shared {
            adapter: adapter.clone(),
            host: host.into(),
            waiters: Mutex::default(),
        });
        let service = port.device().start_service(Responder {
            shared: shared.clone(),
            queue,
            port: number,
            alarm,
            armed_at: None,
            link_due: Some(adapter.runtime().now()),
            waker: hub.waker(),
            hub: Arc::downgrade(hub),
        });
        Ok(Self { config: config.clone(), service, shared, _gids: gids })
    }

    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        lock(&self.shared.host).addresses().collect()
    }

    pub(super) fn has_link(&self) -> bool {
        lock(&self.shared.host).has_link()
    }

    pub(super) fn is_ready(&self) -> Result<bool> {
        self.shared.adapter.failure().map_or(Ok(()), Err)?;
        lock(&self.shared.host).is_ready().map_err(host_error)
    }

    pub(super) fn forget_silence(&self, peer: IpAddr) {
        lock(&self.shared.host).forget_silence(peer, self.shared.adapter.runtime().now());
    }

    pub(super) fn try_resolve(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
    ) -> Result<Option<Address>> {
        self.is_ready()?;
        let (now, mut host) = (self.shared.adapter.runtime().now(), lock(&self.shared.host));
        let route = host.resolve(peer, source, now);
        if host.is_due(now) {
            self.service.wake();
        }
        Ok(route.map_err(host_error)?.map(|route| address_of(peer, route)))
    }

    /// Tries `attempt` whenever there is news, until it has a value or the deadline has passed.
    pub(super) fn wait<T>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(value) = attempt()? {
            return Ok(Some(value));
        }
        let signal = Arc::new(Signal::new().map_err(system_error)?);
        let mut waiters = lock(&self.shared.waiters);
        waiters.retain(|waiter| waiter.strong_count() > 0);
        waiters.push(Arc::downgrade(&signal));
        drop(waiters);
        let runtime = self.shared.adapter.runtime();
        loop {
            signal.clear();
            let value = attempt()?;
            if value.is_some() || runtime.now() >= deadline {
                return Ok(value);
            }
            runtime.wait(&[signal.as_fd()], deadline);
        }
    }
}

struct Responder {
    shared: Arc<Shared>,
    queue: RawQueue,
    port: u8,
    alarm: Arc<Alarm>,
    /// The count of completion events when the queue was last armed.
    armed_at: Option<u8>,
    /// When to ask for the state of the link.
    link_due: Option<Instant>,
    waker: Waker,
    hub: Weak<Hub>,
}

impl Responder {
    fn serve(&mut self, now: Instant) -> Result<Option<Instant>> {
        self.shared.adapter.failure().map_or(Ok(()), Err)?;
        if self.link_due.is_some_and(|due| due <= now) {
            self.link_due = Some(now + LINK_POLL);
            let up = self.shared.adapter.port(self.port)?.state == PortState::ACTIVE;
            self.link_due.take_if(|_| up);
            lock(&self.shared.host).set_link(up, now);
        }
        let (mut host, mut received) = (lock(&self.shared.host), 0);
        while received < FRAMES_PER_STEP
            && let Some(bytes) = self.queue.receive()?
        {
            Frame::parse(&bytes).into_iter().for_each(|frame| host.receive(frame, now));
            received += 1;
        }
        let due = host.step(now);
        while self.queue.can_send()
            && let Some(frame) = host.next_frame()
        {
            frame.emit().map_or(Ok(()), |bytes| self.queue.send(bytes))?;
        }
        if host.take_news() {
            self.spread_news();
        }
        // An armed queue reports at once whatever is left in it.
        let events = self.alarm.events();
        if self.armed_at.replace(events) != Some(events) {
            self.queue.arm(events);
        }
        Ok(earliest(due, self.link_due))
    }

    fn spread_news(&self) {
        lock(&self.shared.waiters)
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|signal| signal.raise());
        self.waker.wake();
    }
}

impl Service for Responder {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.serve(now).unwrap_or_else(|error| {
            tracing::debug!("serving ARP on {}: {error}", self.shared.adapter.name());
            self.shared.adapter.failure().is_none().then(|| now + LINK_POLL)
        })
    }

    fn on_event(&mut self, event: &Event, now: Instant) {
        match event {
            Event::Port { port, .. } if *port == self.port => self.link_due = Some(now),
            Event::Fatal(_) => self.spread_news(),
            _ => {}
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.hub.upgrade().inspect(|hub| _ = lock(&hub.alarms).remove(&self.queue.cq_number()));
    }
}

fn address_of(peer: IpAddr, route: Route) -> Address {
    let mut global = GlobalRoute::new(Gid::from(peer));
    global.source_index = route.source_index;
    global.hop_limit = route.hop_limit;
    global.traffic_class = route.traffic_class;
    Address::ethernet(global, Mac(route.mac))
}
