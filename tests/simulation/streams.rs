//! Streams: the server echoes bytes, which may break off but never differ or seem to end early.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use ferrib::cm::{Connector, Listener, Request};
use ferrib::verbs::Port;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::directory::SERVER_ADDRESS;
use super::tasks::Tasks;
use super::{Outcome, SERVER, Sabotage, Workload};
use crate::rig::noise;

const PORT: u16 = 7472;
const CALLERS: usize = 2;
/// Nothing tells a reader that its peer has died.
const PATIENCE: Duration = Duration::from_secs(10);
/// More than a stream's ring holds.
const LONG: usize = 300_000;
const SHORT: usize = 10_000;

/// Says whether all came back before the end of the stream.
async fn call(port: Port, mut random: Rng) -> io::Result<bool> {
    let len = if random.u8(..32) == 0 { LONG } else { random.usize(2..SHORT) };
    let (data, piece) = (noise(len, random.u64(..)), random.usize(len.div_ceil(8)..=len));
    let stream = Connector::new(&port, SocketAddr::new(SERVER_ADDRESS, PORT)).open_stream().await?;
    let (mut reader, mut writer) = tokio::io::split(stream);
    let write = async {
        for piece in data.chunks(piece) {
            writer.write_all(piece).await?;
        }
        writer.shutdown().await
    };
    let read = async {
        let (mut rest, mut buffer) = (&data[..], vec![0; piece]);
        while let len @ 1.. = reader.read(&mut buffer).await? {
            rest = rest.strip_prefix(&buffer[..len]).expect("a stream's bytes differ");
        }
        Ok(rest.is_empty())
    };
    Ok(tokio::try_join!(biased; write, read)?.1)
}

/// It has no timeout, since a stream that is dropped ends in good order.
async fn echo(request: Request, sabotage: Option<Sabotage>) -> io::Result<()> {
    let mut stream = request.open_stream().await?;
    match sabotage {
        Some(Sabotage::Lose) => return stream.read_to_end(&mut Vec::new()).await.map(drop),
        Some(Sabotage::Duplicate | Sabotage::Reorder) => {
            let [first, second] = stream.read_u16().await?.to_be_bytes();
            stream.write_all(&[first, second, first, second]).await?;
        }
        None => {}
    }
    let (mut reader, mut writer) = tokio::io::split(stream);
    tokio::io::copy(&mut reader, &mut writer).await?;
    writer.shutdown().await
}

/// The number of the server's stops before a call, and its outcome.
type Ended = (u64, io::Result<bool>);

#[derive(Default)]
pub struct Streams {
    server: Option<(Listener, Tasks<io::Result<()>>)>,
    client: Option<(Port, Tasks<Ended>)>,
    /// How often the server's program has stopped.
    stops: u64,
    successes: u64,
    /// What the server does to each stream.
    sabotage: Option<Sabotage>,
}

impl Streams {
    pub fn sabotaged(sabotage: Sabotage) -> Self {
        Self { sabotage: Some(sabotage), ..Self::default() }
    }
}

impl Workload for Streams {
    fn start(&mut self, side: usize, port: &Port, executor: &Handle) -> Outcome {
        match side {
            SERVER if self.server.is_none() => {
                let listener = Listener::bind_ip(port, ([0, 0, 0, 0], PORT).into())?;
                self.server = Some((listener, Tasks::on(executor)));
            }
            SERVER => {}
            _ => _ = self.client.get_or_insert_with(|| (port.clone(), Tasks::on(executor))),
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            SERVER => {
                self.server = None;
                self.stops += 1;
            }
            _ => self.client = None,
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        if let Some((listener, echoes)) = &mut self.server {
            while echoes.next_ended().is_some() {}
            while let Some(request) = listener.poll().unwrap() {
                echoes.spawn(echo(request, self.sabotage));
            }
        }
        let Some((port, calls)) = &mut self.client else { return };
        while let Some((stops, outcome)) = calls.next_ended() {
            match outcome {
                Ok(true) => self.successes += 1,
                Ok(false) => assert!(self.stops > stops, "a stream has ended early, with no error"),
                Err(error) => tracing::info!("a stream failed: {error}"),
            }
        }
        if let Some(random) = random
            && calls.running() < CALLERS
            && random.u8(..4) == 0
        {
            let (stops, call) = (self.stops, call(port.clone(), random.fork()));
            calls.spawn(async move {
                (stops, timeout(PATIENCE, call).await.unwrap_or_else(|late| Err(late.into())))
            });
        }
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        let open = self.client.as_ref().map_or(0, |(_, calls)| calls.running());
        (open > 0).then(|| format!("has {open} callers"))
    }
}
