//! Keeps the switch's tables equal to what the subnet calls for.
//!
//! One Set is under way at a time, so that a repeated one can never undo a later one.

use std::collections::BTreeMap;

use ferrib_wire::Lid;
use ferrib_wire::internal::{LinearForwardingTable, MulticastForwardingTable, SwitchInfo};
use ferrib_wire::mad::Mad;

use super::smp::set;
use super::subnet::Subnet;

const LIDS_PER_BLOCK: u16 = 64;
const GROUPS_PER_BLOCK: u16 = 32;
const PORTS_PER_MASK: u8 = 16;

/// The unicast table by block, up to the highest LID.
pub(super) fn unicast(subnet: &Subnet) -> BTreeMap<u16, LinearForwardingTable> {
    let count = usize::from(settings(subnet).linear_top().get() / LIDS_PER_BLOCK) + 1;
    let mut blocks = vec![[LinearForwardingTable::NO_PORT; LIDS_PER_BLOCK as usize]; count];
    for (&port, endpoint) in &subnet.endpoints {
        let lid = endpoint.lid().get();
        blocks[usize::from(lid / LIDS_PER_BLOCK)][usize::from(lid % LIDS_PER_BLOCK)] = port;
    }
    (0..).zip(blocks.into_iter().map(LinearForwardingTable::from)).collect()
}

/// The multicast table by block and position, wherever a group has a member.
pub(super) fn multicast(subnet: &Subnet) -> BTreeMap<(u16, u8), MulticastForwardingTable> {
    let ports: BTreeMap<_, _> = subnet.endpoints.iter().map(|(&n, port)| (port.gid(), n)).collect();
    let mut blocks = BTreeMap::<_, [u16; GROUPS_PER_BLOCK as usize]>::new();
    for (mlid, member) in subnet.groups.receivers() {
        let Some(port) = ports.get(&member) else { continue };
        let index = mlid.get() - Lid::MULTICAST_BASE.get();
        let masks = blocks.entry((index / GROUPS_PER_BLOCK, port / PORTS_PER_MASK)).or_default();
        masks[usize::from(index % GROUPS_PER_BLOCK)] |= 1 << (port % PORTS_PER_MASK);
    }
    let table = |masks| MulticastForwardingTable::new().with_masks(masks);
    blocks.into_iter().map(|(key, masks)| (key, table(masks))).collect()
}

/// The switch's settings, with the limits of its tables as they should be.
pub(super) fn settings(subnet: &Subnet) -> SwitchInfo {
    // The limit never falls, so ports that an earlier manager set up are not cut off meanwhile.
    let lids = subnet.endpoints.values().map(|endpoint| endpoint.lid());
    let top = lids.fold(subnet.switch.linear_top(), Lid::max);
    let info = subnet.switch.with_port_state_change(false).with_multicast_top(subnet.groups.top());
    info.with_linear_top(top)
}

#[derive(Default)]
pub(super) struct Routes {
    /// Each Set that the switch should have seen, by attribute and modifier.
    wanted: BTreeMap<(u16, u32), Mad>,
    /// Those that it has not.
    unwritten: BTreeMap<(u16, u32), Mad>,
    under_way: Option<Mad>,
}

fn key(smp: &Mad) -> (u16, u32) {
    (smp.attribute_id(), smp.modifier())
}

impl Routes {
    pub fn is_written(&self, subnet: &Subnet) -> bool {
        !subnet.reroute && self.unwritten.is_empty() && self.under_way.is_none()
    }

    /// The next Set, unless one is under way.
    pub fn next(&mut self, subnet: &mut Subnet) -> Option<Mad> {
        if self.under_way.is_some() {
            return None;
        }
        self.plan(subnet);
        // Last first: a table is filled in before the limit that exposes it is raised.
        self.under_way = self.unwritten.pop_last().map(|(_, smp)| smp);
        self.under_way
    }

    fn plan(&mut self, subnet: &mut Subnet) {
        if !std::mem::take(&mut subnet.reroute) {
            return;
        }
        let modifier = |(block, position)| MulticastForwardingTable::modifier(block, position);
        let unicast = unicast(subnet).into_iter().map(|(block, table)| set(block.into(), &table));
        let multicast = multicast(subnet).into_iter().map(|(at, table)| set(modifier(at), &table));
        let all = unicast.chain(multicast).chain([set(0, &settings(subnet))]);
        let old = std::mem::replace(&mut self.wanted, all.map(|smp| (key(&smp), smp)).collect());
        let changed = self.wanted.iter().filter(|(key, smp)| old.get(key) != Some(smp));
        self.unwritten.extend(changed);
        // Only multicast blocks are ever given up, and zeros empty them.
        let emptied = old.iter().filter(|(key, _)| !self.wanted.contains_key(key));
        self.unwritten.extend(emptied.map(|(&key, smp)| (key, smp.with_data(&[]))));
    }

    /// Has the switch's "a port changed" flag cleared. It shares an attribute with the limits.
    pub fn clear_change_flag(&mut self, subnet: &mut Subnet) {
        let smp = set(0, &settings(subnet).with_port_state_change(true));
        self.plan(subnet);
        self.unwritten.insert(key(&smp), smp);
    }

    /// Learns that the Set that was under way got through.
    pub fn written(&mut self) {
        self.under_way = None;
    }
}
