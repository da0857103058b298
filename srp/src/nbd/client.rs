//! One connection: its negotiation, then its requests and replies.

use std::io::{self, IoSlice};
use std::task::Poll;

use zerocopy::FromBytes;

use super::accounts::{Account, DEPTH};
use super::negotiation::{MAX_OPTION, Negotiation, OptionHeader, Then};
use super::protocol::{RequestHeader, Terms, Violation};
use super::requests::{Needs, Requests};
use super::socket::Socket;
use super::storage::{BUFFER_LEN, Storage};
use crate::initiator::BATCH;

/// After so many bytes in one direction, the disks and the other clients get their turn.
const TURN: usize = BATCH * BUFFER_LEN;
/// The most replies that leave in one system call.
const REPLIES_PER_SEND: usize = 32;

/// What must come, or happen, next.
#[derive(Clone, Copy)]
enum Awaiting {
    Flags,
    OptionHeader,
    OptionData {
        option: u32,
        len: usize,
    },
    /// The catalog's answer to that option.
    Answer {
        option: u32,
        len: usize,
    },
    Request,
    Admission(RequestHeader),
    /// Room for the rest of the request's pieces.
    Room,
    Payload,
    /// It sends no more, and is closed once it has its replies.
    End,
}

pub struct Client {
    id: usize,
    awaiting: Awaiting,
    negotiation: Negotiation,
    terms: Option<Terms>,
    /// A header, or an option's data.
    input: Box<[u8]>,
    /// How much of what is awaited has come.
    received: usize,
    /// How much of the first reply is sent.
    sent: usize,
    pub socket: Socket,
}

fn violated(violation: Violation) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, violation)
}

impl Client {
    pub fn new(id: usize, socket: Socket) -> Self {
        Self {
            socket,
            id,
            awaiting: Awaiting::Flags,
            negotiation: Negotiation::new(id),
            terms: None,
            input: vec![0; MAX_OPTION as usize].into(),
            received: 0,
            sent: 0,
        }
    }

    /// Whether it holds the server's resources, and nothing can go on until its peer sends or reads.
    pub fn waits_for_peer<B>(&self, account: &Account<B>) -> bool {
        let at_rest = match self.awaiting {
            Awaiting::Request => self.received == 0,
            Awaiting::Flags | Awaiting::OptionHeader | Awaiting::OptionData { .. } => false,
            Awaiting::Payload => false,
            Awaiting::Answer { .. } | Awaiting::Admission(_) | Awaiting::Room | Awaiting::End => {
                true
            }
        };
        !at_rest || !account.replies.is_empty() || !self.negotiation.answers.is_empty()
    }

    pub fn is_finished<B>(&self, account: &Account<B>) -> bool {
        matches!(self.awaiting, Awaiting::End)
            && account.unanswered == 0
            && self.negotiation.answers.is_empty()
    }

