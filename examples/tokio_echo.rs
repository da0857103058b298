//! An echo server on tokio: a task for each connection, and no CPU used while idle.
//!
//! Listeners, pending connections and CQs each have a descriptor, which tokio can wait on.
//!
//! Run it with no arguments, or as `server|client DEVICE IP:PORT`.

mod common;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::process::ExitCode;

use common::{Result, TIMEOUT};
use ferrib::cm::{Connector, Listener, Request};
use ferrib::verbs::{Port, QpKind, SendRequest};
use tokio::net::unix::pipe::Receiver;

const DEPTH: u32 = 16;
const MESSAGE_SIZE: usize = 4096;

fn main() -> ExitCode {
    common::run(std::env::args_os().skip(1), server, client)
}

/// Tokio's view of one of our descriptors. It is never read, so a pipe's type does as well as
/// `AsyncFd`, and needs no `unsafe`.
struct Wakeups(Receiver);

impl Wakeups {
    fn of(source: &impl AsFd) -> Result<Self> {
        Ok(Self(Receiver::from_owned_fd_unchecked(source.as_fd().try_clone_to_owned()?)?))
    }

    /// Calls `poll` now and after each wake-up, until it has something.
    async fn until<T>(&self, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            if let Some(found) = poll()? {
                return Ok(found);
            }
            self.0.readable().await?;
            // Makes tokio forget this wake-up.
            _ = self.0.try_io(|| Err::<(), _>(ErrorKind::WouldBlock.into()));
        }
    }
}

fn server(port: &Port, listener: &Listener) -> Result {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let requests = Wakeups::of(listener)?;
        loop {
            let request = requests.until(|| Ok(listener.poll()?)).await?;
            let port = port.clone();
            let peer = *request.peer();
            tokio::spawn(async move {
                if let Err(error) = echo(&port, request).await {
                    eprintln!("{peer}: {error}");
                }
            });
        }
    })
}

async fn echo(port: &Port, request: Request) -> Result {
    let pd = port.device().create_pd()?;
    let mut cq = port.device().create_cq(2 * DEPTH)?;
    let mut qp = pd.queue_pair(QpKind::Reliable).depth(DEPTH, DEPTH).build(port, &cq)?;
    let pool = pd.pool(MESSAGE_SIZE, DEPTH as usize)?;
    while let Some(buffer) = pool.take() {
        qp.post_receive(buffer, 0)?;
    }
    let mut accepting = request.start(&qp)?;
    let connection = Wakeups::of(&accepting)?.until(|| Ok(accepting.poll()?)).await?;

    let completions = Wakeups::of(&cq)?;
    loop {
        let poll = || {
            let found = cq.poll();
            if found.is_none() {
                port.device().check()?;
                cq.arm();
            }
            Ok(found)
        };
        let completion = completions.until(poll).await?;
        if !connection.is_connected() {
            return Ok(());
        }
        let received = completion.is_receive();
        let mut buffer = completion.into_result()?.into_buffer().ok_or("no buffer came back")?;
        if received {
            qp.post_send(SendRequest::send(buffer))?;
        } else {
            buffer.reset();
            qp.post_receive(buffer, 0)?;
        }
        // A busy connection must not keep the other tasks waiting.
        tokio::task::coop::consume_budget().await;
    }
}

/// An ordinary blocking client, which talks on three connections in turn.
fn client(port: &Port, address: SocketAddr) -> Result {
    let open = || Connector::new(port, address).open(DEPTH, MESSAGE_SIZE);
    let mut servers = [open()?, open()?, open()?];
    for word in ["alpha", "bravo", "charlie"] {
        for (number, server) in servers.iter_mut().enumerate() {
            let message = format!("{word} on connection {number}");
            server.qp.post_send(SendRequest::send_inline(message.as_bytes()).unsignalled())?;
            if server.cq.wait(TIMEOUT)?.into_result()?.bytes() != message.as_bytes() {
                return Err(format!("{message} came back changed").into());
            }
            println!("echoed: {message}");
        }
    }
    for server in servers {
        server.connection.close(TIMEOUT);
    }
    Ok(())
}

#[test]
fn runs() -> Result {
    common::both(server, client)
}
