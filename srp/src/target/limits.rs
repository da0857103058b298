//! How a target's channels are shared among initiators.
//!
//! Linux asks for a channel for each CPU. At its first login it makes do with those that it gets,
//! but a reconnect fails unless it gets as many again. So an initiator's limit is fixed, rather than
//! a share of what is free, and what it once had is remembered.

use std::collections::{BTreeMap, VecDeque};

use ferrib_wire::Guid;

/// How many channels an initiator gets as long as the target has any. Further ones are extra.
const GUARANTEED_CHANNELS: usize = 4;

/// An initiator's port, whatever extension it logs in with, and the index of our port.
pub(super) type Host = (Guid, usize);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Limit {
    #[error("all {0} channels of the target are in use; raise its maximum of channels")]
    Target(usize),
    #[error("it has {0} channels, which is its share; raise the target's maximum of channels")]
    Share(usize),
}

pub(super) struct Limits {
    total: usize,
    /// The most channels that each host has had at once, if some were extra. The newest is last.
    granted: VecDeque<(Host, usize)>,
}

impl Limits {
    pub fn new(total: usize) -> Self {
        Self { total, granted: VecDeque::new() }
    }

    /// Decides on one more channel for `host`, beside those that are `open` and `closing`.
    pub fn admit(
        &mut self,
        host: Host,
        open: impl Iterator<Item = Host>,
        closing: usize,
    ) -> Result<(), Limit> {
        let mut counts = BTreeMap::<Host, usize>::new();
        open.for_each(|host| *counts.entry(host).or_default() += 1);
        if counts.values().sum::<usize>() + closing >= self.total {
            return Err(Limit::Target(self.total));
        }
        let own = counts.get(&host).copied().unwrap_or(0);
        if own < GUARANTEED_CHANNELS {
            return Ok(());
        }
        let extras: usize =
            counts.values().map(|count| count.saturating_sub(GUARANTEED_CHANNELS)).sum();
        let granted = self.granted.iter().find(|it| it.0 == host).map_or(0, |it| it.1);
        let most_extras = self.total / 4 * if own < granted { 3 } else { 2 };
        if own >= self.total / 8 || extras >= most_extras {
            return Err(Limit::Share(own));
        }
        self.granted.retain(|it| it.0 != host);
        if self.granted.len() == self.total {
            self.granted.pop_front();
        }
        self.granted.push_back((host, granted.max(own + 1)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Scene {
        limits: Limits,
        open: Vec<Host>,
    }

    impl Scene {
        fn new() -> Self {
            Self { limits: Limits::new(256), open: Vec::new() }
        }

        /// Logs in afresh and adds channels until one is refused, as Linux does.
        fn log_in(&mut self, guid: u64, wanted: usize) -> usize {
            let host = (Guid(guid), 0);
            self.open.retain(|other| *other != host);
            let admit = |_: &usize| {
                let admitted = self.limits.admit(host, self.open.iter().copied(), 0).is_ok();
                self.open.extend(admitted.then_some(host));
                admitted
            };
            (0..wanted).take_while(admit).count()
        }
    }

    #[test]
    fn large_hosts_leave_room_for_others() {
        let mut scene = Scene::new();
        let got: Vec<_> = (0..33).map(|host| scene.log_in(host, 192)).collect();
        assert_eq!(got[..6], [32, 32, 32, 32, 20, 4]);
        assert_eq!(got[31..], [4, 0]);
    }

    #[test]
    fn a_host_gets_its_channels_back_after_another_came_or_the_target_restarted() {
        let mut scene = Scene::new();
        let got: Vec<_> = (0..8).map(|host| scene.log_in(host, 192)).collect();
        scene.log_in(0, 0);
        assert_eq!(scene.log_in(9, 192), 32);
        assert_eq!(scene.log_in(0, 32), 32);

        let mut restarted = Scene::new();
        for (host, count) in got.into_iter().enumerate().rev() {
            assert_eq!(restarted.log_in(host as u64, count), count);
        }
    }
}