    /// Sends and receives for one turn, and says whether anything happened. New requests wait
    /// unless `admit` is set.
    pub fn exchange(
        &mut self,
        requests: &mut Requests<impl Storage>,
        admit: bool,
    ) -> io::Result<bool> {
        self.socket.moved = 0;
        self.send_replies(requests)?;
        let mut has_moved = std::mem::take(&mut self.socket.moved) > 0;
        // The bound keeps a client that sends options without end from holding up the others.
        for _ in 0..4 * DEPTH {
            if !self.send_answers()? || self.socket.moved >= TURN {
                break;
            }
            let Some(next) = self.advance(requests, admit)? else { break };
            self.awaiting = next;
            self.received = 0;
            has_moved = true;
        }
        // The rest of its request could otherwise land on what its successor writes.
        if self.socket.is_closed && matches!(self.awaiting, Awaiting::Admission(_) | Awaiting::Room)
        {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Ok(has_moved || self.socket.moved > 0)
    }

    /// Deals with what is awaited if it has come, and returns what follows it.
    fn advance(
        &mut self,
        requests: &mut Requests<impl Storage>,
        admit: bool,
    ) -> io::Result<Option<Awaiting>> {
        Ok(match self.awaiting {
            Awaiting::Flags => {
                let Some(flags) = self.receive()? else { return Ok(None) };
                self.negotiation.take_flags(flags).map_err(violated)?;
                Some(Awaiting::OptionHeader)
            }
            Awaiting::OptionHeader => {
                let Some(header) = self.receive::<OptionHeader>()? else { return Ok(None) };
                let (option, len) = header.check().map_err(violated)?;
                Some(Awaiting::OptionData { option, len })
            }
            Awaiting::OptionData { option, len } => {
                let is_whole = self.socket.fill(&mut self.input[..len], &mut self.received)?;
                is_whole.then_some(Awaiting::Answer { option, len })
            }
            Awaiting::Answer { option, len } => {
                match self.negotiation.answer(option, &self.input[..len], &mut requests.storage) {
                    Poll::Pending => None,
                    Poll::Ready(Then::Negotiate) => Some(Awaiting::OptionHeader),
                    Poll::Ready(Then::Close) => Some(Awaiting::End),
                    Poll::Ready(Then::Transmit(terms)) => {
                        self.terms = Some(terms);
                        Some(Awaiting::Request)
                    }
                }
            }
            Awaiting::Request => {
                let Some(header) = self.receive::<RequestHeader>()? else { return Ok(None) };
                header.check().map_err(violated)?;
                let payload_len = header.payload_len() as usize;
                self.socket.expect_payloads_of(payload_len, size_of::<RequestHeader>());
                Some(if header.is_disconnect() {
                    Awaiting::End
                } else {
                    Awaiting::Admission(header)
                })
            }
            Awaiting::Admission(header) => {
                let terms = self.terms.as_ref().filter(|_| admit);
                let is_admitted = terms.is_some_and(|it| requests.admit(self.id, it, &header));
                is_admitted.then(|| self.cut(requests).unwrap_or(Awaiting::Room))
            }
            Awaiting::Room => self.cut(requests),
            Awaiting::Payload => {
                if !self.socket.fill(requests.payload(self.id), &mut self.received)? {
                    return Ok(None);
                }
                requests.submit_payload(self.id);
                Some(self.cut(requests).unwrap_or(Awaiting::Room))
            }
            Awaiting::End => None,
        })
    }

    fn cut(&self, requests: &mut Requests<impl Storage>) -> Option<Awaiting> {
        match requests.cut(self.id) {
            Needs::Nothing => Some(Awaiting::Request),
            Needs::Payload => Some(Awaiting::Payload),
            Needs::Room => None,
        }
    }

    fn receive<T: FromBytes>(&mut self) -> io::Result<Option<T>> {
        let bytes = &mut self.input[..size_of::<T>()];
        let is_whole = self.socket.fill(bytes, &mut self.received)?;
        Ok(T::read_from_bytes(bytes).ok().filter(|_| is_whole))
    }

    /// Returns whether all are sent.
    fn send_answers(&mut self) -> io::Result<bool> {
        let answers = &mut self.negotiation.answers;
        while !answers.is_empty() && self.socket.is_writable() {
            let count = self.socket.send(&[IoSlice::new(answers)])?;
            answers.drain(..count);
        }
        Ok(answers.is_empty())
    }

    fn send_replies(&mut self, requests: &mut Requests<impl Storage>) -> io::Result<()> {
        let accounts = &mut requests.accounts;
        let Account { replies, is_broken, .. } = &accounts[self.id];
        if replies.is_empty() && *is_broken {
            // The protocol has no other way to take back a header that said all was well.
            return Err(violated("a read failed after part of its reply had been sent"));
        }
        if replies.is_empty() || !self.socket.is_writable() {
            return Ok(());
        }
        let mut slices = [IoSlice::new(&[]); 2 * REPLIES_PER_SEND];
        let mut count = 0;
        let mut len = 0;
        for part in replies.iter().take(REPLIES_PER_SEND).flat_map(|reply| reply.parts()) {
            if !part.is_empty() && len < self.sent + TURN {
                slices[count] = IoSlice::new(part);
                count += 1;
                len += part.len();
            }
        }
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.sent);
        self.sent += self.socket.send(slices)?;
        while let Some([header, data]) = accounts[self.id].replies.front().map(|it| it.parts())
            && let Some(beyond) = self.sent.checked_sub(header.len() + data.len())
        {
            self.sent = beyond;
            accounts.drop_reply(self.id);
        }
        Ok(())
    }
}
