//! PortInfo: the attribute by which a subnet manager brings the port up.

use ferrib_wire::Mtu;
use ferrib_wire::mad::smp::{self, Capabilities, PhysicalState, PortInfo};
use ferrib_wire::mad::{Mad, Method, Status, Timeout};

use super::{link, m_key, saturated, wire};
use crate::board::Board;
use crate::port::{GUID_TABLE_LEN, PortEvent, PortState};

/// The bits that say which agents the host runs, and so are the driver's to change.
pub(crate) const HOST_CAPABILITIES: Capabilities = Capabilities::SM
    .union(Capabilities::SM_DISABLED)
    .union(Capabilities::CM)
    .union(Capabilities::DEVICE_MANAGEMENT)
    .union(Capabilities::VENDOR_CLASS);

const FIRMWARE_CAPABILITIES: Capabilities = Capabilities::TRAP
    .union(Capabilities::SL_MAPPING)
    .union(Capabilities::SYSTEM_GUID)
    .union(Capabilities::EXTENDED_SPEEDS)
    .union(Capabilities::CAPABILITY_NOTICE)
    .union(Capabilities::CLIENT_REREGISTER);

const WIDTH_4X: u8 = 2;
const UP_TO_4X: u8 = 3;
const QDR: u8 = 4;
const UP_TO_QDR: u8 = 7;
const EDR: u8 = 2;
const UP_TO_EDR: u8 = 3;
const FOUR_VLS: u8 = 3;

/// What the ports at both ends of every cable have in common.
pub(crate) fn edr_port() -> PortInfo {
    PortInfo::new()
        .with_width_supported(UP_TO_4X)
        .with_width_enabled(UP_TO_4X)
        .with_width_active(WIDTH_4X)
        .with_speed_supported(UP_TO_QDR)
        .with_speed_enabled(UP_TO_QDR)
        .with_speed_active(QDR)
        .with_extended_speed_supported(UP_TO_EDR)
        .with_extended_speed_enabled(UP_TO_EDR)
        .with_extended_speed_active(EDR)
        .with_link_down_default(PhysicalState::POLLING)
        .with_mtu_capacity(Some(Mtu::Bytes4096))
}

/// An adapter's port after a reset.
pub(super) fn initial() -> PortInfo {
    edr_port()
        .with_capabilities(FIRMWARE_CAPABILITIES)
        .with_vl_capacity(FOUR_VLS)
        .with_operational_vls(FOUR_VLS)
        .with_vl_arbitration_high_capacity(8)
        .with_vl_arbitration_low_capacity(8)
        .with_guid_capacity(GUID_TABLE_LEN as u8)
        .with_response_time(Timeout::new(16))
}

pub(crate) fn port_info(board: &Board) -> PortInfo {
    let port = &board.port;
    (board.sma.settings)
        .with_local_port(port.number)
        .with_gid_prefix(port.gid_prefix)
        .with_lid(port.lid)
        .with_lmc(port.lmc)
        .with_state(smp::PortState::new(port.state as u8))
        .with_physical_state(link::physical_state(board))
        .with_neighbor_mtu(Some(port.mtu))
        .with_pkey_violations(saturated(port.counters.pkey_violations))
        .with_qkey_violations(saturated(port.counters.qkey_violations))
}

/// Gives the `selected` capability bits the values that they have in `wanted`.
pub(crate) fn set_capabilities(board: &mut Board, selected: Capabilities, wanted: Capabilities) {
    let old = board.sma.settings.capabilities();
    let new = (old - selected) | wanted & selected;
    board.sma.settings.set_capabilities(new);
    board.port.runs_sm = new.contains(Capabilities::SM);
    if new != old {
        wire::report_capabilities(board);
    }
}

/// Even a Set that fails is answered with the attribute.
pub(super) fn answer(board: &mut Board, mad: &mut Mad, reveal_key: bool) -> Result<(), Status> {
    // The top bit of the modifier says that the manager knows of extended speeds.
    let number = mad.modifier() << 1 >> 1;
    if number > board.port_count().into() {
        return Err(Status::INVALID_FIELD);
    }
    if ![0, board.port.number].contains(&(number as u8)) {
        return board.on_port(number as u8, |board| answer(board, mad, reveal_key));
    }
    let wanted = (mad.method() == Method::SET).then(|| mad.attribute::<PortInfo>());
    let result = wanted.map_or(Ok(()), |wanted| set(board, &wanted));
    let mut info = port_info(board);
    info.set_client_reregister(wanted.is_some_and(|wanted| wanted.client_reregister()));
    *mad = mad.with_attribute(&if reveal_key { info } else { info.with_m_key(0) });
    result
}

fn set(board: &mut Board, wanted: &PortInfo) -> Result<(), Status> {
    let state = next_state(board.port.state, wanted.state()).ok_or(Status::INVALID_FIELD)?;
    let mtu = wanted.neighbor_mtu().ok_or(Status::INVALID_FIELD)?;
    let lids_are_sound =
        [wanted.lid(), wanted.sm_lid()].iter().all(|lid| lid.get() == 0 || lid.is_unicast());
    let physical = wanted.physical_state();
    if !lids_are_sound || wanted.operational_vls() > FOUR_VLS || physical > PhysicalState::DISABLED
    {
        return Err(Status::INVALID_FIELD);
    }
    let old = port_info(board);
    keep_settings(&mut board.sma.settings, wanted);
    let port = &mut board.port;
    port.lid = wanted.lid();
    port.lmc = wanted.lmc();
    port.gid_prefix = wanted.gid_prefix();
    port.mtu = mtu;
    if wanted.pkey_violations() == 0 {
        port.counters.pkey_violations = 0;
    }
    if wanted.qkey_violations() == 0 {
        port.counters.qkey_violations = 0;
    }
    announce_changes(board, &old, wanted);
    link::enter(board, state);
    link::set_physical_state(board, physical);
    Ok(())
}

/// Asking for a state that the port is in already is an error too.
fn next_state(state: PortState, wanted: smp::PortState) -> Option<PortState> {
    match (state, wanted) {
        (_, smp::PortState::NO_CHANGE) | (PortState::Down, smp::PortState::DOWN) => Some(state),
        // With the cable still up, the link comes straight back.
        (_, smp::PortState::DOWN) => Some(PortState::Init),
        (PortState::Init, smp::PortState::ARMED) => Some(PortState::Armed),
        (PortState::Armed, smp::PortState::ACTIVE) => Some(PortState::Active),
        _ => None,
    }
}

fn keep_settings(settings: &mut PortInfo, wanted: &PortInfo) {
    m_key::set(settings, wanted);
    settings
        .set_sm_lid(wanted.sm_lid())
        .set_sm_sl(wanted.sm_sl())
        .set_subnet_timeout(wanted.subnet_timeout())
        .set_init_type_reply(wanted.init_type_reply())
        .set_vl_high_limit(wanted.vl_high_limit())
        .set_local_physical_errors(wanted.local_physical_errors())
        .set_overrun_errors(wanted.overrun_errors());
    if wanted.operational_vls() != 0 {
        settings.set_operational_vls(wanted.operational_vls());
    }
}

fn announce_changes(board: &mut Board, old: &PortInfo, new: &PortInfo) {
    let addresses = |info: &PortInfo| (info.lid(), info.lmc(), info.sm_lid());
    if addresses(old) != addresses(new) {
        board.announce(PortEvent::Lid);
    }
    if old.gid_prefix() != new.gid_prefix() {
        board.announce(PortEvent::Guid);
    }
    if new.client_reregister() {
        board.announce(PortEvent::ClientReregister);
    }
}
