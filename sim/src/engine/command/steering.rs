//! The commands that steer frames: flow tables, receive interfaces (TIRs) and their tables (RQTs).

use ferrib_hca::mlx5::layout::{
    self, Layout, Rqtc, Tirc, dispatch_type, hash_function, miss_action, self_loopback,
};

use super::{Call, Outcome};
use crate::engine::limits;
use crate::engine::raw::{Destination, FlowTable, Raw, Rqt, Target, Tir};
use crate::verdict::{Refusal, Status, require};

impl Raw {
    /// Counts a flow entry as a user of its destination, or no longer.
    fn count_entry(&mut self, to: Destination, is_new: bool) {
        match to {
            Destination::Drop => {}
            Destination::Tir(number) => self.tirs.count_user(number, is_new),
            Destination::Table(number) => self.tables.count_user(number, is_new),
        }
    }

    fn count_tir(&mut self, context: &Tirc, is_new: bool) {
        self.domains.count_user(context.transport_domain(), is_new);
        match context.disp_type() {
            dispatch_type::DIRECT => self.rqs.count_user(context.inline_rqn(), is_new),
            _ => self.rqts.count_user(context.indirect_table(), is_new),
        }
    }

    /// The queues of a table that has room for `capacity`.
    fn queue_list(
        &mut self,
        context: &Rqtc,
        list: &[u8],
        capacity: u16,
    ) -> Result<Vec<u32>, Refusal> {
        let len = context.rqt_actual_size();
        require!(
            len.is_power_of_two() && len <= capacity,
            BadParameter,
            "an RQT cannot have {len} queues"
        );
        let words = list.as_chunks().0.iter().take(len.into());
        require!(words.len() == usize::from(len), BadInputLength, "it lacks some of {len} queues");
        words
            .map(|&word| u32::from_be_bytes(word))
            .map(|rq| self.rqs.find(rq).map(|_| rq))
            .collect()
    }

    /// Checks that a table at `level` may send frames on to table `next`. So none goes round.
    fn check_level(&mut self, level: u8, next: u32) -> Outcome {
        require!(
            self.tables.find(next)?.level > level,
            BadParameter,
            "table {next:#x} is of no higher level"
        );
        Ok(())
    }

    fn miss_table(
        &mut self,
        level: u8,
        context: &layout::FlowTableContext,
    ) -> Result<Destination, Refusal> {
        match context.table_miss_action() {
            miss_action::DEFAULT => Ok(Destination::Drop),
            miss_action::FORWARD => {
                self.check_level(level, context.table_miss_id())?;
                Ok(Destination::Table(context.table_miss_id()))
            }
            other => Err(Refusal::new(Status::BadParameter, format!("miss action {other}"))),
        }
    }
}

