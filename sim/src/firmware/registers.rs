//! ACCESS_REG.

use ferrib_hca::mlx5::layout::{
    AccessRegisterIn, AccessRegisterOut, HostEndiannessReg, INFINIBAND_COUNTER_GROUP,
    IbPortCounters, Layout, NodeDescReg, PaosReg, PcapReg, PmtuReg, PpcntReg, PtysReg, PvlcReg,
    Register, access_register, port_status, protocol_mask,
};
use ferrib_wire::Mtu;
use ferrib_wire::mad::smp::Capabilities;

use super::call::{Call, Outcome, check_reserved};
use crate::board::Board;
use crate::port::{MAX_FRAME, PORT_NUMBER, PortState};
use crate::sma;
use crate::verdict::{Refusal, Status, require};

// Bits of PTYS.
const WIDTH_4X: u16 = 1 << 2;
const SPEED_EDR: u16 = 1 << 5;
const ETHERNET_100G_CR4: u32 = 1 << 20;
/// PVLC counts lanes from one, up to VL0 to VL7.
const FOUR_LANES: u8 = 4;

/// Changes the register into the reply. The flag tells a write from a read.
type Handler<R> = fn(&mut Board, &mut R, bool) -> Outcome;

pub(super) fn access(board: &mut Board, call: &mut Call) -> Outcome {
    let infiniband = !board.port.ethernet;
    match call.request::<AccessRegisterIn>().register_id() {
        HostEndiannessReg::ID => with(board, call, host_endianness),
        NodeDescReg::ID => with(board, call, node_description),
        PaosReg::ID => with(board, call, status),
        PmtuReg::ID => with(board, call, mtu),
        PtysReg::ID => with(board, call, speed),
        PcapReg::ID if infiniband => with(board, call, capability_mask),
        PvlcReg::ID if infiniband => with(board, call, lanes),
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
    require!(local_port == PORT_NUMBER, BadParameter, "there is no port {local_port}");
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
        board.sma.description = *register.desc();
    }
    register.set_desc(&board.sma.description);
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
    match (register.proto_mask(), board.port.ethernet) {
        (protocol_mask::INFINIBAND, false) => {
            register.set_ib_link_width_capability(WIDTH_4X).set_ib_proto_capability(SPEED_EDR);
            register.set_ib_link_width_admin(WIDTH_4X).set_ib_proto_admin(SPEED_EDR);
            register.set_ib_link_width_oper(WIDTH_4X).set_ib_proto_oper(SPEED_EDR);
        }
        (protocol_mask::ETHERNET, true) => {
            register.set_eth_proto_capability(ETHERNET_100G_CR4);
            register.set_eth_proto_admin(ETHERNET_100G_CR4);
            register.set_eth_proto_oper(if up { ETHERNET_100G_CR4 } else { 0 });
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
    require!(group == INFINIBAND_COUNTER_GROUP, BadParameter, "no counter group {group:#x}");
    let port = sma::port_counters(board);
    let mut set = IbPortCounters::new();
    set.set_link_downed_counter(port.link_downs()).set_port_rcv_errors(port.receive_errors());
    set.set_port_xmit_discards(port.transmit_discards()).set_vl_15_dropped(port.vl15_dropped());
    set.set_port_xmit_wait(port.transmit_wait());
    register.counter_set_mut()[..IbPortCounters::LEN].copy_from_slice(set.bytes());
    Ok(())
}
