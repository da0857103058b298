//! ACCESS_REG.

use ferrib_hca::mlx5::layout::{
    AccessRegisterIn, AccessRegisterOut, CmdHcaCap, DefaultTimeout, DtorReg, EthernetCounters,
    HostEndiannessReg, IbPortCounters, Layout, NodeDescReg, PaosReg, PcapReg, PfccReg, PmtuReg,
    PpcntReg, PtysReg, PvlcReg, Register, access_register, counter_group, port_status,
    protocol_mask,
};
use ferrib_wire::Mtu;
use ferrib_wire::mad::smp::Capabilities;

use super::call::{Call, Outcome, check_reserved};
use crate::board::Board;
use crate::port::{MAX_FRAME, PortState};
use crate::sma;
use crate::verdict::{Refusal, Status, require};

// Bits of PTYS.
const WIDTH_4X: u16 = 1 << 2;
/// The switch runs no faster.
const SPEED_EDR: u16 = 1 << 5;
/// PVLC counts lanes from one, up to VL0 to VL7.
const FOUR_LANES: u8 = 4;

/// Changes the register into the reply. The flag tells a write from a read.
type Handler<R> = fn(&mut Board, &mut R, bool) -> Outcome;

pub(super) fn access(board: &mut Board, caps: &CmdHcaCap, call: &mut Call) -> Outcome {
    let infiniband = !board.port.ethernet;
    match call.request::<AccessRegisterIn>().register_id() {
        HostEndiannessReg::ID => with(board, call, host_endianness),
        NodeDescReg::ID => with(board, call, node_description),
        PaosReg::ID => with(board, call, status),
        PmtuReg::ID => with(board, call, mtu),
        PtysReg::ID => with(board, call, speed),
        PcapReg::ID if infiniband => with(board, call, capability_mask),
        PvlcReg::ID if infiniband => with(board, call, lanes),
        PfccReg::ID if !infiniband => with(board, call, pause),
        DtorReg::ID if caps.dtor() => with(board, call, timeouts),
        PpcntReg::ID => with(board, call, counters),
        other => Err(Refusal::new(Status::BadParameter, format!("no register {other:#x}"))),
    }
}

fn with<R: Register>(board: &mut Board, call: &mut Call, handler: Handler<R>) -> Outcome {
    let op_mod = call.request::<AccessRegisterIn>().op_mod();
    require!(op_mod <= access_register::READ, BadOperation, "op_mod is {op_mod}");
    let name = R::DESCRIPTION.name;
    let bytes = call.trailer::<AccessRegisterIn>();
    require!(bytes.len() >= R::LEN, BadInputLength, "{name} has {} bytes", R::LEN);
    check_reserved(R::DESCRIPTION, bytes)?;
    let mut register = R::parse(bytes);
    handler(board, &mut register, op_mod == access_register::WRITE)?;
    call.reply_with(&AccessRegisterOut::new(), register.as_bytes())
}

fn check_port(board: &Board, local_port: u8, write: bool) -> Outcome {
    require!(local_port == board.port.number, BadParameter, "there is no port {local_port}");
    let permitted = !(write && board.profile.virtual_function);
    require!(permitted, BadOperation, "a virtual function cannot change the physical port");
    Ok(())
}

fn check_read(board: &Board, local_port: u8, write: bool) -> Outcome {
    require!(!write, BadOperation, "writing this register is not modelled");
    check_port(board, local_port, write)
}

fn host_endianness(board: &mut Board, register: &mut HostEndiannessReg, write: bool) -> Outcome {
    require!(!board.profile.virtual_function, BadOperation, "only a physical function has it");
    let host = if cfg!(target_endian = "big") { 0x80 } else { 0 };
    require!(!write || register.he() == host, BadParameter, "that is not the host's byte order");
    register.set_he(host);
    Ok(())
}

