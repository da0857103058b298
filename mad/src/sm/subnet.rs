//! What the subnet manager knows: one switch, and the ports cabled to it.

use std::collections::BTreeMap;

use ferrib_wire::internal::{SwitchInfo, gid_notice};
use ferrib_wire::mad::smp::{NodeDescription, NodeInfo, PortInfo};
use ferrib_wire::mad::{Notice, Timeout, Trap};
use ferrib_wire::{Gid, Guid, Lid, PKey};

use super::admin::{Groups, Services};

/// About 1 s, as OpenSM has it: software nodes can be as slow as the machine is busy.
pub(super) const SUBNET_TIMEOUT: Timeout = Timeout::new(18);
/// The switch's management port, which has a LID like an adapter's.
pub(super) const SWITCH: u8 = 0;

/// A port with a LID.
#[derive(Clone, Debug, Default)]
pub(super) struct Endpoint {
    pub node: NodeInfo,
    pub description: NodeDescription,
    pub port: PortInfo,
    pub pkeys: Vec<PKey>,
}

impl Endpoint {
    pub fn guid(&self) -> Guid {
        self.node.port_guid()
    }

    pub fn gid(&self) -> Gid {
        Gid::link_local(self.guid())
    }

    pub fn lid(&self) -> Lid {
        self.port.lid()
    }

    pub fn is_member(&self, pkey: PKey) -> bool {
        self.pkeys.iter().any(|ours| ours.matches(pkey.full()))
    }

    /// Our P_Keys that `other` accepts. A port reaches itself as a limited member too.
    pub fn shared_pkeys(&self, other: &Self) -> impl Iterator<Item = PKey> {
        self.pkeys.iter().copied().filter(|&ours| {
            let ours = if self.guid() == other.guid() { ours.full() } else { ours };
            other.pkeys.iter().any(|theirs| theirs.matches(ours))
        })
    }

    pub fn sees(&self, other: &Self) -> bool {
        self.guid() == other.guid() || self.shared_pkeys(other).next().is_some()
    }
}

/// What a notice is about, which decides who may hear of it.
pub(super) enum Subject {
    /// A port, as it was then. It may have left since.
    Port(Box<Endpoint>),
    /// A group in this partition.
    Group(PKey),
}

impl Subject {
    pub fn port(endpoint: &Endpoint) -> Self {
        Self::Port(Box::new(endpoint.clone()))
    }

    pub fn is_visible_to(&self, subscriber: &Endpoint) -> bool {
        match self {
            Self::Port(port) => subscriber.sees(port),
            Self::Group(pkey) => subscriber.is_member(*pkey),
        }
    }
}

/// Events that subscribers have yet to hear of.
pub(super) type Notices = Vec<(Notice, Subject)>;

#[derive(Default)]
pub(super) struct Subnet {
    pub switch: SwitchInfo,
    /// The switch's own side of each link.
    pub links: BTreeMap<u8, PortInfo>,
    /// By the switch port that leads to each.
    pub endpoints: BTreeMap<u8, Endpoint>,
    pub groups: Groups,
    pub services: Services,
    pub notices: Notices,
    /// The forwarding tables may no longer match.
    pub reroute: bool,
}

impl Subnet {
    pub fn by_lid(&self, lid: Lid) -> Option<&Endpoint> {
        self.endpoints.values().find(|endpoint| endpoint.lid() == lid)
    }

    pub fn port_of(&self, found: impl Fn(&Endpoint) -> bool) -> Option<u8> {
        self.endpoints.iter().find(|(_, endpoint)| found(endpoint)).map(|(&port, _)| port)
    }

    pub fn insert(&mut self, port: u8, endpoint: Endpoint) {
        // A node that came back on another port may be seen there before its old link is missed.
        let stale = self.port_of(|other| other.guid() == endpoint.guid());
        if stale != Some(port) {
            stale.into_iter().chain([port]).for_each(|port| self.remove(port));
            let notice = gid_notice(Trap::GID_IN_SERVICE, endpoint.gid());
            self.notices.push((notice, Subject::port(&endpoint)));
        }
        self.endpoints.insert(port, endpoint);
        self.reroute = true;
    }

    /// Forgets a port that has gone, with all that it had registered.
    pub fn remove(&mut self, port: u8) {
        let Some(endpoint) = self.endpoints.remove(&port) else { return };
        tracing::debug!("{} at LID {} has left", endpoint.guid(), endpoint.lid());
        self.groups.remove_port(endpoint.gid(), &mut self.notices);
        self.services.remove_port(endpoint.gid());
        let notice = gid_notice(Trap::GID_OUT_OF_SERVICE, endpoint.gid());
        self.notices.push((notice, Subject::port(&endpoint)));
        self.reroute = true;
    }
}

/// Which GUID has which LID. A port keeps its LID while it is away, unless LIDs run out.
#[derive(Default)]
pub(super) struct Lids {
    by_guid: BTreeMap<Guid, Lid>,
    by_lid: BTreeMap<Lid, Guid>,
}

impl Lids {
    /// Lets a port that is new to us keep the LID that it has, if that is free.
    pub fn adopt(&mut self, guid: Guid, lid: Lid, subnet: &Subnet) {
        let usable = lid.is_unicast() && lid.get() < subnet.switch.linear_capacity();
        if usable && !self.by_guid.contains_key(&guid) && !self.by_lid.contains_key(&lid) {
            self.give(guid, lid);
        }
    }

    pub fn assign(&mut self, guid: Guid, subnet: &Subnet) -> Option<Lid> {
        if let Some(&lid) = self.by_guid.get(&guid) {
            return Some(lid);
        }
        let end = subnet.switch.linear_capacity().min(Lid::MULTICAST_BASE.get());
        let free = |lids: &Self| (1..end).map(Lid).find(|lid| !lids.by_lid.contains_key(lid));
        let lid = free(self).or_else(|| {
            self.by_lid.retain(|&lid, _| subnet.by_lid(lid).is_some());
            self.by_guid.retain(|_, lid| self.by_lid.contains_key(lid));
            free(self)
        })?;
        self.give(guid, lid);
        Some(lid)
    }

    fn give(&mut self, guid: Guid, lid: Lid) {
        self.by_guid.insert(guid, lid);
        self.by_lid.insert(lid, guid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lids_of_absent_ports_are_reused_only_when_none_is_left() {
        let mut subnet = Subnet::default();
        subnet.switch.set_linear_capacity(4);
        let mut lids = Lids::default();
        lids.adopt(Guid(10), Lid(2), &subnet);
        lids.adopt(Guid(11), Lid(2), &subnet);
        let port = PortInfo::new().with_lid(Lid(1));
        subnet.insert(1, Endpoint { port, ..Endpoint::default() });
        let given = [11, 10, 12, 10, 13, 11].map(|guid| lids.assign(Guid(guid), &subnet));
        assert_eq!(given, [1, 2, 3, 2, 2, 1].map(|lid| Some(Lid(lid))));
    }
}
