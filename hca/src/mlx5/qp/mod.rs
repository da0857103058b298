//! Queue pairs.

mod transition;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Mtu, Psn, QKey, Qpn};
pub(super) use transition::LOG_ACK_REQUEST_INTERVAL;
pub use transition::Transition;

use super::layout::segments::{OCTWORD, WQEBB};
use super::layout::{
    CreateQpIn, McgIn, NO_USER_INDEX, PM_STATE_MIGRATED, QpIn, Qpc, QueryQpIn, command, qp_state,
    rq_type, service_type,
};
use super::object::{Object, QueueMemory, log_ceiling};
use super::port::GroupMacs;
use super::queue::{ReceiveGeometry, SendGeometry};
use super::{Adapter, Cq, Pd, Srq};
use crate::attributes::{Access, QpAttributes, QpKind, QpState};
use crate::error::{at_most, during};
use crate::{Error, Result, lock};

/// What a queue pair is to be.
#[derive(Clone)]
pub struct QpConfig {
    /// Its transport service.
    pub kind: QpKind,
    /// The port that it uses.
    pub port: u8,
    /// Where its sends complete.
    pub send_cq: Arc<Cq>,
    /// Where its receives complete.
    pub receive_cq: Arc<Cq>,
    /// The size of its send queue, in blocks of 64 bytes. With none it has no such queue.
    pub send_blocks: u32,
    /// The size of its receive queue. With none it has no such queue.
    pub receive_entries: u32,
    /// The most pieces of memory that one receive fills.
    pub receive_segments: u32,
    /// The queue that it takes its receives from, instead of having its own.
    pub srq: Option<Arc<Srq>>,
    /// Whether its datagrams name QP1 as their source.
    pub sends_as_qp1: bool,
}

impl QpConfig {
    fn check(&self, adapter: &Arc<Adapter>) -> Result<()> {
        let (port, limits) = (adapter.ports.get(self.port)?, adapter.attributes());
        let mut owners = [self.send_cq.adapter(), self.receive_cq.adapter()]
            .into_iter()
            .chain(self.srq.as_ref().map(|srq| srq.pd().adapter()));
        if !owners.all(|owner| Arc::ptr_eq(owner, adapter)) {
            return Err(Error::invalid("one of its queues belongs to another device"));
        }
        match self.kind {
            QpKind::Smi => port.ensure_smi()?,
            QpKind::Unreliable if !limits.unreliable_connections => {
                return Err(Error::unsupported("the device has no unreliable connections"));
            }
            _ => {}
        }
        if self.sends_as_qp1 && !(self.kind == QpKind::Datagram && limits.sends_as_qp1) {
            return Err(Error::unsupported("it cannot send as QP1"));
        }
        if self.srq.is_some() && matches!(self.kind, QpKind::Smi | QpKind::Gsi) {
            return Err(Error::invalid("it cannot use a shared receive queue"));
        }
        at_most("the send queue's size in blocks", self.send_blocks, limits.max_queue_entries)?;
        at_most("the receive queue's size", self.receive_entries, limits.max_queue_entries)?;
        at_most(
            "the number of receive segments",
            self.receive_segments,
            limits.max_receive_segments,
        )
    }

    fn service_type(&self) -> u8 {
        match self.kind {
            QpKind::Reliable => service_type::RC,
            QpKind::Unreliable => service_type::UC,
            QpKind::Datagram => service_type::UD,
            QpKind::Smi => service_type::QP0,
            QpKind::Gsi => service_type::QP1,
        }
    }

    /// The fields that creation and every transition repeat.
    fn context(&self, pd: &Pd) -> Qpc {
        let mut context = Qpc::new();
        context.set_st(self.service_type()).set_pm_state(PM_STATE_MIGRATED).set_pd(pd.number());
        context.set_cqn_snd(self.send_cq.number()).set_cqn_rcv(self.receive_cq.number());
        *context.set_deth_sqpn(self.sends_as_qp1.into())
    }
}

/// The granted sizes. One piece of memory holds the receive queue and then the send queue.
#[derive(Clone, Copy)]
struct Sizes {
    receive_entries: u32,
    receive_stride: usize,
    send_blocks: u32,
}

