//! The commands of an InfiniBand port: MAD_IFC, and the vport queries that `ib_virt` offers.

use std::ops::Range;

use ferrib_hca::mlx5::layout::{
    CmdHcaCap, MadIfcIn, MadIfcOut, ModifyHcaVportContextIn, Opcode, Pkey, QueryHcaVportContextIn,
    QueryHcaVportContextOut, QueryHcaVportGidIn, QueryHcaVportGidOut, QueryHcaVportPkeyIn,
    QueryHcaVportPkeyOut, QueryVportCounterIn, QueryVportCounterOut, TrafficCounter, WHOLE_TABLE,
    mad_ifc,
};
use ferrib_wire::Gid;
use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::mad::{Class, Mad};

use super::call::{Call, Outcome};
use crate::board::Board;
use crate::port::{Counters, GUID_TABLE_LEN, PKEY_TABLE_LEN, Traffic};
use crate::sma;
use crate::verdict::{Refusal, Status, require};

/// Carries out the command, unless it is none of this module's.
pub(super) fn execute(board: &mut Board, caps: &CmdHcaCap, call: &mut Call) -> Option<Outcome> {
    let handler = match call.opcode {
        Opcode::MAD_IFC => return Some(process_mad(board, call)),
        // Linux asks for this whatever the capability, to learn the system image GUID.
        Opcode::QUERY_HCA_VPORT_CONTEXT => query_context,
        _ if !(caps.ib_virt() || board.port.ethernet) => return None,
        Opcode::MODIFY_HCA_VPORT_CONTEXT => modify_context,
        Opcode::QUERY_HCA_VPORT_GID => query_gids,
        Opcode::QUERY_HCA_VPORT_PKEY => query_pkeys,
        _ => return None,
    };
    Some(check_port(board, call).and_then(|()| handler(board, caps, call)))
}

/// Every vport command names its vport in the same place. Only a function with two ports takes
/// a port number.
fn check_port(board: &Board, call: &Call) -> Outcome {
    check_vport(call, if board.other.is_some() { board.port.number } else { 0 })
}

/// The same for an Ethernet function, which has one port.
pub(super) fn check_own_vport(call: &Call) -> Outcome {
    check_vport(call, 0)
}

fn check_vport(call: &Call, port: u8) -> Outcome {
    let request: QueryHcaVportContextIn = call.request();
    require!(request.op_mod() == 0, BadOperation, "op_mod is {}", request.op_mod());
    let own = !request.other_vport() && request.vport_number() == 0;
    require!(own, BadParameter, "it names another vport");
    require!(
        request.port_num() == port,
        BadParameter,
        "port_num is wrong, or reserved with a single port"
    );
    Ok(())
}

fn process_mad(board: &mut Board, call: &mut Call) -> Outcome {
    let request: MadIfcIn = call.request();
    let op_mod = request.op_mod();
    let mad = Mad::from(*request.mad());
    let known = op_mod & !(mad_ifc::IGNORE_MKEY | mad_ifc::IGNORE_BKEY) == 0;
    require!(known, BadOperation, "op_mod is {op_mod}");
    require!(
        request.port() == board.port.number,
        BadParameter,
        "there is no port {}",
        request.port()
    );
    let permitted = !(mad.class().is_smp() && board.profile.virtual_function);
    require!(permitted, BadOperation, "a virtual function has no subnet management interface");
    let discarded = || Refusal::new(Status::BadPacket, "the M_Key is wrong").blameless();
    let mut response =
        sma::process(board, &mad, op_mod & mad_ifc::IGNORE_MKEY == 0).ok_or_else(discarded)?;
    if mad.class() == Class::SMP_DIRECTED {
        // Turning a directed SMP round is left to the driver.
        response.set_returning(false);
    }
    call.reply(MadIfcOut::new().set_response_mad_packet(&response.emit()))
}

fn query_context(board: &mut Board, _: &CmdHcaCap, call: &mut Call) -> Outcome {
    let info = sma::port_info(board);
    let guid = board.port.guid().get();
    let virtual_function = board.profile.virtual_function;
    let mut reply = QueryHcaVportContextOut::new();
    (reply.hca_vport_context_mut())
        .set_has_smi(!virtual_function)
        .set_grh_required(virtual_function)
        .set_port_physical_state(info.physical_state().get())
        .set_port_state(info.state().get())
        .set_vport_state(info.state().get())
        .set_system_image_guid(board.node_guid.get())
        .set_node_guid(board.node_guid.get())
        .set_port_guid(guid)
        .set_cap_mask1(info.capabilities().bits())
        .set_cap_mask1_field_select(sma::HOST_CAPABILITIES.bits())
        .set_lid(info.lid().get())
        .set_lmc(info.lmc())
        .set_init_type_reply(info.init_type_reply())
        .set_subnet_timeout(info.subnet_timeout().get())
        .set_sm_lid(info.sm_lid().get())
        .set_sm_sl(info.sm_sl())
        .set_qkey_violation_counter(info.qkey_violations())
        .set_pkey_violation_counter(info.pkey_violations());
    call.reply(&reply)
}

