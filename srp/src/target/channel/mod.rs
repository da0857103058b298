//! One initiator's connection: its commands, tied to a queue pair and to the storage.

mod execution;
mod management;
mod short_read;

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::Instant;

use ferrib_cm::{Connecting, Connection};
use ferrib_verbs::runtime::Watch;
use ferrib_verbs::{
    Buffer, Completion, CompletionQueue, Operation, QueuePair, RemoteBuffer, SendRequest,
};
use management::Management;
use short_read::ShortRead;

use super::MAX_LUNS;
use super::counters::Kind;
use super::exchange::{Abort, Exchange, Flow, Segment, Step};
use super::nexus::NexusLuns;
use super::queues::{Buffers, Queues};
use super::storage::{ClientGuard, Job, Storage, Work};
use crate::disk::{Origin, Refusal, Registrant, plan};
use crate::iu::{CommandIu, Data, InitiatorIu, ResponseIu, TargetIu, TaskIu};
use crate::profile::{CREDITS, LONGEST_RESPONSE};
use crate::scsi::cdb::Command;
use crate::scsi::{Lun, Sense, Status};
use crate::{Error, InitiatorId};

/// How many completions one channel may have handled before the others get their turn.
const POLL_BUDGET: usize = 64;

/// SCSI's I_T nexus: an initiator, and the index of the port of ours that it has logged in to.
pub(super) type ItNexus = (InitiatorId, usize);

enum Link {
    Accepting(Connecting),
    Up(Connection),
}

/// A request keeps its receive buffer until it is answered. So an initiator that overdraws its
/// credits is held back by the transport, and descriptors need no copy.
struct Slot {
    request: Buffer,
    exchange: Exchange,
    is_waiting: bool,
    /// What it is counted as, if its LUN has taken it, and when it began.
    counted: Option<(Kind, Instant)>,
    /// For a PREEMPT AND ABORT, the storage's mark from when its victims were stopped.
    fence: Option<u64>,
}

/// A command that has not been started, and the slot that it came in.
struct Received {
    index: usize,
    request: Buffer,
    short_read: Option<ShortRead>,
}

pub(super) struct Channel {
    pub it_nexus: ItNexus,
    /// The same, as reservations know it.
    pub registrant: Registrant,
    /// The initiator's port, in words.
    pub peer: String,
    pub client: ClientGuard,
    /// Shared by all channels of the I_T nexus.
    pub luns: NexusLuns,
    /// LUNs whose commands on all other channels are now to be aborted.
    pub cleared: Vec<TaskIu>,
    link: Link,
    qp: QueuePair,
    cq: CompletionQueue,
    buffers: Buffers,
    slots: Box<[Option<Slot>]>,
    /// Commands start once the CQ is empty, so that the data of one are on their way from memory
    /// while another is served.
    received: VecDeque<Received>,
    /// Slots that may not start until the writes of closed channels have settled. Linux sends no
    /// reset after a reconnect, and at once repeats those writes and goes on to newer ones.
    /// Also those whose execution, or whose fence, waits for the job of another command.
    held: VecDeque<usize>,
    /// Slots that wait for a buffer, or for room in the send queue.
    waiting: VecDeque<usize>,
    managements: Vec<Management>,
    /// Each LUN's write verifier, as of when it was first seen or of the last change that this channel was told.
    verifiers: Vec<u128>,
    /// The credits of commands that were aborted with no response.
    owed_credits: i32,
    immediate_offset: Option<usize>,
}

impl Channel {
    pub fn new(
        queues: Queues,
        connecting: Connecting,
        it_nexus: ItNexus,
        peer: String,
        luns: NexusLuns,
        immediate_offset: Option<usize>,
        storage: &Storage,
    ) -> Self {
        Self {
            it_nexus,
            registrant: Registrant { initiator: it_nexus.0, port: storage.ports[it_nexus.1] },
            client: ClientGuard::default(),
            cleared: Vec::new(),
            link: Link::Accepting(connecting),
            qp: queues.qp,
            cq: queues.cq,
            buffers: queues.buffers,
            slots: (0..CREDITS).map(|_| None).collect(),
            received: VecDeque::with_capacity(CREDITS),
            held: VecDeque::with_capacity(CREDITS),
            waiting: VecDeque::with_capacity(CREDITS),
            managements: Vec::new(),
            peer,
            luns,
            verifiers: (0..MAX_LUNS).map(|unit| storage.write_verifier(unit)).collect(),
            owed_credits: 0,
            immediate_offset,
        }
    }

