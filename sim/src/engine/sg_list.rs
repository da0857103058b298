//! The data segments of a WQE: scatter and gather lists, and inline data.

use ferrib_hca::mlx5::layout::segments::{
    Data, INLINE, OCTWORD, START_PADDING, TERMINATOR_KEY, syndrome,
};

use super::key::{KeyAccess, Keys, right};
use super::ring::Ring;
use super::span::{Sink, Source};
use super::staging::Landing;
use crate::iommu::Iommu;

/// The syndrome of an error completion.
pub(super) type Failure = u8;

const INLINE_HEADER: u32 = 4;
const INLINE_LEN_MASK: u32 = 0x3ff;

/// Where a WQE's data segments lie in its ring.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SgList {
    pub(super) at: u32,
    pub(super) octwords: u32,
}

/// The memory that the segments of one queue can name.
pub(super) struct Scope<'a> {
    pub(super) ring: &'a mut Ring,
    pub(super) keys: &'a mut Keys,
    pub(super) iommu: &'a Iommu,
    pub(super) pd: u32,
}

enum Segment {
    Pointer { key: u32, address: u64 },
    Inline { at: u32 },
}

impl Segment {
    /// The segment that starts with `data` at `at`, its length in bytes, and its size in octwords.
    #[inline(always)]
    fn of(data: Data, at: u32) -> (Self, u32, u32) {
        if data.len.get() & INLINE == 0 {
            let len = if data.len.get() == 0 { 1 << 31 } else { data.len.get() };
            (Self::Pointer { key: data.key.get(), address: data.address.get() }, len, 1)
        } else {
            let len = data.len.get() & INLINE_LEN_MASK;
            let octwords = (INLINE_HEADER + len).div_ceil(OCTWORD as u32);
            (Self::Inline { at: at.wrapping_add(INLINE_HEADER) }, len, octwords)
        }
    }
}

impl SgList {
    /// The total length of a send WQE's data.
    #[inline(always)]
    pub(super) fn measure(mut self, ring: &mut Ring, iommu: &Iommu) -> Result<u64, Failure> {
        let mut total = 0;
        while self.octwords > 0 {
            total += u64::from(self.next(ring, iommu)?.1);
        }
        Ok(total)
    }

    /// Fills `sink` from the data that follows the first `skip` bytes.
    #[inline(always)]
    pub(super) fn gather(
        mut self,
        scope: Scope,
        mut skip: u32,
        mut sink: Sink,
    ) -> Result<(), Failure> {
        let Scope { ring, keys, iommu, pd } = scope;
        while sink.len() > 0 {
            let (segment, len) = self.next(ring, iommu)?;
            let part = sink.split(len.saturating_sub(skip) as usize);
            let copied = match segment {
                Segment::Inline { at } => ring.copy(iommu, at.wrapping_add(skip), part),
                Segment::Pointer { key, address } => {
                    let address = address.wrapping_add(skip.into());
                    let following = len.saturating_sub(skip) - part.len() as u32;
                    keys.read(
                        iommu,
                        KeyAccess::local(key, pd, right::LOCAL_READ, address),
                        part,
                        following,
                    )
                }
            };
            copied.ok_or(syndrome::LOCAL_PROTECTION)?;
            skip = skip.saturating_sub(len);
        }
        Ok(())
    }

    /// Writes `source` to the memory that follows the first `skip` bytes.
    #[inline(always)]
    pub(super) fn scatter(
        mut self,
        scope: Scope,
        mut skip: u32,
        mut source: Source,
        landing: Landing,
    ) -> Result<(), Failure> {
        let Scope { ring, keys, iommu, pd } = scope;
        while source.len() > 0 {
            let (mut key_access, len) = self.next_writable(ring, iommu, pd)?;
            key_access.address = key_access.address.wrapping_add(skip.into());
            let room = len.saturating_sub(skip) as usize;
            let landing = if source.len() < room { landing } else { landing.before_gap() };
            let part = source.split(room);
            keys.write(iommu, key_access, part, landing).ok_or(syndrome::LOCAL_PROTECTION)?;
            skip = skip.saturating_sub(len);
        }
        Ok(())
    }

