//! The task that runs an interface: it follows the port, moves packets, and ends in order.

mod addresses;
mod receive;
mod transmit;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ferrib_cm::Ats;
use ferrib_cm::internal::{ResolverHandle, add_resolver};
use ferrib_mad::MadPort;
use ferrib_verbs::internal;
use ferrib_verbs::runtime::polling::Polling;
use ferrib_verbs::runtime::{Task, Watch, earliest};
use ferrib_verbs::{Event, Events, Port, PortChange, QueuePair};
use ferrib_wire::PKey;

use self::addresses::Sources;
use self::transmit::Outgoing;
use crate::ats::AtsRecords;
use crate::cm_resolver::CmResolver;
use crate::dhcp::{self, ClientId};
use crate::host::Host;
use crate::interface::Shared;
use crate::link::{Link, Queues, Resources};
use crate::network::Routes;
use crate::sa_query::Withdrawals;
use crate::{Mode, Result, Status, address};

/// How many packets move in one direction before the other has its turn.
const BATCH: usize = 64;
/// How long a stop waits for the sends that are in flight.
const DRAINING: Duration = Duration::from_secs(1);
/// How long it then waits for the subnet administrator.
const WITHDRAWING: Duration = Duration::from_secs(2);

pub(crate) struct InterfaceTask {
    shared: Arc<Shared>,
    phase: Phase,
}

enum Phase {
    Running(Box<Running>),
    /// Nothing is left but records in the subnet administrator. The port stays open for them.
    Withdrawing {
        resources: Box<Resources>,
        until: Instant,
        status: Status,
    },
    Ended,
}

struct Running {
    shared: Arc<Shared>,
    host: Box<dyn Host>,
    /// The addresses and gateways at present, which come from `sources`.
    routes: Routes,
    sources: Sources,
    dhcp: Option<dhcp::Client>,
    wanted_pkey: Option<PKey>,
    host_groups: Vec<IpAddr>,
    events: Events,
    /// Whether the port has changed since it was last looked at.
    port_changed: bool,
    /// Present while the port is active and in the partition.
    link: Option<Link>,
    /// Kept when the link goes, unless our entry in the P_Key table changes.
    membership: Option<Membership>,
    queues: Queues,
    /// Packets that wait for a neighbour, a path, a group, a connection or a buffer.
    waiting: VecDeque<Outgoing>,
    cm_resolver: Arc<CmResolver>,
    resolver_handle: ResolverHandle,
    /// The MTU that the host has been told, while there is carrier.
    carrier: Option<usize>,
    /// The partition in which a link has found no other host with our addresses.
    addresses_held_in: Option<PKey>,
    /// Until then the sleeping task takes no packets from the host: see [`Queues::holds_host_until`].
    host_held_until: Option<Instant>,
    polling: Polling,
    draining_until: Option<Instant>,
    resources: Resources,
}

/// What the interface has for as long as the port is in its partition.
struct Membership {
    /// The index and the value of our entry in the P_Key table.
    partition: (u16, PKey),
    ud_qp: QueuePair,
    ats_records: AtsRecords,
}

impl InterfaceTask {
    pub(crate) fn new(
        port: Port,
        mode: Mode,
        pkey: Option<PKey>,
        routes: Routes,
        uses_dhcp: bool,
        shared: Arc<Shared>,
        host: Box<dyn Host>,
    ) -> Result<Self> {
        let mad = MadPort::open(&port)?;
        let pd = port.device().create_pd()?;
        let queues = Queues::new(&pd, mode)?;
        let wake = Arc::clone(&shared.wake);
        let cm_resolver = CmResolver::new(routes.clone(), &wake);
        let resolver_handle = add_resolver(&port, &cm_resolver)?;
        let sa = mad.sa()?;
        let cq = queues.cq.handle().clone();
        let withdrawals = Withdrawals::new(&wake);
        let guid = port.attributes()?.guid;
        let runtime = &shared.runtime;
        let dhcp =
            uses_dhcp.then(|| dhcp::Client::new(ClientId(guid), runtime.random(), runtime.now()));
        let running = Running {
            shared: Arc::clone(&shared),
            host,
            sources: Sources::new(routes.clone(), address::link_local(guid).into()),
            routes,
            dhcp,
            wanted_pkey: pkey,
            host_groups: Vec::new(),
            events: port.device().events()?,
            port_changed: true,
            link: None,
            membership: None,
            queues,
            waiting: VecDeque::new(),
            cm_resolver,
            resolver_handle,
            carrier: None,
            addresses_held_in: None,
            host_held_until: None,
            polling: Polling::default(),
            draining_until: None,
            resources: Resources { port, sa, pd, cq, wake, withdrawals },
        };
        Ok(Self { shared, phase: Phase::Running(Box::new(running)) })
    }

