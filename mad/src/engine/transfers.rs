//! All RMPP transfers of a port, in both directions.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ferrib_wire::internal::rmpp::{Header, Kind, Reason, is_rmpp};
use ferrib_wire::mad::{Class, Mad, Status};

use super::outbox::Outbox;
use super::receiver::{Progress, Receiver, ack, reply_to};
use super::sender::Sender;
use crate::address::Peer;
use crate::{Address, Message};

/// The next three limits hold for one peer. All peers together get this many times as much.
const SHARES: usize = 2;
const MAX_SENDERS: usize = 1024;
/// No transfer starts while others hold this many bytes.
const MAX_SENDING: usize = 64 << 20;
/// Long requests that a peer may have under way. Responses to our own do not count.
const MAX_INCOMING_REQUESTS: usize = 64;
const MAX_REQUEST: usize = 1 << 20;
/// All the responses that are arriving. Half of it holds a path between each two of 1,000 ports.
const MAX_RESPONSES: usize = 128 << 20;
/// Finished transfers are remembered, so that a lost last ACK is sent again.
const MAX_FINISHED: usize = 1024;
const FINISHED_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// Whether the data is a response. ACKs carry the opposite.
    response: bool,
    peer: Peer,
    class: Class,
    id: u64,
}

impl Key {
    fn new(peer: &Address, mad: &Mad) -> Self {
        let response = mad.method().is_response();
        Self { response, peer: peer.peer(), class: mad.class(), id: mad.transaction_id() }
    }

    fn reversed(self) -> Self {
        Self { response: !self.response, ..self }
    }
}

fn refusal(reason: Reason) -> Header {
    let kind = if reason == Reason::RESOURCES { Kind::STOP } else { Kind::ABORT };
    Header::of_kind(kind).with_reason(reason)
}

/// Whether `peer` has had its `share`, or all peers together have had theirs.
fn is_used_up(uses: impl Iterator<Item = (Peer, usize)>, peer: Peer, share: usize) -> bool {
    let mut own = 0;
    let mut all = 0;
    for (user, amount) in uses {
        own += if user == peer { amount } else { 0 };
        all += amount;
    }
    own >= share || all >= SHARES * share
}

pub(super) struct Transfers {
    pub max_responses: usize,
    senders: BTreeMap<Key, Sender>,
    receivers: BTreeMap<Key, Receiver>,
    /// The last segment of each, and in `finish_order` when to forget it.
    finished: BTreeMap<Key, u32>,
    finish_order: VecDeque<(Instant, Key)>,
}

impl Transfers {
    pub fn new() -> Self {
        Self {
            max_responses: MAX_RESPONSES,
            senders: Default::default(),
            receivers: Default::default(),
            finished: Default::default(),
            finish_order: Default::default(),
        }
    }

    /// Starts a transfer, unless it answers a repeated request and is already under way.
    pub fn send(&mut self, now: Instant, to: Address, message: Message, outbox: &mut Outbox) {
        let key = Key::new(&to, message.mad());
        let mad = message.mad();
        if self.senders.contains_key(&key) || !self.is_full(key.peer) {
            self.senders.entry(key).or_insert_with(|| Sender::start(now, to, message, outbox));
        } else if key.response {
            let busy = mad.with_rmpp(Header::new()).with_raw_status(Status::BUSY.get());
            outbox.push(to, busy.with_data(&[]));
        }
    }

    /// Whether no further transfer can leave for `peer`.
    pub fn is_full(&self, peer: Peer) -> bool {
        let bytes = self.senders.iter().map(|(key, it)| (key.peer, it.message.data().len()));
        let count = self.senders.keys().map(|key| (key.peer, 1));
        is_used_up(count, peer, MAX_SENDERS) || is_used_up(bytes, peer, MAX_SENDING)
    }

    /// How many more bytes the transfer `key` may bring.
    fn room(&self, key: Key) -> usize {
        if !key.response {
            return MAX_REQUEST - self.receivers.get(&key).map_or(0, Receiver::len);
        }
        let responses = self.receivers.iter().filter(|(key, _)| key.response);
        self.max_responses - responses.map(|(_, receiver)| receiver.len()).sum::<usize>()
    }

    pub fn knows(&self, source: &Address, mad: &Mad) -> bool {
        let key = Key::new(source, mad);
        let sending = mad.rmpp().kind() != Kind::DATA && self.senders.contains_key(&key.reversed());
        let receiving = self.receivers.contains_key(&key) || self.finished.contains_key(&key);
        is_rmpp(mad) && (sending || receiving)
    }

