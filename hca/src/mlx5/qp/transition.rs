//! Moving a queue pair from state to state.

use ferrib_wire::{Mtu, QKey};

use super::Qp;
use crate::attributes::{Access, Peer, QpKind, QpState, Sending};
use crate::error::{at_most, during};
use crate::mlx5::layout::{Command, ModifyQpIn, QpIn, StatusOut, command, optional};
use crate::mlx5::object::log_ceiling;
use crate::{Error, Result, lock};

/// Within a message, one packet in 2 to this power asks for an acknowledgement.
pub(in crate::mlx5) const LOG_ACK_REQUEST_INTERVAL: u8 = 8;

/// A change of state. Fields that a kind of queue pair has no use for are ignored.
#[derive(Clone, Copy, Debug)]
pub enum Transition {
    /// From any state. The doorbell record is zeroed.
    Reset,
    /// From any state.
    Error,
    /// From RESET; or from INIT, to change these fields.
    Init {
        /// The entry of the port's partition table to use.
        pkey_index: u16,
        /// The key that datagrams must bear.
        qkey: QKey,
        /// What the peer may do.
        access: Access,
    },
    /// From INIT. Connections name their peer.
    ReadyToReceive(Option<Peer>),
    /// From RTR.
    ReadyToSend(Sending),
    /// From SQE back to RTS.
    Resume,
    /// In RTS.
    Update {
        /// The key that datagrams must bear.
        qkey: Option<QKey>,
        /// What the peer may do.
        access: Option<Access>,
        /// The code for how long the peer waits when we have no receive.
        min_rnr_timer: Option<u8>,
    },
}

/// What earlier transitions set, and later ones depend on.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    state: QpState,
    access: Access,
    responder_resources: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self { state: QpState::Reset, access: Access::empty(), responder_resources: 0 }
    }
}

impl Qp {
    /// The state that it was last put in. A failure may have moved it on.
    pub fn state(&self) -> QpState {
        lock(&self.settings).state
    }

    /// Changes its state. After an error it is as it was.
    pub fn modify(&self, transition: &Transition) -> Result<()> {
        let mut settings = lock(&self.settings);
        let (from, to) = (settings.state, transition.target());
        *settings = during(format_args!("moving {self} from {from} to {to}"), || {
            let plain = |command: Command<QpIn, StatusOut>| {
                self.pd.adapter().firmware.run(command, QpIn::new().set_qpn(self.number.get()))
            };
            match transition {
                Transition::Reset => plain(command::QP_2RST).map(|_| self.forget_work()),
                Transition::Error => plain(command::QP_2ERR).map(|_| *settings),
                _ => Change::new(self, *settings).run(transition),
            }
        })?;
        settings.state = to;
        Ok(())
    }

    fn forget_work(&self) -> Settings {
        (0..self.memory.record.len()).for_each(|offset| self.memory.record.store(offset, 0));
        Settings::default()
    }
}

impl Transition {
    fn target(&self) -> QpState {
        match self {
            Self::Reset => QpState::Reset,
            Self::Error => QpState::Error,
            Self::Init { .. } => QpState::Init,
            Self::ReadyToReceive(_) => QpState::ReadyToReceive,
            Self::ReadyToSend(_) | Self::Resume | Self::Update { .. } => QpState::ReadyToSend,
        }
    }
}

/// A transition's command, while it is put together.
struct Change<'a> {
    qp: &'a Qp,
    kind: QpKind,
    request: ModifyQpIn,
    /// The optional fields that have been set.
    optional: u32,
    settings: Settings,
}

