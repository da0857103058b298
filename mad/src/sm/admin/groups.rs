//! Multicast groups and their members.

use std::collections::{BTreeMap, BTreeSet};

use ferrib_wire::internal::{ComponentMask, gid_notice};
use ferrib_wire::mad::sa::{JoinState, McMemberRecord as Member, Query, Selector};
use ferrib_wire::mad::{Mad, Method, Rate, Status, Trap};
use ferrib_wire::{Gid, Guid, Lid, Mtu, PKey, QKey};

use super::paths::PACKET_LIFE;
use super::selection::Constraint;
use super::{Answer, found, single};
use crate::sm::subnet::{Endpoint, Notices, Subject};

/// What a request must say to create a group.
const TO_CREATE: u64 = Member::QKEY.mask()
    | Member::TRAFFIC_CLASS.mask()
    | Member::PKEY.mask()
    | Member::SL.mask()
    | Member::FLOW_LABEL.mask();
/// What must equal an existing group's, if a request says it.
const EXACT: u64 = (TO_CREATE & !Member::PKEY.mask()) | Member::MLID.mask();
/// The members that keep a group alive, and those that the switch forwards to.
const FOUNDERS: JoinState = JoinState::FULL.union(JoinState::SEND_ONLY_FULL);
const RECEIVERS: JoinState = JoinState::FULL.union(JoinState::NON_MEMBER);
const LINK_LOCAL: u8 = 2;
/// A port that is in this many groups creates no more. An IPoIB interface uses at most 1,024.
const LIMIT_FOR_A_PORT: usize = 1536;

struct Group {
    record: Member,
    members: BTreeMap<Gid, JoinState>,
    permanent: bool,
}

impl Group {
    fn suits(&self, query: &Query<Member>) -> bool {
        let group = &self.record;
        let (mtu, rate) = wishes(query);
        let pkey = query.get(Member::PKEY).unwrap_or(group.pkey());
        let equal = query.without(!EXACT).matches(group) && pkey.full() == group.pkey().full();
        equal && mtu.allows(group.mtu()) && rate.allows(group.rate())
    }

    fn is_abandoned(&self) -> bool {
        !self.permanent && !self.members.values().any(|state| state.intersects(FOUNDERS))
    }
}

fn wishes(query: &Query<Member>) -> (Constraint<Option<Mtu>>, Constraint<Rate>) {
    let mtu = Constraint(query.get(Member::MTU_SELECTOR), query.get(Member::MTU));
    (mtu, Constraint(query.get(Member::RATE_SELECTOR), query.get(Member::RATE)))
}

#[derive(Default)]
pub(in crate::sm) struct Groups {
    groups: BTreeMap<Gid, Group>,
    capacity: u16,
}

impl Groups {
    pub fn set_capacity(&mut self, capacity: u16) {
        self.capacity = capacity.min(Lid::PERMISSIVE.get() - Lid::MULTICAST_BASE.get());
    }

    /// The highest multicast LID in use, or the last unicast one.
    pub fn top(&self) -> Lid {
        let mlids = self.groups.values().map(|group| group.record.mlid());
        mlids.fold(Lid(Lid::MULTICAST_BASE.get() - 1), Lid::max)
    }

    /// Each multicast LID with each port that receives it.
    pub fn receivers(&self) -> impl Iterator<Item = (Lid, Gid)> {
        self.groups.values().flat_map(|group| {
            let receivers = group.members.iter().filter(|(_, state)| state.intersects(RECEIVERS));
            receivers.map(|(&gid, _)| (group.record.mlid(), gid))
        })
    }

    /// Makes the IPoIB broadcast group of a partition, with OpenSM's defaults.
    pub fn add_broadcast(&mut self, pkey: PKey) {
        let prefix = 0xff12_401b << 32 | u64::from(pkey.full().get()) << 16;
        let mgid = Gid::new(prefix, Guid(0xffff_ffff));
        let record = Member::new().with_mgid(mgid).with_pkey(pkey.full()).with_qkey(QKey(0x0b1b));
        let record = record.with_mtu(Some(Mtu::Bytes2048)).with_rate(Rate::at_most(10_000));
        if pkey.partition() != 0 && !self.groups.contains_key(&mgid) {
            _ = self.insert(record, true);
        }
    }

    fn insert(&mut self, mut record: Member, permanent: bool) -> Result<Gid, Status> {
        let used: BTreeSet<Lid> = self.groups.values().map(|group| group.record.mlid()).collect();
        let mut mlids = (0..self.capacity).map(|n| Lid(Lid::MULTICAST_BASE.get() + n));
        let mlid = mlids.find(|mlid| !used.contains(mlid)).ok_or(Status::NO_RESOURCES)?;
        if record.mgid() == Gid::default() {
            // The signature 0xA01B marks a group whose GID the SA chose.
            record.set_mgid(Gid::new(0xff12_a01b_fe80 << 16, Guid(mlid.get().into())));
        }
        if !record.mgid().is_multicast() || self.groups.contains_key(&record.mgid()) {
            return Err(Status::REQUEST_INVALID);
        }
        record.set_mlid(mlid).set_scope(LINK_LOCAL).set_packet_life(PACKET_LIFE);
        record.set_mtu_selector(Selector::EXACTLY).set_rate_selector(Selector::EXACTLY);
        record.set_packet_life_selector(Selector::EXACTLY);
        record.set_port_gid(Gid::default()).set_join_state(JoinState::empty());
        self.groups.insert(record.mgid(), Group { record, members: BTreeMap::new(), permanent });
        Ok(record.mgid())
    }

