//! An open adapter.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ferrib_wire::Qpn;
use ferrib_wire::mad::{Text, Timeout};
use ferrib_wire::packet::LinkLayer;

use super::events::Events;
use super::firmware::{Capabilities, Firmware};
use super::function::Function;
use super::layout::segments::{OCTWORD, TERMINATOR_KEY};
use super::layout::{PlainIn, command, init_segment};
use super::object::limit;
use super::port::Ports;
use super::queue::{ReceiveGeometry, Registers, SendGeometry};
use super::queue_memory::QueueMemory;
use super::uar::{QueueUars, Uar};
use super::xrc::Placeholders;
use super::{Product, health};
use crate::attributes::DeviceAttributes;
use crate::bus::Bus;
use crate::dma::Dma;
use crate::error::during;
use crate::{Error, Result};
use ferrib_runtime::Runtime;

/// A WQE's index has 16 bits, and a full ring must differ from an empty one.
const MOST_QUEUE_ENTRIES: u32 = 1 << 15;

/// A running ConnectX function. Every object keeps it open, and the last to go tears it down.
pub struct Adapter {
    attributes: DeviceAttributes,
    pub(super) capabilities: Capabilities,
    /// The key that ends a short scatter list.
    pub(super) terminator: u32,
    /// How many CQs other processes have.
    pub(super) user_cqs: AtomicU32,
    pub(super) xrc_placeholders: Mutex<Weak<Placeholders>>,
    key_tag: AtomicU8,
    // From here on, in the order of teardown.
    pub(super) ports: Ports,
    pub(super) events: Events,
    pub(super) queue_uars: QueueUars,
    /// The page of the event queues, and of the raw send queue.
    pub(super) uar: Arc<Uar>,
    pub(super) firmware: Arc<Firmware>,
}

impl Adapter {
    /// Brings up a function that has just been reset, and its links.
    pub fn open(bus: Arc<dyn Bus>, runtime: Runtime) -> Result<Arc<Self>> {
        during(format!("opening {}", bus.name()), || {
            let function = during("enabling its PCI function", || Function::enable(bus, runtime))?;
            let (firmware, capabilities) = Firmware::boot(function)?;
            let firmware = Arc::new(firmware);
            let board = firmware.run(command::QUERY_ADAPTER, &PlainIn::new())?;
            let uar = Arc::new(Uar::new(&firmware, &capabilities)?);
            let events = Events::new(&firmware, &capabilities, &uar)?;
            let terminator = find_terminator(&firmware, &capabilities)?;
            let ports = Ports::open(&firmware, &capabilities)?;
            let board_id = Text::<16>::new(board.query_adapter_struct().vsd_contd_psid());
            let attributes = describe(&firmware, &capabilities, &ports, board_id.to_string());
            // A register that reads as all ones gives no error by itself.
            during("checking its health", || health::check(&firmware.function, None))?;
            let key_tag = AtomicU8::new(1);
            Ok(Arc::new(Self {
                attributes,
                capabilities,
                terminator,
                user_cqs: 0.into(),
                xrc_placeholders: Mutex::default(),
                key_tag,
                ports,
                events,
                queue_uars: QueueUars::default(),
                uar,
                firmware,
            }))
        })
    }

    /// What the user calls it.
    pub fn name(&self) -> &str {
        self.firmware.function.bus.name()
    }

    /// What it is, and its limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    /// The runtime that it waits on.
    pub fn runtime(&self) -> &Runtime {
        &self.firmware.function.runtime
    }

    /// The source of memory that it can reach.
    pub fn dma(&self) -> &Dma {
        &self.firmware.function.dma
    }

    /// Its free-running clock, which is read a half at a time.
    pub fn ticks(&self) -> Result<u64> {
        during("reading the device's clock", || {
            if self.attributes.clock_khz == 0 {
                return Err(Error::unsupported("it states no frequency for one"));
            }
            let function = &self.firmware.function;
            let read = |offset| u64::from(u32::from_be_bytes(function.bus.read32(offset)));
            let before = read(init_segment::TIMER_HIGH);
            let mut low = read(init_segment::TIMER_LOW);
            let high = read(init_segment::TIMER_HIGH);
            if high != before {
                low = read(init_segment::TIMER_LOW);
            }
            health::ensure_present(function)?;
            Ok(high << 32 | low)
        })
    }

