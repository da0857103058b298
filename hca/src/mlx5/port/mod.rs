//! Ports, and the three ways in which firmware describes them.

mod agent;
mod ethernet;
mod filter;
mod sma;
mod vport;

use std::sync::Arc;

pub(super) use ethernet::context as nic_context;
use ferrib_wire::mad::smp::{Capabilities as PortCapabilities, PortState};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Guid, PKey};
pub(super) use filter::GroupMacs;

use super::Adapter;
use super::firmware::{Capabilities, Firmware};
use super::layout::{PaosReg, port_status};
use crate::attributes::PortAttributes;
use crate::error::{at_most, during};
use crate::{Error, Result};

/// Who a function is on its fabric.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub node_guid: Guid,
    pub system_guid: Guid,
}

/// One way to ask about ports. Port numbers and indices have been checked.
trait Source: Send + Sync {
    fn identity(&self) -> Result<Identity>;
    fn node_description(&self) -> Result<String>;
    fn attributes(&self, port: u8) -> Result<PortAttributes>;
    fn gid(&self, port: u8, index: u16) -> Result<Gid>;
    fn pkeys(&self, port: u8) -> Result<Vec<PKey>>;
    fn change_capabilities(
        &self,
        port: u8,
        set: PortCapabilities,
        clear: PortCapabilities,
    ) -> Result<()>;

    fn as_ethernet(&self) -> Option<&ethernet::Ethernet> {
        None
    }
}

/// What never changes about a port.
pub(super) struct Port {
    pub number: u8,
    link_layer: LinkLayer,
    has_smi: bool,
    pub grh_required: bool,
}

impl Port {
    pub fn ensure_smi(&self) -> Result<()> {
        let reason = match self.link_layer {
            _ if self.has_smi => return Ok(()),
            LinkLayer::Ethernet => "its link layer is Ethernet",
            LinkLayer::InfiniBand => "this function is not allowed subnet management",
        };
        Err(Error::unsupported(format_args!("port {} has no QP0: {reason}", self.number)))
    }
}

pub(super) struct Ports {
    pub identity: Identity,
    ports: Vec<Port>,
    source: Box<dyn Source>,
}

impl Ports {
    /// Learns what the ports are, and raises their links.
    pub fn open(firmware: &Arc<Firmware>, capabilities: &Capabilities) -> Result<Self> {
        let source: Box<dyn Source> = match capabilities.link_layer() {
            LinkLayer::Ethernet => Box::new(ethernet::Ethernet::open(firmware, capabilities)?),
            _ if capabilities.general.ib_virt() => {
                Box::new(vport::Vport::new(firmware, capabilities))
            }
            _ => Box::new(sma::Sma::new(firmware, capabilities)),
        };
        let open = |number| open_port(firmware, &source.attributes(number)?);
        let ports = (1..=capabilities.general.num_ports()).map(open).collect::<Result<_>>()?;
        Ok(Self { identity: source.identity()?, ports, source })
    }

    pub fn count(&self) -> u8 {
        self.ports.len() as u8
    }

    pub fn get(&self, number: u8) -> Result<&Port> {
        self.ports.iter().find(|port| port.number == number).ok_or_else(|| match self.count() {
            1 => Error::invalid(format_args!("there is no port {number}, only port 1")),
            count => Error::invalid(format_args!("there is no port {number}, only 1 to {count}")),
        })
    }
}

fn open_port(firmware: &Firmware, attributes: &PortAttributes) -> Result<Port> {
    let &PortAttributes { number, link_layer, has_smi, grh_required, .. } = attributes;
    let is_virtual = firmware.function.product.virtual_function;
    if is_virtual && attributes.guid == Guid(0) {
        return Err(Error::unsupported(
            "this virtual function has port GUID 0. Assign its GUIDs on the physical function, \
             with `ip link set IFACE vf N node_guid GUID port_guid GUID state auto`",
        ));
    }
    // An Ethernet port's state is that of its vport, which says nothing about the physical port.
    if !is_virtual && (link_layer == LinkLayer::Ethernet || attributes.state == PortState::DOWN) {
        raise_link(firmware, number)?;
    }
    Ok(Port { number, link_layer, has_smi, grh_required })
}

fn raise_link(firmware: &Firmware, port: u8) -> Result<()> {
    let mut status = *PaosReg::new().set_local_port(port);
    let present =
        firmware.tolerate("asking whether its port is on", firmware.read_register(&status))?;
    if present.is_some_and(|present| present.admin_status() == port_status::UP) {
        return Ok(());
    }
    let outcome = firmware.write_register(status.set_admin_status(port_status::UP).set_ase(true));
    firmware.tolerate("switching its port on", outcome).map(drop)
}

impl Adapter {
    /// The present state of a port.
    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        self.ask("querying", port, |source| source.attributes(port))
    }

    /// An entry of a port's GID table. An unused one has GUID 0.
    pub fn gid(&self, port: u8, index: u16) -> Result<Gid> {
        self.ask("reading a GID of", port, |source| {
            at_most("the index", index, self.capabilities.gid_table_len().saturating_sub(1))?;
            source.gid(port, index)
        })
    }

    /// A port's whole partition table.
    pub fn pkeys(&self, port: u8) -> Result<Vec<PKey>> {
        self.ask("reading the partition table of", port, |source| source.pkeys(port))
    }

    /// Changes what a port tells the subnet that it can do. On Ethernet nobody would ask.
    pub fn set_capabilities(
        &self,
        port: u8,
        set: PortCapabilities,
        clear: PortCapabilities,
    ) -> Result<()> {
        self.ask("changing the capabilities of", port, |source| {
            source.change_capabilities(port, set, clear)
        })
    }

    /// The node's name on the subnet, escaped.
    pub fn node_description(&self) -> Result<String> {
        during("reading the node's description", || self.ports.source.node_description())
    }

    pub(super) fn last_pkey_index(&self) -> u16 {
        match self.capabilities.link_layer() {
            LinkLayer::InfiniBand => self.capabilities.pkey_table_len() - 1,
            LinkLayer::Ethernet => 0,
        }
    }

    fn ask<T>(
        &self,
        doing: &str,
        port: u8,
        question: impl FnOnce(&dyn Source) -> Result<T>,
    ) -> Result<T> {
        during(format_args!("{doing} port {port} of {}", self.name()), || {
            self.ports.get(port)?;
            question(&*self.ports.source)
        })
    }
}
