//! Takes one port from whatever state it is in to ACTIVE, an SMP at a time.
//!
//! Each port has its own bring-up, so one that does not answer holds back no other.

use ferrib_wire::internal::PKeyTable;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::{
    Capabilities, NodeDescription, NodeInfo, NodeType, PhysicalState, PortInfo, PortState,
};
use ferrib_wire::{Gid, Lid, PKey};

use super::Partitions;
use super::smp::{Target, get, set};
use super::subnet::{Endpoint, Lids, SUBNET_TIMEOUT, SWITCH, Subnet};

const PKEYS_PER_BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    ReadNode,
    ReadDescription,
    ReadPort,
    SetPKeys {
        block: u16,
    },
    SetAddress,
    AwaitRoutes,
    ArmLink,
    /// From here on, pulling the cable fails a step. Before, another node could have slipped in.
    CheckIdentity,
    ArmPort,
    ActivateLink,
    ActivatePort,
    Done,
}

/// What a bring-up needs next.
pub(super) enum Need {
    Smp(Target, Box<Mad>),
    /// The forwarding tables to be written.
    Routes,
    Nothing,
}

/// What a bring-up works with.
pub(super) struct Environment<'a> {
    pub subnet: &'a mut Subnet,
    pub lids: &'a mut Lids,
    pub partitions: &'a Partitions,
    /// Our LID as master. Without it, ports are only read.
    pub sm_lid: Option<Lid>,
}

pub(super) struct Bringup {
    /// The switch port that leads to it.
    link: u8,
    target: Target,
    step: Step,
    endpoint: Endpoint,
    lid: Lid,
}

/// `info`, with the fields whose zero means "as it is" cleared.
fn unchanged(mut info: PortInfo) -> PortInfo {
    info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE);
    info.set_link_down_default(PhysicalState::NO_CHANGE).set_client_reregister(false);
    *info.set_width_enabled(0).set_speed_enabled(0).set_extended_speed_enabled(0)
}

impl Bringup {
    pub fn new(link: u8, target: Target) -> Self {
        Self { link, target, step: Step::ReadNode, endpoint: Endpoint::default(), lid: Lid(0) }
    }

    /// Whether the port, as far as it has been read, runs some other subnet manager.
    pub fn found_manager(&self) -> bool {
        self.target != Target::Ourselves
            && self.endpoint.port.capabilities().contains(Capabilities::SM)
    }

    fn port_number(&self) -> u32 {
        if self.link == SWITCH { 0 } else { self.endpoint.node.local_port().into() }
    }

    fn link_info(&self, subnet: &Subnet) -> PortInfo {
        subnet.links.get(&self.link).copied().unwrap_or_default()
    }

    /// Both ends of a link must agree on its MTU and its VLs.
    fn agreed(&self, info: PortInfo, subnet: &Subnet) -> PortInfo {
        let port = self.endpoint.port.mtu_capacity();
        let link = subnet.links.get(&self.link).map_or(port, PortInfo::mtu_capacity);
        unchanged(info).with_neighbor_mtu(port.min(link)).with_operational_vls(1)
    }

    fn address(&self, env: &Environment<'_>) -> PortInfo {
        let mut info = self.agreed(self.endpoint.port, env.subnet);
        let can_reregister = info.capabilities().contains(Capabilities::CLIENT_REREGISTER);
        let known = env.subnet.endpoints.contains_key(&self.link);
        info.set_client_reregister(can_reregister && !known);
        info.set_lid(self.lid).set_lmc(0).set_gid_prefix(Gid::DEFAULT_PREFIX);
        *info
            .set_sm_lid(env.sm_lid.unwrap_or_default())
            .set_sm_sl(0)
            .set_subnet_timeout(SUBNET_TIMEOUT)
    }

    fn pkey_block(&self, block: u16) -> PKeyTable {
        let entry = |n| self.endpoint.pkeys.get(usize::from(block) * PKEYS_PER_BLOCK + n).copied();
        PKeyTable::new().with_pkeys(std::array::from_fn(|n| entry(n).unwrap_or_default()))
    }

    /// Skips what is already done, and says what the next step needs.
    pub fn need(&mut self, env: &Environment<'_>, routes_written: bool) -> Need {
        let link = self.link_info(env.subnet);
        let port = self.endpoint.port;
        let on_link =
            |state| set(self.link.into(), &self.agreed(link, env.subnet).with_state(state));
        let on_port = |state| set(self.port_number(), &unchanged(port).with_state(state));
        let (target, smp) = match self.step {
            Step::ReadNode | Step::CheckIdentity => (self.target, get::<NodeInfo>(0)),
            Step::ReadDescription => (self.target, get::<NodeDescription>(0)),
            Step::ReadPort => (self.target, get::<PortInfo>(self.port_number())),
            Step::SetPKeys { block } => (self.target, set(block.into(), &self.pkey_block(block))),
            Step::SetAddress => (self.target, set(self.port_number(), &self.address(env))),
            Step::AwaitRoutes if !routes_written => return Need::Routes,
            Step::ArmLink if link.state() == PortState::INIT => {
                (Target::Switch, on_link(PortState::ARMED))
            }
            Step::ArmPort if port.state() == PortState::INIT => {
                (self.target, on_port(PortState::ARMED))
            }
            Step::ActivateLink if link.state() != PortState::ACTIVE => {
                (Target::Switch, on_link(PortState::ACTIVE))
            }
            Step::ActivatePort if port.state() != PortState::ACTIVE => {
                (self.target, on_port(PortState::ACTIVE))
            }
            Step::Done => return Need::Nothing,
            _ => {
                self.step = self.following(env);
                return self.need(env, routes_written);
            }
        };
        Need::Smp(target, Box::new(smp))
    }