    /// Disconnects, and keeps only what can tell when the initiator knows.
    pub fn into_connection(self) -> Option<Connection> {
        let Link::Up(connection) = self.link else { return None };
        connection.disconnect();
        Some(connection)
    }

    pub fn connection(&self) -> Option<&Connection> {
        match &self.link {
            Link::Up(connection) => Some(connection),
            Link::Accepting(_) => None,
        }
    }

    /// Sees whether the initiator has confirmed the connection.
    pub fn check_link(&mut self) -> Result<(), Error> {
        if let Link::Accepting(connecting) = &mut self.link
            && let Some(connection) = connecting.poll().map_err(Error::disconnected)?
        {
            self.link = Link::Up(connection);
        }
        Ok(())
    }

    /// Why the connection has ended, if it has.
    pub fn ended(&self) -> Option<Error> {
        self.connection()?.ended().map(Error::disconnected)
    }

    /// Writes no bytes to the initiator, as Linux does. If that has died, the channel fails.
    pub fn probe(&mut self) {
        if self.connection().is_some() && self.has_room() {
            // A QP that takes no request is already flushing its receives.
            _ = self.qp.post_send(SendRequest::write_inline(&[], RemoteBuffer::default()));
        }
    }

    /// Takes note of a LUN that it has not seen before.
    pub fn note_new_lun(&mut self, unit: usize, storage: &Storage) {
        self.verifiers[unit] = storage.write_verifier(unit);
    }

    /// Whether it has large buffers in use, and none of them for a write.
    pub fn sends_long_reads(&self) -> bool {
        let is_write = |slot: &Slot| matches!(slot.exchange.flow, Flow::ToDisk { .. });
        self.buffers.has_lent_large() && !self.slots.iter().flatten().any(is_write)
    }

    pub fn arm(&mut self) {
        self.cq.arm();
    }

