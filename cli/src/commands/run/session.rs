//! One port that a program has opened: its agents, and the MADs in both directions.

#[cfg(test)]
mod fuzz;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use ferrib::mad::internal::{
    AddressExt, Context, Global, MadPortExt, MessageExt, PendingExt, Registration,
};
use ferrib::mad::{Address, Claim, MadPort, Message, Received, Retry};
use ferrib::verbs::runtime::Signal;
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib::wire::{Gid, Lid, QKey, Qpn};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::common::{Result, resources};

const MAX_AGENTS: u32 = 32;
/// How many messages wait for a program that does not read them.
const BACKLOG: usize = 16_384;
const MAX_MESSAGE: usize = 64 << 20;
/// A request that times out is returned to the program cut to this length, as in Linux.
const COMMON_HEADER: usize = 24;

/// libibumad's `ib_user_mad_t`. Its length counts itself too.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
struct Header {
    agent: u32,
    status: i32,
    timeout_ms: u32,
    retries: u32,
    length: u32,
    qpn: U32,
    qkey: U32,
    lid: U16,
    sl: u8,
    path_bits: u8,
    has_grh: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: U32,
    pkey_index: u16,
    reserved: [u8; 6],
}

impl Header {
    fn destination(&self, port: &MadPort) -> Result<Address> {
        let address = Address::from_lid(Lid(self.lid.get())).with_sl(self.sl & 0xf);
        let address = address.with_queue_pair(Qpn::new(self.qpn.get()), QKey(self.qkey.get()));
        let address =
            address.with_path_bits(self.path_bits).with_pkey(port.pkey_at(self.pkey_index)?);
        if self.has_grh == 0 {
            return Ok(address);
        }
        let mut global = Global::to(Gid(self.gid));
        global.sgid = port.port().gid(self.gid_index)?;
        global.hop_limit = self.hop_limit;
        global.traffic_class = self.traffic_class;
        global.flow_label = self.flow_label.get();
        Ok(address.with_global(global))
    }

    fn from_source(source: &Address, pkey_index: u16) -> Self {
        let mut header = Self { sl: source.sl(), pkey_index, ..Self::new_zeroed() };
        header.lid = source.lid().get().into();
        header.qpn = source.qpn().get().into();
        header.path_bits = source.path_bits();
        if let Some(global) = source.global() {
            header.has_grh = 1;
            header.gid = global.dgid.0;
            header.hop_limit = global.hop_limit;
            header.traffic_class = global.traffic_class;
            header.flow_label = global.flow_label.into();
        }
        header
    }
}

/// Something for the program to read.
enum Delivery {
    Message { agent: u32, source: Address, message: Vec<u8> },
    Unanswered { header: Header, request: Vec<u8> },
}

/// Boxed, since the channel reserves all of its room at once.
type Deliveries = SyncSender<Box<Delivery>>;

impl Delivery {
    fn received(agent: u32, received: &Received, transaction_id: u64) -> Self {
        let message = received.message().clone().with_transaction_id(transaction_id).to_vec();
        Self::Message { agent, source: *received.source(), message }
    }

    fn into_bytes(self, port: &MadPort) -> Vec<u8> {
        let (header, body) = match self {
            Self::Unanswered { header, request } => {
                (Header { status: libc::ETIMEDOUT, ..header }, request)
            }
            Self::Message { agent, source, message } => {
                let pkey_index = port.pkey_index(source.pkey()).unwrap_or(0);
                (Header { agent, ..Header::from_source(&source, pkey_index) }, message)
            }
        };
        let length = (size_of::<Header>() + body.len()) as u32;
        [Header { length, ..header }.as_bytes(), &body].concat()
    }
}

pub struct Session {
    port: MadPort,
    stream: UnixStream,
    deliveries: Deliveries,
    /// An agent that only sends requests has no registration.
    agents: BTreeMap<u32, Option<Registration>>,
    reader: Option<JoinHandle<()>>,
    is_open: Arc<AtomicBool>,
}

