//! Raises and lowers the physical link, and makes the logical state follow it.

use std::time::Instant;

use ferrib_wire::mad::smp::PhysicalState;

use crate::board::Board;
use crate::port::{PortEvent, PortState};

/// What the port's transmitter is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Control {
    Down,
    TrainingUntil(Instant),
    Up,
    /// The subnet manager wants it in this state, once it has had its answer.
    Leaving(PhysicalState),
}

impl Control {
    #[inline]
    pub(super) fn deadline(self) -> Option<Instant> {
        match self {
            Self::TrainingUntil(end) => Some(end),
            _ => None,
        }
    }
}

pub(crate) fn raise_link(board: &mut Board) {
    if board.sma.link == Control::Down {
        board.sma.link = Control::TrainingUntil(board.now() + board.profile.link_delay);
    }
}

pub(crate) fn lower_link(board: &mut Board) {
    board.sma.link = Control::Down;
    board.link.set_enabled(false);
    enter(board, PortState::Down);
}

/// Takes the physical state in a Set of PortInfo.
pub(super) fn set_physical_state(board: &mut Board, wanted: PhysicalState) {
    if wanted != PhysicalState::NO_CHANGE {
        board.sma.link = Control::Leaving(wanted);
        board.firmware_pending = true;
    }
}

pub(super) fn run(board: &mut Board) {
    if let Control::Leaving(wanted) = board.sma.link {
        lower_link(board);
        if wanted != PhysicalState::DISABLED {
            raise_link(board);
        }
    }
    if board.sma.link.deadline().is_some_and(|end| end <= board.now()) {
        board.sma.link = Control::Up;
        board.link.set_enabled(true);
    }
}

/// Takes an edge of the physical link. One from before the transmitter was last stopped is stale.
#[cold]
pub(crate) fn follow_link(board: &mut Board, up: bool) {
    let state = match up && board.sma.link == Control::Up {
        true if board.port.ethernet => PortState::Active,
        true => PortState::Init,
        false => PortState::Down,
    };
    enter(board, state);
}

pub(super) fn enter(board: &mut Board, state: PortState) {
    if board.port.state == state {
        return;
    }
    board.port.state = state;
    match state {
        PortState::Down => board.announce(PortEvent::Down),
        PortState::Init => board.announce(PortEvent::Initialized),
        PortState::Armed => {}
        PortState::Active => board.announce(PortEvent::Active),
    }
}

pub(super) fn physical_state(board: &Board) -> PhysicalState {
    match board.sma.link {
        _ if board.port.state != PortState::Down => PhysicalState::LINK_UP,
        Control::Down => PhysicalState::DISABLED,
        Control::TrainingUntil(_) => PhysicalState::TRAINING,
        Control::Up | Control::Leaving(_) => PhysicalState::POLLING,
    }
}
