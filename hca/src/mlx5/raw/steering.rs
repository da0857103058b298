//! Which frames reach the raw queue. The rules are narrow, so that none can capture RoCE.

use crate::Result;
use crate::mlx5::Adapter;
use crate::mlx5::layout::{
    ACTION_FORWARD, CreateFlowGroupIn, CreateFlowTableIn, DESTINATION_TIR, DeleteFteIn,
    DestFormatStruct, DestroyFlowGroupIn, DestroyFlowTableIn, MATCH_OUTER_HEADERS, MatchHeaders,
    SetFlowTableRootIn, SetFteIn, TABLE_TYPE_NIC_RX, command,
};
use crate::mlx5::object::{Object, Stack};

/// An EtherType and an IP protocol.
type Rule = (u16, u8);

/// The masks of the groups, and their entries: ARP; ICMP and ICMPv6.
const GROUPS: [(Rule, &[Rule]); 2] =
    [((u16::MAX, 0), &[(0x0806, 0)]), ((u16::MAX, u8::MAX), &[(0x0800, 1), (0x86dd, 58)])];
/// The smallest size that Linux asks for, apart from a single entry.
const LOG_TABLE_LEN: u8 = 7;

fn headers((ethertype, protocol): Rule) -> MatchHeaders {
    *MatchHeaders::new().set_ethertype(ethertype).set_ip_protocol(protocol)
}

/// Makes a root flow table that sends control frames to `tir`.
pub(super) fn steer(adapter: &Adapter, stack: &mut Stack, tir: u32) -> Result<()> {
    let mut table = Table::new(adapter, stack)?;
    for (mask, rules) in GROUPS {
        let group = table.add_group(mask, rules.len() as u32)?;
        rules.iter().try_for_each(|&rule| table.add_entry(group, rule, tir))?;
    }
    table.make_root()
}

struct Table<'a> {
    adapter: &'a Adapter,
    stack: &'a mut Stack,
    id: u32,
    entries: u32,
}

impl<'a> Table<'a> {
    fn new(adapter: &'a Adapter, stack: &'a mut Stack) -> Result<Self> {
        let mut request = *CreateFlowTableIn::new().set_table_type(TABLE_TYPE_NIC_RX);
        request.flow_table_context_mut().set_log_size(LOG_TABLE_LEN);
        let id = adapter.firmware.run(command::CREATE_FLOW_TABLE, &request)?.table_id();
        let destroy = *DestroyFlowTableIn::new().set_table_id(id);
        stack.push(Object::new(&adapter.firmware, command::DESTROY_FLOW_TABLE, &destroy));
        Ok(Self { adapter, stack, id, entries: 0 })
    }

    fn add_group(&mut self, mask: Rule, len: u32) -> Result<u32> {
        let firmware = &self.adapter.firmware;
        let mut request = *CreateFlowGroupIn::new().set_table_id(self.id);
        request.set_start_flow_index(self.entries).set_end_flow_index(self.entries + len - 1);
        request.set_match_criteria_enable(MATCH_OUTER_HEADERS);
        request.match_criteria_mut().set_outer_headers(&headers(mask));
        let group = firmware.run(command::CREATE_FLOW_GROUP, &request)?.group_id();
        let destroy = *DestroyFlowGroupIn::new().set_table_id(self.id).set_group_id(group);
        self.stack.push(Object::new(firmware, command::DESTROY_FLOW_GROUP, &destroy));
        Ok(group)
    }

    fn add_entry(&mut self, group: u32, rule: Rule, tir: u32) -> Result<()> {
        let firmware = &self.adapter.firmware;
        let mut request = *SetFteIn::new().set_table_id(self.id).set_flow_index(self.entries);
        let context = request.flow_context_mut();
        context.set_group_id(group).set_action(ACTION_FORWARD).set_destination_list_size(1);
        context.match_value_mut().set_outer_headers(&headers(rule));
        let destination =
            *DestFormatStruct::new().set_destination_type(DESTINATION_TIR).set_destination_id(tir);
        firmware.run_with(command::SET_FLOW_TABLE_ENTRY, &request, destination.bytes(), 0)?;
        let delete = *DeleteFteIn::new().set_table_id(self.id).set_flow_index(self.entries);
        self.stack.push(Object::new(firmware, command::DELETE_FLOW_TABLE_ENTRY, &delete));
        self.entries += 1;
        Ok(())
    }

    /// It is the root until it is destroyed.
    fn make_root(self) -> Result<()> {
        let request = *SetFlowTableRootIn::new().set_table_id(self.id);
        self.adapter.firmware.run(command::SET_FLOW_TABLE_ROOT, &request).map(drop)
    }
}
