//! The RDMA side of the scripted server.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrib::cm::{Connecting, Connection, Listener, Request};
use ferrib::verbs::runtime::{Task, Watch};
use ferrib::verbs::*;

use super::files::{Fault, Files, Words, put};

const CREDITS: u32 = 6;

/// What the test and the server share.
#[derive(Default)]
pub struct Shared {
    pub files: Files,
    /// Without it, messages have 1 KiB at most, and the server invalidates no key.
    pub has_private_data: bool,
    pub connections: usize,
    pub most_in_flight: usize,
    /// Has the server use the data chunk of the call before, which has been answered.
    pub reuses_key: bool,
    pub failures: Vec<WorkError>,
}

#[derive(Default)]
struct Call {
    xid: u32,
    message: Vec<u8>,
    reads: VecDeque<RemoteBuffer>,
    last_read: Option<RemoteBuffer>,
    write: Option<RemoteBuffer>,
    reply: Option<RemoteBuffer>,
    key: Option<u32>,
}

struct Link {
    connecting: Connecting,
    connection: Option<Connection>,
    qp: QueuePair,
    cq: CompletionQueue,
    calls: VecDeque<Call>,
    is_reading: bool,
    /// The data chunk of the last call, and whether it was a read chunk.
    last_chunk: Option<(RemoteBuffer, bool)>,
}

pub struct Server {
    port: Port,
    listener: Listener,
    pool: BufferPool,
    pd: ProtectionDomain,
    link: Option<Link>,
    shared: Arc<Mutex<Shared>>,
}

impl Server {
    pub fn new(port: Port, listener: Listener, shared: Arc<Mutex<Shared>>) -> Self {
        let pd = port.device().create_pd().unwrap();
        Self { port, listener, pool: pd.pool(16 << 10, 64).unwrap(), pd, link: None, shared }
    }

    /// It fails once the adapter has gone.
    fn accept(&self, request: Request, has_private_data: bool) -> Option<Link> {
        assert_eq!(request.private_data()[..6], [0xf6, 0xab, 0x0e, 0x18, 1, 1]);
        let cq = self.port.device().create_cq(128).ok()?;
        let mut qp = self.pd.queue_pair(QpKind::Reliable).build(&self.port, &cq).ok()?;
        for _ in 0..2 * CREDITS {
            qp.post_receive(self.pool.take()?, 0).ok()?;
        }
        let data: &[u8] =
            if has_private_data { &[0xf6, 0xab, 0x0e, 0x18, 1, 0, 3, 3] } else { &[] };
        Some(Link {
            connecting: request.reply_data(data).start(&qp).ok()?,
            connection: None,
            qp,
            cq,
            calls: VecDeque::new(),
            is_reading: false,
            last_chunk: None,
        })
    }
}

impl Task for Server {
    fn step(&mut self, _now: Instant) -> Option<Instant> {
        let mut shared = lock(&self.shared);
        while let Ok(Some(request)) = self.listener.poll() {
            self.link = None;
            self.link = self.accept(request, shared.has_private_data);
            shared.connections += 1;
        }
        self.link.take_if(|link| link.serve(&self.pool, &mut shared).is_none());
        None
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.listener.as_fd());
        if let Some(link) = &self.link {
            watch.readable(if link.connection.is_some() {
                link.cq.as_fd()
            } else {
                link.connecting.as_fd()
            });
        }
    }
}

