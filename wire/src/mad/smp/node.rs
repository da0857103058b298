//! Attributes of whole nodes, switches and subnet managers.

use crate::mad::{Text, Timeout};
use crate::{Guid, Lid};

crate::codes! {
    /// What kind of device a node is.
    pub struct NodeType(u8) {
        ADAPTER = 1, "Channel Adapter";
        SWITCH = 2, "Switch";
        ROUTER = 3, "Router";
    }

    /// What a subnet manager is doing.
    pub struct SmState(u8) {
        NOT_ACTIVE = 0, "not active";
        DISCOVERING = 1, "discovering";
        STANDBY = 2, "standby";
        MASTER = 3, "master";
    }
}

crate::record! {
    /// The name that an administrator sees.
    pub struct NodeDescription(64) = 0x0010 {
        /// The name.
        text: Text<64> = 512;
    }

    /// The identity of a node, and of the port that was asked.
    pub struct NodeInfo(40) = 0x0011 {
        /// The MAD format version.
        base_version: u8 = 8;
        /// The subnet management class version.
        class_version: u8 = 8;
        /// The kind of device.
        node_type: NodeType = 8;
        /// How many physical ports it has.
        port_count: u8 = 8;
        /// Shared by the nodes of one system.
        system_guid: Guid = 64;
        /// The node's GUID.
        node_guid: Guid = 64;
        /// The GUID of the port that was asked.
        port_guid: Guid = 64;
        /// The size of each port's P_Key table.
        partition_capacity: u16 = 16;
        /// The vendor's number for the device.
        device_id: u16 = 16;
        /// Its revision.
        revision: u32 = 32;
        /// The port that the request came in by.
        local_port: u8 = 8;
        /// The vendor's OUI.
        vendor_id: u32 = 24;
    }

    /// A switch's capacities and settings.
    pub struct SwitchInfo(20) = 0x0012 {
        /// Entries in the linear forwarding table.
        linear_capacity: u16 = 16;
        /// Entries in the random forwarding table.
        random_capacity: u16 = 16;
        /// Entries in the multicast forwarding table.
        multicast_capacity: u16 = 16;
        /// The highest LID that is forwarded.
        linear_top: Lid = 16;
        /// Where LIDs go that the random table lacks.
        default_port: u8 = 8;
        /// Where unknown multicast from other ports goes.
        default_multicast_primary_port: u8 = 8;
        /// Where unknown multicast from that port goes.
        default_multicast_other_port: u8 = 8;
        /// How long a packet may stay in the switch.
        lifetime: Timeout = 5;
        /// A port went up or down. Setting it clears it.
        port_state_change: bool = 1;
        /// Whether SL to VL tables can be set for all ports at once.
        optimized_sl_to_vl: u8 = 2;
        /// LIDs for each port, with a random table.
        lids_per_port: u16 = 16;
        /// The size of each external port's P_Key table.
        partition_enforcement_capacity: u16 = 16;
        /// Can check P_Keys on the way in.
        inbound_enforcement: bool = 1;
        /// Can check P_Keys on the way out.
        outbound_enforcement: bool = 1;
        /// Can filter raw packets on the way in.
        filter_raw_inbound: bool = 1;
        /// Can filter raw packets on the way out.
        filter_raw_outbound: bool = 1;
        /// Port 0 is like an adapter's port.
        enhanced_port0: bool = 1;
        reserved = 11;
        /// The highest multicast LID that is forwarded.
        multicast_top: Lid = 16;
    }

    /// The ports for 64 LIDs. The modifier is the block: the first LID divided by 64.
    pub struct LinearForwardingTable(64) = 0x0019 {
        /// The port for each LID; [`Self::NO_PORT`] where there is none.
        ports: [u8; 64] = 512;
    }

    /// For 32 multicast LIDs, which of 16 ports get a copy. See [`Self::modifier`].
    pub struct MulticastForwardingTable(64) = 0x001B {
        /// Bit n stands for port 16 × position + n.
        masks: [u16; 32] = 512;
    }

    /// A subnet manager's identity and state.
    pub struct SmInfo(21) = 0x0020 {
        /// The GUID of its port.
        guid: Guid = 64;
        /// The key that managers know each other by.
        sm_key: u64 = 64;
        /// Grows while it is alive.
        activity: u32 = 32;
        /// The higher priority becomes master, and then the lower GUID.
        priority: u8 = 4;
        /// What it is doing.
        state: SmState = 4;
    }
}

impl LinearForwardingTable {
    /// The entry of a LID that leads nowhere.
    pub const NO_PORT: u8 = 0xFF;
}

impl MulticastForwardingTable {
    const POSITION_SHIFT: u32 = 28;
    const BLOCK_MASK: u32 = 0x1FF;

    /// The modifier for the LIDs from 0xC000 + 32 × `block` and the ports from 16 × `position`.
    pub const fn modifier(block: u16, position: u8) -> u32 {
        (position as u32) << Self::POSITION_SHIFT | block as u32 & Self::BLOCK_MASK
    }

    /// The block and the position that `modifier` names.
    pub const fn block_and_position(modifier: u32) -> (u16, u8) {
        ((modifier & Self::BLOCK_MASK) as u16, (modifier >> Self::POSITION_SHIFT) as u8)
    }
}

impl SmInfo {
    /// The modifier of a Set by which a master hands the subnet over.
    pub const HANDOVER: u32 = 1;
    /// The modifier of a Set by which the new master acknowledges that.
    pub const ACKNOWLEDGE: u32 = 2;
}
