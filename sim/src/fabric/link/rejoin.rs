//! Joining a named fabric again after it has gone. The adapter runs meanwhile, so nothing blocks.

use std::time::{Duration, Instant};

use rustix::event::epoll;

use super::{Link, Welcome, watch};
use crate::fabric::control::{Message, Socket};
use crate::fabric::error::Cause;
use crate::fabric::named_socket;

/// How often to look for the fabric's socket.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// How often to ask a fabric that has refused.
const ASK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Rejoin {
    state: State,
    /// The last refusal, so that each is logged once.
    refusal: String,
}

enum State {
    /// Connects at this time.
    Waiting(Instant),
    /// `Join` has been sent. A switch that never answers closes the socket when it dies.
    Asked(Socket),
    /// The fabric has the other link layer. The socket is kept only to hear of its end.
    Mismatched(Socket),
}

impl Rejoin {
    pub fn new(now: Instant) -> Self {
        Self { state: State::Waiting(now), refusal: String::new() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Waiting(due) => Some(due),
            _ => None,
        }
    }
}

impl Link {
    /// Asks to join, if the fabric is awaited and an attempt is due.
    pub(super) fn seek_new_switch(&mut self) {
        let due = self.rejoin.as_ref().and_then(Rejoin::deadline);
        let Some(fabric) = due.filter(|due| *due <= self.runtime.now()).and(self.fabric.as_ref())
        else {
            return;
        };
        let asked = named_socket::reconnect(fabric).and_then(|socket| {
            socket.send(&Message::Join(self.name.clone()), &[]).map_err(|_| Cause::Closed)?;
            watch(&self.epoll, &socket)?;
            Ok(socket)
        });
        match asked {
            Ok(socket) => _ = self.enter(State::Asked(socket)),
            Err(cause) => self.try_later(&cause),
        }
    }

    /// Takes the answer to that request, if it has come.
    pub(super) fn hear_from_new_switch(&mut self) {
        let heard = match self.rejoin.as_ref().map(|rejoin| &rejoin.state) {
            Some(State::Asked(socket)) => socket.receive(),
            Some(State::Mismatched(socket)) => socket.receive().map(|_| None),
            Some(State::Waiting(_)) | None => return,
        };
        let outcome = heard.and_then(|received| match received {
            Some(received) => self.accept(Welcome::map(received)?),
            None => Ok(()),
        });
        if let Err(cause) = outcome {
            self.try_later(&cause);
        }
    }

    fn accept(&mut self, Welcome { layer, waker, tx_ring, rx_ring }: Welcome) -> Result<(), Cause> {
        if layer != self.layer {
            self.report(&Cause::OtherLayer { fabric: layer, node: self.layer });
            let socket = self.enter(State::Waiting(self.runtime.now()));
            socket.map(|socket| self.enter(State::Mismatched(socket)));
            return Ok(());
        }
        watch(&self.epoll, &waker)?;
        _ = epoll::delete(&self.epoll, &self.waker);
        self.tx_rings.keep_loopback(self.waker.port(), &waker);
        self.rx_rings.keep_loopback(self.waker.port(), &waker);
        self.peers.clear();
        self.tx_rings.open(tx_ring);
        self.rx_rings.add(rx_ring);
        self.waker = waker;
        self.switch = self.rejoin.take().and_then(|rejoin| rejoin.state.into_socket());
        // At the level of the loss, so that whoever read of that reads of this.
        tracing::warn!("node {} has rejoined its fabric", self.name);
        if self.enabled {
            self.tell_switch(&Message::Enable(true));
        }
        Ok(())
    }

    fn try_later(&mut self, cause: &Cause) {
        let absent = matches!(cause, Cause::NotRunning(_) | Cause::Closed);
        if !absent {
            self.report(cause);
        }
        let due = self.runtime.deadline(if absent { LOOK_INTERVAL } else { ASK_INTERVAL });
        if let Some(socket) = self.enter(State::Waiting(due)) {
            _ = epoll::delete(&self.epoll, &socket);
        }
    }

    fn report(&mut self, cause: &Cause) {
        let refusal = cause.to_string();
        if let Some(rejoin) = self.rejoin.as_mut().filter(|rejoin| rejoin.refusal != refusal) {
            tracing::warn!("node {} cannot rejoin its fabric: {refusal}", self.name);
            rejoin.refusal = refusal;
        }
    }

    #[cfg(test)]
    pub(in crate::fabric) fn rejoin_refusal(&self) -> &str {
        self.rejoin.as_ref().map_or("", |rejoin| &rejoin.refusal)
    }

    /// Returns the socket of the state that was left.
    fn enter(&mut self, state: State) -> Option<Socket> {
        std::mem::replace(&mut self.rejoin.as_mut()?.state, state).into_socket()
    }
}

impl State {
    fn into_socket(self) -> Option<Socket> {
        match self {
            Self::Waiting(_) => None,
            Self::Asked(socket) | Self::Mismatched(socket) => Some(socket),
        }
    }
}
