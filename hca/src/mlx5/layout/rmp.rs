//! Receive memory pools, which serve as shared receive queues.

use crate::layout;

layout! {
    /// A ring of work requests.
    pub struct Wq("wq", 0xc0) {
        wq_type: u8 = 0x0, 4;
        wq_signature: bool = 0x4, 1;
        end_padding_mode: u8 = 0x5, 2;
        page_offset: u8 = 0x2b, 5;
        lwm: u16 = 0x30, 16;
        pd: u32 = 0x48, 24;
        uar_page: u32 = 0x68, 24;
        dbr_addr: u64 = 0x80, 64;
        hw_counter: u32 = 0xc0, 32;
        sw_counter: u32 = 0xe0, 32;
        log_wq_stride: u8 = 0x10c, 4;
        log_wq_pg_sz: u8 = 0x113, 5;
        log_wq_sz: u8 = 0x11b, 5;
    }

    /// The context of a pool.
    pub struct Rmpc("rmpc", 0xf0) {
        state: u8 = 0x8, 4;
        basic_cyclic_rcv_wqe: bool = 0x20, 1;
        wq: Wq = 0x180;
    }

    /// What MODIFY_RMP changes.
    pub struct RmpBitmask("rmp_bitmask", 0x8) {
        lwm: bool = 0x3f, 1;
    }

    /// CREATE_RMP. The addresses of its pages follow.
    pub struct CreateRmpIn("create_rmp_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        ctx: Rmpc = 0x100;
    }

    /// The reply to CREATE_RMP.
    pub struct CreateRmpOut("create_rmp_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        rmpn: u32 = 0x48, 24;
    }

    /// MODIFY_RMP.
    pub struct ModifyRmpIn("modify_rmp_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rmp_state: u8 = 0x40, 4;
        rmpn: u32 = 0x48, 24;
        bitmask: RmpBitmask = 0x80;
        ctx: Rmpc = 0x100;
    }

    /// QUERY_RMP.
    pub struct QueryRmpIn("query_rmp_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        rmpn: u32 = 0x48, 24;
    }

    /// The reply to QUERY_RMP.
    pub struct QueryRmpOut("query_rmp_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        rmp_context: Rmpc = 0x100;
    }

    /// DESTROY_RMP.
    pub struct DestroyRmpIn("destroy_rmp_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rmpn: u32 = 0x48, 24;
    }
}

/// The states of a pool, and of a raw send or receive queue.
pub mod queue_state {
    pub const RESET: u8 = 0;
    pub const READY: u8 = 1;
    pub const ERROR: u8 = 3;
}

/// Values of [`Wq::wq_type`].
pub mod wq_type {
    pub const LINKED_LIST: u8 = 0;
    pub const CYCLIC: u8 = 1;
}
