//! QP state transitions. Each takes its mandatory fields, and the optional ones that it is told to.

use ferrib_hca::mlx5::layout::optional::*;
use ferrib_hca::mlx5::layout::segments::record;
use ferrib_hca::mlx5::layout::{
    Ads, CmdHcaCap, Layout, ModifyQpIn, Opcode, QpIn, Qpc, migration_state,
};
use ferrib_wire::packet::Bth;
use ferrib_wire::{Mtu, Psn, Qpn};

use super::{Call, Outcome};
use crate::engine::Engine;
use crate::engine::path::{Address, Path};
use crate::engine::qp::{Kind, Qp, Receives, Requester, Responder, State};
use crate::engine::scheduler::Pending;
use crate::port::Port;
use crate::verdict::{Refusal, Status, require};

/// What every driver that is proven on hardware puts in `log_ack_req_freq`.
const USUAL_ACK_FREQUENCY: u8 = 8;
/// 67 ms, which is long beside the millisecond for which a model may put an ACK off.
const LONG_ACK_TIMEOUT: u8 = 14;
const ACCESS: u32 = RRE | RAE | RWE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Transition {
    from: State,
    to: State,
}

impl Transition {
    pub(super) fn of(opcode: Opcode) -> Option<Self> {
        let (from, to) = match opcode {
            Opcode::RST2INIT_QP => (State::Reset, State::Init),
            Opcode::INIT2INIT_QP => (State::Init, State::Init),
            Opcode::INIT2RTR_QP => (State::Init, State::ReadyToReceive),
            Opcode::RTR2RTS_QP => (State::ReadyToReceive, State::ReadyToSend),
            Opcode::RTS2RTS_QP => (State::ReadyToSend, State::ReadyToSend),
            Opcode::SQERR2RTS_QP => (State::SendError, State::ReadyToSend),
            _ => return None,
        };
        Some(Self { from, to })
    }

    /// The optional fields that a QP of this kind may be given.
    fn permits(self, kind: Kind) -> u32 {
        let (connected, datagram) = match (self.from, self.to) {
            (State::Init, State::Init) => {
                (ACCESS | PKEY_INDEX | PRI_PORT | LAG_TX_AFFINITY, PKEY_INDEX | Q_KEY | PRI_PORT)
            }
            (State::Init, _) => {
                (ACCESS | PKEY_INDEX | ALT_ADDR_PATH | LAG_TX_AFFINITY, PKEY_INDEX | Q_KEY)
            }
            (State::ReadyToReceive | State::ReadyToSend, _) => {
                (ACCESS | RNR_TIMEOUT | PM_STATE | ALT_ADDR_PATH, Q_KEY)
            }
            (State::SendError, _) => (ACCESS | RNR_TIMEOUT, Q_KEY),
            _ => (0, 0),
        };
        match kind {
            Kind::Rc | Kind::Xrc => connected,
            Kind::Uc => connected & !(RRE | RAE | RNR_TIMEOUT),
            Kind::Ud => datagram,
            Kind::Smi | Kind::Gsi | Kind::Umr => 0,
        }
    }

    /// The fields that are optional elsewhere, and that this transition always takes.
    fn implies(self) -> u32 {
        match (self.from, self.to) {
            (State::Reset, _) => ACCESS | PKEY_INDEX | PRI_PORT | Q_KEY,
            (_, State::ReadyToReceive) => RNR_TIMEOUT,
            _ => 0,
        }
    }
}

impl Engine {
    /// The port that a QP will have after this command, if it is a transition.
    pub(crate) fn port_of(&self, opcode: Opcode, input: &[u8]) -> Option<u8> {
        let step = Transition::of(opcode)?;
        let request = ModifyQpIn::parse(input);
        match (request.opt_param_mask() | step.implies()) & PRI_PORT {
            0 => self.queues.qps.get(request.qpn()).map(|qp| qp.port),
            _ => Some(request.qpc().primary_address_path().vhca_port_num()),
        }
    }
}

