//! Traffic from a port to itself, through each part of the datapath in turn.

use std::os::fd::AsFd;
use std::time::Duration;

use ferrib::verbs::*;
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib::wire::packet::LinkLayer;
use ferrib::wire::{Psn, QKey, Qpn};

use crate::frame::Result;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Many packets at any MTU, and the last of them short.
const MESSAGE_LEN: usize = 70_001;
/// Wireshark misreads a send that is much shorter.
const SHORT: &[u8] = b"ferrib self-test";
const QKEY: QKey = QKey(0x5e1f);

/// A test's name, whether a device offers what it needs, and the test.
type Test = (&'static str, fn(&DeviceAttributes) -> bool, fn(&mut Loopback) -> Result);

pub const TESTS: [Test; 10] = [
    ("send", |_| true, Loopback::send),
    ("interrupt", |_| true, Loopback::interrupt),
    ("RDMA write and read", |_| true, Loopback::write_and_read),
    ("atomics", |device| device.atomics, Loopback::atomics),
    ("key for one transfer", |device| device.fast_registration, Loopback::short_lived_key),
    ("shared receive queue", |device| device.max_srq_entries > 0, Loopback::shared_receives),
    ("unreliable connection", |device| device.unreliable_connections, Loopback::unreliable),
    ("datagram", |_| true, |it| it.datagram(QpKind::Datagram)),
    ("QP1", |_| true, |it| it.datagram(QpKind::Gsi)),
    ("flush", |_| true, Loopback::flush),
];

/// Two reliable queue pairs of one port, connected to each other.
pub struct Loopback {
    near: QueuePair,
    far: QueuePair,
    sends: CompletionQueue,
    receives: CompletionQueue,
    pd: ProtectionDomain,
    port: Port,
    address: Address,
}

fn expect(holds: bool, complaint: &str) -> Result {
    if holds { Ok(()) } else { Err(complaint.into()) }
}

fn expect_bytes(found: &[u8], expected: &[u8]) -> Result {
    let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
    let (len, expected_len) = (found.len(), expected.len());
    expect(len == expected_len, &format!("{len} bytes arrived instead of {expected_len}"))?;
    wrong.map_or(Ok(()), |at| Err(format!("byte {at} arrived changed").into()))
}

/// Bytes that do not repeat with any page or packet size.
fn pattern(seed: u8) -> Vec<u8> {
    (0..MESSAGE_LEN).map(|at| (at % 251) as u8 ^ seed).collect()
}

fn own_address(port: &Port) -> Result<Address> {
    let (attributes, gid) = (port.attributes()?, port.gid(0)?);
    Ok(match attributes.link_layer {
        LinkLayer::Ethernet => port.resolve(gid.to_ip(), TIMEOUT)?,
        _ if attributes.grh_required => {
            Address::new(attributes.lid).with_global(GlobalRoute::new(gid))
        }
        _ => Address::new(attributes.lid),
    })
}

fn connect(pair: [&QueuePair; 2], address: Address) -> Result {
    // Soon before the wrap.
    let (psn, mtu) = (Psn::new(0xff_fff8), pair[0].control().port().attributes()?.active_mtu);
    for (ours, theirs) in [(pair[0], pair[1]), (pair[1], pair[0])] {
        ours.control()
            .connect(&Peer::new(address, theirs.number(), psn, mtu), &Sending::new(psn))?;
    }
    Ok(())
}

fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    Ok(cq.wait(TIMEOUT)?.into_result()?)
}

fn builder(pd: &ProtectionDomain, kind: QpKind, receives: &CompletionQueue) -> QueuePairBuilder {
    pd.queue_pair(kind).depth(8, 8).access(Access::all()).receive_cq(receives)
}

impl Loopback {
    pub fn new(port: &Port) -> Result<Self> {
        let (device, address) = (port.device(), own_address(port)?);
        let (pd, sends, receives) =
            (device.create_pd()?, device.create_cq(255)?, device.create_cq(255)?);
        let reliable = builder(&pd, QpKind::Reliable, &receives);
        let (near, far) = (reliable.build(port, &sends)?, reliable.build(port, &sends)?);
        connect([&near, &far], address)?;
        Ok(Self { near, far, sends, receives, pd, port: port.clone(), address })
    }