    fn following(&self, env: &Environment<'_>) -> Step {
        let blocks = self.endpoint.node.partition_capacity().div_ceil(PKEYS_PER_BLOCK as u16);
        let pkeys_from =
            |block| if block < blocks { Step::SetPKeys { block } } else { Step::SetAddress };
        match self.step {
            Step::ReadNode => Step::ReadDescription,
            Step::ReadDescription => Step::ReadPort,
            Step::ReadPort if env.sm_lid.is_some() => pkeys_from(0),
            Step::SetPKeys { block } => pkeys_from(block + 1),
            Step::SetAddress => Step::AwaitRoutes,
            Step::AwaitRoutes if self.link != SWITCH => Step::ArmLink,
            Step::ArmLink => Step::CheckIdentity,
            Step::CheckIdentity => Step::ArmPort,
            Step::ArmPort => Step::ActivateLink,
            Step::ActivateLink => Step::ActivatePort,
            _ => Step::Done,
        }
    }

    /// Whether a refusal only means that the answer to an earlier attempt was lost.
    pub fn was_repeated(&self, refusal: &Mad) -> bool {
        let wanted = match self.step {
            Step::ArmLink | Step::ArmPort => PortState::ARMED,
            Step::ActivateLink | Step::ActivatePort => PortState::ACTIVE,
            _ => return false,
        };
        refusal.attribute::<PortInfo>().state() >= wanted
    }

    /// Takes the answer to the current step's SMP.
    pub fn answered(
        &mut self,
        answer: &Mad,
        env: &mut Environment<'_>,
    ) -> Result<(), &'static str> {
        match self.step {
            Step::ReadNode => self.endpoint.node = answer.attribute(),
            Step::ReadDescription => self.endpoint.description = answer.attribute(),
            Step::ReadPort => self.plan(answer.attribute(), env)?,
            Step::SetAddress | Step::ArmPort | Step::ActivatePort => {
                self.endpoint.port = answer.attribute::<PortInfo>().with_client_reregister(false);
                if self.endpoint.lid() != self.lid {
                    return Err("it did not take its LID");
                }
                let was = env.subnet.endpoints.get(&self.link).map(|known| known.port.state());
                let is_new = self.endpoint.port.state() == PortState::INIT;
                // What we know of the switch's side is then stale, and so are the earlier steps.
                if is_new && self.link != SWITCH && was > Some(PortState::INIT) {
                    env.subnet.remove(self.link);
                    return Err("its link has been down meanwhile");
                }
                env.subnet.insert(self.link, self.endpoint.clone());
            }
            Step::ArmLink | Step::ActivateLink => {
                env.subnet.links.insert(self.link, answer.attribute());
            }
            Step::CheckIdentity
                if answer.attribute::<NodeInfo>().port_guid() != self.endpoint.guid() =>
            {
                return Err("another node took its place");
            }
            _ => {}
        }
        self.step = self.following(env);
        Ok(())
    }

    /// Chooses the LID and the P_Keys of the port that has just been read.
    fn plan(&mut self, port: PortInfo, env: &mut Environment<'_>) -> Result<(), &'static str> {
        let guid = self.endpoint.guid();
        let node = self.endpoint.node;
        if self.link != SWITCH && node.node_type() == NodeType::SWITCH {
            return Err("it is a second switch, which needs OpenSM");
        }
        self.endpoint.port = port;
        env.lids.adopt(guid, port.lid(), env.subnet);
        if env.sm_lid.is_some() {
            self.lid = env.lids.assign(guid, env.subnet).ok_or("there is no LID left")?;
        }
        self.endpoint.pkeys = match self.target {
            Target::Behind(_) => env.partitions.pkeys(guid).to_vec(),
            // Every limited member must be able to reach the SA.
            Target::Ourselves => [&[PKey::DEFAULT], env.partitions.pkeys(guid)].concat(),
            Target::Switch => vec![PKey::DEFAULT],
        };
        self.endpoint.pkeys.dedup_by(|a, b| a == b && a.is_full());
        self.endpoint.pkeys.truncate(node.partition_capacity().into());
        Ok(())
    }
}
