//! The requests in progress, of all clients, and the memory that holds their data.
//!
//! All of it is allocated at the start, because the host may be writing to this disk to free memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::disk::{Disk, Geometry, Operation, Piece};
use super::protocol::{Failure, MAX_PAYLOAD, RequestHeader};

/// The most requests in progress. Later ones wait in their sockets.
pub const DEPTH: usize = 128;
/// A simple reply gives its error before its data, so the longest read must fit whole.
const ARENA: usize = MAX_PAYLOAD as usize + (4 << 20);

/// A request's place in [`Requests`].
pub type Slot = usize;

pub struct Request {
    /// Nobody, once the client has gone.
    pub client: Option<usize>,
    pub cookie: [u8; 8],
    pub failure: Option<Failure>,
    operation: Operation,
    offset: u64,
    len: u32,
    data: Range<usize>,
    /// How many of its bytes have been given to the disk.
    started: u32,
    /// Its pieces that the disk has, and one more while it is in the queue.
    holds: u32,
}

pub struct Requests {
    disk: Geometry,
    arena: Box<[u8]>,
    /// The parts of the arena that are in use, in order.
    taken: Vec<Range<usize>>,
    slots: Vec<Request>,
    free: Vec<Slot>,
    queue: VecDeque<Slot>,
    done: VecDeque<Slot>,
}

impl Request {
    fn new(client: Option<usize>, operation: Operation) -> Self {
        let (cookie, failure, data) = Default::default();
        Self { client, cookie, failure, operation, offset: 0, len: 0, data, started: 0, holds: 0 }
    }
}

impl Requests {
    pub fn new(disk: Geometry) -> Self {
        Self {
            disk,
            arena: vec![0; ARENA].into(),
            taken: Vec::with_capacity(DEPTH),
            slots: (0..DEPTH).map(|_| Request::new(None, Operation::Flush)).collect(),
            free: (0..DEPTH).collect(),
            queue: VecDeque::with_capacity(DEPTH),
            done: VecDeque::with_capacity(DEPTH),
        }
    }

    pub fn geometry(&self) -> &Geometry {
        &self.disk
    }

    pub fn geometry_mut(&mut self) -> &mut Geometry {
        &mut self.disk
    }

    pub fn get(&self, slot: Slot) -> &Request {
        &self.slots[slot]
    }

