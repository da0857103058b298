//! One connection: its negotiation, then its requests and replies, on a socket that never blocks.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use zerocopy::{FromBytes, IntoBytes};

use super::protocol::{self, OptionHeader, ReplyHeader, RequestHeader, Then, Violation};
use super::requests::{DEPTH, Requests, Slot};

/// What must come, or happen, next.
#[derive(Clone, Copy)]
enum Awaiting {
    Flags,
    OptionHeader,
    OptionData {
        option: u32,
        len: usize,
    },
    Request,
    Room(RequestHeader),
    Payload(Slot),
    /// The end of a part of a request that moves in parts. No other request starts meanwhile.
    Part,
    /// It sends no more, and is closed once it has its replies.
    End,
}

pub struct Client {
    id: usize,
    socket: UnixStream,
    awaiting: Awaiting,
    padded: bool,
    input: Box<[u8]>,
    /// How much of what is awaited has come.
    received: usize,
    /// The negotiation's answers that are not sent.
    answers: Vec<u8>,
    replies: VecDeque<Slot>,
    /// How much of the first reply is sent.
    sent: usize,
    unanswered: usize,
    /// Whether any bytes have moved since this was last taken.
    pub moved: bool,
}

fn violated(violation: Violation) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, violation)
}

impl Client {
    pub fn new(id: usize, socket: UnixStream) -> Self {
        Self {
            id,
            socket,
            awaiting: Awaiting::Flags,
            padded: false,
            input: vec![0; protocol::MAX_OPTION as usize].into(),
            received: 0,
            answers: protocol::GREETING.into(),
            replies: VecDeque::with_capacity(DEPTH),
            sent: 0,
            unanswered: 0,
            moved: true,
        }
    }

    /// Whether it holds the server's resources, and nothing can go on until its peer sends or reads.
    pub fn waits_for_peer(&self) -> bool {
        let at_rest = match self.awaiting {
            Awaiting::Request => self.received == 0,
            other => matches!(other, Awaiting::Room(_) | Awaiting::Part | Awaiting::End),
        };
        !at_rest || !self.replies.is_empty() || !self.answers.is_empty()
    }

