//! The measuring side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrib_cm::{Connection, Connector};
use ferrib_verbs::runtime::{Runtime, cancellation_point};
use ferrib_verbs::{Port, SendRequest};
use ferrib_wire::Gid;

use super::{INLINE, Occasionally, PATIENCE, Result, Side, Test, destination};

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
    side: Side,
    runtime: Runtime,
    mark: u8,
    /// Whether each request of a stream rings its own doorbell.
    pub one_by_one: bool,
}

impl Client {
    /// Asks `server` to play the other side of `test`, with messages of `size` bytes.
    pub fn connect(port: &Port, server: Gid, test: Test, size: usize) -> Result<Self> {
        let mut side = Side::new(port, test, size)?;
        let connector = Connector::new(port, destination(server)).private_data(&side.offer());
        let connection = connector.connect(&side.qp)?;
        let offer = Side::parse_offer(connection.private_data());
        side.peer = offer.ok_or("the server's answer makes no sense")?.1;
        let runtime = port.device().runtime().clone();
        Ok(Self { connection, side, runtime, mark: 0, one_by_one: false })
    }

    /// Runs the test for `duration`, and passes each latency to `record`.
    ///
    /// In a stream, that is the time from posting a batch until all of it has completed.
    pub fn run(&mut self, duration: Duration, record: &mut impl FnMut(Duration)) -> Result<Totals> {
        let start = self.runtime.now();
        let operations = match self.side.test {
            Test::SendLatency | Test::WriteLatency => {
                2 * self.ping_pong(start + duration, record)?
            }
            Test::ReadLatency => self.reads(start + duration, record)?,
            Test::SendRate | Test::WriteBandwidth => self.stream(start + duration, record)?,
        };
        Ok(Totals { operations, elapsed: self.runtime.now() - start })
    }

    /// Tells the server, so that it is free for the next client.
    pub fn close(self) {
        self.connection.close(Duration::from_secs(1));
    }

    /// The clock is read while the message is in flight, so each sample spans one whole round.
    fn ping_pong(&mut self, end: Instant, record: &mut impl FnMut(Duration)) -> Result<u64> {
        let (mut rounds, mut previous, mut spent) = (0, None, None);
        loop {
            self.mark = self.mark.wrapping_add(1);
            self.side.post_ping(self.mark)?;
            let now = self.runtime.now();
            previous.replace(now).into_iter().for_each(|previous| record((now - previous) / 2));
            spent.into_iter().try_for_each(|buffer| self.side.qp.post_receive(buffer, 0))?;

            let (mark, test) = (self.mark, self.side.test);
            spent = self.poll_until(now, |side| {
                let message = side.poll_message()?;
                let answered =
                    message.is_some() || test == Test::WriteLatency && side.mark()? == mark;
                Ok(answered.then_some(message))
            })?;
            rounds += 1;
            if now >= end {
                spent.into_iter().try_for_each(|buffer| self.side.qp.post_receive(buffer, 0))?;
                return Ok(rounds);
            }
        }
    }

    fn reads(&mut self, end: Instant, record: &mut impl FnMut(Duration)) -> Result<u64> {
        let (mut count, mut start, mut buffer) = (0, self.runtime.now(), Some(self.side.buffer()?));
        while let Some(into) = buffer.filter(|_| count == 0 || start < end) {
            self.side.qp.post_send(SendRequest::read(into, self.side.peer))?;
            buffer =
                self.poll_until(start, |side| Ok(side.cq.poll()))?.into_result()?.into_buffer();
            let now = self.runtime.now();
            record(now - std::mem::replace(&mut start, now));
            count += 1;
        }
        Ok(count)
    }

    fn stream(&mut self, end: Instant, record: &mut impl FnMut(Duration)) -> Result<u64> {
        let batch = (self.side.qp.send_room() / 4).clamp(1, BATCH);
        let (mut completed, mut posted_at) = (0, VecDeque::new());
        let mut now = self.runtime.now();
        loop {
            while self.side.qp.send_room() >= batch
                && (now < end || completed + posted_at.len() == 0)
            {
                self.post_batch(batch)?;
                posted_at.push_back(now);
            }
            let Some(start) = posted_at.pop_front() else {
                return Ok(completed as u64 * u64::from(batch));
            };
            while self.poll_until(now, |side| Ok(side.cq.poll()))?.into_result()?.tag() == 0 {}
            now = self.runtime.now();
            record(now - start);
            completed += 1;
        }
    }

    /// Only the last request is signalled, and it alone has a tag.
    #[inline]
    fn post_batch(&mut self, count: u32) -> Result {
        let Side { qp, buffers, peer, size, test, .. } = &mut self.side;
        let mut batch = qp.batch();
        for left in (0..count).rev() {
            let buffer = || buffers.take().ok_or("the send queue is full");
            let request = match ([0; INLINE].get(..*size), *test) {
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
        mut poll: impl FnMut(&mut Side) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut check = Occasionally::default();
        loop {
            let outcome = poll(&mut self.side);
            // A disconnect flushes the queues, and explains itself better than they do.
            if let Some(found) =
                outcome.map_err(|error| self.connection.ended().map_or(error, Into::into))?
            {
                return Ok(found);
            }
            if check.is_due() {
                cancellation_point();
                if self.runtime.now() - since > PATIENCE {
                    return Err(format!("the server has not answered for {PATIENCE:?}").into());
                }
            }
        }
    }
}
