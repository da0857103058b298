//! User memory objects, by which a driver names a queue's memory in place of listing its pages.

use crate::layout;

layout! {
    /// Some pages. Their addresses follow.
    pub struct Umem("umem", 0x20) {
        log_page_size: u8 = 0x9b, 5;
        page_offset: u32 = 0xa0, 32;
        num_of_mtt: u64 = 0xc0, 64;
    }

    /// CREATE_UMEM.
    pub struct CreateUmemIn("create_umem_in", 0x30) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        umem: Umem = 0x80;
    }

    /// The reply to CREATE_UMEM.
    pub struct CreateUmemOut("create_umem_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        umem_id: u32 = 0x48, 24;
    }

    /// DESTROY_UMEM.
    pub struct DestroyUmemIn("destroy_umem_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        umem_id: u32 = 0x48, 24;
    }
}
