//! Queue pairs.

mod modify;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Mtu, Psn, QKey, Qpn};
pub(super) use modify::LOG_ACK_REQUEST_INTERVAL;

use super::firmware::Capabilities;
use super::layout::segments::{OCTWORD, WQEBB};
use super::layout::{
    CreateQpIn, McgIn, NO_USER_INDEX, QpIn, Qpc, QueryQpIn, command, migration_state, qp_state,
    rq_type, service_type,
};
use super::object::{Object, log_ceiling};
use super::port::GroupMacs;
use super::queue::{ReceiveRing, SendRing, wqebbs_per_request};
use super::queue_memory::QueueMemory;
use super::xrc::{Placeholders, XrcDomain};
use super::{Adapter, Cq, Pd, Srq};
use crate::attributes::{Access, DeviceAttributes, QpAttributes, QpKind, QpState};
use crate::error::{at_most, during};
use crate::provider::{self, Migration, Qp as _, QpChange, QpConfig};
use crate::{Error, Result, lock};

/// The queues that a QP names, as the driver knows them.
pub struct Queues {
    pub send_cq: Arc<Cq>,
    pub receive_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub(super) xrc: Option<(Arc<XrcDomain>, Arc<Placeholders>)>,
}

fn check(config: &QpConfig, queues: &Queues, adapter: &Adapter) -> Result<()> {
    let port = adapter.ports.get(config.port)?;
    let limits = adapter.attributes();
    match config.kind {
        QpKind::Smi => port.ensure_smi()?,
        QpKind::Unreliable if !limits.unreliable_connections => {
            return Err(Error::unsupported("the device has no unreliable connections"));
        }
        kind if kind.is_xrc() && queues.xrc.is_none() => {
            return Err(Error::unsupported("XRC is only for rdma-core's programs"));
        }
        _ => {}
    }
    if config.sends_as_qp1 && !(config.kind == QpKind::Datagram && limits.sends_as_qp1) {
        return Err(Error::unsupported("it cannot send as QP1"));
    }
    if config.srq.is_some() && matches!(config.kind, QpKind::Smi | QpKind::Gsi) {
        return Err(Error::invalid("it cannot use a shared receive queue"));
    }
    Ok(())
}

/// The fields that creation and every transition repeat.
fn common_context(config: &QpConfig, pd: &Pd, queues: &Queues) -> Qpc {
    let mut context = Qpc::new();
    context.set_st(match config.kind {
        QpKind::Reliable => service_type::RC,
        QpKind::Unreliable => service_type::UC,
        QpKind::Datagram => service_type::UD,
        QpKind::Smi => service_type::QP0,
        QpKind::Gsi => service_type::QP1,
        QpKind::XrcInitiator | QpKind::XrcTarget => service_type::XRC,
    });
    context.set_pm_state(migration_state::MIGRATED).set_pd(pd.number);
    context.set_cqn_snd(queues.send_cq.number).set_cqn_rcv(queues.receive_cq.number);
    *context.set_deth_sqpn(config.sends_as_qp1.into())
}

/// The granted sizes. One piece of memory holds the receive queue and then the send queue.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub receive_entries: u32,
    pub receive_stride: usize,
    pub send_wqebbs: u32,
}

impl Sizes {
    pub(super) fn new(
        config: &QpConfig,
        limits: &DeviceAttributes,
        capabilities: &Capabilities,
    ) -> Result<Self> {
        let max_wqe_len = capabilities.general.max_wqe_sz_sq().into();
        let wqebbs_per_request = wqebbs_per_request(config, max_wqe_len)?;
        let max_send_depth = limits.max_queue_entries / wqebbs_per_request;
        at_most("the send depth", config.send_depth, max_send_depth)?;
        at_most("the receive queue's size", config.receive_depth, limits.max_queue_entries)?;
        at_most("the number of receive segments", config.max_sges, limits.max_receive_segments)?;

        let round = |count: u32| if count == 0 { 0 } else { count.next_power_of_two() };
        let receive_stride = OCTWORD << log_ceiling(config.max_sges);
        let receive_entries = match config.receive_depth {
            // The send queue after it must start on a WQEBB.
            count @ 1.. if config.srq.is_none() => {
                round(count.max((WQEBB / receive_stride) as u32))
            }
            _ => 0,
        };
        let send_wqebbs = round(config.send_depth * wqebbs_per_request);
        Ok(Self { receive_entries, receive_stride, send_wqebbs })
    }