    /// Writes a frame to a raw queue's receive, whose lengths have a flag of their own.
    pub(super) fn scatter_frame(self, scope: Scope, mut frame: Source) -> Result<(), Failure> {
        let Scope { ring, keys, iommu, pd } = scope;
        for index in 0..self.octwords {
            let at = self.at.wrapping_add(index * OCTWORD as u32);
            let mut data: Data = ring.read(iommu, at).ok_or(syndrome::LOCAL_OPERATION)?;
            data.len.set(data.len.get() & !START_PADDING);
            if frame.len() == 0 || data.key.get() == TERMINATOR_KEY {
                break;
            }
            let access =
                KeyAccess::local(data.key.get(), pd, right::LOCAL_WRITE, data.address.get());
            let part = frame.split(Segment::of(data, at).1 as usize);
            keys.write(iommu, access, part, Landing::Now).ok_or(syndrome::LOCAL_PROTECTION)?;
        }
        if frame.len() == 0 { Ok(()) } else { Err(syndrome::LOCAL_LENGTH) }
    }

    /// Fails as [`scatter`](Self::scatter) would for `len` bytes, but writes none.
    #[inline(always)]
    pub(super) fn check_room(mut self, scope: Scope, mut len: u32) -> Result<(), Failure> {
        let Scope { ring, keys, iommu, pd } = scope;
        while len > 0 {
            let (key_access, room) = self.next_writable(ring, iommu, pd)?;
            let part = room.min(len);
            keys.allows(key_access, part.into()).then_some(()).ok_or(syndrome::LOCAL_PROTECTION)?;
            len -= part;
        }
        Ok(())
    }

    /// Takes the next segment of a scatter list.
    #[inline(always)]
    fn next_writable(
        &mut self,
        ring: &mut Ring,
        iommu: &Iommu,
        pd: u32,
    ) -> Result<(KeyAccess, u32), Failure> {
        match self.next(ring, iommu)? {
            (Segment::Inline { .. }, _) => Err(syndrome::LOCAL_OPERATION),
            (Segment::Pointer { key: TERMINATOR_KEY, .. }, _) => Err(syndrome::LOCAL_LENGTH),
            (Segment::Pointer { key, address }, len) => {
                Ok((KeyAccess::local(key, pd, right::LOCAL_WRITE, address), len))
            }
        }
    }

    /// Takes the next segment and its length.
    #[inline(always)]
    fn next(&mut self, ring: &mut Ring, iommu: &Iommu) -> Result<(Segment, u32), Failure> {
        if self.octwords == 0 {
            return Err(syndrome::LOCAL_LENGTH);
        }
        let data: Data = ring.read(iommu, self.at).ok_or(syndrome::LOCAL_OPERATION)?;
        let (segment, len, octwords) = Segment::of(data, self.at);
        self.octwords = self.octwords.checked_sub(octwords).ok_or(syndrome::LOCAL_OPERATION)?;
        self.at = self.at.wrapping_add(octwords * OCTWORD as u32);
        Ok((segment, len))
    }
}

/// The data of a list that has one segment, if they can be had with no translation.
#[inline(always)]
pub(super) fn single_segment<'a>(
    mut list: Source<'a>,
    keys: &mut Keys,
    iommu: &'a Iommu,
    pd: u32,
) -> Option<Source<'a>> {
    let data = { list }.take::<Data>()?;
    let size = list.len();
    let (segment, len, octwords) = Segment::of(data, 0);
    match segment {
        _ if octwords as usize * OCTWORD != size => None,
        Segment::Inline { at } => {
            list.split(at as usize);
            list.exactly(len as usize)
        }
        Segment::Pointer { key, address } => {
            keys.view(iommu, KeyAccess::local(key, pd, right::LOCAL_READ, address), len as usize)
        }
    }
}
