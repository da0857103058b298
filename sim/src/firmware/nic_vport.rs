//! The commands of an Ethernet port: its vport, and the table of RoCE addresses.

use ferrib_hca::mlx5::layout::{
    CmdHcaCap, DeleteL2TableEntryIn, Layout, MacAddressLayout, ModifyNicVportContextIn,
    ModifyNicVportFieldSelect, ModifyVportStateIn, NicVportContext, Opcode,
    QueryNicVportContextOut, QueryVportStateOut, RoceAddrLayout, SetL2TableEntryIn,
    SetRoceAddressIn, UPLINK_VPORT, VPORT_ADMIN_AUTO, VlanLayout, inline_mode, list_type,
    roce_l3_type, roce_version,
};
use ferrib_wire::Gid;

use super::call::{Call, Outcome};
use super::vport::check_own_vport;
use crate::board::Board;
use crate::port::{MAX_FRAME, Port, PortState, RoceAddress};
use crate::sma;
use crate::verdict::{Refusal, Status, require};

/// Carries out the command, unless it is none of this module's.
pub(super) fn execute(board: &mut Board, caps: &CmdHcaCap, call: &mut Call) -> Option<Outcome> {
    let port = &mut board.port;
    Some(match call.opcode {
        Opcode::QUERY_VPORT_STATE => query_state(port, call),
        Opcode::MODIFY_VPORT_STATE if caps.eswitch_manager() && caps.uplink_follow() => {
            raise_uplink(board, call)
        }
        Opcode::QUERY_NIC_VPORT_CONTEXT => query_context(port, call),
        Opcode::MODIFY_NIC_VPORT_CONTEXT => modify_context(port, caps, call),
        Opcode::SET_ROCE_ADDRESS if caps.roce() => set_roce_address(port, call),
        Opcode::SET_L2_TABLE_ENTRY if caps.eswitch_manager() => set_l2_entry(port, caps, call),
        Opcode::DELETE_L2_TABLE_ENTRY if caps.eswitch_manager() => delete_l2_entry(port, call),
        _ => return None,
    })
}

fn query_state(port: &Port, call: &mut Call) -> Outcome {
    check_own_vport(call)?;
    let up = port.state == PortState::Active;
    call.reply(QueryVportStateOut::new().set_admin_state(1).set_state(up.into()))
}

fn raise_uplink(board: &mut Board, call: &Call) -> Outcome {
    let request: ModifyVportStateIn = call.request();
    let is_own = !request.other_vport() && request.vport_number() == 0;
    require!(is_own && request.op_mod() == UPLINK_VPORT, BadParameter, "it names another vport");
    let state = request.admin_state();
    require!(state == VPORT_ADMIN_AUTO, BadParameter, "admin_state {state} is not modelled");
    board.port.uplink_down = false;
    if std::mem::take(&mut board.port.awaits_uplink) {
        sma::raise_link(board);
    }
    Ok(())
}

fn query_context(port: &Port, call: &mut Call) -> Outcome {
    check_own_vport(call)?;
    let mut reply = QueryNicVportContextOut::new();
    let [a, b, low @ ..] = port.mac;
    (reply.nic_vport_context_mut())
        .set_min_wqe_inline_mode(if port.needs_inline_headers {
            inline_mode::L2
        } else {
            inline_mode::NONE
        })
        .set_roce_en(port.roce_enabled)
        .set_mtu(port.vport_mtu)
        .set_system_image_guid(port.guid().get())
        .set_node_guid(port.guid().get())
        .set_port_guid(port.guid().get())
        .set_qkey_violation_counter(port.counters.qkey_violations.try_into().unwrap_or(u16::MAX))
        .set_promisc_uc(port.filter.all_unicast)
        .set_promisc_mc(port.filter.all_multicast)
        .permanent_address_mut()
        .set_mac_addr_47_32(u16::from_be_bytes([a, b]))
        .set_mac_addr_31_0(u32::from_be_bytes(low));
    call.reply(&reply)
}