    /// Its doorbells.
    pub fn registers(&self) -> Registers {
        Registers::new(self.firmware.function.bus.clone())
    }

    /// The send queue of `wqebbs` that starts at `offset` in `memory`, and is rung in `uar`.
    pub(super) fn send_geometry(
        &self,
        uar: &Uar,
        qpn: Qpn,
        memory: &QueueMemory,
        offset: usize,
        wqebbs: u32,
    ) -> SendGeometry {
        memory.send_geometry(&self.capabilities, uar.offset, qpn, offset, wqebbs)
    }

    /// The receive queue at the start of `memory`.
    pub(super) fn receive_geometry(
        &self,
        memory: &QueueMemory,
        entries: u32,
        stride: usize,
    ) -> ReceiveGeometry {
        memory.receive_geometry(self.terminator, entries, stride)
    }

    /// Varies the tags of new keys, since the firmware soon reuses a dead key's index.
    pub(super) fn next_key_tag(&self) -> u8 {
        self.key_tag.fetch_add(1, Ordering::Relaxed)
    }

    /// Fails with the cause if it has stopped working. Its DMA was stopped first.
    pub fn check(&self) -> Result<()> {
        self.firmware.function.ensure_working()
    }

    /// Gives the adapter up because it makes no sense.
    pub fn fail(&self, cause: impl std::fmt::Display) -> Error {
        self.firmware.function.fail(cause)
    }
}

fn find_terminator(firmware: &Firmware, capabilities: &Capabilities) -> Result<u32> {
    if !capabilities.general.terminate_scatter_list_mkey() {
        return Ok(TERMINATOR_KEY);
    }
    Ok(firmware
        .run(command::QUERY_SPECIAL_CONTEXTS, &PlainIn::new())?
        .terminate_scatter_list_mkey())
}

fn describe(
    firmware: &Firmware,
    capabilities: &Capabilities,
    ports: &Ports,
    board_id: String,
) -> DeviceAttributes {
    let general = &capabilities.general;
    let product = firmware.function.product;
    let depth = |logarithm: u8| 1 << logarithm.min(7);
    let is_infiniband = capabilities.link_layer() == LinkLayer::InfiniBand;
    DeviceAttributes {
        model: product.name,
        vendor_id: Product::VENDOR_ID,
        device_id: product.device_id,
        virtual_function: product.virtual_function,
        firmware_version: firmware.version(),
        board_id,
        node_guid: ports.identity.node_guid,
        system_guid: ports.identity.system_guid,
        ports: ports.count(),
        max_pds: limit(general.log_max_pd()),
        max_keys: limit(general.log_max_mkey()),
        max_cqs: limit(general.log_max_cq()),
        max_cq_entries: limit(general.log_max_cq_sz().min(22)) - 1,
        max_qps: limit(general.log_max_qp()),
        max_queue_entries: limit(general.log_max_qp_sz()).min(MOST_QUEUE_ENTRIES),
        max_receive_segments: u32::from(general.max_wqe_sz_rq()) / OCTWORD as u32,
        max_srqs: limit(general.log_max_rmp()),
        max_srq_entries: limit(general.log_max_srq_sz()).min(MOST_QUEUE_ENTRIES) - 1,
        max_multicast_groups: limit(general.log_max_mcg()),
        max_message_len: limit(general.log_max_msg()),
        max_initiator_depth: depth(general.log_max_ra_req_qp()),
        max_responder_resources: depth(general.log_max_ra_res_qp()),
        ack_delay: Timeout::new(general.local_ca_ack_delay()),
        unreliable_connections: general.uc(),
        atomics: capabilities.atomic_mode().is_some(),
        fast_registration: !general.umr_modify_entity_size_disabled(),
        cq_moderation: general.cq_moderation(),
        // Other formats do not count this clock's ticks.
        clock_khz: match capabilities.qp_timestamp_format() {
            super::layout::timestamp_format::FREE_RUNNING => general.device_frequency_khz(),
            _ => 0,
        },
        sends_as_qp1: is_infiniband && general.set_deth_sqpn(),
        // Only RoCE has a capability for it, and an Ethernet port of ours always has RoCE enabled.
        forced_loopback: is_infiniband || capabilities.roce.fl_rc_qp_when_roce_enabled(),
    }
}
