//! Tokio's paused clock and the fabric's, as one.

use std::time::Duration;

use ferrib::sim::{Fabric, Faults};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Address, QpKind, SendRequest};
use ferrib::wire::QKey;
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep, timeout};

use super::stream::exchange;
use super::{Scene, executor, receive, run, send};
use crate::rig::{End, PATIENCE, Rig};

async fn packets(seed: u64) -> Vec<(Duration, Vec<u8>)> {
    let fabric = Fabric::builder().runtime(Runtime::virtual_time(seed)).seed(seed).record(true);
    let rig = Rig::on(fabric);
    let scene = Scene::new(&rig);
    let fabric = rig.testbed.fabric();
    fabric.set_faults(Faults::default().loss(0.03).duplicate(0.03).reorder(0.03)).unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for _ in 0..2 {
        let (client, server) = scene.streams().await;
        tasks.spawn(exchange(client, 300_000, [1, 2]));
        tasks.spawn(exchange(server, 300_000, [2, 1]));
    }
    tasks.join_all().await;
    fabric.take_packets().iter().map(|it| (it.time(), it.bytes().to_vec())).collect()
}

#[test]
fn a_seed_replays_every_packet_at_its_time_however_the_clock_was_paused() {
    for starts_paused in [true, false] {
        let [first, again, other] = [3, 3, 4].map(|seed| {
            let mut executor = Builder::new_current_thread();
            executor.enable_all().start_paused(starts_paused).build().unwrap().block_on(async {
                if !starts_paused {
                    std::thread::sleep(Duration::from_micros(fastrand::u64(..999)));
                    tokio::time::pause();
                }
                packets(seed).await
            })
        });
        assert!(first.len() > 300 && first == again, "{} and {}", first.len(), again.len());
        assert!(first != other);
    }
}

#[tokio::test(start_paused = true)]
async fn timers_run_out_while_traffic_never_stops() {
    let rig = Rig::new();
    let (client, server) = Scene::new(&rig).endpoints().await;
    let start = rig.runtime().now();
    let traffic = async {
        for _ in 0..5000 {
            send(&client, b"x").await;
            receive(&server).await;
        }
    };
    assert!(timeout(Duration::from_millis(10), traffic).await.is_err());
    assert!((9..13).contains(&(rig.runtime().now() - start).as_millis()));
}

#[test]
fn one_executor_takes_over_from_another_that_is_idle() {
    let rig = Rig::new();
    let (scene, executors) = (Scene::new(&rig), [executor(&rig), executor(&rig)]);
    for executor in executors.iter().cycle().take(3) {
        executor.block_on(async { timeout(PATIENCE, scene.endpoints()).await.unwrap() });
    }
}

#[tokio::test(start_paused = true)]
async fn the_two_clocks_move_together() {
    let rig = Rig::new();
    let scene = Scene::new(&rig);
    let (client, _server) = scene.endpoints().await;
    let start = rig.runtime().now();
    assert!(timeout(Duration::from_secs(100), client.qp.receive()).await.is_err());
    assert!((99_999..=100_001).contains(&(rig.runtime().now() - start).as_millis()));

    // Sixteen REQs, 1.07 s and up to a quarter more apart.
    rig.testbed.fabric().drop_packets(|packet| packet.get(29) == Some(&7));
    let start = Instant::now();
    assert!(scene.connector.open_async(1, 1).await.unwrap_err().is_timeout());
    assert!((17..22).contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
}

#[test]
fn a_plain_post_wakes_a_future_at_once() {
    for rig in [Rig::new().late(), Rig::new().synchronous()] {
        run(&rig, async |rig| {
            let Scene { client, server, .. } = Scene::new(rig);
            let datagrams = |port| End::new(port, |pd| pd.queue_pair(QpKind::Datagram));
            let (mut a, mut b) = (datagrams(client), datagrams(server));
            b.qp.post_receive(b.pd.buffer(64).unwrap(), 0).unwrap();
            let there = Address::new(b.port.attributes().unwrap().lid);
            let (there, qpn) = (a.pd.address_handle(&a.port, &there).unwrap(), b.qp.number());
            let waiting = tokio::spawn(async move { b.cq.wait_async().await.map(|it| (it, b)) });
            sleep(Duration::from_millis(30_123)).await;

            let start = Instant::now();
            a.qp.post_send(SendRequest::send_inline(b"hi").to(&there, qpn, QKey(0))).unwrap();
            assert_eq!(waiting.await.unwrap().unwrap().0.bytes(), b"hi");
            assert!(start.elapsed() <= Duration::from_millis(2), "{:?}", start.elapsed());
        });
    }
}

#[tokio::test]
async fn a_clock_that_runs_is_refused_with_the_cure() {
    let rig = Rig::new();
    let error = Scene::new(&rig).listener.wait_async().await.unwrap_err();
    assert!(error.to_string().contains("start_paused = true"), "{error}");
}
