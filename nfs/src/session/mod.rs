//! An NFSv4.1 session, with no I/O and no clock (RFC 8881, section 2.10).
//!
//! A request keeps its slot and sequence number until the server has answered it. So on a new
//! connection it is the same request, and the server answers from its cache. If the session is gone
//! too, a request is sent in a new one only if it cannot have run, or may run twice.

mod setup;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use setup::{Grant, Step};

use crate::compound::{COMPOUND, MINOR_VERSION, OVERHEAD, Request};
use crate::xdr::{Emit, Parser};
use crate::{Cause, Options, Status, rpc};

const SHORTEST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(2);
/// EXCHANGE_ID's reply has two strings of up to 1 KiB, and the server's name for itself.
const MAX_SETUP_REPLY: usize = OVERHEAD + 2800;
/// The most unstable data that the server is given at once. It works in order, so a COMMIT waits
/// for all of that, and the writer for the COMMIT.
const MAX_UNSTABLE: usize = 16 << 20;

/// Names a request until it has finished.
pub type Id = u64;

/// An RPC call to send.
pub struct Outgoing {
    /// None for the session's own.
    pub id: Option<Id>,
    pub message: Vec<u8>,
    pub max_reply: usize,
}

/// The results of a request's operations. The last may be a failure.
#[derive(Debug)]
pub struct Results {
    message: Vec<u8>,
    start: usize,
}

impl Results {
    pub fn parser(&self) -> Parser<'_> {
        Parser(&self.message[self.start..])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Opening(Step),
    Ready,
    /// The session is gone, and the replies that are due will say what became of their requests.
    Lost,
    Closing(Step),
    Closed,
}

struct Call {
    request: Request,
    slot: Option<usize>,
    /// Whether it may have run, although no reply has said so.
    is_in_doubt: bool,
    first_delayed: Option<Instant>,
}

impl Call {
    /// A change that may have run must not be reported as refused. A timeout says so by itself.
    fn failure(&self, cause: Cause) -> Cause {
        let may_have_run = self.is_in_doubt && self.request.irreversible.is_some();
        match cause {
            Cause::TimedOut { .. } => cause,
            _ if may_have_run => Cause::OutcomeUnknown,
            _ => cause,
        }
    }
}

#[derive(Clone, Copy)]
struct Slot {
    sequence: u32,
    is_taken: bool,
    /// That of the request which has taken it.
    unstable_len: usize,
}

impl Slot {
    fn free(sequence: u32) -> Self {
        Self { sequence, is_taken: false, unstable_len: 0 }
    }
}

struct Sent {
    xid: u32,
    id: Option<Id>,
    at: Instant,
}

pub struct Session {
    options: Options,
    owner: String,
    incarnation: u64,
    next_xid: u32,
    phase: Phase,
    /// When the next step of opening may be sent.
    resume_at: Option<Instant>,
    grant: Grant,
    slots: Vec<Slot>,
    highest_wanted: usize,
    calls: FxHashMap<Id, Call>,
    /// Each call is in one of these four. Those in `queued` have no slot yet.
    queued: VecDeque<Id>,
    resending: VecDeque<Id>,
    delayed: Vec<(Instant, Id)>,
    sent: VecDeque<Sent>,
    finished: VecDeque<(Id, Result<Results, Cause>)>,
    /// When a call last finished, or the first one came.
    progress: Instant,
    obstacle: Option<Cause>,
}

impl Session {
    /// No other client of the server may have the same `identity`.
    pub fn new(options: Options, identity: u128, now: Instant) -> Self {
        Self {
            options,
            owner: format!("ferrib {identity:032x}"),
            incarnation: 0,
            next_xid: identity as u32,
            phase: Phase::Opening(Step::ExchangeId),
            resume_at: None,
            grant: Grant::default(),
            slots: Vec::new(),
            highest_wanted: 0,
            calls: FxHashMap::default(),
            queued: VecDeque::new(),
            resending: VecDeque::new(),
            delayed: Vec::new(),
            sent: VecDeque::new(),
            finished: VecDeque::new(),
            progress: now,
            obstacle: None,
        }
    }

    /// The most data in a request or a reply, once a request has succeeded.
    pub fn max_data(&self) -> usize {
        self.grant.max_data
    }

