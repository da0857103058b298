//! The requests in progress, of all clients, and the memory that holds their data.
//!
//! All of it is allocated at the start, because the host may be writing to this disk to free memory.
//!
//! Most of the memory is a pool. Each client also has a buffer of its own, through which a request
//! of any length can pass in parts. So clients that hold the pool slow the others, and stop none.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use memmap2::MmapMut;

use super::disk::{Disk, Geometry, Operation, Piece};
use super::protocol::{Failure, MAX_PAYLOAD, RequestHeader};

pub const MAX_CLIENTS: usize = 32;
/// The most requests in progress for one client. Later ones wait in its socket.
pub const DEPTH: usize = 128;
/// One more is for the last flush.
const SLOTS: usize = MAX_CLIENTS * DEPTH + 1;
/// A simple reply gives its error before its data, so the longest read should fit whole.
const POOL_LEN: usize = MAX_PAYLOAD as usize + (4 << 20);
/// A multiple of every block size.
const OWN_LEN: usize = 256 << 10;
const ARENA_LEN: usize = POOL_LEN + MAX_CLIENTS * OWN_LEN;

/// A request's place in [`Requests`].
pub type Slot = usize;

pub struct Request {
    /// Nobody, once the client has gone.
    pub client: Option<usize>,
    /// Whose share of the pool its data count towards.
    account: usize,
    pub cookie: [u8; 8],
    pub failure: Option<Failure>,
    operation: Operation,
    offset: u64,
    len: u32,
    /// Where the data of its present part are.
    data: Range<usize>,
    /// How many of its bytes were in earlier parts.
    earlier: u32,
    /// How many of its bytes have been given to the disk.
    started: u32,
    /// Its pieces that the disk has, and one more while it is in the queue.
    references: u32,
}

pub struct Requests {
    disk: Geometry,
    /// The pool, then each client's own buffer.
    arena: MmapMut,
    /// The ranges of the pool that are in use, in order.
    taken: Vec<Range<usize>>,
    /// How much of the pool each client holds.
    held: [usize; MAX_CLIENTS],
    /// How many requests the disk has, or is yet to be given.
    busy: usize,
    /// How many of those are of clients that have gone.
    orphans: usize,
    slots: Vec<Request>,
    free: Vec<Slot>,
    queue: VecDeque<Slot>,
    done: VecDeque<Slot>,
}

impl Request {
    fn new(client: Option<usize>, operation: Operation) -> Self {
        Self {
            client,
            account: client.unwrap_or_default(),
            cookie: [0; 8],
            failure: None,
            operation,
            offset: 0,
            len: 0,
            data: 0..0,
            earlier: 0,
            started: 0,
            references: 0,
        }
    }

    pub fn is_read(&self) -> bool {
        self.operation == Operation::Read
    }

    pub fn is_first_part(&self) -> bool {
        self.earlier == 0
    }

    pub fn is_last_part(&self) -> bool {
        self.part_end() == self.len
    }

    fn part_end(&self) -> u32 {
        if self.data.is_empty() { self.len } else { self.earlier + self.data.len() as u32 }
    }
}

impl Requests {
    pub fn new(disk: Geometry) -> io::Result<Self> {
        let arena = MmapMut::map_anon(ARENA_LEN).map_err(|error| {
            let len = ARENA_LEN >> 20;
            let text = format!(
                "an NBD server needs {len} MiB for its requests: {error}; free memory, or raise `ulimit -v`"
            );
            io::Error::new(error.kind(), text)
        })?;
        Ok(Self {
            disk,
            arena,
            taken: Vec::with_capacity(SLOTS),
            held: [0; MAX_CLIENTS],
            busy: 0,
            orphans: 0,
            slots: (0..SLOTS).map(|_| Request::new(None, Operation::Flush)).collect(),
            free: (0..SLOTS).collect(),
            queue: VecDeque::with_capacity(SLOTS),
            done: VecDeque::with_capacity(SLOTS),
        })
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
        self.busy > 0
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.free.len() == SLOTS && self.taken.is_empty() && self.held == [0; MAX_CLIENTS]
    }

    /// Whether a client that has gone left work behind. That must end before any more is admitted,
    /// or it could undo what the client writes once it is back.
    pub fn has_orphans(&self) -> bool {
        self.orphans > 0
    }

