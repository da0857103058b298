//! The commands that start and stop a function, and that allocate its plainest resources.

use crate::layout;

layout! {
    /// ENABLE_HCA.
    pub struct EnableHcaIn("enable_hca_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The reply to ENABLE_HCA and DISABLE_HCA.
    pub struct EnableHcaOut("enable_hca_out", 0xc) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
    }

    /// A command that takes no argument.
    pub struct PlainIn("nop_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
    }

    /// The reply to QUERY_ISSI.
    pub struct QueryIssiOut("query_issi_out", 0x70) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        current_issi: u16 = 0x50, 16;
        supported_issi_dw0: u32 = 0x360, 32;
    }

    /// SET_ISSI.
    pub struct SetIssiIn("set_issi_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        current_issi: u16 = 0x50, 16;
    }

    /// QUERY_PAGES.
    pub struct QueryPagesIn("query_pages_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The reply to QUERY_PAGES.
    pub struct QueryPagesOut("query_pages_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
        num_pages: u32 = 0x60, 32;
    }

    /// MANAGE_PAGES. The addresses of the pages given follow.
    pub struct ManagePagesIn("manage_pages_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
        input_num_entries: u32 = 0x60, 32;
    }

    /// The reply to MANAGE_PAGES. The addresses of the pages returned follow.
    pub struct ManagePagesOut("manage_pages_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        output_num_entries: u32 = 0x40, 32;
    }

    /// INIT_HCA.
    pub struct InitHcaIn("init_hca_in", 0x20) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        sw_vhca_id: u16 = 0x62, 14;
        sw_owner_id: [u8; 16] = 0x80;
    }

    /// TEARDOWN_HCA.
    pub struct TeardownHcaIn("teardown_hca_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        profile: u16 = 0x50, 16;
    }

    /// The reply to TEARDOWN_HCA.
    pub struct TeardownHcaOut("teardown_hca_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        state: bool = 0x7f, 1;
    }

    /// SET_DRIVER_VERSION.
    pub struct SetDriverVersionIn("set_driver_version_in", 0x50) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        driver_version: [u8; 64] = 0x80;
    }

    /// Who made the board.
    pub struct QueryAdapterParamBlock("query_adapter_param_block", 0x100) {
        ieee_vendor_id: u32 = 0xc8, 24;
        vsd_vendor_id: u16 = 0xf0, 16;
        vsd: [u8; 208] = 0x100;
        vsd_contd_psid: [u8; 16] = 0x780;
    }

    /// The reply to QUERY_ADAPTER.
    pub struct QueryAdapterOut("query_adapter_out", 0x110) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        query_adapter_struct: QueryAdapterParamBlock = 0x80;
    }

    /// The reply to QUERY_SPECIAL_CONTEXTS.
    pub struct QuerySpecialContextsOut("query_special_contexts_out", 0x20) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        dump_fill_mkey: u32 = 0x40, 32;
        resd_lkey: u32 = 0x60, 32;
        null_mkey: u32 = 0x80, 32;
        terminate_scatter_list_mkey: u32 = 0xa0, 32;
        repeated_mkey: u32 = 0xc0, 32;
    }

    /// The reply to ALLOC_UAR.
    pub struct AllocUarOut("alloc_uar_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        uar: u32 = 0x48, 24;
    }

    /// DEALLOC_UAR.
    pub struct DeallocUarIn("dealloc_uar_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        uar: u32 = 0x48, 24;
    }

    /// The reply to ALLOC_PD.
    pub struct AllocPdOut("alloc_pd_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        pd: u32 = 0x48, 24;
    }

    /// DEALLOC_PD.
    pub struct DeallocPdIn("dealloc_pd_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        pd: u32 = 0x48, 24;
    }
}

/// Values of [`QueryPagesIn::op_mod`].
pub mod query_pages {
    pub const BOOT: u16 = 1;
    pub const INIT: u16 = 2;
    pub const REGULAR: u16 = 3;
}

/// Values of [`ManagePagesIn::op_mod`].
pub mod manage_pages {
    pub const CANNOT_GIVE: u16 = 0;
    pub const GIVE: u16 = 1;
    pub const TAKE: u16 = 2;
}

/// Values of [`TeardownHcaIn::profile`].
pub mod teardown_profile {
    pub const GRACEFUL: u16 = 0;
    pub const PREPARE_FAST: u16 = 2;
}
