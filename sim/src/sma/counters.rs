//! The performance management agent.

use ferrib_wire::mad::perf::{self, PortCounters, PortCountersExtended};
use ferrib_wire::mad::{Attribute, ClassPortInfo, Mad, Method, Status, Timeout};

use super::saturated;
use crate::model::Board;
use crate::port::PORT_NUMBER;

/// The counters of PortCounters, each at the index of the bit that selects it.
pub(super) type Totals = [u64; 17];

const LINK_DOWNS: usize = 2;
const RECEIVE_ERRORS: usize = 3;
const TRANSMIT_DISCARDS: usize = 6;
const VL15_DROPPED: usize = 11;
const TRANSMIT_DATA: usize = 12;
const RECEIVE_DATA: usize = 13;
const TRANSMIT_PACKETS: usize = 14;
const RECEIVE_PACKETS: usize = 15;
const TRANSMIT_WAIT: usize = 16;

fn since_power_on(board: &Board) -> Totals {
    let (link, port) = (board.link.counters(), &board.port.counters);
    let mut totals = Totals::default();
    totals[LINK_DOWNS] = link.link_downed;
    totals[RECEIVE_ERRORS] = link.rcv_errors + port.receive_errors;
    totals[TRANSMIT_DISCARDS] = link.xmit_discards + port.transmit_discards;
    totals[VL15_DROPPED] = port.vl15_dropped;
    totals[TRANSMIT_DATA] = link.xmit_bytes / 4;
    totals[RECEIVE_DATA] = link.rcv_bytes / 4;
    totals[TRANSMIT_PACKETS] = link.xmit_packets;
    totals[RECEIVE_PACKETS] = link.rcv_packets;
    totals[TRANSMIT_WAIT] = link.xmit_waits;
    totals
}

fn since_clearing(board: &Board) -> Totals {
    let totals = since_power_on(board);
    std::array::from_fn(|index| totals[index].saturating_sub(board.sma.cleared[index]))
}

fn clear(board: &mut Board, select: u32) {
    for (index, total) in since_power_on(board).into_iter().enumerate() {
        if select & 1 << index != 0 {
            board.sma.cleared[index] = total;
        }
    }
}

pub(crate) fn port_counters(board: &Board) -> PortCounters {
    let totals = since_clearing(board);
    PortCounters::new()
        .with_port(PORT_NUMBER)
        .with_link_downs(saturated(totals[LINK_DOWNS]))
        .with_receive_errors(saturated(totals[RECEIVE_ERRORS]))
        .with_transmit_discards(saturated(totals[TRANSMIT_DISCARDS]))
        .with_vl15_dropped(saturated(totals[VL15_DROPPED]))
        .with_transmit_data(saturated(totals[TRANSMIT_DATA]))
        .with_receive_data(saturated(totals[RECEIVE_DATA]))
        .with_transmit_packets(saturated(totals[TRANSMIT_PACKETS]))
        .with_receive_packets(saturated(totals[RECEIVE_PACKETS]))
        .with_transmit_wait(saturated(totals[TRANSMIT_WAIT]))
}

pub(crate) fn extended_counters(board: &Board) -> PortCountersExtended {
    let totals = since_clearing(board);
    PortCountersExtended::new()
        .with_port(PORT_NUMBER)
        .with_transmit_data(totals[TRANSMIT_DATA])
        .with_receive_data(totals[RECEIVE_DATA])
        .with_transmit_packets(totals[TRANSMIT_PACKETS])
        .with_receive_packets(totals[RECEIVE_PACKETS])
}

/// Carries out a Get or a Set, and puts the attribute as it then is into `mad`.
pub(super) fn answer(board: &mut Board, mad: &mut Mad) -> Result<(), Status> {
    // Both attributes with counters start with the same two fields.
    let (request, set) = (mad.attribute::<PortCounters>(), mad.method() == Method::SET);
    let select = |bits: u32| if set { bits } else { 0 };
    *mad = match mad.attribute_id() {
        ClassPortInfo::ID if !set => mad.with_attribute(&class_port_info()),
        PortCounters::ID | PortCountersExtended::ID if request.port() > PORT_NUMBER => {
            return Err(Status::INVALID_FIELD);
        }
        PortCounters::ID => {
            clear(board, select(u32::from(request.select2()) << 16 | u32::from(request.select())));
            mad.with_attribute(&port_counters(board).with_select(request.select()))
        }
        PortCountersExtended::ID => {
            clear(board, select(u32::from(request.select() & 0xf) << TRANSMIT_DATA));
            mad.with_attribute(&extended_counters(board).with_select(request.select()))
        }
        _ => return Err(Status::UNSUPPORTED),
    };
    Ok(())
}

fn class_port_info() -> ClassPortInfo {
    ClassPortInfo::new()
        .with_base_version(1)
        .with_class_version(1)
        .with_capabilities(perf::EXTENDED_WITHOUT_CASTS | perf::TRANSMIT_WAIT)
        .with_response_time(Timeout::new(16))
}
