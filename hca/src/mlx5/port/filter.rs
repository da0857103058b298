//! The addresses for which the switches inside an adapter pass frames to an Ethernet function.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use crate::mlx5::Adapter;
use crate::mlx5::firmware::Firmware;
use crate::mlx5::layout::{
    CmdHcaCap, DeleteL2TableEntryIn, MacAddressLayout, ModifyNicVportContextIn, SetL2TableEntryIn,
    VlanLayout, command, list_type,
};
use crate::mlx5::object::{Object, limit};
use crate::{Result, lock};

/// An entry of any of a vport's lists.
type Entry = [u8; 8];

pub(super) struct Filter {
    firmware: Arc<Firmware>,
    /// How many users each multicast MAC has.
    groups: Mutex<BTreeMap<[u8; 6], usize>>,
    max_groups: u32,
    max_vlans: u32,
    _l2_entry: Option<Object>,
}

impl Filter {
    /// Admits the frames for `mac`.
    pub fn new(firmware: &Arc<Firmware>, general: &CmdHcaCap, mac: [u8; 6]) -> Result<Self> {
        let has_l2_table = general.eswitch_manager() && general.log_max_l2_table() > 0;
        let filter = Self {
            firmware: firmware.clone(),
            groups: Mutex::default(),
            max_groups: limit(general.log_max_current_mc_list()),
            max_vlans: limit(general.log_max_vlan_list()),
            _l2_entry: if has_l2_table { set_l2_entry(firmware, mac)? } else { None },
        };
        filter.set_list("unicast addresses", list_type::UNICAST, 1, vec![mac_entry(&mac)])?;
        Ok(filter)
    }

    pub fn set_vlans(&self, vlans: &BTreeSet<u16>) -> Result<()> {
        let entries = vlans.iter().map(|&id| *VlanLayout::new().set_vlan(id).bytes());
        self.set_list("VLANs", list_type::VLAN, self.max_vlans, entries.collect())
    }

    /// Adds `change` to the number of users of each of `macs`.
    fn count_users(&self, macs: &[[u8; 6]], change: isize) -> Result<()> {
        let mut groups = lock(&self.groups);
        let len_before = groups.len();
        for mac in macs {
            let users = groups.entry(*mac).or_default();
            *users = users.saturating_add_signed(change);
        }
        groups.retain(|_, users| *users > 0);
        if groups.len() == len_before {
            return Ok(());
        }
        // In descending order, so that a list that is cut short keeps the broadcast address.
        let entries = groups.keys().rev().map(mac_entry).collect();
        self.set_list("multicast groups", list_type::MULTICAST, self.max_groups, entries)
    }

    fn set_list(&self, name: &str, kind: u8, max_len: u32, mut list: Vec<Entry>) -> Result<()> {
        if list.len() > max_len as usize {
            let device = self.firmware.function.bus.name();
            let len = list.len();
            tracing::warn!(
                "{device} has room for {max_len} of its {len} {name}, and may miss frames for the rest"
            );
            list.truncate(max_len as usize);
        }
        let mut request = ModifyNicVportContextIn::new();
        request.field_select_mut().set_addresses_list(true);
        request
            .nic_vport_context_mut()
            .set_allowed_list_type(kind)
            .set_allowed_list_size(list.len() as u16);
        let outcome = self.firmware.run_with(
            command::MODIFY_NIC_VPORT_CONTEXT,
            &request,
            list.as_flattened(),
            0,
        );
        self.firmware.tolerate(&format!("listing its {name}"), outcome).map(drop)
    }
}

fn mac_entry(mac: &[u8; 6]) -> Entry {
    *MacAddressLayout::new().set_mac(*mac).bytes()
}

fn set_l2_entry(firmware: &Arc<Firmware>, mac: [u8; 6]) -> Result<Option<Object>> {
    let mut entry = SetL2TableEntryIn::new();
    entry.mac_address_mut().set_mac(mac);
    let outcome = firmware.run(command::SET_L2_TABLE_ENTRY, &entry);
    let delete = DeleteL2TableEntryIn::new();
    let set = firmware.tolerate("entering its MAC in the L2 table", outcome)?;
    Ok(set.map(|_| Object::new(firmware, command::DELETE_L2_TABLE_ENTRY, &delete)))
}

/// Keeps multicast MACs in the list of an Ethernet port.
pub(in crate::mlx5) struct GroupMacs {
    adapter: Arc<Adapter>,
    port: u8,
    macs: Vec<[u8; 6]>,
}

impl GroupMacs {
    pub fn new(adapter: &Arc<Adapter>, port: u8, macs: &[[u8; 6]]) -> Result<Self> {
        adapter.ethernet(port)?.filter.count_users(macs, 1)?;
        Ok(Self { adapter: adapter.clone(), port, macs: macs.to_vec() })
    }
}

impl Drop for GroupMacs {
    fn drop(&mut self) {
        if let Ok(port) = self.adapter.ethernet(self.port) {
            // If this fails, so has the device.
            _ = port.filter.count_users(&self.macs, -1);
        }
    }
}