    /// Whether it needs a connection now.
    pub fn is_busy(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub fn submit(&mut self, id: Id, request: Request, now: Instant) {
        if self.calls.is_empty() {
            self.progress = now;
        }
        match request.is_urgent {
            true => self.queued.push_front(id),
            false => self.queued.push_back(id),
        }
        self.calls
            .insert(id, Call { request, slot: None, is_in_doubt: false, first_delayed: None });
    }

    /// Counts the timeout from `now`.
    pub fn restart_timeout(&mut self, now: Instant) {
        self.progress = now;
        self.calls.values_mut().for_each(|call| call.first_delayed = None);
    }

    /// Forgets a request, unless the server may have it.
    pub fn cancel(&mut self, id: Id) -> bool {
        self.calls.get(&id).is_some_and(|call| call.slot.is_none())
            && self.calls.remove(&id).is_some()
    }

    pub fn next_finished(&mut self) -> Option<(Id, Result<Results, Cause>)> {
        self.finished.pop_front()
    }

    /// The request that was sent as `xid`.
    pub fn id_of(&self, xid: u32) -> Option<Id> {
        self.sent.iter().find(|sent| sent.xid == xid)?.id
    }

    /// When the oldest unanswered call was sent.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.sent.front().map(|sent| sent.at)
    }

