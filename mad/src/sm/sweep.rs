//! Finds the switch, and which of its ports have a link.

use std::time::{Duration, Instant};

use ferrib_wire::internal::SwitchInfo;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::{NodeInfo, NodeType, PortInfo};

use super::smp::get;

/// Traps announce changes. This only catches one whose trap was lost.
const INTERVAL: Duration = Duration::from_secs(10);
/// The most ports that are asked at once.
const WINDOW: u8 = 16;

#[derive(Clone, Copy, Debug)]
enum State {
    FindSwitch,
    CheckFlag,
    /// Waits for the "a port changed" flag to be cleared, so that no later change is missed.
    Clear,
    Scan {
        next: u16,
    },
    Idle {
        until: Instant,
    },
}

/// What a sweep has learnt.
pub(super) enum Finding {
    Node,
    Switch { info: SwitchInfo, changed: bool },
    Link { port: u8, info: PortInfo },
}

pub(super) struct Sweep {
    state: State,
    unanswered: u8,
    /// The switch, as seen through our own link.
    pub node: NodeInfo,
    /// Scan whatever the flag says.
    forced: bool,
}

impl Default for Sweep {
    fn default() -> Self {
        Self { state: State::FindSwitch, unanswered: 0, node: NodeInfo::new(), forced: true }
    }
}

impl Sweep {
    /// Asks for a scan of all ports, after any that is under way.
    pub fn force(&mut self) {
        self.forced = true;
    }

    pub fn is_idle(&self) -> bool {
        !self.forced && self.idle_until().is_some()
    }

    /// When it next looks, if it is not looking now.
    pub fn idle_until(&self) -> Option<Instant> {
        match self.state {
            State::Idle { until } => Some(until),
            _ => None,
        }
    }

    /// The next SMP for the switch.
    pub fn next(&mut self, now: Instant, routes_written: bool) -> Option<Mad> {
        let smp = match self.state {
            State::Scan { next } if next <= self.node.port_count().into() => {
                if self.unanswered == WINDOW {
                    return None;
                }
                self.state = State::Scan { next: next + 1 };
                get::<PortInfo>(next.into())
            }
            _ if self.unanswered > 0 => return None,
            State::FindSwitch => get::<NodeInfo>(0),
            State::Idle { until } if until > now && !self.forced => return None,
            State::Clear if !routes_written => return None,
            State::Clear => {
                self.state = State::Scan { next: 1 };
                return self.next(now, routes_written);
            }
            State::Idle { .. } | State::Scan { .. } | State::CheckFlag => {
                self.state = State::CheckFlag;
                get::<SwitchInfo>(0)
            }
        };
        self.unanswered += 1;
        Some(smp)
    }

    pub fn answered(&mut self, now: Instant, answer: &Mad) -> Result<Finding, &'static str> {
        self.unanswered -= 1;
        match self.state {
            State::FindSwitch => {
                self.node = answer.attribute();
                if self.node.node_type() != NodeType::SWITCH {
                    return Err("the port is not cabled to a switch; use OpenSM");
                }
                self.state = State::CheckFlag;
                Ok(Finding::Node)
            }
            State::CheckFlag => {
                let info: SwitchInfo = answer.attribute();
                let changed = info.port_state_change();
                let scan = std::mem::take(&mut self.forced) || changed;
                self.state =
                    if scan { State::Clear } else { State::Idle { until: now + INTERVAL } };
                Ok(Finding::Switch { info, changed })
            }
            _ => Ok(Finding::Link { port: answer.modifier() as u8, info: answer.attribute() }),
        }
    }

    /// Ends discovery after one scan, as only a master may clear the flag. Says whether it is over.
    pub fn finish(&mut self, now: Instant) -> bool {
        let scanned =
            matches!(self.state, State::Scan { next } if next > self.node.port_count().into());
        if scanned && self.unanswered == 0 {
            self.state = State::Idle { until: now + INTERVAL };
        }
        self.idle_until().is_some()
    }
}
