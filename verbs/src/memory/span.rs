//! Registered bytes that a request uses without owning them.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use ferrib_hca::provider::Sge;

use super::{Backing, Registration};
use crate::pd::PdId;
use crate::{Buffer, Error, PostError, ProtectionDomain, Result};

/// Registered bytes as the local side of a request: an address, a key and a length.
///
/// It gives the program no access to them, so any number of requests can use one at once. It comes
/// from [`SharedRegion::span`](crate::SharedRegion::span), and keeps that region's key and memory
/// alive until it has been dropped, and its requests' completions polled.
#[derive(Clone)]
pub struct Span {
    pub(super) backing: Arc<Backing>,
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) key: u32,
    pub(super) pd: PdId,
    /// Whether it goes on with the buffers that are chained to its backing.
    pub(super) is_list: bool,
}

impl Span {
    /// All of a registration.
    pub(super) fn whole(registration: Registration) -> Self {
        let (address, key, len) =
            (registration.address().0, registration.key(), registration.size());
        Self::new(Backing::Registration(registration), address, key, len)
    }

    pub(crate) fn new(backing: Backing, address: u64, key: u32, len: usize) -> Self {
        let pd = backing.pd().id();
        Self { backing: Arc::new(backing), address, len, key, pd, is_list: false }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte's address, for the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The L_Key.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// The domain that it is registered with.
    pub fn pd(&self) -> &ProtectionDomain {
        self.backing.pd()
    }

    /// A part of it.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.part(self.within(range)?))
    }

    pub(super) fn within(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let problem = format_args!("{start}..{end} is no part of its {} bytes", self.len);
            return Err(Error::invalid(problem).during("slicing registered memory"));
        }
        Ok(start as usize..end as usize)
    }

    /// `range` lies within.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        let address = self.address.wrapping_add(range.start as u64);
        Self { address, len: range.len(), is_list: false, ..self.clone() }
    }

    /// Whether only the device knows where its bytes are.
    pub(crate) fn is_raw(&self) -> bool {
        matches!(*self.backing, Backing::Raw(_))
    }

    /// Whether it is of domain `pd`, and fits in a request that takes `max_pieces`.
    pub(crate) fn check(&self, pd: PdId, max_pieces: u32) -> Result<(), PostError> {
        if self.pd != pd {
            return Err(PostError::WrongDomain);
        }
        if self.len > Buffer::MAX_CAPACITY {
            return Err(PostError::TooLong);
        }
        self.list().map_or(Ok(()), |list| list.check_list(pd, max_pieces))
    }

    fn list(&self) -> Option<&Buffer> {
        match &*self.backing {
            Backing::Buffer(list) if self.is_list => Some(list),
            _ => None,
        }
    }

    /// Its pieces that are not empty, as the device sees them. It has passed `check`.
    pub(crate) fn sges(&self) -> impl Iterator<Item = Sge> {
        let first = Sge { address: self.address, len: self.len as u32, key: self.key };
        let rest = self.list().into_iter().flat_map(|list| list.pieces().skip(1));
        std::iter::once(first).chain(rest.map(Buffer::contents_sge)).filter(|sge| sge.len != 0)
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Span({} bytes at {:#x}, key {:#x})", self.len, self.address, self.key)
    }
}
