//! The measuring side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrib_cm::{Connection, Connector};
use ferrib_verbs::runtime::{Runtime, cancellation_point};
use ferrib_verbs::{Port, SendRequest};
use ferrib_wire::Gid;

use super::endpoint::{Endpoint, PollCounter};
use super::{INLINE, PEER_TIMEOUT, Result, Test, destination};

/// How many requests of a stream share a doorbell and a completion, at most.
const BATCH: u32 = 32;

/// What a run did.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    /// Messages, reads or writes that were completed. A ping-pong counts those of both sides.
    pub operations: u64,
    /// How long they took.
    pub elapsed: Duration,
}

/// A connection to a server, for one test.
pub struct Client {
    connection: Connection,
    endpoint: Endpoint,
    runtime: Runtime,
    mark: u8,
    /// Whether each request of a stream rings its own doorbell.
    pub one_by_one: bool,
}

impl Client {
    /// Asks `server` to play the other side of `test`, with messages of `size` bytes.
    pub fn connect(port: &Port, server: Gid, test: Test, size: usize) -> Result<Self> {
        let mut endpoint = Endpoint::new(port, test, size)?;
        let connector =
            Connector::new(port, destination(server)).private_data(&endpoint.private_data());
        let connection = connector.connect(&endpoint.qp)?;
        let private_data = Endpoint::parse_private_data(connection.private_data());
        endpoint.peer = private_data.ok_or("the server's answer makes no sense")?.1;
        let runtime = port.device().runtime().clone();
        Ok(Self { connection, endpoint, runtime, mark: 0, one_by_one: false })
    }

    /// Runs the test for `duration`, and passes each latency to `record`.
    ///
    /// In a stream, that is the time from posting a batch until all of it has completed.
    pub fn run(&mut self, duration: Duration, record: &mut impl FnMut(Duration)) -> Result<Totals> {
        let start = self.runtime.now();
        let operations = match self.endpoint.test {
            Test::SendLatency | Test::WriteLatency => {
                2 * self.ping_pong(start + duration, record)?
            }
            Test::ReadLatency => self.reads(start + duration, record)?,
            Test::SendRate | Test::WriteBandwidth | Test::ReadBandwidth => {
                self.stream(start + duration, record)?
            }
        };
        Ok(Totals { operations, elapsed: self.runtime.now() - start })
    }

    /// Tells the server, so that it is free for the next client.
    pub fn close(self) {
        self.connection.close(Duration::from_secs(1));
    }

    /// The clock is read while the message is in flight, so each sample spans one whole round.
    fn ping_pong(&mut self, end: Instant, record: &mut impl FnMut(Duration)) -> Result<u64> {
        let mut rounds = 0;
        let mut previous = None;
        let mut spent = None;
        loop {
            self.mark = self.mark.wrapping_add(1);
            self.endpoint.post_ping(self.mark)?;
            let now = self.runtime.now();
            previous.replace(now).into_iter().for_each(|previous| record((now - previous) / 2));
            spent.into_iter().try_for_each(|buffer| self.endpoint.qp.post_receive(buffer, 0))?;

            let mark = self.mark;
            let test = self.endpoint.test;
            spent = self.poll_until(now, |endpoint| {
                let message = endpoint.poll_message()?;
                let answered =
                    message.is_some() || test == Test::WriteLatency && endpoint.mark()? == mark;
                Ok(answered.then_some(message))
            })?;
            rounds += 1;
            if now >= end {
                spent
                    .into_iter()
                    .try_for_each(|buffer| self.endpoint.qp.post_receive(buffer, 0))?;
                return Ok(rounds);
            }
        }
    }

    fn reads(&mut self, end: Instant, record: &mut impl FnMut(Duration)) -> Result<u64> {
        let mut count = 0;
        let mut start = self.runtime.now();
        let mut buffer = Some(self.endpoint.buffer()?);
        while let Some(into) = buffer.filter(|_| count == 0 || start < end) {
            self.endpoint.qp.post_send(SendRequest::read(into, self.endpoint.peer))?;
            buffer = self
                .poll_until(start, |endpoint| Ok(endpoint.cq.poll()))?
                .into_result()?
                .into_buffer();
            let now = self.runtime.now();
            record(now - std::mem::replace(&mut start, now));
            count += 1;
        }
        Ok(count)
    }

    fn stream(&mut self, end: Instant, record: &mut impl FnMut(Duration)) -> Result<u64> {
        let batch = (self.endpoint.qp.send_room() / 4).clamp(1, BATCH);
        let mut completed = 0;
        let mut posted_at = VecDeque::new();
        let mut now = self.runtime.now();
        loop {
            while self.endpoint.qp.send_room() >= batch
                && (now < end || completed + posted_at.len() == 0)
            {
                self.post_batch(batch)?;
                posted_at.push_back(now);
            }
            let Some(start) = posted_at.pop_front() else {
                return Ok(completed as u64 * u64::from(batch));
            };
            while self.poll_until(now, |endpoint| Ok(endpoint.cq.poll()))?.into_result()?.tag() == 0
            {
            }
            now = self.runtime.now();
            record(now - start);
            completed += 1;
        }
    }

    /// Only the last request is signalled, and it alone has a tag.
    #[inline]
    fn post_batch(&mut self, count: u32) -> Result {
        let Endpoint { qp, buffers, peer, size, test, .. } = &mut self.endpoint;
        let mut batch = qp.batch();
        for left in (0..count).rev() {
            let buffer = || buffers.take().ok_or("the send queue is full");
            let request = match ([0; INLINE].get(..*size), *test) {
                (_, Test::ReadBandwidth) => SendRequest::read(buffer()?, *peer),
                (Some(bytes), Test::SendRate) => SendRequest::send_inline(bytes),
                (Some(bytes), _) => SendRequest::write_inline(bytes, *peer),
                (None, Test::SendRate) => SendRequest::send(buffer()?),
                (None, _) => SendRequest::write(buffer()?, *peer),
            };
            batch.post_send(if left == 0 { request.tag(1) } else { request.unsignalled() })?;
            if self.one_by_one {
                drop(batch);
                batch = qp.batch();
            }
        }
        Ok(())
    }

    #[inline]
    fn poll_until<T>(
        &mut self,
        since: Instant,
        mut poll: impl FnMut(&mut Endpoint) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut check = PollCounter::default();
        loop {
            let outcome = poll(&mut self.endpoint);
            // A disconnect flushes the queues, and explains itself better than they do.
            if let Some(found) =
                outcome.map_err(|error| self.connection.ended().map_or(error, Into::into))?
            {
                return Ok(found);
            }
            let is_due = check.tick();
            if is_due {
                cancellation_point();
                if self.runtime.now() - since > PEER_TIMEOUT {
                    return Err(format!("the server has not answered for {PEER_TIMEOUT:?}").into());
                }
            }
        }
    }
}
