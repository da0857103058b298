//! The measurements behind `ferrib perf` and `cargo bench`. They are no part of the public API.
//!
//! They use only what any program can use. A client names its test in the private data of its
//! connection request, and the server plays the other side until the client disconnects.

#![forbid(unsafe_code)]

mod client;
mod server;
pub mod srp;

use std::time::Duration;

pub use client::{Client, Totals};
use ferrib_cm::Destination;
use ferrib_verbs::{
    Access, Buffer, BufferPool, CompletionQueue, Port, QpKind, QueuePair, RemoteBuffer,
    SendRequest, SharedRegion,
};
use ferrib_wire::{Gid, ServiceId};
pub use server::Server;

/// Any failure, with its text.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
/// The outcome of a measurement.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// In the range for locally administered services, whose first byte is 2. Bit 16 is clear, or
/// Wireshark takes the connection for SDP.
const SERVICE: ServiceId = ServiceId(0x0200_7065_7266_0000);
/// The largest message, which bounds what a client can make a server allocate.
pub const MAX_SIZE: usize = 64 << 20;
/// Messages up to this size go inline, as in perftest.
const INLINE: usize = 64;
/// How long a peer may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
static ZEROS: [u8; 4096] = [0; 4096];
const WORD: usize = size_of::<u64>();

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// Half the round trip of a send and its echo.
    SendLatency = 1,
    /// Half the round trip of a write and its echo, each seen by polling memory.
    WriteLatency,
    /// One read at a time, from post to completion.
    ReadLatency,
    /// Sends in a stream.
    SendRate,
    /// Writes in a stream.
    WriteBandwidth,
}

impl Test {
    const ALL: [Self; 5] = [
        Self::SendLatency,
        Self::WriteLatency,
        Self::ReadLatency,
        Self::SendRate,
        Self::WriteBandwidth,
    ];
}

/// Where the server on `gid` listens.
fn destination(gid: Gid) -> Destination {
    Destination::service(gid, SERVICE)
}

/// What both sides have.
struct Side {
    test: Test,
    size: usize,
    qp: QueuePair,
    cq: CompletionQueue,
    buffers: BufferPool,
    /// Ends with the peer's message, so that its last byte lies in the last word.
    region: SharedRegion,
    peer: RemoteBuffer,
}

impl Side {
    fn new(port: &Port, test: Test, size: usize) -> Result<Self> {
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
    fn offer(&self) -> Vec<u8> {
        let (all, size) = (self.region.remote(), self.size as u64);
        let end = RemoteBuffer::new(all.address() + all.len() - size, all.key(), size);
        [&[self.test as u8][..], &end.to_bytes()].concat()
    }

    fn parse_offer(bytes: &[u8]) -> Option<(Test, RemoteBuffer)> {
        let (code, rest) = bytes.split_first()?;
        let test = Test::ALL.into_iter().find(|test| *test as u8 == *code)?;
        Some((test, RemoteBuffer::from_bytes(rest)?))
    }

    /// A buffer for sending. There is one for each place in the send queue.
    #[inline]
    fn buffer(&self) -> Result<Buffer> {
        Ok(self.buffers.take().ok_or("the send queue is full")?)
    }

    /// Posts one unsignalled message of a ping-pong. Its last byte is `mark`.
    #[inline]
    fn post_ping(&mut self, mark: u8) -> Result {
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
    fn poll_message(&mut self) -> Result<Option<Buffer>> {
        let Some(completion) = self.cq.poll() else { return Ok(None) };
        match completion.status() {
            Ok(()) if completion.is_receive() => Ok(completion.into_buffer()),
            _ => Ok(completion.into_result().map(|_| None)?),
        }
    }

    /// The last byte of what the peer wrote last.
    #[inline]
    fn mark(&self) -> Result<u8> {
        Ok(self.region.load(self.region.size() - WORD)?.to_ne_bytes()[WORD - 1])
    }
}

/// Runs an occasional check from a polling loop.
#[derive(Default)]
struct Occasionally(u16);

impl Occasionally {
    #[inline]
    fn is_due(&mut self) -> bool {
        self.0 = self.0.wrapping_add(1);
        self.0.is_multiple_of(4096)
    }
}
