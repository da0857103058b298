//! The agents in firmware that answer for the port: subnet management and performance.
//!
//! | Module | Job |
//! |---|---|
//! | here | which agent gets a MAD |
//! | `m_key` | who may ask, here and at the switch |
//! | `attributes`, `port_info` | what a subnet manager reads and writes |
//! | `counters` | the performance agent |
//! | `link` | raising the link and following it |
//! | `wire` | SMPs from and to the cable, and traps |

mod attributes;
mod counters;
mod link;
pub(crate) mod m_key;
mod port_info;
mod wire;

use std::time::Instant;

use ferrib_wire::internal::{SlToVlTable, VlArbitrationTable};
use ferrib_wire::mad::smp::PortInfo;
use ferrib_wire::mad::{Class, Mad, Method, Status};

pub(crate) use self::counters::{extended_counters, port_counters};
pub(crate) use self::link::{follow_link, lower_link, raise_link};
pub(crate) use self::port_info::{HOST_CAPABILITIES, edr_port, port_info, set_capabilities};
pub(crate) use self::wire::{answer_for_counters, receive};
use crate::board::Board;
use crate::pma::{self, saturated};

pub(crate) const MELLANOX_OUI: u32 = 0x00_02c9;

/// What the agents keep, beyond the state of the port that the engine needs too.
pub(crate) struct Sma {
    /// The fields of PortInfo that have no other home.
    settings: PortInfo,
    sl_to_vl: SlToVlTable,
    /// The low-priority table, then the high.
    arbitration: [VlArbitrationTable; 2],
    guard: m_key::Guard,
    cleared: pma::Totals,
    link: link::Control,
    outbox: wire::Outbox,
}

impl Sma {
    pub(crate) fn new() -> Self {
        Self {
            settings: port_info::initial(),
            sl_to_vl: SlToVlTable::new(),
            arbitration: Default::default(),
            guard: m_key::Guard::default(),
            cleared: pma::Totals::default(),
            link: link::Control::Down,
            outbox: wire::Outbox::default(),
        }
    }

    pub(crate) fn is_link_wanted(&self) -> bool {
        self.link != link::Control::Down
    }

    /// When [`run`] is next due.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.link.deadline().into_iter().chain(self.outbox.deadline()).min()
    }
}

/// Does what is due.
pub(crate) fn run(board: &mut Board) {
    wire::run(board);
    link::run(board);
}

/// The answer to a MAD, unless it is an SMP that lacks the M_Key.
pub(crate) fn process(board: &mut Board, mad: &Mad, check_key: bool) -> Option<Mad> {
    if check_key && mad.class().is_smp() {
        let now = board.now();
        let sma = &mut board.sma;
        sma.guard.admits(&mut sma.settings, mad, now).then_some(())?;
    }
    let reveal_key = !check_key || m_key::is_readable(&board.sma.settings, mad);
    let mut data = *mad;
    let result = match (mad.class(), mad.method()) {
        _ if mad.base_version() != 1 || mad.class_version() != 1 => Err(Status::BAD_VERSION),
        (class, Method::TRAP_REPRESS) if class.is_smp() => {
            board.sma.outbox.repress(mad.transaction_id());
            Ok(())
        }
        (class, Method::GET | Method::SET) if class.is_smp() => {
            attributes::answer(board, &mut data, reveal_key)
        }
        (Class::PERF, Method::GET | Method::SET) => counters::answer(board, &mut data),
        _ => Err(Status::UNSUPPORTED),
    };
    Some(data.response(result.err().unwrap_or(Status::OK)))
}
