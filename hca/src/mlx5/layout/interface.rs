//! The registers and the queue through which commands reach the firmware.

use crate::layout;

layout! {
    /// What the firmware says of its own failure.
    pub struct HealthBuffer("health_buffer", 0x40) {
        assert_existptr: u32 = 0x100, 32;
        assert_callra: u32 = 0x120, 32;
        time: u32 = 0x160, 32;
        fw_version: u32 = 0x180, 32;
        hw_id: u32 = 0x1a0, 32;
        rfr: bool = 0x1c0, 1;
        valid: bool = 0x1c4, 1;
        severity: u8 = 0x1c5, 3;
        irisc_index: u8 = 0x1e0, 8;
        synd: u8 = 0x1e8, 8;
        ext_synd: u16 = 0x1f0, 16;
    }

    /// The start of BAR 0.
    pub struct InitialSeg("initial_seg", 0x400c) {
        fw_rev_minor: u16 = 0x0, 16;
        fw_rev_major: u16 = 0x10, 16;
        cmd_interface_rev: u16 = 0x20, 16;
        fw_rev_subminor: u16 = 0x30, 16;
        cmdq_phy_addr_63_32: u32 = 0x80, 32;
        cmdq_phy_addr_31_12: u32 = 0xa0, 20;
        /// One bit wider than in the header, as in `mlx5_get_nic_state`.
        nic_interface: u8 = 0xb5, 3;
        log_cmdq_size: u8 = 0xb8, 4;
        log_cmdq_stride: u8 = 0xbc, 4;
        command_doorbell_vector: u32 = 0xc0, 32;
        initializing: bool = 0xfe0, 1;
        nic_interface_supported: u8 = 0xfe5, 3;
        embedded_cpu: bool = 0xfe8, 1;
        health_buffer: HealthBuffer = 0x1000;
        no_dram_nic_offset: u32 = 0x1200, 32;
        clear_int: bool = 0x807f, 1;
        health_syndrome: u8 = 0x8080, 8;
        health_counter: u32 = 0x8088, 24;
    }

    /// One slot of the command queue. It holds the first bytes of a command and of its reply.
    pub struct CmdQueueEntry("cmd_queue_entry", 0x40) {
        kind("type"): u8 = 0x0, 8;
        input_length: u32 = 0x20, 32;
        input_mailbox_pointer_63_32: u32 = 0x40, 32;
        input_mailbox_pointer_31_9: u32 = 0x60, 23;
        command_input_inline_data: [u8; 16] = 0x80;
        command_output_inline_data: [u8; 16] = 0x100;
        output_mailbox_pointer_63_32: u32 = 0x180, 32;
        output_mailbox_pointer_31_9: u32 = 0x1a0, 23;
        output_length: u32 = 0x1c0, 32;
        token: u8 = 0x1e0, 8;
        signature: u8 = 0x1e8, 8;
        status: u8 = 0x1f8, 7;
        ownership: bool = 0x1ff, 1;
    }

    /// One block of the chain that holds the rest.
    pub struct CmdIfBox("cmd_if_box", 0x240) {
        mailbox_data: [u8; 512] = 0x0;
        next_pointer_63_32: u32 = 0x1180, 32;
        next_pointer_31_10: u32 = 0x11a0, 22;
        block_number: u32 = 0x11c0, 32;
        token: u8 = 0x11e8, 8;
        ctrl_signature: u8 = 0x11f0, 8;
        signature: u8 = 0x11f8, 8;
    }

    /// How every command starts.
    pub struct CommandHeader("alloc_pd_in", 0x10) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
    }

    /// How every reply starts, and all that most replies hold.
    pub struct StatusOut("nop_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
    }
}

/// The revision of the command interface that these structures belong to.
pub const COMMAND_INTERFACE_REVISION: u16 = 5;
/// The one type of queue entry: a command that travels over PCI Express.
pub const COMMAND_ENTRY_TYPE: u8 = 7;
/// Bytes of a command, and of its reply, that the queue entry holds itself.
pub const COMMAND_INLINE_LEN: usize = 16;
/// Bytes of a command or reply in each block of a chain.
pub const MAILBOX_DATA_LEN: usize = 512;
/// The alignment of each block of a chain.
pub const MAILBOX_ALIGNMENT: usize = 1024;
/// The logarithm of the adapter's own page size, from which queues count theirs.
pub const ADAPTER_PAGE_SHIFT: u8 = 12;
/// The adapter's own page size.
pub const ADAPTER_PAGE_LEN: usize = 1 << ADAPTER_PAGE_SHIFT;

/// Values of [`InitialSeg::nic_interface`].
pub mod nic_interface {
    pub const FULL_DRIVER: u8 = 0;
    pub const DISABLED: u8 = 1;
    pub const SW_RESET: u8 = 7;
}

/// Byte offsets of the registers in a UAR page.
pub mod uar {
    pub use crate::mlx5::layout::segments::uar::{CQ_ARM, SEND as SEND_DOORBELL};

    /// Takes an event queue's number and consumer index, and arms it: 32 bits.
    pub const EQ_ARM: usize = 0x40;
    /// Takes the same without arming.
    pub const EQ_UPDATE: usize = 0x48;
}

/// Byte offsets of the words that Linux declares only in `mlx5_init_seg`.
pub mod init_segment {
    /// A [`DefaultTimeout`](super::super::DefaultTimeout), valid if the next is not zero.
    pub const COMMAND_TIMEOUT: usize = 0xff8;
    pub const START_TIMEOUT: usize = 0xffc;
    /// The free-running clock, which completions are stamped by.
    pub const TIMER_HIGH: usize = 0x1000;
    pub const TIMER_LOW: usize = 0x1004;
}
