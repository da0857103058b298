//! What the initiator holds for one command: its buffers, and what its completion is to say.

use std::collections::VecDeque;

use ferrib_verbs::{Access, Batch, Buffer, Exposed, KeyPool, ProtectionDomain};

use crate::Error;
use crate::iu::Descriptor;
use crate::nexus::{Direction, ScsiCommand};

/// What is remembered of a request until it completes.
#[derive(Clone, Copy, Default)]
pub(super) struct Context {
    /// The user's tag, which the target never sees.
    pub tag: u64,
    pub is_blocking: bool,
    /// Whether the buffer is UNMAP's parameter list, which is not the user's.
    pub is_unmap: bool,
    /// Whether a flush must follow, in place of the FUA that the disk lacks.
    pub then_flush: bool,
    /// During that flush, how many bytes the write moved.
    pub written: Option<u32>,
}

/// A command's data are a chain of buffers, called pieces. Each piece goes from `local` to `exposed`,
/// to the QP while its key is invalidated, and back to `local`. They keep their order throughout.
#[derive(Default)]
pub(super) struct Slot {
    pub context: Context,
    /// The pieces that the target cannot reach.
    pub local: Option<Buffer>,
    /// How many pieces the QP holds, with their invalidations.
    invalidating: usize,
    exposed: VecDeque<Exposed>,
    /// The pieces that were left over when exposing one failed.
    unexposed: Option<Buffer>,
    /// The user's buffers while a bounce buffer takes their place, and which way the data go.
    original: Option<(Buffer, Direction)>,
    /// The last bounce buffer, for reuse.
    spare: Option<Buffer>,
}

impl Slot {
    pub fn new() -> Self {
        Self { exposed: VecDeque::with_capacity(1), ..Self::default() }
    }

    /// Binds a key to each piece. Pieces that `pd`'s adapter cannot reach, or that are more than
    /// `max_descriptors`, are first replaced by a bounce buffer.
    #[inline]
    pub fn expose(
        &mut self,
        command: &ScsiCommand,
        batch: &mut Batch,
        keys: &KeyPool,
        pd: &ProtectionDomain,
        max_descriptors: usize,
    ) -> Result<(), Error> {
        let Some(local) = &self.local else { return Ok(()) };
        let is_reachable = local.pieces().all(|piece| piece.pd().device() == pd.device());
        if !is_reachable || usize::from(command.buffers) > max_descriptors {
            self.start_bounce(command, pd)?;
        }
        self.unexposed = self.local.take();
        while let Some(mut piece) = self.unexposed.take() {
            self.unexposed = piece.unchain();
            self.expose_piece(piece, command.direction, batch, keys)?;
        }
        Ok(())
    }

    /// Binds a key to the next piece.
    #[inline(always)]
    pub fn expose_piece(
        &mut self,
        piece: Buffer,
        direction: Direction,
        batch: &mut Batch,
        keys: &KeyPool,
    ) -> Result<Descriptor, Error> {
        let access = match direction {
            Direction::In => Access::REMOTE_WRITE,
            Direction::Out => Access::REMOTE_READ,
        };
        let exposed = batch.expose(keys, piece, access).map_err(|rejected| {
            let error = Error::disconnected(&rejected);
            self.unexposed = chain(Some(rejected.into_inner()), self.unexposed.take());
            error
        })?;
        let descriptor = describe(&exposed);
        self.exposed.push_back(exposed);
        Ok(descriptor)
    }

    /// What the target needs to reach each piece that is exposed.
    #[inline]
    pub fn descriptors(&self) -> impl ExactSizeIterator<Item = Descriptor> {
        self.exposed.iter().map(describe)
    }

    /// Posts the invalidation of each key, tagged with this slot's `number`.
    #[inline]
    pub fn invalidate(&mut self, batch: &mut Batch, number: usize) -> Result<(), Error> {
        while let Some(exposed) = self.exposed.pop_front() {
            batch.post_invalidate(exposed, number as u64).map_err(|rejected| {
                let error = Error::disconnected(&rejected);
                self.exposed.push_front(rejected.into_inner());
                error
            })?;
            self.invalidating += 1;
        }
        Ok(())
    }