impl Link {
    /// None ends the connection.
    fn serve(&mut self, pool: &BufferPool, shared: &mut Shared) -> Option<()> {
        if self.connection.is_none() {
            self.connection = self.connecting.poll().ok()?;
        }
        if self.connection.is_none() {
            return Some(());
        }
        while let Some(completion) = self.cq.poll() {
            completion.status().map_err(|error| shared.failures.push(error)).ok()?;
            if completion.is_receive() {
                assert!(
                    completion.bytes().len() <= if shared.has_private_data { 4096 } else { 1024 }
                );
                self.calls.push_back(Call::parse(completion.bytes()));
                assert!(self.calls.len() <= CREDITS as usize);
                shared.most_in_flight = shared.most_in_flight.max(self.calls.len());
                self.qp.post_receive(completion.into_buffer()?, 0).ok()?;
            } else if completion.operation() == Operation::Read {
                self.calls[0].message.extend(completion.bytes());
                self.is_reading = false;
            }
        }
        while !self.is_reading
            && let Some(mut call) = self.calls.pop_front()
        {
            if let Some(chunk) = call.reads.pop_front() {
                let mut buffer = pool.take().unwrap();
                buffer.set_len(chunk.len() as usize).unwrap();
                self.qp.post_send(SendRequest::read(buffer, chunk)).ok()?;
                call.last_read = Some(chunk);
                self.calls.push_front(call);
                self.is_reading = true;
            } else {
                self.answer(&call, pool, shared)?;
            }
        }
        self.cq.arm();
        Some(())
    }

    fn answer(&mut self, call: &Call, pool: &BufferPool, shared: &mut Shared) -> Option<()> {
        let outcome = shared.files.serve(&call.message);
        match outcome.fault {
            Some(Fault::Disconnect | Fault::Reboot | Fault::RebootFirst) => return None,
            Some(Fault::Silence) => return Some(()),
            _ => {}
        }
        let filled = |bytes: &[u8]| {
            let mut buffer = pool.take().unwrap();
            buffer.set_contents(bytes).unwrap();
            buffer
        };
        if let Some((stale, is_read)) = self.last_chunk
            && std::mem::take(&mut shared.reuses_key)
        {
            let access = if is_read { SendRequest::read } else { SendRequest::write };
            self.qp.post_send(access(filled(b"late"), stale)).ok()?;
        }
        self.last_chunk = call.write.or(call.last_read).map(|it| (it, call.write.is_none()));
        let mut message = Vec::new();
        put(&mut message, &[call.xid, 1, CREDITS, call.reply.is_some().into(), 0]);
        let mut place = |message: &mut Vec<u8>, chunk: RemoteBuffer, bytes: &[u8]| {
            put(message, &[1, 1, chunk.key(), bytes.len() as u32]);
            message.extend(chunk.address().to_be_bytes());
            self.qp.post_send(SendRequest::write(filled(bytes), chunk)).ok()
        };
        if let Some(chunk) = call.write {
            place(&mut message, chunk, &outcome.read)?;
        }
        put(&mut message, &[0]);
        match call.reply {
            Some(chunk) => place(&mut message, chunk, &outcome.reply)?,
            None => message.extend([0; 4].iter().chain(&outcome.reply)),
        }
        let send = SendRequest::send(filled(&message));
        let key = call.key.filter(|_| shared.has_private_data);
        self.qp.post_send(key.into_iter().fold(send, SendRequest::invalidate)).ok()
    }
}

impl Call {
    fn parse(bytes: &[u8]) -> Self {
        let segment = |words: &mut Words| {
            let (key, len) = (words.word(), words.word());
            RemoteBuffer::new(words.long(), key, len.into())
        };
        let chunk = |words: &mut Words| {
            (words.word() == 1).then(|| {
                assert_eq!(words.word(), 1);
                segment(words)
            })
        };
        let mut words = Words(bytes);
        let [xid, version, _credits, _kind] = [(); 4].map(|()| words.word());
        assert_eq!(version, 1);
        let mut call = Self { xid, ..Self::default() };
        while words.word() == 1 {
            let _position = words.word();
            call.reads.push_back(segment(&mut words));
        }
        call.write = chunk(&mut words);
        assert!(call.write.is_none() || words.word() == 0);
        call.reply = chunk(&mut words);
        call.message = words.0.to_vec();
        call.key = call.write.or(call.reply).or(call.reads.back().copied()).map(|it| it.key());
        call
    }
}