impl Call<'_> {
    pub(super) fn create_rqt(&mut self) -> Outcome {
        let (request, list) = self.request::<layout::CreateRqtIn>();
        let capacity = request.rqt_context().rqt_max_size();
        require!(capacity <= 1 << limits::LOG_RQT_LEN, ExceedsLimit, "the RQT is too long");
        let raw = &mut self.queues.raw;
        let rqs = raw.queue_list(request.rqt_context(), list, capacity)?;
        let number = raw
            .rqts
            .insert(1 << self.caps.log_max_rqt(), |_| Rqt { rqs: rqs.clone(), capacity })?;
        rqs.into_iter().for_each(|rq| raw.rqs.hold(rq));
        self.reply(layout::CreateRqtOut::new().set_rqtn(number))
    }

    pub(super) fn modify_rqt(&mut self) -> Outcome {
        let (request, list) = self.request::<layout::ModifyRqtIn>();
        require!(request.bitmask().rqn_list(), BadParameter, "only an RQT's queues can be changed");
        let raw = &mut self.queues.raw;
        let capacity = raw.rqts.find(request.rqtn())?.capacity;
        let rqs = raw.queue_list(request.ctx(), list, capacity)?;
        rqs.iter().for_each(|&rq| raw.rqs.hold(rq));
        let old = std::mem::replace(&mut raw.rqts.find(request.rqtn())?.rqs, rqs);
        old.into_iter().for_each(|rq| raw.rqs.release(rq));
        Ok(())
    }

    pub(super) fn destroy_rqt(&mut self) -> Outcome {
        let raw = &mut self.queues.raw;
        let rqt = raw.rqts.remove(layout::DestroyRqtIn::parse(self.input).rqtn())?;
        rqt.rqs.into_iter().for_each(|rq| raw.rqs.release(rq));
        Ok(())
    }

    pub(super) fn create_tir(&mut self) -> Outcome {
        let context = *layout::CreateTirIn::parse(self.input).ctx();
        let raw = &mut self.queues.raw;
        require!(
            context.rx_hash_fn() <= hash_function::TOEPLITZ,
            BadParameter,
            "no such hash function"
        );
        raw.domains.find(context.transport_domain())?;
        match context.disp_type() {
            dispatch_type::DIRECT => raw.rqs.find(context.inline_rqn()).map(drop),
            dispatch_type::INDIRECT => raw.rqts.find(context.indirect_table()).map(drop),
            other => Err(Refusal::new(Status::BadParameter, format!("disp_type {other}"))),
        }?;
        let tir = Tir { context, takes_own_multicast: true };
        let number = raw.tirs.insert(1 << self.caps.log_max_tir(), |_| tir)?;
        raw.count_tir(&context, true);
        self.reply(layout::CreateTirOut::new().set_tirn(number))
    }

    pub(super) fn modify_tir(&mut self) -> Outcome {
        let request = layout::ModifyTirIn::parse(self.input);
        let given = request.ctx();
        require!(
            given.rx_hash_fn() <= hash_function::TOEPLITZ,
            BadParameter,
            "no such hash function"
        );
        let tir = self.queues.raw.tirs.find(request.tirn())?;
        if request.bitmask().self_lb_en() {
            tir.takes_own_multicast = given.self_lb_block() & self_loopback::MULTICAST != 0;
        }
        if request.bitmask().hash() {
            (tir.context)
                .set_rx_hash_fn(given.rx_hash_fn())
                .set_rx_hash_symmetric(given.rx_hash_symmetric())
                .set_rx_hash_toeplitz_key(given.rx_hash_toeplitz_key())
                .set_rx_hash_field_selector_outer(given.rx_hash_field_selector_outer());
        }
        Ok(())
    }

    pub(super) fn destroy_tir(&mut self) -> Outcome {
        let raw = &mut self.queues.raw;
        let tir = raw.tirs.remove(layout::DestroyTirIn::parse(self.input).tirn())?;
        raw.count_tir(&tir.context, false);
        Ok(())
    }

    /// The table that the command names. Every flow command has these fields in the same place.
    fn table_number(&self) -> Result<u32, Refusal> {
        let request = layout::DestroyFlowTableIn::parse(self.input);
        let own = request.table_type() == layout::TABLE_TYPE_NIC_RX && !request.other_vport();
        require!(own, BadParameter, "only this vport's receive tables are modelled");
        Ok(request.table_id())
    }

    fn table(&mut self) -> Result<&mut FlowTable, Refusal> {
        let number = self.table_number()?;
        self.queues.raw.tables.find(number)
    }

    pub(super) fn create_table(&mut self) -> Outcome {
        self.table_number()?;
        let context = *layout::CreateFlowTableIn::parse(self.input).flow_table_context();
        require!(
            context.log_size() <= limits::LOG_FLOW_TABLE_LEN,
            ExceedsLimit,
            "the table is too long"
        );
        let raw = &mut self.queues.raw;
        let miss = raw.miss_table(context.level(), &context)?;
        let table = FlowTable::new(context.log_size(), context.level(), miss);
        let number = raw.tables.insert(1 << limits::LOG_FLOW_TABLES, |_| table)?;
        raw.count_entry(miss, true);
        self.reply(layout::CreateFlowTableOut::new().set_table_id(number))
    }

    pub(super) fn modify_table(&mut self) -> Outcome {
        let request = layout::ModifyFlowTableIn::parse(self.input);
        let select = request.modify_field_select();
        require!(
            select == layout::MODIFY_MISS_TABLE,
            BadParameter,
            "only the miss table can be changed"
        );
        let level = self.table()?.level;
        let miss = self.queues.raw.miss_table(level, request.flow_table_context())?;
        let old = std::mem::replace(&mut self.table()?.miss, miss);
        self.queues.raw.count_entry(miss, true);
        self.queues.raw.count_entry(old, false);
        Ok(())
    }

    /// A modifier of 1 leaves the vport without a root.
    pub(super) fn set_root(&mut self) -> Outcome {
        let connect = layout::SetFlowTableRootIn::parse(self.input).op_mod() == 0;
        if connect {
            self.table()?;
        } else {
            self.cx.verdicts.unproven("a root is disconnected, which Linux does only for IPoIB");
        }
        self.queues.raw.root = Some(self.table_number()?).filter(|_| connect);
        Ok(())
    }

    pub(super) fn destroy_table(&mut self) -> Outcome {
        let groups = self.table()?.groups.describe_count();
        require!(groups.is_none(), ResourceBusy, "it still has {}", groups.unwrap_or_default());
        let number = self.table_number()?;
        let table = self.queues.raw.tables.remove(number)?;
        self.queues.raw.root.take_if(|root| *root == number);
        self.queues.raw.count_entry(table.miss, false);
        Ok(())
    }

    pub(super) fn create_group(&mut self) -> Outcome {
        let request = layout::CreateFlowGroupIn::parse(self.input);
        let number = self.table()?.add_group(&request)?;
        self.reply(layout::CreateFlowGroupOut::new().set_group_id(number))
    }

    pub(super) fn destroy_group(&mut self) -> Outcome {
        let number = layout::DestroyFlowGroupIn::parse(self.input).group_id();
        self.table()?.groups.remove(number).map(drop)
    }

    /// A modifier of 1 replaces what an entry does.
    pub(super) fn set_entry(&mut self) -> Outcome {
        let (request, list) = self.request::<layout::SetFteIn>();
        let context = request.flow_context();
        let first = layout::DestFormatStruct::parse(list);
        let (level, id) = (self.table()?.level, first.destination_id());
        let raw = &mut self.queues.raw;
        let to = match (context.action(), context.destination_list_size(), first.destination_type())
        {
            (layout::ACTION_DROP, 0, _) => Destination::Drop,
            (layout::ACTION_FORWARD, 1, layout::DESTINATION_TIR) => {
                raw.tirs.find(id).map(|_| Destination::Tir(id))?
            }
            (layout::ACTION_FORWARD, 1, layout::DESTINATION_TABLE) => {
                raw.check_level(level, id).map(|()| Destination::Table(id))?
            }
            _ => {
                return Err(Refusal::new(
                    Status::BadParameter,
                    "an entry drops, or forwards to one TIR or table",
                ));
            }
        };
        let target = Target { to, flow_tag: context.flow_tag() };
        let index = request.flow_index();
        if request.op_mod() == 0 {
            self.table()?.add_entry(
                index,
                context.group_id(),
                *context.match_value().outer_headers(),
                target,
            )?;
        } else {
            let old = std::mem::replace(self.table()?.target(index)?, target);
            self.queues.raw.count_entry(old.to, false);
        }
        self.queues.raw.count_entry(to, true);
        Ok(())
    }

    pub(super) fn delete_entry(&mut self) -> Outcome {
        let index = layout::DeleteFteIn::parse(self.input).flow_index();
        let to = self.table()?.remove_entry(index)?;
        self.queues.raw.count_entry(to, false);
        Ok(())
    }
}
