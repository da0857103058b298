//! What each side offers in its REQ or REP, and the QP settings that follow from the two.

use ferrib_wire::internal::cm::{CommId, Path, Reply, Request, Transport};
use ferrib_wire::mad::Timeout;
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::{Guid, Lid, Psn, Qpn};

use crate::Options;

/// What the CM tells peers about the adapter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Adapter {
    pub guid: Guid,
    pub ack_delay: Timeout,
}

/// One side's QP, and the options that it proposes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields have the specification's names")]
pub struct Offer {
    pub qpn: Qpn,
    pub transport: Transport,
    pub srq: bool,
    pub options: Options,
}

/// How one side sets up its QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields have the specification's names")]
pub struct QpParams {
    pub remote_qpn: Qpn,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: Timeout,
}

impl Offer {
    /// A REQ that lacks only its ID, PSN and private data.
    pub(super) fn request(&self, adapter: Adapter, path: &PathRecord) -> Request {
        let options = &self.options;
        let subnet_local = path.hop_limit() <= 1;
        let lid = |lid| if subnet_local { lid } else { Lid::PERMISSIVE };
        let ack_timeout = ack_timeout(adapter.ack_delay, path.packet_life());
        let primary = Path::new()
            .with_local_lid(lid(path.slid()))
            .with_remote_lid(lid(path.dlid()))
            .with_local_gid(path.sgid())
            .with_remote_gid(path.dgid())
            .with_flow_label(path.flow_label())
            .with_rate(path.rate())
            .with_traffic_class(path.traffic_class())
            .with_hop_limit(path.hop_limit())
            .with_sl(path.sl())
            .with_subnet_local(subnet_local)
            .with_ack_timeout(options.ack_timeout.unwrap_or(ack_timeout));
        Request::new()
            .with_service_id(path.service_id())
            .with_ca_guid(adapter.guid)
            .with_qpn(self.qpn)
            .with_transport(self.transport)
            .with_srq(self.srq)
            .with_flow_control(true)
            .with_responder_resources(options.responder_resources)
            .with_initiator_depth(options.initiator_depth)
            .with_retry_count(options.retry_count)
            .with_rnr_retry_count(options.rnr_retry_count)
            .with_remote_response_timeout(options.response_timeout)
            .with_local_response_timeout(options.response_timeout)
            .with_max_cm_retries(options.retries)
            .with_pkey(path.pkey())
            .with_mtu(path.mtu())
            .with_primary(primary)
    }

    /// The REP to `request`, lacking only its PSN and private data.
    pub(super) fn reply(&self, adapter: Adapter, id: CommId, request: &Request) -> Reply {
        let options = &self.options;
        Reply::new()
            .with_local_id(id)
            .with_remote_id(request.local_id())
            .with_ca_guid(adapter.guid)
            .with_target_ack_delay(adapter.ack_delay)
            .with_qpn(self.qpn)
            .with_srq(self.srq)
            .with_flow_control(true)
            .with_responder_resources(options.responder_resources.min(request.initiator_depth()))
            .with_initiator_depth(options.initiator_depth.min(request.responder_resources()))
            .with_rnr_retry_count(options.rnr_retry_count)
    }
}

impl QpParams {
    pub(super) fn active(offer: &Offer, request: &Request, reply: &Reply) -> Self {
        // The REQ's timeout allows for our adapter's delay. Ours must allow for the peer's.
        let round_trip = request.primary().ack_timeout();
        let ack_timeout = offer.options.ack_timeout;
        Self {
            remote_qpn: reply.qpn(),
            send_psn: reply.starting_psn(),
            receive_psn: request.starting_psn(),
            responder_resources: reply.initiator_depth().min(request.responder_resources()),
            initiator_depth: reply.responder_resources().min(request.initiator_depth()),
            retry_count: request.retry_count(),
            rnr_retry_count: reply.rnr_retry_count(),
            ack_timeout: ack_timeout.unwrap_or(sum(round_trip, reply.target_ack_delay())),
        }
    }

    pub(super) fn passive(request: &Request, reply: &Reply) -> Self {
        Self {
            remote_qpn: request.qpn(),
            send_psn: request.starting_psn(),
            receive_psn: reply.starting_psn(),
            responder_resources: reply.responder_resources(),
            initiator_depth: reply.initiator_depth(),
            retry_count: request.retry_count(),
            rnr_retry_count: request.rnr_retry_count(),
            ack_timeout: request.primary().ack_timeout().max(Timeout::new(1)),
        }
    }
}

/// A packet's way there and back, and the delay of the adapter that acknowledges it.
fn ack_timeout(ack_delay: Timeout, packet_life: Timeout) -> Timeout {
    sum(Timeout::new(packet_life.get() + 1), ack_delay)
}

/// The nearest power of two to a sum of two.
fn sum(a: Timeout, b: Timeout) -> Timeout {
    Timeout::new(a.max(b).get() + u8::from(a.get().abs_diff(b.get()) <= 1))
}
