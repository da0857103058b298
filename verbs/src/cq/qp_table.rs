//! Finding a CQ's QPs by their numbers.

use ferrib_wire::Qpn;
use rustc_hash::FxHashMap;

use super::AttachedQp;

/// So few places are taken that two QPs seldom want the same.
const PLACES_PER_QP: usize = 4;

/// The QPs of a CQ. Each number has one place, which the QP that was last asked for holds.
pub(super) struct QpTable {
    /// Never empty.
    places: Box<[Option<Box<AttachedQp>>]>,
    /// Those whose place another holds. The device picks the numbers, so a quick hash is safe.
    displaced: FxHashMap<Qpn, Box<AttachedQp>>,
    len: usize,
}

impl QpTable {
    pub(super) fn new(places: usize) -> Self {
        let places = std::iter::repeat_with(|| None).take(places.max(1)).collect();
        Self { places, displaced: FxHashMap::default(), len: 0 }
    }

    #[inline(always)]
    fn place(&mut self, qpn: Qpn) -> &mut Option<Box<AttachedQp>> {
        // Multiples of the golden ratio spread numbers evenly, at whatever stride they were given.
        let fraction = qpn.get().wrapping_mul(0x9e37_79b9);
        let index = (u64::from(fraction) * self.places.len() as u64) >> u32::BITS;
        // SAFETY: a fraction under 1 of a length that is not zero is less than that length.
        unsafe { self.places.get_unchecked_mut(index as usize) }
    }

    /// The QP, if it holds its place.
    #[inline(always)]
    pub(super) fn in_place(&mut self, qpn: Qpn) -> Option<&mut AttachedQp> {
        self.place(qpn).as_deref_mut().filter(|qp| qp.qpn == qpn)
    }

    #[inline]
    pub(super) fn find(&mut self, qpn: Qpn) -> Option<&mut AttachedQp> {
        if self.in_place(qpn).is_none() {
            let qp = self.displaced.remove(&qpn)?;
            self.put(qp);
        }
        self.in_place(qpn)
    }

    fn put(&mut self, qp: Box<AttachedQp>) {
        if let Some(other) = self.place(qp.qpn).replace(qp) {
            self.displaced.insert(other.qpn, other);
        }
    }

    pub(super) fn insert(&mut self, qp: Box<AttachedQp>) {
        self.remove(qp.qpn);
        self.len += 1;
        if PLACES_PER_QP * self.len > self.places.len() {
            let larger = Self { len: self.len, ..Self::new(2 * PLACES_PER_QP * self.len) };
            let Self { places, displaced, .. } = std::mem::replace(self, larger);
            places.into_iter().flatten().chain(displaced.into_values()).for_each(|qp| self.put(qp));
        }
        self.put(qp);
    }

    pub(super) fn remove(&mut self, qpn: Qpn) {
        let removed = self.place(qpn).take_if(|qp| qp.qpn == qpn).or(self.displaced.remove(&qpn));
        self.len -= usize::from(removed.is_some());
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut AttachedQp> {
        self.places.iter_mut().flatten().chain(self.displaced.values_mut()).map(|qp| &mut **qp)
    }
}
