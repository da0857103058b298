//! Handles that are dropped or forgotten in any order, and devices that die.

use std::any::Any;

use ferrib::sim::Profile;
use ferrib::verbs::*;
use ferrib_sim::internal::{Fault, ProfileExt, When};

use crate::rig::{End, PATIENCE, Rig, connect};

fn reliable(pd: &ProtectionDomain) -> QueuePairBuilder {
    pd.queue_pair(QpKind::Reliable)
}

/// The `n`th order of `items`.
fn permuted<T>(mut items: Vec<T>, mut n: usize) -> Vec<T> {
    let count = items.len();
    let pick = |left: usize| {
        let item = items.remove(n % left);
        n /= left;
        item
    };
    (1..=count).rev().map(pick).collect()
}

/// The handles of a connection that has a read, a peer's write and a receive in flight.
fn busy_handles(port: &Port, peer: &mut End, region: &SharedRegion) -> Vec<Box<dyn Any>> {
    let mut end = End::new(port.clone(), reliable);
    peer.qp = reliable(&peer.pd).build(&peer.port, &peer.cq).unwrap();
    connect(&end.qp, &peer.qp);
    let (pool, keys) = (end.pd.pool(20_000, 3).unwrap(), end.pd.keys(1).unwrap());
    let exposed = end.qp.expose(&keys, pool.take().unwrap(), Access::REMOTE_WRITE).unwrap();
    end.qp.post_receive(pool.take().unwrap(), 0).unwrap();
    end.qp.post_send(SendRequest::read(pool.take().unwrap(), region.remote())).unwrap();
    peer.qp.post_send(SendRequest::write(peer.buffer(&[1; 20_000]), exposed.remote())).unwrap();
    peer.qp.post_send(SendRequest::send(peer.buffer(&[2; 20_000]))).unwrap();
    let End { qp, cq, pd, .. } = end;
    vec![Box::new(qp), Box::new(cq), Box::new(exposed), Box::new(pool), Box::new((keys, pd))]
}

/// The model objects to any access to unmapped memory, and to destroying what is in use.
fn end_handles_in_every_order(forget: impl Fn(usize, usize) -> bool) {
    let rig = Rig::new().late();
    let (port, mut peer) = (rig.port("a"), End::new(rig.port("b"), reliable));
    let region = peer.pd.shared_region(20_000, Access::REMOTE_READ).unwrap();
    for order in 0..120 {
        for (place, handle) in
            permuted(busy_handles(&port, &mut peer, &region), order).into_iter().enumerate()
        {
            if forget(order, place) {
                std::mem::forget(handle)
            } else {
                drop(handle)
            }
            (0..order % 3).for_each(|_| rig.runtime().relax());
        }
        let ended = [(); 2].map(|()| peer.next().into_buffer().unwrap()[0]);
        assert_eq!(ended, [1, 2]);
        assert_eq!(port.device().check(), Ok(()));
    }
}

#[test]
fn handles_drop_in_every_order_with_traffic_in_flight() {
    end_handles_in_every_order(|_, _| false);
}

#[test]
fn forgetting_handles_only_leaks() {
    end_handles_in_every_order(|order, place| (order % 31 + 1) >> place & 1 == 1);
}

#[test]
fn the_last_handle_of_any_kind_closes_the_device() {
    let rig = Rig::new();
    for last in 0..7 {
        let mut end = End::new(rig.port("a"), reliable);
        let (pool, mut shared) =
            (end.pd.pool(64, 3).unwrap(), end.pd.shared_receive_queue(2, 1).unwrap());
        shared.post_receive(pool.take().unwrap(), 0).unwrap();
        end.qp.post_receive(pool.take().unwrap(), 0).unwrap();
        let drawing = reliable(&end.pd).shared_receives(&shared).build(&end.port, &end.cq).unwrap();
        let End { qp, cq, pd, port } = end;
        let mut handles: Vec<Box<dyn Any>> = vec![
            Box::new(qp.control().clone()),
            Box::new((qp, drawing)),
            Box::new(cq.handle().clone()),
            Box::new(cq),
            Box::new((pool.take(), pool)),
            Box::new(shared),
            Box::new((pd, port)),
        ];
        let last = handles.remove(last);
        drop(handles);
        assert!(
            rig.testbed.port("a").unwrap_err().to_string().contains("\"a\""),
            "the node is in use"
        );
        drop(last);
    }
    rig.port("a");
}

