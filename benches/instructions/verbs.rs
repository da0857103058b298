//! The safe API on QPs that are connected to themselves, with 8-byte buffers from a pool.

use std::sync::Arc;
use std::time::Duration;

use ferrib::sim::{Profile, Testbed};
use ferrib::verbs::*;
use ferrib::wire::Psn;
use ferrib_sim::internal::FabricExt;

use crate::relay::Relay;

const DEPTH: u32 = 128;
const ROUNDS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(120);
const SEND: u64 = 1;
const RECEIVE: u64 = 2;
const AMONG_MANY: u64 = 3;
/// How many QPs share a CQ.
const MANY: u32 = 1000;

#[inline(always)]
fn post_send(qp: &mut QueuePair, pool: &BufferPool, tag: u64) -> bool {
    pool.take().is_some_and(|buffer| qp.post_send(SendRequest::send(buffer).tag(tag)).is_ok())
}

/// Whether the request has succeeded. Its buffer returns to the pool.
#[inline(always)]
fn poll(cq: &mut CompletionQueue, tag: u64) -> bool {
    let Some(completion) = cq.poll() else { return false };
    completion.status().is_ok()
        && completion.tag() == tag
        && (tag != RECEIVE || completion.received_len() == 8)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_post_send(qp: &mut QueuePair, pool: &BufferPool) -> bool {
    post_send(qp, pool, SEND)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_send(cq: &mut CompletionQueue) -> bool {
    poll(cq, SEND)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_post_receive(qp: &mut QueuePair, pool: &BufferPool) -> bool {
    pool.take().is_some_and(|buffer| qp.post_receive(buffer, RECEIVE).is_ok())
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_receive(cq: &mut CompletionQueue) -> bool {
    poll(cq, RECEIVE)
}

/// These two have another tag, so that the compiler does not merge them with their twins.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured_post_among_many(qp: &mut QueuePair, pool: &BufferPool) -> bool {
    post_send(qp, pool, AMONG_MANY)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_among_many(cq: &mut CompletionQueue) -> bool {
    poll(cq, AMONG_MANY)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_empty(cq: &mut CompletionQueue) -> bool {
    cq.poll().is_none()
}

pub fn run() -> crate::Result {
    if let Ok(name) = std::env::var("FERRIB_DEVICE") {
        return exercise(&ferrib::open(&name)?, &|| {});
    }
    let testbed = Testbed::new()?;
    let relay =
        Arc::new(Relay::new(testbed.fabric().adapter("counted", Profile::default())?, true)?);
    let device = ferrib::verbs::internal::open(relay.clone(), runtime::Runtime::system())?;
    exercise(&device.port(1)?, &|| relay.forward())
}

fn exercise(port: &Port, ring: &dyn Fn()) -> crate::Result {
    port.wait_active(PATIENCE)?;
    one_qp(port, ring)?;
    many_qps(port, ring)
}

fn connect_to_itself(qp: &QueuePair) -> crate::Result {
    let attributes = qp.control().port().attributes()?;
    let itself =
        Peer::new(Address::new(attributes.lid), qp.number(), Psn::new(0), attributes.active_mtu);
    Ok(qp.control().connect(&itself, &Sending::new(Psn::new(0)))?)
}

/// Waits until what was posted has completed, so that nothing is polled before it is there. This
/// write comes last, and its ACK soon after.
fn settle(qp: &mut QueuePair, ring: &dyn Fn()) -> crate::Result {
    let flag = qp.pd().shared_region(8, Access::REMOTE_WRITE)?;
    qp.post_send(SendRequest::write_inline(&[1; 8], flag.remote()))?;
    ring();
    flag.wait_for_change(0, 0, PATIENCE)?;
    std::thread::sleep(Duration::from_millis(500));
    Ok(())
}

fn one_qp(port: &Port, ring: &dyn Fn()) -> crate::Result {
    let device = port.device();
    let (pd, mut sent, mut received) =
        (device.create_pd()?, device.create_cq(DEPTH + 1)?, device.create_cq(DEPTH)?);
    let builder = pd.queue_pair(QpKind::Reliable).depth(DEPTH + 1, DEPTH).receive_cq(&received);
    let mut qp = builder.build(port, &sent)?;
    connect_to_itself(&qp)?;
    let pool = pd.pool(8, 2 * DEPTH as usize)?;
    assert!(sent.poll().is_none() && received.poll().is_none());

    for _ in 0..ROUNDS {
        for _ in 0..DEPTH {
            assert!(measured_post_receive(&mut qp, &pool));
            assert!(measured_post_send(&mut qp, &pool));
        }
        settle(&mut qp, ring)?;
        assert!((0..DEPTH).all(|_| measured_poll_send(&mut sent)));
        assert!((0..DEPTH).all(|_| measured_poll_receive(&mut received)));
        drop(sent.wait(PATIENCE)?.into_result()?);
        assert!((0..DEPTH).all(|_| measured_poll_empty(&mut sent)));
    }
    Ok(())
}

/// One send on each of many QPs that share a CQ, in random order.
fn many_qps(port: &Port, ring: &dyn Fn()) -> crate::Result {
    let device = port.device();
    let (pd, mut sent, mut received) =
        (device.create_pd()?, device.create_cq(MANY)?, device.create_cq(MANY + 2)?);
    let builder = pd.queue_pair(QpKind::Reliable).depth(1, 1).receive_cq(&received);
    let pool = pd.pool(8, 2 * MANY as usize)?;
    let mut qps = Vec::new();
    for _ in 0..MANY {
        let mut qp = builder.build(port, &sent)?;
        connect_to_itself(&qp)?;
        qp.post_receive(pool.take().ok_or("the pool is empty")?, RECEIVE)?;
        qps.push(qp);
    }
    let mut last = builder.build(port, &received)?;
    connect_to_itself(&last)?;
    assert!(sent.poll().is_none());

    fastrand::Rng::with_seed(1).shuffle(&mut qps);
    for qp in &mut qps {
        assert!(measured_post_among_many(qp, &pool));
        ring();
    }
    settle(&mut last, ring)?;
    // On a busy machine so many ACKs take longer. That of the write comes after them all.
    for _ in 0..=MANY {
        drop(received.wait(PATIENCE)?.into_result()?);
    }
    assert!((0..MANY).all(|_| measured_poll_among_many(&mut sent)));
    Ok(())
}
