//! The side that connects.

use ferrib_verbs::runtime::Signal;
use ferrib_verbs::{Port, QueuePair};
use ferrib_wire::internal::cm::PortSpace;

use crate::agent::{ConnectParams, offer};
use crate::error::Cause;
use crate::manager::{self, ConnHandle};
use crate::progress::Progress;
use crate::{Connecting, Connection, DatagramService, Destination, Endpoint, Options, Result};

/// Makes connections to one destination.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (port, qp): (ferrib_verbs::Port, ferrib_verbs::QueuePair) = None.unwrap();
/// let server: std::net::SocketAddr = "192.0.2.1:7471".parse()?;
/// let connection = ferrib_cm::Connector::new(&port, server).private_data(b"v2").connect(&qp)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Connector {
    port: Port,
    destination: Destination,
    options: Options,
    private_data: Vec<u8>,
}

impl Connector {
    /// Connects from `port`, with the default options and no private data.
    pub fn new(port: &Port, destination: impl Into<Destination>) -> Self {
        let port = port.clone();
        let destination = destination.into();
        Self { port, destination, options: Options::default(), private_data: Vec::new() }
    }

    /// Sets what the listener sees with the request: up to 92 bytes, or 56 under the IP service.
    /// For [`locate`](Self::locate) the limits are 216 and 180.
    pub fn private_data(self, data: &[u8]) -> Self {
        Self { private_data: data.to_vec(), ..self }
    }

    /// Sets the options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Makes a connected RC QP, with `depth` receives of `message_size` bytes posted.
    pub fn open(&self, depth: u32, message_size: usize) -> Result<Endpoint> {
        Endpoint::open(&self.port, depth, message_size, |qp| self.connect(qp))
    }

    /// The same for futures. Dropping this one cancels the attempt.
    #[cfg(feature = "tokio")]
    pub async fn open_async(
        &self,
        depth: u32,
        message_size: usize,
    ) -> Result<crate::AsyncEndpoint> {
        crate::AsyncEndpoint::open(&self.port, depth, message_size, |qp| self.start(qp)).await
    }

    /// Connects a byte stream, which the listener must [accept](crate::Request::open_stream) as one.
    #[cfg(feature = "tokio")]
    pub async fn open_stream(&self) -> Result<crate::Stream> {
        crate::stream::refuse_private_data(&self.private_data)?;
        crate::Stream::open(&self.port, |qp, hello| {
            self.clone().options(self.options.rnr_retry_count(7)).private_data(hello).start(qp)
        })
        .await
    }

    /// Connects a new RC or UC QP, and returns once it can send. Post its receives first.
    ///
    /// If the peer refuses or never answers, the QP is untouched and can be used to try again.
    pub fn connect(&self, qp: &QueuePair) -> Result<Connection> {
        self.start(qp)?.wait()
    }

    /// Starts what [`connect`](Self::connect) does, and never waits for the fabric.
    pub fn start(&self, qp: &QueuePair) -> Result<Connecting> {
        self.begin(format!("cannot connect to {}", self.destination), Some(qp))
    }

    /// Asks which UD QP offers the destination (SIDR). An address is one of the UDP port space.
    pub fn locate(&self) -> Result<DatagramService> {
        let failure = format!("cannot locate the datagram service {}", self.destination);
        let found = self.begin(failure, None)?.wait()?;
        Ok(DatagramService::new(found.outcome.clone()))
    }

    fn begin(&self, failure: String, qp: Option<&QueuePair>) -> Result<Connecting> {
        let manager = manager::open(&self.port)?;
        let progress = Progress::new(failure);
        let begin = || {
            let params = self.params(qp)?;
            let signal = Signal::new()?;
            let control = qp.map(|qp| qp.control().clone());
            Ok((manager.begin(progress.clone(), params, control)?, signal))
        };
        let (id, signal) = begin().map_err(|cause: Cause| progress.error(cause))?;
        Ok(Connecting::new(ConnHandle { manager, id, progress }, signal))
    }

    fn params(&self, qp: Option<&QueuePair>) -> Result<ConnectParams, Cause> {
        let Self { destination, options, .. } = *self;
        destination.check_private_data(qp.is_some(), &self.private_data)?;
        let offer = qp.map(|qp| offer(&self.port, qp.control(), options)).transpose()?;
        let space = if offer.is_some() { PortSpace::TCP } else { PortSpace::UDP };
        let service = destination.service_id(space);
        let private_data = self.private_data.clone();
        Ok(ConnectParams { destination, service, source: None, options, private_data, offer })
    }
}