    fn end(&mut self, status: Status, now: Instant) -> Option<Instant> {
        if let Phase::Running(running) = std::mem::replace(&mut self.phase, Phase::Ended) {
            let resources = Box::new(running.tear_down());
            self.phase = Phase::Withdrawing { resources, until: now + WITHDRAWING, status };
        }
        Some(now)
    }
}

impl Drop for InterfaceTask {
    /// Wakes whoever watches the status. The runtime logs the panic's own message.
    fn drop(&mut self) {
        if std::thread::panicking() {
            let why = "its thread panicked; this is a bug, so please report it";
            self.shared.set_status(Status::Failed(why.into()));
        }
    }
}

impl Task for InterfaceTask {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        self.shared.wake.clear();
        if let (Phase::Running(running), true) = (&mut self.phase, self.shared.is_stopping()) {
            running.waiting.clear();
            running.draining_until.get_or_insert(now + DRAINING);
        }
        match &mut self.phase {
            Phase::Running(running) if running.has_drained(now) => self.end(Status::Stopped, now),
            Phase::Running(running) => match running.step(now) {
                Ok(next) => next,
                Err(error) => self.end(Status::Failed(error.to_string()), now),
            },
            Phase::Withdrawing { resources, until, status } => {
                if !resources.withdrawals.poll() && now < *until {
                    return Some(*until);
                }
                let status = status.clone();
                self.phase = Phase::Ended;
                self.shared.set_status(status);
                None
            }
            Phase::Ended => None,
        }
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.shared.wake.as_fd());
        let Phase::Running(running) = &self.phase else { return };
        watch.readable(running.events.as_fd());
        watch.readable(running.queues.cq.as_fd());
        running.host.networks_descriptor().into_iter().for_each(|it| watch.readable(it));
        running.link.iter().for_each(|link| link.watch(watch));
        let has_room =
            running.host_held_until.is_none() && running.queues.send_buffers.available() > 0;
        if running.draining_until.is_none() && has_room {
            watch.readable(running.host.descriptor());
        }
    }
}

impl Running {
    fn step(&mut self, now: Instant) -> Result<Option<Instant>> {
        self.take_events()?;
        if self.port_changed {
            self.port_changed = false;
            self.check_port(now)?;
        }
        let control = self.run_control(now)?;
        let moved = self.move_packets(now)?;
        if moved {
            self.polling = Polling::default();
            return Ok(Some(now));
        }
        let runtime = self.resources.port.device().runtime();
        if self.polling.spins(runtime, now) {
            // Yield, since the programs that send the next packets may need this very CPU.
            runtime.pause(Duration::ZERO);
            return Ok(Some(now));
        }
        self.queues.cq.arm();
        let neighbours = self.link.as_mut().and_then(|link| link.resolution()?.deadline());
        let stall = self.queues.oldest_send().map(|(_, stall)| stall).filter(|&stall| stall > now);
        self.host_held_until = self.queues.holds_host_until(now);
        let host = earliest(self.host_held_until, self.host.deadline());
        let dhcp = self.dhcp.as_ref().filter(|_| self.draining_until.is_none());
        let dhcp = dhcp.and_then(dhcp::Client::deadline);
        Ok([control, neighbours, stall, host, dhcp, self.draining_until]
            .into_iter()
            .flatten()
            .min())
    }

    /// Returns whether anything moved, in which case there may be more.
    fn move_packets(&mut self, now: Instant) -> Result<bool> {
        let mut moved = self.poll_completions(now);
        self.close_stalled_connection(now);
        if let Some(membership) = &mut self.membership {
            self.queues.refill(&mut membership.ud_qp);
        }
        if self.draining_until.is_none() {
            moved |= self.run_dhcp(now);
            moved |= self.transmit(now)?;
        }
        self.host.flush();
        Ok(moved)
    }