    /// When [`advance`](Self::advance) has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let timeout = self.is_busy().then(|| self.progress + self.options.timeout);
        self.delayed.iter().map(|(at, _)| *at).chain(timeout).chain(self.resume_at).min()
    }

    /// Ends delays that are over.
    ///
    /// # Errors
    ///
    /// If the timeout has passed. The caller then disconnects, and calls [`fail`](Self::fail).
    pub fn advance(&mut self, now: Instant) -> Result<(), Cause> {
        self.resume_at.take_if(|at| *at <= now);
        for (_, id) in self.delayed.extract_if(.., |(at, _)| *at <= now) {
            match self.calls.get(&id).and_then(|call| call.slot) {
                Some(_) => self.resending.push_back(id),
                None => self.queued.push_front(id),
            }
        }
        if self.is_busy() && now >= self.progress + self.options.timeout {
            let silence = || "the server does not answer".into();
            let obstacle = self.obstacle.take().map_or_else(silence, |cause| cause.to_string());
            return Err(Cause::TimedOut { waited: self.options.timeout, obstacle });
        }
        Ok(())
    }

    /// The next call, which the caller must send.
    pub fn next_call(&mut self, now: Instant) -> Option<Outgoing> {
        if self.phase == Phase::Lost && self.sent.is_empty() {
            self.start_over(now);
        }
        let is_quiet = self.sent.is_empty() && self.resume_at.is_none();
        let outgoing = match self.phase {
            Phase::Ready => self.next_request()?,
            Phase::Opening(step) if is_quiet && self.is_busy() => self.own_call(step),
            Phase::Closing(step) if is_quiet => self.own_call(step),
            _ => return None,
        };
        self.sent.push_back(Sent { xid: self.next_xid, id: outgoing.id, at: now });
        self.next_xid = self.next_xid.wrapping_add(1);
        Some(outgoing)
    }

    fn header(&self) -> Vec<u8> {
        let mut message = COMPOUND.call(self.next_xid, &self.options.credentials);
        let tag = b"";
        message.opaque(tag).u32(MINOR_VERSION);
        message
    }

    fn own_call(&mut self, step: Step) -> Outgoing {
        self.incarnation += u64::from(step == Step::ExchangeId);
        let mut message = self.header();
        step.emit(&mut message, self.owner.as_bytes(), self.incarnation, &self.grant);
        Outgoing { id: None, message, max_reply: MAX_SETUP_REPLY }
    }

    fn next_request(&mut self) -> Option<Outgoing> {
        let id = self.resending.pop_front().or_else(|| self.assign_slot())?;
        let Call { request, slot, .. } = self.calls.get(&id)?;
        let slot = (*slot)?;
        let highest = self.slots.iter().rposition(|slot| slot.is_taken)?;
        let mut message = self.header();
        message.u32(request.count + 1);
        let sequence = self.slots[slot].sequence;
        setup::emit_sequence(&mut message, &self.grant, slot, sequence, highest, request.is_cached);
        message.extend_from_slice(&request.bytes);
        Some(Outgoing { id: Some(id), message, max_reply: request.max_reply })
    }

    fn assign_slot(&mut self) -> Option<Id> {
        let free = self.slots.iter().position(|slot| !slot.is_taken);
        let slot = free.filter(|slot| *slot <= self.highest_wanted)?;
        loop {
            let id = *self.queued.front()?;
            if let Some(call) = self.calls.get_mut(&id) {
                let unstable_len = call.request.unstable_len;
                let in_slots = self.slots.iter().map(|slot| slot.unstable_len);
                if unstable_len > 0 && in_slots.sum::<usize>() + unstable_len > MAX_UNSTABLE {
                    return None;
                }
                call.slot = Some(slot);
                self.slots[slot] = Slot { is_taken: true, unstable_len, ..self.slots[slot] };
                return self.queued.pop_front();
            }
            self.queued.pop_front();
        }
    }

    /// Takes the RPC reply to `xid`.
    pub fn receive(&mut self, xid: u32, reply: Result<Vec<u8>, Cause>, now: Instant) {
        let index = self.sent.iter().position(|sent| sent.xid == xid);
        let Some(Sent { id, .. }) = index.and_then(|index| self.sent.remove(index)) else { return };
        let Some(id) = id else { return self.receive_own(reply, now) };
        if let Err(cause) = reply.and_then(|message| self.receive_results(id, message, now)) {
            // While it has a slot, nothing says whether that sequence number has been used.
            if self.calls.get(&id).is_none_or(|call| call.slot.is_some()) {
                self.lose();
            }
            let cause = self.calls.get(&id).map_or(cause.clone(), |call| call.failure(cause));
            self.finish(id, Err(cause), now);
        }
    }

    fn receive_own(&mut self, reply: Result<Vec<u8>, Cause>, now: Instant) {
        let (Phase::Opening(step) | Phase::Closing(step)) = self.phase else { return };
        let next = reply.and_then(|message| step.parse(rpc::results(&message)?, &mut self.grant));
        match (self.phase, next) {
            (Phase::Closing(_), Ok(Some(step))) => self.phase = Phase::Closing(step),
            (Phase::Closing(_), _) => self.phase = Phase::Closed,
            (_, Ok(Some(step))) => self.phase = Phase::Opening(step),
            (_, Ok(None)) => {
                self.slots = vec![Slot::free(1); self.grant.slots];
                // RECLAIM_COMPLETE has had the first.
                self.slots[0].sequence = 2;
                self.highest_wanted = self.grant.slots - 1;
                self.phase = Phase::Ready;
            }
            (_, Err(Cause::Status(status))) if status.is_temporary() || status.ends_session() => {
                self.obstacle = Some(Cause::Status(status));
                self.phase = Phase::Opening(Step::ExchangeId);
                self.resume_at = Some(now + LONGEST_DELAY);
            }
            (_, Err(cause)) => self.fail(&cause),
        }
    }

    fn receive_results(&mut self, id: Id, message: Vec<u8>, now: Instant) -> Result<(), Cause> {
        let Some(call) = self.calls.get_mut(&id) else { return Ok(()) };
        let Some(slot) = call.slot else { return Ok(()) };
        let mut parser = Parser(rpc::results(&message)?);
        let (status, count) = parser.compound()?;
        let sequenced = match count {
            0 if status != Status::OK => Err(Cause::Status(status)),
            _ => setup::parse_sequence(&mut parser, &self.grant, slot, self.slots[slot].sequence),
        };
        match sequenced {
            Ok(highest_wanted) => self.highest_wanted = highest_wanted,
            // The first copy may still be running, so the next is the same request again.
            Err(Cause::Status(status)) if status.is_temporary() => {
                return self.delay(id, status, now);
            }
            // A server may say that in this way too. In a new session, a write would be overtaken.
            Err(Cause::Status(Status::SEQ_MISORDERED)) if call.is_in_doubt => {
                return self.delay(id, Status::SEQ_MISORDERED, now);
            }
            Err(Cause::Status(status)) if status.ends_session() => {
                self.obstacle = Some(Cause::Status(status));
                self.resending.push_back(id);
                self.lose();
                return Ok(());
            }
            Err(cause) => return Err(cause),
        }
        self.slots[slot] = Slot::free(self.slots[slot].sequence.wrapping_add(1));
        call.slot = None;
        call.is_in_doubt = false;
        // The results are those of SEQUENCE, of what succeeded, and of what failed.
        let has_changed = call.request.irreversible.is_some_and(|before| count > before + 2);
        match status {
            Status::RETRY_UNCACHED_REP if call.request.irreversible.is_some() => {
                self.finish(id, Err(Cause::OutcomeUnknown), now);
            }
            Status::RETRY_UNCACHED_REP => return self.delay(id, status, now),
            _ if status.is_temporary() && !has_changed => return self.delay(id, status, now),
            _ => {
                let start = message.len() - parser.0.len();
                self.finish(id, Ok(Results { message, start }), now);
            }
        }
        Ok(())
    }

    /// Has a request sent again later, unless the server has put it off for the whole timeout.
    fn delay(&mut self, id: Id, status: Status, now: Instant) -> Result<(), Cause> {
        let Some(call) = self.calls.get_mut(&id) else { return Ok(()) };
        let waited = now - *call.first_delayed.get_or_insert(now);
        if waited >= self.options.timeout {
            return Err(Cause::TimedOut {
                waited: self.options.timeout,
                obstacle: status.to_string(),
            });
        }
        if status == Status::GRACE && !matches!(self.obstacle, Some(Cause::Status(Status::GRACE))) {
            tracing::warn!("waiting: {status}");
        }
        self.obstacle = Some(Cause::Status(status));
        self.delayed.push((now + (waited / 2).clamp(SHORTEST_DELAY, LONGEST_DELAY), id));
        Ok(())
    }

    fn finish(&mut self, id: Id, outcome: Result<Results, Cause>, now: Instant) {
        self.calls.remove(&id);
        self.finished.push_back((id, outcome));
        self.progress = now;
        self.obstacle = None;
    }

    fn lose(&mut self) {
        if self.phase == Phase::Ready {
            self.phase = Phase::Lost;
        }
    }

    /// Gives up a lost session, whose slots mean nothing to the next.
    fn start_over(&mut self, now: Instant) {
        tracing::info!("the session is lost; making another");
        self.resending.clear();
        self.delayed.clear();
        let is_unknown =
            |_: &Id, call: &mut Call| call.is_in_doubt && call.request.irreversible.is_some();
        let unknown = self.calls.extract_if(is_unknown);
        self.finished.extend(unknown.map(|(id, _)| (id, Err(Cause::OutcomeUnknown))));
        self.calls.values_mut().for_each(|call| call.slot = None);
        self.queued = self.calls.keys().copied().collect();
        self.queued.make_contiguous().sort_unstable();
        self.phase = Phase::Opening(Step::ExchangeId);
        self.resume_at = Some(now + SHORTEST_DELAY);
    }

    /// The connection has ended, or could not be made. No reply to a sent call will come.
    pub fn disconnected(&mut self, cause: Cause) {
        self.obstacle = Some(cause);
        for id in self.sent.drain(..).filter_map(|sent| sent.id) {
            if let Some(call) = self.calls.get_mut(&id) {
                call.is_in_doubt = true;
                self.resending.push_back(id);
            }
        }
        match self.phase {
            Phase::Opening(_) => self.phase = Phase::Opening(Step::ExchangeId),
            Phase::Closing(_) => self.phase = Phase::Closed,
            _ => {}
        }
    }

    /// Fails every request. None may be on a connection. A later one starts a new session.
    pub fn fail(&mut self, cause: &Cause) {
        for (id, mut call) in std::mem::take(&mut self.calls) {
            call.is_in_doubt |= self.sent.iter().any(|sent| sent.id == Some(id));
            self.finished.push_back((id, Err(call.failure(cause.clone()))));
        }
        self.queued.clear();
        self.resending.clear();
        self.delayed.clear();
        self.sent.clear();
        self.phase = match self.phase {
            Phase::Closing(_) | Phase::Closed => Phase::Closed,
            _ => Phase::Opening(Step::ExchangeId),
        };
    }

    /// Has the server free the session, once it has answered what was sent.
    pub fn close(&mut self) {
        self.resume_at = None;
        self.phase = match self.phase {
            Phase::Ready | Phase::Lost => Phase::Closing(Step::DestroySession),
            Phase::Opening(_) => Phase::Closed,
            phase => phase,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unstable_writes_beyond_16_mib_wait_and_an_urgent_commit_passes_them() {
        let now = Instant::now();
        let sent_of = |is_stable| {
            let mut session = Session::new(Options::default(), 1, now);
            session.phase = Phase::Ready;
            session.slots = vec![Slot::free(1); 32];
            session.highest_wanted = 31;
            for id in 0..24 {
                session.submit(id, Request::at(None).write(0, 1 << 20, is_stable), now);
            }
            let sent = std::iter::from_fn(|| session.next_call(now)).count();
            session.submit(24, Request { is_urgent: true, ..Request::at(None).commit(0, 0) }, now);
            assert_eq!(session.next_call(now).unwrap().id, Some(24));
            sent
        };
        assert_eq!([false, true].map(sent_of), [16, 24]);
    }
}
