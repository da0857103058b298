//! The requests in progress, of all clients: from their headers, through the disks, to their replies.
//!
//! Data are not copied. A write goes from the socket into buffers that the target reads, and a read
//! leaves from those that the target has filled. Each piece moves on as soon as it can, so the
//! socket and the disk work on one request at the same time.
//!
//! All memory is allocated at the start, because the host may be writing to a disk to free some.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use slab::Slab;

use super::accounts::{Accounts, BUFFERS, DEPTH, Reply, SERVER};
use super::piece::Piece;
use super::protocol::{Failure, Operation, ReplyHeader, RequestHeader, Terms, emit_extents};
use super::storage::{BUFFER_LEN, Ended, Refusal, Storage};
use crate::initiator::BATCH;

const MOST_REQUESTS: usize = SERVER * DEPTH + 1;
const MOST_JOBS: usize = MOST_REQUESTS + BUFFERS;

struct Request {
    client: usize,
    /// Whether that client has gone.
    is_orphan: bool,
    terms: Terms,
    cookie: [u8; 8],
    operation: Operation,
    len: u32,
    since: Instant,
    /// What is not yet cut into pieces, until the last has been.
    uncut: Option<Range<u64>>,
    failure: Option<Failure>,
    /// Its jobs that have not ended.
    running: usize,
    /// The first and the last of the jobs whose data are for the client. They are sent in order.
    unsent: Option<(usize, usize)>,
    /// Whether nothing is sent until all has been read.
    is_whole: bool,
    has_sent_some: bool,
    has_sent_all: bool,
}

/// A piece on its way.
struct Job<B> {
    request: usize,
    piece: Piece,
    buffer: Option<B>,
    /// How many bytes its command has moved, once it has ended.
    moved: Option<usize>,
    /// The request's next job with data for the client.
    next: Option<usize>,
}

/// What a client's latest request needs.
pub enum Needs {
    Nothing,
    /// Buffers or room that are not free yet.
    Room,
    /// Data in [`Requests::payload`], and then [`Requests::submit_payload`].
    Payload,
}

pub struct Requests<S: Storage> {
    pub accounts: Accounts<S::Buffer>,
    /// When the server last looked at the clock.
    pub now: Instant,
    /// Why the latest of the server's own requests failed, if it did.
    pub own_failure: Option<Failure>,
    requests: Slab<Request>,
    jobs: Slab<Job<S::Buffer>>,
    queue: VecDeque<usize>,
    /// The jobs that are changing a disk, and how many of them patch a block.
    writers: Vec<usize>,
    patches: usize,
    /// The export of each request whose client has gone. It must end before the export admits any
    /// more, or it could undo what the client writes once it is back.
    orphans: Vec<usize>,
    pub storage: S,
}

