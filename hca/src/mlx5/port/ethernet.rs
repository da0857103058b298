//! An Ethernet port that carries RoCE v2. Its MTU and its GID table are the driver's to set.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use ferrib_wire::mad::Timeout;
use ferrib_wire::mad::smp::{Capabilities as PortCapabilities, PhysicalState, PortState};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Guid, Lid, Mac, Mtu, PKey};

use super::filter::Filter;
use super::{Identity, Source};
use crate::attributes::PortAttributes;
use crate::error::{at_most, during};
use crate::mlx5::Adapter;
use crate::mlx5::firmware::{Capabilities, Firmware};
use crate::mlx5::layout::{
    ModifyNicVportContextIn, ModifyVportStateIn, NicVportContext, PmtuReg, QueryNicVportContextIn,
    QueryVportStateIn, SetRoceAddressIn, UPLINK_VPORT, VPORT_ADMIN_AUTO, command, port_status,
    roce_l3_type, roce_version,
};
use crate::{Error, Result, lock};

/// An Ethernet function has one port.
const PORT: u8 = 1;
const DEFAULT_MTU: u16 = 1500;
/// What the port counts beyond an IP packet: the Ethernet header, a VLAN tag and the checksum.
const FRAME_OVERHEAD: u16 = 22;
/// The most that RoCE adds to a payload within an IP packet.
const ROCE_OVERHEAD: u16 = 96;
const MIN_MTU: u16 = Mtu::Bytes256.bytes() as u16 + ROCE_OVERHEAD;

pub(in crate::mlx5) struct Ethernet {
    firmware: Arc<Firmware>,
    mac: [u8; 6],
    pub(super) filter: Filter,
    /// The length of the largest IP packet.
    mtu: AtomicU16,
    /// The entries in use, and their VLANs.
    gids: Mutex<BTreeMap<u16, (Gid, Option<u16>)>>,
    gid_table_len: u16,
    /// How SET_ROCE_ADDRESS names the port.
    vhca_port: u8,
}

impl Ethernet {
    pub(super) fn open(firmware: &Arc<Firmware>, capabilities: &Capabilities) -> Result<Self> {
        if !capabilities.general.roce()
            || capabilities.roce.roce_version() & 1 << roce_version::V2 == 0
        {
            return Err(Error::unsupported(
                "its port is Ethernet, and its firmware has RoCE v2 switched off; see ROCE_CONTROL \
                 in mstconfig, or `devlink port function set ... roce enable` for a virtual function",
            ));
        }
        let mut mac = context(firmware)?.permanent_address().mac();
        if mac == [0; 6] {
            mac.fill_with(|| firmware.function.runtime.random() as u8);
            // Unicast, and locally administered.
            mac[0] = mac[0] & !1 | 2;
        }
        let port = Self {
            firmware: firmware.clone(),
            mac,
            filter: Filter::new(firmware, &capabilities.general, mac)?,
            mtu: AtomicU16::new(0),
            gids: Mutex::default(),
            gid_table_len: capabilities.gid_table_len(),
            vhca_port: if capabilities.general.num_vhca_ports() > 0 { PORT } else { 0 },
        };
        port.set_mtu(DEFAULT_MTU)?;
        let mut request = ModifyNicVportContextIn::new();
        request.field_select_mut().set_roce_en(true);
        request.nic_vport_context_mut().set_roce_en(true);
        firmware.run(command::MODIFY_NIC_VPORT_CONTEXT, &request)?;
        if capabilities.general.uplink_follow() && capabilities.general.eswitch_manager() {
            raise_uplink(firmware)?;
        }
        Ok(port)
    }

