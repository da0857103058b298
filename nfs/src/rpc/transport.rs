//! A requester on a queue pair.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ferrib_cm::{Connecting, Connection, Connector};
use ferrib_verbs::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, ErrorKind, Exposed, KeyPool,
    Operation, Port, QpKind, QueuePair, RemoteBuffer, SendRequest,
};

use super::requester::xid_of;
use super::{Body, Chunks, Requester};
use crate::Cause;
use crate::xdr::require;

const DEPTH: u32 = Transport::DEPTH;
/// The buffers of a call, as indices: its own message, its data and its reply.
const CALL: usize = 0;
const DATA: usize = 1;
const REPLY: usize = 2;
const ROLES: usize = 3;
/// A send and its bindings for each send buffer, the invalidations of each call, and a probe.
const SEND_DEPTH: u32 = DEPTH * (1 + 2 * ROLES as u32) + 1;

/// A buffer whose contents move by RDMA, beside the RPC messages.
#[derive(Debug)]
#[non_exhaustive]
pub enum Data {
    /// The server reads it, as [`Chunks::read`].
    Argument(Buffer),
    /// The server fills it, as [`Chunks::write`].
    Result(Buffer),
}

/// The end of a call. The server can reach none of its memory any more.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reply {
    /// The call.
    pub xid: u32,
    /// The RPC message, for [`results`](super::results), unless the transport refused the call.
    pub message: Result<Vec<u8>, Cause>,
    /// The buffer of the call's [`Data`], with contents of the same length.
    pub data: Option<Buffer>,
    /// How much of it the server has filled.
    pub written: usize,
}

enum Memory {
    Absent,
    Exposed(Exposed),
    Ours(Buffer),
}

struct Call {
    xid: u32,
    memory: [Memory; ROLES],
    /// How many of its buffers are with invalidations in the send queue.
    invalidating: usize,
    message: Result<Vec<u8>, Cause>,
    in_chunk: usize,
    written: usize,
}

enum State {
    Connecting(Connecting),
    Connected(Connection, KeyPool),
}

/// One connection to an RPC server. Only [`wait`](Self::wait) blocks.
///
/// It has a protection domain of its own, so the server reaches only the buffers of calls that
/// are pending on it. After an error, [`close`](Self::close) it and make another.
pub struct Transport {
    state: State,
    qp: QueuePair,
    cq: CompletionQueue,
    requester: Requester,
    sends: BufferPool,
    /// For long calls and replies, registered when first needed.
    spare: Vec<Buffer>,
    calls: Vec<Call>,
    replies: VecDeque<Reply>,
    header: Vec<u8>,
    is_probing: bool,
}

impl Transport {
    /// The most calls that are pending at once.
    pub const DEPTH: u32 = 32;
    /// The longest RPC message, without its [`Data`].
    pub const MAX_MESSAGE: usize = 64 << 10;

    /// Starts to connect. Calls can be made once [`poll`](Self::poll) has seen that succeed.
    pub fn open(port: &Port, server: SocketAddr) -> Result<Self, Cause> {
        let pd = port.device().create_pd()?;
        let cq = port.device().create_cq((SEND_DEPTH + DEPTH).next_power_of_two() * 2)?;
        let mut qp = pd.queue_pair(QpKind::Reliable).depth(SEND_DEPTH, DEPTH).build(port, &cq)?;
        let receives = pd.pool(Requester::INLINE_SIZE, DEPTH as usize)?;
        while let Some(buffer) = receives.take() {
            qp.post_receive(buffer, 0).map_err(ferrib_verbs::Error::from)?;
        }
        let sends = pd.pool(Requester::INLINE_SIZE, DEPTH as usize)?;
        let connector = Connector::new(port, server).private_data(&Requester::private_data());
        Ok(Self {
            state: State::Connecting(connector.start(&qp)?),
            qp,
            cq,
            requester: Requester::new(DEPTH, &[]),
            sends,
            spare: Vec::new(),
            calls: Vec::new(),
            replies: VecDeque::new(),
            header: Vec::new(),
            is_probing: false,
        })
    }

    /// Whether the connection has been established.
    pub fn is_established(&self) -> bool {
        matches!(self.state, State::Connected(..))
    }

    /// Whether one more call can be made now.
    pub fn has_room(&self) -> bool {
        self.is_established()
            && self.requester.has_credit()
            && self.calls.len() + self.replies.len() < DEPTH as usize
            && self.sends.available() > 0
    }