impl<'a> Change<'a> {
    fn new(qp: &'a Qp, settings: Settings) -> Self {
        let (kind, mut context) = (qp.config.kind, qp.config.context(&qp.pd));
        context.set_log_ack_req_freq(LOG_ACK_REQUEST_INTERVAL);
        let is_special = matches!(kind, QpKind::Smi | QpKind::Gsi);
        if !kind.is_connected() {
            let mtu = if is_special { Mtu::Bytes256 } else { Mtu::Bytes4096 };
            context.set_mtu(mtu.code()).set_log_msg_max(mtu.bytes().ilog2() as u8);
        }
        if is_special {
            context.primary_address_path_mut().set_vhca_port_num(qp.config.port);
        }
        let request = *ModifyQpIn::new().set_qpn(qp.number.get()).set_qpc(&context);
        Self { qp, kind, request, optional: 0, settings }
    }

    fn run(mut self, transition: &Transition) -> Result<Settings> {
        let command = match (*transition, self.settings.state) {
            (Transition::Init { pkey_index, qkey, access }, QpState::Reset) => {
                self.admit(pkey_index, qkey, access)?;
                self.leave_reset();
                command::RST2INIT_QP
            }
            (Transition::Init { pkey_index, qkey, access }, QpState::Init)
                if self.optional_fields() != 0 =>
            {
                self.admit(pkey_index, qkey, access)?;
                command::INIT2INIT_QP
            }
            (Transition::ReadyToReceive(peer), QpState::Init) => {
                self.connect(peer.as_ref())?;
                command::INIT2RTR_QP
            }
            (Transition::ReadyToSend(sending), QpState::ReadyToReceive) => {
                self.start_sending(&sending)?;
                command::RTR2RTS_QP
            }
            (Transition::Update { qkey, access, min_rnr_timer }, QpState::ReadyToSend) => {
                qkey.into_iter().for_each(|qkey| self.set_qkey(qkey));
                access.into_iter().for_each(|access| self.set_access(access));
                min_rnr_timer.map(|timer| self.set_rnr_timer(timer)).transpose()?;
                command::RTS2RTS_QP
            }
            (Transition::Resume, QpState::ReadyToSend)
                if self.qp.query()?.state == QpState::SendError =>
            {
                command::SQERR2RTS_QP
            }
            _ => {
                return Err(Error::invalid(
                    "the order is RESET, INIT, RTR, RTS; only SQE can resume, and ERROR needs a reset",
                ));
            }
        };
        self.request.set_opt_param_mask(self.optional & self.optional_fields());
        self.qp.pd.adapter().firmware.run(command, &self.request)?;
        Ok(self.settings)
    }

    /// The optional fields that may be named in the present state.
    fn optional_fields(&self) -> u32 {
        let by_kind = match self.kind {
            QpKind::Reliable => {
                optional::RRE | optional::RWE | optional::RAE | optional::RNR_TIMEOUT
            }
            QpKind::Unreliable => optional::RWE,
            QpKind::Datagram => optional::Q_KEY,
            QpKind::Smi | QpKind::Gsi => return 0,
        };
        match self.settings.state {
            QpState::Reset => 0,
            QpState::Init => by_kind & !optional::RNR_TIMEOUT | optional::PKEY_INDEX,
            _ => by_kind,
        }
    }

    fn admit(&mut self, pkey_index: u16, qkey: QKey, access: Access) -> Result<()> {
        self.set_qkey(qkey);
        self.set_access(access);
        self.set_pkey_index(pkey_index)
    }

    fn leave_reset(&mut self) {
        let context = self.request.qpc_mut();
        context.set_rlky(true).primary_address_path_mut().set_vhca_port_num(self.qp.config.port);
        if self.qp.sizes.receive_entries > 0 {
            context.set_dbr_addr(self.qp.memory.record.iova().0);
        }
    }