    fn set_mtu(&self, mtu: u16) -> Result<()> {
        let largest = self.physical_mtus()?.map_or(u16::MAX, |mtus| mtus.max_mtu());
        let largest = largest.saturating_sub(FRAME_OVERHEAD);
        if !(MIN_MTU..=largest).contains(&mtu) {
            return Err(Error::invalid(format_args!(
                "the MTU must be from {MIN_MTU} to {largest}"
            )));
        }
        let firmware = &self.firmware;
        let frame_len = mtu + FRAME_OVERHEAD;
        let register = *PmtuReg::new().set_local_port(PORT).set_admin_mtu(frame_len);
        firmware.tolerate("setting its port's MTU", firmware.write_register(&register))?;
        let mut request = ModifyNicVportContextIn::new();
        request.field_select_mut().set_mtu(true);
        request.nic_vport_context_mut().set_mtu(frame_len);
        let outcome = firmware.run(command::MODIFY_NIC_VPORT_CONTEXT, &request);
        firmware.tolerate("setting its vport's MTU", outcome)?;

        let granted = self.mtu_in_force()?.map_or(mtu, |limit| limit.min(mtu));
        if granted < mtu {
            let name = firmware.function.bus.name();
            tracing::warn!(
                "{name} has an MTU of {granted}, not {mtu}; raise it on the function that owns the port"
            );
        }
        self.mtu.store(granted, Ordering::Relaxed);
        Ok(())
    }

    fn physical_mtus(&self) -> Result<Option<PmtuReg>> {
        let outcome = self.firmware.read_register(PmtuReg::new().set_local_port(PORT));
        self.firmware.tolerate("reading its port's MTU", outcome)
    }

    /// The lesser of the port's MTU and the vport's. A write may succeed and change neither.
    fn mtu_in_force(&self) -> Result<Option<u16>> {
        let physical = self.physical_mtus()?.map(|mtus| mtus.admin_mtu().max(mtus.oper_mtu()));
        let vport = self.firmware.tolerate("reading its vport's MTU", context(&self.firmware))?;
        let frame_lens = physical.into_iter().chain(vport.map(|context| context.mtu()));
        // Firmware that keeps no MTU for a vport reports 0.
        Ok(frame_lens.filter(|&len| len != 0).min().map(|len| len.saturating_sub(FRAME_OVERHEAD)))
    }

    fn set_address(&self, index: u16, address: Option<IpAddr>, vlan: Option<u16>) -> Result<()> {
        at_most("the index", index, self.gid_table_len.saturating_sub(1))?;
        let mut request = SetRoceAddressIn::new();
        request.set_roce_address_index(index).set_vhca_port_num(self.vhca_port);
        let is_ipv4 = address.is_some_and(|address| address.is_ipv4());
        let entry = request.roce_address_mut().set_roce_version(roce_version::V2);
        entry.set_roce_l3_type(if is_ipv4 { roce_l3_type::IPV4 } else { roce_l3_type::IPV6 });
        if let Some(address) = address {
            at_most("the VLAN", vlan.unwrap_or(0), 4094_u16)?;
            let [a, b, low @ ..] = self.mac;
            entry
                .set_source_mac_47_32(u16::from_be_bytes([a, b]))
                .set_source_mac_31_0(u32::from_be_bytes(low));
            entry.set_source_l3_address(&Gid::from(address).0);
            entry.set_vlan_valid(vlan.is_some()).set_vlan_id(vlan.unwrap_or(0));
        }
        let mut gids = lock(&self.gids);
        self.firmware.run(command::SET_ROCE_ADDRESS, &request)?;
        let vlans_before = vlans(&gids);
        match address {
            Some(address) => gids.insert(index, (address.into(), vlan)),
            None => gids.remove(&index),
        };
        match vlans(&gids) {
            same if same == vlans_before => Ok(()),
            changed => self.filter.set_vlans(&changed),
        }
    }
}

fn vlans(gids: &BTreeMap<u16, (Gid, Option<u16>)>) -> BTreeSet<u16> {
    gids.values().filter_map(|&(_, vlan)| vlan).collect()
}

/// Linux leaves the uplink's vport down when it closes its interface.
fn raise_uplink(firmware: &Firmware) -> Result<()> {
    let request =
        *ModifyVportStateIn::new().set_op_mod(UPLINK_VPORT).set_admin_state(VPORT_ADMIN_AUTO);
    let outcome = firmware.run(command::MODIFY_VPORT_STATE, &request);
    firmware.tolerate("raising its uplink", outcome).map(drop)
}

