//! Memory keys.

use crate::layout;

layout! {
    /// The context of a memory key.
    pub struct Mkc("mkc", 0x40) {
        free: bool = 0x1, 1;
        access_mode_4_2: u8 = 0x3, 3;
        relaxed_ordering_write: bool = 0xd, 1;
        small_fence_on_rdma_read_response: bool = 0xf, 1;
        umr_en: bool = 0x10, 1;
        a: bool = 0x11, 1;
        rw: bool = 0x12, 1;
        rr: bool = 0x13, 1;
        lw: bool = 0x14, 1;
        lr: bool = 0x15, 1;
        access_mode_1_0: u8 = 0x16, 2;
        ma_translation_mode: u8 = 0x1a, 2;
        qpn: u32 = 0x20, 24;
        mkey_7_0: u8 = 0x38, 8;
        length64: bool = 0x60, 1;
        bsf_en: bool = 0x61, 1;
        sync_umr: bool = 0x62, 1;
        expected_sigerr_count: bool = 0x65, 1;
        en_rinval: bool = 0x67, 1;
        pd: u32 = 0x68, 24;
        start_addr: u64 = 0x80, 64;
        len: u64 = 0xc0, 64;
        bsf_octword_size: u32 = 0x100, 32;
        crossing_target_vhca_id: u16 = 0x180, 16;
        translations_octword_size: u32 = 0x1a0, 32;
        relaxed_ordering_read: bool = 0x1d9, 1;
        log_page_size: u8 = 0x1da, 6;
    }

    /// CREATE_MKEY. Its translations follow, in pairs.
    pub struct CreateMkeyIn("create_mkey_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        pg_access: bool = 0x60, 1;
        mkey_umem_valid: bool = 0x61, 1;
        data_direct: bool = 0x62, 1;
        mkc("memory_key_mkey_entry"): Mkc = 0x80;
        translations_octword_actual_size: u32 = 0x300, 32;
    }

    /// The reply to CREATE_MKEY.
    pub struct CreateMkeyOut("create_mkey_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        mkey_index: u32 = 0x48, 24;
    }

    /// DESTROY_MKEY.
    pub struct DestroyMkeyIn("destroy_mkey_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        mkey_index: u32 = 0x48, 24;
    }
}

/// The value of [`Mkc::qpn`] for a key that every queue pair of its domain may use.
pub const ANY_QP: u32 = 0xff_ffff;

/// Values of [`Mkc::access_mode_1_0`].
pub mod access_mode {
    pub const PA: u8 = 0;
    pub const MTT: u8 = 1;
    /// An indirect key, whose translations each name a length, a key and an address.
    pub const KLM: u8 = 2;
}
