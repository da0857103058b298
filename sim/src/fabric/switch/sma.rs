//! The switch's subnet management agent: its attributes, and the forwarding tables among them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use ferrib_wire::internal::{
    GuidInfo, LinearForwardingTable, MulticastForwardingTable, PKeyTable, SlToVlTable, SwitchInfo,
};
use ferrib_wire::mad::smp::{
    Capabilities, NodeDescription, NodeInfo, NodeType, PhysicalState, PortInfo, PortState,
};
use ferrib_wire::mad::{Attribute, Mad, Method, Status, Text, Timeout};
use ferrib_wire::{Gid, Guid, Lid, Mtu, PKey};

use super::Action;
use crate::fabric::naming;
use crate::fabric::region::Region;
use crate::fabric::tables::{SWITCH, Tables};
use crate::sma::{edr_port, m_key};

const NO_PORT: u8 = LinearForwardingTable::NO_PORT;
const UNICAST_LIDS: u16 = Lid::MULTICAST_BASE.0;
const GROUPS: u16 = 4096;

type Answer<T> = Result<T, Status>;

pub(super) struct Sma {
    description: NodeDescription,
    guid: Guid,
    info: SwitchInfo,
    /// Port 0 is the switch itself.
    ports: Vec<PortInfo>,
    pkeys: PKeyTable,
    linear: Vec<u8>,
    /// By block of groups, then by position, which is a set of 16 ports.
    multicast: BTreeMap<(u16, u8), MulticastForwardingTable>,
    guard: m_key::Guard,
    tables: Arc<Region<Tables>>,
}

/// A 4X EDR port with one data lane and no link.
fn unplugged_port() -> PortInfo {
    let mut port = edr_port();
    port.set_neighbor_mtu(Some(Mtu::Bytes4096)).set_vl_capacity(1).set_operational_vls(1);
    port.with_state(PortState::DOWN).with_physical_state(PhysicalState::POLLING)
}

fn own_port() -> PortInfo {
    let mut port = unplugged_port();
    port.set_capabilities(
        Capabilities::TRAP | Capabilities::SYSTEM_GUID | Capabilities::EXTENDED_SPEEDS,
    );
    port.set_gid_prefix(Gid::DEFAULT_PREFIX).set_guid_capacity(1);
    port.set_response_time(Timeout::new(16));
    port.with_state(PortState::ACTIVE).with_physical_state(PhysicalState::LINK_UP)
}

impl Sma {
    pub fn new(name: &str, ports: u8, tables: Arc<Region<Tables>>) -> Self {
        let description = format!("ferrib switch {name}");
        let mut pkeys = [PKey(0); 32];
        pkeys[0] = PKey::DEFAULT;
        Self {
            guid: naming::guid(&description),
            description: NodeDescription::new().with_text(Text::new(description)),
            info: SwitchInfo::new()
                .with_linear_capacity(UNICAST_LIDS)
                .with_multicast_capacity(GROUPS),
            ports: [own_port()].into_iter().chain(vec![unplugged_port(); ports.into()]).collect(),
            pkeys: PKeyTable::new().with_pkeys(pkeys),
            linear: vec![NO_PORT; UNICAST_LIDS.into()],
            multicast: BTreeMap::new(),
            guard: m_key::Guard::default(),
            tables,
        }
    }

    pub fn add_port(&mut self) {
        self.ports.push(unplugged_port());
    }

    pub fn lid(&self) -> Lid {
        self.ports[0].lid()
    }

    pub fn sm_lid(&self) -> Lid {
        self.ports[0].sm_lid()
    }

    pub fn port_of(&self, lid: Lid) -> u8 {
        let entry = self.linear.get(usize::from(lid.0)).filter(|_| lid <= self.info.linear_top());
        entry.copied().unwrap_or(NO_PORT)
    }

    /// The ports of a multicast group.
    pub fn group(&self, lid: Lid) -> impl Iterator<Item = u8> {
        let index = lid.0.wrapping_sub(Lid::MULTICAST_BASE.0);
        let block = self.multicast.range((index / 32, 0)..=(index / 32, u8::MAX));
        block.flat_map(move |(&(_, position), table)| {
            let mask = table.masks()[usize::from(index % 32)];
            (0..16).filter(move |bit| mask >> bit & 1 != 0).map(move |bit| position * 16 + bit)
        })
    }

