//! The commands of `rdma/ib_user_verbs.h`, and its numbers.
//!
//! A request here lacks the address of its response, which belongs to the [header](super::command).

#![allow(dead_code, reason = "the structures have the header's fields, read or not")]

use ferrib_verbs::Address;
use ferrib_wire::mad::Rate;

pub mod command {
    pub const GET_CONTEXT: u32 = 0;
    pub const QUERY_DEVICE: u32 = 1;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const CREATE_AH: u32 = 5;
    pub const DESTROY_AH: u32 = 8;
    pub const REG_MR: u32 = 9;
    pub const REREG_MR: u32 = 11;
    pub const DEREG_MR: u32 = 13;
    pub const ALLOC_MW: u32 = 14;
    pub const DEALLOC_MW: u32 = 16;
    pub const CREATE_COMP_CHANNEL: u32 = 17;
    pub const CREATE_CQ: u32 = 18;
    pub const RESIZE_CQ: u32 = 19;
    pub const DESTROY_CQ: u32 = 20;
    pub const CREATE_QP: u32 = 24;
    pub const QUERY_QP: u32 = 25;
    pub const MODIFY_QP: u32 = 26;
    pub const DESTROY_QP: u32 = 27;
    pub const ATTACH_MCAST: u32 = 30;
    pub const DETACH_MCAST: u32 = 31;
    pub const CREATE_SRQ: u32 = 32;
    pub const MODIFY_SRQ: u32 = 33;
    pub const QUERY_SRQ: u32 = 34;
    pub const DESTROY_SRQ: u32 = 35;
    pub const OPEN_XRCD: u32 = 37;
    pub const CLOSE_XRCD: u32 = 38;
    pub const CREATE_XSRQ: u32 = 39;
    pub const OPEN_QP: u32 = 40;

    pub const EXTENDED: u32 = 1 << 31;
    pub const EX_QUERY_DEVICE: u32 = EXTENDED | QUERY_DEVICE;
    pub const EX_CREATE_CQ: u32 = EXTENDED | CREATE_CQ;
    pub const EX_CREATE_QP: u32 = EXTENDED | CREATE_QP;
    pub const EX_MODIFY_QP: u32 = EXTENDED | MODIFY_QP;
    pub const EX_MODIFY_CQ: u32 = EXTENDED | 57;
}

/// `enum ibv_event_type`.
pub mod event {
    pub const CQ_ERR: u32 = 0;
    pub const QP_FATAL: u32 = 1;
    pub const QP_REQ_ERR: u32 = 2;
    pub const QP_ACCESS_ERR: u32 = 3;
    pub const COMM_EST: u32 = 4;
    pub const PATH_MIG: u32 = 6;
    pub const PATH_MIG_ERR: u32 = 7;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERR: u32 = 10;
    pub const LID_CHANGE: u32 = 11;
    pub const PKEY_CHANGE: u32 = 12;
    pub const SRQ_ERR: u32 = 14;
    pub const SRQ_LIMIT_REACHED: u32 = 15;
    pub const QP_LAST_WQE_REACHED: u32 = 16;
    pub const CLIENT_REREGISTER: u32 = 17;
    pub const GID_CHANGE: u32 = 18;
}

/// `enum ibv_qp_attr_mask`.
pub mod qp_mask {
    pub const STATE: u32 = 1 << 0;
    pub const CUR_STATE: u32 = 1 << 1;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const AV: u32 = 1 << 7;
    pub const PATH_MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRY_CNT: u32 = 1 << 10;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const RQ_PSN: u32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub const ALT_PATH: u32 = 1 << 14;
    pub const MIN_RNR_TIMER: u32 = 1 << 15;
    pub const SQ_PSN: u32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub const PATH_MIG_STATE: u32 = 1 << 18;
    pub const DEST_QPN: u32 = 1 << 20;
    pub const STANDARD_BITS: u32 = (1 << 21) - 1;
}

