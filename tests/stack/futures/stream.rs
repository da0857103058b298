//! A connection as a stream of bytes.

use std::io::ErrorKind;
use std::time::Duration;

use ferrib::cm::Stream;
use ferrib::sim::{Fabric, Faults, LinkLayer};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{RemoteBuffer, SendRequest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Scene, cancel_after, every_way, executor, run};
use crate::rig::{Rig, noise};

/// Writes `len` bytes of noise in pieces of every size, while it reads as many in other pieces.
pub async fn exchange(stream: Stream, len: usize, [ours, theirs]: [u64; 2]) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let piece = |random: &mut fastrand::Rng| 1 + (random.usize(..200_000) >> random.u8(..16));
    let write = async {
        let (data, mut random) = (noise(len, ours), fastrand::Rng::with_seed(ours));
        let mut rest = &data[..];
        while !rest.is_empty() {
            let now;
            (now, rest) = rest.split_at(piece(&mut random).min(rest.len()));
            writer.write_all(now).await.unwrap();
        }
        writer.shutdown().await.unwrap();
    };
    let read = async {
        let (mut data, mut random) = (Vec::new(), fastrand::Rng::with_seed(ours + 9));
        let mut buffer = vec![0; 200_000];
        while let len @ 1.. = reader.read(&mut buffer[..piece(&mut random)]).await.unwrap() {
            data.extend_from_slice(&buffer[..len]);
        }
        assert!(data == noise(len, theirs));
    };
    tokio::join!(write, read);
}

async fn exchange_both_ways(rig: &Rig, len: usize) {
    let (client, server) = Scene::new(rig).streams().await;
    let server = tokio::spawn(exchange(server, len, [2, 1]));
    exchange(client, len, [1, 2]).await;
    server.await.unwrap();
}

#[test]
fn bytes_arrive_in_order_both_ways() {
    every_way(async |rig| exchange_both_ways(rig, 1_000_003).await);
}

#[test]
fn small_streams_work_on_roce_too() {
    let rig =
        Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).layer(LinkLayer::Ethernet));
    run(&rig, async |rig| exchange_both_ways(rig, 20_000).await);
}

#[test]
fn both_sides_can_write_many_small_pieces_and_shut_down_before_either_reads() {
    run(&Rig::new(), async |rig| {
        let (client, server) = Scene::new(rig).streams().await;
        let (mut streams, data) = ([client, server], noise(192 << 10, 1));
        for stream in &mut streams {
            for piece in data.chunks(100) {
                stream.write_all(piece).await.unwrap();
            }
            stream.shutdown().await.unwrap();
            assert_eq!(stream.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        }
        for stream in &mut streams {
            let mut read = Vec::new();
            stream.read_to_end(&mut read).await.unwrap();
            assert!(read == data);
        }
    });
}

#[test]
fn a_reader_that_waits_holds_the_writer_back_and_dropped_calls_lose_nothing() {
    run(&Rig::new(), async |rig| {
        let (mut client, mut server) = Scene::new(rig).streams().await;
        assert!(cancel_after(3, server.read(&mut [0])).await.is_none());
        let (data, mut written) = (noise(300_000, 1), 0);
        while let Ok(len) = timeout(Duration::from_secs(5), client.write(&data[written..])).await {
            written += len.unwrap();
        }
        assert_eq!(written, 256 << 10);
        let mut read = vec![0; data.len()];
        tokio::try_join!(client.write_all(&data[written..]), server.read_exact(&mut read)).unwrap();
        assert!(read == data);
    });
}

#[test]
fn a_dropped_stream_delivers_what_was_written_on_a_lossy_fabric() {
    for seed in 0..4 {
        run(&Rig::seeded(seed), async |rig| {
            let (mut client, mut server) = Scene::new(rig).streams().await;
            rig.testbed.fabric().set_faults(Faults::default().loss(0.1)).unwrap();
            for byte in 0..100 {
                client.write_all(&[byte; 100]).await.unwrap();
            }
            drop(client);
            let mut read = Vec::new();
            server.read_to_end(&mut read).await.unwrap();
            assert!(read.into_iter().eq((0..100).flat_map(|byte| [byte; 100])));
        });
    }
}

#[test]
fn what_was_written_is_delivered_when_the_executor_shuts_down_at_once() {
    let rig = Rig::threaded().late();
    let scene = Scene::new(&rig);
    let read = std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            run(&rig, async |_| {
                let request = scene.listener.wait_async().await.unwrap();
                let mut read = Vec::new();
                request.open_stream().await.unwrap().read_to_end(&mut read).await.map(|_| read)
            })
        });
        let executor = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        executor.block_on(async {
            let mut client = scene.connector.open_stream().await.unwrap();
            for byte in 0..100 {
                client.write_all(&[byte]).await.unwrap();
            }
        });
        drop(executor);
        server.join().unwrap()
    });
    assert!(read.unwrap().into_iter().eq(0..100));
}

