//! The transaction engine: pairs responses with requests, repeats what is not answered, and hides
//! RMPP. MADs and the time go in; MADs, outcomes and a deadline come out.

mod outbox;
mod receiver;
mod retry;
mod sender;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::earliest;
use ferrib_wire::Lid;
use ferrib_wire::internal::rmpp::{has_rmpp, is_rmpp};
use ferrib_wire::mad::{Mad, Status};
use outbox::Outbox;
pub(crate) use outbox::QUEUE_LIMIT;
use receiver::Progress;
pub use retry::Retry;
use sender::LONGEST_TRANSFER;
use transfers::Transfers;

use crate::cached_port::CachedPort;
use crate::internal::MessageExt;
use crate::{Address, Error, Message, Received, Result, Summary};

/// How long a long response may stall. Linux repeats a segment after 2 s.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// Whom a request is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Destination {
    Port(Address),
    /// Looked up for each attempt, so that a request follows a change of subnet manager.
    Sa,
}

struct Transaction<T> {
    owner: T,
    destination: Destination,
    /// Where the latest attempt went.
    address: Address,
    request: Message,
    retry: Retry,
    attempts: u32,
    started: Instant,
    deadline: Instant,
}

impl<T> Transaction<T> {
    fn is_answered_by(&self, source: &Address, mad: &Mad) -> bool {
        let anyone = self.address.lid == Lid::PERMISSIVE || mad.class().is_smp();
        mad.class() == self.request.mad().class()
            && (anyone || source.peer() == self.address.peer())
    }

    fn summary(&self) -> Summary {
        self.request.mad().into()
    }
}

/// The end of a request: whose it was, its transaction ID, and how it went.
pub(crate) type Outcome<T> = (T, u64, Result<Received>);

/// `T` says who waits for a request.
pub(crate) struct Engine<T> {
    pub port: CachedPort,
    last_id: u64,
    transactions: BTreeMap<u64, Transaction<T>>,
    deadlines: BTreeSet<(Instant, u64)>,
    transfers: Transfers,
    outbox: Outbox,
    outcomes: VecDeque<Outcome<T>>,
    /// The SA was silent. It may have moved, which raises no event.
    sa_was_silent: bool,
}

impl<T> Engine<T> {
    /// `seed` keeps our transaction IDs apart from those of an earlier run. All have its upper half.
    pub fn new(port: CachedPort, seed: u64) -> Self {
        Self {
            port,
            last_id: seed,
            transactions: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            transfers: Transfers::new(),
            outbox: Outbox::default(),
            outcomes: VecDeque::new(),
            sa_was_silent: false,
        }
    }

    /// Sends a message that expects no answer.
    pub fn send(&mut self, now: Instant, to: Address, message: Message) {
        if message.is_long() && has_rmpp(message.mad().class()) {
            self.transfers.send(now, to, message, &mut self.outbox);
        } else {
            self.outbox.push(to, *message.mad());
        }
    }

    /// Starts a request and returns its transaction ID. Unless it is cancelled, it has one outcome.
    pub fn request(
        &mut self,
        now: Instant,
        destination: Destination,
        request: Message,
        retry: Retry,
        owner: T,
    ) -> u64 {
        self.last_id = self.last_id >> 32 << 32 | u64::from((self.last_id as u32).wrapping_add(1));
        let id = self.last_id;
        if let Err(error) = self.admit(destination, &request) {
            self.outcomes.push_back((owner, id, Err(error)));
            return id;
        }
        let transaction = Transaction {
            owner,
            destination,
            address: Address::DIRECTED,
            request: request.with_transaction_id(id),
            retry,
            attempts: 0,
            started: now,
            deadline: now,
        };
        self.attempt(now, id, transaction);
        id
    }

    fn address_of(&self, destination: Destination) -> Address {
        match destination {
            Destination::Port(address) => address,
            Destination::Sa => self.port.sa_address(),
        }
    }

    fn admit(&self, destination: Destination, request: &Message) -> Result<()> {
        let peer = self.address_of(destination).peer();
        if self.transactions.len() >= QUEUE_LIMIT
            || request.is_long() && self.transfers.is_full(peer)
        {
            return Err(Error::Overloaded);
        }
        let request = request.mad();
        if request.class().is_smp() { Ok(()) } else { self.port.require_active(request.into()) }
    }

    fn attempt(&mut self, now: Instant, id: u64, mut transaction: Transaction<T>) {
        transaction.address = self.address_of(transaction.destination);
        // RMPP repeats the segments of a long request by itself.
        if transaction.attempts == 0 || !transaction.request.is_long() {
            self.send(now, transaction.address, transaction.request.clone());
        }
        let timeout = transaction.retry.timeout(transaction.attempts);
        transaction.attempts += 1;
        self.wait(id, transaction, now + timeout);
    }

    fn wait(&mut self, id: u64, transaction: Transaction<T>, deadline: Instant) {
        self.deadlines.insert((deadline, id));
        self.transactions.insert(id, Transaction { deadline, ..transaction });
    }

    fn take(&mut self, id: u64) -> Option<Transaction<T>> {
        let transaction = self.transactions.remove(&id)?;
        self.deadlines.remove(&(transaction.deadline, id));
        Some(transaction)
    }

    /// Sends nothing more for a request, and returns its owner.
    fn end(&mut self, id: u64) -> Option<T> {
        let transaction = self.take(id)?;
        self.transfers.forget(&transaction.address, transaction.request.mad());
        Some(transaction.owner)
    }

    fn finish(&mut self, id: u64, result: Result<Received>) {
        if let Some(owner) = self.end(id) {
            self.outcomes.push_back((owner, id, result));
        }
    }