fn node_description(board: &mut Board, register: &mut NodeDescReg, write: bool) -> Outcome {
    if write {
        board.description = *register.desc();
    }
    register.set_desc(&board.description);
    Ok(())
}

fn status(board: &mut Board, register: &mut PaosReg, write: bool) -> Outcome {
    check_port(board, register.local_port(), write)?;
    match register.admin_status() {
        _ if !(write && register.ase()) => {}
        port_status::UP if board.port.uplink_down => board.port.awaits_uplink = true,
        port_status::UP => sma::raise_link(board),
        port_status::DOWN => {
            board.port.awaits_uplink = false;
            sma::lower_link(board);
        }
        other => return Err(Refusal::new(Status::BadParameter, format!("admin_status {other}"))),
    }
    let code = |up| if up { port_status::UP } else { port_status::DOWN };
    register.set_admin_status(code(board.sma.is_link_wanted() || board.port.awaits_uplink));
    register.set_oper_status(code(board.port.state != PortState::Down));
    Ok(())
}

fn mtu(board: &mut Board, register: &mut PmtuReg, write: bool) -> Outcome {
    if !board.port.ethernet {
        check_read(board, register.local_port(), write)?;
        let greatest = Mtu::Bytes4096.bytes() as u16;
        register.set_max_mtu(greatest).set_admin_mtu(greatest);
        register.set_oper_mtu(board.port.mtu.bytes() as u16);
        return Ok(());
    }
    // Linux writes it on a virtual function too, where it succeeds and need have no effect.
    check_port(board, register.local_port(), false)?;
    if write && !board.profile.virtual_function {
        let wanted = register.admin_mtu();
        require!(wanted <= MAX_FRAME, BadParameter, "an MTU of {wanted} exceeds {MAX_FRAME}");
        board.port.set_frame_limits(wanted, board.port.vport_mtu);
    }
    let mtu = board.port.physical_mtu;
    register.set_max_mtu(MAX_FRAME).set_admin_mtu(mtu).set_oper_mtu(mtu);
    Ok(())
}

fn speed(board: &mut Board, register: &mut PtysReg, write: bool) -> Outcome {
    check_read(board, register.local_port(), write)?;
    let up = board.port.state != PortState::Down;
    let card = board.profile.card.traits();
    match (register.proto_mask(), board.port.ethernet) {
        (protocol_mask::INFINIBAND, false) => {
            register
                .set_ib_link_width_capability(WIDTH_4X)
                .set_ib_proto_capability(card.infiniband_speeds);
            register.set_ib_link_width_admin(WIDTH_4X).set_ib_proto_admin(card.infiniband_speeds);
            register.set_ib_link_width_oper(WIDTH_4X).set_ib_proto_oper(SPEED_EDR);
        }
        (protocol_mask::ETHERNET, true) => {
            let (is_extended, mode) = card.ethernet_mode;
            let running = if up { mode } else { 0 };
            if is_extended {
                register
                    .set_ext_eth_proto_capability(mode)
                    .set_ext_eth_proto_admin(mode)
                    .set_ext_eth_proto_oper(running);
            } else {
                register
                    .set_eth_proto_capability(mode)
                    .set_eth_proto_admin(mode)
                    .set_eth_proto_oper(running);
            }
        }
        _ => return Err(Refusal::new(Status::BadParameter, "proto_mask is not the port's")),
    }
    Ok(())
}

fn capability_mask(board: &mut Board, register: &mut PcapReg, write: bool) -> Outcome {
    check_port(board, register.local_port(), write)?;
    let mask = &mut register.port_capability_mask_mut().as_chunks_mut().0[0];
    if write {
        let wanted = Capabilities::from_bits_retain(u32::from_be_bytes(*mask));
        sma::set_capabilities(board, sma::HOST_CAPABILITIES, wanted);
    }
    *mask = sma::port_info(board).capabilities().bits().to_be_bytes();
    Ok(())
}

