//! A session on a connection, which is made again when it breaks.

use std::net::SocketAddr;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Buffer, Port};
use rustc_hash::FxHashMap;

use crate::compound::Request;
use crate::rpc::{Data, Transport};
use crate::session::{Id, Results, Session};
use crate::{Cause, Options};

const RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// After this much silence, the server's adapter is asked whether the connection still exists.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// For how many of those intervals it may not say. A QP's own retries can take half a minute.
const MAX_MISSED_PROBES: u32 = 3;
/// A call is sent again, on a new connection, after this part of the timeout.
const RESENDS_PER_TIMEOUT: u32 = 3;
/// How long the server is given to free a session.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest sleep, if nothing is due.
const IDLE: Duration = Duration::from_secs(3600);

/// A request that the server has run, at least in part.
pub struct Answer {
    pub results: Results,
    pub data: Option<Buffer>,
    /// How much of `data` the server has filled.
    pub placed: usize,
}

/// What a request has beside its bytes.
#[derive(Default)]
struct Waiter {
    data: Option<Buffer>,
    is_read: bool,
    placed: usize,
    outcome: Option<Result<Results, Cause>>,
    waker: Option<Waker>,
    is_abandoned: bool,
}

pub struct Engine {
    port: Port,
    server: SocketAddr,
    timeout: Duration,
    session: Session,
    transport: Option<Transport>,
    /// Until then, a failure to connect is final: the address is more likely wrong than the server away.
    has_connected: bool,
    connect_at: Instant,
    probe_at: Instant,
    missed_probes: u32,
    close_by: Option<Instant>,
    /// Why no request is taken any more.
    stopped: Option<Cause>,
    waiters: FxHashMap<Id, Waiter>,
    next_id: Id,
    finished: u64,
}

impl Engine {
    pub fn new(port: &Port, server: SocketAddr, options: Options) -> Result<Self, Cause> {
        let transport = Transport::open(port, server)?;
        let runtime = port.device().runtime();
        let identity = runtime.unique_id().map_err(|_| {
            Cause::Invalid("the system gives no random bytes to name the client by")
        })?;
        let now = runtime.now();
        Ok(Self {
            port: port.clone(),
            server,
            timeout: options.timeout,
            session: Session::new(options, identity, now),
            transport: Some(transport),
            has_connected: false,
            connect_at: now,
            probe_at: now,
            missed_probes: 0,
            close_by: None,
            stopped: None,
            waiters: FxHashMap::default(),
            next_id: 0,
            finished: 0,
        })
    }

    pub fn runtime(&self) -> &Runtime {
        self.port.device().runtime()
    }

    pub fn max_data(&self) -> usize {
        self.session.max_data()
    }

    /// How many requests have finished so far.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// Whether the buffer can be exposed on this client's connections.
    pub fn can_expose(&self, buffer: &Buffer) -> bool {
        buffer.pd().device() == self.port.device() && buffer.pieces().nth(1).is_none()
    }

    /// Queues a request, and sends it if there is room.
    pub fn submit(&mut self, request: Request, data: Option<Data>) -> Id {
        let id = self.next_id;
        self.next_id += 1;
        let is_read = matches!(data, Some(Data::Result(_)));
        let data = data.map(|(Data::Argument(buffer) | Data::Result(buffer))| buffer);
        let outcome = self.stopped.clone().map(Err);
        self.waiters.insert(id, Waiter { data, is_read, outcome, ..Waiter::default() });
        if self.stopped.is_none() {
            let now = self.runtime().now();
            self.session.submit(id, request, now);
            if let Err(cause) = self.send(now) {
                self.recover(cause);
            }
            self.deliver();
        }
        id
    }

    /// The outcome of a request, which is given out once.
    pub fn take(&mut self, id: Id, waker: &Waker) -> Poll<Result<Answer, Cause>> {
        let Some(waiter) = self.waiters.get_mut(&id) else { return Poll::Pending };
        let Some(outcome) = waiter.outcome.take() else {
            waiter.waker = Some(waker.clone());
            return Poll::Pending;
        };
        let answer = outcome.map(|results| Answer {
            results,
            data: waiter.data.take(),
            placed: waiter.placed,
        });
        self.waiters.remove(&id);
        Poll::Ready(answer)
    }

    /// Forgets a request, unless the server may have it.
    pub fn cancel(&mut self, id: Id) -> bool {
        self.session.cancel(id) && self.waiters.remove(&id).is_some()
    }

