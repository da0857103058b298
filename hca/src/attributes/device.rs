//! What a device and its ports are.

use ferrib_wire::mad::smp::{Capabilities, PhysicalState, PortState};
use ferrib_wire::mad::{Rate, Timeout};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Guid, Lid, Mac, Mtu};

/// A device's identity and limits: `ibv_device_attr` in libibverbs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// The product, such as "ConnectX-5".
    pub model: &'static str,
    /// The PCI vendor ID.
    pub vendor_id: u16,
    /// The PCI device ID.
    pub device_id: u16,
    /// Whether this is an SR-IOV virtual function.
    pub virtual_function: bool,
    /// The firmware's version, such as "16.35.3006".
    pub firmware_version: String,
    /// The board's PSID, which says what firmware fits it.
    pub board_id: String,
    /// The node's GUID.
    pub node_guid: Guid,
    /// The GUID that all nodes of one system share.
    pub system_guid: Guid,
    /// The number of ports. They are numbered from 1.
    pub ports: u8,
    /// How many protection domains there can be.
    pub max_pds: u32,
    /// How many memory keys there can be.
    pub max_keys: u32,
    /// How many completion queues there can be.
    pub max_cqs: u32,
    /// How many completions one of them can hold.
    pub max_cq_entries: u32,
    /// How many queue pairs there can be.
    pub max_qps: u32,
    /// How many of the smallest work requests a send or receive queue can hold.
    pub max_queue_entries: u32,
    /// How many pieces of memory a receive can fill.
    pub max_receive_segments: u32,
    /// How many shared receive queues there can be.
    pub max_srqs: u32,
    /// How many receives one of them can hold.
    pub max_srq_entries: u32,
    /// How many multicast groups can have queue pairs attached.
    pub max_multicast_groups: u32,
    /// The length of the longest message, in bytes.
    pub max_message_len: u32,
    /// How many RDMA reads and atomics a queue pair can have outstanding.
    pub max_initiator_depth: u8,
    /// How many of them it can serve at once.
    pub max_responder_resources: u8,
    /// The longest that the device takes to acknowledge a packet.
    pub ack_delay: Timeout,
    /// Whether it has unreliable connections.
    pub unreliable_connections: bool,
    /// Whether it has compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Whether a key can be bound to memory by a work request.
    pub fast_registration: bool,
    /// Whether a completion queue's events can be put off.
    pub cq_moderation: bool,
    /// The frequency of the clock that stamps completions, in kHz, or 0 if it has none.
    pub clock_khz: u32,
    /// Whether datagram queue pairs send for QP1, one for each partition. QP1 then only receives.
    #[doc(hidden)]
    pub sends_as_qp1: bool,
    /// Whether two of its RC queue pairs can be connected without a link.
    #[doc(hidden)]
    pub forced_loopback: bool,
}

/// A port at one moment: `ibv_port_attr` in libibverbs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttributes {
    /// Its number, from 1.
    pub number: u8,
    /// What its cable carries.
    pub link_layer: LinkLayer,
    /// Its GUID.
    pub guid: Guid,
    /// Its logical state. Only an active port carries data.
    pub state: PortState,
    /// The state of its link.
    pub physical_state: PhysicalState,
    /// The speed of its link, if that is known.
    pub rate: Option<Rate>,
    /// The largest MTU that it can have.
    pub max_mtu: Mtu,
    /// The largest MTU that a path through it can have now.
    pub active_mtu: Mtu,
    /// How many virtual lanes for data it can have, or 0 on Ethernet.
    pub max_vls: u8,
    /// Its first LID, or 0 until a subnet manager has given it one, and on Ethernet.
    pub lid: Lid,
    /// It has 2 to this power LIDs.
    pub lmc: u8,
    /// Where the subnet manager and administrator are.
    pub sm_lid: Lid,
    /// The service level that reaches them.
    pub sm_sl: u8,
    /// The longest that a packet takes to cross the subnet.
    pub subnet_timeout: Timeout,
    /// What it tells the subnet that it can do.
    pub capabilities: Capabilities,
    /// The size of its GID table.
    pub gid_table_len: u16,
    /// The size of its partition table.
    pub pkey_table_len: u16,
    /// Packets dropped for their P_Key.
    pub pkey_violations: u16,
    /// Packets dropped for their Q_Key.
    pub qkey_violations: u16,
    /// Whether it has QP0. Ethernet ports and most virtual functions do not.
    pub has_smi: bool,
    /// Whether every packet needs a global header.
    pub grh_required: bool,
    /// Its address on Ethernet.
    pub mac: Option<Mac>,
}