#[test]
fn a_dropped_queue_pair_keeps_its_number_until_its_completions_are_polled() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    (0..2).for_each(|tag| b.qp.post_receive(b.pd.buffer(1).unwrap(), tag).unwrap());
    assert_eq!(a.run(SendRequest::send_inline(b"x")).status(), Ok(()));
    let End { qp, mut cq, pd, port } = b;
    let number = qp.number();
    drop(qp);
    for _ in 0..20 {
        assert_ne!(reliable(&pd).build(&port, &cq).unwrap().number(), number);
    }
    let ended = [(); 2].map(|()| cq.poll().map(|it| (it.qp(), it.tag(), it.status())));
    assert_eq!(ended, [Some((number, 0, Ok(()))), Some((number, 1, Err(WorkError::Flushed)))]);
}

#[test]
fn every_buffer_comes_back_once_when_the_device_dies() {
    for fault in [Fault::Fatal, Fault::Vanish, Fault::GarbledCompletion] {
        let (rig, profile) = (Rig::new(), Profile::default());
        let monitor = profile.monitor();
        let (mut a, b) =
            (End::new(rig.port_with("a", profile), reliable), End::new(rig.port("b"), reliable));
        connect(&a.qp, &b.qp);
        let (pool, keys) = (a.pd.pool(8, 4).unwrap(), a.pd.keys(1).unwrap());
        let exposed = a.qp.expose(&keys, pool.take().unwrap(), Access::REMOTE_WRITE).unwrap();
        monitor.inject(fault, When::Now);
        rig.runtime().sleep(std::time::Duration::from_millis(1));
        a.qp.post_receive(pool.take().unwrap(), 1).unwrap();
        a.qp.post_invalidate(exposed, 2).unwrap();
        a.qp.post_send(SendRequest::send(pool.take().unwrap()).tag(3)).unwrap();

        let mut tags = [(); 3].map(|()| {
            let completion = a.next();
            assert_eq!(completion.status(), Err(WorkError::DeviceFailed), "{fault:?}");
            completion.tag()
        });
        tags.sort_unstable();
        assert_eq!((tags, pool.available()), ([1, 2, 3], 4));
        assert_eq!(a.cq.wait(PATIENCE).unwrap_err().kind(), ErrorKind::DeviceFailed);
        assert_eq!(a.pd.buffer(1).unwrap_err().kind(), ErrorKind::DeviceFailed);
    }
}

#[test]
fn a_wait_on_a_shared_word_ends_when_the_device_dies() {
    let (rig, profile) = (Rig::new(), Profile::default());
    let monitor = profile.monitor();
    let pd = rig.port_with("a", profile).device().create_pd().unwrap();
    let region = pd.shared_region(8, Access::REMOTE_WRITE).unwrap();
    monitor.inject(Fault::Fatal, When::Now);
    rig.runtime().sleep(std::time::Duration::from_secs(5));
    let (before, timeout) = (rig.runtime().now(), std::time::Duration::from_secs(1));
    assert_eq!(region.wait_for_change(0, 0, timeout).unwrap_err().kind(), ErrorKind::DeviceFailed);
    assert!(rig.runtime().now() - before < timeout);
}

/// Whether the kernel would give a child the page that `byte` is in.
fn is_inherited(byte: *const u8) -> bool {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let holds_it = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        Some((address(start)?..address(end)?).contains(&byte.addr()))
    };
    let mut lines = maps.lines().skip_while(|line| holds_it(line) != Some(true));
    !lines.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" dc")
}

#[test]
fn a_child_process_inherits_no_page_that_is_wholly_the_devices() {
    let rig = Rig::new();
    let pd = rig.port("a").device().create_pd().unwrap();
    for len in [1, 4 << 20] {
        assert!(!is_inherited(pd.buffer(len).unwrap().as_ptr()), "{len} bytes");
    }

    let mut own = vec![0_u8; 1 << 20];
    let skipped = own.as_ptr().align_offset(2) + 1;
    let memory = std::ptr::NonNull::from(&mut own[skipped..]);
    let first = memory.cast::<u8>().as_ptr();
    let middle = first.wrapping_add(1 << 19);
    // SAFETY: `own` outlives the buffer, and is not used meanwhile.
    let buffer = unsafe { pd.foreign_buffer(memory) }.unwrap();
    assert_eq!([first, middle].map(|byte| is_inherited(byte)), [true, false]);
    drop(buffer);
    assert!(is_inherited(middle));
}
