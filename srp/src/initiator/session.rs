//! A login on one path: it carries out the nexus's orders, and tells it what comes back.

use std::time::Duration;

use ferrib_cm::Connection;
use ferrib_verbs::{Completion, CompletionQueue, Operation};

use super::cargo::Cargo;
use super::channel::Channel;
use crate::Error;
use crate::iu::{LoginAccept, TargetIu};
use crate::nexus::{Departure, Lane, Nexus, Order};

/// The most commands that leave together. A deep queue needs several batches under way, or the
/// two sides would take turns.
pub(super) const BATCH: usize = 8;

pub(super) struct Session {
    /// Which of the initiator's paths it is on.
    pub path: usize,
    connections: Vec<Connection>,
    channels: Vec<Channel>,
    departures: Vec<Departure>,
    /// The accounts of its channels, while the nexus does not have them.
    pub lanes: Vec<Lane>,
    /// Whether it was logged in to the same target port ID while the last admitted session still
    /// answered. If it answers now, the target has run all the time, and has its cache.
    pub is_witness: bool,
    pub cq: CompletionQueue,
}

impl Session {
    pub fn new(path: usize, cq: CompletionQueue) -> Self {
        let departures = Vec::with_capacity(BATCH);
        Self {
            path,
            connections: Vec::new(),
            channels: Vec::new(),
            departures,
            lanes: Vec::new(),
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
        self.lanes.push(Lane::new(accept.credits, keys)?);
        self.channels.push(channel);
        self.connections.push(connection);
        Ok(())
    }

    /// Carries out all orders, and sends every command that may go.
    #[inline]
    pub fn dispatch(&mut self, nexus: &mut Nexus, cargo: &mut [Cargo]) -> Result<(), Error> {
        self.obey(nexus, cargo)?;
        while nexus.queued() > 0 {
            self.departures.clear();
            self.departures.extend(std::iter::from_fn(|| nexus.next_departure()).take(BATCH));
            if self.departures.is_empty() {
                break;
            }
            for (lane, channel) in self.channels.iter_mut().enumerate() {
                let own = self.departures.iter().copied().filter(|it| it.lane == lane);
                channel.send_commands(own, nexus, cargo)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn obey(&mut self, nexus: &mut Nexus, cargo: &mut [Cargo]) -> Result<(), Error> {
        while let Some(order) = nexus.next_order() {
            match order {
                Order::Send { lane, iu } => self.channels[lane].send(iu)?,
                Order::Withdraw { lane, slot } => {
                    cargo[slot].invalidate(&mut self.channels[lane].qp.batch(), slot)?;
                    come_home(slot, nexus, cargo);
                }
            }
        }
        Ok(())
    }

    /// Handles one completion, if there is one.
    #[inline]
    pub fn poll(&mut self, nexus: &mut Nexus, cargo: &mut [Cargo]) -> Result<bool, Error> {
        let Some(completion) = self.cq.poll() else { return Ok(false) };
        let (index, status) = (completion.tag() as usize, completion.status());
        match completion.operation() {
            // The flushed receives of a further channel that the target refused.
            Operation::Receive if index >= self.channels.len() => return Ok(true),
            Operation::Invalidate => {
                cargo[index].arrive(completion.into_buffer());
                come_home(index, nexus, cargo);
            }
            Operation::Receive | Operation::ReceiveWrite if status.is_ok() => {
                self.receive(index, completion, nexus)?
            }
            _ => {}
        }
        status.map_err(|error| Error::ended(&self.connections, error))?;
        self.obey(nexus, cargo).map(|()| true)
    }

    #[inline]
    fn receive(
        &mut self,
        lane: usize,
        completion: Completion,
        nexus: &mut Nexus,
    ) -> Result<(), Error> {
        let Some(buffer) = completion.into_buffer() else { return Ok(()) };
        nexus.receive(lane, TargetIu::parse(&buffer).map_err(Error::protocol)?)?;
        self.channels[lane].qp.post_receive(buffer, lane as u64).map_err(Error::disconnected)
    }

    pub fn was_closed_by_target(&self) -> bool {
        !self.connections.iter().all(Connection::is_connected)
    }

    /// Disconnects, and kills every key. Returns the connections, whose DREQs are on their way.
    pub fn end(mut self, nexus: &Nexus, cargo: &mut [Cargo]) -> Vec<Connection> {
        self.connections.iter().for_each(Connection::disconnect);
        self.channels.clear();
        while let Some(completion) = self.cq.poll() {
            if completion.operation() == Operation::Invalidate {
                cargo[completion.tag() as usize].arrive(completion.into_buffer());
            }
        }
        for (slot, cargo) in cargo.iter_mut().enumerate() {
            cargo.revoke();
            cargo.unstage(nexus.job(slot).direction);
        }
        self.connections
    }

    /// Ends the session, and waits a moment for the target to confirm that it knows.
    pub fn log_out(self, nexus: &Nexus, cargo: &mut [Cargo]) {
        const FAREWELL: Duration = Duration::from_millis(500);
        // One that is not confirmed in time is a sign that the others will not be.
        _ = self.end(nexus, cargo).into_iter().all(|connection| connection.close(FAREWELL));
    }
}

#[inline]
fn come_home(slot: usize, nexus: &mut Nexus, cargo: &mut [Cargo]) {
    if cargo[slot].is_home() {
        cargo[slot].unstage(nexus.job(slot).direction);
        nexus.withdrawn(slot);
    }
}
