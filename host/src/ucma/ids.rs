//! The IDs of all programs: making them, destroying them, and queueing their events.

use std::collections::{BTreeMap, BTreeSet};

use ferrib_cm::internal::{ExternalCm, Lookup, QpParams, Route};
use ferrib_verbs::Port;
use ferrib_wire::internal::cm::{CommId, PortSpace, SidrReply, SidrStatus};
use ferrib_wire::{QKey, ServiceId};
use rustix::io::Errno;
use slab::Slab;

use super::abi::{self, CreateId, event, qp_type, space};
use super::address::Address;
use super::channel::{Channel, Event};
use super::multicast::Membership;
use crate::Result;
use crate::status::ProcessStatus;

/// librdmacm can index no more.
const MAX_IDS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Idle,
    Bound,
    Listening,
    Resolving,
    AddressResolved,
    RouteResolved,
    /// Its REQ or SIDR_REQ is out.
    Connecting,
    /// It has a REP, and the program has yet to confirm.
    Replied,
    /// It stands for a peer's request, and the program has yet to decide.
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Disconnected,
    /// It was rejected or got no answer, or its look-up is over.
    Ended,
}

/// What a program holds as an `rdma_cm_id`.
#[derive(Default)]
pub struct Id {
    pub channel: usize,
    /// The program's name for it. A request has none, and so no events, until it is accepted.
    pub uid: u64,
    pub events_read: u32,
    pub space: PortSpace,
    pub qp_type: u8,
    pub state: State,

    pub source: Address,
    pub destination: Address,
    /// Whether an address has tied it to the adapter.
    pub has_device: bool,
    /// The port number that it holds, in its space.
    pub service: Option<ServiceId>,
    /// How many more requests may wait unread.
    pub backlog: u32,

    pub reuses_address: bool,
    pub is_family_only: Option<bool>,
    pub type_of_service: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub qkey: Option<QKey>,

    pub conn: Option<CommId>,
    pub route: Option<Route>,
    pub qp_params: Option<QpParams>,
    pub lookup: Option<Box<Lookup>>,
}

impl Id {
    pub fn expect(&self, state: State) -> Result<()> {
        if self.state == state { Ok(()) } else { Err(Errno::INVAL) }
    }

    pub fn expect_device(&self) -> Result<()> {
        if self.has_device { Ok(()) } else { Err(Errno::INVAL) }
    }

    /// Whether it has ever sent a request, or stands for one.
    pub fn has_peer(&self) -> bool {
        use State::*;
        !matches!(
            self.state,
            Idle | Bound | Listening | Resolving | AddressResolved | RouteResolved
        )
    }
}

/// The other files here add a step of an ID's life each.
pub struct Ids {
    pub port: Port,
    pub cm: ExternalCm,
    pub channels: Slab<Channel>,
    ids: Slab<Id>,
    pub by_conn: BTreeMap<CommId, u32>,
    pub by_service: BTreeMap<ServiceId, Vec<u32>>,
    /// The look-ups that programs have yet to answer, so that their repeats are known.
    pub lookups: BTreeSet<(u64, CommId)>,
    pub memberships: BTreeMap<u32, Membership>,
    pub last_membership: u32,
}

impl Ids {
    pub fn new(port: Port, cm: ExternalCm) -> Self {
        Self {
            port,
            cm,
            channels: Slab::new(),
            ids: Slab::new(),
            by_conn: BTreeMap::new(),
            by_service: BTreeMap::new(),
            lookups: BTreeSet::new(),
            memberships: BTreeMap::new(),
            last_membership: 0,
        }
    }

    /// Returns `handle` if it names an ID of `channel`. Only such a handle may index this.
    pub fn find(&self, channel: usize, handle: u32) -> Result<u32> {
        let id = self.ids.get(handle as usize).ok_or(Errno::NOENT)?;
        if id.channel == channel { Ok(handle) } else { Err(Errno::INVAL) }
    }

    pub fn create(&mut self, channel: usize, request: CreateId) -> Result<u32> {
        let space = PortSpace::new(request.space);
        let qp_type = match space {
            space::TCP => qp_type::RC,
            space::UDP | space::IPOIB => qp_type::UD,
            space::IB => request.qp_type,
            _ => return Err(Errno::INVAL),
        };
        self.insert(Id { channel, uid: request.uid, space, qp_type, ..Id::default() })
    }

