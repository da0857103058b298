//! Sets of counters, which QPs and raw receive queues name.

use ferrib_hca::mlx5::layout::{
    AllocQCounterOut, DeallocQCounterIn, Layout, QueryQCounterIn, QueryQCounterOut,
};

use super::{Call, Outcome};
use crate::engine::CounterSet;
use crate::verdict::require;

impl Call<'_> {
    pub(super) fn alloc_counters(&mut self) -> Outcome {
        let limit = self.caps.max_qp_cnt().min(u8::MAX.into());
        require!(limit > 0, BadOperation, "counter sets are not offered");
        let number = self.cx.shared.counters.insert(limit.into(), |_| CounterSet::default())?;
        self.reply(AllocQCounterOut::new().set_counter_set_id(number as u8))
    }

    pub(super) fn dealloc_counters(&mut self) -> Outcome {
        let number = DeallocQCounterIn::parse(self.input).counter_set_id();
        self.cx.shared.counters.remove(number.into()).map(drop)
    }

    pub(super) fn query_counters(&mut self) -> Outcome {
        let request = QueryQCounterIn::parse(self.input);
        let set = self.cx.shared.counters.find(request.counter_set_id().into())?;
        let set = if request.clear() { std::mem::take(set) } else { *set };
        let mut reply = QueryQCounterOut::new();
        reply.set_rx_write_requests(set.writes.0).set_rx_read_requests(set.reads.0);
        self.reply(reply.set_rx_atomic_requests(set.atomics.0).set_out_of_buffer(set.no_buffer.0))
    }

    /// Checks the set that a queue names. Zero is none.
    pub(super) fn counter_set(&mut self, number: u8) -> Outcome {
        if number == 0 { Ok(()) } else { self.cx.shared.counters.find(number.into()).map(drop) }
    }
}
