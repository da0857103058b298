//! A [`Host`] at work on a port's raw queue.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ferrib_hca::provider::{Provider, RawQueue};
use ferrib_inet::ethernet::IpConfigExt;
use ferrib_inet::ethernet::{Frame, Host, IpConfig, Route};
use ferrib_wire::mad::smp::PortState;
use ferrib_wire::{Gid, Mac};

use super::host_error;
use crate::control::Dispatcher;
use crate::cq::CompletionChannel;
use crate::runtime::{Signal, earliest};
use crate::services::{self, Service, ServiceHandle, Waker};
use crate::{Address, Error, Event, GlobalRoute, Port, Result, lock, system_error};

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
    provider: Arc<dyn Provider>,
    host: Mutex<Host>,
    waiters: Mutex<Vec<Weak<Signal>>>,
}

/// Entries of the port's GID table, cleared when this is dropped.
struct GidTable {
    provider: Arc<dyn Provider>,
    port: u8,
    len: u16,
}

impl Drop for GidTable {
    fn drop(&mut self) {
        // If this fails, so has the device.
        (0..self.len)
            .for_each(|index| _ = self.provider.set_roce_address(self.port, index, None, None));
    }
}

impl Interface {
    pub(super) fn start(port: &Port, config: &IpConfig) -> Result<Self> {
        let provider = port.device().provider();
        let dispatcher = port.device().dispatcher();
        let number = port.number();
        let attributes = port.attributes()?;
        let mac =
            attributes.mac.ok_or_else(|| Error::unsupported("the port has no MAC address"))?;
        let host = Host::new(mac.0, Gid::link_local(attributes.guid).0.into(), config.clone());
        let mut gids = GidTable { provider: provider.clone(), port: number, len: 0 };
        for address in host.addresses() {
            provider.set_roce_address(number, gids.len, Some(address), config.vlan_id())?;
            gids.len += 1;
        }
        let queue = provider.create_raw_queue(number, &host.groups())?;
        let channel = Arc::new(CompletionChannel::new()?);
        lock(&dispatcher.channels).insert(queue.cq_number(), channel.clone());
        let shared = Arc::new(Shared {
            provider: provider.clone(),
            host: host.into(),
            waiters: Mutex::default(),
        });
        let service = services::start(
            port.device(),
            Responder {
                shared: shared.clone(),
                queue,
                port: number,
                channel,
                armed_at: None,
                link_due: Some(provider.runtime().now()),
                waker: services::waker(port.device()),
                dispatcher: Arc::downgrade(dispatcher),
            },
        );
        Ok(Self { config: config.clone(), service, shared, _gids: gids })
    }

    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        lock(&self.shared.host).addresses().collect()
    }

    pub(super) fn has_link(&self) -> bool {
        lock(&self.shared.host).has_link()
    }

    pub(super) fn is_ready(&self) -> Result<bool> {
        self.shared.provider.check()?;
        lock(&self.shared.host).is_ready().map_err(host_error)
    }

    pub(super) fn forget_silence(&self, peer: IpAddr) {
        lock(&self.shared.host).forget_silence(peer, self.shared.provider.runtime().now());
    }

    pub(super) fn try_resolve(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
    ) -> Result<Option<Address>> {
        self.is_ready()?;
        let now = self.shared.provider.runtime().now();
        let mut host = lock(&self.shared.host);
        let route = host.resolve(peer, source, now);
        if host.is_due(now) {
            self.service.wake();
        }
        Ok(route.map_err(host_error)?.map(|route| address_of(peer, route)))
    }

    /// Tries `attempt` whenever the host has changed, until it has a value or the deadline has passed.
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
        let runtime = self.shared.provider.runtime();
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
    queue: Box<dyn RawQueue>,
    port: u8,
    channel: Arc<CompletionChannel>,
    /// The count of completion events when the queue was last armed.
    armed_at: Option<u8>,
    /// When to ask for the state of the link.
    link_due: Option<Instant>,
    waker: Waker,
    dispatcher: Weak<Dispatcher>,
}

impl Responder {
    fn serve(&mut self, now: Instant) -> Result<Option<Instant>> {
        self.shared.provider.check()?;
        if self.link_due.is_some_and(|due| due <= now) {
            self.link_due = Some(now + LINK_POLL);
            let up = self.shared.provider.port(self.port)?.state == PortState::ACTIVE;
            self.link_due.take_if(|_| up);
            lock(&self.shared.host).set_link(up, now);
        }
        let mut host = lock(&self.shared.host);
        let mut received = 0;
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
        if host.take_changed() {
            self.wake_waiters();
        }
        // An armed queue reports at once whatever is left in it.
        let events = self.channel.events();
        if self.armed_at != Some(events) {
            self.armed_at = Some(events);
            self.queue.arm(events);
        }
        Ok(earliest(due, self.link_due))
    }

    fn wake_waiters(&self) {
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
            tracing::debug!("serving ARP on {}: {error}", self.shared.provider.name());
            self.shared.provider.check().is_ok().then(|| now + LINK_POLL)
        })
    }

    fn on_event(&mut self, event: &Event, now: Instant) {
        match event {
            Event::Port { port, .. } if *port == self.port => self.link_due = Some(now),
            Event::Fatal(_) => self.wake_waiters(),
            _ => {}
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.dispatcher
            .upgrade()
            .inspect(|dispatcher| _ = lock(&dispatcher.channels).remove(&self.queue.cq_number()));
    }
}

fn address_of(peer: IpAddr, route: Route) -> Address {
    let mut global = GlobalRoute::new(Gid::from(peer));
    global.source_index = route.source_index;
    global.hop_limit = route.hop_limit;
    global.traffic_class = route.traffic_class;
    Address::ethernet(global, Mac(route.mac))
}
