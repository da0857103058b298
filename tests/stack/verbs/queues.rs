//! Room, signalling, errors and sharing.

use std::time::Duration;

use ferrib::verbs::*;

use crate::rig::{End, PATIENCE, Rig, connect, connect_with};

fn small(pd: &ProtectionDomain) -> QueuePairBuilder {
    pd.queue_pair(QpKind::Reliable).depth(5, 3)
}

#[test]
fn a_full_queue_gives_the_buffer_back() {
    let rig = Rig::new();
    let (mut a, _b) = rig.pair_with(small);
    (0..5).for_each(|_| a.qp.post_send(SendRequest::send_inline(b"waits")).unwrap());
    (0..3).for_each(|_| a.qp.post_receive(a.buffer(b"waits"), 0).unwrap());
    assert_eq!((a.qp.send_room(), a.qp.receive_room(), a.qp.outstanding()), (0, 0, 8));
    let rejected = a.qp.post_send(SendRequest::send(a.buffer(b"mine"))).unwrap_err();
    assert!(rejected.is_back_pressure());
    let rejected = a.qp.post_receive(rejected.into_inner().unwrap(), 0).unwrap_err();
    assert_eq!((rejected.error(), &*rejected.into_inner()), (PostError::Full, &b"mine"[..]));
}

#[test]
fn requests_that_cannot_work_are_rejected_with_their_reason() {
    let rig = Rig::new();
    let (mut a, b) = rig.pair_with(|pd| pd.queue_pair(QpKind::Unreliable));
    let mut unconnected = small(&a.pd).build(&a.port, &a.cq).unwrap();
    let early = unconnected.post_send(SendRequest::send_inline(b"")).unwrap_err();
    assert_eq!(early.error(), PostError::NotReady);

    let remote = RemoteBuffer::new(0, 0, 1);
    let handle = a.pd.address_handle(&a.port, &Address::new(ferrib::wire::Lid(1))).unwrap();
    for (request, reason) in [
        (SendRequest::send(b.buffer(b"another device's")), PostError::WrongDomain),
        (SendRequest::read(a.buffer(b"x"), remote), PostError::Unsupported),
        (SendRequest::send_inline(b"").invalidate(1), PostError::Unsupported),
        (SendRequest::write_inline(b"xx", remote), PostError::BeyondRemote),
        (
            SendRequest::send_inline(b"").to(&handle, b.qp.number(), Default::default()),
            PostError::Destination,
        ),
    ] {
        assert_eq!(a.qp.post_send(request).unwrap_err().error(), reason);
    }
    assert_eq!(a.qp.post_receive(b.buffer(b"x"), 0).unwrap_err().error(), PostError::WrongDomain);
    assert_eq!(a.qp.outstanding(), 0);
}

#[test]
fn sizes_that_cannot_work_are_errors() {
    let rig = Rig::new();
    let end = End::new(rig.port("a"), small);
    let (pd, huge) = (&end.pd, end.port.device().create_cq(1 << 17).unwrap());
    let build = |builder: QueuePairBuilder| builder.build(&end.port, &huge).map(drop);
    for outcome in [
        pd.buffer(0).map(drop),
        pd.buffer(usize::MAX).map(drop),
        pd.pool(8, 0).map(drop),
        pd.pool(1 << 20, usize::MAX).map(drop),
        pd.pool(1 << 30, 1 << 30).map(drop),
        pd.shared_region(usize::MAX, Access::empty()).map(drop),
        pd.keys(0).map(drop),
        pd.keys(usize::MAX).map(drop),
        pd.shared_receive_queue(0, 1).map(drop),
        pd.shared_receive_queue(1, u32::MAX).map(drop),
        end.port.device().create_cq(u32::MAX).map(drop),
        end.port.device().port(0).map(drop),
        build(small(pd).depth(0, 1)),
        build(small(pd).depth(u32::MAX, u32::MAX)),
        build(small(pd).max_inline(u32::MAX)),
        build(small(pd).max_pieces(u32::MAX)),
    ] {
        outcome.unwrap_err();
    }
    assert_eq!((huge.handle().room(), end.port.device().check()), (1 << 17, Ok(())));
}

