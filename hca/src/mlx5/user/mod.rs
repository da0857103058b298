//! Queues that another process keeps. For libmlx5, this is the part of Linux's mlx5_ib.
//!
//! Whatever that process says is checked here, since firmware must never refuse a command for it.

mod abi;
mod client;
mod queues;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ferrib_wire::internal::padded;
pub use queues::{MAX_USER_CQS, UserCq, UserQp};
use zerocopy::IntoBytes;

use super::layout::segments::{Cqe, OCTWORD, WQEBB};
use super::layout::{Cqc, NO_USER_INDEX, PlainIn, command};
use super::object::log_ceiling;
use super::qp::{Producer, Sizes};
use super::queue_memory::QueueMemory;
use super::srq::XrcMembership;
use super::uar::Uar;
use super::xrc::Placeholders;
pub use super::xrc::XrcDomain;
use super::{Adapter, Key, Qp, Srq};
use crate::attributes::{Address, QpKind};
use crate::error::{at_most, during};
use crate::provider::{self, QpConfig, UserAttributes, UserData, UserMemory};
use crate::{Error, Result, page_size};

/// libmlx5 gives each doorbell record so many bytes.
const CACHE_LINE: u32 = 64;
/// Linux states its limits for a send WQE of at most this size, which has two headers.
const USUAL_WQE_LEN: u16 = 512;
/// The library leaves room for any request's headers, so a WQE of one SGE may take so many WQEBBs.
const WQEBBS_PER_REQUEST: u32 = 4;
const PCI_REVISION: usize = 8;

/// What one program has of an adapter: a page of doorbells, and the right to create queues.
///
/// Clones share the page, and every queue keeps one.
#[derive(Clone)]
pub struct UserContext {
    uar: Arc<Uar>,
    /// Whether completions name their QP by an index of the library's choice.
    has_user_indices: bool,
    adapter: Arc<Adapter>,
}

impl UserContext {
    pub(super) fn new(
        adapter: &Arc<Adapter>,
        request: &[u8],
        response: &mut Vec<u8>,
    ) -> Result<Self> {
        let request: abi::ContextRequest = padded(request);
        // The library asks for it first, and then again without.
        if request.flags != 0 || request.comp_mask != 0 {
            return Err(Error::unsupported("DEVX is not offered"));
        }
        let general = &adapter.capabilities.general;
        let limits = adapter.attributes();
        let cqe_version = general.cqe_version().min(request.max_cqe_version);
        *response = abi::ContextResponse {
            qp_tab_size: limits.max_qps,
            // With no BlueFlame a doorbell is one store, so all QPs can share the page's first.
            bf_reg_size: 0,
            tot_bfregs: 2,
            cache_line_size: CACHE_LINE,
            max_sq_desc_sz: general.max_wqe_sz_sq(),
            max_rq_desc_sz: general.max_wqe_sz_rq(),
            max_send_wqebb: limits.max_queue_entries,
            max_recv_wr: limits.max_queue_entries,
            max_srq_recv_wr: limits.max_srq_entries + 1,
            num_ports: limits.ports.into(),
            response_length: size_of::<abi::ContextResponse>() as u32,
            cqe_version,
            cmds_supp_uhw: abi::ANSWERS_CREATE_AH,
            ..Default::default()
        }
        .as_bytes()
        .to_vec();
        Self::with_uar(adapter, cqe_version == 1)
    }

    pub(super) fn with_uar(adapter: &Arc<Adapter>, has_user_indices: bool) -> Result<Self> {
        let uar = Uar::new(&adapter.firmware, &adapter.capabilities);
        let uar = Arc::new(uar.map_err(|error| error.during("allocating a page of doorbells"))?);
        Ok(Self { uar, has_user_indices, adapter: adapter.clone() })
    }

