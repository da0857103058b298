//! Traffic from a port to itself, through each part of the datapath in turn.

use std::os::fd::AsFd;
use std::time::Duration;

use ferrib::verbs::internal;
use ferrib::verbs::*;
use ferrib::wire::mad::{Class, Mad, Method};
use ferrib::wire::packet::LinkLayer;
use ferrib::wire::{Mtu, Psn, QKey, Qpn};

use crate::common::Result;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Many packets at any MTU, and the last of them short.
const MESSAGE_LEN: usize = 70_001;
/// Wireshark misreads a send that is much shorter.
const SHORT: &[u8] = b"ferrib self-test";
const QKEY: QKey = QKey(0x5e1f);

pub struct Test {
    pub name: &'static str,
    /// Whether a device has what it needs.
    pub offered: fn(&DeviceAttributes) -> bool,
    /// No driver that is proven on hardware forces loopback on any transport but RC.
    pub needs_link: bool,
    pub run: fn(&mut Loopback) -> Result,
}

impl Test {
    const fn new(name: &'static str, run: fn(&mut Loopback) -> Result) -> Self {
        Self { name, offered: |_| true, needs_link: false, run }
    }

    const fn offered(self, offered: fn(&DeviceAttributes) -> bool) -> Self {
        Self { offered, ..self }
    }

    const fn needs_link(self) -> Self {
        Self { needs_link: true, ..self }
    }
}

pub const TESTS: [Test; 11] = [
    Test::new("queues", |it| it.reliable_pair().map(drop)),
    Test::new("send", Loopback::send),
    Test::new("interrupt", Loopback::interrupt),
    Test::new("RDMA write and read", Loopback::write_and_read),
    Test::new("atomics", Loopback::atomics).offered(|it| it.atomics),
    Test::new("key for one transfer", Loopback::short_lived_key).offered(|it| it.fast_registration),
    Test::new("shared receive queue", Loopback::shared_receives)
        .offered(|it| it.max_srq_entries > 0),
    Test::new("unreliable connection", Loopback::unreliable)
        .offered(|it| it.unreliable_connections)
        .needs_link(),
    Test::new("datagram", Loopback::datagram).needs_link(),
    Test::new("QP1", Loopback::qp1).needs_link(),
    Test::new("flush", Loopback::flush),
];

/// What one test works with. Each has its own, so that a failure cannot spoil the next.
pub struct Loopback {
    sends: CompletionQueue,
    receives: CompletionQueue,
    pd: ProtectionDomain,
    port: Port,
    /// The port's own address. Without one, connections force loopback.
    address: Option<Address>,
}

fn expect(holds: bool, complaint: &str) -> Result {
    if holds { Ok(()) } else { Err(complaint.into()) }
}

fn expect_bytes(found: &[u8], expected: &[u8]) -> Result {
    let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
    let len = found.len();
    let expected_len = expected.len();
    expect(len == expected_len, &format!("{len} bytes arrived instead of {expected_len}"))?;
    wrong.map_or(Ok(()), |at| Err(format!("byte {at} arrived changed").into()))
}

/// Bytes that do not repeat with any page or packet size.
fn pattern(seed: u8) -> Vec<u8> {
    (0..MESSAGE_LEN).map(|at| (at % 251) as u8 ^ seed).collect()
}

pub fn own_address(port: &Port) -> Result<Address> {
    let attributes = port.attributes()?;
    let gid = port.gid(0)?;
    Ok(match attributes.link_layer {
        LinkLayer::Ethernet => port.resolve(gid.to_ip(), TIMEOUT)?,
        _ if attributes.grh_required => {
            Address::new(attributes.lid).with_global(GlobalRoute::new(gid))
        }
        _ => Address::new(attributes.lid),
    })
}

fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    Ok(cq.wait(TIMEOUT)?.into_result()?)
}

impl Loopback {
    pub fn new(port: &Port, address: Option<Address>) -> Result<Self> {
        let device = port.device();
        Ok(Self {
            sends: device.create_cq(255)?,
            receives: device.create_cq(255)?,
            pd: device.create_pd()?,
            port: port.clone(),
            address,
        })
    }

    fn builder(&self, kind: QpKind) -> QueuePairBuilder {
        self.pd.queue_pair(kind).depth(8, 8).access(Access::all()).receive_cq(&self.receives)
    }

    fn connected_pair(&self, builder: &QueuePairBuilder) -> Result<[QueuePair; 2]> {
        let pair =
            [builder.build(&self.port, &self.sends)?, builder.build(&self.port, &self.sends)?];
        // Soon before the wrap.
        let psn = Psn::new(0xff_fff8);
        let mtu = match self.address {
            Some(_) => self.port.attributes()?.active_mtu,
            // What Linux's software steering uses with forced loopback.
            None => Mtu::Bytes1024,
        };
        for (ours, theirs) in [(&pair[0], &pair[1]), (&pair[1], &pair[0])] {
            let mut peer = Peer::new(self.address.unwrap_or_default(), theirs.number(), psn, mtu);
            peer.forced_loopback = self.address.is_none();
            ours.control().connect(&peer, &Sending::new(psn))?;
        }
        Ok(pair)
    }

    fn reliable_pair(&self) -> Result<[QueuePair; 2]> {
        self.connected_pair(&self.builder(QpKind::Reliable))
    }

