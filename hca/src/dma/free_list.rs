//! Which parts of a range of addresses are unused.

use std::collections::BTreeMap;
use std::ops::Range;

/// The ends of disjoint free ranges, by their starts. No two of them touch.
#[derive(Debug, Default)]
pub(crate) struct FreeList(BTreeMap<u64, u64>);

impl FreeList {
    /// Takes the lowest `len` bytes that start at a multiple of `align`.
    pub fn take(&mut self, len: u64, align: u64) -> Option<u64> {
        let (free, start) = self.0.iter().find_map(|(&from, &to)| {
            let start = from.checked_next_multiple_of(align)?;
            (start.checked_add(len)? <= to).then_some((from..to, start))
        })?;
        self.0.remove(&free.start);
        self.give(free.start..start);
        self.give(start + len..free.end);
        Some(start)
    }

    /// Adds a range of which no part is free.
    pub fn give(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        match self.0.range_mut(..range.start).next_back() {
            Some((_, before)) if *before == range.start => *before = end,
            _ => _ = self.0.insert(range.start, end),
        }
    }

    /// Whether all of `range` is free, and nothing beside it.
    pub fn is_exactly(&self, range: Range<u64>) -> bool {
        self.0.get(&range.start) == Some(&range.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_never_overlap_and_merge_again() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut free, mut taken) = (FreeList::default(), Vec::<Range<u64>>::new());
        free.give(100..20_000);
        for _ in 0..2000 {
            let (len, align) = (random.u64(1..700), 1 << random.u8(..10));
            if let Some(start) = free.take(len, align) {
                assert!(start % align == 0 && start >= 100 && start + len <= 20_000);
                assert!(taken.iter().all(|other| other.end <= start || start + len <= other.start));
                taken.push(start..start + len);
            } else {
                free.give(taken.swap_remove(random.usize(..taken.len())));
            }
        }
        taken.into_iter().for_each(|range| free.give(range));
        assert!(free.is_exactly(100..20_000));
    }
}
