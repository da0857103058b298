//! The link addresses of IP neighbours, and when to ask for them. No I/O and no clock.
//!
//! Ethernet and IPoIB differ only in the type of link address, and in how they ask.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// The most neighbours that are remembered. Beyond that, peers can add none.
pub const CAPACITY: usize = 4096;
/// How long to wait after each question.
const TIMEOUTS_MS: [u64; 6] = [100, 200, 400, 800, 800, 800];
/// How long an answer is trusted. After that it is still used, while the question is asked again.
const FRESH: Duration = Duration::from_secs(30);
/// How long silence is reported before the question is asked again.
const HOLD_DOWN: Duration = Duration::from_secs(1);

/// What is known of a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup<L> {
    /// Its link address.
    Found(L),
    /// It is being asked.
    Pending,
    /// It did not answer.
    Silent,
    /// Too many others are being asked.
    Full,
}

/// What the table's owner is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send an ARP request or a neighbour solicitation.
    Ask(IpAddr),
    /// Fail whatever waits for this neighbour.
    GiveUp(IpAddr),
}

struct Entry<L> {
    link: Option<L>,
    state: State,
    used: Instant,
}

#[derive(Clone, Copy)]
enum State {
    Asking {
        asked: usize,
        due: Instant,
    },
    /// Answered or given up, which holds until then.
    Settled {
        until: Instant,
    },
}

/// A table of neighbours whose link addresses have the type `L`.
pub struct Neighbours<L> {
    entries: BTreeMap<IpAddr, Entry<L>>,
    /// The entries that are being asked, by when they are due.
    timers: BTreeSet<(Instant, IpAddr)>,
}

impl<L> Default for Neighbours<L> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), timers: BTreeSet::new() }
    }
}

impl<L: Copy + PartialEq> Neighbours<L> {
    /// Says what is known, and starts to ask unless that is recent. A [`poll`](Self::poll) is then due.
    pub fn lookup(&mut self, address: IpAddr, now: Instant) -> Lookup<L> {
        if !self.entries.contains_key(&address) && !self.make_room() {
            return Lookup::Full;
        }
        let unknown = Entry { link: None, state: State::Settled { until: now }, used: now };
        let entry = self.entries.entry(address).or_insert(unknown);
        entry.used = now;
        if matches!(entry.state, State::Settled { until } if until <= now) {
            entry.state = State::Asking { asked: 0, due: now };
            self.timers.insert((now, address));
        }
        match (entry.link, entry.state) {
            (Some(link), _) => Lookup::Found(link),
            (None, State::Asking { .. }) => Lookup::Pending,
            (None, State::Settled { .. }) => Lookup::Silent,
        }
    }

    /// Lets the next lookup ask again, if the neighbour has been silent.
    pub fn forget_silence(&mut self, address: IpAddr, now: Instant) {
        if let Some(Entry { link: None, state: State::Settled { until }, .. }) =
            self.entries.get_mut(&address)
        {
            *until = now;
        }
    }

    fn make_room(&mut self) -> bool {
        if self.entries.len() < CAPACITY {
            return true;
        }
        let settled =
            self.entries.iter().filter(|(_, entry)| matches!(entry.state, State::Settled { .. }));
        let oldest = settled.min_by_key(|(_, entry)| entry.used).map(|(address, _)| *address);
        oldest.and_then(|address| self.entries.remove(&address)).is_some()
    }

    /// Notes a neighbour that has addressed us, and so will soon need an answer.
    ///
    /// Returns whether its link address is new.
    pub fn learn(&mut self, address: IpAddr, link: L, now: Instant) -> bool {
        if self.entries.len() < CAPACITY {
            let unknown = Entry { link: None, state: State::Settled { until: now }, used: now };
            self.entries.entry(address).or_insert(unknown);
        }
        self.update(address, link, now)
    }

    /// Notes what a neighbour says of itself, if it is in the table. Returns whether its link address is new.
    pub fn update(&mut self, address: IpAddr, link: L, now: Instant) -> bool {
        let Some(entry) = self.entries.get_mut(&address) else { return false };
        if let State::Asking { due, .. } = entry.state {
            self.timers.remove(&(due, address));
        }
        entry.state = State::Settled { until: now + FRESH };
        entry.link.replace(link) != Some(link)
    }

    /// The next thing that is due.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        self.deadline().filter(|due| *due <= now)?;
        let (_, address) = self.timers.pop_first()?;
        let entry = self.entries.get_mut(&address)?;
        let State::Asking { asked, .. } = entry.state else { return None };
        let Some(&timeout) = TIMEOUTS_MS.get(asked) else {
            entry.link = None;
            entry.state = State::Settled { until: now + HOLD_DOWN };
            return Some(Action::GiveUp(address));
        };
        let due = now + Duration::from_millis(timeout);
        entry.state = State::Asking { asked: asked + 1, due };
        self.timers.insert((due, address));
        Some(Action::Ask(address))
    }

    /// When [`poll`](Self::poll) next has something.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(number: usize) -> IpAddr {
        std::net::Ipv4Addr::from_bits(0x0a00_0000 + number as u32).into()
    }

    /// Runs the timers to their end, and returns when that was.
    fn run(table: &mut Neighbours<u8>, actions: &mut Vec<Action>) -> Instant {
        loop {
            let due = table.deadline().unwrap();
            actions.extend(table.poll(due));
            if table.deadline().is_none() {
                return due;
            }
        }
    }

    #[test]
    fn a_silent_neighbour_is_asked_six_times_then_reported_then_asked_again() {
        let (mut table, mut actions, start) = (Neighbours::default(), Vec::new(), Instant::now());
        assert_eq!(table.lookup(host(1), start), Lookup::Pending);
        let end = run(&mut table, &mut actions);
        assert_eq!(actions[..6], [Action::Ask(host(1)); 6]);
        assert_eq!(actions[6..], [Action::GiveUp(host(1))]);
        assert_eq!(table.lookup(host(1), end), Lookup::Silent);
        assert_eq!(table.lookup(host(1), end + HOLD_DOWN), Lookup::Pending);
    }

    #[test]
    fn an_old_answer_is_used_until_it_is_disproved() {
        let (mut table, start) = (Neighbours::default(), Instant::now());
        assert!(!table.update(host(1), 7, start), "nobody asked");
        assert!(table.learn(host(1), 7, start) && !table.learn(host(1), 7, start));
        assert_eq!((table.lookup(host(1), start), table.deadline()), (Lookup::Found(7), None));
        assert_eq!(table.lookup(host(1), start + FRESH), Lookup::Found(7));
        let end = run(&mut table, &mut Vec::new());
        assert_eq!(table.lookup(host(1), end), Lookup::Silent);
        assert!(table.update(host(1), 8, end));
        assert_eq!(table.lookup(host(1), end), Lookup::Found(8));
    }

    #[test]
    fn a_flood_neither_grows_the_table_nor_keeps_our_own_questions_out() {
        let (mut table, now) = (Neighbours::default(), Instant::now());
        (0..3 * CAPACITY).for_each(|number| _ = table.learn(host(number), 1, now));
        assert_eq!(table.lookup(host(5 * CAPACITY), now), Lookup::Pending);
        assert_eq!(table.entries.len(), CAPACITY);
    }

    #[test]
    fn questions_are_limited() {
        let (mut table, now) = (Neighbours::<u8>::default(), Instant::now());
        assert!((0..CAPACITY).all(|number| table.lookup(host(number), now) == Lookup::Pending));
        assert_eq!(table.lookup(host(CAPACITY), now), Lookup::Full);
    }
}
