//! Sets of counters, which queues name.

use crate::layout;

layout! {
    /// The reply to ALLOC_Q_COUNTER.
    pub struct AllocQCounterOut("alloc_q_counter_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        counter_set_id: u8 = 0x58, 8;
    }

    /// DEALLOC_Q_COUNTER.
    pub struct DeallocQCounterIn("dealloc_q_counter_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        counter_set_id: u8 = 0x58, 8;
    }

    /// QUERY_Q_COUNTER.
    pub struct QueryQCounterIn("query_q_counter_in", 0x20) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        clear: bool = 0xc0, 1;
        counter_set_id: u8 = 0xf8, 8;
    }

    /// The reply to QUERY_Q_COUNTER.
    pub struct QueryQCounterOut("query_q_counter_out", 0x100) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
        rx_write_requests: u32 = 0x80, 32;
        rx_read_requests: u32 = 0xc0, 32;
        rx_atomic_requests: u32 = 0x100, 32;
        out_of_buffer: u32 = 0x180, 32;
    }
}
