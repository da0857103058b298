//! What the adapter holds for one channel of the target.

use ferrib_verbs::{Buffer, CompletionQueue, Port, ProtectionDomain, QpKind, QueuePair};

use crate::Error;
use crate::profile::{CREDITS, LONGEST_REQUEST, LONGEST_RESPONSE, LONGEST_SEGMENT};

const SEND_DEPTH: u32 = 512;
const SMALL_SEGMENT: u32 = 4096;
const SMALL_BUFFERS: usize = 64;
const LARGE_BUFFERS: usize = 16;

pub(super) struct Queues {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub buffers: Buffers,
}

impl Queues {
    /// A QP with a receive posted for each credit. The target exposes no memory of its own.
    pub fn new(port: &Port) -> Result<Self, Error> {
        let pd = port.device().create_pd()?;
        let cq = port.device().create_cq(SEND_DEPTH + CREDITS as u32)?;
        let builder = pd.queue_pair(QpKind::Reliable).depth(SEND_DEPTH, CREDITS as u32);
        let mut qp = builder.max_inline(LONGEST_RESPONSE as u32).build(port, &cq)?;
        for (slot, buffer) in (0..).zip(allocate(&pd, LONGEST_REQUEST, CREDITS)?) {
            qp.post_receive(buffer, slot).map_err(Error::posting)?;
        }
        let small = allocate(&pd, SMALL_SEGMENT as usize, SMALL_BUFFERS)?;
        let large = allocate(&pd, LONGEST_SEGMENT as usize, LARGE_BUFFERS)?;
        Ok(Self { qp, cq, buffers: Buffers { small, large } })
    }
}

fn allocate(pd: &ProtectionDomain, size: usize, count: usize) -> Result<Vec<Buffer>, Error> {
    let pool = pd.pool(size, count)?;
    Ok(std::iter::from_fn(|| pool.take()).collect())
}

/// A channel's own data buffers, so that an initiator that stalls holds up no other.
///
/// They are stacks: the buffer that came back last is the likeliest to be in the cache.
pub(super) struct Buffers {
    small: Vec<Buffer>,
    large: Vec<Buffer>,
}

impl Buffers {
    pub const COUNT: usize = SMALL_BUFFERS + LARGE_BUFFERS;

    #[inline]
    pub fn take(&mut self, len: u32) -> Option<Buffer> {
        let mut buffer = self.stack(len as usize).pop()?;
        buffer.reset();
        buffer.truncate(len as usize);
        Some(buffer)
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.stack(buffer.capacity()).push(buffer);
    }

    pub fn has_lent_large(&self) -> bool {
        self.large.len() < LARGE_BUFFERS
    }

    #[inline]
    fn stack(&mut self, len: usize) -> &mut Vec<Buffer> {
        if len <= SMALL_SEGMENT as usize { &mut self.small } else { &mut self.large }
    }
}
