//! A peer that sends whatever datagrams it likes, and follows no protocol.

use std::time::Duration;

use ferrib::verbs::{Address, AddressHandle, BufferPool, Port, QpKind, SendRequest};
use ferrib::wire::mad::Mad;
use ferrib::wire::{QKey, Qpn};

use crate::rig::End;

/// Well within the receives that a port keeps posted.
const BURST: usize = 64;
const RECEIVES: usize = 4 * BURST;

pub struct Flooder {
    end: End,
    buffers: BufferPool,
    to: (AddressHandle, Qpn, QKey),
}

impl Flooder {
    pub fn new(port: Port, address: &Address, qpn: Qpn, qkey: QKey) -> Self {
        let depth = RECEIVES as u32;
        let mut end =
            End::new(port, |pd| pd.queue_pair(QpKind::Datagram).depth(depth, depth).qkey(qkey));
        let buffers = end.pd.pool(512, RECEIVES + BURST).unwrap();
        (0..RECEIVES).for_each(|_| end.qp.post_receive(buffers.take().unwrap(), 0).unwrap());
        Self { to: (end.pd.address_handle(&end.port, address).unwrap(), qpn, qkey), end, buffers }
    }

    /// One that sends to QP1.
    pub fn of_mads(port: Port, address: &Address) -> Self {
        Self::new(port, address, Qpn::GSI, QKey::GSI)
    }

    pub fn port(&self) -> &Port {
        &self.end.port
    }

    /// Sends them as fast as they are taken, and gives what comes back meanwhile.
    pub fn send(&mut self, datagrams: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Vec<u8>> {
        let (mut datagrams, mut answers) = (datagrams.into_iter().peekable(), Vec::new());
        while datagrams.peek().is_some() {
            for datagram in datagrams.by_ref().take(BURST) {
                let (mut buffer, (handle, qpn, qkey)) = (self.buffers.take().unwrap(), &self.to);
                buffer.set_contents(datagram.as_ref()).unwrap();
                self.end.qp.post_send(SendRequest::send(buffer).to(handle, *qpn, *qkey)).unwrap();
            }
            while self.collect(Duration::from_micros(500), &mut answers) {}
        }
        // Each answer may cost the peer commands to its adapter, which take time.
        while self.collect(Duration::from_millis(5), &mut answers) {}
        answers
    }

    /// Waits, and says whether anything came.
    fn collect(&mut self, wait: Duration, answers: &mut Vec<Vec<u8>>) -> bool {
        let before = answers.len();
        self.end.port.device().runtime().sleep(wait);
        while let Some(completion) = self.end.cq.poll() {
            let completion = completion.into_result().unwrap();
            if completion.is_receive() {
                answers.push(completion.bytes().to_vec());
                drop(completion);
                self.end.qp.post_receive(self.buffers.take().unwrap(), 0).unwrap();
            }
        }
        answers.len() > before
    }

    pub fn send_mads(&mut self, mads: impl IntoIterator<Item = Mad>) -> Vec<Mad> {
        let answers = self.send(mads.into_iter().map(|mad| mad.emit()));
        answers.iter().map(|bytes| Mad::parse(bytes).unwrap()).collect()
    }
}

/// The address of an InfiniBand port.
pub fn at(port: &Port) -> Address {
    Address::new(port.attributes().unwrap().lid)
}
