//! One RDMA channel of the initiator: a connection, and its queue pair in a domain of its own.
//!
//! A key works on every QP of its domain. So separate domains keep one target from the buffers that
//! are exposed to another, and an old session from those of a new one.

use ferrib_cm::Connection;
use ferrib_verbs::{
    Buffer, BufferPool, CompletionQueue, KeyPool, Port, ProtectionDomain, QpKind, QueuePair,
    SendRequest,
};

use super::slot::Slot;
use crate::Error;
use crate::iu::{CommandIu, Data, Descriptor, InitiatorIu, LoginAccept, TargetIu};
use crate::nexus::{ChannelState, Direction, Nexus, ReadyCommand, ScsiCommand};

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

/// What a channel's queues are sized for, and what its login asks for.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChannelConfig {
    pub slots: usize,
    pub immediate_data: bool,
    pub max_iu_len: usize,
}

impl ChannelConfig {
    pub fn new(slots: usize, immediate_data: bool, limit: Option<usize>) -> Self {
        let wanted = if immediate_data {
            usize::from(IMMEDIATE_OFFSET) + MAX_IMMEDIATE
        } else {
            CommandIu::len_with(MAX_PIECES)
        };
        Self { slots, immediate_data, max_iu_len: wanted.min(limit.unwrap_or(wanted)) }
    }

    fn keys(self) -> usize {
        self.slots + MAX_PIECES
    }

    /// Whether the command's data may go in its IU.
    #[inline]
    fn allows_immediate(self, command: &ScsiCommand) -> bool {
        self.immediate_data
            && command.direction == Direction::Out
            && usize::from(IMMEDIATE_OFFSET) + command.len as usize <= self.max_iu_len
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

/// What a channel needs before it logs in.
pub(super) struct Queues {
    pub qp: QueuePair,
    pd: ProtectionDomain,
    keys: KeyPool,
    long_ius: BufferPool,
    config: ChannelConfig,
    number: usize,
}

impl Queues {
    /// A QP with its receives posted. Their tag is the channel's `number` in its session.
    pub fn new(
        port: &Port,
        cq: &CompletionQueue,
        config: ChannelConfig,
        number: usize,
    ) -> Result<Self, Error> {
        let pd = port.device().create_pd()?;
        let builder =
            pd.queue_pair(QpKind::Reliable).depth(config.sends(), config.receives() as u32);
        let mut qp = builder.max_inline(INLINE as u32).build(port, cq)?;
        let responses = pd.pool(LONGEST_RESPONSE, config.receives())?;
        while let Some(buffer) = responses.take() {
            qp.post_receive(buffer, number as u64).map_err(Error::posting)?;
        }
        let long_ius = pd.pool(config.max_iu_len, 2 * config.slots)?;
        Ok(Self { qp, keys: pd.keys(config.keys())?, pd, long_ius, config, number })
    }
}

pub(super) struct Channel {
    pub connection: Connection,
    pub qp: QueuePair,
    pd: ProtectionDomain,
    keys: KeyPool,
    /// For the IUs that are too long to go inline.
    long_ius: BufferPool,
    /// Cut down to what the target has granted.
    config: ChannelConfig,
    max_descriptors: usize,
    number: usize,
    /// Its credits while its session stands by. The nexus has them while the session is in use.
    pub standby_state: Option<ChannelState>,
}

impl Channel {
    /// Takes a login that the target has accepted.
    pub fn new(queues: Queues, connection: Connection) -> Result<Self, Error> {
        let accept = LoginAccept::parse(connection.private_data()).map_err(Error::protocol)?;
        let state = ChannelState::new(accept.credits, queues.config.keys())?;
        let Queues { qp, pd, keys, long_ius, mut config, number } = queues;
        config.immediate_data &= accept.immediate_data;
        config.max_iu_len = config.max_iu_len.min(accept.max_initiator_iu_len as usize);
        let fits = |count: &usize| CommandIu::len_with(*count) <= config.max_iu_len;
        let max_descriptors = (2..=MAX_PIECES).rfind(fits).unwrap_or(1);
        let standby_state = Some(state);
        Ok(Self {
            connection,
            qp,
            pd,
            keys,
            long_ius,
            config,
            max_descriptors,
            number,
            standby_state,
        })
    }

    /// Does what [`send_commands`](Self::send_commands) does for one, in one pass if it has one key.
    #[inline(always)]
    pub fn send_command(
        &mut self,
        ready: ReadyCommand,
        nexus: &Nexus,
        slots: &mut [Slot],
    ) -> Result<(), Error> {
        let ReadyCommand { slot, tag, lun, .. } = ready;
        let command = nexus.command(slot);
        let Self { qp, pd, keys, config, .. } = self;
        let Some(piece) = slots[slot].local.take_if(|piece| {
            command.buffers == 1
                && piece.pd().device() == pd.device()
                && !config.allows_immediate(command)
        }) else {
            return self.send_commands(&[ready], nexus, slots);
        };
        let mut batch = qp.batch();
        let only = [slots[slot].expose_piece(piece, command.direction, &mut batch, keys)?];
        let mut bytes = [0; INLINE];
        CommandIu { tag, lun, cdb: command.cdb, data: data(command, &only) }.emit(&mut bytes);
        batch.post_send(SendRequest::send_inline(&bytes).unsignalled()).map_err(Error::disconnected)
    }

    /// Exposes the buffers of this channel's `commands` and sends their IUs, with one doorbell.
    ///
    /// Every key is bound before the first IU goes. An adapter that wants a strong fence binds a key
    /// only once all earlier sends are acknowledged, and so waits only once.
    pub fn send_commands(
        &mut self,
        commands: &[ReadyCommand],
        nexus: &Nexus,
        slots: &mut [Slot],
    ) -> Result<(), Error> {
        let Self { qp, pd, keys, long_ius, config, max_descriptors, number, .. } = self;
        let commands = commands.iter().copied().filter(|ready| ready.channel == *number);
        let mut batch = qp.batch();
        let mut immediates = 0;
        for ReadyCommand { slot, .. } in commands.clone() {
            let command = nexus.command(slot);
            // Half the pool is kept for indirect commands, which have no other way to go.
            if config.allows_immediate(command) && long_ius.available() > config.slots + immediates
            {
                immediates += 1;
            } else if command.buffers > 0 {
                slots[slot].expose(command, &mut batch, keys, pd, *max_descriptors)?;
            }
        }
        for ReadyCommand { slot, tag, lun, .. } in commands {
            let command = nexus.command(slot);
            let iu = CommandIu { tag, lun, cdb: command.cdb, data: Data::None };
            let mut descriptors = slots[slot].descriptors();
            let mut bytes = [0; INLINE];
            // A command with keys needs no completion, since their invalidation will have one.
            let request = match (descriptors.len(), descriptors.next()) {
                (1, Some(only)) => {
                    CommandIu { data: data(command, &[only]), ..iu }.emit(&mut bytes);
                    SendRequest::send_inline(&bytes).unsignalled()
                }
                (_, Some(_)) => {
                    indirect_request(long_ius, iu, command, &slots[slot])?.unsignalled()
                }
                // It has data and no key, so the first loop has chosen immediate data.
                _ if command.buffers > 0 => immediate_request(long_ius, iu, command, &slots[slot])?,
                _ => {
                    let len = iu.emit(&mut bytes);
                    SendRequest::send_inline(&bytes[..len])
                }
            };
            batch.post_send(request).map_err(Error::disconnected)?;
        }
        Ok(())
    }

    /// Sends an IU that has no data.
    pub fn send(&mut self, iu: InitiatorIu) -> Result<(), Error> {
        let mut bytes = [0; INLINE];
        let len = iu.emit(&mut bytes);
        self.qp.post_send(SendRequest::send_inline(&bytes[..len])).map_err(Error::disconnected)
    }

    /// Hands the target's IU to the nexus, and posts its buffer again.
    #[inline]
    pub fn receive(&mut self, buffer: Buffer, nexus: &mut Nexus) -> Result<(), Error> {
        let iu = TargetIu::parse(&buffer).map_err(Error::protocol)?;
        nexus.receive(self.number, iu)?;
        self.qp.post_receive(buffer, self.number as u64).map_err(Error::disconnected)
    }
}

#[inline]
fn data<'a>(command: &ScsiCommand, list: &'a [Descriptor]) -> Data<'a> {
    if command.direction == Direction::In { Data::In(list) } else { Data::Out(list) }
}