impl Sizes {
    fn new(config: &QpConfig) -> Self {
        let round = |count: u32| if count == 0 { 0 } else { count.next_power_of_two() };
        let receive_stride = OCTWORD << log_ceiling(config.receive_segments);
        let receive_entries = match config.receive_entries {
            // The send queue after it must start on a block.
            count @ 1.. if config.srq.is_none() => {
                round(count.max((WQEBB / receive_stride) as u32))
            }
            _ => 0,
        };
        Self { receive_entries, receive_stride, send_blocks: round(config.send_blocks) }
    }

    fn receive_len(self) -> usize {
        self.receive_entries as usize * self.receive_stride
    }

    fn send_len(self) -> usize {
        self.send_blocks as usize * WQEBB
    }

    fn write(self, context: &mut Qpc, srq: Option<&Srq>) {
        context.set_no_sq(self.send_blocks == 0).set_log_sq_size(log_ceiling(self.send_blocks));
        match (srq, self.receive_entries) {
            (Some(srq), _) => context.set_rq_type(rq_type::SRQ).set_srqn_rmpn_xrqn(srq.number()),
            (None, 0) => context.set_rq_type(rq_type::ZERO_LENGTH),
            (None, entries) => context
                .set_rq_type(rq_type::REGULAR)
                .set_log_rq_size(log_ceiling(entries))
                .set_log_rq_stride((self.receive_stride / OCTWORD).ilog2() as u8),
        };
    }
}

/// A send queue and a receive queue. Any thread may change its state.
pub struct Qp {
    number: Qpn,
    sizes: Sizes,
    memory: QueueMemory,
    settings: Mutex<transition::Settings>,
    /// The groups that it is attached to. On Ethernet the port must also listen to their MACs.
    groups: Mutex<BTreeMap<Gid, Option<GroupMacs>>>,
    /// Before the objects that it names.
    _object: Object,
    config: QpConfig,
    pd: Arc<Pd>,
}

impl Adapter {
    /// Completes `request` with what all QPs have alike, and runs it.
    pub(super) fn create_qp(
        &self,
        request: &mut CreateQpIn,
        memory: &QueueMemory,
    ) -> Result<(Qpn, Object)> {
        let context = request.qpc_mut();
        context.set_uar_page(self.uar.number).set_dbr_addr(memory.record.iova().0);
        context.set_fre(true).set_rlky(true);
        context.set_ts_format(self.capabilities.qp_timestamp_format());
        if self.capabilities.general.cqe_version() == 1 {
            context.set_user_index(NO_USER_INDEX);
        }
        let number = memory.create(&self.firmware, command::CREATE_QP, request)?.qpn();
        let object = Object::new(&self.firmware, command::DESTROY_QP, QpIn::new().set_qpn(number));
        Ok((Qpn::new(number), object.keeping(memory.both())))
    }
}

impl Qp {
    /// Creates one in the state [`QpState::Reset`].
    pub fn new(pd: &Arc<Pd>, config: QpConfig) -> Result<Self> {
        during(format!("creating a queue pair ({})", config.kind), || {
            let adapter = pd.adapter();
            config.check(adapter)?;
            let sizes = Sizes::new(&config);
            let memory = QueueMemory::new(adapter.dma(), sizes.receive_len() + sizes.send_len())?;
            let mut context = config.context(pd);
            sizes.write(&mut context, config.srq.as_deref());
            let (number, _object) =
                adapter.create_qp(CreateQpIn::new().set_qpc(&context), &memory)?;
            let pd = pd.clone();
            let (settings, groups) = (Mutex::default(), Mutex::default());
            Ok(Self { number, sizes, memory, settings, groups, _object, config, pd })
        })
    }

