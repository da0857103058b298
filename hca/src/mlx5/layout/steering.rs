//! Flow tables, which choose the frames that a raw receive queue gets.

use crate::layout;

layout! {
    /// The headers of a frame, as values or as a mask.
    pub struct MatchHeaders("fte_match_set_lyr_2_4", 0x40) {
        smac_47_16: u32 = 0x0, 32;
        smac_15_0: u16 = 0x20, 16;
        ethertype: u16 = 0x30, 16;
        dmac_47_16: u32 = 0x40, 32;
        dmac_15_0: u16 = 0x60, 16;
        first_vid: u16 = 0x74, 12;
        ip_protocol: u8 = 0x80, 8;
        cvlan_tag: bool = 0x90, 1;
        svlan_tag: bool = 0x91, 1;
        frag: bool = 0x92, 1;
        ip_version: u8 = 0x93, 4;
        tcp_sport: u16 = 0xa0, 16;
        tcp_dport: u16 = 0xb0, 16;
        udp_sport: u16 = 0xe0, 16;
        udp_dport: u16 = 0xf0, 16;
        /// An IPv4 address is the last four bytes.
        source_ip("src_ipv4_src_ipv6"): [u8; 16] = 0x100;
        destination_ip("dst_ipv4_dst_ipv6"): [u8; 16] = 0x180;
    }

    /// All that can be matched.
    pub struct FteMatchParam("fte_match_param", 0x200) {
        outer_headers: MatchHeaders = 0x0;
    }

    /// The context of a table.
    pub struct FlowTableContext("flow_table_context", 0x28) {
        table_miss_action: u8 = 0x4, 4;
        level: u8 = 0x8, 8;
        log_size: u8 = 0x18, 8;
        table_miss_id: u32 = 0x28, 24;
    }

    /// CREATE_FLOW_TABLE.
    pub struct CreateFlowTableIn("create_flow_table_in", 0x40) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        flow_table_context: FlowTableContext = 0xc0;
    }

    /// The reply to CREATE_FLOW_TABLE.
    pub struct CreateFlowTableOut("create_flow_table_out", 0x10) {
        status: u8 = 0x0, 8;
        icm_address_63_40: u32 = 0x8, 24;
        syndrome: u32 = 0x20, 32;
        icm_address_39_32: u8 = 0x40, 8;
        table_id: u32 = 0x48, 24;
        icm_address_31_0: u32 = 0x60, 32;
    }

    /// MODIFY_FLOW_TABLE.
    pub struct ModifyFlowTableIn("modify_flow_table_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        modify_field_select: u16 = 0x70, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        flow_table_context: FlowTableContext = 0xc0;
    }

    /// DESTROY_FLOW_TABLE.
    pub struct DestroyFlowTableIn("destroy_flow_table_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
    }

    /// SET_FLOW_TABLE_ROOT.
    pub struct SetFlowTableRootIn("set_flow_table_root_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        underlay_qpn: u32 = 0xc8, 24;
    }

    /// CREATE_FLOW_GROUP.
    pub struct CreateFlowGroupIn("create_flow_group_in", 0x400) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        start_flow_index: u32 = 0xe0, 32;
        end_flow_index: u32 = 0x120, 32;
        match_criteria_enable: u8 = 0x1f8, 8;
        match_criteria: FteMatchParam = 0x200;
    }

    /// The reply to CREATE_FLOW_GROUP.
    pub struct CreateFlowGroupOut("create_flow_group_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        group_id: u32 = 0x48, 24;
    }

    /// DESTROY_FLOW_GROUP.
    pub struct DestroyFlowGroupIn("destroy_flow_group_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        group_id: u32 = 0xc0, 32;
    }

    /// What an entry matches and does.
    pub struct FlowContext("flow_context", 0x300) {
        group_id: u32 = 0x20, 32;
        flow_tag: u32 = 0x48, 24;
        action: u16 = 0x70, 16;
        destination_list_size: u32 = 0x88, 24;
        match_value: FteMatchParam = 0x200;
    }

    /// Where an entry sends its frames.
    pub struct DestFormatStruct("dest_format_struct", 0x8) {
        destination_type: u8 = 0x0, 8;
        destination_id: u32 = 0x8, 24;
    }

    /// SET_FLOW_TABLE_ENTRY. The destinations follow.
    pub struct SetFteIn("set_fte_in", 0x340) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        ignore_flow_level: bool = 0xc0, 1;
        modify_enable_mask: u8 = 0xd8, 8;
        flow_index: u32 = 0x100, 32;
        flow_context: FlowContext = 0x200;
    }

    /// DELETE_FLOW_TABLE_ENTRY.
    pub struct DeleteFteIn("delete_fte_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        flow_index: u32 = 0x100, 32;
    }
}

/// The value of `table_type` for frames that the function receives.
pub const TABLE_TYPE_NIC_RX: u8 = 0;
/// The bit of [`CreateFlowGroupIn::match_criteria_enable`] for the outer headers.
pub const MATCH_OUTER_HEADERS: u8 = 1;
/// The bit of [`FlowContext::action`] that forwards to the destinations.
pub const ACTION_FORWARD: u16 = 0x4;
/// The value of [`DestFormatStruct::destination_type`] for a TIR.
pub const DESTINATION_TIR: u8 = 2;
/// The one for another table.
pub const DESTINATION_TABLE: u8 = 1;
/// The bit of [`FlowContext::action`] that drops the frame.
pub const ACTION_DROP: u16 = 0x2;
/// The bit of [`ModifyFlowTableIn::modify_field_select`] for what follows a miss.
pub const MODIFY_MISS_TABLE: u16 = 1;

/// Values of [`FlowTableContext::table_miss_action`].
pub mod miss_action {
    pub const DEFAULT: u8 = 0;
    pub const FORWARD: u8 = 1;
}
