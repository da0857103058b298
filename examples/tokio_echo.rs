//! An echo server on tokio: a task for each connection, and no CPU used while idle.
//!
//! Run it with no arguments, or as `server|client DEVICE IP:PORT`.

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;

use common::{Result, TIMEOUT};
use ferrib::cm::{AsyncEndpoint, Connector, Listener, Request};
use ferrib::verbs::{Port, SendRequest};
use tokio::time::timeout;

const DEPTH: u32 = 16;
const MESSAGE_SIZE: usize = 4096;

fn main() -> ExitCode {
    common::run(std::env::args_os().skip(1), server, client)
}

#[tokio::main]
async fn server(_: &Port, listener: &Listener) -> Result {
    loop {
        let request = listener.wait_async().await?;
        let peer = *request.peer();
        tokio::spawn(async move { echo(request).await.inspect_err(|e| eprintln!("{peer}: {e}")) });
    }
}

async fn echo(request: Request) -> Result {
    let client = request.open_async(DEPTH, MESSAGE_SIZE).await?;
    while let Some(message) = client.qp.receive().await? {
        let buffer = message.into_buffer().ok_or("no buffer came back")?;
        // If this send fails, the next receive says why.
        client.qp.reserve().await.post(SendRequest::send(buffer))?;
    }
    Ok(())
}

/// Talks on three connections at once.
#[tokio::main]
async fn client(port: &Port, address: SocketAddr) -> Result {
    let talk = async |word: &str| -> Result {
        let AsyncEndpoint { connection, qp, .. } =
            Connector::new(port, address).open_async(DEPTH, MESSAGE_SIZE).await?;
        drop(qp.execute(SendRequest::send_inline(word.as_bytes())).await?);
        let echo = timeout(TIMEOUT, qp.receive()).await??.ok_or("the server left")?;
        if echo.bytes() != word.as_bytes() {
            return Err(format!("{word} came back changed").into());
        }
        println!("echoed: {word}");
        Ok(connection.close_async().await?)
    };
    tokio::try_join!(talk("alpha"), talk("bravo"), talk("charlie")).map(drop)
}

#[test]
fn runs() -> Result {
    common::both(server, client)
}
