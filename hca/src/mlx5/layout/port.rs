//! The commands that query and change an InfiniBand port.

use crate::layout;

layout! {
    /// MAD_IFC.
    pub struct MadIfcIn("mad_ifc_in", 0x110) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        remote_lid: u16 = 0x40, 16;
        plane_index: u8 = 0x50, 8;
        port: u8 = 0x58, 8;
        mad: [u8; 256] = 0x80;
    }

    /// The reply to MAD_IFC.
    pub struct MadIfcOut("mad_ifc_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        response_mad_packet: [u8; 256] = 0x80;
    }

    /// A port as one function sees it.
    pub struct HcaVportContext("hca_vport_context", 0x200) {
        field_select: u32 = 0x0, 32;
        sm_virt_aware: bool = 0x100, 1;
        has_smi: bool = 0x101, 1;
        has_raw: bool = 0x102, 1;
        grh_required: bool = 0x103, 1;
        num_port_plane: u8 = 0x108, 8;
        port_physical_state: u8 = 0x110, 4;
        vport_state_policy: u8 = 0x114, 4;
        port_state: u8 = 0x118, 4;
        vport_state: u8 = 0x11c, 4;
        system_image_guid: u64 = 0x140, 64;
        port_guid: u64 = 0x180, 64;
        node_guid: u64 = 0x1c0, 64;
        cap_mask1: u32 = 0x200, 32;
        cap_mask1_field_select: u32 = 0x220, 32;
        cap_mask2: u32 = 0x240, 32;
        cap_mask2_field_select: u32 = 0x260, 32;
        lid: u16 = 0x300, 16;
        init_type_reply: u8 = 0x314, 4;
        lmc: u8 = 0x318, 3;
        subnet_timeout: u8 = 0x31b, 5;
        sm_lid: u16 = 0x320, 16;
        sm_sl: u8 = 0x330, 4;
        qkey_violation_counter: u16 = 0x340, 16;
        pkey_violation_counter: u16 = 0x350, 16;
    }

    /// QUERY_HCA_VPORT_CONTEXT.
    pub struct QueryHcaVportContextIn("query_hca_vport_context_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
    }

    /// The reply to QUERY_HCA_VPORT_CONTEXT.
    pub struct QueryHcaVportContextOut("query_hca_vport_context_out", 0x210) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        hca_vport_context: HcaVportContext = 0x80;
    }

    /// MODIFY_HCA_VPORT_CONTEXT.
    pub struct ModifyHcaVportContextIn("modify_hca_vport_context_in", 0x210) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        hca_vport_context: HcaVportContext = 0x80;
    }

    /// QUERY_HCA_VPORT_GID.
    pub struct QueryHcaVportGidIn("query_hca_vport_gid_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        gid_index: u16 = 0x70, 16;
    }

    /// The reply to QUERY_HCA_VPORT_GID. The GIDs follow.
    pub struct QueryHcaVportGidOut("query_hca_vport_gid_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        gids_num: u16 = 0x60, 16;
    }

    /// QUERY_HCA_VPORT_PKEY.
    pub struct QueryHcaVportPkeyIn("query_hca_vport_pkey_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        pkey_index: u16 = 0x70, 16;
    }

    /// The reply to QUERY_HCA_VPORT_PKEY. The entries follow, each a [`Pkey`].
    pub struct QueryHcaVportPkeyOut("query_hca_vport_pkey_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
    }

    /// An entry of the partition table.
    pub struct Pkey("pkey", 0x4) {
        pkey: u16 = 0x10, 16;
    }

    /// Packets and their bytes.
    pub struct TrafficCounter("traffic_counter", 0x10) {
        packets: u64 = 0x0, 64;
        octets: u64 = 0x40, 64;
    }

    /// QUERY_VPORT_COUNTER.
    pub struct QueryVportCounterIn("query_vport_counter_in", 0x20) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        clear: bool = 0xc0, 1;
    }

    /// The reply to QUERY_VPORT_COUNTER.
    pub struct QueryVportCounterOut("query_vport_counter_out", 0x210) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        received_errors: TrafficCounter = 0x80;
        transmit_errors: TrafficCounter = 0x100;
        received_ib_unicast: TrafficCounter = 0x180;
        transmitted_ib_unicast: TrafficCounter = 0x200;
        received_ib_multicast: TrafficCounter = 0x280;
        transmitted_ib_multicast: TrafficCounter = 0x300;
        received_eth_broadcast: TrafficCounter = 0x380;
        transmitted_eth_broadcast: TrafficCounter = 0x400;
        received_eth_unicast: TrafficCounter = 0x480;
        transmitted_eth_unicast: TrafficCounter = 0x500;
        received_eth_multicast: TrafficCounter = 0x580;
        transmitted_eth_multicast: TrafficCounter = 0x600;
        local_loopback: TrafficCounter = 0x680;
    }
}

/// The index that asks for a whole GID or partition table.
pub const WHOLE_TABLE: u16 = 0xffff;

/// Bits of [`MadIfcIn::op_mod`].
pub mod mad_ifc {
    pub const IGNORE_MKEY: u16 = 1 << 0;
    pub const IGNORE_BKEY: u16 = 1 << 1;
}
