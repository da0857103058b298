//! Choosing an MTU or a rate that suits both a query's selector and the hardware.

use ferrib_wire::Mtu;
use ferrib_wire::mad::Rate;
use ferrib_wire::mad::sa::Selector;

/// What a query says about one quantity. As in OpenSM, it counts only if both parts are there.
pub(super) struct Constraint<T>(pub Option<Selector>, pub Option<T>);

impl<T: Copy> Constraint<T> {
    fn allows_by<K: Ord>(&self, value: T, size: impl Fn(T) -> K) -> bool {
        match (self.0, self.1.map(|wanted| size(value).cmp(&size(wanted)))) {
            (Some(Selector::GREATER), Some(command)) => command.is_gt(),
            (Some(Selector::LESS), Some(command)) => command.is_lt(),
            (Some(Selector::EXACTLY), Some(command)) => command.is_eq(),
            _ => true,
        }
    }
}

impl Constraint<Option<Mtu>> {
    pub fn allows(&self, mtu: Option<Mtu>) -> bool {
        self.allows_by(mtu, |mtu| mtu)
    }

    /// The largest that it allows, up to `limit`.
    pub fn best(&self, limit: Option<Mtu>) -> Option<Mtu> {
        (1..=limit?.code()).rev().map(Mtu::from_code).find(|&mtu| self.allows(mtu))?
    }
}

impl Constraint<Rate> {
    pub fn allows(&self, rate: Rate) -> bool {
        self.allows_by(rate, Rate::mbps)
    }

    /// The fastest that it allows, up to `limit`.
    pub fn best(&self, limit: Rate) -> Option<Rate> {
        let slower =
            |rate: &Rate| Some(Rate::at_most(rate.mbps()? - 1)).filter(|next| next != rate);
        std::iter::successors(Some(limit), slower).find(|&rate| self.allows(rate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_compare_speeds_and_not_codes() {
        let best = |selector, mbps| {
            let constraint = Constraint(Some(selector), Some(Rate::at_most(mbps)));
            constraint.best(Rate::at_most(40_000)).and_then(Rate::mbps)
        };
        assert_eq!(best(Selector::LESS, 10_000), Some(5_000));
        assert_eq!(best(Selector::LESS, 2_500), None);
        assert_eq!(best(Selector::GREATER, 14_000), Some(40_000));
        assert_eq!(best(Selector::EXACTLY, 56_000), None);
    }
}