    pub fn receive_len(self) -> usize {
        self.receive_entries as usize * self.receive_stride
    }

    pub fn ring_len(self) -> usize {
        self.receive_len() + self.send_wqebbs as usize * WQEBB
    }

    fn write(self, context: &mut Qpc, srq: Option<&Srq>) {
        context.set_no_sq(self.send_wqebbs == 0).set_log_sq_size(log_ceiling(self.send_wqebbs));
        match (srq, self.receive_entries) {
            (Some(srq), _) => context.set_rq_type(rq_type::SRQ).set_srqn_rmpn_xrqn(srq.number),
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
    kind: QpKind,
    port: u8,
    /// See [`common_context`].
    context: Qpc,
    /// Whether this driver posts to it, and not another process.
    is_privileged: bool,
    pub sizes: Sizes,
    pub memory: QueueMemory,
    settings: Mutex<modify::Settings>,
    /// The groups that it is attached to. On Ethernet the port must also listen to their MACs.
    groups: Mutex<BTreeMap<Gid, Option<GroupMacs>>>,
    /// Before the objects that it names.
    _object: Object,
    queues: Queues,
    pd: Arc<Pd>,
}

/// Who posts to a QP.
#[derive(Clone, Copy)]
pub enum Producer {
    /// This driver, which may also bind keys on it.
    Driver { uar: u32 },
    /// A client, which may too, and has its own UAR. It gets no key to all memory.
    Client { uar: u32 },
    /// libmlx5 in another process, with its own UAR and its own number for the QP in completions.
    User { uar: u32, index: u32, blocks_own_multicast: bool },
}

impl Adapter {
    /// Completes `request` with what all QPs have alike, and runs it.
    pub(super) fn create_qp(
        &self,
        request: &mut CreateQpIn,
        memory: &QueueMemory,
        producer: Producer,
    ) -> Result<(Qpn, Object)> {
        let context = request.qpc_mut();
        context.set_dbr_addr(memory.record.iova().0);
        context.set_ts_format(self.capabilities.qp_timestamp_format());
        let index = match producer {
            Producer::Driver { uar } => {
                context.set_uar_page(uar).set_fre(true).set_rlky(true);
                NO_USER_INDEX
            }
            Producer::Client { uar } => {
                context.set_uar_page(uar).set_fre(true);
                NO_USER_INDEX
            }
            Producer::User { uar, index, blocks_own_multicast } => {
                context.set_uar_page(uar).set_block_lb_mc(blocks_own_multicast);
                index
            }
        };
        if self.capabilities.general.cqe_version() == 1 {
            context.set_user_index(index);
        }
        let number = memory.create(&self.firmware, command::CREATE_QP, request)?.qpn();
        let object = Object::new(&self.firmware, command::DESTROY_QP, QpIn::new().set_qpn(number));
        Ok((Qpn::new(number), object.keeping(memory.both())))
    }
}

impl Qp {
    pub fn new(pd: &Arc<Pd>, config: &QpConfig, queues: Queues) -> Result<Self> {
        let producer = Producer::Driver { uar: queues.send_cq.uar.number };
        Self::with_memory(pd, config, queues, producer, || {
            let adapter = pd.adapter();
            let sizes = Sizes::new(config, adapter.attributes(), &adapter.capabilities)?;
            Ok((sizes, QueueMemory::new(adapter.dma(), sizes.ring_len())?))
        })
    }

    /// A QP on the rings that `rings` gives, whatever depths `config` asks for.
    pub fn with_memory(
        pd: &Arc<Pd>,
        config: &QpConfig,
        queues: Queues,
        producer: Producer,
        rings: impl FnOnce() -> Result<(Sizes, QueueMemory)>,
    ) -> Result<Self> {
        during(format!("creating a queue pair ({})", config.kind), || {
            let adapter = pd.adapter();
            check(config, &queues, adapter)?;
            let (sizes, memory) = rings()?;
            let context = common_context(config, pd, &queues);
            let mut request = CreateQpIn::new();
            sizes.write(request.set_qpc(&context).qpc_mut(), queues.srq.as_deref());
            if let Some((domain, _)) = &queues.xrc {
                request.qpc_mut().set_xrcd(domain.number);
            }
            let may_scatter = adapter.capabilities.general.sctr_data_cqe();
            if may_scatter && config.inline_receives && config.kind.is_connected() {
                request.qpc_mut().set_cs_res(queues.receive_cq.receive_scatter);
            }
            let (number, _object) = adapter.create_qp(&mut request, &memory, producer)?;
            Ok(Self {
                number,
                kind: config.kind,
                port: config.port,
                context,
                is_privileged: matches!(producer, Producer::Driver { .. }),
                sizes,
                memory,
                settings: Mutex::default(),
                groups: Mutex::default(),
                _object,
                queues,
                pd: pd.clone(),
            })
        })
    }

    fn query_context(&self) -> Result<Qpc> {
        let request = *QueryQpIn::new().set_qpn(self.number.get());
        let reply = self.pd.adapter().firmware.run(command::QUERY_QP, &request);
        Ok(*reply.map_err(|error| error.during(format_args!("querying {self}")))?.qpc())
    }

    fn membership(&self, group: Gid) -> McgIn {
        *McgIn::new().set_qpn(self.number.get()).set_multicast_gid(&group.0)
    }
}

impl provider::Qp for Qp {
    fn number(&self) -> Qpn {
        self.number
    }

    fn kind(&self) -> QpKind {
        self.kind
    }

    fn state(&self) -> QpState {
        lock(&self.settings).state
    }

    fn modify(&self, change: &QpChange) -> Result<()> {
        self.apply(change, &Migration::default())
    }

    unsafe fn send_ring(&self) -> Option<SendRing> {
        let adapter = self.pd.adapter();
        let offset = self.sizes.receive_len();
        let wqebbs @ 1.. = self.sizes.send_wqebbs else { return None };
        let geometry = adapter.send_geometry(
            &self.queues.send_cq.uar,
            self.number,
            &self.memory,
            offset,
            wqebbs,
        );
        // SAFETY: this is the QP's geometry, and the caller keeps the QP for its one producer.
        Some(unsafe { SendRing::new(geometry, adapter.registers()) })
    }

    unsafe fn receive_ring(&self) -> Option<ReceiveRing> {
        let entries @ 1.. = self.sizes.receive_entries else { return None };
        let stride = self.sizes.receive_stride;
        let geometry = self.pd.adapter().receive_geometry(&self.memory, entries, stride);
        // SAFETY: this is the QP's geometry, and the caller keeps the QP for its one producer.
        Some(unsafe { ReceiveRing::new(geometry) })
    }

    fn query(&self) -> Result<QpAttributes> {
        let adapter = self.pd.adapter();
        let context = self.query_context()?;
        let path = context.primary_address_path();
        let reliable = self.kind == QpKind::Reliable || self.kind.is_xrc();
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
            address: adapter.capabilities.read_path(path),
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

    fn attach(&self, group: Gid) -> Result<()> {
        during(format_args!("attaching {self} to {group}"), || {
            let adapter = self.pd.adapter();
            let is_ethernet = adapter.capabilities.link_layer() == LinkLayer::Ethernet;
            let is_group =
                if is_ethernet { group.to_ip().is_multicast() } else { group.is_multicast() };
            if self.kind != QpKind::Datagram || !is_group {
                return Err(Error::invalid("that needs a UD queue pair and a multicast GID"));
            }
            let mut groups = lock(&self.groups);
            if groups.contains_key(&group) {
                return Ok(());
            }
            let listen = || GroupMacs::new(adapter, self.port, &[group_mac(group)]);
            let mac = is_ethernet.then(listen).transpose()?;
            adapter.firmware.run(command::ATTACH_TO_MCG, &self.membership(group))?;
            groups.insert(group, mac);
            Ok(())
        })
    }

    fn detach(&self, group: Gid) -> Result<()> {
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
            _ = self.modify(&QpChange::to(QpState::Reset));
        }
    }
}

impl std::fmt::Display for Qp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "queue pair {} ({})", self.number, self.kind)
    }
}
