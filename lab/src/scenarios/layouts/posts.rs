//! The requests that Linux is given by `posts.c` and by ib_srp, posted through our verbs.

use ferrib::sim::{Fabric, Profile, Testbed};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{
    Access, Address, Buffer, CompletionQueue, GlobalRoute, Peer, Port, ProtectionDomain, QpKind,
    QueuePair, RemoteBuffer, Result, SendRequest, Sending,
};
use ferrib_sim::internal::ProfileExt;
use ferrib_wire::mad::Rate;
use ferrib_wire::{Gid, Guid, Lid, Mtu, Psn, QKey, Qpn};

use super::wqes::Wqe;

/// The size of the buffer that a key is bound to.
pub const EXPOSED_LEN: usize = 8192;
/// The size of an SRP_CMD with one buffer.
const COMMAND_LEN: usize = 64;

const REMOTE: RemoteBuffer = RemoteBuffer::new(0x1122_3344_5566_7788, 0xa1b2_c3d4, 4096);
const IMMEDIATE: u32 = 0x0bad_cafe;
const PEER_QPN: Qpn = Qpn::new(0x4321);
const QKEY: QKey = QKey(0x1234);

/// The WQEs that a model with this profile gets from us: those of keys, and then those of data.
pub fn wqes(profile: Profile) -> Vec<Wqe> {
    // So that each WQE is seen before its QP is destroyed.
    let profile = profile.late_work(false);
    let monitor = profile.monitor();
    monitor.log_wqes();
    let fabric = Fabric::builder().runtime(Runtime::virtual_time(1)).build().expect("a fabric");
    let testbed = Testbed::on(fabric).expect("a subnet manager");
    let post = |port| {
        let node = Node::new(port)?;
        node.change_keys()?;
        node.move_data()
    };
    testbed.port_with("ours", profile).and_then(post).expect("our requests");
    monitor.take_wqes().into_iter().map(|it| Wqe::new(it.service_type, it.bytes)).collect()
}

struct Node {
    port: Port,
    pd: ProtectionDomain,
    cq: CompletionQueue,
}

impl Node {
    fn new(port: Port) -> Result<Self> {
        Ok(Self { pd: port.device().create_pd()?, cq: port.device().create_cq(1023)?, port })
    }

    /// Nobody has the peer's LID, and with no timeout the QP waits for ever.
    fn queue_pair(&self, kind: QpKind) -> Result<QueuePair> {
        let qp = self.pd.queue_pair(kind).max_pieces(2).build(&self.port, &self.cq)?;
        if kind.is_connected() {
            let mut sending = Sending::new(Psn::new(0));
            sending.ack_timeout = 0;
            let peer = Peer::new(address(), PEER_QPN, Psn::new(0), Mtu::Bytes2048);
            qp.control().connect(&peer, &sending)?;
        }
        Ok(qp)
    }

    /// One SRP command, and then the revocation of a key whose binding has not completed.
    fn change_keys(&self) -> Result<()> {
        let mut qp = self.queue_pair(QpKind::Reliable)?;
        let keys = self.pd.keys(2)?;
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let exposed = qp.expose(&keys, self.pd.buffer(EXPOSED_LEN)?, access)?;
        qp.post_send(SendRequest::send(self.pd.buffer(COMMAND_LEN)?))?;
        qp.post_invalidate(exposed, 0)?;
        qp.expose(&keys, self.pd.buffer(EXPOSED_LEN)?, access)?.revoke();
        Ok(())
    }

    fn move_data(&self) -> Result<()> {
        let bytes = Vec::from_iter(1..=64);
        let one = || self.pd.buffer(100);
        let two = || -> Result<Buffer> { Ok(one()?.chain(self.pd.buffer(200)?)) };
        let word = || self.pd.buffer(8);
        let post = |kind, requests: Vec<SendRequest<'_>>| -> Result<()> {
            let mut qp = self.queue_pair(kind)?;
            requests.into_iter().try_for_each(|request| Ok(qp.post_send(request)?))
        };

        let reliable = vec![
            SendRequest::send(one()?),
            SendRequest::send(two()?),
            SendRequest::send_inline(&[]),
            SendRequest::send_inline(&bytes[..5]),
            SendRequest::send_inline(&bytes),
            SendRequest::send(one()?).unsignalled(),
            SendRequest::send(one()?).fenced(),
            SendRequest::send(one()?).immediate(IMMEDIATE).solicited(),
            SendRequest::send(one()?).invalidate(REMOTE.key()),
            SendRequest::write(one()?, REMOTE),
            SendRequest::write_inline(&bytes[..30], REMOTE),
            SendRequest::write(one()?, REMOTE).immediate(IMMEDIATE),
            SendRequest::read(two()?, REMOTE),
            SendRequest::compare_swap(word()?, REMOTE, 0x0102, 0x0304),
            SendRequest::fetch_add(word()?, REMOTE, 0x0506),
        ];
        post(QpKind::Reliable, reliable)?;

        let unreliable = vec![SendRequest::send(one()?), SendRequest::write(one()?, REMOTE)];
        post(QpKind::Unreliable, unreliable)?;

        let mut route = GlobalRoute::new(Gid::link_local(Guid(7)));
        route.traffic_class = 8;
        route.flow_label = 5;
        let near = self.pd.address_handle(&self.port, &address())?;
        let far = self.pd.address_handle(&self.port, &address().with_global(route))?;
        let datagrams = vec![
            SendRequest::send(one()?).to(&near, PEER_QPN, QKEY),
            SendRequest::send_inline(&bytes[..30]).immediate(IMMEDIATE).to(&far, PEER_QPN, QKEY),
        ];
        post(QpKind::Datagram, datagrams)
    }
}

fn address() -> Address {
    let mut address = Address::new(Lid(0x909)).with_service_level(2);
    address.rate = Some(Rate::at_most(40_000));
    address
}