structures! {
    /// `ib_uverbs_cmd_hdr`.
    Header { command: u32, in_words: u16, out_words: u16 }
    /// `ib_uverbs_ex_cmd_hdr`.
    ExtendedHeader { response: u64, provider_in_words: u16, provider_out_words: u16, reserved: u32 }
    /// What extended responses have after their base.
    Extension { comp_mask: u32, response_length: u32 }
    /// A request that names one object, and is padded.
    Handle { handle: u32, reserved: u32 }
    /// `ib_uverbs_async_event_desc`.
    AsyncEvent { element: u64, event_type: u32, reserved: u32 }

    GetContextResponse { async_fd: i32, num_comp_vectors: u32 }
    DeviceResponse {
        fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        max_ee_and_rdd: [u32; 2], max_mw: u32, max_raw_qps: [u32; 2],
        max_mcast_grp: u32, max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr_and_maps: [u32; 2], max_srq: u32,
        max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, local_ca_ack_delay: u8,
        phys_port_cnt: u8, reserved: [u8; 4],
    }
    /// `ib_uverbs_ex_query_device_resp`, beyond its extension.
    DeviceExtras {
        odp_caps: [u64; 3], timestamp_mask: u64, hca_core_clock: u64,
        device_cap_flags_ex: u64, rss_to_tm_caps: [u64; 6],
        max_cq_moderation_count: u16, max_cq_moderation_period: u16, reserved: u32,
        max_dm_size_to_xrc_caps: [u64; 2],
    }
    QueryPort { port_num: u8, reserved: [u8; 7] }
    PortResponse {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8,
        init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, reserved: u8,
    }

    ModifyCq { cq_handle: u32, attr_mask: u32, cq_count: u16, cq_period: u16, reserved: u32 }

    RegMr { start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32 }
    RegMrResponse { mr_handle: u32, lkey: u32, rkey: u32 }
    ReregMr { mr_handle: u32, flags: u32, region: RegMr }
    ReregMrResponse { lkey: u32, rkey: u32 }
    AllocMw { pd_handle: u32, mw_type: u8, reserved: [u8; 3] }
    AllocMwResponse { mw_handle: u32, rkey: u32 }

    OpenXrcd { fd: i32, oflags: u32 }
    OpenQp { user_handle: u64, xrcd_handle: u32, qpn: u32, qp_type: u8, reserved: [u8; 7] }

    /// `ib_uverbs_ah_attr`.
    AhAttributes {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8, reserved_too: u8,
    }
    CreateAh { user_handle: u64, pd_handle: u32, reserved: u32, attributes: AhAttributes }

    CreateCq { user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, comp_mask: u32 }
    ExCreateCq { base: CreateCq, flags: u32, reserved: u32 }
    CreateCqResponse { cq_handle: u32, cqe: u32 }
    ResizeCq { cq_handle: u32, cqe: u32 }
    ResizeCqResponse { cqe: u32, reserved: u32 }
    DestroyCqResponse { comp_events_reported: u32, async_events_reported: u32 }

    CreateSrq { user_handle: u64, pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32 }
    CreateXsrq {
        user_handle: u64, srq_type: u32, pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32,
        max_num_tags: u32, xrcd_handle: u32, cq_handle: u32,
    }
    CreateSrqResponse { srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32 }
    ModifySrq { srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32 }
    QuerySrqResponse { max_wr: u32, max_sge: u32, srq_limit: u32, reserved: u32 }

    QpCapacity {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    CreateQp {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, capacity: QpCapacity, sq_sig_all: u8, qp_type: u8, is_srq: u8,
        reserved: u8,
    }
    ExCreateQp {
        base: CreateQp, comp_mask: u32, create_flags: u32, rwq_ind_tbl_handle: u32, source_qpn: u32,
    }
    CreateQpResponse { qp_handle: u32, qpn: u32, capacity: QpCapacity, reserved: u32 }
    /// `ib_uverbs_qp_dest`.
    Destination {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    /// What the modification and the query of a QP have in common, after their own fields.
    QpFields {
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        pkey_index: u16, alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        path_mig_state: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, sq_sig_all: u8, reserved: u8,
    }
    ModifyQp {
        dest: Destination, alt_dest: Destination, qp_handle: u32, attr_mask: u32, fields: QpFields,
    }
    QueryQpResponse {
        dest: Destination, alt_dest: Destination, capacity: QpCapacity, fields: QpFields,
        reserved: u32,
    }
    Multicast { gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16 }
}

impl From<AhAttributes> for Destination {
    fn from(from: AhAttributes) -> Self {
        Self {
            dgid: from.dgid,
            flow_label: from.flow_label,
            dlid: from.dlid,
            reserved: 0,
            sgid_index: from.sgid_index,
            hop_limit: from.hop_limit,
            traffic_class: from.traffic_class,
            sl: from.sl,
            src_path_bits: from.src_path_bits,
            static_rate: from.static_rate,
            is_global: from.is_global,
            port_num: from.port_num,
        }
    }
}

impl AhAttributes {
    pub fn of(address: &Address, port_num: u8) -> Self {
        let route = address.global;
        Self {
            dgid: route.map_or([0; 16], |route| route.gid.0),
            flow_label: route.map_or(0, |route| route.flow_label),
            sgid_index: route.map_or(0, |route| route.source_index),
            hop_limit: route.map_or(0, |route| route.hop_limit),
            traffic_class: route.map_or(0, |route| route.traffic_class),
            dlid: address.lid.get(),
            sl: address.service_level,
            src_path_bits: address.path_bits,
            static_rate: address.rate.map_or(0, Rate::get),
            is_global: route.is_some().into(),
            port_num,
            ..Self::default()
        }
    }
}
