//! Turning a change of attributes into a firmware command.

use ferrib_wire::Mtu;
use ferrib_wire::packet::LinkLayer;

use super::Qp;
use crate::attributes::{Access, QpAttributes, QpKind, QpState};
use crate::error::{at_most, during};
use crate::mlx5::layout::{
    Command, ModifyQpIn, QpIn, StatusOut, command, migration_state, optional,
};
use crate::mlx5::object::log_ceiling;
use crate::provider::{AlternatePath, Migration, MigrationState, QpChange, QpMask};
use crate::{Error, Result, lock};

/// Within a message, one packet in 2 to this power asks for an acknowledgement.
pub(in crate::mlx5) const LOG_ACK_REQUEST_INTERVAL: u8 = 8;

/// What earlier changes set, and later ones depend on.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub state: QpState,
    access: Access,
    responder_resources: u8,
}

const MIGRATION_STATES: [(MigrationState, u8); 3] = [
    (MigrationState::Migrated, migration_state::MIGRATED),
    (MigrationState::Rearm, migration_state::REARM),
    (MigrationState::Armed, migration_state::ARMED),
];

impl Default for Settings {
    fn default() -> Self {
        Self { state: QpState::Reset, access: Access::empty(), responder_resources: 0 }
    }
}

impl Qp {
    pub fn apply(&self, change: &QpChange, migration: &Migration) -> Result<()> {
        let mut settings = lock(&self.settings);
        let (from, to) = change.states(settings.state);
        *settings = during(format_args!("moving {self} from {from} to {to}"), || {
            change.check(self.kind, settings.state)?;
            self.check_migration(migration, from, to)?;
            match to {
                QpState::Reset => self.reset().map(|()| Settings::default()),
                QpState::Error => self.run_plain(command::QP_2ERR).map(|()| *settings),
                _ => Request::new(self, *settings).run(change, migration, from, to),
            }
        })?;
        settings.state = to;
        Ok(())
    }

    fn check_migration(&self, migration: &Migration, from: QpState, to: QpState) -> Result<()> {
        let is_sending = to == QpState::ReadyToSend && from != QpState::SendError;
        let is_allowed = match migration {
            Migration { path: None, state: None } => return Ok(()),
            Migration { state: None, .. } => is_sending || to == QpState::ReadyToReceive,
            _ => is_sending,
        };
        if !(is_allowed && self.kind.is_connected()) {
            return Err(Error::invalid("that cannot set an alternate path or migrate"));
        }
        let adapter = self.pd.adapter();
        let is_offered = adapter.capabilities.general.apm()
            && adapter.capabilities.link_layer() == LinkLayer::InfiniBand;
        if migration.path.is_some() && !is_offered {
            return Err(Error::invalid("the port has no alternate paths"));
        }
        Ok(())
    }

    /// Asks the adapter.
    pub fn migration(&self) -> Result<Migration> {
        let context = self.query_context()?;
        let path = context.secondary_address_path();
        let state = MIGRATION_STATES.iter().find(|(_, code)| *code == context.pm_state());
        Ok(Migration {
            path: (path.vhca_port_num() != 0).then(|| AlternatePath {
                address: self.pd.adapter().capabilities.read_path(path),
                pkey_index: path.pkey_index(),
                ack_timeout: path.ack_timeout(),
            }),
            state: state.map(|(state, _)| *state),
        })
    }

    fn reset(&self) -> Result<()> {
        self.run_plain(command::QP_2RST)?;
        self.memory.clear_record();
        Ok(())
    }

    fn run_plain(&self, command: Command<QpIn, StatusOut>) -> Result<()> {
        self.pd.adapter().firmware.run(command, QpIn::new().set_qpn(self.number.get())).map(drop)
    }
}

/// A command that carries a QP context, while it is put together.
struct Request<'a> {
    qp: &'a Qp,
    input: ModifyQpIn,
    /// The optional fields that have been set.
    optional: u32,
    settings: Settings,
}

