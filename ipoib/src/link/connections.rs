//! Connected mode. As in Linux, each connection carries packets only away from its opener.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ferrib_cm::{Connecting, Connection, Connector, Destination, Listener, Options, Request};
use ferrib_verbs::runtime::Watch;
use ferrib_verbs::{QpKind, QueuePair, QueuePairBuilder, SharedReceiveQueue};
use ferrib_wire::{Gid, PKey, Qpn, ServiceId};

use super::types::{Progress, Resources};
use crate::address::HEADER_LEN;
use crate::{LinkAddress, MAX_MTU, Result};

/// In each direction. Further peers are sent datagrams, and evict one of those that send.
pub(super) const MAX_CONNECTIONS: usize = 128;
/// The prefix of the service ID as Linux and Windows have it, and as the RFC does.
const SERVICES: [u64; 2] = [0x10 << 56, 0x01 << 56];
/// After a failure to connect, the peer is sent datagrams for this long.
const HOLD_DOWN: Duration = Duration::from_secs(5);
const ACCEPTS_A_STEP: usize = 16;
const IDLE: Duration = Duration::from_secs(300);
/// The least that a peer must be able to receive: the smallest IPv4 packet that needs no fragments.
const MIN_MTU: usize = 68;

enum State {
    Opening(Connecting),
    Open(Connection),
    FailedUntil(Instant),
}

struct Channel {
    /// Dropped first, so that the peer is told while the QP still exists.
    state: State,
    qp: Option<QueuePair>,
    used: Instant,
}

impl Channel {
    fn opening(connecting: Connecting, qp: QueuePair, now: Instant) -> Self {
        Self { state: State::Opening(connecting), qp: Some(qp), used: now }
    }

    fn failed(error: &crate::Error, now: Instant) -> Self {
        tracing::debug!("IPoIB connected mode: {error}");
        Self { state: State::FailedUntil(now + HOLD_DOWN), qp: None, used: now }
    }

    /// Follows the CM, and returns whether the channel is still worth keeping.
    fn step(&mut self, resources: &Resources, now: Instant) -> bool {
        match &mut self.state {
            State::Opening(connecting) => match connecting.poll() {
                Ok(Some(connection)) => {
                    connection.notify(&resources.wake);
                    self.state = State::Open(connection);
                }
                Ok(None) => {}
                Err(error) => *self = Self::failed(&error.into(), now),
            },
            State::Open(connection) => return connection.is_connected(),
            State::FailedUntil(until) => return now < *until,
        }
        true
    }
}

pub(super) struct Connections {
    own: Qpn,
    pkey: PKey,
    /// Describes the QP of a connection that we open.
    sender: QueuePairBuilder,
    receiver: QueuePairBuilder,
    listeners: Vec<Listener>,
    outgoing: BTreeMap<LinkAddress, Channel>,
    /// By the peer's port and datagram QP.
    incoming: BTreeMap<(Gid, Qpn), Channel>,
}

impl Connections {
    pub(super) fn new(
        resources: &Resources,
        own: Qpn,
        (pkey_index, pkey): (u16, PKey),
        send_depth: u32,
        receives: &SharedReceiveQueue,
    ) -> Result<Self> {
        let bind =
            |prefix| Listener::bind(&resources.port, ServiceId(prefix | u64::from(own.get())));
        let qp = resources.pd.queue_pair(QpKind::Reliable).pkey_index(pkey_index).max_inline(0);
        Ok(Self {
            own,
            pkey,
            sender: qp.clone().depth(send_depth, 0),
            receiver: qp.depth(1, 0).shared_receives(receives),
            listeners: SERVICES.into_iter().map(bind).collect::<Result<_, _>>()?,
            outgoing: BTreeMap::new(),
            incoming: BTreeMap::new(),
        })
    }

    /// The MTU of the connection to `peer`, which is opened if need be.
    pub(super) fn resolve(
        &mut self,
        resources: &Resources,
        peer: LinkAddress,
        now: Instant,
    ) -> Progress<usize> {
        if !self.outgoing.contains_key(&peer) && self.outgoing.len() < MAX_CONNECTIONS {
            let channel = self.open(resources, peer, now);
            self.outgoing
                .insert(peer, channel.unwrap_or_else(|error| Channel::failed(&error, now)));
        }
        let Some(channel) = self.outgoing.get_mut(&peer) else { return Progress::Failed };
        channel.used = now;
        match &channel.state {
            State::Opening(_) => Progress::Waiting,
            State::Open(connection) => match parse(connection.private_data()) {
                Some((_, mtu)) => Progress::Done(mtu),
                None => Progress::Failed,
            },
            State::FailedUntil(_) => Progress::Failed,
        }
    }

