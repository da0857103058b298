//! Finding a CQ's member by its QP number.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use ferrib_wire::Qpn;

use super::Member;

/// The members of a CQ. The one last asked for is kept at hand, since it is mostly asked for again.
#[derive(Default)]
pub(super) struct QpTable {
    recent: Option<Box<Member>>,
    /// Each member has an entry, which is empty while it is the recent one.
    all: HashMap<Qpn, Option<Box<Member>>, BuildHasherDefault<Spread>>,
}

impl QpTable {
    #[inline(always)]
    pub(super) fn recent(&mut self, qpn: Qpn) -> Option<&mut Member> {
        self.recent.as_deref_mut().filter(|member| member.qpn == qpn)
    }

    #[inline]
    pub(super) fn find(&mut self, qpn: Qpn) -> Option<&mut Member> {
        if self.recent.as_ref().is_none_or(|member| member.qpn != qpn) {
            self.recall(qpn);
        }
        self.recent.as_deref_mut()
    }

    fn recall(&mut self, qpn: Qpn) {
        if let Some(member) = self.recent.take() {
            self.insert(member);
        }
        self.recent = self.all.get_mut(&qpn).and_then(Option::take);
    }

    pub(super) fn insert(&mut self, member: Box<Member>) {
        let entry = self.all.entry(member.qpn).or_default();
        *entry = Some(member);
    }

    pub(super) fn remove(&mut self, qpn: Qpn) {
        self.recent.take_if(|member| member.qpn == qpn);
        self.all.remove(&qpn);
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.recent.iter_mut().chain(self.all.values_mut().flatten()).map(|member| &mut **member)
    }
}

/// One multiplication. The device picks the numbers, so nobody can aim them at one bucket.
#[derive(Default)]
struct Spread(u64);

impl Hasher for Spread {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u32((*byte).into()));
    }

    #[inline]
    fn write_u32(&mut self, value: u32) {
        self.0 = (self.0 ^ u64::from(value)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}
