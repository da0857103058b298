//! Changes and queries the attributes of a queue pair.

use ferrib_hca::provider::{AlternatePath, Migration, MigrationState, QpChange, QpMask};
use ferrib_verbs::{Access, LinkLayer, QpKind, QpState};
use ferrib_wire::{Mtu, Psn, QKey, Qpn};
use rustix::io::Errno;

use super::Context;
use super::abi::{
    AhAttributes, Destination, Handle, ModifyQp, QpCapacity, QpFields, QueryQpResponse, qp_mask,
};
use super::objects::Qp;
use crate::call::{Call, errno};
use crate::{Result, protocol};

/// By `enum ibv_qp_state`. Linux has no way into SQD on these adapters either.
const STATES: [Option<QpState>; 7] = [
    Some(QpState::Reset),
    Some(QpState::Init),
    Some(QpState::ReadyToReceive),
    Some(QpState::ReadyToSend),
    None,
    Some(QpState::SendError),
    Some(QpState::Error),
];

/// By `enum ibv_mig_state`.
const MIGRATION_STATES: [MigrationState; 3] =
    [MigrationState::Migrated, MigrationState::Rearm, MigrationState::Armed];

/// The attributes that the driver checks and sets.
const MASKS: [(u32, QpMask); 15] = [
    (qp_mask::STATE, QpMask::STATE),
    (qp_mask::ACCESS_FLAGS, QpMask::ACCESS),
    (qp_mask::PKEY_INDEX, QpMask::PKEY_INDEX),
    (qp_mask::QKEY, QpMask::QKEY),
    (qp_mask::AV, QpMask::ADDRESS),
    (qp_mask::PATH_MTU, QpMask::MTU),
    (qp_mask::TIMEOUT, QpMask::ACK_TIMEOUT),
    (qp_mask::RETRY_CNT, QpMask::RETRIES),
    (qp_mask::RNR_RETRY, QpMask::RNR_RETRIES),
    (qp_mask::RQ_PSN, QpMask::RECEIVE_PSN),
    (qp_mask::MAX_QP_RD_ATOMIC, QpMask::INITIATOR_DEPTH),
    (qp_mask::MIN_RNR_TIMER, QpMask::MIN_RNR_TIMER),
    (qp_mask::SQ_PSN, QpMask::SEND_PSN),
    (qp_mask::MAX_DEST_RD_ATOMIC, QpMask::RESPONDER_RESOURCES),
    (qp_mask::DEST_QPN, QpMask::PEER_QPN),
];

fn state(code: u8) -> Result<QpState> {
    STATES.get(usize::from(code)).copied().flatten().ok_or(Errno::INVAL)
}

impl Context {
    pub(super) fn modify_qp(&mut self, call: &Call<'_>, request: ModifyQp) -> Result<()> {
        let qp = self.objects.qps.get(request.qp_handle)?;
        let mut change = self.check(qp, &request)?;
        if change.mask.contains(QpMask::ADDRESS) {
            change.attributes.address = self.resolve(&request.dest)?;
        }
        qp.queue.modify(&change, &self.migration(&request)?).map_err(errno)?;
        // Only now is the library sure to have filled in the QP's functions.
        if qp.state == QpState::Reset && qp.queue.qp().kind() != QpKind::XrcTarget {
            self.watch(call, protocol::WATCH_QP, qp.request.user_handle)?;
        }
        self.objects.qps.get_mut(request.qp_handle)?.state = change.attributes.state;
        Ok(())
    }

    fn migration(&self, request: &ModifyQp) -> Result<Migration> {
        let ModifyQp { attr_mask: mask, fields, alt_dest, .. } = request;
        let mut migration = Migration::default();
        if mask & qp_mask::PATH_MIG_STATE != 0 {
            let state = MIGRATION_STATES.get(usize::from(fields.path_mig_state));
            migration.state = Some(*state.ok_or(Errno::INVAL)?);
        }
        if mask & qp_mask::ALT_PATH != 0 {
            let port = &self.adapter.port;
            if fields.alt_port_num != port.number() || port.link_layer() == LinkLayer::Ethernet {
                return Err(Errno::INVAL);
            }
            migration.path = Some(AlternatePath {
                address: self.resolve(alt_dest)?,
                pkey_index: fields.alt_pkey_index,
                ack_timeout: fields.alt_timeout & 0x1f,
            });
        }
        Ok(migration)
    }

