//! Memberships of multicast groups. The program attaches its QP by itself.

use std::net::{IpAddr, Ipv4Addr};

use ferrib_cm::UDP_QKEY;
use ferrib_mad::internal::PendingExt;
use ferrib_mad::{Lease, MadPort};
use ferrib_verbs::{LinkLayer, Port, internal};
use ferrib_wire::internal::group_gid;
use ferrib_wire::mad::sa::{JoinState, McMemberRecord, Query};
use ferrib_wire::{Gid, PKey, Qpn};
use rustix::io::Errno;

use super::abi::{self, event, qp_type, space};
use super::address::Address;
use super::channel::Event;
use super::ids::{Ids, State};
use super::{Job, JobQueue};
use crate::Result;
use crate::uverbs::abi::AhAttributes;

const MAX_MEMBERSHIPS: usize = 1 << 16;

pub struct Membership {
    pub owner: u32,
    pub events_read: u32,
    uid: u64,
    lease: Option<Lease<McMemberRecord>>,
}

/// A program's request to join.
pub struct Join {
    pub uid: u64,
    pub group: Address,
    pub state: JoinState,
    /// The group that new ones take after, on InfiniBand.
    pub broadcast: McMemberRecord,
}

/// The IPoIB broadcast group of a partition, or zeros if there is none. This waits for the SA.
pub fn broadcast_group(port: &Port, pkey: PKey) -> McMemberRecord {
    let ask = || {
        let mgid = group_gid(Ipv4Addr::BROADCAST.into(), pkey);
        MadPort::open(port)?.sa()?.table(Query::new().with(McMemberRecord::MGID, mgid)).wait()
    };
    ask().unwrap_or_default().pop().unwrap_or_default()
}

impl Ids {
    /// Returns the membership's handle.
    pub fn join(&mut self, handle: u32, join: &Join, jobs: &JobQueue) -> Result<u32> {
        let id = &self[handle];
        id.expect_device()?;
        if id.qp_type != qp_type::UD || !matches!(id.state, State::Bound | State::AddressResolved) {
            return Err(Errno::INVAL);
        }
        self.channels[id.channel].check_room()?;
        let mut free = (1..).map(|step| self.last_membership.wrapping_add(step));
        let key = free.find(|key| !self.memberships.contains_key(key));
        let key = key.filter(|_| self.memberships.len() < MAX_MEMBERSHIPS).ok_or(Errno::NOMEM)?;
        let found = match self.port.link_layer() {
            LinkLayer::InfiniBand => self.ask_to_join(handle, key, join, jobs).map(|()| None)?,
            LinkLayer::Ethernet => Some(self.ethernet_group(handle, join.group)?),
        };
        self.last_membership = key;
        let membership = Membership { owner: handle, events_read: 0, uid: join.uid, lease: None };
        self.memberships.insert(key, membership);
        if let Some(address) = found {
            self.report_membership(key, Ok(address));
        }
        Ok(key)
    }

    fn ethernet_group(&self, handle: u32, group: Address) -> Result<ferrib_verbs::Address> {
        let group = Some(group.host()).filter(IpAddr::is_multicast).ok_or(Errno::INVAL)?;
        let source = Some(self[handle].source.host()).filter(|it| it.is_ipv4() == group.is_ipv4());
        let address = internal::try_resolve(&self.port, group, source);
        address.inspect_err(|error| tracing::warn!("{error}")).ok().flatten().ok_or(Errno::NODEV)
    }

    fn ask_to_join(&mut self, handle: u32, key: u32, join: &Join, jobs: &JobQueue) -> Result<()> {
        /// Of a GID that the SA has chosen, in the place of IPoIB's signature.
        const ASSIGNED: u16 = 0xa01b;
        let id = &mut self[handle];
        let mgid = match (join.group, join.group.host()) {
            (group, _) if group.is_wildcard() => Gid::default(),
            (Address::Ib(address), _) => Gid(address.gid),
            (_, IpAddr::V6(ip)) if ip.is_multicast() && ip.segments()[1] == ASSIGNED => {
                Gid(ip.octets())
            }
            (_, ip) => {
                let mut mgid = group_gid(ip, id.pkey());
                // The signature keeps these groups apart from IPoIB's own.
                mgid.0[3] = if id.space == space::UDP { 0x01 } else { mgid.0[3] };
                mgid
            }
        };
        let like = join.broadcast;
        let mut settings = Query::new()
            .with(McMemberRecord::QKEY, *id.qkey.get_or_insert(UDP_QKEY))
            .with(McMemberRecord::PKEY, id.pkey())
            .with(McMemberRecord::SL, like.sl())
            .with(McMemberRecord::FLOW_LABEL, like.flow_label())
            .with(McMemberRecord::TRAFFIC_CLASS, like.traffic_class());
        if id.space == space::IPOIB {
            settings = settings
                .with(McMemberRecord::RATE_SELECTOR, like.rate_selector())
                .with(McMemberRecord::RATE, like.rate())
                .with(McMemberRecord::MTU_SELECTOR, like.mtu_selector())
                .with(McMemberRecord::MTU, like.mtu())
                .with(McMemberRecord::HOP_LIMIT, like.hop_limit());
        }
        let sa = MadPort::open(&self.port).and_then(|port| port.sa()).or(Err(Errno::IO))?;
        let jobs = jobs.clone();
        sa.join(mgid, join.state, settings).then(move |lease| jobs.push(Job::Joined(key, lease)));
        Ok(())
    }

    pub fn on_joined(&mut self, key: u32, lease: ferrib_mad::Result<Lease<McMemberRecord>>) {
        let Some(membership) = self.memberships.get_mut(&key) else { return };
        let outcome = lease.map(|lease| membership.lease.insert(lease).address());
        let outcome = outcome.map_err(|error| {
            tracing::warn!("a program cannot join a multicast group: {error}");
            if error.status().is_some() { Errno::INVAL } else { Errno::TIMEDOUT }
        });
        self.report_membership(key, outcome);
    }

    fn report_membership(&mut self, key: u32, outcome: Result<ferrib_verbs::Address>) {
        let Some(&Membership { owner, uid, .. }) = self.memberships.get(&key) else { return };
        let event = match outcome {
            Ok(address) => {
                tracing::info!("a program has joined a multicast group");
                let address = AhAttributes::of(&address, self.port.number());
                let qkey = self[owner].qkey.get_or_insert(UDP_QKEY).get();
                let event = abi::Event::new(event::MULTICAST_JOIN, 0);
                event.with_datagram(Qpn::MULTICAST.get(), qkey, address, &[])
            }
            Err(error) => abi::Event::failure(event::MULTICAST_ERROR, error),
        };
        let channel = self[owner].channel;
        self.channels[channel].push(Event { owner, record: abi::Event { uid, id: key, ..event } });
    }

    /// Returns how many of the membership's events the program has read.
    pub fn leave(&mut self, channel: usize, key: u32) -> Result<u32> {
        self.find(channel, self.memberships.get(&key).ok_or(Errno::NOENT)?.owner)?;
        self.channels[channel].extract(|it| it.record.is_of_group() && it.record.id == key);
        Ok(self.memberships.remove(&key).map_or(0, |membership| membership.events_read))
    }
}
