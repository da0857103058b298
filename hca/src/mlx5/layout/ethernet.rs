//! An Ethernet port: its addresses, and the queues that carry raw frames.

use super::Wq;
use crate::layout;

layout! {
    /// A MAC address.
    pub struct MacAddressLayout("mac_address_layout", 0x8) {
        mac_addr_47_32: u16 = 0x10, 16;
        mac_addr_31_0: u32 = 0x20, 32;
    }

    /// An entry of a vport's list of VLANs.
    pub struct VlanLayout("vlan_layout", 0x8) {
        vlan: u16 = 0x14, 12;
    }

    /// An Ethernet port as one function sees it. A list of addresses may follow.
    pub struct NicVportContext("nic_vport_context", 0x100) {
        min_wqe_inline_mode: u8 = 0x5, 3;
        disable_mc_local_lb: bool = 0x1d, 1;
        disable_uc_local_lb: bool = 0x1e, 1;
        roce_en: bool = 0x1f, 1;
        mtu: u16 = 0x130, 16;
        system_image_guid: u64 = 0x140, 64;
        port_guid: u64 = 0x180, 64;
        node_guid: u64 = 0x1c0, 64;
        qkey_violation_counter: u16 = 0x340, 16;
        promisc_uc: bool = 0x780, 1;
        promisc_mc: bool = 0x781, 1;
        promisc_all: bool = 0x782, 1;
        allowed_list_type: u8 = 0x785, 3;
        allowed_list_size: u16 = 0x794, 12;
        permanent_address: MacAddressLayout = 0x7a0;
    }

    /// What MODIFY_NIC_VPORT_CONTEXT changes.
    pub struct ModifyNicVportFieldSelect("modify_nic_vport_field_select", 0x4) {
        affiliation: bool = 0x12, 1;
        disable_uc_local_lb: bool = 0x14, 1;
        disable_mc_local_lb: bool = 0x15, 1;
        node_guid: bool = 0x16, 1;
        port_guid: bool = 0x17, 1;
        min_inline: bool = 0x18, 1;
        mtu: bool = 0x19, 1;
        change_event: bool = 0x1a, 1;
        promisc: bool = 0x1b, 1;
        permanent_address: bool = 0x1c, 1;
        addresses_list: bool = 0x1d, 1;
        roce_en: bool = 0x1e, 1;
    }

    /// QUERY_NIC_VPORT_CONTEXT.
    pub struct QueryNicVportContextIn("query_nic_vport_context_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        allowed_list_type: u8 = 0x65, 3;
    }

    /// The reply to QUERY_NIC_VPORT_CONTEXT.
    pub struct QueryNicVportContextOut("query_nic_vport_context_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        nic_vport_context: NicVportContext = 0x80;
    }

    /// MODIFY_NIC_VPORT_CONTEXT.
    pub struct ModifyNicVportContextIn("modify_nic_vport_context_in", 0x200) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        field_select: ModifyNicVportFieldSelect = 0x60;
        nic_vport_context: NicVportContext = 0x800;
    }

    /// QUERY_VPORT_STATE.
    pub struct QueryVportStateIn("query_vport_state_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
    }

    /// The reply to QUERY_VPORT_STATE.
    pub struct QueryVportStateOut("query_vport_state_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        admin_state: u8 = 0x78, 4;
        state: u8 = 0x7c, 4;
    }

    /// MODIFY_VPORT_STATE.
    pub struct ModifyVportStateIn("modify_vport_state_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        admin_state: u8 = 0x78, 4;
    }

    /// An entry of the GID table.
    pub struct RoceAddrLayout("roce_addr_layout", 0x20) {
        source_l3_address: [u8; 16] = 0x0;
        vlan_valid: bool = 0x83, 1;
        vlan_id: u16 = 0x84, 12;
        source_mac_47_32: u16 = 0x90, 16;
        source_mac_31_0: u32 = 0xa0, 32;
        roce_l3_type: u8 = 0xd4, 4;
        roce_version: u8 = 0xd8, 8;
    }

    /// SET_ROCE_ADDRESS.
    pub struct SetRoceAddressIn("set_roce_address_in", 0x30) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        roce_address_index: u16 = 0x40, 16;
        vhca_port_num: u8 = 0x5c, 4;
        roce_address: RoceAddrLayout = 0x80;
    }

    /// SET_L2_TABLE_ENTRY.
    pub struct SetL2TableEntryIn("set_l2_table_entry_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        table_index: u32 = 0xa8, 24;
        silent_mode_valid: bool = 0xf0, 1;
        silent_mode: bool = 0xf1, 1;
        vlan_valid: bool = 0xf3, 1;
        vlan: u16 = 0xf4, 12;
        mac_address: MacAddressLayout = 0x100;
    }

    /// DELETE_L2_TABLE_ENTRY.
    pub struct DeleteL2TableEntryIn("delete_l2_table_entry_in", 0x40) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        table_index: u32 = 0xa8, 24;
    }

    /// The reply to ALLOC_TRANSPORT_DOMAIN.
    pub struct AllocTransportDomainOut("alloc_transport_domain_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        transport_domain: u32 = 0x48, 24;
    }

    /// DEALLOC_TRANSPORT_DOMAIN.
    pub struct DeallocTransportDomainIn("dealloc_transport_domain_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        transport_domain: u32 = 0x48, 24;
    }

    /// The context of a raw receive queue.
    pub struct Rqc("rqc", 0xf0) {
        rlky: bool = 0x0, 1;
        vsd: bool = 0x3, 1;
        mem_rq_type: u8 = 0x4, 4;
        state: u8 = 0x8, 4;
        flush_in_error_en: bool = 0xd, 1;
        ts_format: u8 = 0x1a, 2;
        user_index: u32 = 0x28, 24;
        cqn: u32 = 0x48, 24;
        counter_set_id: u8 = 0x60, 8;
        wq: Wq = 0x180;
    }

    /// CREATE_RQ. The addresses of its pages follow.
    pub struct CreateRqIn("create_rq_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        ctx: Rqc = 0x100;
    }

    /// The reply to CREATE_RQ.
    pub struct CreateRqOut("create_rq_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        rqn: u32 = 0x48, 24;
    }

    /// MODIFY_RQ.
    pub struct ModifyRqIn("modify_rq_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rq_state: u8 = 0x40, 4;
        rqn: u32 = 0x48, 24;
        modify_bitmask: u64 = 0x80, 64;
        ctx: Rqc = 0x100;
    }

    /// QUERY_RQ.
    pub struct QueryRqIn("query_rq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        rqn: u32 = 0x48, 24;
    }

    /// The reply to QUERY_RQ.
    pub struct QueryRqOut("query_rq_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        context("rq_context"): Rqc = 0x100;
    }

    /// DESTROY_RQ.
    pub struct DestroyRqIn("destroy_rq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rqn: u32 = 0x48, 24;
    }

    /// The context of a raw send queue.
    pub struct Sqc("sqc", 0xf0) {
        rlky: bool = 0x0, 1;
        fre: bool = 0x2, 1;
        flush_in_error_en: bool = 0x3, 1;
        min_wqe_inline_mode: u8 = 0x5, 3;
        state: u8 = 0x8, 4;
        ts_format: u8 = 0x1a, 2;
        user_index: u32 = 0x28, 24;
        cqn: u32 = 0x48, 24;
        tis_lst_sz: u16 = 0x100, 16;
        tis_num_0: u32 = 0x168, 24;
        wq: Wq = 0x180;
    }

    /// CREATE_SQ. The addresses of its pages follow.
    pub struct CreateSqIn("create_sq_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        ctx: Sqc = 0x100;
    }

    /// The reply to CREATE_SQ.
    pub struct CreateSqOut("create_sq_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        sqn: u32 = 0x48, 24;
    }

    /// MODIFY_SQ.
    pub struct ModifySqIn("modify_sq_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        sq_state: u8 = 0x40, 4;
        sqn: u32 = 0x48, 24;
        modify_bitmask: u64 = 0x80, 64;
        ctx: Sqc = 0x100;
    }

    /// QUERY_SQ.
    pub struct QuerySqIn("query_sq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        sqn: u32 = 0x48, 24;
    }

    /// The reply to QUERY_SQ.
    pub struct QuerySqOut("query_sq_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        context("sq_context"): Sqc = 0x100;
    }

    /// DESTROY_SQ.
    pub struct DestroySqIn("destroy_sq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        sqn: u32 = 0x48, 24;
    }

    /// Where a raw send queue enters the port.
    pub struct Tisc("tisc", 0xa0) {
        prio: u8 = 0xc, 4;
        transport_domain: u32 = 0x128, 24;
    }

    /// CREATE_TIS.
    pub struct CreateTisIn("create_tis_in", 0xc0) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        ctx: Tisc = 0x100;
    }

    /// The reply to CREATE_TIS.
    pub struct CreateTisOut("create_tis_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        tisn: u32 = 0x48, 24;
    }

    /// DESTROY_TIS.
    pub struct DestroyTisIn("destroy_tis_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        tisn: u32 = 0x48, 24;
    }
}

