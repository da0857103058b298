//! The side that listens.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use ferrib_verbs::runtime::Signal;
use ferrib_verbs::{LinkLayer, Port, QpKind, QueuePair};
use ferrib_wire::ServiceId;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{PortSpace, Transport};

use crate::agent::{Incoming, offer};
use crate::binding::{Binding, Local};
use crate::error::{Cause, private_data};
use crate::manager::{Action, ConnHandle, Role};
use crate::progress::Outcome;
use crate::{Ats, AtsRegistration, Connecting, Connection, Endpoint, Error, Options, Peer, Result};

/// Takes the connection requests for one service. Dropping it leaves its connections open.
///
/// Its descriptor is readable while a request waits.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let port: ferrib_verbs::Port = None.unwrap();
/// let listener = ferrib_cm::Listener::bind_ip(&port, "0.0.0.0:7471".parse()?)?;
/// if let Some(request) = listener.wait(std::time::Duration::from_secs(60))? {
///     let endpoint = request.open(16, 4096)?;
/// }
/// # Ok(()) }
/// ```
pub struct Listener {
    binding: Binding,
    port: Port,
    signal: Arc<Signal>,
    _registration: Option<AtsRegistration>,
}

impl Listener {
    /// Listens on a service ID.
    pub fn bind(port: &Port, service: ServiceId) -> Result<Self> {
        Self::new(port, Local::Service(service))
    }

    /// Listens on an address of the IP service (RDMA-CM). An unspecified address stands for any
    /// that the port has when a request comes, of either family. Port 0 stands for a free one.
    ///
    /// Any other address must be the port's, as from the `ip=` option of its name.
    pub fn bind_ip(port: &Port, address: SocketAddr) -> Result<Self> {
        Self::new(port, Local::Ip(PortSpace::TCP, address))
    }

    /// Like [`bind_ip`](Self::bind_ip), but an address that the port lacks is first published in
    /// the fabric's [directory](Ats), if it has one, for as long as the listener lives.
    ///
    /// Linux does not look there, so it finds only addresses that come from `ip=` or from IPoIB.
    pub fn publish(port: &Port, address: SocketAddr) -> Result<Self> {
        let has_ats = port.link_layer() == LinkLayer::InfiniBand;
        match Self::bind_ip(port, address) {
            Err(error) if has_ats && matches!(error.cause(), Cause::ForeignAddress { .. }) => {
                let _registration = Some(Ats::open(port)?.register(address.ip())?);
                Ok(Self { _registration, ..Self::bind_ip(port, address)? })
            }
            bound => bound,
        }
    }

    fn new(port: &Port, local: Local) -> Result<Self> {
        let signal = Arc::new(Signal::new().map_err(|error| local.error(error))?);
        let binding = Binding::new(port, local, Role::Listener(signal.clone()))?;
        Ok(Self { binding, port: port.clone(), signal, _registration: None })
    }

    /// The service ID that it listens on.
    pub fn service_id(&self) -> ServiceId {
        self.binding.service
    }

    /// Its address, under the IP service.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.binding.address
    }

    /// Limits the requests that are neither accepted nor rejected: 1,024 by default, at least 1.
    /// Further ones get no answer, so that a burst gets through as its senders try again. Once it
    /// has been full for 2 s with no request decided, they are rejected.
    pub fn set_backlog(&self, limit: usize) {
        self.binding.manager.set_backlog(self.service_id(), limit.max(1));
    }

    /// The oldest request, if any. This never waits for the fabric.
    pub fn poll(&self) -> Result<Option<Request>> {
        let manager = &self.binding.manager;
        let incoming = manager.next_request(self.service_id());
        let incoming = incoming.map_err(|cause| Error::new("cannot go on listening", cause))?;
        Ok(incoming.map(|Incoming { id, progress, request, outcome }| Request {
            handle: ConnHandle { manager: manager.clone(), id, progress },
            port: self.port.clone(),
            transport: request.transport(),
            outcome,
            options: Options::default(),
            reply_data: Vec::new(),
        }))
    }

    /// Sleeps until there is a request, or for `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Request>> {
        let runtime = self.binding.manager.runtime();
        let deadline = runtime.deadline(timeout);
        loop {
            match self.poll()? {
                None if runtime.wait(&[self.as_fd()], deadline) => {}
                request => return Ok(request),
            }
        }
    }

    /// The next request. Dropping the future loses none.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self) -> Result<Request> {
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(request) = self.poll()? {
                return Ok(request);
            }
            let woken =
                ferrib_verbs::internal::readable(self.binding.manager.runtime(), self).await;
            woken.map_err(|error| Error::new("cannot go on listening", error))?;
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.service_id()).finish()
    }
}