    /// Whether `mad` belongs to one of our own requests or transfers.
    pub fn expects(&self, source: &Address, mad: &Mad) -> bool {
        self.answers_our_request(source, mad) || self.transfers.knows(source, mad)
    }

    fn answers_our_request(&self, source: &Address, mad: &Mad) -> bool {
        let transaction = self.transactions.get(&mad.transaction_id());
        mad.method().is_response() && transaction.is_some_and(|t| t.is_answered_by(source, mad))
    }

    /// Takes a received MAD. Returns a peer's request, once all of it has arrived.
    ///
    /// A whole response to a request of ours becomes an [outcome](Self::next_outcome) instead.
    pub fn receive(&mut self, now: Instant, source: Address, mad: Mad) -> Option<Received> {
        let id = mad.transaction_id();
        let is_our_response = self.answers_our_request(&source, &mad);
        if mad.method().is_response() && !self.expects(&source, &mad) {
            return None;
        }
        let progress = match is_rmpp(&mad) {
            true => self.transfers.receive(now, source, &mad, &mut self.outbox),
            false => Progress::Complete(Box::new(mad.into())),
        };
        match progress {
            Progress::Complete(message) if !mad.method().is_response() => {
                return Some(Received { message: *message, source });
            }
            _ if !is_our_response => {}
            Progress::Complete(message) => {
                self.finish_unless_busy(id, Received { message: *message, source })
            }
            Progress::Advanced => {
                let transaction = self.take(id)?;
                let within_limit = now < transaction.started + LONGEST_TRANSFER;
                let deadline = if within_limit { now + STALL_LIMIT } else { transaction.deadline };
                self.wait(id, transaction, deadline);
            }
            Progress::Aborted(reason) => {
                let request = self.transactions.get(&id)?.summary();
                self.finish(id, Err(Error::Aborted { request, peer: source, reason }));
            }
            Progress::None => {}
        }
        None
    }

    /// Ends a request, unless the SA is busy and there are attempts left.
    fn finish_unless_busy(&mut self, id: u64, response: Received) {
        let ask_again = |t: &Transaction<T>| {
            matches!(t.destination, Destination::Sa) && t.attempts < t.retry.attempts()
        };
        let busy = response.mad().status() == Status::BUSY;
        if !(busy && self.transactions.get(&id).is_some_and(ask_again)) {
            self.finish(id, Ok(response));
        }
    }

    /// Learns that `mad` could not be sent, which ends its request if it is one of ours.
    pub fn send_failed(&mut self, mad: &Mad, error: Error) {
        tracing::debug!("{} was not sent: {error}", Summary::from(mad));
        if !mad.method().is_response() {
            self.finish(mad.transaction_id(), Err(error));
        }
    }

    /// Repeats or gives up whatever is due.
    pub fn expire(&mut self, now: Instant) {
        self.transfers.expire(now, &mut self.outbox);
        while let Some(&(_, id)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let Some(transaction) = self.take(id) else { break };
            self.sa_was_silent |= matches!(transaction.destination, Destination::Sa);
            if transaction.attempts < transaction.retry.attempts() {
                // A second answer may differ from the first, so their segments must not mix.
                self.transfers.forget_response(&transaction.address, transaction.request.mad());
                self.attempt(now, id, transaction);
            } else {
                let error = self.timeout_error(now, &transaction);
                self.wait(id, transaction, now);
                self.finish(id, Err(error));
            }
        }
    }

    /// The error for a request whose last attempt has timed out.
    fn timeout_error(&self, now: Instant, transaction: &Transaction<T>) -> Error {
        let request = transaction.summary();
        let waited = now - transaction.started;
        let peer = transaction.address;
        match (self.port.require_active(request), transaction.destination) {
            (Err(error @ Error::PortDown { .. }), _) | (Err(error), Destination::Sa) => error,
            (_, Destination::Sa) => Error::SaSilent { request, lid: peer.lid, waited },
            (_, Destination::Port(_)) => {
                let is_partitioned =
                    !self.port.ethernet && !transaction.request.mad().class().is_smp();
                let ours = self.port.membership(peer.pkey).ok().filter(|_| is_partitioned);
                Error::NoAnswer { request, peer, waited, pkey: ours.map(|(_, pkey)| pkey) }
            }
        }
    }

    /// Repeats no more the requests that `unwanted` picks by owner and ID. They have no outcome.
    pub fn cancel(&mut self, unwanted: impl Fn(&T, u64) -> bool) {
        let picked = self.transactions.iter().filter(|(id, it)| unwanted(&it.owner, **id));
        for id in Vec::from_iter(picked.map(|(&id, _)| id)) {
            self.end(id);
        }
    }

    /// Ends every request with `error`, and sends nothing more for them.
    pub fn fail_all(&mut self, error: &Error) {
        while let Some(&id) = self.transactions.keys().next() {
            self.finish(id, Err(error.clone()));
        }
        self.outbox.0.clear();
    }

    /// Whether the SA has been silent since the last call. The port should then be read again.
    pub fn take_sa_was_silent(&mut self) -> bool {
        std::mem::take(&mut self.sa_was_silent)
    }

    /// When [`Self::expire`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        earliest(self.deadlines.first().map(|&(due, _)| due), self.transfers.deadline())
    }

    pub fn next_transmit(&mut self) -> Option<(Address, Mad)> {
        self.outbox.0.pop_front()
    }

    pub fn next_outcome(&mut self) -> Option<Outcome<T>> {
        self.outcomes.pop_front()
    }

    pub fn has_outcome(&self) -> bool {
        !self.outcomes.is_empty()
    }
}
