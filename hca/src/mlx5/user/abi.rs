//! What libmlx5 adds to commands and expects in responses: `rdma/mlx5-abi.h`.
//!
//! Each structure ends with the last field that matters here.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `mlx5_ib_alloc_ucontext_req_v2`.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct ContextRequest {
    _registers: [u32; 2],
    /// The only one asks for DEVX.
    pub flags: u32,
    pub comp_mask: u32,
    pub max_cqe_version: u8,
    _reserved: [u8; 3],
}

/// `mlx5_ib_alloc_ucontext_resp`.
#[repr(C)]
#[derive(Default, IntoBytes, Immutable)]
pub struct ContextResponse {
    pub qp_tab_size: u32,
    pub bf_reg_size: u32,
    pub tot_bfregs: u32,
    pub cache_line_size: u32,
    pub max_sq_desc_sz: u16,
    pub max_rq_desc_sz: u16,
    pub max_send_wqebb: u32,
    pub max_recv_wr: u32,
    pub max_srq_recv_wr: u32,
    pub num_ports: u16,
    pub flow_action_flags: u16,
    pub comp_mask: u32,
    pub response_length: u32,
    pub cqe_version: u8,
    pub cmds_supp_uhw: u8,
    pub eth_min_inline: u8,
    pub clock_info_versions: u8,
}

/// Of `cmds_supp_uhw`: creating an address handle returns the next hop's MAC.
pub const ANSWERS_CREATE_AH: u8 = 1 << 1;

/// The pages at which a context's first UAR can be mapped: as the kernel likes, and uncached.
pub const UAR_PAGES: [u64; 2] = [0, 3 << 8];

/// `mlx5_ib_create_cq`.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct CqRequest {
    pub buf_addr: u64,
    pub db_addr: u64,
    pub cqe_size: u32,
    pub cqe_comp_en: u8,
    _cqe_comp_res_format: u8,
    pub flags: u16,
}

/// `mlx5_ib_create_srq`.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct SrqRequest {
    pub buf_addr: u64,
    pub db_addr: u64,
    pub flags: u32,
    _reserved: u32,
    pub uidx: u32,
    _reserved_too: u32,
}

/// `mlx5_ib_resize_cq`.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct ResizeRequest {
    pub buf_addr: u64,
    pub cqe_size: u16,
    pub reserved: [u8; 6],
}

/// `mlx5_ib_create_qp`.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct QpRequest {
    pub buf_addr: u64,
    pub db_addr: u64,
    pub sq_wqe_count: u32,
    pub rq_wqe_count: u32,
    pub rq_wqe_shift: u32,
    pub flags: u32,
    pub uidx: u32,
    _bfreg_index: u32,
}

/// The flag that lets the adapter put short messages in CQEs. Each CQE says whether it has.
pub const SCATTER_TO_CQE: u32 = 1 << 1;
/// The one that allows the same for what reads fetch, which is never done.
pub const ALLOW_SCATTER_TO_CQE: u32 = 1 << 8;

/// `mlx5_ib_create_ah_resp`.
#[repr(C)]
#[derive(IntoBytes, Immutable)]
pub struct AhResponse {
    pub response_length: u32,
    pub dmac: [u8; 6],
    pub reserved: [u8; 6],
}
