//! A command's buffers: local, exposed to the target, or being invalidated.

use std::collections::VecDeque;

use ferrib_verbs::{Access, Batch, Buffer, Exposed, KeyPool, ProtectionDomain};

use crate::Error;
use crate::iu::Descriptor;
use crate::nexus::{Direction, Job};

/// The pieces of a chain keep their order: those that are local, those whose invalidation is posted,
/// those exposed, and those that a failure left unsent.
#[derive(Default)]
pub(super) struct CommandBuffers {
    pub local: Option<Buffer>,
    returning: usize,
    exposed: VecDeque<Exposed>,
    unsent: Option<Buffer>,
    /// The user's buffers, while a copy travels in their place.
    original: Option<Buffer>,
    spare: Option<Buffer>,
}

impl CommandBuffers {
    pub fn new() -> Self {
        Self { exposed: VecDeque::with_capacity(1), ..Self::default() }
    }

    /// Puts a copy in place of buffers that `pd`'s adapter cannot reach, or that are too many.
    #[inline]
    pub fn stage(
        &mut self,
        job: &Job,
        pd: &ProtectionDomain,
        max_pieces: usize,
    ) -> Result<(), Error> {
        let reachable = |buffer: &Buffer| buffer.pd().device() == pd.device();
        let Some(local) = &self.local else { return Ok(()) };
        if usize::from(job.buffers) <= max_pieces && local.pieces().all(reachable) {
            return Ok(());
        }
        let len = job.len as usize;
        let spare = self.spare.take().filter(|spare| spare.capacity() >= len && reachable(spare));
        let mut copy = spare.map_or_else(|| pd.buffer(len.next_power_of_two()), Ok)?;
        copy.set_len(len)?;
        if job.direction == Direction::Out {
            gather(local, &mut copy);
        }
        self.original = self.local.replace(copy);
        Ok(())
    }

    /// Exposes each piece.
    #[inline]
    pub fn expose(
        &mut self,
        batch: &mut Batch,
        keys: &KeyPool,
        direction: Direction,
    ) -> Result<(), Error> {
        let access =
            if direction == Direction::In { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        self.unsent = self.local.take();
        while let Some(mut piece) = self.unsent.take() {
            self.unsent = piece.unchain();
            let exposed = batch.expose(keys, piece, access).map_err(|rejected| {
                let error = Error::disconnected(&rejected);
                self.unsent = chain(Some(rejected.into_inner()), self.unsent.take());
                error
            })?;
            self.exposed.push_back(exposed);
        }
        Ok(())
    }

    /// What the target needs to reach each piece that is exposed.
    #[inline]
    pub fn descriptors(&self) -> impl ExactSizeIterator<Item = Descriptor> {
        self.exposed.iter().map(Exposed::remote).map(|remote| Descriptor {
            address: remote.address().into(),
            key: remote.key().into(),
            len: (remote.len() as u32).into(),
        })
    }

    /// Posts the invalidation of each key.
    #[inline]
    pub fn invalidate(&mut self, batch: &mut Batch, slot: usize) -> Result<(), Error> {
        while let Some(exposed) = self.exposed.pop_front() {
            batch.post_invalidate(exposed, slot as u64).map_err(|rejected| {
                let error = Error::disconnected(&rejected);
                self.exposed.push_front(rejected.into_inner());
                error
            })?;
            self.returning += 1;
        }
        Ok(())
    }

    /// Takes the buffer of an invalidation.
    #[inline]
    pub fn take_invalidated(&mut self, piece: Option<Buffer>) {
        self.local = chain(self.local.take(), piece);
        self.returning -= 1;
    }

    #[inline]
    pub fn is_local(&self) -> bool {
        self.returning == 0 && self.exposed.is_empty()
    }

    /// Kills the keys that no invalidation was posted for. The others must have arrived.
    pub fn revoke(&mut self) {
        let revoked = self.exposed.drain(..).map(|exposed| Some(exposed.revoke()));
        self.local = revoked.chain([self.unsent.take()]).fold(self.local.take(), chain);
    }

    /// Undoes [`stage`](Self::stage).
    #[inline]
    pub fn unstage(&mut self, direction: Direction) {
        let Some(original) = self.original.take() else { return };
        self.spare = self.local.take();
        self.local = match (direction, self.spare.as_deref()) {
            (Direction::In, Some(copy)) => {
                edit(original, |at, piece| piece.copy_from_slice(&copy[at..][..piece.len()]))
            }
            _ => Some(original),
        };
    }
}

#[inline]
fn chain(head: Option<Buffer>, tail: Option<Buffer>) -> Option<Buffer> {
    match (head, tail) {
        (Some(head), Some(tail)) => Some(head.chain(tail)),
        (head, tail) => head.or(tail),
    }
}

/// Copies a chain into `bytes`, which must be as long.
pub(super) fn gather(buffer: &Buffer, bytes: &mut [u8]) {
    buffer.pieces().fold(0, |at, piece| {
        bytes[at..][..piece.len()].copy_from_slice(piece);
        at + piece.len()
    });
}

/// Calls `change` with each piece of a chain and its offset.
pub(super) fn edit(buffer: Buffer, mut change: impl FnMut(usize, &mut [u8])) -> Option<Buffer> {
    let (mut done, mut rest, mut at) = (None, Some(buffer), 0);
    while let Some(mut piece) = rest {
        rest = piece.unchain();
        change(at, &mut piece);
        at += piece.len();
        done = chain(done, Some(piece));
    }
    done
}