#[test]
fn unsignalled_buffers_all_return_in_order_and_never_clog_the_queue() {
    let rig = Rig::new();
    let (mut a, b) = rig.pair_with(small);
    let (region, pool) =
        (b.pd.shared_region(8, Access::REMOTE_WRITE).unwrap(), a.pd.pool(8, 5).unwrap());
    let mut returned = Vec::new();
    for tag in 0..100 {
        while a.qp.send_room() == 0 {
            returned.push(a.done().tag());
        }
        let request = SendRequest::write(pool.take().unwrap(), region.remote()).tag(tag);
        a.qp.post_send(if tag < 99 { request.unsignalled() } else { request }).unwrap();
    }
    while a.qp.outstanding() > 0 {
        returned.push(a.done().tag());
    }
    assert!(returned.into_iter().eq(0..100));
    assert_eq!(pool.available(), 5);
}

#[test]
fn a_failure_is_told_apart_from_what_came_before_and_after() {
    Rig::every_way(|rig| {
        let (mut a, b) = rig.pair();
        let region = b.pd.shared_region(8, Access::REMOTE_WRITE).unwrap();
        let places = [region.remote(), RemoteBuffer::new(0, 0, 8), region.remote()];
        let requests = places.map(|to| SendRequest::write(a.buffer(b"x"), to).unsignalled());
        requests.into_iter().for_each(|request| a.qp.post_send(request).unwrap());
        let statuses = [(); 3].map(|()| a.next().status());
        assert_eq!(statuses, [Ok(()), Err(WorkError::RemoteAccess), Err(WorkError::Flushed)]);
        assert_eq!(a.qp.control().attributes().unwrap().state, QpState::Error);
    });
}

/// The next event that is not a port's. A port reads as active before its events are delivered, so
/// a subscription made then may still get them.
fn queue_event(events: &Events) -> Event {
    let mut all = std::iter::repeat_with(|| events.wait(PATIENCE).expect("an event"));
    all.find(|event| !matches!(event, Event::Port { .. })).unwrap()
}

#[test]
fn a_queue_pair_recovers_from_error() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let events = b.port.device().events().unwrap();
    for round in 0..3_u8 {
        (0..2).for_each(|_| b.qp.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap());
        assert_eq!(a.run(SendRequest::send_inline(&[round])).status(), Ok(()));
        assert_eq!(b.done().bytes(), [round]);
        assert!(
            a.run(SendRequest::write_inline(b"x", RemoteBuffer::new(0, 0, 1))).status().is_err()
        );
        let next = queue_event(&events);
        let Event::QueuePair { qpn, event, .. } = next else { panic!("{next:?}") };
        assert_eq!((qpn, event), (b.qp.number(), QpEvent::AccessViolation));
        assert!(b.qp.reset().unwrap_err().to_string().contains("outstanding"));
        assert_eq!(b.next().status(), Err(WorkError::Flushed));
        [&mut a.qp, &mut b.qp].into_iter().for_each(|qp| qp.reset().unwrap());
        connect(&a.qp, &b.qp);
    }
}

#[test]
fn a_peer_that_is_silent_or_has_no_receive_is_reported() {
    let rig = Rig::new();
    let (port_a, port_b) = (rig.port("a"), rig.port("b"));
    for expected in [WorkError::RnrRetriesExceeded, WorkError::RetriesExceeded] {
        let (mut a, b) = (End::new(port_a.clone(), small), End::new(port_b.clone(), small));
        connect_with(&a.qp, &b.qp, |_, sending| sending.rnr_retries = 2);
        let _alive = (expected == WorkError::RnrRetriesExceeded).then_some(b);
        assert_eq!(a.run(SendRequest::send_inline(b"hello?")).status(), Err(expected));
    }
}