    pub fn insert(&mut self, id: Id) -> Result<u32> {
        if self.ids.len() >= MAX_IDS {
            tracing::warn!("the programs want more than {MAX_IDS} CM IDs");
            return Err(Errno::NOMEM);
        }
        Ok(self.ids.insert(id) as u32)
    }

    /// Returns how many of its events the program has read.
    pub fn destroy(&mut self, handle: u32) -> u32 {
        let channel = self[handle].channel;
        for unread in self.take_events(channel, handle) {
            if unread.record.event == event::CONNECT_REQUEST {
                self.destroy(unread.record.id);
            }
        }
        self.memberships.retain(|_, membership| membership.owner != handle);
        self.unbind(handle);
        self.answer_lookup(handle, SidrReply::new().with_status(SidrStatus::REJECTED));
        self.close_connection(handle);
        self.ids.remove(handle as usize).events_read
    }

    pub fn close_connection(&mut self, handle: u32) {
        if let Some(conn) = self[handle].conn.take() {
            self.by_conn.remove(&conn);
            self.cm.close(conn);
        }
    }

    pub fn close_channel(&mut self, channel: usize) {
        // Every request is an ID of the channel too, so its event need not lead to it.
        self.channels[channel].extract(|_| true);
        for handle in self.handles(|id| id.channel == channel) {
            self.destroy(handle);
        }
        self.channels.remove(channel);
    }

    /// Moves an ID and its events to `channel`, and returns how many the program has read.
    pub fn migrate(&mut self, handle: u32, channel: usize) -> u32 {
        let old = std::mem::replace(&mut self[handle].channel, channel);
        for unread in self.take_events(old, handle) {
            if unread.record.event == event::CONNECT_REQUEST {
                self[unread.record.id].channel = channel;
            }
            self.channels[channel].push(unread);
        }
        self[handle].events_read
    }

    fn take_events(&mut self, channel: usize, handle: u32) -> impl Iterator<Item = Event> + use<> {
        let is_about = |it: &Event| it.record.id == handle && !it.record.is_of_group();
        let events = self.channels[channel].extract(|it| it.owner == handle || is_about(it));
        // A program can guess the handle of a request that it has not read.
        events.into_iter().filter(move |it| it.owner == handle)
    }

    /// Queues an event of the ID's own.
    pub fn report(&mut self, handle: u32, record: abi::Event) {
        let Id { channel, uid, .. } = self[handle];
        if uid != 0 {
            let record = abi::Event { uid, id: handle, ..record };
            self.channels[channel].push(Event { owner: handle, record });
        }
    }

    pub fn next_event(&mut self, channel: usize) -> Result<abi::Event> {
        let Event { owner, record } = self.channels[channel].pop().ok_or(Errno::AGAIN)?;
        let id = &mut self[owner];
        id.events_read = id.events_read.wrapping_add(1);
        id.backlog += u32::from(record.event == event::CONNECT_REQUEST);
        if let Some(membership) = self.memberships.get_mut(&record.id) {
            membership.events_read += u32::from(record.is_of_group());
        }
        Ok(record)
    }

    /// Adds the connections and listeners of one file to `status`.
    pub fn report_on(&self, channel: usize, status: &mut ProcessStatus) {
        let ids = self.ids.iter().map(|(_, id)| id).filter(|id| id.channel == channel);
        for id in ids {
            let connection = id.conn.and_then(|conn| self.cm.status(conn));
            status.connections.extend(connection.map(Into::into));
            let service = id.service.filter(|_| id.state == State::Listening);
            status.services.extend(service.map(|service| service.to_string()));
        }
    }

    pub fn lose_device(&mut self) {
        for handle in self.handles(|id| id.has_device) {
            self.report(handle, abi::Event::new(event::DEVICE_REMOVAL, 0));
        }
    }

    fn handles(&self, wanted: impl Fn(&Id) -> bool) -> Vec<u32> {
        self.ids.iter().filter(|(_, id)| wanted(id)).map(|(handle, _)| handle as u32).collect()
    }
}

impl std::ops::Index<u32> for Ids {
    type Output = Id;

    fn index(&self, handle: u32) -> &Id {
        &self.ids[handle as usize]
    }
}

impl std::ops::IndexMut<u32> for Ids {
    fn index_mut(&mut self, handle: u32) -> &mut Id {
        &mut self.ids[handle as usize]
    }
}