    /// Asks the adapter.
    pub fn attributes(&self) -> Result<UserAttributes> {
        let Adapter { firmware, capabilities, .. } = &*self.adapter;
        let board = firmware.run(command::QUERY_ADAPTER, &PlainIn::new())?;
        let mut revision = [0];
        firmware.function.bus.read_config(PCI_REVISION, &mut revision).map_err(Error::system)?;
        let wqe_len = capabilities.general.max_wqe_sz_sq().min(USUAL_WQE_LEN);
        Ok(UserAttributes {
            vendor_oui: board.query_adapter_struct().ieee_vendor_id(),
            revision: revision[0],
            max_requests: self.adapter.attributes().max_queue_entries / WQEBBS_PER_REQUEST,
            max_send_sges: (u32::from(wqe_len) / OCTWORD as u32).saturating_sub(2),
            max_group_members: capabilities.general.max_qp_mcg(),
            has_xrc: capabilities.general.xrc(),
            has_windows: capabilities.general.imaicl(),
            has_migration: capabilities.general.apm(),
        })
    }

    /// Whether the library means its doorbells when it maps the device file at `offset`.
    pub fn is_doorbell_page(&self, offset: u64) -> bool {
        abi::UAR_PAGES.iter().any(|page| page * page_size() as u64 == offset)
    }

    /// The file and the offset of the doorbells. Without them, each queue's must be relayed.
    pub fn doorbell_page(&self) -> Option<(BorrowedFd<'_>, u64)> {
        let files = self.adapter.firmware.function.bus.files()?;
        Some((files.device, files.bar + self.uar.offset as u64))
    }

    /// What the library is told of a new protection domain.
    pub fn describe_pd(&self, pd: &dyn provider::Pd) -> Vec<u8> {
        pd.number().to_ne_bytes().to_vec()
    }

    /// What it is told of a new address handle.
    pub fn describe_address(&self, address: &Address) -> Vec<u8> {
        let dmac = address.mac.map_or([0; 6], |mac| mac.0);
        let response_length = std::mem::offset_of!(abi::AhResponse, reserved) as u32;
        abi::AhResponse { response_length, dmac, reserved: [0; 6] }.as_bytes().to_vec()
    }

    /// A CQ for at least `completions`.
    pub fn create_cq(
        &self,
        completions: u32,
        ignores_overrun: bool,
        data: UserData,
    ) -> Result<UserCq> {
        during("creating a completion queue", || {
            let request: abi::CqRequest = padded(data.request);
            at_most("its size", completions, self.adapter.attributes().max_cq_entries)?;
            if request.cqe_comp_en != 0 || request.flags != 0 {
                return Err(Error::unsupported("compressed and padded CQEs are not offered"));
            }
            let stride = request.cqe_size as usize;
            if ![1, 2].map(|cqes| cqes * size_of::<Cqe>()).contains(&stride) {
                return Err(Error::invalid("a CQE has 64 or 128 bytes"));
            }
            let log_entries = log_ceiling(completions + 1);
            let len = (stride << log_entries).next_multiple_of(page_size());
            let memory = queue_memory(data.memory, request.buf_addr, len, request.db_addr)?;
            let mut context = Cqc::new();
            context.set_log_cq_size(log_entries).set_cqe_sz((stride > size_of::<Cqe>()).into());
            context.set_oi(ignores_overrun);
            let cq = UserCq::create(self, context, memory)?;
            *data.response = cq.cq().number().to_ne_bytes().to_vec();
            Ok(cq)
        })
    }

    /// Moves `cq` to a ring for at least `completions`. The old one stays if it is too full.
    pub fn resize_cq(&self, cq: &UserCq, completions: u32, data: UserData) -> Result<()> {
        during("resizing a completion queue", || {
            let request: abi::ResizeRequest = padded(data.request);
            if !self.adapter.capabilities.general.cq_resize() {
                return Err(Error::unsupported("the device cannot do that"));
            }
            at_most("its size", completions, self.adapter.attributes().max_cq_entries)?;
            let is_aligned = request.buf_addr.is_multiple_of(page_size() as u64);
            let keeps_stride = usize::from(request.cqe_size) == cq.stride;
            if completions == 0 || request.reserved != [0; 6] || !keeps_stride || !is_aligned {
                return Err(Error::invalid("the new ring is empty, misaligned or of other CQEs"));
            }
            let log_entries = log_ceiling(completions + 1);
            if cq.capacity() + 1 == 1 << log_entries {
                return Ok(());
            }
            let len = (cq.stride << log_entries).next_multiple_of(page_size());
            let mut context = Cqc::new();
            context.set_log_cq_size(log_entries).set_cqe_sz((cq.stride > size_of::<Cqe>()).into());
            cq.cq.resize(&context, data.memory.share(request.buf_addr, len)?)
        })
    }

