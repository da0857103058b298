//! An interface's place on the fabric, from the join of the broadcast group until the port changes.

mod connections;
mod diagnosis;
mod groups;
mod paths;
mod queues;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use ferrib_inet::discovery::{ALL_NODES, question_group};
use ferrib_inet::neighbours::Lookup;
use ferrib_mad::Sa;
use ferrib_verbs::runtime::{Signal, Watch, earliest};
use ferrib_verbs::{AddressHandle, CqHandle, Port, ProtectionDomain, QueuePair, Sender};
use ferrib_wire::{Gid, Mtu, PKey, QKey, Qpn};

use self::connections::Connections;
use self::groups::Groups;
use self::paths::Paths;
pub(crate) use self::queues::Queues;
use crate::address::{HEADER_LEN, group_gid};
use crate::awaited::Withdrawals;
use crate::network::{Hop, Routes};
use crate::resolution::{Message, Resolution};
use crate::{DropReason, Error, LinkAddress, MAX_MTU, Result, Status};

const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
pub(crate) const NO_CARRIER: &str = "the IPoIB interface on its network has no carrier";
const SILENCE: &str = "no IPoIB neighbour answers for it";

/// What the parts of a link share, for as long as the interface runs.
pub(crate) struct Services {
    pub(crate) port: Port,
    pub(crate) sa: Sa,
    pub(crate) pd: ProtectionDomain,
    pub(crate) cq: CqHandle,
    pub(crate) wake: Arc<Signal>,
    pub(crate) withdrawals: Withdrawals,
}

enum Progress<T> {
    Done(T),
    Waiting,
    Failed,
}

impl<T> Progress<T> {
    fn or_drop(self, reason: DropReason) -> Result<T, Obstacle> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Waiting => Err(Obstacle::Wait),
            Self::Failed => Err(Obstacle::Drop(reason)),
        }
    }
}

/// Why a packet cannot leave now.
#[derive(Clone, Copy)]
pub(crate) enum Obstacle {
    Wait,
    Drop(DropReason),
}

/// How a packet leaves, and how long it may be.
pub(crate) struct Way {
    pub(crate) exit: Exit,
    pub(crate) mtu: usize,
}

pub(crate) enum Exit {
    Datagram(AddressHandle, Qpn, QKey),
    Connection(LinkAddress),
}

pub(crate) struct Link {
    own: LinkAddress,
    /// The partition, as a full member names it.
    pkey: PKey,
    /// Our entry for it in the port's table.
    entry: PKey,
    groups: Groups,
    paths: Paths,
    connections: Option<Connections>,
    /// Absent until the groups have been joined. The link has carrier once this holds its claim.
    resolution: Option<Resolution>,
    /// Whether a warning has said what follows from limited membership.
    has_warned: bool,
}

impl Link {
    pub(crate) fn new(
        services: &Services,
        queues: &Queues,
        datagrams: &QueuePair,
        partition @ (_, pkey): (u16, PKey),
        now: Instant,
    ) -> Result<Self> {
        let (qpn, depth) = (datagrams.number(), queues::CONNECTED_SENDS);
        let connect = |receives| Connections::new(services, qpn, partition, depth, receives);
        let connections = queues.shared_receives().map(connect).transpose()?;
        let broadcast = group_gid(Ipv4Addr::BROADCAST.into(), pkey);
        Ok(Self {
            own: LinkAddress { gid: services.port.gid(0)?, qpn, connected: connections.is_some() },
            pkey: pkey.full(),
            entry: pkey,
            groups: Groups::new(datagrams.control().clone(), pkey.full(), broadcast, now),
            paths: Paths::new(pkey.full()),
            connections,
            resolution: None,
            has_warned: false,
        })
    }

    pub(crate) fn has_carrier(&self) -> bool {
        self.resolution.as_ref().is_some_and(|resolution| resolution.claim().is_held())
    }

    pub(crate) fn status(&self) -> Status {
        match self.groups.template.filter(|_| self.resolution.is_some()) {
            Some(_) if !self.has_carrier() => Status::Probing,
            Some(_) if self.own.connected => Status::Up { address: self.own, mtu: MAX_MTU },
            Some(group) => Status::Up { address: self.own, mtu: payload(group.mtu()) },
            None => {
                Status::Joining { group: self.groups.broadcast, error: self.groups.error.clone() }
            }
        }
    }

