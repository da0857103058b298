//! One connection of the initiator: a queue pair in a domain of its own.
//!
//! A key works on every QP of its domain, so that is what keeps one target from the buffers that
//! are exposed to another, and an old session from those of a new one.

use ferrib_verbs::{BufferPool, CompletionQueue, KeyPool, Port, QpKind, QueuePair, SendRequest};

use super::cargo::{Cargo, gather};
use crate::Error;
use crate::iu::{CommandIu, Data, Descriptor, InitiatorIu, LoginAccept};
use crate::nexus::{Direction, Job};
use crate::scsi::Lun;

/// The most buffers that one request may chain.
pub(super) const MAX_PIECES: usize = 16;
/// Where Linux's initiator puts immediate data, and so where targets are known to take them.
pub(super) const IMMEDIATE_OFFSET: u16 = 68;
const MAX_IMMEDIATE: usize = 8192;
/// A command with one descriptor, and anything shorter, goes inline.
const INLINE: usize = 64;
/// The most that Linux's target can be set to send. Sense data take 252 bytes at most.
const LONGEST_RESPONSE: usize = 1024;
/// Task management, a probe, and the target's own requests.
const EXTRA_RECEIVES: usize = 4;

/// The size of a channel's queues.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub slots: usize,
    pub immediate: bool,
    pub max_iu_len: usize,
}

impl Shape {
    pub fn new(slots: usize, immediate: bool, limit: Option<usize>) -> Self {
        let wanted = if immediate {
            usize::from(IMMEDIATE_OFFSET) + MAX_IMMEDIATE
        } else {
            CommandIu::len_with(MAX_PIECES)
        };
        Self { slots, immediate, max_iu_len: wanted.min(limit.unwrap_or(wanted)) }
    }

    pub fn keys(self) -> usize {
        self.slots + MAX_PIECES
    }

    /// A binding and an invalidation for each key, and the commands, whose completions may lag.
    fn sends(self) -> u32 {
        (2 * self.keys() + 2 * self.slots + EXTRA_RECEIVES) as u32
    }

    fn receives(self) -> usize {
        self.slots + EXTRA_RECEIVES
    }

    pub fn completions(self) -> u32 {
        self.sends() + self.receives() as u32
    }
}

pub(super) struct Channel {
    pub qp: QueuePair,
    keys: KeyPool,
    /// For the IUs that are too long to go inline.
    requests: BufferPool,
    shape: Shape,
    max_pieces: usize,
}

impl Channel {
    /// A QP with its receives posted. Their tag is `lane`.
    pub fn new(
        port: &Port,
        cq: &CompletionQueue,
        shape: Shape,
        lane: usize,
    ) -> Result<Self, Error> {
        let pd = port.device().create_pd()?;
        let builder = pd.queue_pair(QpKind::Reliable).depth(shape.sends(), shape.receives() as u32);
        let mut qp = builder.max_inline(INLINE as u32).build(port, cq)?;
        let responses = pd.pool(LONGEST_RESPONSE, shape.receives())?;
        while let Some(buffer) = responses.take() {
            qp.post_receive(buffer, lane as u64).map_err(Error::posting)?;
        }
        let requests = pd.pool(shape.max_iu_len, 2 * shape.slots)?;
        Ok(Self { qp, keys: pd.keys(shape.keys())?, requests, shape, max_pieces: 1 })
    }

    /// Keeps to what the target has granted.
    pub fn agree(&mut self, accept: &LoginAccept) {
        self.shape.immediate &= accept.immediate_data;
        self.shape.max_iu_len = self.shape.max_iu_len.min(accept.max_initiator_iu_len as usize);
        let fits = |pieces: &usize| CommandIu::len_with(*pieces) <= self.shape.max_iu_len;
        self.max_pieces = (2..=MAX_PIECES).rfind(fits).unwrap_or(1);
    }

    pub fn send(&mut self, iu: InitiatorIu) -> Result<(), Error> {
        let mut bytes = [0; INLINE];
        let len = iu.emit(&mut bytes);
        self.qp.post_send(SendRequest::send_inline(&bytes[..len])).map_err(Error::disconnected)
    }

    #[inline]
    pub fn send_command(
        &mut self,
        tag: u64,
        lun: Lun,
        job: &Job,
        cargo: &mut Cargo,
    ) -> Result<(), Error> {
        let command = CommandIu { tag, lun, cdb: job.cdb, data: Data::None };
        if job.buffers == 0 {
            return self.send(InitiatorIu::Command(command));
        }
        if self.goes_immediately(job) {
            return self.send_immediate(command, job, cargo);
        }
        cargo.stage(job, self.qp.pd(), self.max_pieces)?;
        let (mut batch, mut list) = (self.qp.batch(), [Descriptor::default(); MAX_PIECES]);
        let count = cargo.expose(&mut batch, &self.keys, job.direction, &mut list)?;
        let data = if job.direction == Direction::In {
            Data::In(&list[..count])
        } else {
            Data::Out(&list[..count])
        };
        let (command, mut bytes) = (CommandIu { data, ..command }, [0; INLINE]);
        let request = if count == 1 {
            command.emit(&mut bytes);
            SendRequest::send_inline(&bytes)
        } else {
            long_request(&self.requests, &command)?
        };
        // The invalidation's completion will cover it.
        batch.post_send(request.unsignalled()).map_err(Error::disconnected)
    }

    /// Half the pool is kept for indirect commands, which have no other way to go.
    #[inline]
    fn goes_immediately(&self, job: &Job) -> bool {
        self.shape.immediate
            && job.direction == Direction::Out
            && usize::from(IMMEDIATE_OFFSET) + job.len as usize <= self.shape.max_iu_len
            && self.requests.available() > self.shape.slots
    }

    fn send_immediate(
        &mut self,
        command: CommandIu,
        job: &Job,
        cargo: &Cargo,
    ) -> Result<(), Error> {
        let bytes = &mut [0; MAX_IMMEDIATE][..job.len as usize];
        cargo.home.iter().for_each(|buffer| gather(buffer, bytes));
        let data = Data::Immediate { offset: IMMEDIATE_OFFSET.into(), bytes };
        let request = long_request(&self.requests, &CommandIu { data, ..command })?;
        self.qp.post_send(request).map_err(Error::disconnected)
    }
}

fn long_request(pool: &BufferPool, command: &CommandIu) -> Result<SendRequest<'static>, Error> {
    let mut buffer = pool
        .take()
        .ok_or_else(|| Error::disconnected("earlier commands were never acknowledged"))?;
    let len = command.emit(&mut buffer);
    buffer.truncate(len);
    Ok(SendRequest::send(buffer))
}
