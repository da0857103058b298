//! Either side of rdma-core's `ibv_rc_pingpong` and `ibv_uc_pingpong`, with their default options.
//!
//! It shows how to connect without CM: the two sides trade addresses over TCP.
//!
//! ```text
//! ibv_pingpong rc server DEVICE 0.0.0.0:18515       ibv_rc_pingpong -g 1 HOST
//! ibv_pingpong uc client DEVICE HOST:18515          ibv_uc_pingpong -g 1
//! ```

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use ferrib::verbs::*;
use ferrib::wire::{Gid, Lid, Mtu, Psn, Qpn};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 1000;
const SIZE: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(60);
/// `LID:QPN:PSN:GID` in hexadecimal, and a NUL.
const CARD_LEN: usize = 52;
const DONE: &[u8; 5] = b"done\0";

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).map(|arg| arg.display().to_string()).collect();
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let [kind @ ("rc" | "uc"), side @ ("server" | "client"), device, address] = args[..] else {
        eprintln!("expected: rc|uc server|client DEVICE HOST:PORT");
        return ExitCode::from(2);
    };
    let kind = if kind == "rc" { QpKind::Reliable } else { QpKind::Unreliable };
    let outcome = || -> Result {
        let port = ferrib::open(device)?;
        port.wait_active(TIMEOUT)?;
        if side == "client" {
            return Side::new(&port, kind, TcpStream::connect(address)?)?.client();
        }
        let listener = TcpListener::bind(address)?;
        println!("ready {}", listener.local_addr()?);
        Side::new(&port, kind, listener.accept()?.0)?.server()
    };
    outcome().inspect_err(|e| eprintln!("error: {e}")).map_or(ExitCode::FAILURE, |()| 0.into())
}

struct Side {
    qp: QueuePair,
    cq: CompletionQueue,
    buffers: BufferPool,
    socket: TcpStream,
    psn: Psn,
}

impl Side {
    fn new(port: &Port, kind: QpKind, socket: TcpStream) -> Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        let pd = port.device().create_pd()?;
        let cq = port.device().create_cq(4)?;
        let qp = pd.queue_pair(kind).depth(2, 2).build(port, &cq)?;
        let psn = Psn::new(fastrand::u32(..));
        let mut side = Self { qp, cq, buffers: pd.pool(SIZE, 4)?, socket, psn };
        side.post_receive()?;
        Ok(side)
    }

    fn introduce(&mut self) -> Result {
        let port = self.qp.control().port();
        let lid = port.attributes()?.lid.get();
        let gid = u128::from_be_bytes(port.gid(0)?.0);
        let qpn = self.qp.number().get();
        let psn = self.psn.get();
        let card = format!("{lid:04x}:{qpn:06x}:{psn:06x}:{gid:032x}\0");
        Ok(self.socket.write_all(card.as_bytes())?)
    }

    fn connect(&mut self) -> Result {
        let mut card = [0; CARD_LEN];
        self.socket.read_exact(&mut card)?;
        let fields = str::from_utf8(&card)?.trim_end_matches('\0').split(':');
        let fields: Vec<_> =
            fields.filter_map(|text| u128::from_str_radix(text, 16).ok()).collect();
        let [lid, qpn, psn, gid] = fields[..] else {
            return Err("the peer sent no address".into());
        };
        let (lid, gid) = (Lid(lid as u16), Gid(gid.to_be_bytes()));
        let address = self.qp.control().port().address_to(lid, gid, TIMEOUT)?;
        let peer = Peer::new(address, Qpn::new(qpn as u32), Psn::new(psn as u32), Mtu::Bytes1024);
        // The longer timeout lets a peer in an emulator keep up.
        let mut sending = Sending::new(self.psn);
        sending.ack_timeout = 17;
        Ok(self.qp.control().connect(&peer, &sending)?)
    }

    fn post_receive(&mut self) -> Result {
        Ok(self.qp.post_receive(self.buffers.take().ok_or("no buffer is free")?, 0)?)
    }

    /// Sends `message`, if any, and waits for that to end and for the peer's next, if one is due.
    fn round(&mut self, message: Option<Buffer>, is_due: bool) -> Result<Option<Buffer>> {
        let pending = usize::from(message.is_some()) + usize::from(is_due);
        if let Some(message) = message {
            self.qp.post_send(SendRequest::send(message))?;
        }
        let mut received = None;
        for _ in 0..pending {
            let completion = self.cq.wait(TIMEOUT)?.into_result()?;
            if completion.is_receive() {
                received = completion.into_buffer();
                self.post_receive()?;
            }
        }
        Ok(received)
    }

    fn server(mut self) -> Result {
        self.connect()?;
        self.introduce()?;
        self.socket.read_exact(&mut [0; DONE.len()])?;
        (0..=ROUNDS).try_fold(None, |message, round| self.round(message, round < ROUNDS))?;
        println!("echoed {ROUNDS} messages");
        Ok(())
    }

    fn client(mut self) -> Result {
        self.introduce()?;
        self.connect()?;
        self.socket.write_all(DONE)?;
        for round in 0..ROUNDS {
            // A server with `-c` wants the first byte to be zero.
            let bytes: Vec<u8> = (0..SIZE).map(|at| (at * (round + 1) % 251) as u8).collect();
            let mut message = self.buffers.take().ok_or("no buffer is free")?;
            message.set_contents(&bytes)?;
            if self.round(Some(message), true)?.as_deref() != Some(&bytes) {
                return Err(format!("message {round} came back changed").into());
            }
        }
        println!("verified {ROUNDS} echoes");
        Ok(())
    }
}

#[test]
fn runs() -> Result {
    let testbed = ferrib::sim::Testbed::new()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let socket = TcpStream::connect(listener.local_addr()?)?;
    let client = Side::new(&testbed.port("client")?, QpKind::Unreliable, socket)?;
    let server = Side::new(&testbed.port("server")?, QpKind::Unreliable, listener.accept()?.0)?;
    let server = std::thread::spawn(move || server.server());
    client.client()?;
    server.join().expect("the server does not panic")
}
