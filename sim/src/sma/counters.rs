//! The adapter's port counters.

use ferrib_wire::mad::perf::{PortCounters, PortCountersExtended};
use ferrib_wire::mad::{Mad, Status};

use crate::board::Board;
use crate::pma::{self, Reading};

fn read(board: &Board) -> Reading {
    let mut link = board.link.counters();
    let port = &board.port.counters;
    link.rcv_errors += port.receive_errors;
    link.xmit_discards += port.transmit_discards;
    let totals = pma::totals(&link, port.vl15_dropped);
    Reading { port: board.port.number, totals, cleared: board.sma.cleared }
}

pub(crate) fn port_counters(board: &Board) -> PortCounters {
    read(board).port_counters()
}

pub(crate) fn extended_counters(board: &Board) -> PortCountersExtended {
    read(board).extended_counters()
}

/// Carries out a Get or a Set, and puts the attribute as it then is into `mad`.
pub(super) fn answer(board: &mut Board, mad: &mut Mad) -> Result<(), Status> {
    let mut reading = read(board);
    let is_here = [0, board.port.number].contains(&pma::port_of(mad));
    *mad = pma::answer(mad, is_here.then_some(&mut reading))?;
    board.sma.cleared = reading.cleared;
    Ok(())
}
