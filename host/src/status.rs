//! Who uses a held adapter, and with what.

use std::ops::AddAssign;
use std::os::fd::BorrowedFd;

use ferrib_hca::codec;
use ferrib_hca::provider::Qp;
use ferrib_verbs::{QpKind, QpState};
use ferrib_wire::Qpn;
use ferrib_wire::internal::escape;

/// A longer command line is cut.
const MAX_COMMAND_LEN: usize = 200;

/// A client, or a program under a client's `ferrib run`.
#[derive(Clone, Debug, Default)]
pub struct ProcessStatus {
    /// As the owner sees it, or 0 if it is in a namespace that the owner cannot see.
    pub pid: u32,
    /// Its command line, escaped.
    pub command: String,
    /// How many objects it has of the kinds that are not listed.
    pub counts: Counts,
    /// The bytes of its memory that the adapter can reach.
    pub pinned: u64,
    /// How many groups, records and subscriptions the owner keeps for it with the SA.
    pub leases: usize,
    /// Its QPs.
    pub qps: Vec<QpStatus>,
    /// Its connections.
    pub connections: Vec<ConnectionStatus>,
    /// The addresses or service IDs that it listens on.
    pub services: Vec<String>,
}
codec!(struct ProcessStatus { pid, command, counts, pinned, leases, qps, connections, services });

impl ProcessStatus {
    pub(crate) fn new(pid: u32) -> Self {
        let mut line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.truncate(MAX_COMMAND_LEN);
        let words = line.split(|&byte| byte == 0).filter(|word| !word.is_empty());
        Self { pid, command: Vec::from_iter(words.map(escape)).join(" "), ..Self::default() }
    }
}

/// Numbers of objects.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the fields have the specification's names")]
pub struct Counts {
    pub pds: usize,
    pub keys: usize,
    pub cqs: usize,
    pub srqs: usize,
}
codec!(struct Counts { pds, keys, cqs, srqs });

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.pds += other.pds;
        self.keys += other.keys;
        self.cqs += other.cqs;
        self.srqs += other.srqs;
    }
}

/// A QP, as the adapter describes it.
#[derive(Clone, Copy, Debug)]
pub struct QpStatus {
    /// Its number.
    pub qpn: Qpn,
    /// Its transport service.
    pub kind: QpKind,
    /// Its state.
    pub state: QpState,
    /// The QP that it is connected to.
    pub peer_qpn: Option<Qpn>,
}
codec!(struct QpStatus { qpn, kind, state, peer_qpn });

impl QpStatus {
    pub(crate) fn of(qp: &dyn Qp) -> Self {
        let attributes = qp.query().ok();
        let state = attributes.as_ref().map_or(QpState::Error, |attributes| attributes.state);
        let peer_qpn = attributes.map(|it| it.peer_qpn).filter(|&qpn| qpn != Qpn::default());
        Self { qpn: qp.number(), kind: qp.kind(), state, peer_qpn }
    }
}

/// A connection of the CM's.
#[derive(Clone, Debug)]
pub struct ConnectionStatus {
    /// Its state in the protocol, such as `ESTABLISHED`.
    pub state: String,
    /// Our QP, once it has one.
    pub qpn: Option<Qpn>,
    /// The other end's address or GID.
    pub peer: String,
}
codec!(struct ConnectionStatus { state, qpn, peer });

impl From<ferrib_cm::internal::ConnectionStatus> for ConnectionStatus {
    fn from(status: ferrib_cm::internal::ConnectionStatus) -> Self {
        Self { state: status.state.into(), qpn: status.qpn, peer: status.peer.to_string() }
    }
}

/// The process that has made a connection, or 0 if that is not known here.
pub(crate) fn peer_pid(socket: BorrowedFd<'_>) -> u32 {
    ferrib_hca::ipc::peer_credentials(socket).map_or(0, |peer| peer.pid as u32)
}