    pub(super) fn queue_pair(&mut self, peer: LinkAddress) -> Option<&mut QueuePair> {
        self.outgoing.get_mut(&peer)?.qp.as_mut()
    }

    fn open(&self, resources: &Resources, peer: LinkAddress, now: Instant) -> Result<Channel> {
        let qp = self.sender.build(&resources.port, &resources.cq)?;
        let service = ServiceId(SERVICES[0] | u64::from(peer.qpn.get()));
        let connector = Connector::new(
            &resources.port,
            Destination::service(peer.gid, service).pkey(self.pkey),
        );
        let connector =
            connector.private_data(&self.private_data()).options(Options::default().retries(3));
        Ok(Channel::opening(connector.start(&qp)?, qp, now))
    }

    fn accept(&mut self, resources: &Resources, request: Request, now: Instant) -> Result<()> {
        let in_partition = request.peer().pkey().partition() == self.pkey.partition();
        let acceptable = in_partition && request.kind() == QpKind::Reliable;
        let Some((qpn, _)) = parse(request.private_data()).filter(|_| acceptable) else {
            return Ok(request.reject(&[])?);
        };
        let peer = (request.peer().gid(), qpn);
        self.incoming.remove(&peer);
        if self.incoming.len() >= MAX_CONNECTIONS {
            // Requests that are never confirmed displace each other, not the peers at work.
            let worth = |it: &Channel| (matches!(it.state, State::Open(_)), it.used);
            let oldest = self.incoming.iter().min_by_key(|(_, channel)| worth(channel));
            if let Some(oldest) = oldest.map(|(peer, _)| *peer) {
                self.incoming.remove(&oldest);
            }
        }
        let qp = self.receiver.build(&resources.port, &resources.cq)?;
        let connecting = request.reply_data(&self.private_data()).start(&qp)?;
        self.incoming.insert(peer, Channel::opening(connecting, qp, now));
        Ok(())
    }

    /// Our datagram QP, and the size of our receive buffers.
    fn private_data(&self) -> Vec<u8> {
        [self.own.get(), (MAX_MTU + HEADER_LEN) as u32].map(u32::to_be_bytes).concat()
    }

    /// Closes the connection that has this QP, if any.
    pub(super) fn close(&mut self, qpn: Qpn) {
        let keep = |channel: &Channel| channel.qp.as_ref().is_none_or(|qp| qp.number() != qpn);
        self.outgoing.retain(|_, channel| keep(channel));
        self.incoming.retain(|_, channel| keep(channel));
    }

    /// Closes our connections to a port, whose path has changed.
    pub(super) fn close_to(&mut self, gid: Gid) {
        self.outgoing.retain(|peer, _| peer.gid != gid);
    }

    /// Accepts requests and follows the CM. Returns when to come back.
    pub(super) fn step(&mut self, resources: &Resources, now: Instant) -> Option<Instant> {
        // A few at a time, so that packets move during a flood. A listener with more stays readable.
        for _ in 0..ACCEPTS_A_STEP {
            let Some(request) = self.listeners.iter().find_map(|it| it.poll().ok().flatten())
            else {
                break;
            };
            if let Err(error) = self.accept(resources, request, now) {
                tracing::debug!("IPoIB connected mode: {error}");
            }
        }
        self.incoming.retain(|_, channel| channel.step(resources, now) && channel.qp.is_some());
        self.outgoing
            .retain(|_, channel| channel.step(resources, now) && now < channel.used + IDLE);
        let due = |channel: &Channel| match channel.state {
            State::FailedUntil(until) => until,
            _ => channel.used + IDLE,
        };
        self.outgoing.values().map(due).min()
    }

    pub(super) fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.listeners.iter().for_each(|listener| watch.readable(listener.as_fd()));
        for channel in self.outgoing.values().chain(self.incoming.values()) {
            if let State::Opening(connecting) = &channel.state {
                watch.readable(connecting.as_fd());
            }
        }
    }
}

/// A peer's datagram QP and MTU, from its private data.
fn parse(data: &[u8]) -> Option<(Qpn, usize)> {
    let [qpn, size] = data.as_chunks().0.first_chunk::<2>()?.map(u32::from_be_bytes);
    let mtu = (size as usize).checked_sub(HEADER_LEN).filter(|&mtu| mtu >= MIN_MTU)?;
    Some((Qpn::new(qpn), mtu.min(MAX_MTU)))
}
