//! A connection together with a QP that was made for it.

use ferrib_verbs::{CompletionQueue, Port, ProtectionDomain, QpKind, QueuePair};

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
        let (pd, cq, qp) = queues(port, depth, message_size)
            .map_err(|error| Error::new("cannot make the queues of a connection", error))?;
        Ok(Self { connection: connect(&qp)?, qp, cq, pd })
    }
}

fn queues(
    port: &Port,
    depth: u32,
    message_size: usize,
) -> ferrib_verbs::Result<(ProtectionDomain, CompletionQueue, QueuePair)> {
    let pd = port.device().create_pd()?;
    let cq = port.device().create_cq(depth.saturating_mul(2))?;
    let mut qp = pd.queue_pair(QpKind::Reliable).depth(depth, depth).build(port, &cq)?;
    let pool = pd.pool(message_size, depth as usize)?;
    for (tag, buffer) in (0..).zip(std::iter::from_fn(|| pool.take())) {
        qp.post_receive(buffer, tag)?;
    }
    Ok((pd, cq, qp))
}