    pub fn passes_data(&self, port: u8) -> bool {
        let state = self.ports.get(usize::from(port)).map(PortInfo::state);
        matches!(state, Some(PortState::ARMED | PortState::ACTIVE))
    }

    pub fn is_disabled(&self, port: u8) -> bool {
        let port = self.ports.get(usize::from(port));
        port.is_some_and(|port| port.physical_state() == PhysicalState::DISABLED)
    }

    pub fn link_changed(&mut self, port: u8, up: bool) {
        let Some(port) = self.ports.get_mut(usize::from(port)) else { return };
        self.info.set_port_state_change(true);
        port.set_state(if up { PortState::INIT } else { PortState::DOWN });
        if port.physical_state() != PhysicalState::DISABLED {
            port.set_physical_state(if up {
                PhysicalState::LINK_UP
            } else {
                PhysicalState::POLLING
            });
        }
    }

    /// Whether `smp` has the M_Key, or needs none.
    pub fn admits(&mut self, smp: &Mad, now: Instant) -> bool {
        self.guard.admits(&mut self.ports[0], smp, now)
    }

    /// Carries out a Get or a Set that came in by `ingress`, and gives the response.
    pub fn answer(
        &mut self,
        smp: &Mad,
        ingress: u8,
        now: Instant,
        actions: &mut VecDeque<Action>,
    ) -> Option<Mad> {
        if !matches!(smp.method(), Method::GET | Method::SET) || !self.admits(smp, now) {
            return None;
        }
        if smp.base_version() != 1 || smp.class_version() != 1 {
            return Some(smp.response(Status::BAD_VERSION));
        }
        let set = if smp.method() == Method::SET { self.set(smp, actions) } else { Ok(()) };
        Some(match self.get(smp, ingress) {
            Ok(response) => response.response(set.err().unwrap_or(Status::OK)),
            Err(status) => smp.response(status),
        })
    }

    /// The request, with the attribute that it names.
    fn get(&self, smp: &Mad, ingress: u8) -> Answer<Mad> {
        let modifier = smp.modifier();
        Ok(match smp.attribute_id() {
            NodeDescription::ID => smp.with_attribute(&self.description),
            NodeInfo::ID => smp.with_attribute(&self.node_info(ingress)),
            SwitchInfo::ID => smp.with_attribute(&self.info),
            PortInfo::ID => {
                let mut port = self.ports[self.port_index(modifier)?].with_local_port(ingress);
                if !m_key::is_readable(&self.ports[0], smp) {
                    port.set_m_key(0);
                }
                smp.with_attribute(&port)
            }
            GuidInfo::ID if modifier == 0 => smp.with_data(&self.guid.0.to_be_bytes()),
            PKeyTable::ID if modifier == 0 => smp.with_attribute(&self.pkeys),
            GuidInfo::ID | PKeyTable::ID => return Err(Status::INVALID_FIELD),
            // With one data lane, every service level maps to it.
            SlToVlTable::ID => smp.with_attribute(&SlToVlTable::new()),
            LinearForwardingTable::ID => smp.with_data(&self.linear[linear_block(modifier)?]),
            MulticastForwardingTable::ID => {
                let table = self.multicast.get(&self.multicast_block(modifier)?);
                smp.with_attribute(table.unwrap_or(&MulticastForwardingTable::new()))
            }
            _ => return Err(Status::UNSUPPORTED),
        })
    }

    fn node_info(&self, ingress: u8) -> NodeInfo {
        let mut info = NodeInfo::new();
        info.set_base_version(1).set_class_version(1).set_node_type(NodeType::SWITCH);
        info.set_system_guid(self.guid).set_node_guid(self.guid).set_port_guid(self.guid);
        info.set_port_count((self.ports.len() - 1) as u8).set_local_port(ingress);
        info.with_partition_capacity(32).with_vendor_id((self.guid.0 >> 40) as u32)
    }