    /// Listens to the host's groups, and to those that our addresses imply.
    pub(crate) fn listen(
        &mut self,
        services: &mut Services,
        routes: &Routes,
        host: &[IpAddr],
        now: Instant,
    ) {
        let implied =
            routes.addresses().map(question_group).chain([ALL_HOSTS.into(), ALL_NODES.into()]);
        // A scope of 1 ends at the interface.
        let leaves_host =
            |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.segments()[0] & 0xf <= 1);
        let all = implied.chain(host.iter().copied().filter(leaves_host));
        self.groups.listen(services, all.map(|group| group_gid(group, self.pkey)).collect(), now);
    }

    /// Follows the subnet administrator and the CM. Returns when to come back.
    ///
    /// Unless our addresses are `held` from an earlier link, it fails if another host has one.
    pub(crate) fn step(
        &mut self,
        services: &mut Services,
        routes: &Routes,
        datagrams: &QueuePair,
        held: bool,
        now: Instant,
    ) -> Result<Option<Instant>> {
        self.paths.step(services, now);
        let groups = self.groups.step(services, now);
        if let (Some(group), None) = (self.groups.template, &self.resolution)
            && self.groups.is_settled()
        {
            datagrams.control().set_qkey(group.qkey())?;
            self.resolution = Some(Resolution::new(self.own, routes.clone(), held, now));
        }
        if let Some(loss) = self.resolution.as_ref().and_then(|it| it.claim().loss()) {
            return Err(Error::Invalid(loss.into()));
        }
        if let Some(silent) = self.resolution.as_mut().and_then(Resolution::take_silent)
            && !self.entry.is_full()
            && !self.has_warned
        {
            self.has_warned = true;
            tracing::warn!("{silent} does not answer. {}", limited_advice(self.entry));
        }
        Ok(earliest(groups, self.connections.as_mut().and_then(|it| it.step(services, now))))
    }

    /// Where `address` is, for the CM. It fails with a clause that says why that is not known.
    pub(crate) fn locate(
        &mut self,
        address: IpAddr,
        routes: &Routes,
        now: Instant,
    ) -> Result<Option<LinkAddress>, String> {
        let resolution = self.resolution.as_mut().filter(|it| it.claim().is_held());
        let resolution = resolution.ok_or(NO_CARRIER)?;
        if routes.has(address) {
            return Ok(Some(self.own));
        }
        match resolution.lookup(address, now) {
            Lookup::Found(link) => Ok(Some(link)),
            Lookup::Pending => Ok(None),
            Lookup::Full => Err("its IPoIB interface is looking for too many others".into()),
            Lookup::Silent if self.entry.is_full() => Err(SILENCE.into()),
            Lookup::Silent => Err(format!("{SILENCE}. {}", limited_advice(self.entry))),
        }
    }

    pub(crate) fn pkey(&self) -> PKey {
        self.pkey
    }

    pub(crate) fn resolution(&mut self) -> Option<&mut Resolution> {
        self.resolution.as_mut()
    }

    /// How a packet gets to `hop`. Only if `bulk` is set may that be over a connection, and then
    /// it needs carrier.
    pub(crate) fn way(
        &mut self,
        services: &Services,
        hop: Hop,
        bulk: bool,
        now: Instant,
    ) -> Result<Way, Obstacle> {
        let (Some(resolution), Some(group)) = (&mut self.resolution, &self.groups.template) else {
            return Err(Obstacle::Drop(DropReason::NoCarrier));
        };
        if bulk && !resolution.claim().is_held() {
            return Err(Obstacle::Drop(DropReason::NoCarrier));
        }
        let (qkey, group_mtu) = (group.qkey(), group.mtu());
        let peer = match hop {
            Hop::Group(ip) => {
                let way = self.groups.way(services, group_gid(ip, self.pkey), now);
                let exit =
                    Exit::Datagram(way.or_drop(DropReason::NoGroup)?.clone(), Qpn::MULTICAST, qkey);
                return Ok(Way { exit, mtu: payload(group_mtu) });
            }
            Hop::Interface(peer) => peer,
            Hop::Neighbour(ip) => match resolution.lookup(ip, now) {
                Lookup::Found(peer) => peer,
                Lookup::Pending => return Err(Obstacle::Wait),
                Lookup::Silent | Lookup::Full => {
                    return Err(Obstacle::Drop(DropReason::Unresolved));
                }
            },
        };
        let path = self.paths.way(services, peer.gid, now).or_drop(DropReason::NoPath)?;
        let connections = self.connections.as_mut().filter(|_| bulk && peer.connected);
        match connections.map_or(Progress::Failed, |it| it.way(services, peer, now)) {
            Progress::Done(mtu) => Ok(Way { exit: Exit::Connection(peer), mtu }),
            Progress::Waiting => Err(Obstacle::Wait),
            Progress::Failed => Ok(Way {
                exit: Exit::Datagram(path.handle.clone(), peer.qpn, qkey),
                mtu: payload(group_mtu.min(Some(path.mtu))),
            }),
        }
    }

    pub(crate) fn connection(&mut self, peer: LinkAddress) -> Option<&mut QueuePair> {
        self.connections.as_mut()?.queue_pair(peer)
    }

    /// Closes the connection whose QP has failed or stalled. The next packet opens another.
    pub(crate) fn close(&mut self, qpn: Qpn) {
        self.connections.iter_mut().for_each(|connections| connections.close(qpn));
    }

    /// Whether a datagram is our own, come back from a group.
    pub(crate) fn is_echo(&self, sender: &Sender) -> bool {
        sender.qpn == self.own.qpn && sender_gid(sender) == Some(self.own.gid)
    }

    pub(crate) fn receive(&mut self, message: Message, sender: Option<&Sender>, now: Instant) {
        if let Some((peer, sender)) = message.link.zip(sender)
            && self.paths.heard_from(peer.gid, sender.address.lid)
        {
            self.connections.iter_mut().for_each(|connections| connections.close_to(peer.gid));
        }
        let link =
            |it: &Sender| Some(LinkAddress { gid: sender_gid(it)?, qpn: it.qpn, connected: false });
        if let Some(resolution) = &mut self.resolution {
            resolution.receive(message, sender.and_then(link), now);
        }
    }

    pub(crate) fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.connections.iter().for_each(|connections| connections.watch(watch));
    }

    pub(crate) fn leave(mut self, withdrawals: &mut Withdrawals) {
        self.groups.leave_all(withdrawals);
    }
}

fn limited_advice(pkey: PKey) -> String {
    format!(
        "This port has only limited membership (P_Key {pkey}), and two limited members cannot \
         talk: make one a full member, or check that the peer is up"
    )
}

fn sender_gid(sender: &Sender) -> Option<Gid> {
    sender.address.global.map(|route| route.gid)
}

/// The longest IP packet in a datagram.
fn payload(mtu: Option<Mtu>) -> usize {
    mtu.unwrap_or(Mtu::Bytes256).bytes() - HEADER_LEN
}