    fn take_events(&mut self) -> Result<()> {
        while let Some(event) = self.events.poll() {
            match event {
                Event::Fatal(error) => return Err(error.into()),
                Event::Port { port, change, .. } if port == self.resources.port.number() => {
                    self.port_changed = true;
                    if change != PortChange::PKeyTable {
                        self.drop_link();
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Looks at the port, and makes a link on it if it can have one.
    fn check_port(&mut self, now: Instant) -> Result<()> {
        let port = &self.resources.port;
        if let Some(obstacle) = internal::obstacle(&port.attributes()?) {
            self.drop_link();
            self.shared.set_status(Status::WaitingForPort(obstacle));
            return Ok(());
        }
        let partition = self.find_partition()?;
        if self.membership.as_ref().map(|it| it.partition) != partition {
            self.drop_membership();
        }
        let Some(partition @ (index, pkey)) = partition else {
            self.shared.set_status(Status::WaitingForPKey(self.wanted_pkey));
            return Ok(());
        };
        let membership = match &mut self.membership {
            Some(membership) => membership,
            none => none.insert(Membership {
                partition,
                ud_qp: self.queues.datagram_qp(&self.resources, index)?,
                ats_records: AtsRecords::new(
                    Ats::open(&self.resources.port)?.pkey(pkey.full()),
                    &self.routes,
                    &self.resources.wake,
                    now,
                ),
            }),
        };
        if self.link.is_none() {
            let link = Link::new(&self.resources, &self.queues, &membership.ud_qp, partition, now)?;
            self.link.insert(link).listen(
                &mut self.resources,
                &self.routes,
                &self.host_groups,
                now,
            );
        }
        Ok(())
    }

    /// Our best entry for the wanted partition, or else for the first in the table.
    fn find_partition(&self) -> Result<Option<(u16, PKey)>> {
        let table = self.resources.port.pkeys()?;
        let wanted = self.wanted_pkey.or(table.iter().copied().find(|pkey| pkey.partition() != 0));
        let members =
            (0..).zip(table).filter(|(_, it)| wanted.is_some_and(|to| it.matches(to.full())));
        Ok(members.min_by_key(|(_, pkey)| !pkey.is_full()))
    }

    /// Does all but move packets. Returns when to come back.
    fn run_control(&mut self, now: Instant) -> Result<Option<Instant>> {
        self.resources.withdrawals.poll();
        self.follow_host_addresses(now);
        if let Some(groups) = self.host.groups(now).filter(|groups| *groups != self.host_groups) {
            self.host_groups = groups;
            if let Some(link) = &mut self.link {
                link.listen(&mut self.resources, &self.routes, &self.host_groups, now);
            }
        }
        let (Some(link), Some(membership)) = (&mut self.link, &mut self.membership) else {
            return Ok(None);
        };
        let held = self.addresses_held_in == Some(link.pkey());
        let next = link.step(&mut self.resources, &self.routes, &membership.ud_qp, held, now)?;
        let held = held || link.has_carrier();
        self.addresses_held_in = held.then_some(link.pkey());
        let ats_records = Some(&mut membership.ats_records).filter(|_| held);
        let ats_due = ats_records.and_then(|it| it.step(&self.resources.wake, now));
        if held && !membership.ats_records.is_storing() {
            self.shared.has_tried_ats.store(true, Ordering::Release);
        }
        let status = link.status();
        self.set_carrier(if let Status::Up { mtu, .. } = status { Some(mtu) } else { None });
        self.shared.set_status(self.with_lease(status));
        Ok(earliest(next, ats_due))
    }

    /// An interface that uses DHCP is not up without a lease.
    fn with_lease(&self, link: Status) -> Status {
        match (&link, &self.dhcp, self.sources.lease) {
            (Status::Up { .. }, Some(client), None) => {
                Status::WaitingForLease { client_id: client.id().to_string() }
            }
            _ => link,
        }
    }

    fn set_carrier(&mut self, mtu: Option<usize>) {
        if self.carrier != mtu {
            self.carrier = mtu;
            self.host.set_carrier(mtu);
            if let Some(client) = &mut self.dhcp {
                client.set_link(mtu.is_some(), self.shared.runtime.now());
            }
        }
    }

    fn drop_link(&mut self) {
        self.set_carrier(None);
        if let Some(link) = self.link.take() {
            link.leave(&mut self.resources.withdrawals);
        }
    }

    fn drop_membership(&mut self) {
        self.drop_link();
        if let Some(membership) = self.membership.take() {
            membership.ats_records.withdraw(&mut self.resources.withdrawals);
        }
    }

    /// Whether a stop has been asked for, and the sends in flight have ended or had their time.
    fn has_drained(&self, now: Instant) -> bool {
        self.draining_until.is_some_and(|until| until <= now || self.queues.oldest_send().is_none())
    }

    /// Destroys the queues, which counts every packet that is left.
    fn tear_down(mut self) -> Resources {
        self.drop_membership();
        self.shared.set_lease(None);
        self.resources
    }
}

#[cfg(test)]
mod tests {
    use ferrib_verbs::runtime::Runtime;

    use super::*;
    use crate::Interface;

    struct Broken {
        _task: InterfaceTask,
    }

    impl Task for Broken {
        fn step(&mut self, _now: Instant) -> Option<Instant> {
            panic!("on purpose");
        }

        fn watch<'a>(&'a self, _watch: &mut Watch<'a>) {}
    }

    #[test]
    fn a_panic_of_its_task_fails_the_interface() {
        let shared = Shared::new(&Runtime::system()).unwrap();
        let task = InterfaceTask { shared: Arc::clone(&shared), phase: Phase::Ended };
        let handle = shared.runtime.spawn("broken", Broken { _task: task }).unwrap();
        let error = Interface::new(shared, handle).wait_up(Duration::from_secs(60)).unwrap_err();
        assert!(error.to_string().contains("its thread panicked"), "{error}");
    }
}
