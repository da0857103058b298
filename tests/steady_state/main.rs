//! Once it is running, the datapath makes no allocation and no system call.

#[path = "../common/heap.rs"]
pub mod heap;
mod relay;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use ferrib::cm::{Connector, Destination, Listener};
use ferrib::sim::{Profile, Testbed};
use ferrib::srp::{FileBackend, Initiator, Request, Target};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Access, Port, SendRequest};
use ferrib::wire::ServiceId;
use ferrib_sim::internal::FabricExt;
use relay::Relay;
use watch::allocations_and_system_calls;

const PATIENCE: Duration = Duration::from_secs(60);
const NONE: [u32; 2] = [0, 0];

/// Counts what the rounds do that `prepare` sets up, on a port whose adapter stays out of the count.
fn count<R: FnMut() + Send + 'static>(
    prepare: impl FnOnce(Port) -> R + Send + 'static,
) -> [u32; 2] {
    let testbed = Testbed::new().unwrap();
    let adapter = testbed.fabric().adapter("watched", Profile::default()).unwrap();
    let relay = Arc::new(Relay::new(adapter, false).unwrap());
    let port =
        ferrib::verbs::internal::open(relay.clone(), Runtime::system()).unwrap().port(1).unwrap();
    port.wait_active(PATIENCE).unwrap();
    let (mut prepare, mut round) = (Some(|| prepare(port)), None);
    let round = move || round.get_or_insert_with(|| prepare.take().unwrap()())();
    allocations_and_system_calls(round, || relay.forward())
}

#[test]
fn the_watch_sees_what_it_looks_for() {
    let round = || {
        std::hint::black_box(Box::new(1));
        std::thread::yield_now();
    };
    assert_eq!(allocations_and_system_calls(round, || {}), [20, 20]);
}

#[test]
fn verbs_need_neither() {
    let counts = count(|port| {
        let listener = Listener::bind(&port, ServiceId(1)).unwrap();
        let connector =
            Connector::new(&port, Destination::service(port.gid(0).unwrap(), ServiceId(1)));
        let accepting =
            std::thread::spawn(move || listener.wait(PATIENCE).unwrap().unwrap().open(16, 64));
        let (mut a, mut b) = (connector.open(16, 64).unwrap(), accepting.join().unwrap().unwrap());
        let (pool, keys) = (a.qp.pd().pool(64, 3).unwrap(), a.qp.pd().keys(1).unwrap());
        let region = b.qp.pd().shared_region(64, Access::REMOTE_READ).unwrap();
        move || {
            // The whole endpoints, with their connections, and not only the fields that are used.
            let (a, b) = (&mut a, &mut b);
            let exposed = a.qp.expose(&keys, pool.take().unwrap(), Access::REMOTE_WRITE).unwrap();
            a.qp.post_send(SendRequest::send(pool.take().unwrap()).unsignalled()).unwrap();
            a.qp.post_send(SendRequest::read(pool.take().unwrap(), region.remote())).unwrap();
            a.qp.post_invalidate(exposed, 0).unwrap();
            let completions = std::iter::repeat_with(|| a.cq.poll()).flatten();
            completions.take(3).for_each(|completion| completion.status().unwrap());
            let received = std::iter::repeat_with(|| b.cq.poll()).flatten().next().unwrap();
            b.qp.post_receive(received.into_buffer().unwrap(), 0).unwrap();
        }
    });
    assert_eq!(counts, NONE);
}

#[test]
fn the_srp_initiator_needs_neither() {
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(1 << 20).unwrap();
    let backend = FileBackend::open(image.path()).unwrap();
    let counts = count(|port| {
        let target = Target::builder().port(&port).lun(backend).allow_any().start().unwrap();
        let mut initiator = Initiator::connect(&port, target.address()).unwrap();
        let (disk, pool) = (initiator.open(0).unwrap(), initiator.pool(16_384, 16).unwrap());
        move || {
            let _serving = &target;
            for (block, buffer) in (0..).zip(std::iter::from_fn(|| pool.take())) {
                let request = if block % 2 == 0 { Request::read } else { Request::write };
                let start = if block < 5 { Initiator::submit } else { Initiator::enqueue };
                start(&mut initiator, request(&disk, block * 16_384, buffer)).unwrap();
            }
            let completions = std::iter::repeat_with(|| initiator.poll()).flatten();
            completions.take(16).for_each(|completion| drop(completion.into_result().unwrap()));
        }
    });
    assert_eq!(counts, NONE);
}