#[test]
fn streams_to_a_dead_peer_share_their_wait_when_the_executor_shuts_down() {
    let rig = Rig::new();
    let (scene, executor) = (Scene::new(&rig), executor(&rig));
    let servers = executor.block_on(async {
        let mut pairs = Vec::new();
        for _ in 0..5 {
            pairs.push(scene.streams().await);
        }
        rig.testbed.fabric().drop_packets(|_| true);
        Vec::from_iter(pairs.into_iter().map(|(_client, server)| server))
    });
    let start = rig.runtime().now();
    drop((executor, servers));
    assert_eq!((rig.runtime().now() - start).as_secs(), 2);
}

#[test]
fn a_stream_that_outlives_its_executor_says_so() {
    let rig = Rig::new();
    let (mut client, _server) = run(&rig, async |rig| Scene::new(rig).streams().await);
    let error = executor(&rig).block_on(client.read(&mut [0])).unwrap_err();
    assert!(error.to_string().contains("has shut down"), "{error}");
}

#[test]
fn writing_to_a_peer_that_has_left_fails() {
    every_way(async |rig| {
        let (mut client, server) = Scene::new(rig).streams().await;
        drop(server);
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        let error = client.write_all(&[0; 300_000]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
    });
}

#[test]
fn a_dead_peer_and_a_dead_device_are_errors_and_never_the_end_of_the_bytes() {
    run(&Rig::new(), async |rig| {
        let (scene, fail) = Scene::with_frail_client(rig);
        let (mut client, mut server) = scene.streams().await;
        client.write_all(b"ab").await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), b'a');
        fail();
        assert_eq!(client.read_u8().await.unwrap_err().kind(), ErrorKind::NetworkDown);
        assert_eq!(client.write(b"c").await.unwrap_err().kind(), ErrorKind::NetworkDown);
        drop(client);

        server.write_all(b"x").await.unwrap();
        let error = server.shutdown().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        assert!(error.to_string().contains("the stream to 192.0.2.2:"), "{error}");
        assert_eq!(server.read_u8().await.unwrap(), b'b');
        assert_eq!(server.read_u8().await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn only_a_stream_is_accepted_as_one() {
    run(&Rig::new(), async |rig| {
        let Scene { listener, connector, .. } = &Scene::new(rig);
        let accept = async { listener.wait_async().await?.open_stream().await };
        let (client, server) = tokio::join!(connector.open_async(1, 1), accept);
        assert!(client.unwrap_err().rejection().is_some());
        assert!(server.unwrap_err().to_string().contains("has not called open_stream"));

        let accept = async { listener.wait_async().await?.open_async(1, 1).await };
        let (client, _server) = tokio::join!(connector.open_stream(), accept);
        assert!(client.unwrap_err().to_string().contains("has not called open_stream"));

        let error = connector.clone().private_data(b"v2").open_stream().await.unwrap_err();
        assert!(error.to_string().contains("private data"), "{error}");
    });
}

#[test]
fn a_peer_that_breaks_off_or_breaks_the_rules_is_an_error() {
    type Misdeed = fn(RemoteBuffer) -> SendRequest<'static>;
    let cases: [(Misdeed, ErrorKind); 3] = [
        (|ring| SendRequest::write_inline(b"", ring).immediate(0), ErrorKind::ConnectionReset),
        (|ring| SendRequest::write_inline(b"", ring).immediate(1), ErrorKind::InvalidData),
        (|_| SendRequest::send_inline(b"x").immediate(0), ErrorKind::InvalidData),
    ];
    run(&Rig::new(), async |rig| {
        let Scene { listener, connector, .. } = Scene::new(rig);
        let hello = [&b"ferrib stream 1\0"[..], &RemoteBuffer::new(0, 0, 1 << 18).to_bytes()];
        let connector = connector.private_data(&hello.concat());
        for (misdeed, kind) in cases {
            let accept = async { listener.wait_async().await?.open_stream().await };
            let (peer, mut stream) = tokio::try_join!(connector.open_async(1, 1), accept).unwrap();
            let ring = RemoteBuffer::from_bytes(&peer.connection.private_data()[16..]).unwrap();
            drop(peer.qp.execute(misdeed(ring)).await);
            drop(peer);
            assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), kind);
        }
    });
}