#[test]
fn a_cq_takes_only_the_queues_that_it_has_room_for() {
    let rig = Rig::new();
    let port = rig.port("a");
    let (pd, mut cq) = (port.device().create_pd().unwrap(), port.device().create_cq(15).unwrap());
    let mut first = small(&pd).build(&port, &cq).unwrap();
    let error = small(&pd).build(&port, &cq).unwrap_err();
    assert!(
        error.to_string().contains("need 8 entries of a completion queue that has 7 of 15 left")
    );

    first.post_receive(pd.buffer(1).unwrap(), 4).unwrap();
    drop(first);
    assert_eq!(cq.handle().room(), 7);
    let flushed = cq.poll().unwrap();
    assert_eq!((flushed.tag(), flushed.status()), (4, Err(WorkError::Flushed)));
    assert!(cq.poll().is_none());
    (0..100).for_each(|_| drop(small(&pd).build(&port, &cq).unwrap()));
    assert_eq!(cq.handle().room(), 15);
}

#[test]
fn many_queue_pairs_share_a_cq_and_a_receive_queue() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair_with(small);
        let (mut shared, events) =
            (b.pd.shared_receive_queue(4, 1).unwrap(), b.port.device().events().unwrap());
        let mut receive_cq = b.port.device().create_cq(4).unwrap();
        let drawing = small(&b.pd).shared_receives(&shared).receive_cq(&receive_cq);
        let mut pairs = [(); 3].map(|()| {
            (small(&a.pd).build(&a.port, &a.cq).unwrap(), drawing.build(&b.port, &b.cq).unwrap())
        });
        pairs.iter().for_each(|(ours, theirs)| connect(ours, theirs));
        (0..4).for_each(|tag| shared.post_receive(b.pd.buffer(1).unwrap(), tag).unwrap());
        assert!(shared.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap_err().is_back_pressure());
        shared.set_limit(4).unwrap();

        for turn in 0..20_u8 {
            let (ours, theirs) = &mut pairs[usize::from(turn) % 3];
            ours.post_send(SendRequest::send_inline(&[turn])).unwrap();
            assert_eq!(a.done().qp(), ours.number());
            let received = receive_cq.wait(PATIENCE).unwrap();
            assert_eq!((received.qp(), received.bytes()), (theirs.number(), &[turn][..]));
            shared.post_receive(received.into_buffer().unwrap(), 0).unwrap();
        }
        let next = queue_event(&events);
        let Event::SharedReceiveQueue { srq, event, .. } = next else { panic!("{next:?}") };
        assert_eq!((srq, event, shared.limit()), (shared.number(), SrqEvent::LimitReached, Ok(0)));
        assert!(b.cq.poll().is_none());
    });
}

#[test]
fn completions_find_their_queue_pairs_whatever_numbers_come_and_go() {
    let rig = Rig::new();
    let mut end = End::new(rig.port("a"), small);
    let builder = end.pd.queue_pair(QpKind::Reliable).depth(1, 1);
    let (pool, mut random) = (end.pd.pool(1, 300).unwrap(), fastrand::Rng::with_seed(1));
    let mut qps = Vec::new();
    for _ in 0..4 {
        // Those that are kept have scattered numbers, so that some want the same place in the CQ.
        qps.extend((0..200).map(|_| builder.build(&end.port, &end.cq).unwrap()));
        qps.retain(|_| random.u8(..4) == 0);
        random.shuffle(&mut qps);
        for qp in &mut qps {
            qp.control().to_error().unwrap();
            qp.post_receive(pool.take().unwrap(), qp.number().get().into()).unwrap();
        }
        for _ in &qps {
            let completion = end.next();
            assert_eq!(completion.tag(), u64::from(completion.qp().get()));
        }
        assert!(qps.iter().all(|qp| qp.outstanding() == 0));
    }
}

