//! The CM and RC: connections by IP address come and go, and each has its messages echoed.

use std::collections::VecDeque;
use std::net::SocketAddr;

use fastrand::Rng;
use ferrib::cm::{Connecting, Connection, Connector, Listener};
use ferrib::verbs::*;
use ferrib::wire::Qpn;
use tokio::runtime::Handle;

use super::directory::SERVER_ADDRESS;
use super::{Outcome, SERVER, Sabotage, Workload, network};
use crate::rig::noise;

const PORT: u16 = 7471;
const CALLERS: usize = 3;
const DEPTH: usize = 4;
/// Over one packet.
const LARGEST: usize = 5000;

/// One end of a connection.
struct Socket {
    connecting: Option<Connecting>,
    connection: Option<Connection>,
    qp: QueuePair,
    cq: CompletionQueue,
    buffers: BufferPool,
    /// The seeds and sizes of the messages whose echoes are due, oldest first.
    awaited: VecDeque<(u64, usize)>,
    has_sent_last: bool,
}

impl Socket {
    fn new(
        port: &Port,
        start: impl FnOnce(&QueuePair) -> ferrib::cm::Result<Connecting>,
    ) -> Outcome<Self> {
        let (pd, cq) = (port.device().create_pd()?, port.device().create_cq(64)?);
        let mut qp = pd.queue_pair(QpKind::Reliable).depth(16, 16).build(port, &cq)?;
        let buffers = pd.pool(LARGEST, 2 * DEPTH)?;
        for _ in 0..DEPTH {
            qp.post_receive(buffers.take().unwrap(), 0)?;
        }
        let connecting = Some(start(&qp)?);
        let awaited = VecDeque::new();
        Ok(Self { connecting, connection: None, qp, cq, buffers, awaited, has_sent_last: false })
    }

    /// Hands each message to `receive`, and says whether the socket is of any more use.
    fn poll(&mut self, mut receive: impl FnMut(&mut Self, Buffer)) -> bool {
        match self.connecting.as_mut().map(Connecting::poll) {
            Some(Ok(None)) => return true,
            Some(Ok(connection)) => (self.connecting, self.connection) = (None, connection),
            Some(Err(error)) => return (tracing::info!("{error}"), false).1,
            None => {}
        }
        while let Some(completion) = self.cq.poll() {
            let (received, failed) = (completion.is_receive(), completion.status().is_err());
            let buffer = completion.into_buffer().expect("each request has a buffer");
            match (failed, received) {
                (true, _) => self.connection = None,
                (false, true) => receive(self, buffer),
                (false, false) => {}
            }
        }
        if self.connection.as_ref().is_some_and(Connection::is_connected) {
            self.replenish();
            return true;
        }
        // Once the connection has ended, the flush must bring back every buffer.
        assert_eq!(self.buffers.available() + self.qp.outstanding() as usize, 2 * DEPTH);
        self.qp.outstanding() > 0
    }

    fn replenish(&mut self) {
        while self.qp.receive_room() as usize > 16 - DEPTH
            && let Some(buffer) = self.buffers.take()
        {
            self.qp.post_receive(buffer, 0).unwrap();
        }
    }

    fn call(&mut self, random: &mut Rng) {
        self.has_sent_last = false;
        if self.connection.is_some() && self.awaited.len() < DEPTH {
            self.send(random.u64(..), random.usize(..=LARGEST));
        }
    }

    /// Returns whether there was a buffer for it.
    fn send(&mut self, seed: u64, len: usize) -> bool {
        let Some(mut buffer) = self.buffers.take() else { return false };
        buffer.set_contents(&noise(len, seed)).unwrap();
        self.qp.post_send(SendRequest::send(buffer)).unwrap();
        self.awaited.push_back((seed, len));
        true
    }