impl<'a> Request<'a> {
    fn new(qp: &'a Qp, settings: Settings) -> Self {
        let mut context = qp.context;
        context.set_log_ack_req_freq(LOG_ACK_REQUEST_INTERVAL);
        let is_special = matches!(qp.kind, QpKind::Smi | QpKind::Gsi);
        if !qp.kind.is_connected() {
            let mtu = if is_special { Mtu::Bytes256 } else { Mtu::Bytes4096 };
            context.set_mtu(mtu.code()).set_log_msg_max(mtu.bytes().ilog2() as u8);
        }
        if is_special {
            context.primary_address_path_mut().set_vhca_port_num(qp.port);
        }
        let input = *ModifyQpIn::new().set_qpn(qp.number.get()).set_qpc(&context);
        Self { qp, input, optional: 0, settings }
    }

    /// Runs a change that has passed its check, and whose target is INIT, RTR or RTS.
    fn run(
        mut self,
        change: &QpChange,
        migration: &Migration,
        from: QpState,
        to: QpState,
    ) -> Result<Settings> {
        if from == QpState::Reset {
            self.leave_reset();
        }
        if change.mask.contains(QpMask::PEER) {
            self.set_peer(change)?;
        }
        self.set_responder(&change.attributes, change.mask)?;
        self.set_requester(&change.attributes, change.mask)?;
        let migrating = self.set_migration(migration)?;
        self.input.set_opt_param_mask(self.optional & self.optional_fields(from) | migrating);
        let command = match (from, to) {
            (QpState::Reset, _) => command::RST2INIT_QP,
            (QpState::Init, QpState::Init) => command::INIT2INIT_QP,
            (QpState::Init, _) => command::INIT2RTR_QP,
            (QpState::ReadyToReceive, _) => command::RTR2RTS_QP,
            (QpState::SendError, _) => command::SQERR2RTS_QP,
            (QpState::ReadyToSend | QpState::Error, _) => command::RTS2RTS_QP,
        };
        self.qp.pd.adapter().firmware.run(command, &self.input)?;
        Ok(self.settings)
    }

    /// The optional fields that the firmware takes in the state `from`.
    fn optional_fields(&self, from: QpState) -> u32 {
        let by_kind = match self.qp.kind {
            QpKind::Reliable | QpKind::XrcInitiator | QpKind::XrcTarget => {
                optional::RRE | optional::RWE | optional::RAE | optional::RNR_TIMEOUT
            }
            QpKind::Unreliable => optional::RWE,
            QpKind::Datagram => optional::Q_KEY,
            QpKind::Smi | QpKind::Gsi => return 0,
        };
        match from {
            QpState::Reset => 0,
            QpState::Init => by_kind & !optional::RNR_TIMEOUT | optional::PKEY_INDEX,
            _ => by_kind,
        }
    }

    fn leave_reset(&mut self) {
        let context = self.input.qpc_mut();
        context.set_rlky(self.qp.is_privileged);
        context.primary_address_path_mut().set_vhca_port_num(self.qp.port);
        if self.qp.sizes.receive_entries > 0 {
            context.set_dbr_addr(self.qp.memory.record.iova().0);
        }
    }

    fn set_peer(&mut self, change: &QpChange) -> Result<()> {
        let Qp { kind, port, number, .. } = *self.qp;
        let QpAttributes { address, peer_qpn, receive_psn, mtu, .. } = change.attributes;
        let mtu = mtu.ok_or_else(|| Error::invalid("a connection needs an MTU"))?;
        let adapter = self.qp.pd.adapter();
        let context = self.input.qpc_mut();
        let path = context.primary_address_path_mut();
        if !change.forced_loopback {
            adapter.capabilities.write_path(
                path,
                adapter.ports.get(port)?,
                &address,
                [number, peer_qpn],
            )?;
        } else if kind == QpKind::Reliable && adapter.attributes().forced_loopback {
            path.set_fl(true).set_vhca_port_num(port);
        } else {
            return Err(Error::unsupported("the device does not offer it forced loopback"));
        }
        context.set_remote_qpn(peer_qpn.get()).set_next_rcv_psn(receive_psn.get());
        context.set_mtu(mtu.code()).set_log_msg_max(adapter.capabilities.general.log_max_msg());
        Ok(())
    }

