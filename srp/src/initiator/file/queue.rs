//! One initiator's queue, as many callers share it.
//!
//! A caller joins a line, is given room in that order, and then submits. What it has submitted ends
//! whatever becomes of the caller, so a write keeps later ones off its blocks until it has landed.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use ferrib_verbs::Buffer;
use ferrib_verbs::internal::GrowingPool;
use slab::Slab;

use crate::{Completion, Disk, Error, Initiator, Rejected, Request};

/// The size of the buffers through which bytes are copied, unless a block is larger.
pub(super) const CHUNK: usize = 128 << 10;

/// How long room is kept for a caller. Its future may never be polled again.
const ADMISSION: Duration = Duration::from_millis(100);

/// How many writes that must wait can be overtaken. It bounds the work of each admission.
const LOOK_AHEAD: usize = 256;

pub(super) type Outcome = Result<Completion, Rejected>;
/// An entry's place in the queue, and the tag of its request.
pub(super) type Key = usize;

/// Whole blocks that an entry changes.
pub(super) struct Extent {
    pub disk: Disk,
    pub bytes: Range<u64>,
}

impl Extent {
    fn overlaps(&self, other: &Self) -> bool {
        self.disk.nexus_index() == other.disk.nexus_index()
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

/// Bytes that go into a block once it has been read, after which it is written.
pub(super) struct Patch {
    pub within: usize,
    pub bytes: Vec<u8>,
}

enum Stage {
    InLine,
    /// It has room, and its caller is to submit. The task notes when that lapses.
    Admitted(Option<Instant>),
    /// Its caller is to join the line again.
    Lapsed,
    /// `tag` is the caller's own.
    Submitted {
        tag: u64,
        patch: Option<Patch>,
    },
    Ended(Outcome),
}

struct Entry {
    stage: Stage,
    changes: Option<Extent>,
    /// Who sleeps until the stage changes.
    waker: Option<Waker>,
    /// Whether its buffer is the queue's, and has nothing for the caller.
    is_copy: bool,
    is_abandoned: bool,
}

pub(super) struct Queue {
    pub initiator: Initiator,
    buffers: GrowingPool,
    entries: Slab<Entry>,
    line: VecDeque<Key>,
    /// Those that are admitted or submitted: at most the initiator's depth.
    active: Vec<Key>,
    /// Outcomes that nobody wants. They are dropped outside the lock, since a buffer's memory may be
    /// the program's, with a destructor of its own.
    pub discarded: Vec<Outcome>,
}

impl Queue {
    pub fn new(initiator: Initiator) -> Result<Self, Error> {
        let blocks = initiator.disks.iter().map(|disk| disk.block_size() as usize);
        let first = initiator.pool(blocks.fold(CHUNK, usize::max), 1)?;
        let buffers = GrowingPool::new(&initiator.pd, first);
        let entries = Slab::new();
        Ok(Self {
            initiator,
            buffers,
            entries,
            line: VecDeque::new(),
            active: Vec::new(),
            discarded: Vec::new(),
        })
    }

    /// A buffer for an entry that is admitted.
    pub fn buffer(&mut self, len: usize) -> Result<Buffer, Error> {
        let mut buffer = self.buffers.take()?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    pub fn join(&mut self, changes: Option<Extent>) -> Key {
        let entry = Entry {
            stage: Stage::InLine,
            changes,
            waker: None,
            is_copy: false,
            is_abandoned: false,
        };
        let key = self.entries.insert(entry);
        self.line.push_back(key);
        self.admit();
        key
    }

    /// Whether an entry that changes nothing would be admitted at once.
    pub fn has_room(&self) -> bool {
        self.active.len() < self.initiator.depth() && self.line.len() < LOOK_AHEAD
    }

    /// Gives room in the order of the line, past the writes that must wait for earlier ones.
    fn admit(&mut self) {
        let mut passed = 0;
        while self.active.len() < self.initiator.depth()
            && passed < LOOK_AHEAD
            && let Some(&key) = self.line.get(passed)
        {
            if self.overlaps_any(key, self.active.iter().chain(self.line.range(..passed))) {
                passed += 1;
            } else {
                self.line.remove(passed);
                self.active.push(key);
                self.advance(key, Stage::Admitted(None));
            }
        }
    }

    fn overlaps_any<'a>(&self, key: Key, others: impl Iterator<Item = &'a Key>) -> bool {
        let Some(ours) = &self.entries[key].changes else { return false };
        let mut others = others.filter_map(|&key| self.entries[key].changes.as_ref());
        others.any(|other| other.overlaps(ours))
    }

    fn advance(&mut self, key: Key, stage: Stage) {
        let entry = &mut self.entries[key];
        entry.stage = stage;
        entry.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Takes back the room that callers have left unused, and says when to do so again.
    pub fn lapse(&mut self, now: Instant) -> Option<Instant> {
        self.active.retain(|&key| {
            let stage = &mut self.entries[key].stage;
            let has_lapsed = matches!(stage, Stage::Admitted(Some(end)) if *end <= now);
            if has_lapsed {
                *stage = Stage::Lapsed;
            }
            !has_lapsed
        });
        self.admit();
        let ends = self.active.iter().filter_map(|&key| match &mut self.entries[key].stage {
            Stage::Admitted(end) => Some(*end.get_or_insert(now + ADMISSION)),
            _ => None,
        });
        ends.min()
    }

    /// Whether an entry that was ready may submit. If not, it is in the line again.
    pub fn confirm(&mut self, key: Key) -> bool {
        if matches!(self.entries[key].stage, Stage::Lapsed) {
            self.entries[key].stage = Stage::InLine;
            self.line.push_front(key);
            self.admit();
        }
        matches!(self.entries[key].stage, Stage::Admitted(_))
    }

    /// Starts the request of an entry that is admitted. With a patch it reads the entry's block.
    pub fn submit(&mut self, key: Key, request: Request<'_>, patch: Option<Patch>) {
        self.entries[key].stage = Stage::Submitted { tag: request.tag, patch };
        if let Err(rejected) = self.initiator.submit(request.tag(key as u64)) {
            self.end(key, Err(rejected));
        }
    }

    /// The same for a write from a [`buffer`](Self::buffer), which is free again when that ends.
    pub fn submit_copy(&mut self, key: Key, request: Request<'_>, patch: Option<Patch>) {
        self.entries[key].is_copy = true;
        self.submit(key, request, patch);
    }

    /// Polls the initiator, and passes on what has ended.
    pub fn progress(&mut self) {
        while let Some(mut completion) = self.initiator.poll() {
            let key = completion.tag as Key;
            let Entry { stage: Stage::Submitted { tag, patch }, changes, .. } =
                &mut self.entries[key]
            else {
                unreachable!("an entry stays submitted until its completion");
            };
            completion.tag = *tag;
            if let Err(error) = completion.check() {
                self.end(key, Err(Rejected { error, buffer: completion.buffer }));
            } else if let Some((patch, Extent { disk, bytes })) = patch.take().zip(changes.as_ref())
                && let Some(mut block) = completion.buffer.take()
            {
                block[patch.within..][..patch.bytes.len()].copy_from_slice(&patch.bytes);
                let (disk, offset) = (disk.clone(), bytes.start);
                self.submit(key, Request::write(&disk, offset, block), None);
            } else {
                self.end(key, Ok(completion));
            }
        }
    }

    fn end(&mut self, key: Key, mut outcome: Outcome) {
        let Entry { is_copy, is_abandoned, .. } = self.entries[key];
        if let (true, Ok(Completion { buffer, .. }) | Err(Rejected { buffer, .. })) =
            (is_copy, &mut outcome)
        {
            *buffer = None;
        }
        if is_abandoned {
            self.entries.remove(key);
            self.discarded.push(outcome);
        } else {
            self.advance(key, Stage::Ended(outcome));
        }
        self.active.retain(|&other| other != key);
        self.admit();
    }

    /// Whether it is the caller's turn: to submit, or to take the outcome.
    pub fn is_ready(&self, key: Key) -> bool {
        matches!(self.entries[key].stage, Stage::Admitted(_) | Stage::Lapsed | Stage::Ended(_))
    }

    /// Has `waker` woken when it is.
    pub fn wake_when_ready(&mut self, key: Key, waker: &Waker) {
        self.entries[key].waker = Some(waker.clone());
    }

    /// Whether a caller sleeps, and so needs somebody else to poll.
    pub fn has_sleeper(&self) -> bool {
        self.active.iter().chain(&self.line).any(|&key| self.entries[key].waker.is_some())
    }

    pub fn wake_sleepers(&mut self) {
        self.entries.iter_mut().filter_map(|(_, entry)| entry.waker.take()).for_each(Waker::wake);
    }

    /// Ends the caller's part in an entry, and returns its outcome if it has one.
    pub fn leave(&mut self, key: Key) -> Option<Outcome> {
        if let entry @ Entry { stage: Stage::Submitted { .. }, .. } = &mut self.entries[key] {
            entry.is_abandoned = true;
            entry.waker = None;
            return None;
        }
        if let Stage::Ended(outcome) = self.entries.remove(key).stage {
            return Some(outcome);
        }
        self.line.retain(|&other| other != key);
        self.active.retain(|&other| other != key);
        self.admit();
        None
    }
}