fn lanes(board: &mut Board, register: &mut PvlcReg, write: bool) -> Outcome {
    check_read(board, register.local_port(), write)?;
    register.set_vl_hw_cap(FOUR_LANES).set_vl_admin(FOUR_LANES).set_vl_operational(FOUR_LANES);
    Ok(())
}

fn counters(board: &mut Board, register: &mut PpcntReg, write: bool) -> Outcome {
    check_read(board, register.local_port(), write || register.clr())?;
    let group = register.grp();
    match (group, board.port.ethernet) {
        (counter_group::INFINIBAND, _) => infiniband_counters(board, register),
        (counter_group::IEEE_802_3, true) => ethernet_counters(board, register),
        // The link has no bit errors, pauses or priorities to count, and sorts no frames by size.
        (
            counter_group::RFC_2863
            | counter_group::RFC_2819
            | counter_group::PER_PRIORITY
            | counter_group::PHYSICAL_LAYER,
            true,
        ) => {}
        _ => {
            return Err(Refusal::new(Status::BadParameter, format!("no counter group {group:#x}")));
        }
    }
    Ok(())
}

fn ethernet_counters(board: &Board, register: &mut PpcntReg) {
    let totals = sma::extended_counters(board);
    let (sent, received) = (totals.transmit_packets(), totals.receive_packets());
    let (bytes_sent, bytes_received) = (4 * totals.transmit_data(), 4 * totals.receive_data());
    let high = |count: u64| (count >> 32) as u32;
    let set = *EthernetCounters::new()
        .set_a_frames_transmitted_ok_high(high(sent))
        .set_a_frames_transmitted_ok_low(sent as u32)
        .set_a_frames_received_ok_high(high(received))
        .set_a_frames_received_ok_low(received as u32)
        .set_a_octets_transmitted_ok_high(high(bytes_sent))
        .set_a_octets_transmitted_ok_low(bytes_sent as u32)
        .set_a_octets_received_ok_high(high(bytes_received))
        .set_a_octets_received_ok_low(bytes_received as u32);
    register.counter_set_mut()[..EthernetCounters::LEN].copy_from_slice(set.bytes());
}

fn infiniband_counters(board: &Board, register: &mut PpcntReg) {
    let port = sma::port_counters(board);
    let mut set = IbPortCounters::new();
    set.set_link_downed_counter(port.link_downs()).set_port_rcv_errors(port.receive_errors());
    set.set_port_xmit_discards(port.transmit_discards()).set_vl_15_dropped(port.vl15_dropped());
    set.set_port_xmit_wait(port.transmit_wait());
    register.counter_set_mut()[..IbPortCounters::LEN].copy_from_slice(set.bytes());
}

/// The link holds a sender back when its receiver is full, as pause frames do.
fn pause(board: &mut Board, register: &mut PfccReg, write: bool) -> Outcome {
    check_read(board, register.local_port(), write)?;
    register.set_pptx(true).set_pprx(true);
    Ok(())
}

/// The model does all of these at once. Each value is what Linux assumes of a card that states none.
fn timeouts(_: &mut Board, register: &mut DtorReg, write: bool) -> Outcome {
    require!(!write, BadOperation, "the timeouts cannot be written");
    let [brief, short, long, longest] = [2, 5, 60, 120].map(DefaultTimeout::seconds);
    register.set_pcie_toggle_to(&brief).set_health_poll_to(&brief).set_flush_on_err_to(&brief);
    register
        .set_pci_sync_update_to(&short)
        .set_fsm_reactivate_to(&short)
        .set_reclaim_pages_to(&short);
    register.set_full_crdump_to(&long).set_fw_reset_to(&long).set_reclaim_vfs_pages_to(&longest);
    register
        .set_tear_down_to(&DefaultTimeout::seconds(3))
        .set_reset_unload_to(&DefaultTimeout::seconds(300));
    Ok(())
}
