//! What a QP can offer in a REQ or REP, and its transitions to RTR and RTS.

use ferrib_verbs::internal;
use ferrib_verbs::{Peer, Port, QpControl, QpKind, QpState, Result, Sending};
use ferrib_wire::internal::cm::Transport;

use super::routing::Route;
use crate::Options;
use crate::error::Cause;
use crate::machine::{Offer, QpParams};

/// What `qp` can offer a peer, if it is fit for a new connection on `port`.
pub(crate) fn offer(port: &Port, qp: &QpControl, options: Options) -> Result<Offer, Cause> {
    let qpn = qp.number();
    let limits = port.device().attributes();
    let (transport, resources, depth) = match qp.kind() {
        QpKind::Reliable => {
            (Transport::RC, limits.max_responder_resources, limits.max_initiator_depth)
        }
        QpKind::Unreliable => (Transport::UC, 0, 0),
        kind => return Err(Cause::WrongKind { qpn, kind, needed: "RC or UC" }),
    };
    if qp.port() != port || qp.attributes()?.state != QpState::Init {
        return Err(Cause::UnusableQp(qpn));
    }
    let options = options
        .responder_resources(options.responder_resources.min(resources))
        .initiator_depth(options.initiator_depth.min(depth));
    Ok(Offer { qpn, transport, srq: internal::has_srq(qp), options })
}

pub(super) fn ready_to_receive(qp: &QpControl, route: &Route, qp_params: &QpParams) -> Result<()> {
    let mut peer = Peer::new(route.address, qp_params.remote_qpn, qp_params.receive_psn, route.mtu);
    peer.responder_resources = qp_params.responder_resources;
    peer.pkey_index = Some(route.pkey_index);
    qp.to_ready_to_receive(&peer)
}

pub(super) fn ready_to_send(qp: &QpControl, qp_params: &QpParams) -> Result<()> {
    let mut sending = Sending::new(qp_params.send_psn);
    sending.ack_timeout = qp_params.ack_timeout.get();
    sending.retries = qp_params.retry_count;
    sending.rnr_retries = qp_params.rnr_retry_count;
    sending.initiator_depth = qp_params.initiator_depth;
    qp.to_ready_to_send(&sending)
}
