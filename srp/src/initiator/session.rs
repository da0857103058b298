//! A login on one path: it carries out the nexus's orders, and tells it what comes back.

use std::time::Duration;

use ferrib_cm::Connection;
use ferrib_verbs::{Completion, CompletionQueue, Operation};

use super::buffers::CommandBuffers;
use super::channel::Channel;
use crate::Error;
use crate::iu::{LoginAccept, TargetIu};
use crate::nexus::{ChannelState, Nexus, Order, ReadyCommand};

/// The most commands that leave together. A deep queue needs several batches under way, or the
/// two sides would take turns.
pub(super) const BATCH: usize = 8;

pub(super) struct Session {
    /// Which of the initiator's paths it is on.
    pub path: usize,
    connections: Vec<Connection>,
    channels: Vec<Channel>,
    ready_commands: Vec<ReadyCommand>,
    /// The accounts of its channels, while the nexus does not have them.
    pub channel_states: Vec<ChannelState>,
    /// Whether it was logged in to the same target port ID while the last admitted session still
    /// answered. If it answers now, the target has run all the time, and has its cache.
    pub is_witness: bool,
    pub cq: CompletionQueue,
}

impl Session {
    pub fn new(path: usize, cq: CompletionQueue) -> Self {
        let ready_commands = Vec::with_capacity(BATCH);
        Self {
            path,
            connections: Vec::new(),
            channels: Vec::new(),
            ready_commands,
            channel_states: Vec::new(),
            is_witness: false,
            cq,
        }
    }

    pub fn add(
        &mut self,
        mut channel: Channel,
        connection: Connection,
        keys: usize,
    ) -> Result<(), Error> {
        let accept = LoginAccept::parse(connection.private_data()).map_err(Error::protocol)?;
        channel.agree(&accept);
        self.channel_states.push(ChannelState::new(accept.credits, keys)?);
        self.channels.push(channel);
        self.connections.push(connection);
        Ok(())
    }

    /// Carries out all orders, and sends every command that may go.
    #[inline]
    pub fn dispatch(
        &mut self,
        nexus: &mut Nexus,
        buffers: &mut [CommandBuffers],
    ) -> Result<(), Error> {
        self.carry_out_orders(nexus, buffers)?;
        while nexus.queued() > 0 {
            self.ready_commands.clear();
            self.ready_commands
                .extend(std::iter::from_fn(|| nexus.next_ready_command()).take(BATCH));
            if self.ready_commands.is_empty() {
                break;
            }
            for (number, channel) in self.channels.iter_mut().enumerate() {
                let own = self.ready_commands.iter().copied().filter(|it| it.channel == number);
                channel.send_commands(own, nexus, buffers)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn carry_out_orders(
        &mut self,
        nexus: &mut Nexus,
        buffers: &mut [CommandBuffers],
    ) -> Result<(), Error> {
        while let Some(order) = nexus.next_order() {
            match order {
                Order::Send { channel, iu } => self.channels[channel].send(iu)?,
                Order::Withdraw { channel, slot } => {
                    buffers[slot].invalidate(&mut self.channels[channel].qp.batch(), slot)?;
                    finish_if_local(slot, nexus, buffers);
                }
            }
        }
        Ok(())
    }

    /// Handles one completion, if there is one.
    #[inline]
    pub fn poll(
        &mut self,
        nexus: &mut Nexus,
        buffers: &mut [CommandBuffers],
    ) -> Result<bool, Error> {
        let Some(completion) = self.cq.poll() else { return Ok(false) };
        let (index, status) = (completion.tag() as usize, completion.status());
        match completion.operation() {
            // The flushed receives of a further channel that the target refused.
            Operation::Receive if index >= self.channels.len() => return Ok(true),
            Operation::Invalidate => {
                buffers[index].take_invalidated(completion.into_buffer());
                finish_if_local(index, nexus, buffers);
            }
            Operation::Receive | Operation::ReceiveWrite if status.is_ok() => {
                self.receive(index, completion, nexus)?
            }
            _ => {}
        }
        status.map_err(|error| Error::ended(&self.connections, error))?;
        self.carry_out_orders(nexus, buffers).map(|()| true)
    }

    #[inline]
    fn receive(
        &mut self,
        number: usize,
        completion: Completion,
        nexus: &mut Nexus,
    ) -> Result<(), Error> {
        let Some(buffer) = completion.into_buffer() else { return Ok(()) };
        nexus.receive(number, TargetIu::parse(&buffer).map_err(Error::protocol)?)?;
        self.channels[number].qp.post_receive(buffer, number as u64).map_err(Error::disconnected)
    }

    pub fn was_closed_by_target(&self) -> bool {
        !self.connections.iter().all(Connection::is_connected)
    }

    /// Disconnects, and kills every key. Returns the connections, whose DREQs are on their way.
    pub fn end(mut self, nexus: &Nexus, buffers: &mut [CommandBuffers]) -> Vec<Connection> {
        self.connections.iter().for_each(Connection::disconnect);
        self.channels.clear();
        while let Some(completion) = self.cq.poll() {
            if completion.operation() == Operation::Invalidate {
                buffers[completion.tag() as usize].take_invalidated(completion.into_buffer());
            }
        }
        for (slot, buffers) in buffers.iter_mut().enumerate() {
            buffers.revoke();
            buffers.unstage(nexus.job(slot).direction);
        }
        self.connections
    }

    /// Ends the session, and waits a moment for the target to confirm that it knows.
    pub fn log_out(self, nexus: &Nexus, buffers: &mut [CommandBuffers]) {
        const FAREWELL: Duration = Duration::from_millis(500);
        // One that is not confirmed in time is a sign that the others will not be.
        _ = self.end(nexus, buffers).into_iter().all(|connection| connection.close(FAREWELL));
    }
}

#[inline]
fn finish_if_local(slot: usize, nexus: &mut Nexus, buffers: &mut [CommandBuffers]) {
    if buffers[slot].is_local() {
        buffers[slot].unstage(nexus.job(slot).direction);
        nexus.withdrawn(slot);
    }
}
