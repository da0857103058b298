//! `udaddy`: the client finds the server's UD QP by SIDR, and each sends the other datagrams.

use std::net::SocketAddr;
use std::time::Duration;

use ferrib::cm::{Advertisement, Cause, Connector, DatagramService, Listener, UDP_QKEY};
use ferrib::verbs::*;
use ferrib::wire::{QKey, Qpn};

use crate::common::{Result, TIMEOUT};
use crate::{MESSAGE_SIZE, MESSAGES};

/// It serves the listener's address in the UDP port space, and takes no connections.
pub fn server(port: &Port, listener: &Listener) -> Result {
    let mut socket = Socket::new(port)?;
    let address = listener.local_address().ok_or("no IP address")?;
    let _advertisement = Advertisement::bind_ip(&socket.qp, address, &[])?;
    println!("advertising {address}");
    loop {
        let sender = socket.receive_all(Duration::MAX)?;
        socket.send_all(&port.address_of(&sender, TIMEOUT)?, sender.qpn, UDP_QKEY)?;
        println!("exchanged {MESSAGES} datagrams");
    }
}

pub fn client(port: &Port, address: SocketAddr) -> Result {
    let mut socket = Socket::new(port)?;
    let server = locate(&Connector::new(port, address))?;
    socket.send_all(server.address(), server.peer().qpn(), server.qkey())?;
    socket.receive_all(TIMEOUT)?;
    println!("exchanged {MESSAGES} datagrams");
    Ok(())
}

/// Gives a server that was started at the same moment a few seconds to appear.
fn locate(connector: &Connector) -> ferrib::cm::Result<DatagramService> {
    for _ in 0..100 {
        match connector.locate() {
            Err(error) if matches!(error.cause(), Cause::NotOffered { .. }) => {}
            outcome => return outcome,
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    connector.locate()
}

struct Socket {
    qp: QueuePair,
    cq: CompletionQueue,
}

impl Socket {
    fn new(port: &Port) -> Result<Self> {
        let pd = port.device().create_pd()?;
        let cq = port.device().create_cq(4 * MESSAGES)?;
        let builder = pd.queue_pair(QpKind::Datagram).depth(2 * MESSAGES, MESSAGES).qkey(UDP_QKEY);
        let mut qp = builder.max_inline(MESSAGE_SIZE as u32).build(port, &cq)?;
        let pool = pd.pool(DATAGRAM_HEADER_LEN + MESSAGE_SIZE, MESSAGES as usize)?;
        while let Some(buffer) = pool.take() {
            qp.post_receive(buffer, 0)?;
        }
        Ok(Self { qp, cq })
    }

    /// `udaddy` reads the QP to answer from the immediate data.
    fn send_all(&mut self, to: &Address, qpn: Qpn, qkey: QKey) -> Result {
        let handle = self.qp.pd().address_handle(self.qp.control().port(), to)?;
        for _ in 0..MESSAGES {
            let datagram = SendRequest::send_inline(&[0; MESSAGE_SIZE]).to(&handle, qpn, qkey);
            self.qp.post_send(datagram.immediate(self.qp.number().get()).unsignalled())?;
        }
        Ok(())
    }

    fn receive_all(&mut self, timeout: Duration) -> Result<Sender> {
        (1..MESSAGES).try_for_each(|_| self.receive(timeout).map(drop))?;
        self.receive(timeout)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Sender> {
        let datagram = self.cq.wait(timeout)?.into_result()?;
        let sender = datagram.sender().filter(|it| datagram.immediate() == Some(it.qpn.get()));
        let mut buffer = datagram.into_buffer().ok_or("no buffer came back")?;
        buffer.reset();
        self.qp.post_receive(buffer, 0)?;
        Ok(sender.ok_or("that is no udaddy datagram")?)
    }
}
