//! Finding a CQ's QPs by their numbers.

use ferrib_wire::Qpn;
use rustc_hash::FxHashMap;

use super::AttachedQp;

/// The QPs of a CQ. The one last asked for is cached, since it is mostly asked for again.
#[derive(Default)]
pub(super) struct QpTable {
    recent: Option<Box<AttachedQp>>,
    /// Each QP has an entry, which is empty while it is the recent one.
    ///
    /// The device picks the numbers, so a quick hash is safe.
    all: FxHashMap<Qpn, Option<Box<AttachedQp>>>,
}

impl QpTable {
    #[inline(always)]
    pub(super) fn recent(&mut self, qpn: Qpn) -> Option<&mut AttachedQp> {
        self.recent.as_deref_mut().filter(|qp| qp.qpn == qpn)
    }

    #[inline]
    pub(super) fn find(&mut self, qpn: Qpn) -> Option<&mut AttachedQp> {
        if self.recent.as_ref().is_none_or(|qp| qp.qpn != qpn) {
            self.make_recent(qpn);
        }
        self.recent.as_deref_mut()
    }

    fn make_recent(&mut self, qpn: Qpn) {
        if let Some(qp) = self.recent.take() {
            self.insert(qp);
        }
        self.recent = self.all.get_mut(&qpn).and_then(Option::take);
    }

    pub(super) fn insert(&mut self, qp: Box<AttachedQp>) {
        let entry = self.all.entry(qp.qpn).or_default();
        *entry = Some(qp);
    }

    pub(super) fn remove(&mut self, qpn: Qpn) {
        self.recent.take_if(|qp| qp.qpn == qpn);
        self.all.remove(&qpn);
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut AttachedQp> {
        self.recent.iter_mut().chain(self.all.values_mut().flatten()).map(|qp| &mut **qp)
    }
}