    /// Takes back the piece of an invalidation that has completed.
    #[inline]
    pub fn take_invalidated(&mut self, piece: Option<Buffer>) {
        self.local = chain(self.local.take(), piece);
        self.invalidating -= 1;
        // A bounce buffer is a single piece.
        if self.original.is_some() {
            self.end_bounce();
        }
    }

    /// Whether the target can reach no piece.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.invalidating == 0 && self.exposed.is_empty()
    }

    /// Empties the slot of a command that has finished. What a read did not transfer is zeroed, since
    /// the target may have written anything there.
    #[inline]
    pub fn take_buffer(&mut self, command: &ScsiCommand, transferred: u32) -> Option<Buffer> {
        let buffer = self.local.take();
        if transferred >= command.len || command.direction == Direction::Out {
            return buffer;
        }
        edit(buffer?, |at, piece| {
            let kept = (transferred as usize).saturating_sub(at).min(piece.len());
            piece[kept..].fill(0);
        })
    }

    /// Destroys the keys that no invalidation was posted for. The others must have completed.
    pub fn revoke(&mut self) {
        let revoked = self.exposed.drain(..).map(|exposed| Some(exposed.revoke()));
        self.local = revoked.chain([self.unexposed.take()]).fold(self.local.take(), chain);
        self.end_bounce();
    }

    fn start_bounce(&mut self, command: &ScsiCommand, pd: &ProtectionDomain) -> Result<(), Error> {
        let len = command.len as usize;
        let fits = |spare: &Buffer| spare.capacity() >= len && spare.pd().device() == pd.device();
        let spare = self.spare.take().filter(fits);
        let mut bounce = spare.map_or_else(|| pd.buffer(len.next_power_of_two()), Ok)?;
        bounce.set_len(len)?;
        if command.direction == Direction::Out {
            self.gather(&mut bounce);
        }
        self.original = self.local.replace(bounce).map(|original| (original, command.direction));
        Ok(())
    }

    /// Puts the user's buffers back, with the data that were read.
    fn end_bounce(&mut self) {
        let Some((original, direction)) = self.original.take() else { return };
        self.spare = self.local.take();
        self.local = match (direction, self.spare.as_deref()) {
            (Direction::In, Some(bounce)) => {
                edit(original, |at, piece| piece.copy_from_slice(&bounce[at..][..piece.len()]))
            }
            _ => Some(original),
        };
    }

    /// Copies the local pieces into `bytes`, which must be as long.
    pub fn gather(&self, bytes: &mut [u8]) {
        let mut at = 0;
        for piece in self.local.iter().flat_map(Buffer::pieces) {
            bytes[at..][..piece.len()].copy_from_slice(piece);
            at += piece.len();
        }
    }
}

#[inline(always)]
fn describe(exposed: &Exposed) -> Descriptor {
    let remote = exposed.remote();
    let len = remote.len() as u32;
    Descriptor { address: remote.address().into(), key: remote.key().into(), len: len.into() }
}

#[inline]
fn chain(head: Option<Buffer>, tail: Option<Buffer>) -> Option<Buffer> {
    match (head, tail) {
        (Some(head), Some(tail)) => Some(head.chain(tail)),
        (head, tail) => head.or(tail),
    }
}

/// Calls `change` with each piece of a chain and its offset.
fn edit(buffer: Buffer, mut change: impl FnMut(usize, &mut [u8])) -> Option<Buffer> {
    let mut done = None;
    let mut rest = Some(buffer);
    let mut at = 0;
    while let Some(mut piece) = rest {
        rest = piece.unchain();
        change(at, &mut piece);
        at += piece.len();
        done = chain(done, Some(piece));
    }
    done
}
