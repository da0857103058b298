//! The headers of RPC calls and replies (RFC 5531).

use crate::Cause;
use crate::xdr::{Emit, Parser, require};

const CALL: u32 = 0;
const REPLY: u32 = 1;
const RPC_VERSION: u32 = 2;
const AUTH_NONE: u32 = 0;
const AUTH_SYS: u32 = 1;
const MAX_GROUPS: usize = 16;
const MACHINE_NAME: &[u8] = b"ferrib";

const MSG_ACCEPTED: u32 = 0;
const MSG_DENIED: u32 = 1;
const AUTH_ERROR: u32 = 1;
const AUTH_TOOWEAK: u32 = 5;
const SUCCESS: u32 = 0;
const PROG_UNAVAIL: u32 = 1;
const PROG_MISMATCH: u32 = 2;

/// A user, as AUTH_SYS names one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub(crate) uid: u32,
    body: Vec<u8>,
}

impl Credentials {
    /// The protocol has room for only the first 16 `groups`.
    pub fn new(uid: u32, gid: u32, groups: &[u32]) -> Self {
        let groups = &groups[..groups.len().min(MAX_GROUPS)];
        let mut body = Vec::new();
        let stamp = 0;
        body.u32(stamp).opaque(MACHINE_NAME).words(&[uid, gid, groups.len() as u32]);
        groups.iter().for_each(|&group| _ = body.u32(group));
        Self { uid, body }
    }
}

/// What a call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Procedure([u32; 3]);

impl Procedure {
    /// The procedure `number` of one version of a program.
    pub const fn new(program: u32, version: u32, number: u32) -> Self {
        Self([program, version, number])
    }

    /// The header of a call, to which its arguments are then appended.
    pub fn call(self, xid: u32, credentials: &Credentials) -> Vec<u8> {
        let mut message = Vec::with_capacity(384);
        message.words(&[xid, CALL, RPC_VERSION]).words(&self.0);
        message.u32(AUTH_SYS).opaque(&credentials.body).u32(AUTH_NONE).opaque(&[]);
        message
    }
}

/// Why a server did not run a procedure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// It does not speak RPC-over-RDMA version 1, or RPC version 2.
    #[error("the server does not speak RPC version 2 over RPC-over-RDMA version 1")]
    Version,
    /// It could not use the call's chunks, or its reply did not fit them.
    #[error("the server could not use the call's chunks (ERR_CHUNK)")]
    Chunks,
    /// It refused the credentials, with this `auth_stat`.
    #[error("the server refused us (RPC authentication error {}). {}", .0, authentication_cure(*.0))]
    Authentication(u32),
    /// It does not have the program, or not that version.
    #[error("the server does not offer this version of the program on that port. Turn it on there")]
    Program,
    /// Any other `accept_stat`.
    #[error("the server could not run the procedure (RPC status {0}). See its log")]
    Failed(u32),
}

fn authentication_cure(status: u32) -> &'static str {
    match status {
        AUTH_TOOWEAK => {
            "It wants a privileged source port or Kerberos: give the export `insecure` and `sec=sys`"
        }
        _ => "Linux answers so when no export admits our address: add it to /etc/exports",
    }
}

/// The procedure's results, which follow the header of a reply.
pub fn results(reply: &[u8]) -> Result<&[u8], Cause> {
    let mut parser = Parser(reply);
    let _xid = parser.u32()?;
    require(parser.u32()? == REPLY, "it is no RPC reply")?;
    let refusal = match parser.u32()? {
        MSG_ACCEPTED => {
            let _verifier = (parser.u32()?, parser.opaque()?);
            match parser.u32()? {
                SUCCESS => return Ok(parser.0),
                PROG_UNAVAIL | PROG_MISMATCH => Refusal::Program,
                status => Refusal::Failed(status),
            }
        }
        MSG_DENIED => match parser.u32()? {
            AUTH_ERROR => Refusal::Authentication(parser.u32()?),
            _ => Refusal::Version,
        },
        _ => return Err(Cause::Malformed("the call is neither accepted nor denied")),
    };
    Err(Cause::Refused(refusal))
}
