//! Why the SA knows no path. Its refusal does not say.

use ferrib_wire::PKey;
use ferrib_wire::internal::ComponentMask;
use ferrib_wire::mad::Status;
use ferrib_wire::mad::sa::{PathRecord, Query};

use super::Sa;
use crate::Error;
use crate::cached_port::CachedPort;
use crate::internal::PendingExt;
use crate::pending::Promise;

pub(super) fn is_meant_by(error: &Error, query: &Query<PathRecord>) -> bool {
    let is_refusal = matches!(error.status(), Some(Status::NO_RECORDS | Status::INVALID_GID));
    is_refusal && query.get(PathRecord::DGID).is_some()
}

/// Fails `promise`, after asking whether another partition has the path.
pub(super) fn explain(
    sa: &Sa,
    port: &CachedPort,
    query: Query<PathRecord>,
    promise: Promise<PathRecord>,
) {
    let ours = match query.get(PathRecord::PKEY).map(|pkey| port.membership(pkey)) {
        Some(Ok((_, pkey))) => vec![pkey],
        Some(Err(error)) => return promise.fulfil(Err(error)),
        None => port.memberships(),
    };
    let to = query.record().dgid();
    let limited = ours.first().copied().filter(|_| !ours.iter().any(|pkey| pkey.is_full()));
    let fail = move |hint| promise.fulfil(Err(Error::NoPath { to, limited, hint }));
    let hint = hint(&ours);
    if ours.len() == port.memberships().len() {
        return fail(hint);
    }
    let wanted = query.record().pkey().full();
    sa.get(query.without(PathRecord::PKEY.mask())).then(move |path| {
        fail(match path.map(|path| path.pkey().full()) {
            Ok(other) if other != wanted => format!(
                "The two ports can talk with P_Key {other}, but not with {wanted}. Use that \
                 partition, or make both ports members of this one, and one of them a full member"
            ),
            _ => hint,
        });
    });
}

/// For a path that was sought with any of `ours`. The SA hides a port that we cannot talk to, so
/// that looks the same as one that is down.
fn hint(ours: &[PKey]) -> String {
    let list = |full: bool| {
        let pkeys = ours.iter().filter(|pkey| pkey.is_full() == full);
        pkeys.map(PKey::to_string).collect::<Vec<_>>().join(" or ")
    };
    let full = list(true);
    let limited = list(false);
    match (full.is_empty(), limited.is_empty()) {
        (_, true) => format!("Check that the port is ACTIVE, and in the partition of P_Key {full}"),
        (true, false) => format!(
            "This port has only limited membership (P_Key {limited}), and two limited members \
             cannot talk: make one a full member, or check that the peer is up"
        ),
        (false, false) => format!(
            "Check that the port is ACTIVE, and in the partition of P_Key {full}. With P_Key \
             {limited} this port has only limited membership, and reaches only full members"
        ),
    }
}