fn modify_context(board: &mut Board, _: &CmdHcaCap, call: &mut Call) -> Outcome {
    let context = *call.request::<ModifyHcaVportContextIn>().hca_vport_context();
    require!(context.field_select() == 0, BadParameter, "only a group manager sets those fields");
    let selected = Capabilities::from_bits_retain(context.cap_mask1_field_select());
    let permitted = sma::HOST_CAPABILITIES.contains(selected);
    require!(permitted, BadParameter, "{selected:?} cannot all be changed");
    sma::set_capabilities(board, selected, Capabilities::from_bits_retain(context.cap_mask1()));
    Ok(())
}

fn query_gids(board: &mut Board, caps: &CmdHcaCap, call: &mut Call) -> Outcome {
    let index = call.request::<QueryHcaVportGidIn>().gid_index();
    let indices = entries(index, GUID_TABLE_LEN, caps.gid_table_size())?;
    let mut reply = QueryHcaVportGidOut::new();
    reply.set_gids_num(indices.len() as u16);
    let guid = |index: usize| board.port.guids.get(index).copied().unwrap_or_default();
    let gids = indices.flat_map(|index| Gid::new(board.port.gid_prefix, guid(index)).0);
    call.reply_with(&reply, &gids.collect::<Vec<_>>())
}

fn query_pkeys(board: &mut Board, caps: &CmdHcaCap, call: &mut Call) -> Outcome {
    let index = call.request::<QueryHcaVportPkeyIn>().pkey_index();
    let indices = entries(index, PKEY_TABLE_LEN, caps.pkey_table_size())?;
    let pkey = |index: usize| board.port.pkeys.get(index).copied().unwrap_or_default();
    let pkeys = indices.flat_map(|index| *Pkey::new().set_pkey(pkey(index).get()).bytes());
    call.reply_with(&QueryHcaVportPkeyOut::new(), &pkeys.collect::<Vec<_>>())
}

/// What `index` selects in a table whose capability gives its size as doublings of `least`.
fn entries(index: u16, least: usize, doublings: u16) -> Result<Range<usize>, Refusal> {
    let at = usize::from(index);
    let len = least << doublings.min(5);
    require!(index == WHOLE_TABLE || at < len, BadIndex, "the table has no entry {index}");
    Ok(if index == WHOLE_TABLE { 0..len } else { at..at + 1 })
}

/// A card counts RoCE as InfiniBand. The link does not tell its multicast from the rest.
pub(super) fn query_counters(board: &Board, call: &mut Call) -> Outcome {
    check_port(board, call)?;
    require!(!call.request::<QueryVportCounterIn>().clear(), BadParameter, "clear is not modelled");
    let totals = sma::extended_counters(board);
    let traffic = |it: Traffic| *TrafficCounter::new().set_packets(it.packets).set_octets(it.bytes);
    let Counters { frames_received, frames_sent, .. } = board.port.counters;
    let rest = |packets: u64, words: u64, frames: [Traffic; 3]| {
        traffic(frames.iter().fold(Traffic { packets, bytes: words * 4 }, |all, it| Traffic {
            packets: all.packets.saturating_sub(it.packets),
            bytes: all.bytes.saturating_sub(it.bytes),
        }))
    };
    let received = rest(totals.receive_packets(), totals.receive_data(), frames_received);
    let sent = rest(totals.transmit_packets(), totals.transmit_data(), frames_sent);
    let mut reply = QueryVportCounterOut::new();
    reply.set_received_ib_unicast(&received).set_transmitted_ib_unicast(&sent);
    let [unicast, multicast, broadcast] = &frames_received.map(traffic);
    reply
        .set_received_eth_unicast(unicast)
        .set_received_eth_multicast(multicast)
        .set_received_eth_broadcast(broadcast);
    let [unicast, multicast, broadcast] = &frames_sent.map(traffic);
    reply
        .set_transmitted_eth_unicast(unicast)
        .set_transmitted_eth_multicast(multicast)
        .set_transmitted_eth_broadcast(broadcast);
    call.reply(&reply)
}