    /// The number in its WQEs, CQEs and events. QP0 and QP1 have others on the wire.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.number
    }

    /// What it was created as.
    pub fn config(&self) -> &QpConfig {
        &self.config
    }

    /// Where its send queue lies, for as long as it lives. It has no blocks if none were asked for.
    pub fn send_geometry(&self) -> SendGeometry {
        let Sizes { send_blocks, .. } = self.sizes;
        self.pd.adapter().send_geometry(
            self.number,
            &self.memory,
            self.sizes.receive_len(),
            send_blocks,
        )
    }

    /// Where its own receive queue lies, for as long as it lives.
    pub fn receive_geometry(&self) -> Option<ReceiveGeometry> {
        let Sizes { receive_entries: entries, receive_stride: stride, .. } = self.sizes;
        (entries > 0).then(|| self.pd.adapter().receive_geometry(&self.memory, entries, stride))
    }

    /// Asks the device about it.
    pub fn query(&self) -> Result<QpAttributes> {
        let (adapter, request) = (self.pd.adapter(), *QueryQpIn::new().set_qpn(self.number.get()));
        let reply = adapter.firmware.run(command::QUERY_QP, &request);
        let context = *reply.map_err(|error| error.during(format_args!("querying {self}")))?.qpc();
        let (path, reliable) =
            (context.primary_address_path(), self.config.kind == QpKind::Reliable);
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, context.rre());
        access.set(Access::REMOTE_WRITE, context.rwe());
        access.set(Access::REMOTE_ATOMIC, context.rae());
        Ok(QpAttributes {
            state: match context.state() {
                qp_state::RST => QpState::Reset,
                qp_state::INIT => QpState::Init,
                qp_state::RTR => QpState::ReadyToReceive,
                qp_state::RTS => QpState::ReadyToSend,
                qp_state::SQER => QpState::SendError,
                _ => QpState::Error,
            },
            pkey_index: path.pkey_index(),
            qkey: QKey::new(context.q_key()),
            access,
            address: adapter.read_path(path),
            peer_qpn: Qpn::new(context.remote_qpn()),
            mtu: Mtu::from_code(context.mtu()),
            send_psn: Psn::new(context.next_send_psn()),
            receive_psn: Psn::new(context.next_rcv_psn()),
            ack_timeout: path.ack_timeout(),
            retries: context.retry_count(),
            rnr_retries: context.rnr_retry(),
            min_rnr_timer: context.min_rnr_nak(),
            initiator_depth: u8::from(reliable) << context.log_sra_max(),
            responder_resources: u8::from(reliable) << context.log_rra_max(),
        })
    }

    /// Lets it receive the datagrams of a multicast group. Doing so twice changes nothing.
    pub fn attach(&self, group: Gid) -> Result<()> {
        during(format_args!("attaching {self} to {group}"), || {
            let adapter = self.pd.adapter();
            let is_ethernet = adapter.capabilities.link_layer() == LinkLayer::Ethernet;
            let is_group =
                if is_ethernet { group.to_ip().is_multicast() } else { group.is_multicast() };
            if self.config.kind != QpKind::Datagram || !is_group {
                return Err(Error::invalid("that needs a UD queue pair and a multicast GID"));
            }
            let mut groups = lock(&self.groups);
            if groups.contains_key(&group) {
                return Ok(());
            }
            let listen = || GroupMacs::new(adapter, self.config.port, &[group_mac(group)]);
            let mac = is_ethernet.then(listen).transpose()?;
            adapter.firmware.run(command::ATTACH_TO_MCG, &self.membership(group))?;
            groups.insert(group, mac);
            Ok(())
        })
    }

    /// Undoes [`attach`](Self::attach).
    pub fn detach(&self, group: Gid) -> Result<()> {
        during(format_args!("detaching {self} from {group}"), || {
            let mut groups = lock(&self.groups);
            if !groups.contains_key(&group) {
                return Err(Error::invalid("it is not attached"));
            }
            self.pd.adapter().firmware.run(command::DETACH_FROM_MCG, &self.membership(group))?;
            groups.remove(&group);
            Ok(())
        })
    }

    fn membership(&self, group: Gid) -> McgIn {
        *McgIn::new().set_qpn(self.number.get()).set_multicast_gid(&group.0)
    }
}

/// Where Ethernet sends a group's packets, by RFC 1112 and RFC 2464.
fn group_mac(group: Gid) -> [u8; 6] {
    let [.., a, b, c, d] = group.0;
    match group.to_ip() {
        IpAddr::V4(_) => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        IpAddr::V6(_) => [0x33, 0x33, a, b, c, d],
    }
}

impl Drop for Qp {
    /// Prepares for DESTROY_QP, whose outcome is the one that counts.
    fn drop(&mut self) {
        let groups = Vec::from_iter(lock(&self.groups).keys().copied());
        groups.into_iter().for_each(|group| _ = self.detach(group));
        if self.state() != QpState::Reset {
            _ = self.modify(&Transition::Reset);
        }
    }
}

impl std::fmt::Display for Qp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "queue pair {} ({})", self.number, self.config.kind)
    }
}