    /// A memory window. One of type 2 `is_invalidated` by requests, and one of type 1 only bound anew.
    pub fn create_window(
        &self,
        pd: &Arc<dyn provider::Pd>,
        is_invalidated: bool,
    ) -> Result<Box<dyn provider::Key>> {
        Ok(Box::new(Key::window(&self.adapter.own_pd(pd)?, is_invalidated)?))
    }

    /// An XRC domain, which every context on the adapter may use.
    pub fn create_xrc_domain(&self) -> Result<Arc<XrcDomain>> {
        XrcDomain::new(&self.adapter)
    }

    /// An SRQ whose ring has the next power of two above `receives` entries.
    ///
    /// One of `xrc` is in that domain, and its receives complete on that CQ.
    pub fn create_srq(
        &self,
        pd: &Arc<dyn provider::Pd>,
        (receives, max_sges): (u32, u32),
        xrc: Option<(&Arc<XrcDomain>, &UserCq)>,
        data: UserData,
    ) -> Result<Arc<dyn provider::Srq>> {
        let request: abi::SrqRequest = padded(data.request);
        let index = self.index(request.uidx);
        let xrc = xrc.map(|(domain, cq)| XrcMembership {
            domain: domain.clone(),
            cq: cq.cq.clone(),
            index,
        });
        let needs_index = xrc.is_some();
        let srq = Srq::with_memory(&self.adapter.own_pd(pd)?, receives, max_sges, xrc, |len| {
            if request.flags != 0 {
                return Err(Error::unsupported("WQE signatures are not offered"));
            }
            if needs_index {
                at_most("its index", index, NO_USER_INDEX)?;
            }
            queue_memory(data.memory, request.buf_addr, len, request.db_addr)
        })?;
        *data.response = srq.number.to_ne_bytes().to_vec();
        Ok(srq)
    }

    /// The number by which completions name a queue to which the library has given `index`.
    fn index(&self, index: u32) -> u32 {
        if self.has_user_indices { index } else { NO_USER_INDEX }
    }

    /// An XRC target in the state RESET. It has no queue of its own.
    pub fn create_xrc_target(&self, domain: &Arc<XrcDomain>, port: u8) -> Result<UserQp> {
        let placeholders = Placeholders::of(&self.adapter)?;
        let config = QpConfig {
            kind: QpKind::XrcTarget,
            port,
            send_cq: placeholders.cq.clone(),
            receive_cq: placeholders.cq.clone(),
            send_depth: 0,
            receive_depth: 0,
            max_sges: 0,
            max_inline: 0,
            inline_receives: false,
            srq: None,
            sends_as_qp1: false,
        };
        let producer = Producer::User { uar: 0, index: NO_USER_INDEX, blocks_own_multicast: false };
        let queues = placeholders.for_target(domain);
        let qp = Qp::with_memory(&placeholders.pd, &config, queues, producer, || {
            let len = QueueMemory::RECORD_LEN;
            let record = Arc::new(self.adapter.dma().alloc(len, len)?);
            let sizes = Sizes { receive_entries: 0, receive_stride: OCTWORD, send_wqebbs: 0 };
            Ok((sizes, QueueMemory { ring: Arc::new(record.part(0, 0)), record }))
        })?;
        Ok(UserQp::new(qp, self.clone()))
    }

