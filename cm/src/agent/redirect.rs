//! Sending a request again, to another port: the one that a REJ names, or the next to claim the
//! peer's IP address.

use std::time::Instant;

use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, Reject, SidrStatus};
use ferrib_wire::mad::{ClassPortInfo, Record};
use ferrib_wire::{Gid, Lid, PKey, Qpn};

use super::state::CmState;
use crate::error::Cause;
use crate::machine::End;

const MAX_REDIRECTS: u8 = 4;

/// Where a REJ sends us. What it leaves out stays as it was.
struct Redirect {
    gid: Option<Gid>,
    /// With this, the SA is not asked for a new path.
    lid: Option<Lid>,
    pkey: Option<PKey>,
    cm_qpn: Qpn,
}

impl Redirect {
    /// Like Linux, this ignores the length that the REJ gives its ARI.
    fn parse(reject: &Reject) -> Option<Self> {
        let info = match reject.reason() {
            RejectReason::CM_REDIRECT => ClassPortInfo::from_prefix(&reject.info()),
            RejectReason::PORT_REDIRECT => {
                ClassPortInfo::new().with_redirect_gid(Gid(*reject.info().first_chunk()?))
            }
            _ => return None,
        };
        let gid =
            Some(info.redirect_gid()).filter(|it| *it != Gid::default() && !it.is_multicast());
        let lid = Some(info.redirect_lid()).filter(|lid| lid.is_unicast());
        let pkey = Some(info.redirect_pkey()).filter(|pkey| pkey.partition() != 0);
        let cm_qpn = info.redirect_qpn().max(Qpn::GSI);
        (gid.is_some() || lid.is_some()).then_some(Self { gid, lid, pkey, cm_qpn })
    }
}

impl CmState {
    /// Starts another attempt after `end`, if there is somewhere to go. Otherwise returns `cause`.
    pub(super) fn try_elsewhere(&mut self, id: CommId, end: &End, cause: Cause) -> Option<Cause> {
        let conn = self.conns.get_mut(&id).filter(|conn| !conn.progress.has_ended());
        let Some(conn) = conn else { return Some(cause) };
        let peer = conn.outcome.peer.gid;
        let Some(resolution) = conn.resolution.as_mut() else { return Some(cause) };
        let redirect = match end {
            End::Rejected(reject) if resolution.redirects < MAX_REDIRECTS => {
                Redirect::parse(reject)
            }
            _ => None,
        };
        if redirect.is_none() {
            if !(resolution.is_from_ats && lacks_service(end)) {
                return Some(cause);
            }
            resolution.refused_by.push(peer);
            resolution.refusal.get_or_insert(cause);
        }
        self.superseded.extend(resolution.transaction_id.take().map(|it| (it, id)));
        // The state machine has yet to report that it has released the last attempt.
        self.continuation(id, move |state, now, redirect| match redirect {
            Some(redirect) => state.follow(now, id, redirect),
            None => state.try_next(id),
        })(redirect);
        None
    }

    fn follow(&mut self, now: Instant, id: CommId, redirect: Redirect) -> Result<(), Cause> {
        let route =
            self.conns.get(&id).and_then(|conn| conn.route.as_ref()).ok_or(Cause::Closed)?;
        let gid = redirect.gid.unwrap_or(route.path.dgid());
        let pkey = redirect.pkey.unwrap_or(route.path.pkey());
        let path = route.path.with_dgid(gid).with_pkey(pkey);
        let is_ethernet = self.is_ethernet();
        let resolution = self.resolution(id)?;
        resolution.redirects += 1;
        resolution.pkey = Some(pkey);
        resolution.cm_qpn = redirect.cm_qpn;
        // The peer has been found, so only where it sends us counts from now on.
        resolution.lookups.clear();
        resolution.candidates.clear();
        resolution.is_from_ats = false;
        resolution.refusal = None;
        resolution.no_path = None;
        match redirect.lid {
            _ if is_ethernet => self.find_ethernet_route(id, gid.to_ip()),
            Some(lid) => self.take_infiniband_path(now, id, path.with_dlid(lid)),
            None => self.ask_for_path(id, gid),
        }
    }
}

/// Whether a port has behaved as one would whose program has gone.
fn lacks_service(end: &End) -> bool {
    match end {
        End::Rejected(reject) => reject.reason() == RejectReason::INVALID_SERVICE_ID,
        End::Located(reply) => reply.status() == SidrStatus::UNSUPPORTED,
        End::Unanswered { .. } => true,
        _ => false,
    }
}
