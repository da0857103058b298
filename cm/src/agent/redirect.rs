//! Sending a request again, to another port: the one that a REJ names, or the next to claim the
//! peer's IP address.

use std::time::Instant;

use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, Reject, SidrStatus};
use ferrib_wire::mad::{ClassPortInfo, Record};
use ferrib_wire::{Gid, Lid, PKey, Qpn};

use super::Core;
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

impl Core {
    /// Starts another attempt after `end`, if there is somewhere to go. Otherwise returns `cause`.
    pub(super) fn try_elsewhere(&mut self, id: CommId, end: &End, cause: Cause) -> Option<Cause> {
        let slot = self.slots.get_mut(&id).filter(|slot| !slot.progress.has_ended());
        let Some((search, peer)) =
            slot.and_then(|slot| Some((slot.search.as_mut()?, slot.outcome.peer.gid)))
        else {
            return Some(cause);
        };
        let redirect = match end {
            End::Rejected(reject) if search.redirects < MAX_REDIRECTS => Redirect::parse(reject),
            _ => None,
        };
        if redirect.is_none() {
            if !(search.is_doubtful && lacks_service(end)) {
                return Some(cause);
            }
            search.refusers.push(peer);
            search.refusal.get_or_insert(cause);
        }
        self.superseded.extend(search.transaction_id.take().map(|it| (it, id)));
        // The state machine has yet to report that it has released the last attempt.
        self.continuation(id, move |core, now, redirect| match redirect {
            Some(redirect) => core.follow(now, id, redirect),
            None => core.try_next(id),
        })(redirect);
        None
    }

    fn follow(&mut self, now: Instant, id: CommId, redirect: Redirect) -> Result<(), Cause> {
        let route =
            self.slots.get(&id).and_then(|slot| slot.route.as_ref()).ok_or(Cause::Closed)?;
        let gid = redirect.gid.unwrap_or(route.path.dgid());
        let pkey = redirect.pkey.unwrap_or(route.path.pkey());
        let path = route.path.with_dgid(gid).with_pkey(pkey);
        let is_ethernet = self.is_ethernet();
        let search = self.search(id)?;
        search.redirects += 1;
        search.pkey = Some(pkey);
        search.cm_qpn = redirect.cm_qpn;
        // The peer has been found, so only where it sends us counts from now on.
        search.lookups.clear();
        search.candidates.clear();
        search.is_doubtful = false;
        search.refusal = None;
        search.no_path = None;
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
