//! A connection together with a QP that was made for it.

#[cfg(feature = "tokio")]
use ferrib_verbs::{AsyncQueuePair, internal};
use ferrib_verbs::{BufferPool, CompletionQueue, Port, ProtectionDomain, QpKind, QueuePair};

use crate::{Connection, Error, Result};

/// A connected RC QP, with a domain and a CQ of its own. Its parts can be moved out.
///
/// Its receives were posted before the peer could send, each with its position as its tag. For
/// anything else, such as a shared CQ, build a QP and pass it to `connect` or `accept`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Endpoint {
    /// Keeps the QP connected.
    pub connection: Connection,
    /// The QP.
    pub qp: QueuePair,
    /// Where its sends and receives complete.
    pub cq: CompletionQueue,
    /// Where to get more buffers, and keys.
    pub pd: ProtectionDomain,
}

impl Endpoint {
    pub(crate) fn open(
        port: &Port,
        depth: u32,
        message_size: usize,
        connect: impl FnOnce(&QueuePair) -> Result<Connection>,
    ) -> Result<Self> {
        let Queues { pd, cq, qp, .. } = Queues::new(port, [depth; 2], message_size, depth)?;
        Ok(Self { connection: connect(&qp)?, qp, cq, pd })
    }
}

/// What an [`Endpoint`] is, for futures.
#[cfg(feature = "tokio")]
#[derive(Debug)]
#[non_exhaustive]
pub struct AsyncEndpoint {
    /// Keeps the QP connected.
    pub connection: Connection,
    /// The QP, which keeps its receives posted by itself.
    pub qp: AsyncQueuePair,
    /// Where to get buffers, and keys.
    pub pd: ProtectionDomain,
}

#[cfg(feature = "tokio")]
impl AsyncEndpoint {
    pub(crate) async fn open(
        port: &Port,
        depth: u32,
        message_size: usize,
        start: impl FnOnce(&QueuePair) -> Result<crate::Connecting>,
    ) -> Result<Self> {
        internal::join_executor(port.device()).map_err(no_queues)?;
        // The other half are those that the program has.
        let buffers = depth.saturating_mul(2);
        let Queues { pd, cq, qp, pool } = Queues::new(port, [depth; 2], message_size, buffers)?;
        let connecting = start(&qp)?;
        let qp = AsyncQueuePair::new(qp, cq, pool).map_err(no_queues)?;
        Ok(Self { connection: connecting.wait_async().await?, qp, pd })
    }
}

/// A new RC QP with all that it needs, whose receives are posted.
pub(crate) struct Queues {
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
    pub qp: QueuePair,
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    pub pool: BufferPool,
}

impl Queues {
    pub fn new(
        port: &Port,
        [sends, receives]: [u32; 2],
        message_size: usize,
        buffers: u32,
    ) -> Result<Self> {
        let make = || {
            let pd = port.device().create_pd()?;
            let cq = port.device().create_cq(sends.saturating_add(receives))?;
            let mut qp = pd.queue_pair(QpKind::Reliable).depth(sends, receives).build(port, &cq)?;
            let pool = pd.pool(message_size, buffers as usize)?;
            for (tag, buffer) in (0..receives.into()).zip(std::iter::from_fn(|| pool.take())) {
                qp.post_receive(buffer, tag)?;
            }
            Ok(Self { pd, cq, qp, pool })
        };
        make().map_err(no_queues)
    }
}

pub(crate) fn no_queues(error: ferrib_verbs::Error) -> Error {
    Error::new("cannot make the queues of a connection", error)
}