    fn buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(bytes.len())?;
        buffer.set_contents(bytes)?;
        Ok(buffer)
    }

    fn run(&mut self, request: SendRequest<'_>) -> Result<Completion> {
        self.near.post_send(request)?;
        next(&mut self.sends)
    }

    /// Waits for a send that was posted, and for its arrival.
    fn expect_message(&mut self, message: &[u8]) -> Result {
        drop(next(&mut self.sends)?);
        expect_bytes(next(&mut self.receives)?.bytes(), message)
    }

    fn send(&mut self) -> Result {
        let message = pattern(1);
        self.far.post_receive(self.pd.buffer(MESSAGE_LEN)?, 0)?;
        self.near.post_send(SendRequest::send(self.buffer(&message)?))?;
        self.expect_message(&message)
    }

    fn interrupt(&mut self) -> Result {
        let runtime = self.port.device().runtime().clone();
        self.far.post_receive(self.pd.buffer(64)?, 0)?;
        self.receives.arm();
        self.near.post_send(SendRequest::send_inline(SHORT))?;
        let woken = runtime.wait(&[self.receives.as_fd()], runtime.deadline(TIMEOUT));
        self.expect_message(SHORT)?;
        expect(woken, "the message arrived, but no interrupt; is interrupt remapping on?")
    }

    fn write_and_read(&mut self) -> Result {
        let region =
            self.pd.shared_region(MESSAGE_LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let message = pattern(2);
        drop(self.run(SendRequest::write(self.buffer(&message)?, region.remote()))?);
        let read = self.run(SendRequest::read(self.pd.buffer(MESSAGE_LEN)?, region.remote()))?;
        let mut written = vec![0; MESSAGE_LEN];
        region.read(0, &mut written)?;
        expect_bytes(&written, &message)?;
        expect_bytes(read.into_buffer().as_deref().unwrap_or_default(), &message)
    }

    fn atomics(&mut self) -> Result {
        let word = self.pd.shared_region(8, Access::REMOTE_ATOMIC)?;
        let swapped =
            self.run(SendRequest::compare_swap(self.pd.buffer(8)?, word.remote(), 0, 0xff))?;
        let added = self.run(SendRequest::fetch_add(self.pd.buffer(8)?, word.remote(), 1))?;
        let found = (swapped.fetched(), added.fetched(), word.load(0)?);
        expect(found == (Some(0), Some(0xff), 0x100), &format!("wrong values: {found:x?}"))
    }

    fn short_lived_key(&mut self) -> Result {
        let (keys, message) = (self.pd.keys(1)?, pattern(3));
        let exposed =
            self.near.expose(&keys, self.pd.buffer(MESSAGE_LEN)?, Access::REMOTE_WRITE)?;
        drop(self.run(SendRequest::write(self.buffer(&message)?, exposed.remote()))?);
        self.near.post_invalidate(exposed, 0)?;
        expect_bytes(next(&mut self.sends)?.into_buffer().as_deref().unwrap_or_default(), &message)
    }

    fn connected_pair(&self, builder: &QueuePairBuilder) -> Result<[QueuePair; 2]> {
        let pair =
            [builder.build(&self.port, &self.sends)?, builder.build(&self.port, &self.sends)?];
        connect(pair.each_ref(), self.address).map(|()| pair)
    }

    fn shared_receives(&mut self) -> Result {
        let mut shared = self.pd.shared_receive_queue(4, 1)?;
        let sharing = builder(&self.pd, QpKind::Reliable, &self.receives).shared_receives(&shared);
        for qp in &mut self.connected_pair(&sharing)? {
            shared.post_receive(self.pd.buffer(64)?, 0)?;
            qp.post_send(SendRequest::send_inline(SHORT))?;
            self.expect_message(SHORT)?;
        }
        Ok(())
    }

    fn unreliable(&mut self) -> Result {
        let [mut near, mut far] =
            self.connected_pair(&builder(&self.pd, QpKind::Unreliable, &self.receives))?;
        let message = pattern(4);
        far.post_receive(self.pd.buffer(MESSAGE_LEN)?, 0)?;
        near.post_send(SendRequest::send(self.buffer(&message)?))?;
        self.expect_message(&message)
    }

    fn datagram(&mut self, kind: QpKind) -> Result {
        let qkey = if kind == QpKind::Gsi { QKey::GSI } else { QKEY };
        let mut qp =
            builder(&self.pd, kind, &self.receives).qkey(qkey).build(&self.port, &self.sends)?;
        let qpn = if kind == QpKind::Gsi { Qpn::GSI } else { qp.number() };
        // A class that the firmware leaves to the host.
        let message = Mad::with_header(Class::CM, Method::SEND, 0).with_data(&pattern(5)).emit();
        let handle = self.pd.address_handle(&self.port, &self.address)?;
        qp.post_receive(self.pd.buffer(DATAGRAM_HEADER_LEN + message.len())?, 0)?;
        qp.post_send(SendRequest::send(self.buffer(&message)?).to(&handle, qpn, qkey))?;
        self.expect_message(&message)
    }

    fn flush(&mut self) -> Result {
        self.far.post_receive(self.pd.buffer(64)?, 0)?;
        self.far.control().to_error()?;
        let status = self.receives.wait(TIMEOUT)?.status();
        expect(status == Err(WorkError::Flushed), &format!("the receive ended with {status:?}"))
    }
}
