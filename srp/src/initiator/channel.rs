//! One connection of the initiator: a queue pair in a domain of its own.
//!
//! A key works on every QP of its domain, so that is what keeps one target from the buffers that
//! are exposed to another, and an old session from those of a new one.

use ferrib_verbs::{
    BufferPool, CompletionQueue, KeyPool, Port, ProtectionDomain, QpKind, QueuePair, SendRequest,
};

use super::buffers::{CommandBuffers, gather};
use crate::Error;
use crate::iu::{CommandIu, Data, Descriptor, InitiatorIu, LoginAccept};
use crate::nexus::{Direction, Job, Nexus, ReadyCommand};

/// The most buffers that one request may chain.
pub(super) const MAX_PIECES: usize = 16;
pub(super) const IMMEDIATE_OFFSET: u16 = CommandIu::USUAL_IMMEDIATE_OFFSET as u16;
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

    /// Whether a command may carry this job's data itself.
    #[inline]
    fn takes_immediately(self, job: &Job) -> bool {
        self.immediate
            && job.direction == Direction::Out
            && usize::from(IMMEDIATE_OFFSET) + job.len as usize <= self.max_iu_len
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
    pd: ProtectionDomain,
    keys: KeyPool,
    /// For the IUs that are too long to go inline.
    requests: BufferPool,
    shape: Shape,
    max_pieces: usize,
}

impl Channel {
    /// A QP with its receives posted. Their tag is the channel's `number`.
    pub fn new(
        port: &Port,
        cq: &CompletionQueue,
        shape: Shape,
        number: usize,
    ) -> Result<Self, Error> {
        let pd = port.device().create_pd()?;
        let builder = pd.queue_pair(QpKind::Reliable).depth(shape.sends(), shape.receives() as u32);
        let mut qp = builder.max_inline(INLINE as u32).build(port, cq)?;
        let responses = pd.pool(LONGEST_RESPONSE, shape.receives())?;
        while let Some(buffer) = responses.take() {
            qp.post_receive(buffer, number as u64).map_err(Error::posting)?;
        }
        let requests = pd.pool(shape.max_iu_len, 2 * shape.slots)?;
        Ok(Self { qp, keys: pd.keys(shape.keys())?, pd, requests, shape, max_pieces: 1 })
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

    /// Sends commands with one doorbell.
    ///
    /// Every key is bound before the first command goes. An adapter that wants a strong fence
    /// binds a key only once all earlier sends are acknowledged, and so waits only once.
    #[inline]
    pub fn send_commands(
        &mut self,
        commands: impl Iterator<Item = ReadyCommand> + Clone,
        nexus: &Nexus,
        buffers: &mut [CommandBuffers],
    ) -> Result<(), Error> {
        let Self { qp, pd, keys, requests, shape, max_pieces } = self;
        let (mut batch, mut immediate) = (qp.batch(), 0);
        for ReadyCommand { slot, .. } in commands.clone() {
            let job = nexus.job(slot);
            // Half the pool is kept for indirect commands, which have no other way to go.
            if shape.takes_immediately(job) && requests.available() > shape.slots + immediate {
                immediate += 1;
            } else if job.buffers > 0 {
                buffers[slot].stage(job, pd, *max_pieces)?;
                buffers[slot].expose(&mut batch, keys, job.direction)?;
            }
        }
        for ReadyCommand { slot, tag, lun, .. } in commands {
            let (job, mut bytes) = (nexus.job(slot), [0; INLINE]);
            let command = CommandIu { tag, lun, cdb: job.cdb, data: Data::None };
            let mut descriptors = buffers[slot].descriptors();
            // An invalidation's completion will cover a command that has keys.
            let request = match (descriptors.len(), descriptors.next()) {
                (1, Some(only)) => {
                    CommandIu { data: data(job, &[only]), ..command }.emit(&mut bytes);
                    SendRequest::send_inline(&bytes).unsignalled()
                }
                (_, Some(_)) => {
                    indirect_request(requests, command, job, &buffers[slot])?.unsignalled()
                }
                _ if job.buffers > 0 => immediate_request(requests, command, job, &buffers[slot])?,
                _ => {
                    let len = command.emit(&mut bytes);
                    SendRequest::send_inline(&bytes[..len])
                }
            };
            batch.post_send(request).map_err(Error::disconnected)?;
        }
        Ok(())
    }
}

#[inline]
fn data<'a>(job: &Job, list: &'a [Descriptor]) -> Data<'a> {
    if job.direction == Direction::In { Data::In(list) } else { Data::Out(list) }
}

fn indirect_request(
    pool: &BufferPool,
    command: CommandIu,
    job: &Job,
    buffers: &CommandBuffers,
) -> Result<SendRequest<'static>, Error> {
    let mut list = [Descriptor::default(); MAX_PIECES];
    let count = list.iter_mut().zip(buffers.descriptors()).map(|(place, it)| *place = it).count();
    long_request(pool, &CommandIu { data: data(job, &list[..count]), ..command })
}

#[inline(never)]
fn immediate_request(
    pool: &BufferPool,
    command: CommandIu,
    job: &Job,
    buffers: &CommandBuffers,
) -> Result<SendRequest<'static>, Error> {
    let bytes = &mut [0; MAX_IMMEDIATE][..job.len as usize];
    buffers.local.iter().for_each(|buffer| gather(buffer, bytes));
    let data = Data::Immediate { offset: IMMEDIATE_OFFSET.into(), bytes };
    long_request(pool, &CommandIu { data, ..command })
}

fn long_request(pool: &BufferPool, command: &CommandIu) -> Result<SendRequest<'static>, Error> {
    let mut buffer = pool
        .take()
        .ok_or_else(|| Error::disconnected("earlier commands were never acknowledged"))?;
    let len = command.emit(&mut buffer);
    buffer.truncate(len);
    Ok(SendRequest::send(buffer))
}