impl<S: Storage> Requests<S> {
    pub fn new(storage: S, now: Instant) -> Self {
        Self {
            accounts: Accounts::new(),
            now,
            own_failure: None,
            requests: Slab::with_capacity(MOST_REQUESTS),
            jobs: Slab::with_capacity(MOST_JOBS),
            queue: VecDeque::with_capacity(MOST_JOBS),
            writers: Vec::with_capacity(MOST_JOBS),
            patches: 0,
            orphans: Vec::with_capacity(MOST_REQUESTS),
            storage,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Takes a request, if there is room for it now. [`cut`](Self::cut) must follow at once.
    pub fn admit(&mut self, client: usize, terms: &Terms, header: &RequestHeader) -> bool {
        let account = &self.accounts[client];
        let is_full = account.unanswered == DEPTH || self.requests.len() == MOST_REQUESTS;
        if is_full || account.is_streaming || self.orphans.contains(&terms.export.id) {
            return false;
        }
        let operation = header.operation();
        let failure = header.refusal(terms);
        let start = header.offset.get();
        let end = start.wrapping_add(header.len.get().into());
        let block = u64::from(terms.export.block_size);
        let range = match operation {
            _ if failure.is_some() => 0..header.payload_len().into(),
            Operation::Trim { .. } => start.next_multiple_of(block)..end - end % block,
            Operation::BlockStatus { .. } if !terms.export.has_holes => 0..0,
            Operation::Flush | Operation::Other => 0..0,
            _ => start..end,
        };
        let is_simple_read = operation == Operation::Read && !terms.is_structured;
        let is_whole = is_simple_read
            && self.accounts.allows(client, Piece::count_in_read(&range, &terms.export));
        if is_simple_read && !is_whole && account.unanswered > 0 {
            return false;
        }
        let has_pieces = !range.is_empty() || operation == Operation::Flush && failure.is_none();
        let key = self.requests.insert(Request {
            client,
            is_orphan: false,
            terms: *terms,
            cookie: header.cookie,
            operation,
            len: header.len.get(),
            since: self.now,
            uncut: has_pieces.then_some(range),
            failure,
            running: 0,
            unsent: None,
            is_whole,
            has_sent_some: false,
            has_sent_all: false,
        });
        let account = &mut self.accounts[client];
        account.unanswered += 1;
        account.is_streaming = is_simple_read && !is_whole;
        account.cutting = has_pieces.then_some(key);
        self.settle(key);
        true
    }

    /// Cuts pieces off a client's latest request, and queues those that need no data.
    pub fn cut(&mut self, client: usize) -> Needs {
        while let Some(key) = self.accounts[client].cutting {
            let request = &mut self.requests[key];
            let operation = request.operation;
            let has_payload = matches!(operation, Operation::Write { .. });
            // The rest of a write that has failed must still be taken from the socket.
            let is_wanted = request.failure.is_none() || has_payload;
            let Some(range) = request.uncut.as_mut().filter(|_| is_wanted) else {
                request.uncut = None;
                self.accounts[client].cutting = None;
                self.settle(key);
                break;
            };
            let piece = match request.failure {
                None => Piece::first_of(range, operation, &request.terms.export),
                Some(_) => Piece::discarding(range.end - range.start),
            };
            let needs_buffer = !matches!(operation, Operation::Flush | Operation::Trim { .. });
            let has_room = self.accounts[client].pieces < DEPTH
                && (!needs_buffer || self.accounts.allows(client, 1));
            if !has_room && !request.is_whole {
                return Needs::Room;
            }
            let mut buffer = None;
            if needs_buffer {
                let Some(taken) = self.storage.take_buffer() else { return Needs::Room };
                self.accounts.add_buffer(client);
                buffer = Some(taken);
            }
            range.start += u64::from(piece.len);
            if range.is_empty() {
                request.uncut = None;
                self.accounts[client].cutting = None;
            }
            let job = self.add_job(Job { request: key, piece, buffer, moved: None, next: None });
            if has_payload {
                self.accounts[client].receiving = Some(job);
                return Needs::Payload;
            }
            self.queue.push_back(job);
        }
        Needs::Nothing
    }

    fn add_job(&mut self, mut job: Job<S::Buffer>) -> usize {
        let request = &mut self.requests[job.request];
        let writes_zeros = matches!(request.operation, Operation::Zero { .. })
            && !matches!(job.piece.command.operation, Operation::Zero { .. });
        if let (true, Some(buffer)) = (writes_zeros, &mut job.buffer) {
            buffer[job.piece.data()].fill(0);
        }
        let key = self.jobs.insert(job);
        request.running += 1;
        self.accounts[request.client].pieces += 1;
        if request.has_data_for_client() {
            let (first, last) = request.unsent.unwrap_or((key, key));
            self.jobs[last].next = (last != key).then_some(key);
            request.unsent = Some((first, key));
        }
        key
    }

    /// Where the next data of a client's write go.
    pub fn payload(&mut self, client: usize) -> &mut [u8] {
        let Some(key) = self.accounts[client].receiving else { return &mut [] };
        let Job { piece, buffer, .. } = &mut self.jobs[key];
        buffer.as_mut().map_or(&mut [], |buffer| &mut buffer[piece.data()])
    }

    pub fn submit_payload(&mut self, client: usize) {
        let Some(key) = self.accounts[client].receiving.take() else { return };
        match self.requests[self.jobs[key].request].failure {
            None => self.queue.push_back(key),
            Some(failure) => self.end_job(key, Err(failure)),
        }
    }

    /// Forgets a client. The pieces that it sent whole are still carried out.
    pub fn abandon(&mut self, client: usize) {
        for (_, request) in &mut self.requests {
            if request.client == client && !request.is_orphan {
                request.is_orphan = true;
                self.orphans.push(request.terms.export.id);
            }
        }
        if let Some(key) = self.accounts[client].receiving.take() {
            self.end_job(key, Err(Failure::Io));
        }
        if let Some(key) = self.accounts[client].cutting.take() {
            self.requests[key].uncut = None;
            self.requests[key].failure = Some(Failure::Io);
            self.settle(key);
        }
        self.accounts.close(client);
        self.storage.forget(client);
    }

    /// Whether a few jobs wait to be started, all for disks that have a batch under way.
    pub fn has_few_queued(&self) -> bool {
        let is_busy =
            |&key: &usize| self.storage.pending(self.jobs[key].piece.command.export) >= BATCH;
        (1..BATCH).contains(&self.queue.len()) && self.queue.iter().all(is_busy)
    }

    /// Starts the jobs that can be, and says whether there was any.
    pub fn start(&mut self) -> bool {
        let mut has_started = false;
        let mut busy_export = None;
        let mut index = 0;
        while let Some(&key) = self.queue.get(index) {
            let piece = self.jobs[key].piece;
            // A patch has been a writer since it began to read.
            let is_new_writer = piece.command.writes() != piece.is_patch();
            let export = Some(piece.command.export);
            if export == busy_export || is_new_writer && self.must_wait(&piece) {
                index += 1;
                continue;
            }
            let started = self.storage.start(key, piece.command, &mut self.jobs[key].buffer);
            match started {
                Err(Refusal::Full) => break,
                Err(Refusal::Busy) => {
                    busy_export = export;
                    continue;
                }
                _ => self.queue.remove(index),
            };
            has_started = true;
            if is_new_writer {
                self.writers.push(key);
                self.patches += usize::from(piece.is_patch());
            }
            if let Err(Refusal::Failed(failure)) = started {
                self.end_job(key, Err(failure));
            }
        }
        has_started
    }

    /// A patch writes back what it has read, and so would undo any change in between.
    fn must_wait(&self, new: &Piece) -> bool {
        let clashes =
            |old: &Piece| (old.is_patch() || new.is_patch()) && old.command.overlaps(&new.command);
        (self.patches > 0 || new.is_patch())
            && self.writers.iter().any(|&key| clashes(&self.jobs[key].piece))
    }

    /// Takes the commands that have ended, and says whether there was any.
    pub fn reap(&mut self) -> bool {
        let mut has_reaped = false;
        while let Some(Ended { tag, result, buffer }) = self.storage.reap() {
            has_reaped = true;
            let job = &mut self.jobs[tag];
            job.buffer = buffer;
            let bytes = job.buffer.as_deref_mut().unwrap_or_default();
            if result.is_ok() && job.piece.go_on(bytes) {
                self.queue.push_front(tag);
            } else {
                self.end_job(tag, result);
            }
        }
        has_reaped
    }

    fn end_job(&mut self, key: usize, result: Result<usize, Failure>) {
        let job = &mut self.jobs[key];
        job.moved = Some(result.unwrap_or(0));
        if let Some(index) = self.writers.iter().position(|&writer| writer == key) {
            self.writers.swap_remove(index);
            self.patches -= usize::from(job.piece.is_patch());
        }
        let owner = job.request;
        let request = &mut self.requests[owner];
        request.running -= 1;
        request.failure = request.failure.or(result.err());
        if !request.has_data_for_client() {
            self.accounts[request.client].pieces -= 1;
            self.accounts.drop_buffer(request.client, self.jobs.remove(key).buffer);
        }
        self.settle(owner);
    }

    /// Queues as much of a request's reply as there is, and drops the request once that is all.
    fn settle(&mut self, key: usize) {
        let request = &mut self.requests[key];
        let has_ended = request.uncut.is_none() && request.running == 0;
        while let Some((first, last)) = request.unsent
            && let Some(moved) = self.jobs[first].moved
            && (has_ended || !request.is_whole)
        {
            let Job { piece, buffer, next, .. } = self.jobs.remove(first);
            request.unsent = next.map(|next| (next, last));
            self.accounts[request.client].pieces -= 1;
            match buffer {
                Some(buffer) if request.failure.is_none() && !request.is_orphan => {
                    let reply = request.data_reply(&piece, buffer, moved, &self.storage);
                    self.accounts[request.client].replies.push_back(reply);
                }
                unwanted => self.accounts.drop_buffer(request.client, unwanted),
            }
        }
        if has_ended {
            let request = self.requests.remove(key);
            self.finish(&request);
        }
    }

    fn finish(&mut self, request: &Request) {
        let Request { client, operation, failure, .. } = *request;
        let export = request.terms.export.id;
        let bytes = failure.is_none().then_some(request.len.into());
        let took = self.now.saturating_duration_since(request.since);
        self.storage.record(export, operation, bytes, took);
        if request.is_orphan {
            let index = self.orphans.iter().position(|&it| it == export);
            index.into_iter().for_each(|index| _ = self.orphans.swap_remove(index));
            return;
        }
        if client == SERVER {
            self.own_failure = failure;
        }
        let account = &mut self.accounts[client];
        match request.last_header() {
            _ if request.has_sent_all => {}
            Some(header) => account.replies.push_back(Reply { header, data: None, is_last: true }),
            None => account.is_broken = true,
        }
        account.is_streaming = account.is_broken;
    }
}

impl Request {
    fn has_data_for_client(&self) -> bool {
        matches!(self.operation, Operation::Read | Operation::BlockStatus { .. })
    }

    /// The part of the reply that a piece yields, once it has left the list of those unsent.
    fn data_reply<S: Storage>(
        &mut self,
        piece: &Piece,
        mut buffer: S::Buffer,
        moved: usize,
        storage: &S,
    ) -> Reply<S::Buffer> {
        let is_last = self.uncut.is_none() && self.unsent.is_none();
        let range = piece.range();
        let mut data = piece.data();
        let header = match self.operation {
            Operation::BlockStatus { only_one } => {
                let (answer, out) = buffer.split_at_mut(BUFFER_LEN / 2);
                let extents = storage.extents(piece.command.export, range.start, &answer[..moved]);
                let extents = extents.take(if only_one { 1 } else { usize::MAX });
                data = answer.len()..answer.len() + emit_extents(extents, range, out);
                ReplyHeader::block_status(self.cookie, data.len())
            }
            _ if self.terms.is_structured => {
                ReplyHeader::data_chunk(self.cookie, range.start, data.len(), is_last)
            }
            _ if self.has_sent_some => ReplyHeader::default(),
            _ => ReplyHeader::simple(self.cookie, None),
        };
        self.has_sent_some = true;
        self.has_sent_all = is_last;
        Reply { header, data: Some((buffer, data)), is_last }
    }

    /// What ends the reply, unless data have. Nothing can end a simple one that has begun.
    fn last_header(&self) -> Option<ReplyHeader> {
        match (self.operation, self.failure) {
            (Operation::BlockStatus { .. }, None) => {
                Some(ReplyHeader::all_data(self.cookie, self.len))
            }
            _ if self.terms.is_structured && self.has_data_for_client() => {
                Some(ReplyHeader::last_chunk(self.cookie, self.failure))
            }
            _ => (!self.has_sent_some).then(|| ReplyHeader::simple(self.cookie, self.failure)),
        }
    }
}