impl Session {
    /// Raises `closed` when the program closes the port. Each request to the SA sets `is_sa_silent`
    /// to whether it went unanswered.
    pub fn start(
        port: &MadPort,
        stream: &UnixStream,
        closed: Arc<Signal>,
        is_sa_silent: Arc<AtomicBool>,
    ) -> Result<Self> {
        let (deliveries, outbox) = sync_channel::<Box<Delivery>>(BACKLOG);
        let writer_port = port.clone();
        let mut output = stream.try_clone()?;
        resources::spawn("umad-write", move || {
            outbox.iter().try_for_each(|it| output.write_all(&it.into_bytes(&writer_port)))
        })?;

        let is_open = Arc::new(AtomicBool::new(true));
        let still_open = is_open.clone();
        let reader_port = port.clone();
        let replies = deliveries.clone();
        let mut input = stream.try_clone()?;
        let reader = resources::spawn("umad-read", move || {
            while let Ok((header, message)) = read_message(&mut input) {
                forward(&reader_port, header, message, &replies, &is_sa_silent);
            }
            still_open.store(false, Ordering::Release);
            closed.raise();
        })?;
        Ok(Self {
            port: port.clone(),
            stream: stream.try_clone()?,
            deliveries,
            agents: BTreeMap::new(),
            reader: Some(reader),
            is_open,
        })
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    /// Adds an agent that serves the methods whose bits are set, and returns its number.
    pub fn register(&mut self, class: Class, oui: u32, methods: u128) -> Result<u32> {
        if class.is_smp() {
            self.port.require_infiniband("opening QP0")?;
        }
        let agent = (0..MAX_AGENTS).find(|agent| !self.agents.contains_key(agent));
        let agent = agent.ok_or("the port has too many agents")?;
        let claim = if class.has_oui() { Claim::vendor(class, oui) } else { Claim::class(class) };
        let claim = claim.methods((0..128).filter(|bit| methods >> bit & 1 == 1).map(Method::new));
        let deliveries = self.deliveries.clone();
        let deliver = move |_: &mut Context<'_>, request: Received| {
            _ = deliveries.try_send(
                Delivery::received(agent, &request, request.mad().transaction_id()).into(),
            );
        };
        let registration = (methods != 0).then(|| self.port.serve(claim, deliver)).transpose()?;
        self.agents.insert(agent, registration);
        Ok(agent)
    }

    pub fn unregister(&mut self, agent: u32) -> Result {
        self.agents.remove(&agent).map(drop).ok_or_else(|| "there is no such agent".into())
    }
}

impl Drop for Session {
    /// Waits until the reader has forwarded all that the program has sent.
    fn drop(&mut self) {
        _ = self.stream.shutdown(Shutdown::Both);
        _ = self.reader.take().map(JoinHandle::join);
    }
}

fn read_message(input: &mut impl Read) -> io::Result<(Header, Message)> {
    let mut header = Header::new_zeroed();
    input.read_exact(header.as_mut_bytes())?;
    let length = (header.length as usize).checked_sub(size_of::<Header>());
    let length = length.filter(|&len| len <= MAX_MESSAGE).ok_or(io::ErrorKind::InvalidData)?;
    let mut body = resources::zeroed(length).inspect_err(|error| tracing::warn!("{error}"))?;
    input.read_exact(&mut body)?;
    Ok((header, Message::from_bytes(&body)))
}

/// As in Linux, a message with a timeout expects an answer, and comes back if it gets none.
fn forward(
    port: &MadPort,
    header: Header,
    message: Message,
    replies: &Deliveries,
    is_sa_silent: &Arc<AtomicBool>,
) {
    let mad: Mad = *message.mad();
    let to = header.destination(port);
    if header.timeout_ms == 0 || mad.method().is_response() {
        if let Err(error) = to.and_then(|to| Ok(port.send(&to, message)?)) {
            tracing::warn!("{error}");
        }
        return;
    }
    let replies = replies.clone();
    let is_sa_silent = Arc::clone(is_sa_silent);
    let complete = move |outcome: Result<Received>| {
        if mad.class() == Class::SA {
            is_sa_silent.store(outcome.is_err(), Ordering::Relaxed);
        }
        _ = replies.try_send(Box::new(match outcome {
            Ok(response) => Delivery::received(header.agent, &response, mad.transaction_id()),
            Err(error) => {
                tracing::info!("{error}");
                Delivery::Unanswered { header, request: mad.emit()[..COMMON_HEADER].to_vec() }
            }
        }));
    };
    let retry = Retry::every(
        Duration::from_millis(header.timeout_ms.into()),
        header.retries.saturating_add(1),
    );
    match to {
        Ok(to) => port
            .exchange(&to, message, retry)
            .then(move |outcome| complete(outcome.map_err(Into::into))),
        Err(error) => complete(Err(error)),
    }
}