    /// Returns the optional fields that it has set.
    fn set_migration(&mut self, migration: &Migration) -> Result<u32> {
        let adapter = self.qp.pd.adapter();
        let context = self.input.qpc_mut();
        let mut fields = 0;
        if let Some(AlternatePath { address, pkey_index, ack_timeout }) = migration.path {
            at_most("the alternate P_Key index", pkey_index, adapter.last_pkey_index())?;
            at_most("the alternate ACK timeout's exponent", ack_timeout, 31_u8)?;
            let path = context.secondary_address_path_mut();
            // The peer's number counts only on Ethernet.
            let ends = [self.qp.number; 2];
            adapter.capabilities.write_path(
                path,
                adapter.ports.get(self.qp.port)?,
                &address,
                ends,
            )?;
            path.set_pkey_index(pkey_index).set_ack_timeout(ack_timeout);
            fields |= optional::ALT_ADDR_PATH;
        }
        if let Some((_, code)) = MIGRATION_STATES.iter().find(|it| Some(it.0) == migration.state) {
            context.set_pm_state(*code);
            fields |= optional::PM_STATE;
        }
        Ok(fields)
    }

    /// Sets what the QP accepts from others.
    fn set_responder(&mut self, new: &QpAttributes, mask: QpMask) -> Result<()> {
        let adapter = self.qp.pd.adapter();
        let context = self.input.qpc_mut();
        if mask.contains(QpMask::PKEY_INDEX) {
            at_most("the P_Key index", new.pkey_index, adapter.last_pkey_index())?;
            context.primary_address_path_mut().set_pkey_index(new.pkey_index);
            self.optional |= optional::PKEY_INDEX;
        }
        if mask.contains(QpMask::QKEY) {
            context.set_q_key(new.qkey.get());
            self.optional |= optional::Q_KEY;
        }
        if mask.contains(QpMask::MIN_RNR_TIMER) {
            at_most("the RNR timer's code", new.min_rnr_timer, 31_u8)?;
            context.set_min_rnr_nak(new.min_rnr_timer);
            self.optional |= optional::RNR_TIMEOUT;
        }
        if mask.contains(QpMask::RESPONDER_RESOURCES) {
            let most = adapter.attributes().max_responder_resources;
            at_most("the number of responder resources", new.responder_resources, most)?;
            context.set_log_rra_max(log_ceiling(new.responder_resources.into()));
            self.settings.responder_resources = new.responder_resources;
        }
        if mask.contains(QpMask::ACCESS) {
            self.settings.access = new.access;
        }
        if mask.intersects(QpMask::ACCESS | QpMask::RESPONDER_RESOURCES) {
            self.set_access();
        }
        Ok(())
    }

    /// Reads and atomics are held back until there are resources for them. On a device without
    /// atomics, the right to them means nothing and is left out.
    fn set_access(&mut self) {
        let access = self.settings.access;
        let responds = self.settings.responder_resources > 0;
        let context = self.input.qpc_mut();
        context.set_rwe(access.contains(Access::REMOTE_WRITE));
        context.set_rre(responds && access.contains(Access::REMOTE_READ));
        if let Some(mode) = self.qp.pd.adapter().capabilities.atomic_mode()
            && responds
            && access.contains(Access::REMOTE_ATOMIC)
        {
            context.set_rae(true).set_atomic_mode(mode);
        }
        self.optional |= optional::RRE | optional::RWE | optional::RAE;
    }

    /// Sets how the QP sends.
    fn set_requester(&mut self, new: &QpAttributes, mask: QpMask) -> Result<()> {
        let context = self.input.qpc_mut();
        if mask.contains(QpMask::SEND_PSN) {
            context.set_next_send_psn(new.send_psn.get());
        }
        if mask.contains(QpMask::INITIATOR_DEPTH) {
            let most = self.qp.pd.adapter().attributes().max_initiator_depth;
            at_most("the initiator depth", new.initiator_depth, most)?;
            context.set_log_sra_max(log_ceiling(new.initiator_depth.into()));
        }
        if mask.contains(QpMask::ACK_TIMEOUT) {
            at_most("the ACK timeout's exponent", new.ack_timeout, 31_u8)?;
            context.primary_address_path_mut().set_ack_timeout(new.ack_timeout);
        }
        if mask.contains(QpMask::RETRIES) {
            at_most("the number of retries", new.retries, 7_u8)?;
            context.set_retry_count(new.retries);
        }
        if mask.contains(QpMask::RNR_RETRIES) {
            at_most("the number of RNR retries", new.rnr_retries, 7_u8)?;
            context.set_rnr_retry(new.rnr_retries);
        }
        Ok(())
    }
}
