//! Address conflict detection (RFC 5227), and IPv6's duplicate address detection. No I/O and no clock.

use std::fmt::Display;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const PROBES: u8 = 3;
/// For this long after the last probe, an answer to one still takes the address away.
const LATE_ANSWERS: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What the host is to send, for each of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A question from the unspecified address.
    Probe,
    /// A statement that the address is ours.
    Announce,
}

/// What another host has sent about one of our addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    /// It wants the address.
    Probe,
    /// It has asked something from that address.
    Request,
    /// It says that it has the address.
    Reply,
}

#[derive(Clone, Debug)]
enum State {
    /// There has been no link to ask on yet.
    NoLink,
    Probing {
        sent: u8,
        due: Instant,
    },
    /// An answer to a probe may come until `late_replies_until`.
    Held {
        late_replies_until: Option<Instant>,
    },
    Duplicate(String),
}

/// Finds out whether another host has any of our addresses: by probes at first, then by listening.
#[derive(Clone, Debug)]
pub struct ConflictDetector {
    state: State,
    interval: Duration,
    must_announce: bool,
    warned: Option<Instant>,
}

impl ConflictDetector {
    /// One that is probed for on the first link. Starting waits for the probes, so `interval` is
    /// much shorter than RFC 5227's.
    pub fn new(interval: Duration) -> Self {
        Self { state: State::NoLink, interval, must_announce: false, warned: None }
    }

    /// One that needs no probes.
    pub fn held() -> Self {
        Self { state: State::Held { late_replies_until: None }, ..Self::new(Duration::ZERO) }
    }

    /// Whether the addresses may be used.
    pub fn is_held(&self) -> bool {
        matches!(self.state, State::Held { .. })
    }

    /// Who has which of the addresses, if probing found a duplicate. That is final.
    pub fn duplicate(&self) -> Option<&str> {
        if let State::Duplicate(duplicate) = &self.state { Some(duplicate) } else { None }
    }

    /// Follows the link. A [`poll`](Self::poll) is then due.
    pub fn set_link(&mut self, up: bool, now: Instant) {
        self.must_announce = up && self.is_held();
        if matches!(self.state, State::NoLink | State::Probing { .. }) {
            self.state = if up { State::Probing { sent: 0, due: now } } else { State::NoLink };
        }
    }

    /// Notes that `other_host` has, or wants, our `address`. Returns a warning, if one is due.
    #[must_use]
    pub fn note_conflict(
        &mut self,
        address: IpAddr,
        other_host: impl Display,
        seen: Seen,
        now: Instant,
    ) -> Option<String> {
        let is_duplicate = match self.state {
            State::NoLink | State::Probing { .. } => true,
            State::Held { late_replies_until } => {
                seen == Seen::Reply && late_replies_until.is_some_and(|until| now <= until)
            }
            State::Duplicate(_) => return None,
        };
        if is_duplicate {
            let duplicate =
                format!("{address} is already in use, by {other_host}; choose another address");
            self.state = State::Duplicate(duplicate);
            return None;
        }
        let is_recent = self.warned.is_some_and(|warned| now < warned + WARNING_INTERVAL);
        if seen == Seen::Probe || is_recent {
            return None;
        }
        self.warned = Some(now);
        Some(format!(
            "our address {address} is also used by {other_host}, so its packets may go to either; give \
             one of the two another address"
        ))
    }

    /// The next thing that is due.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        match self.state {
            State::Probing { sent: PROBES, due } if due <= now => {
                self.state = State::Held { late_replies_until: Some(now + LATE_ANSWERS) };
                Some(Action::Announce)
            }
            State::Probing { sent, due } if due <= now => {
                self.state = State::Probing { sent: sent + 1, due: now + self.interval };
                Some(Action::Probe)
            }
            State::Held { .. } if self.must_announce => {
                self.must_announce = false;
                Some(Action::Announce)
            }
            _ => None,
        }
    }

    /// When the next probe is due.
    pub fn deadline(&self) -> Option<Instant> {
        if let State::Probing { due, .. } = self.state { Some(due) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn probes_start_again_on_a_new_link_until_the_addresses_are_held() {
        use Action::{Announce, Probe};
        let (mut detector, start) = (ConflictDetector::new(SECOND), Instant::now());
        let mut run = |seconds: std::ops::Range<u32>| -> Vec<_> {
            detector.set_link(true, start + SECOND * seconds.start);
            seconds.filter_map(|second| detector.poll(start + SECOND * second)).collect()
        };
        assert_eq!(run(0..2), [Probe, Probe]);
        assert_eq!(run(2..9), [Probe, Probe, Probe, Announce]);
        assert_eq!(run(9..20), [Announce]);
    }

    #[test]
    fn a_later_conflict_is_warned_of_once_a_minute_and_takes_nothing_away() {
        let (mut detector, start) = (ConflictDetector::held(), Instant::now());
        let mut hear =
            |seen, second| detector.note_conflict(OURS, "rival", seen, start + SECOND * second);
        assert_eq!(hear(Seen::Probe, 0), None);
        assert!(hear(Seen::Request, 1).unwrap().contains("192.0.2.1 is also used by rival"));
        assert_eq!(hear(Seen::Reply, 60), None);
        assert!(hear(Seen::Reply, 61).is_some());
        assert!(detector.is_held());
    }
}