fn indirect_request(
    pool: &BufferPool,
    iu: CommandIu,
    command: &ScsiCommand,
    slot: &Slot,
) -> Result<SendRequest<'static>, Error> {
    let mut list = [Descriptor::default(); MAX_PIECES];
    let count = slot.descriptors().len();
    list.iter_mut().zip(slot.descriptors()).for_each(|(place, it)| *place = it);
    long_request(pool, &CommandIu { data: data(command, &list[..count]), ..iu })
}

#[inline(never)]
fn immediate_request(
    pool: &BufferPool,
    iu: CommandIu,
    command: &ScsiCommand,
    slot: &Slot,
) -> Result<SendRequest<'static>, Error> {
    let carrying = |bytes: &[u8]| {
        let data = Data::Immediate { offset: IMMEDIATE_OFFSET.into(), bytes };
        long_request(pool, &CommandIu { data, ..iu })
    };
    if let Some(only) = slot.local.as_ref().filter(|_| command.buffers == 1) {
        return carrying(only);
    }
    let bytes = &mut [0; MAX_IMMEDIATE][..command.len as usize];
    slot.gather(bytes);
    carrying(bytes)
}

fn long_request(pool: &BufferPool, iu: &CommandIu) -> Result<SendRequest<'static>, Error> {
    let mut buffer = pool
        .take()
        .ok_or_else(|| Error::disconnected("earlier commands were never acknowledged"))?;
    let len = iu.emit(&mut buffer);
    buffer.truncate(len);
    Ok(SendRequest::send(buffer))
}