    fn connect(&mut self, peer: Option<&Peer>) -> Result<()> {
        let peer = match (peer, self.kind.is_connected()) {
            (Some(peer), true) => peer,
            (None, false) => return Ok(()),
            _ => return Err(Error::invalid("connections have a peer, and datagrams have none")),
        };
        let (adapter, context) = (self.qp.pd.adapter(), self.request.qpc_mut());
        let (path, port) = (context.primary_address_path_mut(), self.qp.config.port);
        if !peer.forced_loopback {
            adapter.write_path(path, port, &peer.address, [self.qp.number, peer.qpn])?;
        } else if self.kind == QpKind::Reliable && adapter.attributes().forced_loopback {
            path.set_fl(true).set_vhca_port_num(port);
        } else {
            return Err(Error::unsupported("the device does not offer it forced loopback"));
        }
        context.set_remote_qpn(peer.qpn.get()).set_next_rcv_psn(peer.psn.get());
        context
            .set_mtu(peer.mtu.code())
            .set_log_msg_max(adapter.capabilities.general.log_max_msg());
        let mut access = peer.access;
        if self.kind == QpKind::Reliable {
            let most = adapter.attributes().max_responder_resources;
            at_most("the number of responder resources", peer.responder_resources, most)?;
            context.set_log_rra_max(log_ceiling(peer.responder_resources.into()));
            self.settings.responder_resources = peer.responder_resources;
            self.set_rnr_timer(peer.min_rnr_timer)?;
            // Reads and atomics have been held back until there were resources for them.
            access.get_or_insert(self.settings.access);
        }
        access.into_iter().for_each(|access| self.set_access(access));
        peer.pkey_index.map_or(Ok(()), |index| self.set_pkey_index(index))
    }

    fn start_sending(&mut self, sending: &Sending) -> Result<()> {
        let context = self.request.qpc_mut();
        context.set_next_send_psn(sending.psn.get());
        if self.kind == QpKind::Reliable {
            let most = self.qp.pd.adapter().attributes().max_initiator_depth;
            at_most("the initiator depth", sending.initiator_depth, most)?;
            at_most("the ACK timeout's exponent", sending.ack_timeout, 31_u8)?;
            at_most("the number of retries", sending.retries.max(sending.rnr_retries), 7_u8)?;
            context.set_retry_count(sending.retries).set_rnr_retry(sending.rnr_retries);
            context.set_log_sra_max(log_ceiling(sending.initiator_depth.into()));
            context.primary_address_path_mut().set_ack_timeout(sending.ack_timeout);
        }
        Ok(())
    }

    fn set_pkey_index(&mut self, index: u16) -> Result<()> {
        at_most("the P_Key index", index, self.qp.pd.adapter().last_pkey_index())?;
        self.request.qpc_mut().primary_address_path_mut().set_pkey_index(index);
        self.optional |= optional::PKEY_INDEX;
        Ok(())
    }

    fn set_qkey(&mut self, qkey: QKey) {
        if !self.kind.is_connected() {
            self.request.qpc_mut().set_q_key(qkey.get());
            self.optional |= optional::Q_KEY;
        }
    }

    fn set_rnr_timer(&mut self, code: u8) -> Result<()> {
        if self.kind == QpKind::Reliable {
            at_most("the RNR timer's code", code, 31_u8)?;
            self.request.qpc_mut().set_min_rnr_nak(code);
            self.optional |= optional::RNR_TIMEOUT;
        }
        Ok(())
    }

    /// On a device without atomics, the right to them means nothing and is left out.
    fn set_access(&mut self, access: Access) {
        if !self.kind.is_connected() {
            return;
        }
        let (context, responds) = (self.request.qpc_mut(), self.settings.responder_resources > 0);
        context.set_rwe(access.contains(Access::REMOTE_WRITE));
        context.set_rre(responds && access.contains(Access::REMOTE_READ));
        if let Some(mode) = self.qp.pd.adapter().capabilities.atomic_mode()
            && responds
            && access.contains(Access::REMOTE_ATOMIC)
        {
            context.set_rae(true).set_atomic_mode(mode);
        }
        self.optional |= optional::RRE | optional::RWE | optional::RAE;
        self.settings.access = access;
    }
}