    pub fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.cq.as_fd());
        if let Link::Accepting(connecting) = &self.link {
            watch.readable(connecting.as_fd());
        }
    }

    /// Does what can be done, and says whether there was anything. An error ends the channel.
    #[inline]
    pub fn poll(&mut self, storage: &mut Storage) -> Result<bool, Error> {
        let mut handled = 0;
        while handled < POLL_BUDGET
            && self.cleared.is_empty()
            && let Some(completion) = self.cq.poll()
        {
            self.complete(completion, storage)?;
            self.resume(storage)?;
            handled += 1;
        }
        self.resume(storage)?;
        self.start_received(storage)?;
        if !self.managements.is_empty() && self.cleared.is_empty() {
            self.answer_management(storage)?;
        }
        Ok(handled > 0)
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion, storage: &mut Storage) -> Result<(), Error> {
        let completion =
            completion.into_result().map_err(|error| Error::ended(self.connection(), error))?;
        let operation = completion.operation();
        let tag = completion.tag();
        let slot = tag as u32 as usize;
        let at = (tag >> 32) as u32;
        match (operation, completion.into_buffer()) {
            (Operation::Receive | Operation::ReceiveWrite, Some(buffer)) => {
                self.receive(slot, buffer, storage)
            }
            (Operation::Read, Some(buffer)) => {
                self.store(slot, at, buffer, storage);
                self.advance(slot, storage)
            }
            (_, buffer) => {
                buffer.into_iter().for_each(|buffer| self.buffers.put(buffer));
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn receive(
        &mut self,
        index: usize,
        request: Buffer,
        storage: &mut Storage,
    ) -> Result<(), Error> {
        if let Link::Accepting(connecting) = &mut self.link {
            self.link = Link::Up(connecting.establish().map_err(Error::disconnected)?);
        }
        let short_read = match InitiatorIu::parse(&request, self.immediate_offset) {
            Ok(InitiatorIu::Command(command)) => self.short_read(&command, storage),
            Ok(InitiatorIu::Task(task)) => {
                self.start_received(storage)?;
                self.manage(task, index, request);
                return Ok(());
            }
            Ok(InitiatorIu::Logout { .. }) => {
                return Err(Error::disconnected("the initiator logged out"));
            }
            Ok(_) => {
                return Err(Error::disconnected("the initiator answered what was never asked"));
            }
            Err(_) if InitiatorIu::command_tag(&request).is_some() => None,
            Err(malformed) => return Err(Error::disconnected(malformed)),
        };
        // For one that must wait its turn, a byte is enough to have its page looked up.
        if let Some(read) = &short_read {
            read.prefetch(if self.received.is_empty() { u32::MAX } else { 1 }, storage);
        }
        self.received.push_back(Received { index, request, short_read });
        Ok(())
    }

    #[inline]
    fn start_received(&mut self, storage: &mut Storage) -> Result<(), Error> {
        for _ in 0..self.held.len() {
            self.held.pop_front().map_or(Ok(()), |index| self.start(index, storage))?;
        }
        while let Some(Received { index, request, short_read }) = self.received.pop_front() {
            if let Some(Received { short_read: Some(next), .. }) = self.received.front() {
                next.prefetch(u32::MAX, storage);
            }
            if let Some(read) = &short_read
                && let Some(data) = self.fetch(read, storage)
            {
                self.qp.post_receive(request, index as u64).map_err(Error::posting)?;
                self.answer(read, data)?;
            } else {
                self.begin_exchange(index, request, storage)?;
            }
        }
        Ok(())
    }

    /// Plans a command, or the refusal of one that is malformed, and starts that.
    #[inline(never)]
    fn begin_exchange(
        &mut self,
        index: usize,
        request: Buffer,
        storage: &mut Storage,
    ) -> Result<(), Error> {
        let mut counted = None;
        let exchange = match CommandIu::parse(&request, self.immediate_offset) {
            Ok(iu) => {
                let number = unit(iu.lun);
                let lun = storage.lun(number).filter(|_| self.luns.is_visible(number));
                let unit = lun.map(|lun| (&lun.config.unit, &lun.reservations));
                let origin = Origin { nexus: self.registrant, ports: &storage.ports };
                let verifier = || storage.write_verifier(number);
                let luns = || {
                    self.luns.clear_luns_changed();
                    self.luns.visible().map(|number| Lun(number as u64)).collect()
                };
                let plan = self.luns.offer(number, |attention| {
                    plan(unit, iu.cdb, origin, attention, luns, verifier)
                });
                let is_attention =
                    matches!(plan, Err(Refusal::Check(sense)) if sense.unit_attention().is_some());
                counted = unit
                    .filter(|_| !is_attention)
                    .map(|_| (Kind::of(&Command::parse(iu.cdb)), storage.runtime.now()));
                Exchange::new(&iu, plan)
            }
            Err(malformed) => {
                let tag = InitiatorIu::command_tag(&request)
                    .ok_or_else(|| Error::disconnected(malformed))?;
                let iu = CommandIu { tag, lun: Lun(u64::MAX), cdb: [0; 16], data: Data::None };
                Exchange::new(&iu, Err(Sense::BAD_IU.into()))
            }
        };
        self.client.0.set_aborted(index, false);
        self.slots[index] =
            Some(Slot { request, exchange, is_waiting: false, counted, fence: None });
        self.start(index, storage)
    }

    fn start(&mut self, index: usize, storage: &mut Storage) -> Result<(), Error> {
        if let Some(Slot { exchange, fence, .. }) = &self.slots[index]
            && let unit = unit(exchange.lun)
            && fence.map_or_else(
                || storage.has_abandoned_writes(unit) && exchange.uses_storage(),
                |mark| !storage.is_settled(unit, mark),
            )
        {
            self.held.push_back(index);
            return Ok(());
        }
        self.advance(index, storage)
    }

    /// Takes a job back from the storage.
    pub fn finish(&mut self, mut job: Job, storage: &mut Storage) -> Result<(), Error> {
        let Some(Slot { exchange, fence, .. }) = &mut self.slots[job.slot] else { return Ok(()) };
        if matches!(job.work, Work::Flush) && job.result.is_ok() && exchange.abort.is_none() {
            // Each channel is told, since they may belong to different processes of the initiator.
            let verifier = storage.write_verifier(unit(exchange.lun));
            let known = &mut self.verifiers[unit(exchange.lun)];
            if *known != verifier {
                *known = verifier;
                job.result = Err(Sense::POWER_ON);
            }
        }
        exchange.finish(job.result);
        match job.work {
            Work::Read { buffer, segment, .. }
                if job.result.is_ok() && exchange.abort.is_none() =>
            {
                self.qp
                    .post_send(SendRequest::write(buffer, remote(segment)))
                    .map_err(Error::posting)?;
            }
            Work::Read { buffer, .. }
            | Work::Write { buffer, .. }
            | Work::Compare { buffer, .. } => self.buffers.put(buffer),
            Work::Reserve(change)
                if !change.effects.aborted.is_empty() && exchange.abort.is_none() =>
            {
                *fence = Some(storage.mark());
                return self.start(job.slot, storage);
            }
            Work::Other { answer, .. } => exchange.answer(answer),
            Work::Reserve(_) | Work::Flush => {}
        }
        self.advance(job.slot, storage)
    }

    /// Goes on with the commands that wait, until one is still blocked.
    #[inline(always)]
    fn resume(&mut self, storage: &mut Storage) -> Result<(), Error> {
        while let Some(index) = self.waiting.pop_front() {
            let Some(slot) = &mut self.slots[index] else { continue };
            slot.is_waiting = false;
            let is_blocked = !self.proceed(index, storage)?;
            if is_blocked {
                self.mark_waiting(index);
                self.waiting.push_front(index);
                break;
            }
        }
        Ok(())
    }

    /// Goes on with a command, and has it wait if it is blocked.
    #[inline]
    fn advance(&mut self, index: usize, storage: &mut Storage) -> Result<(), Error> {
        let is_blocked = !self.proceed(index, storage)?;
        if is_blocked {
            let is_new = self.mark_waiting(index);
            self.waiting.extend(is_new.then_some(index));
        }
        Ok(())
    }

    /// Says whether the slot was not waiting already.
    fn mark_waiting(&mut self, index: usize) -> bool {
        self.slots[index]
            .as_mut()
            .is_some_and(|slot| !std::mem::replace(&mut slot.is_waiting, true))
    }

    /// Takes a command as far as it can go, unless it lacks a buffer or room to send (`false`).
    fn proceed(&mut self, index: usize, storage: &mut Storage) -> Result<bool, Error> {
        loop {
            if !self.has_room() {
                return Ok(false);
            }
            let Some(Slot { request, exchange, is_waiting: false, .. }) = &mut self.slots[index]
            else {
                return Ok(true);
            };
            match exchange.next(&data(request, self.immediate_offset)) {
                Step::Wait => return Ok(true),
                Step::Respond => return self.respond(index, storage).map(|()| true),
                Step::Move(segment) => {
                    let Some(buffer) = self.buffers.take(segment.len) else { return Ok(false) };
                    exchange.begin(segment);
                    self.transfer(index, segment, buffer, storage)?;
                }
                Step::Flush => {
                    storage.start(unit(exchange.lun), &self.client.0, index, Work::Flush)
                }
                Step::Execute => {
                    if !self.execute(index, storage) {
                        self.held.push_back(index);
                        return Ok(true);
                    }
                }
            }
        }
    }

    /// Each data buffer has its place in the send queue set aside, so posting one cannot fail.
    #[inline]
    fn has_room(&self) -> bool {
        self.qp.send_room() as usize > Buffers::COUNT
    }

    #[inline]
    fn transfer(
        &mut self,
        index: usize,
        segment: Segment,
        mut buffer: Buffer,
        storage: &mut Storage,
    ) -> Result<(), Error> {
        let Some(Slot { request, exchange, .. }) = &mut self.slots[index] else { return Ok(()) };
        let span = segment.at as usize..(segment.at + segment.len) as usize;
        let post = match &exchange.flow {
            Flow::FromMemory(bytes) => {
                buffer.copy_from_slice(&bytes[span]);
                exchange.finish(Ok(()));
                SendRequest::write(buffer, remote(segment))
            }
            Flow::FromDisk { offset } => {
                let unit = unit(exchange.lun);
                let offset = offset + u64::from(segment.at);
                if !storage.try_read(unit, &mut buffer, offset) {
                    storage.start(
                        unit,
                        &self.client.0,
                        index,
                        Work::Read { buffer, offset, segment },
                    );
                    return Ok(());
                }
                exchange.finish(Ok(()));
                SendRequest::write(buffer, remote(segment))
            }
            Flow::ToDisk { .. } | Flow::ToComparison { .. } | Flow::ToList(_) => {
                if let Data::Immediate { bytes, .. } = data(request, self.immediate_offset) {
                    buffer.copy_from_slice(&bytes[span]);
                    self.store(index, segment.at, buffer, storage);
                    return Ok(());
                }
                SendRequest::read(buffer, remote(segment))
                    .tag(u64::from(segment.at) << 32 | index as u64)
            }
        };
        self.qp.post_send(post).map_err(Error::posting)
    }

    /// Passes on a segment that has come from the initiator.
    #[inline(never)]
    fn store(&mut self, index: usize, at: u32, buffer: Buffer, storage: &mut Storage) {
        let Some(Slot { exchange, .. }) = &mut self.slots[index] else { return };
        match &mut exchange.flow {
            Flow::ToDisk { offset } if exchange.abort.is_none() => {
                let offset = *offset + u64::from(at);
                if !storage.try_write(unit(exchange.lun), &buffer, offset) {
                    let work = Work::Write { buffer, offset };
                    return storage.start(unit(exchange.lun), &self.client.0, index, work);
                }
            }
            &mut Flow::ToComparison { offset, write_first } if exchange.abort.is_none() => {
                let work =
                    Work::Compare { buffer, offset: offset + u64::from(at), at, write_first };
                return storage.start(unit(exchange.lun), &self.client.0, index, work);
            }
            Flow::ToList(list) => list[at as usize..][..buffer.len()].copy_from_slice(&buffer),
            _ => {}
        }
        exchange.finish(Ok(()));
        self.buffers.put(buffer);
    }

    #[inline]
    fn respond(&mut self, index: usize, storage: &mut Storage) -> Result<(), Error> {
        let Some(Slot { request, exchange, counted, .. }) = self.slots[index].take() else {
            return Ok(());
        };
        self.qp.post_receive(request, index as u64).map_err(Error::posting)?;
        let (response, sense) = exchange.response();
        let now = storage.runtime.now();
        if let (Some((kind, started)), Some(lun)) = (counted, storage.lun_mut(unit(exchange.lun))) {
            let bytes = (response.status == Status::GOOD).then_some(exchange.len.into());
            lun.counters.record(kind, bytes, now.saturating_duration_since(started));
        }
        if exchange.abort == Some(Abort::Silently) {
            self.owed_credits += 1;
            return Ok(());
        }
        let sense = sense.map(Sense::emit);
        self.send(ResponseIu { sense: sense.as_slice().as_flattened(), ..response })
    }

    #[inline]
    fn send(&mut self, response: ResponseIu) -> Result<(), Error> {
        let credits = 1 + self.owed_credits;
        self.owed_credits = 0;
        let mut bytes = [0; LONGEST_RESPONSE];
        let len = TargetIu::Response(ResponseIu { credits, ..response }).emit(&mut bytes);
        self.qp
            .post_send(SendRequest::send_inline(&bytes[..len]).unsignalled())
            .map_err(Error::posting)
    }
}

#[inline]
pub(super) fn unit(lun: Lun) -> usize {
    usize::try_from(lun.0).unwrap_or(usize::MAX)
}

#[inline]
fn data(request: &[u8], immediate_offset: Option<usize>) -> Data<'_> {
    CommandIu::parse(request, immediate_offset).map_or(Data::None, |command| command.data)
}

#[inline]
fn remote(segment: Segment) -> RemoteBuffer {
    let (address, key) = segment.remote.unwrap_or_default();
    RemoteBuffer::new(address, key, segment.len.into())
}