    /// Sends an RPC message, whose reply has at most `max_reply` bytes beside its data.
    ///
    /// # Errors
    ///
    /// Whatever the error, [`close`](Self::close) gives the buffer back.
    pub fn call(
        &mut self,
        message: &[u8],
        max_reply: usize,
        data: Option<Data>,
    ) -> Result<(), Cause> {
        let has_room = self.has_room();
        let xid = xid_of(message);
        let (is_result, memory) = match data {
            Some(Data::Argument(buffer)) => (false, Memory::Ours(buffer)),
            Some(Data::Result(buffer)) => (true, Memory::Ours(buffer)),
            None => (false, Memory::Absent),
        };
        let index = self.calls.len();
        self.calls.push(Call {
            xid: xid.clone().unwrap_or_default(),
            memory: [Memory::Absent, memory, Memory::Absent],
            invalidating: 0,
            message: Ok(Vec::new()),
            in_chunk: 0,
            written: 0,
        });
        xid?;
        if message.len().max(max_reply) > Self::MAX_MESSAGE {
            return Err(Cause::Invalid("an RPC message has at most 64 KiB beside its data"));
        }
        if self.requester.is_long_call(message.len()) {
            let mut buffer = self.take_spare()?;
            buffer.set_contents(message)?;
            self.calls[index].memory[CALL] = Memory::Ours(buffer);
        }
        if self.requester.is_long_reply(max_reply) {
            let mut buffer = self.take_spare()?;
            buffer.set_len(max_reply)?;
            self.calls[index].memory[REPLY] = Memory::Ours(buffer);
        }
        let (State::Connected(_, keys), Some(mut send), true) =
            (&self.state, self.sends.take(), has_room)
        else {
            return Err(Cause::Invalid("the connection has no room for a call"));
        };

        let mut batch = self.qp.batch();
        let memory = &mut self.calls[index].memory;
        let mut expose = |role: usize, access| {
            let Some(buffer) = memory[role].take_buffer() else { return Ok(None) };
            match batch.expose(keys, buffer, access) {
                Ok(exposed) => {
                    let remote = exposed.remote();
                    memory[role] = Memory::Exposed(exposed);
                    Ok(Some(remote))
                }
                Err(rejected) => {
                    let (error, buffer) = rejected.into_parts();
                    memory[role] = Memory::Ours(buffer);
                    Err(error)
                }
            }
        };
        let chunks = Chunks {
            call: expose(CALL, Access::REMOTE_READ)?,
            read: if is_result { None } else { expose(DATA, Access::REMOTE_READ)? },
            write: if is_result { expose(DATA, Access::REMOTE_WRITE)? } else { None },
            reply: expose(REPLY, Access::REMOTE_WRITE)?,
        };
        self.header.clear();
        self.requester.call(message, chunks, &mut self.header)?;
        send.set_contents(&self.header)?;
        Ok(batch.post_send(SendRequest::send(send)).map_err(ferrib_verbs::Error::from)?)
    }

    /// Has the server's adapter acknowledge an empty write, so that a dead one ends the connection.
    pub fn probe(&mut self) -> Result<(), Cause> {
        if self.is_established() && !self.is_probing {
            let probe = SendRequest::write_inline(&[], RemoteBuffer::default());
            self.qp.post_send(probe).map_err(ferrib_verbs::Error::from)?;
            self.is_probing = true;
        }
        Ok(())
    }

    /// Whether the last probe has not been acknowledged yet.
    pub(crate) fn is_probing(&self) -> bool {
        self.is_probing
    }

    /// The next reply, if one has come.
    pub fn poll(&mut self) -> Result<Option<Reply>, Cause> {
        if let State::Connecting(connecting) = &mut self.state {
            let Some(connection) = connecting.poll()? else { return Ok(None) };
            self.requester = Requester::new(DEPTH, connection.private_data());
            self.state = State::Connected(connection, self.qp.pd().keys(DEPTH as usize * ROLES)?);
        }
        while self.replies.is_empty() {
            let Some(completion) = self.cq.poll() else { break };
            self.complete(completion)?;
        }
        Ok(self.replies.pop_front())
    }