impl Call<'_> {
    pub(super) fn stop_qp(&mut self, opcode: Opcode) -> Outcome {
        let qp = self.queues.qps.find(QpIn::parse(self.input).qpn())?;
        if opcode == Opcode::QP_2RST {
            qp.reset();
        } else {
            qp.read_send_record(&mut self.cx);
            qp.fail(&mut self.cx);
            qp.flush_receives(&mut self.cx);
        }
        Ok(())
    }

    /// A transition that is refused changes nothing.
    pub(super) fn modify_qp(&mut self, step: Transition) -> Outcome {
        let request = ModifyQpIn::parse(self.input);
        let given = request.qpc();
        let chosen = request.opt_param_mask();
        let qp = self.queues.qps.find(request.qpn())?;
        if qp.state != step.from {
            let refusal = Refusal::new(Status::BadQpState, format!("the QP is in {:?}", qp.state));
            // A QP enters these by itself, and the driver may not know yet.
            let surprise = matches!(qp.state, State::Error | State::SendError);
            return Err(if surprise { refusal.blameless() } else { refusal });
        }
        let forbidden = chosen & !step.permits(qp.kind);
        require!(forbidden == 0, BadParameter, "optional fields {forbidden:#x} are not allowed");
        require!(given.st() == qp.kind as u8, BadParameter, "the QP is of type {:?}", qp.kind);
        let mut context = qp.context;
        let mut alternate = qp.alternate;
        if chosen & ALT_ADDR_PATH != 0 {
            require!(self.caps.apm(), BadParameter, "path migration is not offered");
            let path = given.secondary_address_path();
            let exists = path.vhca_port_num() == self.cx.port.number
                && usize::from(path.pkey_index()) < self.cx.port.pkeys.len();
            require!(
                exists,
                BadParameter,
                "the alternate path needs the QP's port, and a P_Key there"
            );
            alternate = Some(qp.resolve(path, self.cx.port)?);
            context.set_secondary_address_path(path);
        }
        let migration = Some(given.pm_state()).filter(|_| chosen & PM_STATE != 0);
        let is_possible = |state| match state {
            migration_state::ARMED | migration_state::REARM => alternate.is_some(),
            _ => state == migration_state::MIGRATED,
        };
        if !migration.is_none_or(is_possible) {
            // The QP may have taken that path a moment ago.
            let refusal =
                Refusal::new(Status::BadParameter, "that pm_state needs an alternate path");
            return Err(refusal.blameless());
        }
        if step.from == State::Reset && given.counter_set_id() != 0 {
            self.cx.shared.counters.find(given.counter_set_id().into())?;
            context.set_counter_set_id(given.counter_set_id());
        }
        take_optional(&mut context, given, chosen | step.implies(), &self.caps, self.cx.port)?;
        match (step.from, step.to) {
            (State::Reset, _) if qp.kind == Kind::Umr => {
                self.cx.shared.pds.find(given.pd())?;
                qp.settings.pd = given.pd();
            }
            (_, State::ReadyToReceive) => {
                qp.start_receiving(&mut context, given, &self.caps, self.cx.port)?
            }
            (State::ReadyToReceive, _) => {
                qp.start_sending(&mut context, given, &self.caps, self.cx.port)?
            }
            _ => {}
        }
        qp.context = context;
        qp.state = step.to;
        qp.port = self.cx.port.number;
        qp.settings.pkey_index = context.primary_address_path().pkey_index().into();
        qp.settings.counter_set = context.counter_set_id();
        qp.alternate = alternate;
        if let Some(state) = migration {
            qp.set_migration_state(&mut self.cx, state);
        }
        qp.schedule(&mut self.cx, Pending::Send);
        let queues = (matches!(qp.receives, Receives::Own(_)), qp.sends.is_some());
        // rdma-core's own tests run QPs in user memory on cards, with these fields left at zero.
        if qp.umems.is_empty() {
            self.judge(step, given, migration.is_some());
        }
        if step.from == State::Reset {
            let words = [queues.0.then_some(record::RECEIVE), queues.1.then_some(record::SEND)];
            for word in words.into_iter().flatten() {
                self.record(context.dbr_addr(), word)?;
            }
        }
        Ok(())
    }

    fn judge(&self, step: Transition, given: &Qpc, migrates: bool) {
        if given.pm_state() != migration_state::MIGRATED && !migrates {
            self.cx.verdicts.unproven("a QP's pm_state is not 3, migrated");
        }
        let is_path = step.to == State::ReadyToReceive
            && [Kind::Rc, Kind::Uc, Kind::Xrc].iter().any(|&kind| kind as u8 == given.st());
        let path = given.primary_address_path();
        self.cx.check_grh(!is_path || path.grh() || path.fl(), given.dbr_addr());
        let sends_reliably = step.from == State::ReadyToReceive && given.st() == Kind::Rc as u8;
        if sends_reliably && given.log_ack_req_freq() != USUAL_ACK_FREQUENCY {
            self.cx.verdicts.unproven("a QP's log_ack_req_freq is not 8");
        }
    }
}

