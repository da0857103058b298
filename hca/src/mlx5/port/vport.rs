//! InfiniBand ports that several functions share, as the commands for virtual ports describe them.

use std::sync::Arc;

use ferrib_wire::mad::smp::{Capabilities as PortCapabilities, PhysicalState, PortState};
use ferrib_wire::mad::{Rate, Text, Timeout};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Guid, Lid, Mtu, PKey};

use super::{Identity, Source};
use crate::attributes::PortAttributes;
use crate::mlx5::firmware::{Capabilities, Firmware};
use crate::mlx5::layout::{
    HcaVportContext, Layout, ModifyHcaVportContextIn, NodeDescReg, Pkey, PmtuReg, PtysReg, PvlcReg,
    QueryHcaVportContextIn, QueryHcaVportGidIn, QueryHcaVportPkeyIn, command, protocol_mask,
};
use crate::{Error, Result};

/// Lanes, by the bit of a width.
const WIDTHS: [u32; 5] = [1, 2, 4, 8, 12];
/// Megabits a second in one lane, by the bit of a speed: SDR, DDR, QDR, FDR10, FDR and on to XDR.
const SPEEDS: [u32; 9] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];

pub(super) struct Vport {
    firmware: Arc<Firmware>,
    ports: u8,
    gid_table_len: u16,
    pkey_table_len: u16,
}

/// How vport commands name a port: not at all, on a function that has only one.
pub(super) fn port_field(port: u8, ports: u8) -> u8 {
    if ports > 1 { port } else { 0 }
}

pub(super) fn node_description(firmware: &Firmware) -> Result<String> {
    Ok(Text::<64>::new(firmware.read_register(&NodeDescReg::new())?.desc()).to_string())
}

impl Vport {
    pub fn new(firmware: &Arc<Firmware>, capabilities: &Capabilities) -> Self {
        Self {
            firmware: firmware.clone(),
            ports: capabilities.general.num_ports(),
            gid_table_len: capabilities.gid_table_len(),
            pkey_table_len: capabilities.pkey_table_len(),
        }
    }

    fn context(&self, port: u8) -> Result<HcaVportContext> {
        let request = *QueryHcaVportContextIn::new().set_port_num(port_field(port, self.ports));
        Ok(*self.firmware.run(command::QUERY_HCA_VPORT_CONTEXT, &request)?.hca_vport_context())
    }

    fn rate(&self, port: u8) -> Result<Option<Rate>> {
        let index = *PtysReg::new().set_local_port(port).set_proto_mask(protocol_mask::INFINIBAND);
        let link = self.firmware.read_register(&index)?;
        let lanes = WIDTHS.get(link.ib_link_width_oper().trailing_zeros() as usize);
        let speed = SPEEDS.get(link.ib_proto_oper().trailing_zeros() as usize);
        Ok(lanes.zip(speed).map(|(lanes, speed)| Rate::at_most(lanes * speed)))
    }
}

impl Source for Vport {
    fn identity(&self) -> Result<Identity> {
        let context = self.context(1)?;
        Ok(Identity {
            node_guid: Guid(context.node_guid()),
            system_guid: Guid(context.system_image_guid()),
        })
    }

    fn node_description(&self) -> Result<String> {
        node_description(&self.firmware)
    }

    fn attributes(&self, port: u8) -> Result<PortAttributes> {
        let context = self.context(port)?;
        let rate = self.rate(port)?;
        let mtus = self.firmware.read_register(PmtuReg::new().set_local_port(port))?;
        let lanes = self.firmware.read_register(PvlcReg::new().set_local_port(port))?;
        let mtu = |bytes: u16| Mtu::within(bytes.into()).unwrap_or(Mtu::Bytes256);
        Ok(PortAttributes {
            number: port,
            link_layer: LinkLayer::InfiniBand,
            guid: Guid(context.port_guid()),
            state: PortState::new(context.vport_state()),
            physical_state: PhysicalState::new(context.port_physical_state()),
            rate,
            max_mtu: mtu(mtus.max_mtu()),
            active_mtu: mtu(mtus.oper_mtu()),
            max_vls: lanes.vl_hw_cap(),
            lid: Lid::new(context.lid()),
            lmc: context.lmc(),
            sm_lid: Lid::new(context.sm_lid()),
            sm_sl: context.sm_sl(),
            subnet_timeout: Timeout::new(context.subnet_timeout()),
            capabilities: PortCapabilities::from_bits_retain(context.cap_mask1()),
            gid_table_len: self.gid_table_len,
            pkey_table_len: self.pkey_table_len,
            pkey_violations: context.pkey_violation_counter(),
            qkey_violations: context.qkey_violation_counter(),
            // A port of several planes has a QP0 for each, and none of its own.
            has_smi: context.has_smi() && context.num_port_plane() == 0,
            grh_required: context.grh_required(),
            mac: None,
        })
    }

    fn gid(&self, port: u8, index: u16) -> Result<Gid> {
        let mut request = QueryHcaVportGidIn::new();
        request.set_port_num(port_field(port, self.ports)).set_gid_index(index);
        let (_, gid) = self.firmware.run_with(
            command::QUERY_HCA_VPORT_GID,
            &request,
            &[],
            size_of::<Gid>(),
        )?;
        Ok(Gid(gid.try_into().unwrap_or_default()))
    }

    fn pkeys(&self, port: u8) -> Result<Vec<PKey>> {
        let mut request = *QueryHcaVportPkeyIn::new().set_port_num(port_field(port, self.ports));
        let mut entry = |index| {
            request.set_pkey_index(index);
            let (_, entry) =
                self.firmware.run_with(command::QUERY_HCA_VPORT_PKEY, &request, &[], Pkey::LEN)?;
            Ok(PKey::new(Pkey::parse(&entry).pkey()))
        };
        (0..self.pkey_table_len).map(&mut entry).collect()
    }

    fn change_capabilities(
        &self,
        port: u8,
        set: PortCapabilities,
        clear: PortCapabilities,
    ) -> Result<()> {
        let allowed =
            PortCapabilities::from_bits_retain(self.context(port)?.cap_mask1_field_select());
        let forbidden = (set | clear) - allowed;
        if !forbidden.is_empty() {
            return Err(Error::unsupported(format_args!(
                "this function may not change {forbidden:?}"
            )));
        }
        let mut request =
            *ModifyHcaVportContextIn::new().set_port_num(port_field(port, self.ports));
        let context = request.hca_vport_context_mut();
        context
            .set_cap_mask1(!clear.bits() | set.bits())
            .set_cap_mask1_field_select((set | clear).bits());
        self.firmware.run(command::MODIFY_HCA_VPORT_CONTEXT, &request).map(drop)
    }
}
