//! The operations of a COMPOUND, and their results (RFC 8881, section 18).

use crate::acl::ACL;
use crate::attributes::{self, Attributes, Cursor};
use crate::rpc::{Procedure, Transport};
use crate::xdr::{Emit, Parser, require};
use crate::{Cause, Status};

pub const COMPOUND: Procedure = Procedure::new(100_003, 4, 1);
pub const MINOR_VERSION: u32 = 1;
/// The most operations that a request here has, with its SEQUENCE.
pub const MAX_OPERATIONS: u32 = 8;
/// More than the headers and the other operations around the data of a READ, WRITE or READDIR.
pub const OVERHEAD: usize = 900;

const MAX_HANDLE: usize = 128;
/// A handle and attributes, with room for long names of owners.
const MAX_DESCRIPTION: usize = 2400;
/// I/O with this needs no open file, so a client has no state to renew or to reclaim.
const ANONYMOUS_STATEID: [u32; 4] = [0; 4];
/// Stands for the state that an earlier operation of the request has returned.
const CURRENT_STATEID: [u32; 4] = [1, 0, 0, 0];
const SHARE_ACCESS_WRITE: u32 = 2;
const SHARE_ACCESS_WANT_NO_DELEG: u32 = 0x400;
const SHARE_DENY_NONE: u32 = 0;
const OPEN_CREATE: u32 = 1;
const GUARDED: u32 = 1;
const CLAIM_NULL: u32 = 0;
const OPEN_DELEGATE_NONE: u32 = 0;
const OPEN_DELEGATE_NONE_EXT: u32 = 3;
const WND_CONTENTION: u32 = 1;
const WND_RESOURCE: u32 = 2;
const UNSTABLE: u32 = 0;
const FILE_SYNC: u32 = 2;

/// Changes whenever the server may have lost uncommitted data.
pub type Verifier = [u8; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Close = 4,
    Commit = 5,
    GetAttr = 9,
    GetFh = 10,
    Lookup = 15,
    Open = 18,
    PutFh = 22,
    PutRootFh = 24,
    Read = 25,
    ReadDir = 26,
    Remove = 28,
    Rename = 29,
    SaveFh = 32,
    SetAttr = 34,
    Write = 38,
    ExchangeId = 42,
    CreateSession = 43,
    DestroySession = 44,
    Sequence = 53,
    DestroyClientId = 57,
    ReclaimComplete = 58,
}

/// The operations that follow a SEQUENCE.
#[derive(Debug)]
pub struct Request {
    pub bytes: Vec<u8>,
    pub count: u32,
    pub max_reply: usize,
    /// Whether the server must keep its reply, to answer a repetition with.
    pub is_cached: bool,
    /// How many operations precede one that must not run twice.
    pub irreversible: Option<u32>,
    /// How many bytes it writes that will need a COMMIT.
    pub unstable_len: usize,
    /// Whether it overtakes the requests that have not been sent yet.
    pub is_urgent: bool,
}

impl Request {
    /// Starts at a file, or else at the server's root.
    pub fn at(handle: Option<&[u8]>) -> Self {
        let mut request = Self {
            bytes: Vec::with_capacity(128),
            count: 0,
            max_reply: OVERHEAD,
            is_cached: false,
            irreversible: None,
            unstable_len: 0,
            is_urgent: false,
        };
        match handle {
            Some(handle) => _ = request.push(Op::PutFh).opaque(handle),
            None => _ = request.push(Op::PutRootFh),
        }
        request
    }

    fn push(&mut self, op: Op) -> &mut Vec<u8> {
        self.count += 1;
        self.bytes.u32(op as u32)
    }

    fn push_irreversible(&mut self, op: Op) -> &mut Vec<u8> {
        self.is_cached = true;
        self.irreversible = Some(self.count);
        self.push(op)
    }

    pub fn lookup(mut self, name: &[u8]) -> Self {
        self.push(Op::Lookup).opaque(name);
        self
    }

    /// GETFH and GETATTR.
    pub fn describe(mut self) -> Self {
        self.max_reply += MAX_DESCRIPTION;
        self.push(Op::GetFh);
        attributes::emit_bitmap(self.push(Op::GetAttr), attributes::OF_FILE);
        self
    }

    /// Nothing bounds an ACL, so no change shares its request (RFC 8267, section 6.2).
    pub fn get_acl(mut self) -> Self {
        self.max_reply = Transport::MAX_MESSAGE;
        attributes::emit_bitmap(self.push(Op::GetAttr), ACL);
        self
    }

    /// OPEN of a name that must be new, then what [`describe`](Self::describe) adds, then CLOSE.
    pub fn create(mut self, name: &[u8], mode: u32) -> Self {
        // A session gives both, and the server ignores these.
        let (seqid, client_id) = (0, 0);
        let out = self.push_irreversible(Op::Open);
        out.words(&[seqid, SHARE_ACCESS_WRITE | SHARE_ACCESS_WANT_NO_DELEG, SHARE_DENY_NONE]);
        out.u64(client_id).opaque(b"create").words(&[OPEN_CREATE, GUARDED]);
        attributes::emit_mode(out, mode);
        out.u32(CLAIM_NULL).opaque(name);
        self = self.describe();
        self.push(Op::Close).u32(seqid).words(&CURRENT_STATEID);
        self
    }

