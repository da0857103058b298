//! What is counted: the safe API on a QP that is connected to itself, with 8-byte buffers.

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

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_post_send(qp: &mut QueuePair, buffer: Buffer) -> bool {
    qp.post_send(SendRequest::send(buffer).tag(SEND)).is_ok()
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_post_receive(qp: &mut QueuePair, buffer: Buffer) -> bool {
    qp.post_receive(buffer, RECEIVE).is_ok()
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_send(cq: &mut CompletionQueue) -> Option<Buffer> {
    let completion = cq.poll()?;
    let right = completion.status().is_ok() && completion.tag() == SEND;
    completion.into_buffer().filter(|_| right)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_receive(cq: &mut CompletionQueue) -> Option<Buffer> {
    let completion = cq.poll()?;
    let right = completion.status().is_ok() && completion.tag() == RECEIVE;
    let right = right && completion.received_len() == 8;
    completion.into_buffer().filter(|_| right)
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll_empty(cq: &mut CompletionQueue) -> bool {
    cq.poll().is_none()
}

pub fn run() -> crate::Result {
    if let Ok(name) = std::env::var("FERRIB_DEVICE") {
        return exercise(&ferrib::open(&name)?, || {});
    }
    let testbed = Testbed::new()?;
    let relay =
        Arc::new(Relay::new(testbed.fabric().adapter("counted", Profile::default())?, true)?);
    let device = ferrib::verbs::internal::open(relay.clone(), runtime::Runtime::system())?;
    exercise(&device.port(1)?, || relay.forward())
}

fn exercise(port: &Port, ring: impl Fn()) -> crate::Result {
    let (attributes, device) = (port.wait_active(PATIENCE)?, port.device());
    let (pd, mut sent, mut received) =
        (device.create_pd()?, device.create_cq(DEPTH + 1)?, device.create_cq(DEPTH)?);
    let builder = pd.queue_pair(QpKind::Reliable).depth(DEPTH + 1, DEPTH).receive_cq(&received);
    let mut qp = builder.build(port, &sent)?;
    let itself =
        Peer::new(Address::new(attributes.lid), qp.number(), Psn::new(0), attributes.active_mtu);
    qp.control().connect(&itself, &Sending::new(Psn::new(0)))?;
    let (pool, flag) =
        (pd.pool(8, 2 * DEPTH as usize)?, pd.shared_region(8, Access::REMOTE_WRITE)?);
    let buffer = || pool.take().ok_or("a buffer was not returned");
    assert!(sent.poll().is_none() && received.poll().is_none());

    for round in 0..ROUNDS as u64 {
        for _ in 0..DEPTH {
            assert!(measured_post_receive(&mut qp, buffer()?));
            assert!(measured_post_send(&mut qp, buffer()?));
        }
        // Nothing is polled before it is there: this write comes last, and its ACK soon after.
        qp.post_send(SendRequest::write_inline(&(round + 1).to_ne_bytes(), flag.remote()))?;
        ring();
        flag.wait_for_change(0, round, PATIENCE)?;
        std::thread::sleep(Duration::from_millis(500));
        for _ in 0..DEPTH {
            assert!(measured_poll_send(&mut sent).is_some());
            assert!(measured_poll_receive(&mut received).is_some());
        }
        drop(sent.wait(PATIENCE)?.into_result()?);
        assert!((0..DEPTH).all(|_| measured_poll_empty(&mut sent)));
    }
    Ok(())
}
