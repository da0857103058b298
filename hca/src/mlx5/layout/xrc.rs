//! XRC domains and their shared receive queues.

use crate::layout;

layout! {
    /// The reply to ALLOC_XRCD.
    pub struct AllocXrcdOut("alloc_xrcd_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        xrcd: u32 = 0x48, 24;
    }

    /// DEALLOC_XRCD.
    pub struct DeallocXrcdIn("dealloc_xrcd_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        xrcd: u32 = 0x48, 24;
    }

    /// The context of an XRC shared receive queue.
    pub struct XrcSrqc("xrc_srqc", 0x40) {
        state: u8 = 0x0, 4;
        log_xrc_srq_size: u8 = 0x4, 4;
        log_rq_stride: u8 = 0x25, 3;
        xrcd: u32 = 0x28, 24;
        page_offset: u8 = 0x40, 6;
        cqn: u32 = 0x48, 24;
        log_page_size: u8 = 0x82, 6;
        user_index: u32 = 0x88, 24;
        pd: u32 = 0xc8, 24;
        lwm: u16 = 0xe0, 16;
        db_record_addr_h: u32 = 0x140, 32;
        db_record_addr_l: u32 = 0x160, 30;
    }

    /// CREATE_XRC_SRQ. The addresses of its pages follow.
    pub struct CreateXrcSrqIn("create_xrc_srq_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        context("xrc_srq_context_entry"): XrcSrqc = 0x80;
    }

    /// The reply to CREATE_XRC_SRQ.
    pub struct CreateXrcSrqOut("create_xrc_srq_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        xrc_srqn: u32 = 0x48, 24;
    }

    /// ARM_XRC_SRQ. Its `op_mod` is 1.
    pub struct ArmXrcSrqIn("arm_xrc_srq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        xrc_srqn: u32 = 0x48, 24;
        lwm: u16 = 0x70, 16;
    }

    /// QUERY_XRC_SRQ.
    pub struct QueryXrcSrqIn("query_xrc_srq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        xrc_srqn: u32 = 0x48, 24;
    }

    /// The reply to QUERY_XRC_SRQ.
    pub struct QueryXrcSrqOut("query_xrc_srq_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        context("xrc_srq_context_entry"): XrcSrqc = 0x80;
    }

    /// DESTROY_XRC_SRQ.
    pub struct DestroyXrcSrqIn("destroy_xrc_srq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        xrc_srqn: u32 = 0x48, 24;
    }
}

impl XrcSrqc {
    /// The address of the doorbell record.
    pub fn record(&self) -> u64 {
        u64::from(self.db_record_addr_h()) << 32 | u64::from(self.db_record_addr_l()) << 2
    }

    pub fn set_record(&mut self, iova: u64) -> &mut Self {
        self.set_db_record_addr_h((iova >> 32) as u32).set_db_record_addr_l(iova as u32 >> 2)
    }
}