    /// Nobody will take this outcome. A request that the server may have still runs to its end.
    pub fn abandon(&mut self, id: Id) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        waiter.is_abandoned = true;
        if waiter.outcome.is_some() || self.session.cancel(id) {
            self.waiters.remove(&id);
        }
    }

    /// Says that the caller is back. The time for which nobody took turns is not the server's fault.
    pub fn resume(&mut self) {
        self.session.restart_timeout(self.runtime().now());
    }

    /// Does all that can be done without waiting.
    pub fn turn(&mut self) {
        if let Err(cause) = self.try_turn() {
            self.recover(cause);
        }
        self.deliver();
    }

    fn try_turn(&mut self) -> Result<(), Cause> {
        let now = self.runtime().now();
        if self.transport.is_none() && self.session.is_busy() && now >= self.connect_at {
            self.transport = Some(Transport::open(&self.port, self.server)?);
        }
        if let Some(transport) = &mut self.transport {
            while let Some(reply) = transport.poll()? {
                if let Some(waiter) =
                    self.session.id_of(reply.xid).and_then(|id| self.waiters.get_mut(&id))
                {
                    waiter.data = reply.data;
                    waiter.placed = reply.written;
                }
                self.session.receive(reply.xid, reply.message, now);
                self.probe_at = now + PROBE_INTERVAL;
                self.missed_probes = 0;
            }
            self.has_connected |= transport.is_established();
            if self.session.waiting_since().is_some() && now >= self.probe_at {
                self.probe_at = now + PROBE_INTERVAL;
                self.missed_probes =
                    if transport.is_probing() { self.missed_probes + 1 } else { 0 };
                transport.probe()?;
            }
            if self.missed_probes == MAX_MISSED_PROBES {
                self.reconnect(Cause::Invalid("the server's adapter is silent. Check the cables"));
            }
        }
        self.session.advance(now)?;
        if self.resend_at().is_some_and(|at| now >= at) {
            self.reconnect(Cause::Invalid("the server accepts connections, but does not answer"));
        }
        self.send(now)
    }

    fn resend_at(&self) -> Option<Instant> {
        Some(self.session.waiting_since()? + self.timeout / RESENDS_PER_TIMEOUT)
    }

    fn send(&mut self, now: Instant) -> Result<(), Cause> {
        let Some(transport) = &mut self.transport else { return Ok(()) };
        if self.session.waiting_since().is_none() {
            self.probe_at = now + PROBE_INTERVAL;
        }
        while transport.has_room() {
            let Some(call) = self.session.next_call(now) else { break };
            let data = call.id.and_then(|id| self.waiters.get_mut(&id)).and_then(|waiter| {
                waiter.data.take().map(if waiter.is_read { Data::Result } else { Data::Argument })
            });
            transport.call(&call.message, call.max_reply, data)?;
        }
        Ok(())
    }

    fn deliver(&mut self) {
        while let Some((id, outcome)) = self.session.next_finished() {
            self.finished += 1;
            let Some(waiter) = self.waiters.get_mut(&id) else { continue };
            waiter.outcome = Some(outcome);
            waiter.waker.take().into_iter().for_each(Waker::wake);
            if waiter.is_abandoned {
                self.waiters.remove(&id);
            }
        }
    }

    /// Connects again if that may help, and otherwise fails every request.
    fn recover(&mut self, cause: Cause) {
        let may_pass = matches!(cause, Cause::Connection(_) | Cause::Verbs(_));
        match self.port.device().check() {
            Ok(()) if may_pass && self.has_connected => self.reconnect(cause),
            Ok(()) => self.fail(&cause),
            Err(error) => self.fail(&error.into()),
        }
    }

    fn reconnect(&mut self, cause: Cause) {
        if self.session.is_busy() && self.transport.as_ref().is_some_and(Transport::is_established)
        {
            tracing::warn!("connecting to {} again: {cause}", self.server);
        }
        self.disconnect(Duration::ZERO);
        self.session.disconnected(cause);
    }

    fn fail(&mut self, cause: &Cause) {
        self.disconnect(Duration::ZERO);
        self.session.fail(cause);
    }

    fn disconnect(&mut self, timeout: Duration) {
        for (xid, buffer) in self.transport.take().map(|it| it.close(timeout)).unwrap_or_default() {
            if let Some(waiter) = self.session.id_of(xid).and_then(|id| self.waiters.get_mut(&id)) {
                waiter.data = Some(buffer);
            }
        }
        self.missed_probes = 0;
        self.connect_at = self.runtime().now() + RECONNECT_DELAY;
    }

    /// How long it is until a turn is due, if nothing comes.
    pub fn patience(&self) -> Duration {
        let connect =
            (self.transport.is_none() && self.session.is_busy()).then_some(self.connect_at);
        let probe = self.session.waiting_since().map(|_| self.probe_at);
        let deadlines = [self.session.deadline(), connect, probe, self.resend_at(), self.close_by];
        let first = deadlines.into_iter().flatten().min();
        first.map_or(IDLE, |at| at.saturating_duration_since(self.runtime().now()).min(IDLE))
    }

    /// Sleeps until something happens, and takes a turn.
    pub fn wait(&mut self) {
        let patience = self.patience();
        match self.transport.as_mut().map(|transport| transport.wait(patience)) {
            Some(Err(cause)) => self.recover(cause),
            Some(Ok(())) => {}
            None => self.runtime().sleep(patience),
        }
        self.turn();
    }

    /// A descriptor that is readable when a turn is due, if there is a connection.
    #[cfg(feature = "tokio")]
    pub fn arm(&mut self) -> Option<std::io::Result<std::os::fd::OwnedFd>> {
        Some(self.transport.as_mut()?.arm().try_clone_to_owned())
    }

    /// Starts to end the session. Take turns until [`is_closed`](Self::is_closed), then stop.
    pub fn close(&mut self) {
        self.close_by.get_or_insert(self.runtime().now() + CLOSE_TIMEOUT);
        self.session.close();
        self.turn();
    }

    pub fn is_closed(&self) -> bool {
        let is_over =
            |by| self.session.is_closed() || self.transport.is_none() || self.runtime().now() >= by;
        self.close_by.is_some_and(is_over)
    }

    /// Disconnects for good, and fails what is left. With `may_block`, the server is sure to hear.
    pub fn stop(&mut self, may_block: bool) {
        let cause = Cause::Invalid("the client has been closed, or its runtime has shut down");
        self.disconnect(if may_block { CLOSE_TIMEOUT } else { Duration::ZERO });
        self.session.fail(&cause);
        self.stopped = Some(cause);
        self.deliver();
    }
}
