//! What a program pays for the library's comforts, on the software fabric: futures and streams
//! beside tokio's loopback TCP, and memory that is registered in place. It fails if a target is missed.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ferrib::cm::{AsyncEndpoint, Connector, Listener, Stream};
use ferrib::sim::Testbed;
use ferrib::verbs::{Access, Port, SendRequest, UserMemory};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PAIRS: usize = 11;
const RUN: Duration = Duration::from_millis(150);
const WRITE_LEN: usize = 64 << 10;
const REGISTERED: usize = 4 << 30;

fn main() -> Result {
    let testbed = Testbed::new()?;
    let ports = [testbed.port("client,ip=192.0.2.2/24")?, testbed.port("server,ip=192.0.2.1/24")?];
    let mut misses = Vec::new();

    let added = registration_overhead(&ports[0])?;
    let share = 100.0 * added as f64 / REGISTERED as f64;
    println!("Registering 4 GiB adds {} KiB of resident memory, or {share:.4}%", added >> 10);
    misses.extend((share >= 1.0).then(|| "resident memory".to_owned()));

    let one = || Builder::new_current_thread().enable_all().build();
    let arrangements = [
        ("one thread", vec![one()?]),
        ("a thread each", vec![one()?, one()?]),
        ("tokio's default runtime", vec![Runtime::new()?]),
    ];
    println!("{:24} {:28} {:>9} {:>9}  ratio (range)", "", "", "ferrib", "TCP");
    for (arrangement, runtimes) in arrangements {
        for test in [Test::Messages, Test::StreamRoundTrip, Test::StreamThroughput] {
            let mut pairs = Vec::new();
            for _ in 0..PAIRS {
                pairs.push([test.ours(&runtimes, &ports)?, test.tcp(&runtimes)?]);
            }
            let [_, ours, _] = spread(pairs.iter().map(|[ours, _]| *ours));
            let [_, tcp, _] = spread(pairs.iter().map(|[_, tcp]| *tcp));
            let [least, ratio, most] = spread(pairs.iter().map(|[ours, tcp]| ours / tcp));
            let name = test.name();
            println!(
                "{arrangement:24} {name:28} {ours:9.2} {tcp:9.2}  {ratio:.2} ({least:.2} to {most:.2})"
            );
            let is_met = if test == Test::StreamThroughput { ratio >= 1.0 } else { ratio < 1.0 };
            misses.extend((!is_met).then(|| format!("{name} on {arrangement}")));
        }
    }
    if misses.is_empty() { Ok(()) } else { Err(format!("missed: {}", misses.join("; ")).into()) }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [values[0], values[values.len() / 2], values[values.len() - 1]]
}

/// By how many bytes the process grows when memory that is resident already is registered.
fn registration_overhead(port: &Port) -> Result<usize> {
    let resident = || -> Result<usize> {
        let rollup = std::fs::read_to_string("/proc/self/smaps_rollup")?;
        let kib = rollup.split_whitespace().skip_while(|word| *word != "Rss:").nth(1);
        Ok(kib.ok_or("smaps_rollup has no Rss")?.parse::<usize>()? << 10)
    };
    let pd = port.device().create_pd()?;
    let mut memory = UserMemory::new(vec![1_u8; REGISTERED]);
    let before = resident()?;
    let _region = pd.shared_region_in(&mut memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    Ok(resident()?.saturating_sub(before))
}

#[derive(Clone, Copy, PartialEq)]
enum Test {
    Messages,
    StreamRoundTrip,
    StreamThroughput,
}

impl Test {
    fn name(self) -> &'static str {
        match self {
            Self::Messages => "8-byte messages, µs a trip",
            Self::StreamRoundTrip => "8 bytes by stream, µs a trip",
            Self::StreamThroughput => "64 KiB writes, GB/s",
        }
    }

    fn ours(self, runtimes: &[Runtime], [client, server]: &[Port; 2]) -> Result<f64> {
        let listener = Listener::bind_ip(server, SocketAddr::from(([192, 0, 2, 1], 0)))?;
        let connector = Connector::new(client, listener.local_address().ok_or("no address")?);
        if self == Self::Messages {
            let server =
                async move { echo(listener.wait_async().await?.open_async(8, 8).await?).await };
            return run(
                runtimes,
                server,
                async move { ping(connector.open_async(8, 8).await?).await },
            );
        }
        let server =
            async move { self.serve(listener.wait_async().await?.open_stream().await?).await };
        run(runtimes, server, async move {
            self.measure::<Stream>(connector.open_stream().await?).await
        })
    }

    fn tcp(self, runtimes: &[Runtime]) -> Result<f64> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let no_delay = |socket: TcpStream| socket.set_nodelay(true).map(|()| socket);
        let server = async move {
            self.serve(no_delay(TcpListener::from_std(listener)?.accept().await?.0)?).await
        };
        run(runtimes, server, async move {
            self.measure(no_delay(TcpStream::connect(address).await?)?).await
        })
    }

    async fn serve(self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result {
        let mut bytes = vec![0; WRITE_LEN];
        while let len @ 1.. = stream.read(&mut bytes).await? {
            if self != Self::StreamThroughput {
                stream.write_all(&bytes[..len]).await?;
            }
        }
        Ok(())
    }

    async fn measure<S: AsyncRead + AsyncWrite + Unpin>(self, mut stream: S) -> Result<f64> {
        let mut bytes = vec![1; WRITE_LEN];
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < RUN {
            if self == Self::StreamThroughput {
                stream.write_all(&bytes).await?;
            } else {
                stream.write_all(&bytes[..8]).await?;
                stream.read_exact(&mut bytes[..8]).await?;
            }
            count += 1.0;
        }
        // The server closes its side once it has read everything.
        stream.shutdown().await?;
        stream.read_to_end(&mut bytes).await?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(match self {
            Self::StreamThroughput => count * WRITE_LEN as f64 / seconds / 1e9,
            _ => seconds * 1e6 / count,
        })
    }
}

async fn echo(client: AsyncEndpoint) -> Result {
    while let Some(message) = client.qp.receive().await? {
        client.qp.reserve().await.post(SendRequest::send_inline(message.bytes()))?;
    }
    Ok(())
}

async fn ping(server: AsyncEndpoint) -> Result<f64> {
    let (start, mut count) = (Instant::now(), 0.0);
    while start.elapsed() < RUN {
        drop(server.qp.execute(SendRequest::send_inline(&[1; 8])).await?);
        drop(server.qp.receive().await?.ok_or("the server left")?);
        count += 1.0;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / count)
}

/// Runs the client as a task of the first runtime, and the server as one of the last.
fn run(
    runtimes: &[Runtime],
    server: impl Future<Output = Result> + Send + 'static,
    client: impl Future<Output = Result<f64>> + Send + 'static,
) -> Result<f64> {
    let (first, last) = (&runtimes[0], &runtimes[runtimes.len() - 1]);
    let (server, client) = (last.spawn(server), first.spawn(client));
    // Whatever a closed connection leaves to do gets its time too.
    let settle = async || tokio::time::sleep(Duration::from_millis(10)).await;
    if runtimes.len() == 1 {
        return first.block_on(async {
            let (served, measured) = tokio::try_join!(server, client)?;
            settle().await;
            served.and(measured)
        });
    }
    std::thread::scope(|scope| {
        let served = scope.spawn(|| last.block_on(async { (server.await, settle().await).0 }));
        let measured = first.block_on(async { (client.await, settle().await).0 })?;
        served.join().expect("the server does not panic")?.and(measured)
    })
}