fn modify_context(port: &mut Port, caps: &CmdHcaCap, call: &Call) -> Outcome {
    check_own_vport(call)?;
    let request: ModifyNicVportContextIn = call.request();
    let select = request.field_select();
    let context = request.nic_vport_context();
    let mut others = *select;
    others.set_roce_en(false).set_mtu(false).set_promisc(false).set_addresses_list(false);
    require!(others == ModifyNicVportFieldSelect::new(), BadParameter, "cannot change {others:?}");
    let mtu = if select.mtu() { context.mtu() } else { port.vport_mtu };
    require!(mtu <= MAX_FRAME, BadParameter, "an MTU of {mtu} exceeds {MAX_FRAME}");
    let enables_roce = select.roce_en() && context.roce_en();
    require!(!enables_roce || caps.roce(), BadParameter, "the function has no RoCE");
    if select.addresses_list() {
        set_list(port, caps, context, call.trailer::<ModifyNicVportContextIn>())?;
    }
    if select.roce_en() {
        port.roce_enabled = context.roce_en();
    }
    if select.promisc() {
        port.filter.all_unicast = context.promisc_uc() || context.promisc_all();
        port.filter.all_multicast = context.promisc_mc() || context.promisc_all();
    }
    port.set_frame_limits(port.physical_mtu, mtu);
    Ok(())
}

fn set_list(port: &mut Port, caps: &CmdHcaCap, context: &NicVportContext, list: &[u8]) -> Outcome {
    let log_limit = match context.allowed_list_type() {
        list_type::UNICAST => caps.log_max_current_uc_list(),
        list_type::MULTICAST => caps.log_max_current_mc_list(),
        list_type::VLAN => caps.log_max_vlan_list(),
        other => {
            return Err(Refusal::new(Status::BadParameter, format!("no list of type {other}")));
        }
    };
    let len = usize::from(context.allowed_list_size());
    require!(len <= 1 << log_limit, ExceedsLimit, "a list of {len} entries is too long");
    let entries = list.chunks_exact(MacAddressLayout::LEN).take(len);
    require!(len == entries.len(), BadInputLength, "the input lacks some of {len} entries");
    let macs = entries.clone().map(|entry| MacAddressLayout::parse(entry).mac());
    match context.allowed_list_type() {
        list_type::UNICAST => port.filter.unicast = macs.collect(),
        list_type::MULTICAST => port.filter.multicast = macs.collect(),
        _ => port.filter.vlans = entries.map(|entry| VlanLayout::parse(entry).vlan()).collect(),
    }
    Ok(())
}

fn set_l2_entry(port: &mut Port, caps: &CmdHcaCap, call: &Call) -> Outcome {
    let request: SetL2TableEntryIn = call.request();
    let index = request.table_index();
    require!(index >> caps.log_max_l2_table() == 0, BadIndex, "the table has no entry {index}");
    require!(
        !request.vlan_valid() && !request.silent_mode(),
        BadParameter,
        "only MACs are offered"
    );
    port.filter.l2_table.insert(index, request.mac_address().mac());
    Ok(())
}

fn delete_l2_entry(port: &mut Port, call: &Call) -> Outcome {
    let index = call.request::<DeleteL2TableEntryIn>().table_index();
    require!(port.filter.l2_table.remove(&index).is_some(), BadIndex, "entry {index} is not set");
    Ok(())
}

fn set_roce_address(port: &mut Port, call: &Call) -> Outcome {
    let request: SetRoceAddressIn = call.request();
    require!(request.vhca_port_num() == 0, BadParameter, "vhca_port_num is reserved");
    require!(port.roce_enabled, BadSystemState, "RoCE is not enabled on the vport");
    let index = request.roce_address_index();
    let missing = || Refusal::new(Status::BadIndex, format!("the table has no entry {index}"));
    let entry = port.roce_addresses.get_mut(usize::from(index)).ok_or_else(missing)?;
    *entry = roce_address(request.roce_address())?;
    Ok(())
}

/// An entry whose GID is zero is empty.
fn roce_address(entry: &RoceAddrLayout) -> Result<Option<RoceAddress>, Refusal> {
    let gid = Gid(*entry.source_l3_address());
    if gid == Gid::default() {
        return Ok(None);
    }
    require!(entry.roce_version() == roce_version::V2, BadParameter, "only RoCE v2 is offered");
    let family = if gid.to_ip().is_ipv4() { roce_l3_type::IPV4 } else { roce_l3_type::IPV6 };
    require!(entry.roce_l3_type() == family, BadParameter, "roce_l3_type does not suit {gid}");
    let mac = mac(entry.source_mac_47_32(), entry.source_mac_31_0());
    Ok(Some(RoceAddress { gid, mac, vlan: entry.vlan_valid().then(|| entry.vlan_id()) }))
}

fn mac(high: u16, low: u32) -> [u8; 6] {
    let [_, _, mac @ ..] = (u64::from(high) << 32 | u64::from(low)).to_be_bytes();
    mac
}
