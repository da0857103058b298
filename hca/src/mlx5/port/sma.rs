//! InfiniBand ports as the firmware's subnet management agent describes them.

use std::sync::{Arc, Mutex};

use ferrib_wire::internal::{GuidInfo, PKeyTable};
use ferrib_wire::mad::smp::{
    Capabilities as PortCapabilities, NodeDescription, NodeInfo, PortInfo,
};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Status};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Mtu, PKey};

use super::{Identity, Source};
use crate::attributes::PortAttributes;
use crate::mlx5::firmware::{Capabilities, Firmware};
use crate::mlx5::layout::PcapReg;
use crate::{Error, ErrorKind, Result, lock};

const GUIDS_PER_BLOCK: u16 = 8;
const PKEYS_PER_BLOCK: u16 = 32;

pub(super) struct Sma {
    firmware: Arc<Firmware>,
    pkey_table_len: u16,
    /// Held while a capability mask is read, changed and written.
    changing_capabilities: Mutex<()>,
}

impl Sma {
    pub fn new(firmware: &Arc<Firmware>, capabilities: &Capabilities) -> Self {
        let firmware = firmware.clone();
        let pkey_table_len = capabilities.pkey_table_len();
        Self { firmware, pkey_table_len, changing_capabilities: Mutex::default() }
    }

    fn get<A: Attribute>(&self, port: u8, modifier: impl Into<u32>) -> Result<A> {
        let request = Mad::request::<A>(Class::SMP_LID, Method::GET).with_modifier(modifier.into());
        let reply = self.firmware.exchange_mad(port, &request, false)?;
        match reply.status() {
            Status::OK => Ok(reply.attribute()),
            status => {
                let text = format_args!("the firmware answers a Get({}) with: {status}", A::NAME);
                Err(Error::new(ErrorKind::Refused, text))
            }
        }
    }
}

impl Source for Sma {
    fn identity(&self) -> Result<Identity> {
        let node: NodeInfo = self.get(1, 0_u8)?;
        Ok(Identity { node_guid: node.node_guid(), system_guid: node.system_guid() })
    }

    fn node_description(&self) -> Result<String> {
        Ok(self.get::<NodeDescription>(1, 0_u8)?.text().to_string())
    }

    fn attributes(&self, port: u8) -> Result<PortAttributes> {
        let info: PortInfo = self.get(port, port)?;
        Ok(PortAttributes {
            number: port,
            link_layer: LinkLayer::InfiniBand,
            guid: self.get::<GuidInfo>(port, 0_u8)?.guids()[0],
            state: info.state(),
            physical_state: info.physical_state(),
            rate: (info.width_active() != 0).then(|| info.rate()),
            max_mtu: info.mtu_capacity().unwrap_or(Mtu::Bytes256),
            active_mtu: info.neighbor_mtu().unwrap_or(Mtu::Bytes256),
            max_vls: info.max_vls(),
            lid: info.lid(),
            lmc: info.lmc(),
            sm_lid: info.sm_lid(),
            sm_sl: info.sm_sl(),
            subnet_timeout: info.subnet_timeout(),
            capabilities: info.capabilities(),
            gid_table_len: info.guid_capacity().into(),
            pkey_table_len: self.pkey_table_len,
            pkey_violations: info.pkey_violations(),
            qkey_violations: info.qkey_violations(),
            has_smi: true,
            grh_required: false,
            mac: None,
        })
    }

    fn gid(&self, port: u8, index: u16) -> Result<Gid> {
        let prefix = self.get::<PortInfo>(port, port)?.gid_prefix();
        let block: GuidInfo = self.get(port, index / GUIDS_PER_BLOCK)?;
        Ok(Gid::new(prefix, block.guids()[usize::from(index % GUIDS_PER_BLOCK)]))
    }

    fn pkeys(&self, port: u8) -> Result<Vec<PKey>> {
        let mut pkeys = Vec::new();
        for block in 0..self.pkey_table_len / PKEYS_PER_BLOCK {
            pkeys.extend(self.get::<PKeyTable>(port, block)?.pkeys());
        }
        Ok(pkeys)
    }

    fn change_capabilities(
        &self,
        port: u8,
        set: PortCapabilities,
        clear: PortCapabilities,
    ) -> Result<()> {
        let _alone = lock(&self.changing_capabilities);
        let mask = (self.get::<PortInfo>(port, port)?.capabilities() | set) - clear;
        let mut register = *PcapReg::new().set_local_port(port);
        register.port_capability_mask_mut()[..4].copy_from_slice(&mask.bits().to_be_bytes());
        self.firmware.write_register(&register)
    }
}