    /// The reply has at most `size` bytes.
    pub fn read_dir(mut self, cursor: Cursor, size: usize) -> Self {
        self.max_reply = size.min(Transport::MAX_MESSAGE);
        let count = (self.max_reply - OVERHEAD) as u32;
        let out = self.push(Op::ReadDir).u64(cursor.cookie).fixed(&cursor.verifier);
        attributes::emit_bitmap(out.words(&[count, count]), attributes::OF_ENTRY);
        self
    }

    pub fn read(mut self, offset: u64, len: usize) -> Self {
        self.push(Op::Read).words(&ANONYMOUS_STATEID).u64(offset).u32(len as u32);
        self
    }

    /// The data goes in a read chunk, so this is the last operation.
    pub fn write(mut self, offset: u64, len: usize, is_stable: bool) -> Self {
        self.is_cached = true;
        self.unstable_len = if is_stable { 0 } else { len };
        let stability = if is_stable { FILE_SYNC } else { UNSTABLE };
        self.push(Op::Write).words(&ANONYMOUS_STATEID).u64(offset).words(&[stability, len as u32]);
        self
    }

    /// A length of 0 reaches to the end of the file.
    pub fn commit(mut self, offset: u64, len: usize) -> Self {
        self.push(Op::Commit).u64(offset).u32(len.try_into().unwrap_or(0));
        self
    }

    pub fn set_attributes(mut self, emit: impl FnOnce(&mut Vec<u8>)) -> Self {
        self.is_cached = true;
        emit(self.push(Op::SetAttr).words(&ANONYMOUS_STATEID));
        self
    }

    pub fn remove(mut self, name: &[u8]) -> Self {
        self.push_irreversible(Op::Remove).opaque(name);
        self
    }

    /// SAVEFH, PUTFH and RENAME.
    pub fn rename(mut self, name: &[u8], new_directory: &[u8], new_name: &[u8]) -> Self {
        self.push(Op::SaveFh);
        self.push(Op::PutFh).opaque(new_directory);
        self.push_irreversible(Op::Rename).opaque(name).opaque(new_name);
        self
    }
}

/// What a WRITE did.
pub struct Written {
    pub len: usize,
    /// None if the data is on stable storage.
    pub verifier: Option<Verifier>,
}

/// The results of operations, read in the order of the request.
impl Parser<'_> {
    /// Reads a COMPOUND's status and the number of its results.
    pub fn compound(&mut self) -> Result<(Status, u32), Cause> {
        let status = Status(self.u32()?);
        let _tag = self.opaque()?;
        Ok((status, self.u32()?))
    }

    /// Reads the start of a result, which must be a success of `op`.
    pub fn op(&mut self, op: Op) -> Result<&mut Self, Cause> {
        let found = self.u32()?;
        match Status(self.u32()?) {
            Status::OK => require(found == op as u32, "it has the result of another operation")?,
            status => return Err(Cause::Status(status)),
        }
        Ok(self)
    }

    pub fn description(&mut self) -> Result<(Vec<u8>, Attributes), Cause> {
        let handle = self.op(Op::GetFh)?.opaque()?.to_vec();
        require((1..=MAX_HANDLE).contains(&handle.len()), "a handle has an impossible length")?;
        let attributes = attributes::parse(self.op(Op::GetAttr)?, attributes::OF_FILE)?;
        Ok((handle, attributes.ok_or(Cause::Malformed("it lacks a required attribute"))?))
    }

    pub fn created(&mut self) -> Result<(Vec<u8>, Attributes), Cause> {
        let _stateid = self.op(Op::Open)?.fixed::<16>()?;
        let _change_info = self.fixed::<20>()?;
        let _flags = self.u32()?;
        attributes::parse_bitmap(self)?;
        match self.u32()? {
            OPEN_DELEGATE_NONE => {}
            OPEN_DELEGATE_NONE_EXT => {
                if matches!(self.u32()?, WND_CONTENTION | WND_RESOURCE) {
                    self.bool()?;
                }
            }
            _ => return Err(Cause::Malformed("it grants a delegation that was declined")),
        }
        self.description()
    }

    /// How many of `asked` bytes were read, and whether the file ends there. The transport has
    /// counted `placed` bytes.
    pub fn read(&mut self, asked: usize, placed: usize) -> Result<(usize, bool), Cause> {
        let is_end = self.op(Op::Read)?.bool()?;
        let len = self.u32()? as usize;
        require(len <= asked, "it has more data than was asked for")?;
        require((len..=len.next_multiple_of(4)).contains(&placed), "its two lengths differ")?;
        require(len > 0 || is_end, "a read neither goes on nor ends")?;
        Ok((len, is_end))
    }

    pub fn written(&mut self, asked: usize, is_stable: bool) -> Result<Written, Cause> {
        let len = self.op(Op::Write)?.u32()? as usize;
        require((1..=asked).contains(&len), "a write took nothing, or more than it was given")?;
        let is_synced = self.u32()? == FILE_SYNC;
        require(is_synced || !is_stable, "a write is less stable than was asked for")?;
        let verifier = self.fixed()?;
        Ok(Written { len, verifier: (!is_synced).then_some(verifier) })
    }
}