#[test]
fn threads_that_share_a_pool_never_share_a_buffer() {
    let rig = Rig::new();
    let pool = rig.port("a").device().create_pd().unwrap().pool(8, 5).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let pool = pool.clone();
            scope.spawn(move || {
                for _ in 0..30_000 {
                    let mut buffers = [pool.take(), pool.take()];
                    buffers.iter_mut().flatten().for_each(|buffer| buffer.fill(thread));
                    assert!(pool.available() <= 5 - buffers.iter().flatten().count());
                    assert!(buffers.iter().flatten().all(|buffer| **buffer == [thread; 8]));
                }
            });
        }
    });
    assert_eq!(pool.available(), 5);
    let mut places = Vec::from_iter(std::iter::from_fn(|| pool.take()));
    places.sort_by_key(Buffer::address);
    places.dedup_by_key(|buffer| buffer.address());
    assert_eq!((places.len(), pool.available()), (5, 0));
}

#[test]
fn one_thread_posts_while_another_polls_and_a_third_stops_the_queue_pair() {
    let rig = Rig::threaded();
    let (End { mut qp, mut cq, pd, .. }, b) = rig.pair();
    let (region, pool) =
        (b.pd.shared_region(8, Access::REMOTE_WRITE).unwrap(), pd.pool(8, 32).unwrap());
    let control = qp.control().clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let buffers =
                std::iter::repeat_with(|| pool.take()).inspect(|_| std::thread::yield_now());
            for (tag, buffer) in (0..2000).zip(buffers.flatten()) {
                qp.post_send(SendRequest::write(buffer, region.remote()).tag(tag)).unwrap();
            }
        });
        for tag in 0..2000 {
            let completion = cq.wait(PATIENCE).unwrap();
            assert_eq!(completion.tag(), tag);
            assert!(completion.status().is_ok() || tag > 500);
            if tag == 500 {
                scope.spawn(|| control.to_error().unwrap());
            }
        }
    });
    assert_eq!(pool.available(), 32);
}

#[test]
fn a_reset_returns_a_shared_receive_that_was_half_filled() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let mut shared = b.pd.shared_receive_queue(1, 1).unwrap();
    let mut drawing = small(&b.pd).shared_receives(&shared).build(&b.port, &b.cq).unwrap();
    a.qp = small(&a.pd).build(&a.port, &a.cq).unwrap();
    connect(&a.qp, &drawing);
    shared.post_receive(b.pd.buffer(5000).unwrap(), 7).unwrap();

    // Only the message's last packet has such a length.
    rig.testbed.fabric().drop_packets(|packet| (900..1000).contains(&packet.len()));
    rig.runtime().sleep(Duration::from_millis(10));
    a.qp.post_send(SendRequest::send(a.buffer(&[1; 5000]))).unwrap();
    rig.runtime().sleep(Duration::from_millis(10));
    drawing.reset().unwrap();
    let flushed = b.next();
    assert_eq!((flushed.tag(), flushed.status()), (7, Err(WorkError::Flushed)));
}

#[test]
fn an_unsignalled_send_after_a_reset_is_not_blamed_for_an_earlier_failure() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    for round in 0..3_u8 {
        b.qp.post_receive(b.pd.buffer(1).unwrap(), 0).unwrap();
        a.qp.post_send(SendRequest::send(a.buffer(&[round])).unsignalled()).unwrap();
        assert_eq!(b.done().bytes(), [round]);
        a.qp.post_send(SendRequest::write_inline(b"x", RemoteBuffer::new(0, 0, 1))).unwrap();
        assert_eq!([a.next().status(), a.next().status()], [Ok(()), Err(WorkError::RemoteAccess)]);
        [&mut a.qp, &mut b.qp].into_iter().for_each(|qp| qp.reset().unwrap());
        connect(&a.qp, &b.qp);
    }
}
