//! A login on one path: its channels, and the CQ that they share.

use std::time::Duration;

use ferrib_cm::Connection;
use ferrib_verbs::{CompletionQueue, Operation};

use super::channel::Channel;
use super::slot::Slot;

/// How long a logout waits for each DREP.
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Session {
    /// Which of the initiator's paths it is on.
    pub path: usize,
    pub channels: Vec<Channel>,
    /// Whether it was logged in to the same target port ID while the last admitted session still
    /// answered. If it answers now, the target has run all the time, and has its cache.
    pub proves_no_restart: bool,
    pub cq: CompletionQueue,
}

impl Session {
    pub fn new(path: usize, cq: CompletionQueue) -> Self {
        Self { path, channels: Vec::new(), proves_no_restart: false, cq }
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.channels.iter().map(|channel| &channel.connection)
    }

    pub fn was_closed_by_target(&self) -> bool {
        !self.connections().all(Connection::is_connected)
    }

    /// Disconnects, and destroys every key. Returns the connections, whose DREQs are on their way.
    pub fn end(mut self, slots: &mut [Slot]) -> Vec<Connection> {
        self.connections().for_each(Connection::disconnect);
        // Dropping the QPs flushes their invalidations.
        let connections = self.channels.drain(..).map(|channel| channel.connection).collect();
        while let Some(completion) = self.cq.poll() {
            if completion.operation() == Operation::Invalidate {
                slots[completion.tag() as usize].take_invalidated(completion.into_buffer());
            }
        }
        slots.iter_mut().for_each(Slot::revoke);
        connections
    }

    /// Ends the session, and waits a moment for the target to confirm that it knows.
    pub fn log_out(self, slots: &mut [Slot]) {
        for connection in self.end(slots) {
            let is_confirmed = connection.close(DISCONNECT_TIMEOUT);
            // The others would time out as well.
            if !is_confirmed {
                break;
            }
        }
    }
}