    /// Hangs up once every echo has come, which must flush all that it has posted.
    ///
    /// It first sends one more message. That fails if the server has died, and otherwise its echo
    /// shows up an earlier one that was lost or repeated.
    fn finish(&mut self) {
        if self.connection.is_some() && !self.has_sent_last {
            self.has_sent_last = self.send(0, LARGEST);
        } else if self.awaited.is_empty() {
            self.connection = None;
        }
    }
}

#[derive(Default)]
pub struct Messages {
    listener: Option<(Port, Listener)>,
    served: Vec<Socket>,
    client: Option<Port>,
    callers: Vec<Socket>,
    successes: u64,
    /// What the server does to the next message that comes.
    sabotage: Option<Sabotage>,
    /// A message whose echo is to follow the next one's on its connection, and that connection.
    held_back: Option<(Buffer, Qpn)>,
}

impl Messages {
    pub fn sabotaged(sabotage: Sabotage) -> Self {
        Self { sabotage: Some(sabotage), ..Self::default() }
    }

    fn serve(&mut self) {
        let Some((port, listener)) = &self.listener else { return };
        while let Some(request) = listener.poll().unwrap() {
            self.served.extend(Socket::new(port, |qp| request.start(qp)).ok());
        }
        let mut echo = |socket: &mut Socket, message: Buffer| {
            let qp = &mut socket.qp;
            match self.sabotage.take() {
                None => {}
                Some(Sabotage::Lose) => return,
                Some(Sabotage::Reorder) => return self.held_back = Some((message, qp.number())),
                Some(Sabotage::Duplicate) => {
                    let mut copy = socket.buffers.take().unwrap();
                    copy.set_contents(&message).unwrap();
                    qp.post_send(SendRequest::send(copy)).unwrap();
                }
            }
            qp.post_send(SendRequest::send(message)).unwrap();
            if let Some((earlier, _)) = self.held_back.take_if(|held| held.1 == qp.number()) {
                qp.post_send(SendRequest::send(earlier)).unwrap();
            }
        };
        self.served.retain_mut(|socket| socket.poll(&mut echo));
    }

    fn act(&mut self, random: &mut Rng) {
        let Some(port) = &self.client else { return };
        match self.callers.get_mut(random.usize(..CALLERS)) {
            None => {
                // ATS finds the first address, and IPoIB's neighbours the second.
                let address =
                    [SERVER_ADDRESS, network::ADDRESSES[SERVER].into()][random.usize(..2)];
                let connector = Connector::new(port, SocketAddr::new(address, PORT));
                let start = |qp: &QueuePair| connector.start(qp);
                self.callers.extend(Socket::new(port, start).ok());
            }
            Some(caller) if random.u8(..8) > 0 => caller.call(random),
            Some(_) if random.bool() => drop(self.callers.pop()),
            Some(_) => drop(self.served.pop()),
        }
    }
}

impl Workload for Messages {
    fn start(&mut self, side: usize, port: &Port, _: &Handle) -> Outcome {
        match side {
            SERVER if self.listener.is_none() => {
                self.listener =
                    Some((port.clone(), Listener::bind_ip(port, ([0, 0, 0, 0], PORT).into())?));
            }
            SERVER => {}
            _ => self.client = Some(port.clone()),
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            SERVER => (self.listener, self.served) = Default::default(),
            _ => (self.client, self.callers) = Default::default(),
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        self.serve();
        let mut check = |socket: &mut Socket, echo: Buffer| {
            let (seed, len) = socket.awaited.pop_front().expect("an echo is repeated");
            assert!(
                echo[..] == noise(len, seed),
                "an echo is damaged, lost, repeated or out of order"
            );
            self.successes += 1;
        };
        self.callers.retain_mut(|caller| caller.poll(&mut check));
        match random {
            Some(random) => self.act(random),
            None => self.callers.iter_mut().for_each(Socket::finish),
        }
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        let open = self.callers.len();
        let attempts = self.served.iter().filter(|it| it.connecting.is_some()).count();
        (open + attempts > 0)
            .then(|| format!("has {open} callers and {attempts} half-open accepts"))
    }
}