    /// Drops both halves of a transaction that has ended.
    pub fn forget(&mut self, peer: &Address, request: &Mad) {
        self.senders.remove(&Key::new(peer, request));
        self.forget_response(peer, request);
    }

    pub fn forget_response(&mut self, peer: &Address, request: &Mad) {
        self.receivers.remove(&Key::new(peer, request).reversed());
    }

    pub fn receive(
        &mut self,
        now: Instant,
        source: Address,
        mad: &Mad,
        outbox: &mut Outbox,
    ) -> Progress {
        let key = Key::new(&source, mad);
        let header = mad.rmpp();
        let result = match header.kind() {
            Kind::STOP | Kind::ABORT => Ok(Progress::Aborted(header.reason())),
            _ if header.version() != 1 => Err(Reason::BAD_VERSION),
            _ if header.reason() != Reason::NONE => Err(Reason::BAD_STATUS),
            Kind::DATA => self.take_data(now, source, mad, outbox),
            Kind::ACK => self.take_ack(now, key.reversed(), mad, outbox),
            _ => Err(Reason::BAD_KIND),
        };
        let progress = result.unwrap_or_else(|reason| {
            outbox.push(source, reply_to(mad, refusal(reason)));
            Progress::Aborted(reason)
        });
        if matches!(progress, Progress::Aborted(_)) {
            self.receivers.remove(&key);
            self.senders.remove(&key.reversed());
        }
        progress
    }

    fn take_ack(
        &mut self,
        now: Instant,
        key: Key,
        mad: &Mad,
        outbox: &mut Outbox,
    ) -> Result<Progress, Reason> {
        let Some(sender) = self.senders.get_mut(&key) else { return Ok(Progress::None) };
        let before = sender.deadline;
        if !sender.acknowledge(now, mad.rmpp(), outbox)? {
            return Ok(if sender.deadline > before { Progress::Advanced } else { Progress::None });
        }
        if !key.response {
            // An ACK of segment 0 turns the transfer round, and lets the response begin.
            outbox.push(sender.to, ack(mad, 0, 1));
        }
        self.senders.remove(&key);
        Ok(Progress::None)
    }

    fn take_data(
        &mut self,
        now: Instant,
        source: Address,
        mad: &Mad,
        outbox: &mut Outbox,
    ) -> Result<Progress, Reason> {
        let key = Key::new(&source, mad);
        let header = mad.rmpp();
        if header.first() != (header.segment() == 1) {
            return Err(Reason::BAD_SEGMENT);
        }
        if let Some(&last) = self.finished.get(&key) {
            outbox.push(source, ack(mad, last, last));
            return Ok(Progress::None);
        }
        if header.first() && !self.receivers.contains_key(&key) {
            let requests = self.receivers.keys().take_while(|key| !key.response);
            let count = requests.map(|key| (key.peer, 1));
            if !key.response && is_used_up(count, key.peer, MAX_INCOMING_REQUESTS) {
                return Err(Reason::RESOURCES);
            }
            self.receivers.insert(key, Receiver::new(now, source, *mad));
        }
        let room = self.room(key);
        let Some(receiver) = self.receivers.get_mut(&key) else { return Ok(Progress::None) };
        let progress = receiver.accept(mad, room, outbox)?;
        if matches!(progress, Progress::Complete(_)) {
            self.receivers.remove(&key);
            self.finished.insert(key, header.segment());
            self.finish_order.push_back((now + FINISHED_LIFETIME, key));
            self.prune(now);
        }
        Ok(progress)
    }

    fn prune(&mut self, now: Instant) {
        while let Some(&(until, key)) = self.finish_order.front()
            && (until <= now || self.finish_order.len() > MAX_FINISHED)
        {
            self.finish_order.pop_front();
            self.finished.remove(&key);
        }
    }

    pub fn expire(&mut self, now: Instant, outbox: &mut Outbox) {
        self.prune(now);
        self.senders.retain(|_, sender| {
            let alive = sender.deadline > now || sender.repeat(now, outbox);
            if !alive {
                let abort = sender.message.mad().with_rmpp(refusal(Reason::TOO_MANY_RETRIES));
                outbox.push(sender.to, abort.with_data(&[]));
            }
            alive
        });
        self.receivers.retain(|_, receiver| {
            if receiver.deadline <= now {
                outbox.push(receiver.from, reply_to(&receiver.first, refusal(Reason::TOO_SLOW)));
            }
            receiver.deadline > now
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        let senders = self.senders.values().map(|sender| sender.deadline);
        senders.chain(self.receivers.values().map(|receiver| receiver.deadline)).min()
    }
}