impl MacAddressLayout {
    pub fn mac(&self) -> [u8; 6] {
        let [_, _, mac @ ..] = self.0;
        mac
    }

    pub fn set_mac(&mut self, mac: [u8; 6]) -> &mut Self {
        self.0[2..].copy_from_slice(&mac);
        self
    }
}

/// The value of [`ModifyVportStateIn::op_mod`] that names the uplink's vport.
pub const UPLINK_VPORT: u16 = 2;
/// The value of [`ModifyVportStateIn::admin_state`] under which a vport follows its link.
pub const VPORT_ADMIN_AUTO: u8 = 2;

/// Values of [`RoceAddrLayout::roce_version`].
pub mod roce_version {
    pub const V2: u8 = 2;
}

/// Values of [`RoceAddrLayout::roce_l3_type`].
pub mod roce_l3_type {
    pub const IPV4: u8 = 0;
    pub const IPV6: u8 = 1;
    /// The bits of the capability `l3_type` for the two, which are not those values' own.
    pub const BOTH_CAPABILITIES: u8 = 1 << 1 | 1 << 2;
}

/// Values of [`NicVportContext::allowed_list_type`].
pub mod list_type {
    pub const UNICAST: u8 = 0;
    pub const MULTICAST: u8 = 1;
    pub const VLAN: u8 = 2;
}

/// Values of [`Sqc::min_wqe_inline_mode`]: the headers that a WQE must hold itself.
pub mod inline_mode {
    pub const NONE: u8 = 0;
    pub const L2: u8 = 1;
}

/// Values of `EthernetCaps::wqe_inline_mode`.
pub mod inline_mode_capability {
    pub const L2: u8 = 0;
    pub const VPORT_CONTEXT: u8 = 1;
    pub const NOT_REQUIRED: u8 = 2;
}

/// The bit of [`ModifyRqIn::modify_bitmask`] for [`Rqc::vsd`].
pub const MODIFY_RQ_VSD: u64 = 1 << 1;
