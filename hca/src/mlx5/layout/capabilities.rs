//! What a function can do, and what its driver asks it to do.

use crate::layout;

layout! {
    /// The general capabilities.
    pub struct CmdHcaCap("cmd_hca_cap", 0x100) {
        page_request_disable: bool = 0x6, 1;
        hca_cap_2: bool = 0x20, 1;
        dtor: bool = 0x22, 1;
        vhca_id: u16 = 0x30, 16;
        log_max_srq_sz: u8 = 0x80, 8;
        log_max_qp_sz: u8 = 0x88, 8;
        event_cap: bool = 0x90, 1;
        log_max_qp: u8 = 0x9b, 5;
        log_max_srq: u8 = 0xab, 5;
        uplink_follow: bool = 0xb1, 1;
        max_sgl_for_optimized_performance: u8 = 0xc0, 8;
        log_max_cq_sz: u8 = 0xc8, 8;
        log_max_cq: u8 = 0xdb, 5;
        log_max_eq_sz: u8 = 0xe0, 8;
        relaxed_ordering_write: bool = 0xe8, 1;
        relaxed_ordering_read_pci_enabled: bool = 0xe9, 1;
        log_max_mkey: u8 = 0xea, 6;
        terminate_scatter_list_mkey: bool = 0xf6, 1;
        dump_fill_mkey: bool = 0xf8, 1;
        fast_teardown: bool = 0xfb, 1;
        log_max_eq: u8 = 0xfc, 4;
        max_indirection: u8 = 0x100, 8;
        log_max_mrw_sz: u8 = 0x109, 7;
        force_teardown: bool = 0x110, 1;
        umr_extended_translation_offset: bool = 0x118, 1;
        null_mkey: bool = 0x119, 1;
        log_max_klm_list_size: u8 = 0x11a, 6;
        release_all_pages: bool = 0x145, 1;
        log_max_ra_req_qp: u8 = 0x14a, 6;
        log_max_ra_res_qp: u8 = 0x15a, 6;
        end_pad: bool = 0x160, 1;
        cache_line_128byte: bool = 0x164, 1;
        qcam_reg: bool = 0x16f, 1;
        gid_table_size: u16 = 0x170, 16;
        vport_counters: bool = 0x181, 1;
        debug: bool = 0x183, 1;
        max_qp_cnt: u16 = 0x186, 10;
        pkey_table_size: u16 = 0x190, 16;
        vport_group_manager: bool = 0x1a0, 1;
        ib_virt: bool = 0x1a2, 1;
        nic_flow_table: bool = 0x1a6, 1;
        eswitch_manager: bool = 0x1a7, 1;
        mcam_reg: bool = 0x1a9, 1;
        pcam_reg: bool = 0x1aa, 1;
        local_ca_ack_delay: u8 = 0x1ab, 5;
        port_module_event: bool = 0x1b0, 1;
        disable_link_up: bool = 0x1b4, 1;
        port_type: u8 = 0x1b6, 2;
        num_ports: u8 = 0x1b8, 8;
        log_max_msg: u8 = 0x1c3, 5;
        stat_rate_support: u16 = 0x1e0, 16;
        cqe_version: u8 = 0x1fc, 4;
        compact_address_vector: bool = 0x200, 1;
        ipoib_enhanced_offloads: bool = 0x203, 1;
        ipoib_basic_offloads: bool = 0x204, 1;
        umr_modify_entity_size_disabled: bool = 0x207, 1;
        umr_modify_atomic_disabled: bool = 0x208, 1;
        umr_indirect_mkey_disabled: bool = 0x209, 1;
        umr_fence: u8 = 0x20a, 2;
        cmdif_checksum: u8 = 0x210, 2;
        wq_signature: bool = 0x214, 1;
        sctr_data_cqe: bool = 0x215, 1;
        dct: bool = 0x21a, 1;
        qos: bool = 0x21b, 1;
        eth_net_offloads: bool = 0x21c, 1;
        roce: bool = 0x21d, 1;
        atomic: bool = 0x21e, 1;
        cq_oi: bool = 0x220, 1;
        cq_resize: bool = 0x221, 1;
        cq_moderation: bool = 0x222, 1;
        pg: bool = 0x227, 1;
        block_lb_mc: bool = 0x228, 1;
        apm: bool = 0x22e, 1;
        imaicl: bool = 0x231, 1;
        qkv: bool = 0x236, 1;
        pkv: bool = 0x237, 1;
        set_deth_sqpn: bool = 0x238, 1;
        xrc: bool = 0x23c, 1;
        ud: bool = 0x23d, 1;
        uc: bool = 0x23e, 1;
        rc: bool = 0x23f, 1;
        uar_4k: bool = 0x240, 1;
        uar_sz: u8 = 0x24a, 6;
        umem_uid_0: bool = 0x252, 1;
        log_pg_sz: u8 = 0x258, 8;
        bf: bool = 0x260, 1;
        driver_version: bool = 0x261, 1;
        mkey_by_name: bool = 0x266, 1;
        log_bf_reg_size: u8 = 0x26b, 5;
        max_wqe_sz_sq: u16 = 0x290, 16;
        max_wqe_sz_rq: u16 = 0x2b0, 16;
        max_qp_mcg: u32 = 0x2e7, 25;
        log_max_mcg: u8 = 0x318, 8;
        log_max_transport_domain: u8 = 0x323, 5;
        relaxed_ordering_read: bool = 0x32a, 1;
        log_max_pd: u8 = 0x32b, 5;
        log_max_xrcd: u8 = 0x33b, 5;
        log_max_rq: u8 = 0x363, 5;
        log_max_sq: u8 = 0x36b, 5;
        log_max_tir: u8 = 0x373, 5;
        log_max_tis: u8 = 0x37b, 5;
        basic_cyclic_rcv_wqe: bool = 0x380, 1;
        log_max_rmp: u8 = 0x383, 5;
        log_max_rqt: u8 = 0x38b, 5;
        log_max_rqt_size: u8 = 0x393, 5;
        roce_rw_supported: bool = 0x3a1, 1;
        log_max_wq_sz: u8 = 0x3db, 5;
        disable_local_lb_uc: bool = 0x3e1, 1;
        disable_local_lb_mc: bool = 0x3e2, 1;
        log_max_vlan_list: u8 = 0x3eb, 5;
        log_max_current_mc_list: u8 = 0x3f3, 5;
        log_max_current_uc_list: u8 = 0x3fb, 5;
        sq_ts_format: u8 = 0x440, 2;
        rq_ts_format: u8 = 0x442, 2;
        log_max_uctx: u8 = 0x463, 5;
        log_max_umem: u8 = 0x46b, 5;
        max_num_eqs: u16 = 0x470, 16;
        log_max_l2_table: u8 = 0x483, 5;
        log_uar_page_sz: u16 = 0x490, 16;
        device_frequency_mhz: u32 = 0x4c0, 32;
        device_frequency_khz: u32 = 0x4e0, 32;
        num_of_uars_per_page: u32 = 0x520, 32;
        num_vhca_ports: u8 = 0x610, 8;
        sw_owner_id: bool = 0x61e, 1;
    }

    /// More general capabilities.
    pub struct CmdHcaCap2("cmd_hca_cap_2", 0x100) {
        umr_log_entity_size_5: bool = 0x98, 1;
    }

    /// The capabilities for atomic operations.
    pub struct AtomicCaps("atomic_caps", 0x100) {
        req_endianness_mode("atomic_req_8B_endianness_mode"): u8 = 0x40, 2;
        supports_host_endianness("supported_atomic_req_8B_endianness_mode_1"): bool = 0x46, 1;
        atomic_operations: u16 = 0x90, 16;
        atomic_size_qp: u16 = 0xb0, 16;
        atomic_size_dc: u16 = 0xd0, 16;
    }

    /// The capabilities for RoCE.
    pub struct RoceCap("roce_cap", 0x100) {
        roce_apm: bool = 0x0, 1;
        sw_r_roce_src_udp_port: bool = 0x4, 1;
        fl_rc_qp_when_roce_disabled: bool = 0x5, 1;
        fl_rc_qp_when_roce_enabled: bool = 0x6, 1;
        roce_cc_general: bool = 0x7, 1;
        qp_ooo_transmit_default: bool = 0x8, 1;
        qp_ts_format: u8 = 0x1e, 2;
        l3_type: u8 = 0x8c, 4;
        roce_version: u8 = 0x98, 8;
        r_roce_dest_udp_port: u16 = 0xb0, 16;
        r_roce_max_src_udp_port: u16 = 0xc0, 16;
        r_roce_min_src_udp_port: u16 = 0xd0, 16;
        roce_address_table_size: u16 = 0xf0, 16;
    }

    /// The capabilities of raw Ethernet queues.
    pub struct EthernetCaps("per_protocol_networking_offload_caps", 0x100) {
        csum_cap: bool = 0x0, 1;
        vlan_cap: bool = 0x1, 1;
        wqe_vlan_insert: bool = 0x7, 1;
        self_lb_en_modifiable: bool = 0x8, 1;
        max_lso_cap: u8 = 0xb, 5;
        wqe_inline_mode: u8 = 0x12, 2;
        rss_ind_tbl_cap: u8 = 0x14, 4;
    }

    /// What one type of flow table can do.
    pub struct FlowTableProperties("flow_table_prop_layout", 0x40) {
        ft_support: bool = 0x0, 1;
        flow_modify_en: bool = 0x3, 1;
        modify_root: bool = 0x4, 1;
        identified_miss_table_mode: bool = 0x5, 1;
        flow_table_modify: bool = 0x6, 1;
        log_max_ft_size: u8 = 0x22, 6;
        max_ft_level: u8 = 0x38, 8;
        log_max_ft_num: u8 = 0x78, 8;
    }

    /// The capabilities of a function's flow tables.
    pub struct FlowTableCaps("flow_table_nic_cap", 0x1000) {
        receive("flow_table_properties_nic_receive"): FlowTableProperties = 0x200;
    }

    /// QUERY_HCA_CAP. `op_mod` is twice the type, plus one for the current values.
    pub struct QueryHcaCapIn("query_hca_cap_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_function: bool = 0x40, 1;
        ec_vf_function: bool = 0x41, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The reply to QUERY_HCA_CAP.
    pub struct QueryHcaCapOut("query_hca_cap_out", 0x1010) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        capability: [u8; 4096] = 0x80;
    }

    /// SET_HCA_CAP. `op_mod` is twice the type.
    pub struct SetHcaCapIn("set_hca_cap_in", 0x1010) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        other_function: bool = 0x40, 1;
        ec_vf_function: bool = 0x41, 1;
        function_id: u16 = 0x50, 16;
        capability: [u8; 4096] = 0x80;
    }
}

/// The kinds of capabilities.
pub mod capability_type {
    pub const GENERAL: u16 = 0;
    pub const ETHERNET: u16 = 1;
    pub const ATOMIC: u16 = 3;
    pub const ROCE: u16 = 4;
    pub const FLOW_TABLE: u16 = 7;
    pub const GENERAL_2: u16 = 0x20;
}

/// Values of [`CmdHcaCap::port_type`].
pub mod port_type {
    pub const INFINIBAND: u8 = 0;
    pub const ETHERNET: u8 = 1;
}

/// Bits of [`AtomicCaps::atomic_operations`].
pub mod atomic_operation {
    pub const COMPARE_SWAP: u16 = 1 << 0;
    pub const FETCH_ADD: u16 = 1 << 1;
    pub const EXTENDED_COMPARE_SWAP: u16 = 1 << 2;
    pub const EXTENDED_FETCH_ADD: u16 = 1 << 3;
}

/// Values of [`CmdHcaCap::umr_fence`]: the fence that must precede the binding of a key.
pub mod umr_fence {
    pub const SMALL: u8 = 1;
    pub const NONE: u8 = 2;
}
