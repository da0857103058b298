//! The requests that make and end a session.

use crate::compound::{MAX_OPERATIONS, OVERHEAD, Op};
use crate::rpc::Transport;
use crate::xdr::{Emit, Parser, require};
use crate::{Cause, Status};

const USE_NON_PNFS: u32 = 0x1_0000;
const SP4_NONE: u32 = 0;
const AUTH_NONE: u32 = 0;
const CALLBACK_PROGRAM: u32 = 0x4000_0000;
/// The most data in one READ or WRITE.
const MAX_TRANSFER: u32 = 1 << 20;
const PAGE: u32 = 4096;

/// What a server has granted.
#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub client: u64,
    pub id: [u8; 16],
    pub slots: usize,
    /// The most data that a request or a reply can have.
    pub max_data: usize,
}

/// The request that is to be sent next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    ExchangeId,
    CreateSession { sequence: u32 },
    ReclaimComplete,
    DestroySession,
    DestroyClientId,
}

impl Step {
    /// Appends the number of operations, and those. A new `incarnation` of an `owner` has the
    /// server discard the sessions of the last.
    pub fn emit(self, out: &mut Vec<u8>, owner: &[u8], incarnation: u64, grant: &Grant) {
        match self {
            Self::ExchangeId => {
                let implementations = 0;
                out.words(&[1, Op::ExchangeId as u32]).u64(incarnation).opaque(owner);
                out.words(&[USE_NON_PNFS, SP4_NONE, implementations]);
            }
            Self::CreateSession { sequence } => {
                let flags = 0;
                out.words(&[1, Op::CreateSession as u32])
                    .u64(grant.client)
                    .words(&[sequence, flags]);
                emit_channel(out, MAX_TRANSFER + PAGE, PAGE, 2 * MAX_OPERATIONS, Transport::DEPTH);
                // The back channel is never bound, but servers check its sizes.
                emit_channel(out, PAGE, 0, 2, 1);
                out.words(&[CALLBACK_PROGRAM, 1, AUTH_NONE]);
            }
            Self::ReclaimComplete => {
                emit_sequence(out.u32(2), grant, 0, 1, 0, false);
                let is_one_filesystem = false;
                out.words(&[Op::ReclaimComplete as u32, is_one_filesystem.into()]);
            }
            Self::DestroySession => _ = out.words(&[1, Op::DestroySession as u32]).fixed(&grant.id),
            Self::DestroyClientId => {
                _ = out.words(&[1, Op::DestroyClientId as u32]).u64(grant.client)
            }
        }
    }

    /// Reads the results, and gives the step that follows.
    pub fn parse(self, results: &[u8], grant: &mut Grant) -> Result<Option<Self>, Cause> {
        let mut parser = Parser(results);
        match parser.compound()?.0 {
            Status::OK => {}
            Status::COMPLETE_ALREADY if self == Self::ReclaimComplete => return Ok(None),
            status => return Err(Cause::Status(status)),
        }
        match self {
            Self::ExchangeId => {
                grant.client = parser.op(Op::ExchangeId)?.u64()?;
                Ok(Some(Self::CreateSession { sequence: parser.u32()? }))
            }
            Self::CreateSession { .. } => {
                grant.id = parser.op(Op::CreateSession)?.fixed()?;
                let _sequence_flags_and_padding = parser.fixed::<12>()?;
                let size = parser.u32()?.min(parser.u32()?).min(MAX_TRANSFER + PAGE);
                let _cached_size = parser.u32()?;
                let operations = parser.u32()?;
                let slots = parser.u32()?.min(Transport::DEPTH) as usize;
                let data = size.saturating_sub(OVERHEAD as u32);
                let max_data = (data - data % PAGE) as usize;
                let is_usable = slots > 0 && max_data > 0 && operations >= MAX_OPERATIONS;
                require(is_usable, "the session's limits are too small to work with")?;
                grant.slots = slots;
                grant.max_data = max_data;
                Ok(Some(Self::ReclaimComplete))
            }
            Self::DestroySession => Ok(Some(Self::DestroyClientId)),
            Self::ReclaimComplete | Self::DestroyClientId => Ok(None),
        }
    }
}

fn emit_channel(out: &mut Vec<u8>, size: u32, cached_size: u32, operations: u32, slots: u32) {
    let (padding, rdma_ird_count) = (0, 0);
    out.words(&[padding, size, size, cached_size, operations, slots, rdma_ird_count]);
}

pub fn emit_sequence(
    out: &mut Vec<u8>,
    grant: &Grant,
    slot: usize,
    sequence: u32,
    highest: usize,
    is_cached: bool,
) {
    out.u32(Op::Sequence as u32).fixed(&grant.id);
    out.words(&[sequence, slot as u32, highest as u32, is_cached.into()]);
}

/// Checks the result of a SEQUENCE, and gives the highest slot that the server wants used.
pub fn parse_sequence(
    parser: &mut Parser<'_>,
    grant: &Grant,
    slot: usize,
    sequence: u32,
) -> Result<usize, Cause> {
    let echo = (parser.op(Op::Sequence)?.fixed()?, parser.u32()?, parser.u32()? as usize);
    require(echo == (grant.id, sequence, slot), "it is for another session, slot or request")?;
    let _highest = parser.u32()?;
    let target = parser.u32()?;
    // They tell of callbacks and of revoked state, and this client has neither.
    let _flags = parser.u32()?;
    Ok(target as usize)
}
