//! Event queues and their entries.

use crate::layout;

layout! {
    /// The context of an event queue.
    pub struct Eqc("eqc", 0x40) {
        status: u8 = 0x0, 4;
        ec: bool = 0xd, 1;
        oi: bool = 0xe, 1;
        st: u8 = 0x14, 4;
        page_offset: u8 = 0x54, 6;
        log_eq_size: u8 = 0x63, 5;
        uar_page: u32 = 0x68, 24;
        intr: u16 = 0xb4, 12;
        log_page_size: u8 = 0xc3, 5;
        consumer_counter: u32 = 0x148, 24;
        producer_counter: u32 = 0x168, 24;
    }

    /// CREATE_EQ. The addresses of its pages follow.
    pub struct CreateEqIn("create_eq_in", 0x110) {
        opcode: u16 = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        eqc("eq_context_entry"): Eqc = 0x80;
        event_bitmask: [u8; 32] = 0x2c0;
    }

    /// The reply to CREATE_EQ.
    pub struct CreateEqOut("create_eq_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        eq_number: u8 = 0x58, 8;
    }

    /// DESTROY_EQ.
    pub struct DestroyEqIn("destroy_eq_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        eq_number: u8 = 0x58, 8;
    }

    /// An entry of an event queue. Its type says which structure `event_data` holds.
    pub struct Eqe("eqe", 0x40) {
        event_type: u8 = 0x8, 8;
        event_sub_type: u8 = 0x18, 8;
        event_data: [u8; 28] = 0x100;
        signature: u8 = 0x1f0, 8;
        owner: bool = 0x1ff, 1;
    }

    /// An armed completion queue has a completion.
    pub struct CompEvent("comp_event", 0x1c) {
        cq_number: u32 = 0xc8, 24;
    }

    /// Something befell a queue pair or a receive queue.
    pub struct QpEvents("qp_events", 0x1c) {
        kind("type"): u8 = 0xa0, 8;
        qpn_rqn_sqn: u32 = 0xc8, 24;
    }

    /// A completion queue failed.
    pub struct CqError("cq_error", 0x1c) {
        cqn: u32 = 0x8, 24;
        syndrome: u8 = 0x58, 8;
    }

    /// A port changed.
    pub struct PortStateChangeEvent("port_state_change_event", 0x1c) {
        port_num: u8 = 0x40, 4;
    }

    /// The firmware wants pages or, if the number is negative, offers them back.
    pub struct PagesReqEvent("pages_req_event", 0x1c) {
        function_id: u16 = 0x10, 16;
        num_pages: u32 = 0x20, 32;
    }

    /// Commands have ended, one a bit.
    pub struct CmdInterCompEvent("cmd_inter_comp_event", 0x1c) {
        command_completion_vector: u32 = 0x0, 32;
    }
}

impl CreateEqIn {
    /// The first 64 event types that the queue is to receive, one a bit.
    pub fn events(&self) -> u64 {
        super::read_bits(self.event_bitmask(), 0, 64)
    }

    /// Chooses them.
    pub fn set_events(&mut self, mask: u64) -> &mut Self {
        super::write_bits(self.event_bitmask_mut(), 0, 64, mask);
        self
    }
}

/// Values of [`Eqe::event_type`].
pub mod event_type {
    pub const COMPLETION: u8 = 0x00;
    pub const PATH_MIGRATED: u8 = 0x01;
    pub const COMMUNICATION_ESTABLISHED: u8 = 0x02;
    pub const SQ_DRAINED: u8 = 0x03;
    pub const CQ_ERROR: u8 = 0x04;
    pub const WQ_CATASTROPHIC_ERROR: u8 = 0x05;
    pub const PATH_MIGRATION_FAILED: u8 = 0x07;
    pub const PORT_CHANGE: u8 = 0x09;
    pub const COMMAND: u8 = 0x0a;
    pub const PAGE_REQUEST: u8 = 0x0b;
    pub const WQ_INVALID_REQUEST: u8 = 0x10;
    pub const WQ_ACCESS_ERROR: u8 = 0x11;
    pub const SRQ_CATASTROPHIC_ERROR: u8 = 0x12;
    pub const SRQ_LAST_WQE: u8 = 0x13;
    pub const SRQ_LIMIT: u8 = 0x14;
}

/// Values of [`Eqe::event_sub_type`] when a port changed.
pub mod port_change {
    pub const DOWN: u8 = 1;
    pub const ACTIVE: u8 = 4;
    pub const INITIALIZED: u8 = 5;
    pub const LID: u8 = 6;
    pub const PKEY: u8 = 7;
    pub const GUID: u8 = 8;
    pub const CLIENT_REREGISTER: u8 = 9;
}

/// Values of [`QpEvents::kind`].
pub mod event_queue_type {
    pub const QP: u8 = 0;
}

/// Values of [`CqError::syndrome`].
pub mod cq_error_syndrome {
    pub const OVERRUN: u8 = 1;
    pub const ACCESS_VIOLATION: u8 = 2;
}
