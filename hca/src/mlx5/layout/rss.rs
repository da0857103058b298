//! Receive interfaces (TIRs), and the tables (RQTs) by which they spread frames over queues.

use crate::layout;

layout! {
    /// What is hashed.
    pub struct RxHashFieldSelect("rx_hash_field_select", 0x4) {
        l3_prot_type: bool = 0x0, 1;
        l4_prot_type: bool = 0x1, 1;
        selected_fields: u32 = 0x2, 30;
    }

    /// Where steering delivers frames.
    pub struct Tirc("tirc", 0xf0) {
        disp_type: u8 = 0x20, 4;
        inline_rqn: u32 = 0xe8, 24;
        rx_hash_symmetric: bool = 0x100, 1;
        indirect_table: u32 = 0x108, 24;
        rx_hash_fn: u8 = 0x120, 4;
        /// See [`self_loopback`]. Despite the name, a bit that is set admits frames.
        self_lb_block: u8 = 0x126, 2;
        transport_domain: u32 = 0x128, 24;
        rx_hash_toeplitz_key: [u8; 40] = 0x140;
        rx_hash_field_selector_outer: RxHashFieldSelect = 0x280;
    }

    /// CREATE_TIR.
    pub struct CreateTirIn("create_tir_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        ctx: Tirc = 0x100;
    }

    /// The reply to CREATE_TIR.
    pub struct CreateTirOut("create_tir_out", 0x10) {
        status: u8 = 0x0, 8;
        icm_address_63_40: u32 = 0x8, 24;
        syndrome: u32 = 0x20, 32;
        icm_address_39_32: u8 = 0x40, 8;
        tirn: u32 = 0x48, 24;
        icm_address_31_0: u32 = 0x60, 32;
    }

    /// DESTROY_TIR.
    pub struct DestroyTirIn("destroy_tir_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        tirn: u32 = 0x48, 24;
    }

    /// What MODIFY_TIR changes.
    pub struct ModifyTirBitmask("modify_tir_bitmask", 0x8) {
        self_lb_en: bool = 0x3b, 1;
        hash: bool = 0x3d, 1;
    }

    /// MODIFY_TIR.
    pub struct ModifyTirIn("modify_tir_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        tirn: u32 = 0x48, 24;
        bitmask: ModifyTirBitmask = 0x80;
        ctx: Tirc = 0x100;
    }

    /// A table of receive queues. Their numbers follow, a word each.
    pub struct Rqtc("rqtc", 0xf0) {
        rqt_max_size: u16 = 0xb0, 16;
        rqt_actual_size: u16 = 0xd0, 16;
    }

    /// CREATE_RQT.
    pub struct CreateRqtIn("create_rqt_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rqt_context: Rqtc = 0x100;
    }

    /// The reply to CREATE_RQT.
    pub struct CreateRqtOut("create_rqt_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        rqtn: u32 = 0x48, 24;
    }

    /// What MODIFY_RQT changes.
    pub struct RqtBitmask("rqt_bitmask", 0x8) {
        rqn_list: bool = 0x3f, 1;
    }

    /// MODIFY_RQT.
    pub struct ModifyRqtIn("modify_rqt_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rqtn: u32 = 0x48, 24;
        bitmask: RqtBitmask = 0x80;
        ctx: Rqtc = 0x100;
    }

    /// DESTROY_RQT.
    pub struct DestroyRqtIn("destroy_rqt_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        rqtn: u32 = 0x48, 24;
    }
}

/// Values of [`Tirc::disp_type`].
pub mod dispatch_type {
    pub const DIRECT: u8 = 0;
    pub const INDIRECT: u8 = 1;
}

/// Values of [`Tirc::rx_hash_fn`].
pub mod hash_function {
    pub const NONE: u8 = 0;
    pub const TOEPLITZ: u8 = 2;
}

/// Bits of [`RxHashFieldSelect::selected_fields`].
pub mod hash_field {
    pub const SOURCE_IP: u32 = 1 << 0;
    pub const DESTINATION_IP: u32 = 1 << 1;
    pub const SOURCE_PORT: u32 = 1 << 2;
    pub const DESTINATION_PORT: u32 = 1 << 3;
}

/// Bits of [`Tirc::self_lb_block`].
pub mod self_loopback {
    pub const MULTICAST: u8 = 1 << 1;
}
