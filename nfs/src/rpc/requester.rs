//! The state of one connection: credits, inline thresholds and the chunks of pending calls.

use ferrib_verbs::RemoteBuffer;

use super::Refusal;
use crate::Cause;
use crate::xdr::{Emit, Parser, require};

const VERSION: u32 = 1;
const RDMA_MSG: u32 = 0;
const RDMA_NOMSG: u32 = 1;
const RDMA_ERROR: u32 = 4;
const ERR_VERS: u32 = 1;

const FORMAT_IDENTIFIER: [u8; 4] = 0xf6ab_0e18_u32.to_be_bytes();
const PRIVATE_DATA_VERSION: u8 = 1;
const REMOTE_INVALIDATION: u8 = 1;
/// The unit of the sizes in private data, and the threshold of a peer that sends none.
const KIB: usize = 1024;
/// The longest transport header of a short message: the fixed words, and one chunk in each list.
const MAX_HEADER: usize = 28 + 24 + 24 + 20;

/// The memory that a call offers to the server. Each chunk is one segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunks {
    /// Holds the whole RPC message, if that is [too long](Requester::is_long_call) to send.
    pub call: Option<RemoteBuffer>,
    /// Holds the bytes of the call's last argument. The message then ends with their number.
    pub read: Option<RemoteBuffer>,
    /// Takes the bytes of the first result that the program allows to be placed directly.
    pub write: Option<RemoteBuffer>,
    /// Takes the whole reply, if that [may be too long](Requester::is_long_reply) to send.
    pub reply: Option<RemoteBuffer>,
}

/// Where the RPC message of a reply is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// It came with the header.
    Inline(&'a [u8]),
    /// It is this many bytes at the start of the reply chunk.
    InChunk(usize),
    /// There is none.
    Refused(Refusal),
}

/// The end of a call. Read its chunks only once their keys are dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received<'a> {
    /// The call.
    pub xid: u32,
    /// Its reply.
    pub body: Body<'a>,
    /// How many bytes the server has put in the write chunk.
    pub written: usize,
}

/// The calling side of one connection, with no I/O and no clock.
#[derive(Debug)]
pub struct Requester {
    depth: usize,
    credits: usize,
    call_threshold: usize,
    reply_threshold: usize,
    pending: Vec<(u32, Chunks)>,
}

impl Requester {
    /// The size of a receive buffer, and the most that is ever sent.
    pub const INLINE_SIZE: usize = 4 * KIB;

    /// The private data to connect with. It allows remote invalidation.
    pub fn private_data() -> [u8; 8] {
        let [a, b, c, d] = FORMAT_IDENTIFIER;
        let size = (Self::INLINE_SIZE / KIB - 1) as u8;
        [a, b, c, d, PRIVATE_DATA_VERSION, REMOTE_INVALIDATION, size, size]
    }

    /// For a connection with `depth` receives posted, whose server sent `private_data`.
    pub fn new(depth: u32, private_data: &[u8]) -> Self {
        // Other layers may put their own private data first.
        let is_ours = |it: &&[u8]| it[..4] == FORMAT_IDENTIFIER && it[4] == PRIVATE_DATA_VERSION;
        let (sends, receives) =
            private_data.windows(8).find(is_ours).map_or((0, 0), |it| (it[6], it[7]));
        let threshold = |code: u8| ((usize::from(code) + 1) * KIB).min(Self::INLINE_SIZE);
        Self {
            depth: depth.max(1) as usize,
            credits: 1,
            call_threshold: threshold(receives),
            reply_threshold: threshold(sends),
            pending: Vec::new(),
        }
    }

    /// Whether the server has granted room for one more call.
    pub fn has_credit(&self) -> bool {
        self.pending.len() < self.credits
    }

    /// Whether an RPC message of this length needs [`Chunks::call`].
    pub fn is_long_call(&self, len: usize) -> bool {
        len > self.call_threshold - MAX_HEADER
    }

    /// Whether a reply of up to this length needs [`Chunks::reply`].
    pub fn is_long_reply(&self, len: usize) -> bool {
        len > self.reply_threshold - MAX_HEADER
    }