/// A peer's request for a connection. Dropping it rejects it, and so does a minute's delay.
#[must_use = "dropping a request rejects it"]
pub struct Request {
    handle: ConnHandle,
    port: Port,
    transport: Transport,
    outcome: Outcome,
    options: Options,
    reply_data: Vec<u8>,
}

impl Request {
    /// Who asks.
    pub fn peer(&self) -> &Peer {
        &self.outcome.peer
    }

    /// Its private data, padded with zeros to 92 bytes, or to 56 under the IP service.
    pub fn private_data(&self) -> &[u8] {
        &self.outcome.private_data
    }

    /// The kind of QP that can accept it.
    pub fn kind(&self) -> QpKind {
        if self.transport == Transport::UC { QpKind::Unreliable } else { QpKind::Reliable }
    }

    /// Sets the options with which to accept.
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Sets the private data with which to accept: up to 196 bytes.
    pub fn reply_data(mut self, data: &[u8]) -> Self {
        self.reply_data = data.to_vec();
        self
    }

    /// Accepts with a new RC QP, which has `depth` receives of `message_size` bytes posted.
    pub fn open(self, depth: u32, message_size: usize) -> Result<Endpoint> {
        Endpoint::open(&self.port.clone(), depth, message_size, |qp| self.accept(qp))
    }

    /// The same for futures. Dropping this one rejects the request, or disconnects.
    #[cfg(feature = "tokio")]
    pub async fn open_async(self, depth: u32, message_size: usize) -> Result<crate::AsyncEndpoint> {
        let port = self.port.clone();
        crate::AsyncEndpoint::open(&port, depth, message_size, |qp| self.start(qp)).await
    }

    /// Accepts a peer's [byte stream](crate::Connector::open_stream), and rejects any other request.
    #[cfg(feature = "tokio")]
    pub async fn open_stream(self) -> Result<crate::Stream> {
        crate::stream::refuse_private_data(&self.reply_data)?;
        crate::stream::ring_of(self.peer(), self.private_data())?;
        let port = self.port.clone();
        let options = self.options.rnr_retry_count(7);
        crate::Stream::open(&port, |qp, hello| self.options(options).reply_data(hello).start(qp))
            .await
    }

    /// Accepts with a new QP, and returns once it can send. Post its receives first.
    pub fn accept(self, qp: &QueuePair) -> Result<Connection> {
        self.start(qp)?.wait()
    }

    /// Starts what [`accept`](Self::accept) does, and never waits for the fabric.
    /// The QP can receive from now on.
    pub fn start(self, qp: &QueuePair) -> Result<Connecting> {
        match self.reply(qp) {
            Ok(Some(signal)) => Ok(Connecting::new(self.handle, signal)),
            Ok(None) => Err(self.end_error()),
            Err(cause) => {
                let reason = match cause {
                    Cause::WrongKind { .. } => RejectReason::INVALID_TRANSPORT,
                    _ => RejectReason::NO_RESOURCES,
                };
                self.refuse(reason, [0; 148]);
                Err(self.handle.progress.error(cause))
            }
        }
    }

    /// Refuses, with up to 148 bytes of private data. The reason is [`RejectReason::CONSUMER`].
    pub fn reject(self, data: &[u8]) -> Result<()> {
        let data = private_data("REJ", &[], data).map_err(|cause| {
            Error::new(format!("the request of {} is rejected without data", self.peer()), cause)
        })?;
        self.refuse(RejectReason::CONSUMER, data);
        Ok(())
    }

    /// Sends the REP, unless the request has ended.
    fn reply(&self, qp: &QueuePair) -> Result<Option<Signal>, Cause> {
        let data = private_data("REP", &[], &self.reply_data)?;
        let signal = Signal::new()?;
        let offer = offer(&self.port, qp.control(), self.options)?;
        if offer.transport != self.transport {
            let needed = self.transport.name().unwrap_or_default();
            return Err(Cause::WrongKind { qpn: offer.qpn, kind: qp.control().kind(), needed });
        }
        let sent = self.handle.act(Action::Accept(qp.control().clone(), offer, data));
        Ok(sent.transpose()?.map(|()| signal))
    }

    fn refuse(&self, reason: RejectReason, data: [u8; 148]) {
        self.handle.act(Action::Reject(reason, data));
    }

    fn end_error(&self) -> Error {
        let progress = &self.handle.progress;
        progress.end().unwrap_or_else(|| progress.error(Cause::Closed))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("peer", self.peer()).finish_non_exhaustive()
    }
}
