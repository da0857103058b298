//! Queries of the device and its port.

use ferrib_hca::page_size;
use ferrib_verbs::LinkLayer;
use ferrib_wire::mad::smp::PortInfo;
use rustix::io::Errno;

use super::Context;
use super::abi::{DeviceExtras, DeviceResponse, PortResponse, QueryPort};
use super::objects::{MAX_AHS, MAX_OBJECTS};
use crate::Result;
use crate::call::errno;
use crate::link::{LinkRate, capabilities};
use ferrib_hca::provider::{MAX_MODERATION_PERIOD, MAX_USER_CQS};

/// Counters of bad P_Keys and Q_Keys, the event of an active port, a system GUID, and RNR NAKs.
const DEVICE_CAPABILITIES: u32 = 1 << 1 | 1 << 2 | 1 << 10 | 1 << 11 | 1 << 12;
const AUTO_PATH_MIG: u32 = 1 << 4;
/// Of both types, and type 2 in its form B.
const MEM_WINDOWS: u32 = 1 << 17 | 1 << 24;
const XRC: u32 = 1 << 20;

impl Context {
    pub(super) fn query_device(&self) -> Result<DeviceResponse> {
        let port = &self.adapter.port;
        let device = port.device().attributes();
        let more = self.user.attributes().map_err(errno)?;
        let version = device.firmware_version.split('.').map(|part| part.parse().unwrap_or(0));
        let max_qp = device.max_qps.min(MAX_OBJECTS);
        let optional = [
            (more.has_migration, AUTO_PATH_MIG),
            (more.has_windows, MEM_WINDOWS),
            (more.has_xrc, XRC),
        ];
        let offered = optional.iter().filter(|(is_offered, _)| *is_offered);
        Ok(DeviceResponse {
            fw_ver: version.fold(0, |version, part: u16| version << 16 | u64::from(part)),
            node_guid: device.node_guid.get().to_be_bytes(),
            sys_image_guid: device.system_guid.get().to_be_bytes(),
            max_mr_size: u64::MAX,
            page_size_cap: !(page_size() as u64 - 1),
            vendor_id: more.vendor_oui,
            vendor_part_id: device.device_id.into(),
            hw_ver: more.revision.into(),
            max_qp,
            max_qp_wr: more.max_requests,
            device_cap_flags: offered.fold(DEVICE_CAPABILITIES, |all, (_, flag)| all | flag),
            max_sge: more.max_send_sges.min(device.max_receive_segments),
            max_sge_rd: more.max_send_sges,
            max_cq: device.max_cqs.min(MAX_USER_CQS),
            max_cqe: device.max_cq_entries,
            max_mr: device.max_keys.min(MAX_OBJECTS),
            max_mw: if more.has_windows { device.max_keys.min(MAX_OBJECTS) } else { 0 },
            max_pd: device.max_pds.min(MAX_OBJECTS),
            max_qp_rd_atom: device.max_responder_resources.into(),
            max_res_rd_atom: u32::from(device.max_responder_resources) * max_qp,
            max_qp_init_rd_atom: device.max_initiator_depth.into(),
            atomic_cap: device.atomics.into(),
            max_mcast_grp: device.max_multicast_groups,
            max_mcast_qp_attach: more.max_group_members,
            max_total_mcast_qp_attach: more
                .max_group_members
                .saturating_mul(device.max_multicast_groups),
            max_ah: MAX_AHS,
            max_srq: device.max_srqs.min(MAX_OBJECTS),
            max_srq_wr: device.max_srq_entries,
            max_srq_sge: device.max_receive_segments.saturating_sub(1),
            max_pkeys: port.attributes().map_err(errno)?.pkey_table_len,
            local_ca_ack_delay: device.ack_delay.get(),
            phys_port_cnt: port.number(),
            ..DeviceResponse::default()
        })
    }

    pub(super) fn query_device_extended(
        &self,
        reserved: u64,
    ) -> Result<(DeviceResponse, DeviceExtras)> {
        if reserved != 0 {
            return Err(Errno::INVAL);
        }
        let base = self.query_device()?;
        let device = self.adapter.port.device().attributes();
        let mut extras = DeviceExtras {
            timestamp_mask: if device.clock_khz == 0 { 0 } else { u64::MAX >> 1 },
            hca_core_clock: device.clock_khz.into(),
            device_cap_flags_ex: base.device_cap_flags.into(),
            ..DeviceExtras::default()
        };
        if device.cq_moderation {
            extras.max_cq_moderation_count = u16::MAX;
            extras.max_cq_moderation_period = MAX_MODERATION_PERIOD;
        }
        Ok((base, extras))
    }

    pub(super) fn query_port(&self, request: QueryPort) -> Result<PortResponse> {
        let port = self.adapter.provider().port(request.port_num).map_err(errno)?;
        let is_ethernet = port.link_layer == LinkLayer::Ethernet;
        let rate = LinkRate::of(&port);
        Ok(PortResponse {
            port_cap_flags: capabilities(&port),
            max_msg_sz: self.adapter.port.device().attributes().max_message_len,
            bad_pkey_cntr: port.pkey_violations.into(),
            qkey_viol_cntr: port.qkey_violations.into(),
            gid_tbl_len: port.gid_table_len.into(),
            pkey_tbl_len: port.pkey_table_len,
            lid: port.lid.get(),
            sm_lid: port.sm_lid.get(),
            state: port.state.get(),
            max_mtu: port.max_mtu.code(),
            active_mtu: port.active_mtu.code(),
            lmc: port.lmc,
            max_vl_num: PortInfo::vl_code(port.max_vls),
            sm_sl: port.sm_sl,
            subnet_timeout: port.subnet_timeout.get(),
            active_width: rate.width_code(),
            active_speed: rate.speed_code(),
            phys_state: port.physical_state.get(),
            link_layer: if is_ethernet { 2 } else { 1 },
            flags: port.grh_required.into(),
            ..PortResponse::default()
        })
    }
}