    /// Whether the disk has, or is yet to be given, any request.
    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|request| request.holds > 0)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.free.len() == DEPTH && self.taken.is_empty()
    }

    /// Whether a client that has gone left work behind. That must end before any more is admitted,
    /// or it could undo what the client writes once it is back.
    pub fn has_orphans(&self) -> bool {
        self.slots.iter().any(|request| request.holds > 0 && request.client.is_none())
    }

    /// Finds room for a request, if there is some now.
    pub fn admit(&mut self, client: usize, header: &RequestHeader) -> Option<Slot> {
        let operation = header.operation(&self.disk);
        let has_data = header.has_payload() || operation == Ok(Operation::Read);
        let slot = *self.free.last()?;
        let data = if has_data { self.allocate(header.len.get() as usize)? } else { 0..0 };
        self.free.pop();
        self.slots[slot] = Request {
            cookie: header.cookie,
            failure: operation.err(),
            offset: header.offset.get(),
            len: header.len.get(),
            data,
            ..Request::new(Some(client), operation.unwrap_or(Operation::Flush))
        };
        Some(slot)
    }

    /// Queues a flush that no client asked for.
    pub fn flush(&mut self) {
        if let Some(slot) = self.free.pop() {
            self.slots[slot] = Request::new(None, Operation::Flush);
            self.submit(slot);
        }
    }

    fn allocate(&mut self, len: usize) -> Option<Range<usize>> {
        let mut start = 0;
        let before = self.taken.iter().take_while(|used| {
            let too_tight = used.start - start < len;
            start = if too_tight { used.end } else { start };
            too_tight
        });
        let index = before.count();
        (start + len <= ARENA).then(|| self.taken.insert(index, start..start + len))?;
        Some(start..start + len)
    }

    /// Where a write's data goes.
    pub fn payload(&mut self, slot: Slot) -> &mut [u8] {
        &mut self.arena[self.slots[slot].data.clone()]
    }

    /// What follows the header of its reply.
    pub fn reply_data(&self, slot: Slot) -> &[u8] {
        match &self.slots[slot] {
            Request { operation: Operation::Read, failure: None, data, .. } => {
                &self.arena[data.clone()]
            }
            _ => &[],
        }
    }

    /// Queues a request that has come whole.
    pub fn submit(&mut self, slot: Slot) {
        self.slots[slot].holds = 1;
        self.queue.push_back(slot);
    }

    pub fn release(&mut self, slot: Slot) {
        let request =
            std::mem::replace(&mut self.slots[slot], Request::new(None, Operation::Flush));
        if let Some(index) = self.taken.iter().position(|used| *used == request.data) {
            self.taken.remove(index);
        }
        self.free.push(slot);
    }

    /// Forgets a client. What it sent whole is still carried out.
    pub fn abandon(&mut self, client: usize) {
        for slot in 0..DEPTH {
            let request = &mut self.slots[slot];
            let was_its = request.client.take_if(|owner| *owner == client).is_some();
            if was_its && request.holds == 0 && !self.done.contains(&slot) {
                self.release(slot);
            }
        }
    }

    /// A request that has ended, and whose slot is now the caller's to release.
    pub fn take_done(&mut self) -> Option<Slot> {
        self.done.pop_front()
    }

    /// Exchanges work with the disk, and returns whether there was any.
    pub fn drive(&mut self, disk: &mut impl Disk) -> bool {
        let mut worked = false;
        while let Some(&slot) = self.queue.front() {
            if !self.start_pieces(slot, disk) {
                break;
            }
            self.queue.pop_front();
            self.let_go(slot);
            worked = true;
        }
        disk.reap(|tag, outcome| {
            self.end_piece((tag >> 32) as Slot, tag as u32 as usize, outcome);
            worked = true;
        });
        worked
    }

    /// Returns whether the request has no more to start.
    fn start_pieces(&mut self, slot: Slot, disk: &mut impl Disk) -> bool {
        let request = &mut self.slots[slot];
        let operation = request.operation;
        let limit = match operation {
            Operation::Read | Operation::Write { .. } => self.disk.max_transfer,
            Operation::Trim { .. } => self.disk.max_trim,
            Operation::Flush => u32::MAX,
        };
        let is_flush = operation == Operation::Flush;
        while request.failure.is_none() && (is_flush || request.started < request.len) {
            let (at, len) = (request.started, limit.min(request.len - request.started));
            let (tag, offset) =
                ((slot as u64) << 32 | u64::from(at), request.offset.wrapping_add(at.into()));
            let data = match operation {
                Operation::Write { .. } => {
                    &self.arena[request.data.start + at as usize..][..len as usize]
                }
                _ => &[],
            };
            if !disk.start(Piece { tag, operation, offset, len }, data) {
                return false;
            }
            request.started += len;
            request.holds += 1;
            if is_flush {
                break;
            }
        }
        true
    }

    fn end_piece(&mut self, slot: Slot, at: usize, outcome: Result<&[u8], Failure>) {
        let request = &mut self.slots[slot];
        match outcome {
            Ok(data) if request.operation == Operation::Read => {
                let len = (request.len as usize - at).min(self.disk.max_transfer as usize);
                if data.len() == len {
                    self.arena[request.data.start + at..][..len].copy_from_slice(data);
                } else {
                    request.failure = Some(Failure::Io);
                }
            }
            Ok(_) => {}
            Err(failure) => request.failure = Some(failure),
        }
        self.let_go(slot);
    }

    fn let_go(&mut self, slot: Slot) {
        let request = &mut self.slots[slot];
        request.holds -= 1;
        if request.holds == 0 {
            self.done.push_back(slot);
        }
    }
}
