//! An interface's place on the fabric, from the join of the broadcast group until the port changes.

mod connections;
mod diagnosis;
mod groups;
mod paths;
mod queues;
mod types;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use ferrib_inet::discovery::{ALL_NODES, question_group};
use ferrib_inet::neighbours::Lookup;
use ferrib_verbs::runtime::{Watch, earliest};
use ferrib_verbs::{QueuePair, Sender};
use ferrib_wire::internal::group_gid;
use ferrib_wire::{Gid, Mtu, PKey, Qpn};

use self::connections::Connections;
use self::groups::Groups;
use self::paths::Paths;
pub(crate) use self::queues::Queues;
use self::types::Progress;
pub(crate) use self::types::{Blocked, Resources, TxPath, Via};
use crate::address::HEADER_LEN;
use crate::network::{NextHop, Routes};
use crate::resolution::{Claim, Message, Resolution};
use crate::sa_query::Withdrawals;
use crate::{DropReason, Error, LinkAddress, MAX_MTU, Result, Status};

const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
pub(crate) const NO_CARRIER: &str = "the IPoIB interface on its network has no carrier";
const SILENCE: &str = "no IPoIB neighbour answers for it";

pub(crate) struct Link {
    own: LinkAddress,
    /// The partition, as a full member names it.
    pkey: PKey,
    /// Our entry for it in the port's table.
    entry: PKey,
    groups: Groups,
    paths: Paths,
    connections: Option<Connections>,
    /// Absent until the groups have been joined. The link has carrier once probing is over.
    resolution: Option<Resolution>,
    /// Whether a warning has said what follows from limited membership.
    has_warned: bool,
}

impl Link {
    pub(crate) fn new(
        resources: &Resources,
        queues: &Queues,
        ud_qp: &QueuePair,
        partition @ (_, pkey): (u16, PKey),
        now: Instant,
    ) -> Result<Self> {
        let qpn = ud_qp.number();
        let depth = queues::CONNECTED_SENDS;
        let connect = |receives| Connections::new(resources, qpn, partition, depth, receives);
        let connections = queues.shared_receives().map(connect).transpose()?;
        let broadcast = group_gid(Ipv4Addr::BROADCAST.into(), pkey);
        Ok(Self {
            own: LinkAddress { gid: resources.port.gid(0)?, qpn, connected: connections.is_some() },
            pkey: pkey.full(),
            entry: pkey,
            groups: Groups::new(ud_qp.control().clone(), pkey.full(), broadcast, now),
            paths: Paths::new(pkey.full()),
            connections,
            resolution: None,
            has_warned: false,
        })
    }

    pub(crate) fn has_carrier(&self) -> bool {
        self.resolution.as_ref().is_some_and(|resolution| resolution.detector().is_held())
    }

    pub(crate) fn status(&self) -> Status {
        match self.groups.broadcast_record.filter(|_| self.resolution.is_some()) {
            Some(_) if !self.has_carrier() => Status::Probing,
            Some(_) if self.own.connected => Status::Up { address: self.own, mtu: MAX_MTU },
            Some(group) => Status::Up { address: self.own, mtu: ip_mtu(group.mtu()) },
            None => {
                Status::Joining { group: self.groups.broadcast, error: self.groups.error.clone() }
            }
        }
    }

    /// Listens to the host's groups, and to those that our addresses imply.
    pub(crate) fn listen(
        &mut self,
        resources: &mut Resources,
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
        self.groups.listen(resources, all.map(|group| group_gid(group, self.pkey)).collect(), now);
    }

    /// Follows the subnet administrator and the CM. Returns when to come back.
    ///
    /// Unless our addresses are `held` from an earlier link, it fails if another host has one.
    pub(crate) fn step(
        &mut self,
        resources: &mut Resources,
        routes: &Routes,
        ud_qp: &QueuePair,
        held: bool,
        now: Instant,
    ) -> Result<Option<Instant>> {
        self.paths.step(resources, now);
        let groups = self.groups.step(resources, now);
        if let (Some(group), None) = (self.groups.broadcast_record, &self.resolution)
            && self.groups.is_settled()
        {
            ud_qp.control().set_qkey(group.qkey())?;
            self.resolution = Some(Resolution::new(self.own, routes.clone(), held, now));
        }
        if let Some(duplicate) = self.resolution.as_ref().and_then(|it| it.detector().duplicate()) {
            return Err(Error::Invalid(duplicate.into()));
        }
        let silent = self.resolution.as_mut().and_then(Resolution::take_silent);
        if let Some(silent) = silent
            && !self.entry.is_full()
            && !self.has_warned
        {
            self.has_warned = true;
            tracing::warn!("{silent} does not answer. {}", limited_member_hint(self.entry));
        }
        Ok(earliest(groups, self.connections.as_mut().and_then(|it| it.step(resources, now))))
    }