    /// Applies the rules for the attributes that the driver has no use for, and converts the rest.
    fn check(&self, qp: &Qp, request: &ModifyQp) -> Result<QpChange> {
        let ModifyQp { attr_mask: mask, fields, .. } = *request;
        let has = |bit| mask & bit != 0;
        if has(!qp_mask::STANDARD_BITS) {
            return Err(Errno::OPNOTSUPP);
        }
        let queue = qp.queue.qp();
        // Another process may have moved a target on.
        let is_stale = queue.kind() == QpKind::XrcTarget && qp.state != QpState::Error;
        let last = if is_stale { queue.state() } else { qp.state };
        let from = if has(qp_mask::CUR_STATE) { state(fields.cur_qp_state)? } else { last };
        let to = if has(qp_mask::STATE) { state(fields.qp_state)? } else { from };
        let allowed = match to {
            QpState::Init => qp_mask::PORT,
            QpState::ReadyToSend => qp_mask::CUR_STATE,
            _ => 0,
        };
        let allowed = allowed | qp_mask::ALT_PATH | qp_mask::PATH_MIG_STATE;
        let unknown = MASKS.iter().fold(mask, |rest, (bit, _)| rest & !bit);
        let lacks_port = from == QpState::Reset && to != from && !has(qp_mask::PORT);
        let has_wrong_port = has(qp_mask::PORT) && fields.port_num != self.adapter.port.number();
        if unknown & !allowed != 0 || lacks_port || has_wrong_port {
            return Err(Errno::INVAL);
        }

        let mut change = change(&fields, to);
        change.mask = MASKS.iter().filter(|(bit, _)| has(*bit)).map(|(_, ours)| *ours).collect();
        if from != queue.state() && !matches!(to, QpState::Reset | QpState::Error) {
            // Firmware must not be told of a state that the QP is not in.
            if queue.query().map_err(errno)?.state != from {
                return Err(Errno::INVAL);
            }
            change.current = Some(from);
        }
        change.mask |= QpMask::STATE;
        change.check(queue.kind(), queue.state()).map_err(errno)?;
        Ok(change)
    }

    pub(super) fn query_qp(&mut self, Handle { handle, .. }: Handle) -> Result<QueryQpResponse> {
        let qp = self.objects.qps.get_mut(handle)?;
        let found = qp.queue.qp().query().map_err(errno)?;
        qp.state = found.state;
        let qp_state =
            STATES.iter().position(|state| *state == Some(found.state)).unwrap_or(0) as u8;
        let port_num = if found.state == QpState::Reset { 0 } else { self.adapter.port.number() };
        let (max_recv_wr, max_recv_sge) = qp.queue.receive_capacity();
        let is_connected = qp.queue.qp().kind().is_connected();
        let Migration { path: alternate, state } = qp.queue.migration().map_err(errno)?;
        let path_mig_state = MIGRATION_STATES.iter().position(|it| Some(*it) == state);
        Ok(QueryQpResponse {
            alt_dest: alternate.map_or_else(Destination::default, |it| {
                AhAttributes::of(&it.address, port_num).into()
            }),
            dest: if is_connected {
                AhAttributes::of(&found.address, port_num).into()
            } else {
                Destination::default()
            },
            // The library knows its send queue.
            capacity: QpCapacity { max_recv_wr, max_recv_sge, ..QpCapacity::default() },
            fields: QpFields {
                qkey: found.qkey.get(),
                rq_psn: found.receive_psn.get(),
                sq_psn: found.send_psn.get(),
                dest_qp_num: found.peer_qpn.get(),
                qp_access_flags: found.access.bits(),
                pkey_index: found.pkey_index,
                qp_state,
                cur_qp_state: qp_state,
                path_mtu: found.mtu.map_or(0, Mtu::code),
                // Linux reports the power of two of an empty field too.
                max_rd_atomic: found.initiator_depth.max(1),
                max_dest_rd_atomic: found.responder_resources.max(1),
                min_rnr_timer: found.min_rnr_timer,
                port_num,
                timeout: found.ack_timeout,
                retry_cnt: found.retries,
                rnr_retry: found.rnr_retries,
                path_mig_state: path_mig_state.unwrap_or(0) as u8,
                alt_pkey_index: alternate.map_or(0, |path| path.pkey_index),
                alt_port_num: alternate.map_or(0, |_| port_num),
                alt_timeout: alternate.map_or(0, |path| path.ack_timeout),
                sq_sig_all: (qp.request.sq_sig_all != 0).into(),
                ..QpFields::default()
            },
            ..QueryQpResponse::default()
        })
    }
}

/// As in Linux, bits that the adapter has no room for are dropped.
fn change(fields: &QpFields, to: QpState) -> QpChange {
    let mut change = QpChange::to(to);
    let attributes = &mut change.attributes;
    attributes.pkey_index = fields.pkey_index;
    attributes.qkey = QKey::new(fields.qkey);
    attributes.access = Access::from_bits_retain(fields.qp_access_flags) & Access::all();
    attributes.peer_qpn = Qpn::new(fields.dest_qp_num);
    attributes.mtu = Mtu::from_code(fields.path_mtu);
    attributes.send_psn = Psn::new(fields.sq_psn);
    attributes.receive_psn = Psn::new(fields.rq_psn);
    attributes.ack_timeout = fields.timeout & 0x1f;
    attributes.retries = fields.retry_cnt & 0x7;
    attributes.rnr_retries = fields.rnr_retry & 0x7;
    attributes.min_rnr_timer = fields.min_rnr_timer & 0x1f;
    attributes.initiator_depth = fields.max_rd_atomic;
    attributes.responder_resources = fields.max_dest_rd_atomic;
    change
}