    /// A QP in the state RESET. The library has chosen its sizes, so those in `config` are ignored.
    pub fn create_qp(
        &self,
        pd: &Arc<dyn provider::Pd>,
        config: &QpConfig,
        blocks_own_multicast: bool,
        data: UserData,
    ) -> Result<UserQp> {
        let adapter = &self.adapter;
        let request: abi::QpRequest = padded(data.request);
        let index = self.index(request.uidx);
        let producer = Producer::User { uar: self.uar.number, index, blocks_own_multicast };
        let queues = match config.kind {
            QpKind::XrcInitiator => {
                Placeholders::of(adapter)?.for_initiator(adapter.own_cq(&config.send_cq)?)
            }
            _ => adapter.own_queues(config)?,
        };
        let has_srq = queues.srq.is_some();
        let inline_receives = request.flags & abi::SCATTER_TO_CQE != 0 && !config.kind.is_xrc();
        let config = &QpConfig { inline_receives, ..config.clone() };
        let qp = Qp::with_memory(&adapter.own_pd(pd)?, config, queues, producer, || {
            at_most("its index", index, NO_USER_INDEX)?;
            let can_block = adapter.capabilities.general.block_lb_mc();
            let offered = abi::SCATTER_TO_CQE | abi::ALLOW_SCATTER_TO_CQE;
            if request.flags & !offered != 0 || (blocks_own_multicast && !can_block) {
                return Err(Error::unsupported("one of its flags is not offered"));
            }
            let sizes = self.sizes(&request, has_srq)?;
            let len = sizes.ring_len().next_multiple_of(page_size());
            Ok((sizes, queue_memory(data.memory, request.buf_addr, len, request.db_addr)?))
        })?;
        // The response starts with the index of the QP's doorbell register.
        *data.response = 0_u32.to_ne_bytes().to_vec();
        Ok(UserQp::new(qp, self.clone()))
    }

    fn sizes(&self, request: &abi::QpRequest, has_srq: bool) -> Result<Sizes> {
        let limits = self.adapter.attributes();
        let receive_entries = if has_srq { 0 } else { request.rq_wqe_count };
        for count in [receive_entries, request.sq_wqe_count] {
            at_most("the size of a queue", count, limits.max_queue_entries)?;
            if count != 0 && !count.is_power_of_two() {
                return Err(Error::invalid("the size of a queue is no power of two"));
            }
        }
        let receive_stride = 1 << request.rq_wqe_shift.min(16);
        let sizes = Sizes { receive_entries, receive_stride, send_wqebbs: request.sq_wqe_count };
        let strides = OCTWORD..=limits.max_receive_segments as usize * OCTWORD;
        if receive_entries > 0
            && (!strides.contains(&receive_stride) || sizes.receive_len() < WQEBB)
        {
            return Err(Error::invalid("its receive WQEs are too short or too long"));
        }
        Ok(sizes)
    }
}

/// The ring of `len` bytes at `ring`, and the doorbell record at `record`, which is cleared.
fn queue_memory(
    memory: &mut dyn UserMemory,
    ring: u64,
    len: usize,
    record: u64,
) -> Result<QueueMemory> {
    let page = page_size();
    let offset = record as usize % page;
    if !offset.is_multiple_of(QueueMemory::RECORD_LEN) || !ring.is_multiple_of(page as u64) {
        return Err(Error::invalid("its ring or its doorbell record is misaligned"));
    }
    let records = memory.share(record - offset as u64, page)?;
    let record = Arc::new(records.part(offset, QueueMemory::RECORD_LEN));
    // The library has done so, but perhaps while another thread was having the page replaced.
    record.write(0, &[0; QueueMemory::RECORD_LEN]);
    let ring = match len {
        0 => Arc::new(records.part(0, 0)),
        // The library pads every ring to whole pages but an SRQ's, whose page may hold anything.
        _ if len < page => memory.pin(ring, len)?,
        _ => memory.share(ring, len)?,
    };
    Ok(QueueMemory { ring, record })
}