fn take_optional(
    context: &mut Qpc,
    given: &Qpc,
    fields: u32,
    caps: &CmdHcaCap,
    port: &Port,
) -> Outcome {
    let has = |field| fields & field != 0;
    let path = given.primary_address_path();
    if has(PRI_PORT) {
        let number = path.vhca_port_num();
        require!(number == port.number, BadParameter, "there is no port {number}");
        context.primary_address_path_mut().set_vhca_port_num(number);
    }
    if has(PKEY_INDEX) {
        let index = path.pkey_index();
        require!(usize::from(index) < port.pkeys.len(), BadParameter, "there is no P_Key {index}");
        context.primary_address_path_mut().set_pkey_index(index);
    }
    if has(RAE) {
        let has_mode = caps.atomic() && given.atomic_mode() != 0;
        require!(has_mode || !given.rae(), BadParameter, "rae needs atomics and an atomic_mode");
        context.set_rae(given.rae()).set_atomic_mode(given.atomic_mode());
    }
    let source = |field| if has(field) { *given } else { *context };
    let rre = source(RRE).rre();
    let rwe = source(RWE).rwe();
    let qkey = source(Q_KEY).q_key();
    let rnr_timer = source(RNR_TIMEOUT).min_rnr_nak();
    context.set_rre(rre).set_rwe(rwe).set_q_key(qkey).set_min_rnr_nak(rnr_timer);
    Ok(())
}

impl Qp {
    fn start_receiving(
        &mut self,
        context: &mut Qpc,
        given: &Qpc,
        caps: &CmdHcaCap,
        port: &Port,
    ) -> Outcome {
        let log_message = given.log_msg_max();
        let log_depth = given.log_rra_max();
        let mtu = Mtu::from_code(given.mtu());
        let mtu =
            mtu.ok_or_else(|| Refusal::new(Status::BadParameter, "the MTU's code is not 1 to 5"))?;
        require!(
            (8..=caps.log_max_msg()).contains(&log_message),
            BadParameter,
            "log_msg_max {log_message} is out of range"
        );
        require!(log_depth <= caps.log_max_ra_res_qp(), BadParameter, "log_rra_max is too great");
        if self.kind.is_connected() {
            self.settings.path = self.resolve(given.primary_address_path(), port)?;
            let kept = *context.primary_address_path();
            let path = context
                .set_primary_address_path(given.primary_address_path())
                .primary_address_path_mut();
            path.set_pkey_index(kept.pkey_index()).set_vhca_port_num(kept.vhca_port_num());
        }
        context.set_mtu(given.mtu()).set_log_msg_max(log_message).set_log_rra_max(log_depth);
        context.set_remote_qpn(given.remote_qpn());
        self.settings.log_mtu = mtu.bytes().ilog2() as u8;
        self.settings.max_message = 1 << log_message;
        self.settings.bth =
            Bth::default().with_migrated(true).with_dest_qp(Qpn::new(given.remote_qpn()));
        self.responder = Responder::new(Psn::new(given.next_rcv_psn()), log_depth);
        Ok(())
    }

    fn resolve(&self, path: &Ads, port: &Port) -> Result<Path, Refusal> {
        if path.fl() {
            let suits_roce = port.forced_loopback && port.roce_enabled && self.kind == Kind::Rc;
            require!(!port.ethernet || suits_roce, BadParameter, "forced loopback is not offered");
            return Ok(Path::forced_loopback(port));
        }
        Path::new(&address(path, port.ethernet), port)
            .map_err(|mistake| Refusal::new(Status::BadParameter, format!("bad path: {mistake}")))
    }

    fn start_sending(
        &mut self,
        context: &mut Qpc,
        given: &Qpc,
        caps: &CmdHcaCap,
        port: &Port,
    ) -> Outcome {
        let log_reads = given.log_sra_max();
        require!(log_reads <= caps.log_max_ra_req_qp(), BadParameter, "log_sra_max is too great");
        context.set_log_sra_max(log_reads).set_log_ack_req_freq(given.log_ack_req_freq());
        context.set_retry_count(given.retry_count()).set_rnr_retry(given.rnr_retry());
        context
            .primary_address_path_mut()
            .set_ack_timeout(given.primary_address_path().ack_timeout());
        let wqebbs = self.sends.as_ref().map_or(0, |queue| queue.wqebbs);
        self.requester = Requester::new(given.next_send_psn(), log_reads, wqebbs);
        // Only on InfiniBand is the peer sure to be a model, which acknowledges unasked.
        let timeout = given.primary_address_path().ack_timeout();
        self.requester.skips_ack_requests = !port.ethernet && timeout >= LONG_ACK_TIMEOUT;
        Ok(())
    }
}

fn address(path: &Ads, ethernet: bool) -> Address {
    let [_, _, mac @ ..] =
        (u64::from(path.rmac_47_32()) << 32 | u64::from(path.rmac_31_0())).to_be_bytes();
    Address {
        loopback: false,
        lid: path.rlid(),
        path_bits: path.mlid(),
        service_level: if ethernet { path.eth_prio() } else { path.sl() },
        global: path.grh(),
        gid: *path.rgid_rip(),
        source_index: path.src_addr_index(),
        traffic_class: if ethernet { path.dscp() << 2 | path.ecn() } else { path.tclass() },
        flow_label: path.flow_label(),
        hop_limit: path.hop_limit(),
        mac,
        udp_source_port: path.udp_sport(),
    }
}