    fn create(&mut self, requester: &Endpoint, query: &Query<Member>) -> Result<Gid, Status> {
        let record = query.record();
        let (mtu, rate) = wishes(query);
        if !record.join_state().intersects(FOUNDERS) {
            return Err(Status::REQUEST_INVALID);
        }
        if query.mask() & TO_CREATE != TO_CREATE {
            return Err(Status::INSUFFICIENT_COMPONENTS);
        }
        let limits = mtu.best(requester.port.neighbor_mtu()).zip(rate.best(requester.port.rate()));
        let limits = limits.filter(|_| requester.is_member(record.pkey()));
        let (mtu, rate) = limits.ok_or(Status::REQUEST_INVALID)?;
        let gid = requester.gid();
        let joined = self.groups.values().filter(|group| group.members.contains_key(&gid));
        if joined.count() >= LIMIT_FOR_A_PORT {
            return Err(Status::NO_RESOURCES);
        }
        self.insert(record.with_mtu(Some(mtu)).with_rate(rate), false)
    }

    /// Joins or leaves.
    pub(super) fn change(
        &mut self,
        requester: &Endpoint,
        request: &Mad,
        notices: &mut Notices,
    ) -> Answer {
        let query = Query::<Member>::from_mad(request);
        let named = query.get(Member::PORT_GID).zip(query.get(Member::JOIN_STATE));
        let (port, state) = named.ok_or(Status::INSUFFICIENT_COMPONENTS)?;
        if port != requester.gid() || state.is_empty() {
            return Err(Status::REQUEST_INVALID);
        }
        let member = match request.method() {
            Method::SET => self.join(requester, &query, notices),
            _ => self.leave(port, query.record().mgid(), state),
        };
        self.remove_abandoned(notices);
        Ok(single(request, &member?.with_port_gid(port)))
    }

    fn join(
        &mut self,
        requester: &Endpoint,
        query: &Query<Member>,
        notices: &mut Notices,
    ) -> Result<Member, Status> {
        let mut mgid = query.record().mgid();
        let exists = self.groups.contains_key(&mgid);
        if !exists {
            mgid = self.create(requester, query)?;
            let subject = Subject::Group(query.record().pkey());
            notices.push((gid_notice(Trap::GROUP_CREATED, mgid), subject));
        }
        let group = self.groups.get_mut(&mgid).ok_or(Status::REQUEST_INVALID)?;
        let record = group.record;
        let port = requester.port;
        let capable =
            port.neighbor_mtu() >= record.mtu() && port.rate().mbps() >= record.rate().mbps();
        if exists && !(capable && requester.is_member(record.pkey()) && group.suits(query)) {
            return Err(Status::REQUEST_INVALID);
        }
        let state = group.members.entry(requester.gid()).or_default();
        *state |= query.record().join_state();
        Ok(record.with_join_state(*state))
    }

    fn leave(&mut self, port: Gid, mgid: Gid, state: JoinState) -> Result<Member, Status> {
        let group = self.groups.get_mut(&mgid).ok_or(Status::REQUEST_INVALID)?;
        let held = group.members.get_mut(&port).filter(|held| held.contains(state));
        *held.ok_or(Status::REQUEST_INVALID)? -= state;
        group.members.retain(|_, held| !held.is_empty());
        Ok(group.record.with_join_state(state))
    }

    pub fn remove_port(&mut self, port: Gid, notices: &mut Notices) {
        self.groups.values_mut().for_each(|group| _ = group.members.remove(&port));
        self.remove_abandoned(notices);
    }

    fn remove_abandoned(&mut self, notices: &mut Notices) {
        let gone = self.groups.extract_if(.., |_, group| group.is_abandoned());
        notices.extend(gone.map(|(mgid, group)| {
            (gid_notice(Trap::GROUP_DELETED, mgid), Subject::Group(group.record.pkey()))
        }));
    }

    /// One record a group; with a port GID in the query, one for each group that it is in.
    pub(super) fn find(&self, requester: &Endpoint, request: &Mad) -> Answer {
        let query = Query::<Member>::from_mad(request);
        let groups = self.groups.values().filter(|group| {
            let named = query.get(Member::MGID).is_none_or(|mgid| mgid == group.record.mgid());
            named && requester.is_member(group.record.pkey()) && group.suits(&query)
        });
        let records = groups.filter_map(|group| match query.get(Member::PORT_GID) {
            Some(port) => {
                Some(group.record.with_port_gid(port).with_join_state(*group.members.get(&port)?))
            }
            None => Some(group.record),
        });
        found(request, records)
    }
}