    /// Uses a credit, and appends to `out` what must be sent for the RPC `message`.
    pub fn call(&mut self, message: &[u8], chunks: Chunks, out: &mut Vec<u8>) -> Result<(), Cause> {
        let xid = xid_of(message)?;
        let offered = [chunks.call, chunks.read, chunks.write, chunks.reply];
        if !self.has_credit() || self.pending.iter().any(|(other, _)| *other == xid) {
            return Err(Cause::Invalid("the call has no credit, or its XID is in use"));
        }
        if chunks.call.is_none() && self.is_long_call(message.len()) {
            return Err(Cause::Invalid("a long call needs a chunk"));
        }
        if offered.iter().flatten().any(|chunk| chunk.len() > u32::MAX.into()) {
            return Err(Cause::Invalid("a chunk holds less than 4 GiB"));
        }
        let kind = if chunks.call.is_some() { RDMA_NOMSG } else { RDMA_MSG };
        out.words(&[xid, VERSION, self.depth as u32, kind]);
        for (position, chunk) in [(0, chunks.call), (message.len() as u32, chunks.read)] {
            if let Some(chunk) = chunk {
                emit_segment(out.words(&[1, position]), chunk);
            }
        }
        out.u32(0);
        if let Some(chunk) = chunks.write {
            emit_segment(out.words(&[1, 1]), chunk);
        }
        out.u32(0);
        match chunks.reply {
            Some(chunk) => emit_segment(out.words(&[1, 1]), chunk),
            None => _ = out.u32(0),
        }
        if chunks.call.is_none() {
            out.extend_from_slice(message);
        }
        self.pending.push((xid, chunks));
        Ok(())
    }

    /// Takes a message from the server. After an error the connection is of no more use.
    pub fn receive<'a>(&mut self, message: &'a [u8]) -> Result<Received<'a>, Cause> {
        let mut parser = Parser(message);
        let xid = parser.u32()?;
        let version = parser.u32()?;
        let credits = parser.u32()?;
        let kind = parser.u32()?;
        let Some(index) = self.pending.iter().position(|(other, _)| *other == xid) else {
            return Err(Cause::Malformed("it answers no pending call"));
        };
        let (_, chunks) = self.pending.swap_remove(index);
        // With no credit at all, nothing could ever ask for more.
        self.credits = (credits as usize).clamp(1, self.depth);
        if kind == RDMA_ERROR {
            let refusal =
                if parser.u32()? == ERR_VERS { Refusal::Version } else { Refusal::Chunks };
            return Ok(Received { xid, body: Body::Refused(refusal), written: 0 });
        }
        require(version == VERSION, "it is not of RPC-over-RDMA version 1")?;
        require(!parser.bool()?, "it has a read chunk")?;
        let mut written = 0;
        if parser.bool()? {
            written = parse_chunk(&mut parser, chunks.write)?;
            require(!parser.bool()?, "it has more write chunks than the call")?;
        }
        let in_chunk = if parser.bool()? { parse_chunk(&mut parser, chunks.reply)? } else { 0 };
        let body = match kind {
            RDMA_MSG => Body::Inline(parser.0),
            RDMA_NOMSG if in_chunk > 0 => Body::InChunk(in_chunk),
            _ => return Err(Cause::Malformed("it has no RPC message")),
        };
        Ok(Received { xid, body, written })
    }
}

pub(super) fn xid_of(message: &[u8]) -> Result<u32, Cause> {
    Parser(message).u32().map_err(|_| Cause::Invalid("an RPC message starts with its XID"))
}

fn emit_segment(out: &mut Vec<u8>, segment: RemoteBuffer) {
    out.u32(segment.key()).u32(segment.len() as u32).u64(segment.address());
}

/// How much of `offered` the server has filled.
fn parse_chunk(parser: &mut Parser<'_>, offered: Option<RemoteBuffer>) -> Result<usize, Cause> {
    let offered = match (parser.u32()?, offered) {
        (0, _) => return Ok(0),
        (1, Some(offered)) => offered,
        _ => return Err(Cause::Malformed("it has a segment that the call did not offer")),
    };
    let key = parser.u32()?;
    let len = u64::from(parser.u32()?);
    let address = parser.u64()?;
    let is_same = (key, address) == (offered.key(), offered.address());
    require(len == 0 || is_same, "it has a segment that the call did not offer")?;
    // Some servers count the padding that they do not write.
    require(len <= offered.len().next_multiple_of(4), "it overfills a chunk")?;
    Ok(len.min(offered.len()) as usize)
}
