//! What each client holds of the server's memory, and the replies that wait for it.
//!
//! Most buffers are a pool. Each client also has two of its own, through which a request of any
//! length can pass. So clients that hold the pool slow the others, and stop none.

use std::collections::VecDeque;
use std::ops::{Deref, Index, IndexMut, Range};

use super::protocol::{MAX_PAYLOAD, ReplyHeader};
use super::storage::BUFFER_LEN;

pub const MAX_CLIENTS: usize = 32;
/// The account of the server's own flushes.
pub const SERVER: usize = MAX_CLIENTS;
/// The most requests in progress for one client, and as many pieces. More wait in its socket.
pub const DEPTH: usize = 128;
/// A simple reply gives its error before its data, so the longest read should fit whole.
const POOL: usize = (MAX_PAYLOAD as usize + (4 << 20)) / BUFFER_LEN;
const OWN: usize = 2;
pub const BUFFERS: usize = POOL + MAX_CLIENTS * OWN;

/// A reply, or a part of one.
pub struct Reply<B> {
    pub header: ReplyHeader,
    pub data: Option<(B, Range<usize>)>,
    pub is_last: bool,
}

impl<B: Deref<Target = [u8]>> Reply<B> {
    pub fn parts(&self) -> [&[u8]; 2] {
        [&self.header, self.data.as_ref().map_or(&[], |(buffer, range)| &buffer[range.clone()])]
    }
}

/// What a client that has gone leaves at the disk still counts here.
pub struct Account<B> {
    pub replies: VecDeque<Reply<B>>,
    /// Its requests whose replies are not all sent.
    pub unanswered: usize,
    pub pieces: usize,
    /// The request that has more pieces to come, and the piece whose data are coming.
    pub cutting: Option<usize>,
    pub receiving: Option<usize>,
    /// Whether a simple reply is going out in parts, between which no other may come.
    pub is_streaming: bool,
    /// Whether such a reply has failed after its header had said that all was well.
    pub is_broken: bool,
    buffers: usize,
}

pub struct Accounts<B> {
    all: Vec<Account<B>>,
    /// The pool's buffers that nobody holds.
    left: usize,
}

impl<B> Accounts<B> {
    pub fn new() -> Self {
        let account = |_| Account {
            replies: VecDeque::with_capacity(DEPTH + POOL + OWN),
            unanswered: 0,
            pieces: 0,
            cutting: None,
            receiving: None,
            is_streaming: false,
            is_broken: false,
            buffers: 0,
        };
        Self { all: (0..=SERVER).map(account).collect(), left: POOL }
    }

    /// Whether a client may have so many more buffers. Beyond its first claim on the pool, it holds
    /// no more than it leaves free.
    pub fn allows(&self, client: usize, count: usize) -> bool {
        let before = self.all[client].buffers.saturating_sub(OWN);
        let after = (self.all[client].buffers + count).saturating_sub(OWN);
        self.left.checked_sub(after - before).is_some_and(|left| before == 0 || after <= left)
    }

    pub fn add_buffer(&mut self, client: usize) {
        self.all[client].buffers += 1;
        self.left -= usize::from(self.all[client].buffers > OWN);
    }

    pub fn drop_buffer(&mut self, client: usize, buffer: Option<B>) {
        if buffer.is_some() {
            self.left += usize::from(self.all[client].buffers > OWN);
            self.all[client].buffers -= 1;
        }
    }

    /// Takes off a client's first reply, which is sent or is of no more use.
    pub fn drop_reply(&mut self, client: usize) {
        if let Some(Reply { data, is_last, .. }) = self.all[client].replies.pop_front() {
            self.all[client].unanswered -= usize::from(is_last);
            self.drop_buffer(client, data.map(|(buffer, _)| buffer));
        }
    }

    /// Makes the account ready for another client.
    pub fn close(&mut self, client: usize) {
        (0..self.all[client].replies.len()).for_each(|_| self.drop_reply(client));
        let account = &mut self.all[client];
        account.unanswered = 0;
        account.is_streaming = false;
        account.is_broken = false;
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.left == POOL && self.all.iter().all(|it| it.buffers + it.pieces + it.unanswered == 0)
    }
}

impl<B> Index<usize> for Accounts<B> {
    type Output = Account<B>;

    fn index(&self, client: usize) -> &Account<B> {
        &self.all[client]
    }
}

impl<B> IndexMut<usize> for Accounts<B> {
    fn index_mut(&mut self, client: usize) -> &mut Account<B> {
        &mut self.all[client]
    }
}