    /// Where `address` is, for the CM. It fails with a clause that says why that is not known.
    pub(crate) fn locate(
        &mut self,
        address: IpAddr,
        routes: &Routes,
        now: Instant,
    ) -> Result<Option<LinkAddress>, String> {
        let resolution = self.resolution.as_mut().filter(|it| it.detector().is_held());
        let resolution = resolution.ok_or(NO_CARRIER)?;
        if routes.has(address) {
            return Ok(Some(self.own));
        }
        match resolution.lookup(address, now) {
            Lookup::Found(link) => Ok(Some(link)),
            Lookup::Pending => Ok(None),
            Lookup::Full => Err("its IPoIB interface is looking for too many others".into()),
            Lookup::Silent if self.entry.is_full() => Err(SILENCE.into()),
            Lookup::Silent => Err(format!("{SILENCE}. {}", limited_member_hint(self.entry))),
        }
    }

    pub(crate) fn pkey(&self) -> PKey {
        self.pkey
    }

    pub(crate) fn resolution(&mut self) -> Option<&mut Resolution> {
        self.resolution.as_mut()
    }

    /// How a packet gets to `hop`. The host's packets (`from_host`) need carrier, and may use a
    /// connection. Our own ARP needs none, and goes by datagram.
    pub(crate) fn resolve(
        &mut self,
        resources: &Resources,
        hop: NextHop,
        from_host: bool,
        now: Instant,
    ) -> Result<TxPath, Blocked> {
        let (Some(resolution), Some(group)) = (&mut self.resolution, &self.groups.broadcast_record)
        else {
            return Err(Blocked::Drop(DropReason::NoCarrier));
        };
        if from_host && !resolution.detector().is_held() {
            return Err(Blocked::Drop(DropReason::NoCarrier));
        }
        let qkey = group.qkey();
        let group_mtu = group.mtu();
        let peer = match hop {
            NextHop::Group(ip) => {
                let path = self.groups.resolve(resources, group_gid(ip, self.pkey), now);
                let via =
                    Via::Datagram(path.or_drop(DropReason::NoGroup)?.clone(), Qpn::MULTICAST, qkey);
                return Ok(TxPath { via, mtu: ip_mtu(group_mtu) });
            }
            NextHop::Interface(peer) => peer,
            NextHop::Neighbour(ip) => match resolution.lookup(ip, now) {
                Lookup::Found(peer) => peer,
                Lookup::Pending => return Err(Blocked::Wait),
                Lookup::Silent | Lookup::Full => {
                    return Err(Blocked::Drop(DropReason::Unresolved));
                }
            },
        };
        let path = self.paths.resolve(resources, peer.gid, now).or_drop(DropReason::NoPath)?;
        let connections = self.connections.as_mut().filter(|_| from_host && peer.connected);
        match connections.map_or(Progress::Failed, |it| it.resolve(resources, peer, now)) {
            Progress::Done(mtu) => Ok(TxPath { via: Via::Connection(peer), mtu }),
            Progress::Waiting => Err(Blocked::Wait),
            Progress::Failed => Ok(TxPath {
                via: Via::Datagram(path.handle.clone(), peer.qpn, qkey),
                mtu: ip_mtu(group_mtu.min(Some(path.mtu))),
            }),
        }
    }

    pub(crate) fn connection(&mut self, peer: LinkAddress) -> Option<&mut QueuePair> {
        self.connections.as_mut()?.queue_pair(peer)
    }

    /// Closes the connection whose QP has failed or stalled. The next packet opens another.
    pub(crate) fn close_connection(&mut self, qpn: Qpn) {
        self.connections.iter_mut().for_each(|connections| connections.close(qpn));
    }

    /// Whether a datagram is one that we sent to a group of which we are a member. It goes by the
    /// sender alone: our own QP, and our own GID in a GRH.
    pub(crate) fn is_own_multicast(&self, sender: &Sender) -> bool {
        sender.qpn == self.own.qpn && sender_gid(sender) == Some(self.own.gid)
    }

    /// Takes an ARP or neighbour discovery message. Returns the address that its sender claims.
    pub(crate) fn receive_resolution(
        &mut self,
        message: Message,
        sender: Option<&Sender>,
        now: Instant,
    ) -> Option<Claim> {
        if let (Some(peer), Some(sender)) = (message.link, sender) {
            let has_new_lid = self.paths.heard_from(peer.gid, sender.address.lid);
            if has_new_lid && let Some(connections) = &mut self.connections {
                connections.close_to(peer.gid);
            }
        }
        let link =
            |it: &Sender| Some(LinkAddress { gid: sender_gid(it)?, qpn: it.qpn, connected: false });
        let resolution = self.resolution.as_mut()?;
        let sender = sender.and_then(link);
        resolution.receive(message, sender, now);
        resolution.claim(&message, sender)
    }

    pub(crate) fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.connections.iter().for_each(|connections| connections.watch(watch));
    }

    pub(crate) fn leave(mut self, withdrawals: &mut Withdrawals) {
        self.groups.leave_all(withdrawals);
    }
}

fn limited_member_hint(pkey: PKey) -> String {
    format!(
        "This port has only limited membership (P_Key {pkey}), and two limited members cannot \
         talk: make one a full member, or check that the peer is up"
    )
}

fn sender_gid(sender: &Sender) -> Option<Gid> {
    sender.address.global.map(|route| route.gid)
}

/// The longest IP packet in a datagram.
fn ip_mtu(mtu: Option<Mtu>) -> usize {
    mtu.unwrap_or(Mtu::Bytes256).bytes() - HEADER_LEN
}