    /// Waits for at most `timeout`, until a poll may find a reply or there may be room.
    pub fn wait(&mut self, timeout: Duration) -> Result<(), Cause> {
        if let State::Connecting(connecting) = &self.state {
            let runtime = self.qp.pd().device().runtime();
            runtime.wait(&[connecting.as_fd()], runtime.deadline(timeout));
        } else if self.replies.is_empty() {
            match self.cq.wait(timeout) {
                Ok(completion) => self.complete(completion)?,
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// After a poll has found nothing, gives a descriptor that is readable when another may.
    pub fn arm(&mut self) -> BorrowedFd<'_> {
        match &self.state {
            State::Connecting(connecting) => connecting.as_fd(),
            State::Connected(..) => {
                self.cq.arm();
                self.cq.as_fd()
            }
        }
    }

    /// Disconnects, and waits up to `timeout` for the server to know.
    ///
    /// Returns the XID and the data buffer of each call whose reply has not been polled.
    pub fn close(self, timeout: Duration) -> Vec<(u32, Buffer)> {
        let Self { state, qp, mut cq, calls, replies, .. } = self;
        match state {
            State::Connected(connection, _) if !timeout.is_zero() => _ = connection.close(timeout),
            state => drop(state),
        }
        drop(qp);
        let mut buffers =
            Vec::from_iter(replies.into_iter().filter_map(|it| Some((it.xid, it.data?))));
        while let Some(completion) = cq.poll() {
            if let (Operation::Invalidate, (xid, DATA)) =
                (completion.operation(), untag(completion.tag()))
            {
                buffers.extend(completion.into_buffer().map(|buffer| (xid, buffer)));
            }
        }
        for Call { xid, memory: [_, data, _], .. } in calls {
            match data {
                Memory::Exposed(exposed) => buffers.push((xid, exposed.revoke())),
                Memory::Ours(buffer) => buffers.push((xid, buffer)),
                Memory::Absent => {}
            }
        }
        buffers
    }

    fn take_spare(&mut self) -> Result<Buffer, Cause> {
        Ok(self.spare.pop().map_or_else(|| self.qp.pd().buffer(Self::MAX_MESSAGE), Ok)?)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Cause> {
        let status = completion.check().map_err(|error| match &self.state {
            State::Connected(connection, _) => connection.ended().map_or(error.into(), Cause::from),
            State::Connecting(_) => error.into(),
        });
        match completion.operation() {
            Operation::Invalidate => {
                let (xid, role) = untag(completion.tag());
                let index = self.index_of(xid)?;
                let call = &mut self.calls[index];
                call.memory[role] = completion.into_buffer().map_or(Memory::Absent, Memory::Ours);
                call.invalidating -= 1;
                status?;
                self.finish_if_closed(index);
                Ok(())
            }
            Operation::Receive | Operation::ReceiveWrite => {
                status.and_then(|()| self.receive(completion))
            }
            Operation::Write => {
                self.is_probing = false;
                status
            }
            _ => status,
        }
    }

    fn receive(&mut self, mut completion: Completion) -> Result<(), Cause> {
        let received = self.requester.receive(completion.bytes())?;
        let index = self.index_of(received.xid)?;
        let call = &mut self.calls[index];
        call.written = received.written;
        match received.body {
            Body::Inline(message) => call.message = Ok(message.to_vec()),
            Body::InChunk(len) => call.in_chunk = len,
            Body::Refused(refusal) => call.message = Err(Cause::Refused(refusal)),
        }
        for (role, memory) in call.memory.iter_mut().enumerate() {
            let Memory::Exposed(exposed) = std::mem::replace(memory, Memory::Absent) else {
                continue;
            };
            match exposed.reclaim(&mut completion) {
                Ok(buffer) => *memory = Memory::Ours(buffer),
                Err(exposed) => {
                    if let Err(rejected) = self.qp.post_invalidate(exposed, tag(call.xid, role)) {
                        let (error, exposed) = rejected.into_parts();
                        *memory = Memory::Exposed(exposed);
                        return Err(error.into());
                    }
                    call.invalidating += 1;
                }
            }
        }
        require(completion.invalidated().is_none(), "it invalidates the key of another call")?;
        if let Some(buffer) = completion.into_buffer() {
            self.qp.post_receive(buffer, 0).map_err(ferrib_verbs::Error::from)?;
        }
        self.finish_if_closed(index);
        Ok(())
    }

    fn index_of(&self, xid: u32) -> Result<usize, Cause> {
        let index = self.calls.iter().position(|call| call.xid == xid);
        index.ok_or(Cause::Malformed("it answers no pending call"))
    }

    /// Hands out an answered call, once all its keys are dead.
    fn finish_if_closed(&mut self, index: usize) {
        if self.calls[index].invalidating > 0 {
            return;
        }
        let Call { xid, memory, mut message, in_chunk, written, .. } = self.calls.remove(index);
        let [call, data, reply] = memory.map(|mut memory| memory.take_buffer());
        if let Some(bytes) =
            reply.as_ref().filter(|_| in_chunk > 0).and_then(|it| it.get(..in_chunk))
        {
            message = Ok(bytes.to_vec());
        }
        if message.as_ref().is_ok_and(|message| !message.starts_with(&xid.to_be_bytes())) {
            message = Err(Cause::Malformed("its two XIDs differ"));
        }
        self.spare.extend(call.into_iter().chain(reply));
        self.replies.push_back(Reply { xid, message, data, written });
    }
}

impl Memory {
    fn take_buffer(&mut self) -> Option<Buffer> {
        match std::mem::replace(self, Self::Absent) {
            Self::Ours(buffer) => Some(buffer),
            other => {
                *self = other;
                None
            }
        }
    }
}

fn tag(xid: u32, role: usize) -> u64 {
    (role as u64) << 32 | u64::from(xid)
}

fn untag(tag: u64) -> (u32, usize) {
    (tag as u32, (tag >> 32) as usize)
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transport({} calls on QP {})", self.calls.len(), self.qp.number())
    }
}