pub(in crate::mlx5) fn context(firmware: &Firmware) -> Result<NicVportContext> {
    let reply = firmware.run(command::QUERY_NIC_VPORT_CONTEXT, &QueryNicVportContextIn::new())?;
    Ok(*reply.nic_vport_context())
}

impl Source for Ethernet {
    fn identity(&self) -> Result<Identity> {
        let context = context(&self.firmware)?;
        Ok(Identity {
            node_guid: Guid(context.node_guid()),
            system_guid: Guid(context.system_image_guid()),
        })
    }

    fn node_description(&self) -> Result<String> {
        super::vport::node_description(&self.firmware)
    }

    fn attributes(&self, port: u8) -> Result<PortAttributes> {
        let link = self.firmware.run(command::QUERY_VPORT_STATE, &QueryVportStateIn::new())?;
        let (state, physical_state) = match link.state() {
            port_status::UP => (PortState::ACTIVE, PhysicalState::LINK_UP),
            _ => (PortState::DOWN, PhysicalState::POLLING),
        };
        let payload = self.mtu.load(Ordering::Relaxed).saturating_sub(ROCE_OVERHEAD);
        let [a, b, c, d, e, f] = self.mac;
        Ok(PortAttributes {
            number: port,
            link_layer: LinkLayer::Ethernet,
            guid: Guid(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])),
            state,
            physical_state,
            rate: None,
            max_mtu: Mtu::Bytes4096,
            active_mtu: Mtu::within(payload.into()).unwrap_or(Mtu::Bytes256),
            lid: Lid::new(0),
            max_vls: 0,
            lmc: 0,
            sm_lid: Lid::new(0),
            sm_sl: 0,
            subnet_timeout: Timeout::default(),
            capabilities: PortCapabilities::CM,
            gid_table_len: self.gid_table_len,
            pkey_table_len: 1,
            pkey_violations: 0,
            qkey_violations: context(&self.firmware)?.qkey_violation_counter(),
            has_smi: false,
            grh_required: true,
            mac: Some(Mac(self.mac)),
        })
    }

    fn gid(&self, _port: u8, index: u16) -> Result<Gid> {
        Ok(lock(&self.gids).get(&index).map_or(Gid([0; 16]), |&(gid, _)| gid))
    }

    fn pkeys(&self, _port: u8) -> Result<Vec<PKey>> {
        Ok(vec![PKey::DEFAULT])
    }

    fn change_capabilities(&self, _: u8, _: PortCapabilities, _: PortCapabilities) -> Result<()> {
        Ok(())
    }

    fn as_ethernet(&self) -> Option<&Ethernet> {
        Some(self)
    }
}

impl Adapter {
    /// Sets the length of the largest IP packet on an Ethernet port. It starts at 1500.
    ///
    /// Whoever owns the physical port may keep it lower, and the port's attributes then say so.
    pub fn set_ethernet_mtu(&self, port: u8, mtu: u16) -> Result<()> {
        during(format_args!("setting the MTU of port {port} to {mtu}"), || {
            self.ethernet(port)?.set_mtu(mtu)
        })
    }

    /// Makes an entry of an Ethernet port's GID table stand for `address`, or for none.
    pub fn set_roce_address(
        &self,
        port: u8,
        index: u16,
        address: Option<IpAddr>,
        vlan: Option<u16>,
    ) -> Result<()> {
        during(format_args!("setting GID {index} of port {port}"), || {
            self.ethernet(port)?.set_address(index, address, vlan)
        })
    }

    pub(in crate::mlx5) fn ethernet(&self, port: u8) -> Result<&Ethernet> {
        self.ports.get(port)?;
        self.ports
            .source
            .as_ethernet()
            .ok_or_else(|| Error::unsupported("its link layer is InfiniBand"))
    }
}