    /// Whether every request that was admitted has had its reply.
    pub fn is_settled(&self) -> bool {
        self.unanswered == 0
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.awaiting, Awaiting::End) && self.is_settled() && self.answers.is_empty()
    }

    pub fn queue_reply(&mut self, slot: Slot) {
        self.replies.push_back(slot);
    }

    /// Sends and receives until that would block. New requests wait unless `admit` is set.
    pub fn exchange(&mut self, requests: &mut Requests, admit: bool) -> io::Result<()> {
        self.send_replies(requests)?;
        // The bound keeps a client that sends options without end from holding up the others.
        for _ in 0..4 * DEPTH {
            if !self.send_answers()? {
                break;
            }
            let Some(next) = self.advance(requests, admit)? else { break };
            self.awaiting = next;
            self.received = 0;
            self.moved = true;
        }
        Ok(())
    }

    /// Deals with what is awaited if it has come, and returns what follows it.
    fn advance(&mut self, requests: &mut Requests, admit: bool) -> io::Result<Option<Awaiting>> {
        Ok(Some(match self.awaiting {
            Awaiting::Flags => {
                let Some(flags) = self.receive()? else { return Ok(None) };
                self.padded = protocol::check_client_flags(flags).map_err(violated)?;
                Awaiting::OptionHeader
            }
            Awaiting::OptionHeader => {
                let Some(header) = self.receive::<OptionHeader>()? else { return Ok(None) };
                let (option, len) = header.check().map_err(violated)?;
                Awaiting::OptionData { option, len }
            }
            Awaiting::OptionData { option, len } => {
                let data = &mut self.input[..len];
                if !fill(&self.socket, data, &mut self.received, &mut self.moved)? {
                    return Ok(None);
                }
                match protocol::answer(
                    requests.geometry(),
                    self.padded,
                    option,
                    data,
                    &mut self.answers,
                ) {
                    Then::Negotiate => Awaiting::OptionHeader,
                    Then::Transmit => Awaiting::Request,
                    Then::Close => Awaiting::End,
                }
            }
            Awaiting::Request => {
                let Some(header) = self.receive::<RequestHeader>()? else { return Ok(None) };
                header.check().map_err(violated)?;
                if header.is_disconnect() { Awaiting::End } else { Awaiting::Room(header) }
            }
            Awaiting::Room(header) if admit => return Ok(self.admit(requests, &header)),
            Awaiting::Payload(slot) => {
                if !fill(&self.socket, requests.payload(slot), &mut self.received, &mut self.moved)?
                {
                    return Ok(None);
                }
                submit(requests, slot)
            }
            Awaiting::Room(_) | Awaiting::Part | Awaiting::End => return Ok(None),
        }))
    }

    fn admit(&mut self, requests: &mut Requests, header: &RequestHeader) -> Option<Awaiting> {
        if self.unanswered == DEPTH {
            return None;
        }
        let slot = requests.admit(self.id, self.is_settled(), header)?;
        self.unanswered += 1;
        Some(if header.has_payload() { Awaiting::Payload(slot) } else { submit(requests, slot) })
    }

    fn receive<T: FromBytes>(&mut self) -> io::Result<Option<T>> {
        let bytes = &mut self.input[..size_of::<T>()];
        let whole = fill(&self.socket, bytes, &mut self.received, &mut self.moved)?;
        Ok(T::read_from_bytes(bytes).ok().filter(|_| whole))
    }

    /// Returns whether all are sent.
    fn send_answers(&mut self) -> io::Result<bool> {
        while !self.answers.is_empty() {
            let Some(count) = send(&self.socket, &[IoSlice::new(&self.answers)])? else { break };
            self.answers.drain(..count);
            self.moved = true;
        }
        Ok(self.answers.is_empty())
    }

    fn send_replies(&mut self, requests: &mut Requests) -> io::Result<()> {
        while let Some(&slot) = self.replies.front() {
            if !self.send_reply(requests, slot)? {
                break;
            }
            self.replies.pop_front();
            let request = requests.get(slot);
            let is_read = request.is_read();
            // The rest of a write that has failed must still be taken from the socket.
            if request.is_last_part() || is_read && request.failure.is_some() {
                self.unanswered -= 1;
                requests.release(slot);
                if matches!(self.awaiting, Awaiting::Part) {
                    self.awaiting = Awaiting::Request;
                }
                continue;
            }
            requests.next_part(slot);
            if is_read {
                requests.submit(slot);
            } else {
                self.awaiting = Awaiting::Payload(slot);
            }
            self.moved = true;
        }
        Ok(())
    }

    /// Sends what the request's present part adds to its reply, and returns whether that is all sent.
    fn send_reply(&mut self, requests: &Requests, slot: Slot) -> io::Result<bool> {
        let request = requests.get(slot);
        let has_header =
            if request.is_read() { request.is_first_part() } else { request.is_last_part() };
        if request.is_read() && !has_header && request.failure.is_some() {
            // The protocol has no other way to take back a header that said all was well.
            return Err(violated("a read failed after part of its reply had been sent"));
        }
        let header = ReplyHeader::new(request.cookie, request.failure);
        let header = if has_header { header.as_bytes() } else { &[] };
        let data = requests.reply_data(slot);
        while self.sent < header.len() + data.len() {
            let mut slices = &mut [IoSlice::new(header), IoSlice::new(data)][..];
            IoSlice::advance_slices(&mut slices, self.sent);
            let Some(count) = send(&self.socket, slices)? else { return Ok(false) };
            self.sent += count;
            self.moved = true;
        }
        self.sent = 0;
        Ok(true)
    }
}

/// Queues a request or a part of it, and returns what its client awaits next.
fn submit(requests: &mut Requests, slot: Slot) -> Awaiting {
    requests.submit(slot);
    if requests.get(slot).is_last_part() { Awaiting::Request } else { Awaiting::Part }
}

/// Reads on into `bytes`, and returns whether it is full.
fn fill(
    mut socket: &UnixStream,
    bytes: &mut [u8],
    filled: &mut usize,
    moved: &mut bool,
) -> io::Result<bool> {
    while *filled < bytes.len() {
        match socket.read(&mut bytes[*filled..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                *filled += count;
                *moved = true;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

/// How many bytes the socket took, or nothing if it is full.
fn send(socket: &UnixStream, parts: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
    match sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(None),
        result => Ok(Some(result?)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::nbd::tests::{FLUSH, GEOMETRY, request};

    #[test]
    fn half_a_request_header_is_a_stall() {
        let (mut theirs, ours) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (mut client, mut requests) = (Client::new(0, ours), Requests::new(GEOMETRY).unwrap());
        let mut waits_after = |bytes: &[u8]| {
            theirs.write_all(bytes).unwrap();
            client.exchange(&mut requests, true).unwrap();
            client.waits_for_peer()
        };
        let flush = request(FLUSH, 0, 0, 0);
        assert!(!waits_after(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0"));
        assert!(waits_after(&flush[..10]));
        assert!(!waits_after(&flush[10..]));
    }
}