    fn set(&mut self, smp: &Mad, actions: &mut VecDeque<Action>) -> Answer<()> {
        let modifier = smp.modifier();
        match smp.attribute_id() {
            SwitchInfo::ID => self.set_switch_info(&smp.attribute())?,
            PortInfo::ID => match self.port_index(modifier)? {
                0 => self.set_own_port(&smp.attribute())?,
                port => actions.push_back(self.set_port(port as u8, &smp.attribute())?),
            },
            PKeyTable::ID if modifier == 0 => self.pkeys = smp.attribute(),
            PKeyTable::ID => return Err(Status::INVALID_FIELD),
            SlToVlTable::ID => {}
            LinearForwardingTable::ID => {
                let block = linear_block(modifier)?;
                self.linear[block.clone()].copy_from_slice(smp.data());
                self.publish(block.start as u16..block.end as u16);
            }
            MulticastForwardingTable::ID => {
                self.multicast.insert(self.multicast_block(modifier)?, smp.attribute());
            }
            _ => return Err(Status::UNSUPPORTED),
        }
        Ok(())
    }

    fn set_switch_info(&mut self, new: &SwitchInfo) -> Answer<()> {
        let old_top = self.info.linear_top();
        let top = new.linear_top();
        if top.0 >= UNICAST_LIDS {
            return Err(Status::INVALID_FIELD);
        }
        self.info.set_linear_top(top).set_lifetime(new.lifetime());
        if new.port_state_change() {
            self.info.set_port_state_change(false);
        }
        self.publish(old_top.min(top).0..old_top.max(top).0 + 1);
        Ok(())
    }

    /// Shows senders the ports of these LIDs.
    fn publish(&self, lids: std::ops::Range<u16>) {
        lids.map(Lid).for_each(|lid| self.tables.set_lid(lid, self.port_of(lid)));
    }

    fn set_own_port(&mut self, new: &PortInfo) -> Answer<()> {
        if new.lid().0 >= UNICAST_LIDS || new.sm_lid().0 >= UNICAST_LIDS {
            return Err(Status::INVALID_FIELD);
        }
        let own = &mut self.ports[usize::from(SWITCH)];
        own.set_lid(new.lid()).set_sm_lid(new.sm_lid()).set_sm_sl(new.sm_sl());
        own.set_gid_prefix(new.gid_prefix()).set_subnet_timeout(new.subnet_timeout());
        m_key::set(own, new);
        Ok(())
    }

    fn set_port(&mut self, number: u8, new: &PortInfo) -> Answer<Action> {
        let port = &mut self.ports[usize::from(number)];
        let state = match (port.state(), new.state()) {
            (old, PortState::NO_CHANGE | PortState::DOWN) => old,
            (PortState::INIT, PortState::ARMED) => PortState::ARMED,
            (PortState::ARMED, PortState::ACTIVE) => PortState::ACTIVE,
            _ => return Err(Status::INVALID_FIELD),
        };
        let physical = match new.physical_state() {
            PhysicalState::NO_CHANGE => None,
            wanted @ (PhysicalState::POLLING | PhysicalState::DISABLED) => Some(wanted),
            _ => return Err(Status::INVALID_FIELD),
        };
        port.set_physical_state(physical.unwrap_or(port.physical_state())).set_state(state);
        port.set_neighbor_mtu(new.neighbor_mtu().or(port.neighbor_mtu()));
        port.set_head_of_queue_life(new.head_of_queue_life());
        port.set_vl_stall_count(new.vl_stall_count()).set_vl_high_limit(new.vl_high_limit());
        port.set_local_physical_errors(new.local_physical_errors());
        port.set_overrun_errors(new.overrun_errors());
        let retrain = physical.is_some() || new.state() == PortState::DOWN;
        Ok(if retrain { Action::Retrain(number) } else { Action::UpdateBypass })
    }

    /// The top bit of the modifier only says that the manager knows of extended speeds.
    fn port_index(&self, modifier: u32) -> Answer<usize> {
        let index = (modifier & !(1 << 31)) as usize;
        if index < self.ports.len() { Ok(index) } else { Err(Status::INVALID_FIELD) }
    }

    fn multicast_block(&self, modifier: u32) -> Answer<(u16, u8)> {
        let (block, position) = MulticastForwardingTable::block_and_position(modifier);
        let exists = block < GROUPS / 32 && usize::from(position) * 16 < self.ports.len();
        if exists { Ok((block, position)) } else { Err(Status::INVALID_FIELD) }
    }
}

fn linear_block(modifier: u32) -> Answer<std::ops::Range<usize>> {
    let start = modifier as usize * 64;
    if start < UNICAST_LIDS.into() { Ok(start..start + 64) } else { Err(Status::INVALID_FIELD) }
}
