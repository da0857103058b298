//! Bare links on a switch, with the test as their adapter and subnet manager.

mod ethernet;
mod fuzz;
mod infiniband;
mod named;

use std::os::fd::AsFd;
use std::time::Duration;

use ferrib_runtime::{Runtime, earliest};

use super::{Destination, Fabric, FabricBuilder, Link};

fn virtual_fabric() -> FabricBuilder {
    Fabric::builder().runtime(Runtime::virtual_time(1))
}

/// Sleeps on a link as an adapter does, until `ready` gives a value or `timeout` ends.
fn wait_for<T>(
    link: &mut Link,
    timeout: Duration,
    mut ready: impl FnMut(&mut Link) -> Option<T>,
) -> Option<T> {
    let runtime = link.runtime().clone();
    let end = runtime.deadline(timeout);
    loop {
        link.wake();
        if let Some(value) = ready(link) {
            link.flush();
            return Some(value);
        }
        // Taking in the link's news may be what `ready` waits for.
        let unread = link.peek().is_some();
        if let Some(value) = ready(link) {
            link.flush();
            return Some(value);
        }
        if link.sleep() || unread {
            let deadline = earliest(link.deadline(), Some(end)).unwrap();
            if !runtime.wait(&[link.as_fd()], deadline) && deadline == end {
                return None;
            }
        }
    }
}

fn until<T>(link: &mut Link, ready: impl FnMut(&mut Link) -> Option<T>) -> T {
    wait_for(link, Duration::from_secs(60), ready).expect("the link was never woken")
}

fn enabled(mut link: Link) -> Link {
    link.set_enabled(true);
    assert!(until(&mut link, Link::take_change));
    link
}

fn plug(fabric: &Fabric, node: &str) -> Link {
    enabled(fabric.link(node).unwrap())
}

fn send(link: &mut Link, to: Destination, packet: &[u8]) {
    until(link, |link| link.send(to, packet).then_some(()));
}

fn take(link: &mut Link) -> Option<Vec<u8>> {
    let arrived = link.peek()?;
    let bytes = arrived.to_vec();
    arrived.release();
    Some(bytes)
}

fn receive(link: &mut Link) -> Vec<u8> {
    until(link, take)
}

/// All that arrives until the link has been quiet for a while. For virtual time.
fn receive_all(link: &mut Link) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| wait_for(link, Duration::from_millis(100), take)).collect()
}