    /// Finds room for a request, if there is some now. There always is for a client that `is_idle`,
    /// which means that it has no other request.
    pub fn admit(&mut self, client: usize, is_idle: bool, header: &RequestHeader) -> Option<Slot> {
        let operation = header.operation(&self.disk);
        let has_data = header.has_payload() || operation == Ok(Operation::Read);
        let len = if has_data { header.len.get() as usize } else { 0 };
        let slot = *self.free.last()?;
        let own = POOL_LEN + client * OWN_LEN;
        let own = is_idle.then(|| own..own + len.min(OWN_LEN));
        let data = if len == 0 { 0..0 } else { self.allocate(client, len).or(own)? };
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
            self.orphans += 1;
            self.submit(slot);
        }
    }

    /// Takes from the pool. After its first request, a client holds no more than it leaves free.
    fn allocate(&mut self, client: usize, len: usize) -> Option<Range<usize>> {
        let left = (POOL_LEN - self.held.iter().sum::<usize>()).checked_sub(len)?;
        if self.held[client] > 0 && self.held[client] + len > left {
            return None;
        }
        let mut start = 0;
        let before = self.taken.iter().take_while(|used| {
            let too_tight = used.start - start < len;
            start = if too_tight { used.end } else { start };
            too_tight
        });
        let index = before.count();
        (start + len <= POOL_LEN).then(|| self.taken.insert(index, start..start + len))?;
        self.held[client] += len;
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

    /// Moves on from a part that has ended and is not the last.
    pub fn next_part(&mut self, slot: Slot) {
        let request = &mut self.slots[slot];
        request.earlier = request.part_end();
        let left = (request.len - request.earlier) as usize;
        request.data.end = request.data.start + left.min(OWN_LEN);
    }

    /// Queues a request, or its present part, which has come whole.
    pub fn submit(&mut self, slot: Slot) {
        self.busy += 1;
        self.slots[slot].references = 1;
        self.queue.push_back(slot);
    }

    pub fn release(&mut self, slot: Slot) {
        let request =
            std::mem::replace(&mut self.slots[slot], Request::new(None, Operation::Flush));
        if let Some(index) = self.taken.iter().position(|used| *used == request.data) {
            self.held[request.account] -= self.taken.remove(index).len();
        }
        self.free.push(slot);
    }

    /// Forgets a client. What it sent whole is still carried out.
    pub fn abandon(&mut self, client: usize) {
        for slot in 0..SLOTS {
            let request = &mut self.slots[slot];
            let was_its = request.client.take_if(|owner| *owner == client).is_some();
            if was_its && request.references > 0 {
                self.orphans += 1;
            } else if was_its && !self.done.contains(&slot) {
                self.release(slot);
            }
        }
    }

    /// A request whose present part has ended, and whose slot is now the caller's to release.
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
            self.drop_reference(slot);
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
        let end = request.part_end();
        while request.failure.is_none() && (is_flush || request.started < end) {
            let at = request.started;
            let len = limit.min(end - request.started);
            let tag = (slot as u64) << 32 | u64::from(at);
            let offset = request.offset.wrapping_add(at.into());
            let data = match operation {
                Operation::Write { .. } => {
                    &self.arena[request.data.start + (at - request.earlier) as usize..]
                        [..len as usize]
                }
                _ => &[],
            };
            if !disk.start(Piece { tag, operation, offset, len }, data) {
                return false;
            }
            request.started += len;
            request.references += 1;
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
                let at = at - request.earlier as usize;
                let len = (request.data.len() - at).min(self.disk.max_transfer as usize);
                if data.len() == len {
                    self.arena[request.data.start + at..][..len].copy_from_slice(data);
                } else {
                    request.failure = Some(Failure::Io);
                }
            }
            Ok(_) => {}
            Err(failure) => request.failure = Some(failure),
        }
        self.drop_reference(slot);
    }

    fn drop_reference(&mut self, slot: Slot) {
        let request = &mut self.slots[slot];
        request.references -= 1;
        if request.references == 0 {
            self.busy -= 1;
            self.orphans -= usize::from(request.client.is_none());
            self.done.push_back(slot);
        }
    }
}
