//! The queues and buffers of one side of a test.

use ferrib_verbs::{
    Access, Buffer, BufferPool, CompletionQueue, Port, QpKind, QueuePair, RemoteBuffer,
    SendRequest, SharedRegion,
};

use super::{INLINE, MAX_SIZE, Result, Test};

static ZEROS: [u8; 4096] = [0; 4096];
const WORD: usize = size_of::<u64>();

/// What both sides have.
pub(crate) struct Endpoint {
    pub test: Test,
    pub size: usize,
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub buffers: BufferPool,
    /// Ends with the peer's message, so that its last byte lies in the last word.
    region: SharedRegion,
    pub peer: RemoteBuffer,
}

impl Endpoint {
    pub fn new(port: &Port, test: Test, size: usize) -> Result<Self> {
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(format!("a message has 1 to {MAX_SIZE} bytes, not {size}").into());
        }
        // Enough to keep a link busy, and few enough to stay in the caches.
        let depth = ((4 << 20) / size).clamp(4, 256) as u32;
        let receives = match test {
            Test::SendLatency => depth.min(16),
            Test::SendRate => 2 * depth,
            _ => 0,
        };
        let pd = port.device().create_pd()?;
        let cq = port.device().create_cq(depth + receives)?;
        let builder = pd.queue_pair(QpKind::Reliable).max_inline(INLINE as u32);
        let mut qp = builder.depth(depth, receives).build(port, &cq)?;
        let buffers = pd.pool(size, (depth + receives) as usize)?;
        // Untouched pages would all be the kernel's one page of zeros, which is always in the cache.
        let all: Vec<_> = std::iter::from_fn(|| buffers.take()).collect();
        all.into_iter().for_each(|mut buffer| buffer.fill(0xa5));
        for buffer in std::iter::from_fn(|| buffers.take()).take(receives as usize) {
            qp.post_receive(buffer, 0)?;
        }
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let region = pd.shared_region(size.next_multiple_of(WORD), access)?;
        for offset in (0..region.size()).step_by(ZEROS.len()) {
            region.write(offset, &ZEROS[..ZEROS.len().min(region.size() - offset)])?;
        }
        Ok(Self { test, size, qp, cq, buffers, region, peer: RemoteBuffer::default() })
    }

    /// The test, and the place for the peer's messages, as private data.
    pub fn private_data(&self) -> Vec<u8> {
        let all = self.region.remote();
        let size = self.size as u64;
        let end = RemoteBuffer::new(all.address() + all.len() - size, all.key(), size);
        [&[self.test as u8][..], &end.to_bytes()].concat()
    }

    pub fn parse_private_data(bytes: &[u8]) -> Option<(Test, RemoteBuffer)> {
        let (code, rest) = bytes.split_first()?;
        let test = Test::ALL.into_iter().find(|test| *test as u8 == *code)?;
        Some((test, RemoteBuffer::from_bytes(rest)?))
    }

    /// A buffer for sending. There is one for each place in the send queue.
    #[inline]
    pub fn buffer(&self) -> Result<Buffer> {
        Ok(self.buffers.take().ok_or("the send queue is full")?)
    }

    /// Posts one unsignalled message of a ping-pong. Its last byte is `mark`.
    #[inline]
    pub fn post_ping(&mut self, mark: u8) -> Result {
        let (bytes, write) = ([mark; INLINE], self.test == Test::WriteLatency);
        let request = match bytes.get(..self.size) {
            Some(bytes) if write => SendRequest::write_inline(bytes, self.peer),
            Some(bytes) => SendRequest::send_inline(bytes),
            None => {
                let mut buffer = self.buffer()?;
                buffer[self.size - 1] = mark;
                if write {
                    SendRequest::write(buffer, self.peer)
                } else {
                    SendRequest::send(buffer)
                }
            }
        };
        Ok(self.qp.post_send(request.unsignalled())?)
    }

    /// Polls once, and returns the buffer of a message that has come.
    #[inline]
    pub fn poll_message(&mut self) -> Result<Option<Buffer>> {
        let Some(completion) = self.cq.poll() else { return Ok(None) };
        match completion.status() {
            Ok(()) if completion.is_receive() => Ok(completion.into_buffer()),
            _ => Ok(completion.into_result().map(|_| None)?),
        }
    }

    /// The last byte of what the peer wrote last.
    #[inline]
    pub fn mark(&self) -> Result<u8> {
        Ok(self.region.load(self.region.size() - WORD)?.to_ne_bytes()[WORD - 1])
    }
}

/// Tells a polling loop when it is time for a slow check.
#[derive(Default)]
pub(crate) struct PollCounter(u16);

impl PollCounter {
    /// Counts a poll, and returns whether the check is due.
    #[inline]
    pub fn tick(&mut self) -> bool {
        self.0 = self.0.wrapping_add(1);
        self.0.is_multiple_of(4096)
    }
}
