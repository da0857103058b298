//! Connections, requests and streams under tokio.

mod cancellation;
mod http;
mod requests;
mod stream;
mod virtual_time;

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::Poll;

use ferrib::cm::{AsyncEndpoint, Connector, Listener, Stream};
use ferrib::sim::Profile;
use ferrib::verbs::{Buffer, Port, SendRequest};
use ferrib_sim::internal::{Fault, Monitor, ProfileExt, When};
use tokio::runtime::{Builder, Runtime};

use crate::rig::{PATIENCE, Rig};

const DEPTH: u32 = 4;

/// An executor for `rig`: with a paused clock in virtual time, and otherwise with two threads.
pub fn executor(rig: &Rig) -> Runtime {
    match rig.runtime().is_virtual() {
        true => Builder::new_current_thread().enable_all().start_paused(true).build().unwrap(),
        false => Builder::new_multi_thread().enable_all().worker_threads(2).build().unwrap(),
    }
}

pub fn run<T>(rig: &Rig, test: impl AsyncFnOnce(&Rig) -> T) -> T {
    let limited = async { tokio::time::timeout(10 * PATIENCE, test(rig)).await };
    executor(rig).block_on(limited).expect("the test hangs")
}

pub fn every_way(test: impl AsyncFn(&Rig)) {
    Rig::every_way(|rig| run(rig, &test));
}

/// Polls a future up to `polls` times, and lets everything else run in between.
pub async fn poll_times<F: Future>(mut future: Pin<&mut F>, polls: usize) -> Option<F::Output> {
    for _ in 0..polls {
        let once = std::future::poll_fn(|context| Poll::Ready(future.as_mut().poll(context)));
        if let Poll::Ready(output) = once.await {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}

/// The same, and drops it if that was not enough.
pub async fn cancel_after<F: Future>(polls: usize, future: F) -> Option<F::Output> {
    poll_times(pin!(future), polls).await
}

/// Waits until `holds`, with no future of ferrib's.
pub async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
}

/// A listener, and a way to reach it.
struct Scene {
    listener: Listener,
    connector: Connector,
    client: Port,
    server: Port,
}

impl Scene {
    fn new(rig: &Rig) -> Self {
        Self::between(rig.port("client,ip=192.0.2.2/24"), rig.port("server,ip=192.0.2.1/24"))
    }

    /// The client's adapter fails when the function is called.
    fn with_frail_client(rig: &Rig) -> (Self, impl Fn()) {
        let profile = Profile::default();
        let monitor: Monitor = profile.monitor();
        let client = rig.port_with("client,ip=192.0.2.2/24", profile);
        let scene = Self::between(client, rig.port("server,ip=192.0.2.1/24"));
        (scene, move || monitor.inject(Fault::Vanish, When::Now))
    }

    fn between(client: Port, server: Port) -> Self {
        let address = SocketAddr::from(([192, 0, 2, 1], 7471));
        let listener = Listener::bind_ip(&server, address).unwrap();
        Self { listener, connector: Connector::new(&client, address), client, server }
    }

    /// The client's end, and the server's.
    async fn endpoints(&self) -> (AsyncEndpoint, AsyncEndpoint) {
        let accept = async { self.listener.wait_async().await?.open_async(DEPTH, 64).await };
        tokio::try_join!(self.connector.open_async(DEPTH, 64), accept).unwrap()
    }

    async fn streams(&self) -> (Stream, Stream) {
        let accept = async { self.listener.wait_async().await?.open_stream().await };
        tokio::try_join!(self.connector.open_stream(), accept).unwrap()
    }
}

async fn send(from: &AsyncEndpoint, bytes: &[u8]) {
    drop(from.qp.execute(SendRequest::send_inline(bytes)).await.unwrap());
}

async fn receive(at: &AsyncEndpoint) -> Buffer {
    at.qp.receive().await.unwrap().unwrap().into_buffer().unwrap()
}