    fn buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(bytes.len())?;
        buffer.set_contents(bytes)?;
        Ok(buffer)
    }

    fn run(&mut self, qp: &mut QueuePair, request: SendRequest<'_>) -> Result<Completion> {
        qp.post_send(request)?;
        next(&mut self.sends)
    }

    /// Waits for a send that was posted, and for its arrival.
    fn expect_message(&mut self, message: &[u8]) -> Result {
        drop(next(&mut self.sends)?);
        expect_bytes(next(&mut self.receives)?.bytes(), message)
    }

    fn send(&mut self) -> Result {
        let [mut near, mut far] = self.reliable_pair()?;
        let message = pattern(1);
        far.post_receive(self.pd.buffer(MESSAGE_LEN)?, 0)?;
        near.post_send(SendRequest::send(self.buffer(&message)?))?;
        self.expect_message(&message)
    }

    fn interrupt(&mut self) -> Result {
        let [mut near, mut far] = self.reliable_pair()?;
        let runtime = self.port.device().runtime().clone();
        far.post_receive(self.pd.buffer(64)?, 0)?;
        self.receives.arm();
        near.post_send(SendRequest::send_inline(SHORT))?;
        let woken = runtime.wait(&[self.receives.as_fd()], runtime.deadline(TIMEOUT));
        self.expect_message(SHORT)?;
        expect(woken, "the message arrived, but no interrupt; is interrupt remapping on?")
    }

    fn write_and_read(&mut self) -> Result {
        let [mut near, _far] = self.reliable_pair()?;
        let region =
            self.pd.shared_region(MESSAGE_LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let message = pattern(2);
        drop(self.run(&mut near, SendRequest::write(self.buffer(&message)?, region.remote()))?);
        let read =
            self.run(&mut near, SendRequest::read(self.pd.buffer(MESSAGE_LEN)?, region.remote()))?;
        let mut written = vec![0; MESSAGE_LEN];
        region.read(0, &mut written)?;
        expect_bytes(&written, &message)?;
        expect_bytes(read.into_buffer().as_deref().unwrap_or_default(), &message)
    }

    fn atomics(&mut self) -> Result {
        let [mut near, _far] = self.reliable_pair()?;
        let word = self.pd.shared_region(8, Access::REMOTE_ATOMIC)?;
        let swapped = self.run(
            &mut near,
            SendRequest::compare_swap(self.pd.buffer(8)?, word.remote(), 0, 0xff),
        )?;
        let added =
            self.run(&mut near, SendRequest::fetch_add(self.pd.buffer(8)?, word.remote(), 1))?;
        let found = (swapped.fetched(), added.fetched(), word.load(0)?);
        expect(found == (Some(0), Some(0xff), 0x100), &format!("wrong values: {found:x?}"))
    }

    fn short_lived_key(&mut self) -> Result {
        let [mut near, _far] = self.reliable_pair()?;
        let keys = self.pd.keys(1)?;
        let message = pattern(3);
        let exposed = near.expose(&keys, self.pd.buffer(MESSAGE_LEN)?, Access::REMOTE_WRITE)?;
        drop(self.run(&mut near, SendRequest::write(self.buffer(&message)?, exposed.remote()))?);
        near.post_invalidate(exposed, 0)?;
        expect_bytes(next(&mut self.sends)?.into_buffer().as_deref().unwrap_or_default(), &message)
    }

    fn shared_receives(&mut self) -> Result {
        let mut shared = self.pd.shared_receive_queue(4, 1)?;
        let sharing = self.builder(QpKind::Reliable).shared_receives(&shared);
        for qp in &mut self.connected_pair(&sharing)? {
            shared.post_receive(self.pd.buffer(64)?, 0)?;
            qp.post_send(SendRequest::send_inline(SHORT))?;
            self.expect_message(SHORT)?;
        }
        Ok(())
    }

    fn unreliable(&mut self) -> Result {
        let [mut near, mut far] = self.connected_pair(&self.builder(QpKind::Unreliable))?;
        let message = pattern(4);
        far.post_receive(self.pd.buffer(MESSAGE_LEN)?, 0)?;
        near.post_send(SendRequest::send(self.buffer(&message)?))?;
        self.expect_message(&message)
    }

    fn datagram(&mut self) -> Result {
        let mut qp = self.builder(QpKind::Datagram).qkey(QKEY).build(&self.port, &self.sends)?;
        let qpn = qp.number();
        qp.post_receive(self.pd.buffer(DATAGRAM_HEADER_LEN + Mad::SIZE)?, 0)?;
        self.send_mad(&mut qp, qpn, QKEY)
    }

    fn qp1(&mut self) -> Result {
        let mut qp1 = self.builder(QpKind::Gsi).build(&self.port, &self.sends)?;
        qp1.post_receive(self.pd.buffer(DATAGRAM_HEADER_LEN + Mad::SIZE)?, 0)?;
        if !self.port.device().attributes().sends_as_qp1 {
            return self.send_mad(&mut qp1, Qpn::GSI, QKey::GSI);
        }
        let sender =
            internal::send_as_qp1(self.builder(QpKind::Datagram)).depth(8, 0).qkey(QKey::GSI);
        self.send_mad(&mut sender.build(&self.port, &self.sends)?, Qpn::GSI, QKey::GSI)
    }

    fn send_mad(&mut self, from: &mut QueuePair, to: Qpn, qkey: QKey) -> Result {
        // A class that the firmware leaves to the host.
        let message = Mad::with_header(Class::CM, Method::SEND, 0).with_data(&pattern(5)).emit();
        let address = self.address.ok_or("a datagram needs an active port")?;
        let handle = self.pd.address_handle(&self.port, &address)?;
        from.post_send(SendRequest::send(self.buffer(&message)?).to(&handle, to, qkey))?;
        self.expect_message(&message)
    }

    fn flush(&mut self) -> Result {
        let [_near, mut far] = self.reliable_pair()?;
        far.post_receive(self.pd.buffer(64)?, 0)?;
        far.control().to_error()?;
        let status = self.receives.wait(TIMEOUT)?.status();
        expect(status == Err(WorkError::Flushed), &format!("the receive ended with {status:?}"))
    }
}
