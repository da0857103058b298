//! What peers can reach, and for how long.

use ferrib::verbs::*;
use ferrib_sim::internal::ProfileExt;

use crate::rig::{End, Rig, connect, noise};

/// Exposes `buffer` on `end`, and waits until the key is bound.
fn expose(end: &mut End, keys: &KeyPool, buffer: Buffer, access: Access) -> Exposed {
    let exposed = end.qp.expose(keys, buffer, access).unwrap();
    let nothing = SendRequest::write_inline(&[], RemoteBuffer::default());
    assert_eq!(end.run(nothing).status(), Ok(()));
    exposed
}

/// Writes over a fresh connection between the same domains, since a refusal ends one.
fn try_write(
    from: &mut End,
    to: &End,
    bytes: &[u8],
    remote: RemoteBuffer,
) -> Result<(), WorkError> {
    let build =
        |end: &End| end.pd.queue_pair(QpKind::Reliable).depth(1, 0).build(&end.port, &end.cq);
    let (mut ours, theirs) = (build(from).unwrap(), build(to).unwrap());
    connect(&ours, &theirs);
    ours.post_send(SendRequest::write_inline(bytes, remote)).unwrap();
    from.next().status()
}

#[test]
fn an_exposed_buffer_is_reachable_until_it_is_invalidated() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        let keys = b.pd.keys(2).unwrap();
        for size in [1, 4096, 20_000, 3 << 20] {
            let mut buffer = b.pd.buffer(size + 77).unwrap();
            buffer.advance(77);
            let exposed = expose(&mut b, &keys, buffer, Access::REMOTE_WRITE);
            let (remote, data) = (exposed.remote(), noise(size, 1));
            assert_eq!(a.run(SendRequest::write(a.buffer(&data), remote)).status(), Ok(()));

            b.qp.post_invalidate(exposed, 9).unwrap();
            let done = b.done();
            assert_eq!(
                (done.operation(), done.tag(), keys.available()),
                (Operation::Invalidate, 9, 2)
            );
            assert_eq!(try_write(&mut a, &b, b"x", remote), Err(WorkError::RemoteAccess));
            assert!(done.bytes() == data);
        }
    });
}

#[test]
fn a_key_admits_only_its_range_its_rights_and_its_value() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let keys = b.pd.keys(2).unwrap();
    let (first, second) = (b.buffer(b"writable"), b.buffer(b"readable"));
    let writable = expose(&mut b, &keys, first, Access::REMOTE_WRITE);
    let readable = expose(&mut b, &keys, second, Access::REMOTE_READ);
    let (address, key) = (writable.remote().address(), writable.remote().key());
    for wrong in [
        RemoteBuffer::new(address - 1, key, 2),
        RemoteBuffer::new(address + 7, key, 2),
        RemoteBuffer::new(address, key ^ 1, 2),
        RemoteBuffer::new(address, key ^ 0x1000_0000, 2),
        readable.remote(),
    ] {
        assert_eq!(try_write(&mut a, &b, b"xx", wrong), Err(WorkError::RemoteAccess), "{wrong:?}");
    }
    assert_eq!(a.run(SendRequest::read(a.buffer(&[0; 8]), readable.remote())).bytes(), b"readable");
    let error =
        a.run(SendRequest::read(a.buffer(&[0; 8]), writable.remote())).into_result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Work(WorkError::RemoteAccess));
    assert!(error.to_string().contains("key is wrong or invalidated"), "{error}");
    assert_eq!((&*writable.revoke(), &*readable.revoke()), (&b"writable"[..], &b"readable"[..]));
}

#[test]
fn a_key_does_not_work_in_another_domain() {
    let rig = Rig::new();
    let (mut a, b) = rig.pair();
    let other = b.port.device().create_pd().unwrap();
    let region = other.shared_region(8, Access::REMOTE_WRITE).unwrap();
    assert_eq!(try_write(&mut a, &b, b"x", region.remote()), Err(WorkError::RemoteAccess));
    assert_eq!(region.load(0).unwrap(), 0);
}

#[test]
fn revoking_or_dropping_ends_access_and_the_pool_recovers() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (keys, pool) = (b.pd.keys(1).unwrap(), b.pd.pool(8, 2).unwrap());
    for end in [|exposed: Exposed| drop(exposed.revoke()), drop] {
        let exposed = expose(&mut b, &keys, pool.take().unwrap(), Access::REMOTE_WRITE);
        let refused = b.qp.expose(&keys, pool.take().unwrap(), Access::REMOTE_WRITE).unwrap_err();
        assert!(refused.error() == PostError::NoKey && refused.is_back_pressure());
        drop(refused);
        let remote = exposed.remote();
        assert_eq!(try_write(&mut a, &b, b"x", remote), Ok(()));
        end(exposed);
        assert_eq!(try_write(&mut a, &b, b"x", remote), Err(WorkError::RemoteAccess));
        assert_eq!((keys.available(), pool.available()), (1, 2));
    }
}

#[test]
fn a_key_revoked_before_its_binding_ran_is_never_bound() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (keys, buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"secret"));
    let mut batch = b.qp.batch();
    let exposed = batch.expose(&keys, buffer, Access::REMOTE_WRITE).unwrap();
    let remote = exposed.remote();
    let buffer = exposed.revoke();
    // The device may give the destroyed key's index to one of these.
    let _successors = b.pd.keys(64).unwrap();
    drop(batch);
    let binding = b.next();
    assert_eq!((binding.operation(), binding.status()), (Operation::Expose, Err(WorkError::Key)));
    assert_eq!(try_write(&mut a, &b, b"x", remote), Err(WorkError::RemoteAccess));
    assert_eq!(&*buffer, b"secret");
}

#[test]
fn a_flushed_invalidation_completes_only_once_its_key_is_destroyed() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (keys, buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"-"));
    let exposed = expose(&mut b, &keys, buffer, Access::REMOTE_WRITE);
    let remote = exposed.remote();
    b.qp.control().to_error().unwrap();
    b.qp.post_invalidate(exposed, 0).unwrap();
    assert_eq!(try_write(&mut a, &b, b"x", remote), Ok(()));
    let flushed = b.next();
    assert_eq!(try_write(&mut a, &b, b"y", remote), Err(WorkError::RemoteAccess));
    assert_eq!((flushed.status(), flushed.bytes()), (Err(WorkError::Flushed), &b"x"[..]));
}

#[test]
fn only_the_matching_send_with_invalidate_reclaims_a_buffer() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (keys, first, second) = (b.pd.keys(2).unwrap(), b.buffer(b"1"), b.buffer(b"2"));
    let first = expose(&mut b, &keys, first, Access::REMOTE_WRITE);
    let second = expose(&mut b, &keys, second, Access::REMOTE_WRITE);
    let remote = first.remote();
    (0..2).for_each(|tag| b.qp.post_receive(b.pd.buffer(8).unwrap(), tag).unwrap());

    assert_eq!(a.run(SendRequest::send_inline(b"done")).status(), Ok(()));
    let first = first.reclaim(&mut b.done()).unwrap_err();
    assert_eq!(a.run(SendRequest::send_inline(b"done").invalidate(remote.key())).status(), Ok(()));
    let mut proof = b.done();
    assert_eq!(proof.invalidated(), Some(remote.key()));
    second.reclaim(&mut proof).unwrap_err();
    assert_eq!(&*first.reclaim(&mut proof).unwrap(), b"1");
    assert_eq!(proof.invalidated(), None);
    assert_eq!(try_write(&mut a, &b, b"x", remote), Err(WorkError::RemoteAccess));
}

#[test]
fn a_keys_value_returns_only_after_every_other() {
    let rig = Rig::new();
    let (_a, mut b) = rig.pair();
    let (keys, mut buffer) = (b.pd.keys(3).unwrap(), b.buffer(b"x"));
    let mut seen = std::collections::HashSet::new();
    for _ in 0..3 * 256 {
        let exposed = b.qp.expose(&keys, buffer, Access::REMOTE_READ).unwrap();
        assert!(seen.insert(exposed.remote().key()));
        b.qp.post_invalidate(exposed, 0).unwrap();
        buffer = b.done().into_buffer().unwrap();
    }
}

#[test]
fn a_key_is_invalidated_only_where_it_was_exposed() {
    let rig = Rig::new();
    let (_a, mut b) = rig.pair();
    let (keys, buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"x"));
    let exposed = expose(&mut b, &keys, buffer, Access::REMOTE_READ);
    let mut other = b.pd.queue_pair(QpKind::Reliable).build(&b.port, &b.cq).unwrap();
    assert_eq!(other.post_invalidate(exposed, 0).unwrap_err().error(), PostError::WrongQueuePair);
}

#[test]
fn a_destroyed_keys_value_does_not_return_with_its_successor() {
    let rig = Rig::new();
    let (_a, mut b) = rig.pair();
    let (mut keys, mut buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"x"));
    let mut seen = std::collections::HashSet::new();
    // The model reuses an index after 64 others, so each key goes through more values than that.
    for life in 0..80 {
        for _ in 0..70 {
            let exposed = b.qp.expose(&keys, buffer, Access::REMOTE_READ).unwrap();
            assert!(seen.insert(exposed.remote().key()), "life {life}");
            b.qp.post_invalidate(exposed, 0).unwrap();
            buffer = b.done().into_buffer().unwrap();
        }
        if life % 2 == 0 {
            buffer = expose(&mut b, &keys, buffer, Access::REMOTE_READ).revoke();
        } else {
            keys = b.pd.keys(1).unwrap();
        }
    }
    let indices: std::collections::HashSet<_> = seen.iter().map(|key| key >> 8).collect();
    assert!(indices.len() < 75, "too few indices were reused");
}

fn post_receive(end: &mut End, srq: &mut Option<SharedReceiveQueue>) {
    let buffer = end.pd.buffer(1).unwrap();
    match srq {
        Some(srq) => srq.post_receive(buffer, 0).unwrap(),
        None => end.qp.post_receive(buffer, 0).unwrap(),
    }
}

fn invalidate_from_afar(from: &mut End, key: u32) -> Result<(), WorkError> {
    from.run(SendRequest::send_inline(b"").invalidate(key)).status()
}

#[test]
fn an_old_invalidation_reclaims_a_later_use_of_the_same_value_only_by_revoking_it() {
    for (polled_at_once, shared) in [(true, false), (false, false), (true, true), (false, true)] {
        let rig = Rig::new();
        let (mut a, mut b) = rig.pair();
        // Its receives complete on a CQ of their own, where they can wait.
        let mut aside = b.port.device().create_cq(64).unwrap();
        let mut srq = shared.then(|| b.pd.shared_receive_queue(4, 1).unwrap());
        let builder = b.pd.queue_pair(QpKind::Reliable).receive_cq(&aside);
        let builder = srq.iter().fold(builder, QueuePairBuilder::shared_receives);
        a.qp = a.pd.queue_pair(QpKind::Reliable).build(&a.port, &a.cq).unwrap();
        b.qp = builder.build(&b.port, &b.cq).unwrap();
        connect(&a.qp, &b.qp);

        let (keys, buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"-"));
        let mut exposed = expose(&mut b, &keys, buffer, Access::REMOTE_WRITE);
        let value = exposed.remote().key();
        post_receive(&mut b, &mut srq);
        assert_eq!(invalidate_from_afar(&mut a, value), Ok(()));
        let old = polled_at_once.then(|| aside.poll().unwrap());
        for _ in 0..256 {
            b.qp.post_invalidate(exposed, 0).unwrap();
            let buffer = b.done().into_buffer().unwrap();
            exposed = expose(&mut b, &keys, buffer, Access::REMOTE_WRITE);
        }
        let mut old = old.or_else(|| aside.poll()).unwrap();
        let remote = exposed.remote();
        assert_eq!((remote.key(), old.invalidated()), (value, Some(value)));
        assert_eq!(try_write(&mut a, &b, b"x", remote), Ok(()));
        let buffer = exposed.reclaim(&mut old).unwrap();
        assert_eq!(try_write(&mut a, &b, b"y", remote), Err(WorkError::RemoteAccess));
        assert_eq!(&*buffer, b"x");
    }
}

/// Were it kept, its value could come round while the device still knew it from the last time.
#[test]
fn a_key_whose_binding_was_flushed_does_not_keep_its_earlier_value() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (keys, buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"x"));
    let exposed = expose(&mut b, &keys, buffer, Access::REMOTE_WRITE);
    let earlier = exposed.remote().key();
    b.qp.post_invalidate(exposed, 0).unwrap();
    let buffer = b.done().into_buffer().unwrap();

    b.qp.control().to_error().unwrap();
    let exposed = b.qp.expose(&keys, buffer, Access::REMOTE_WRITE).unwrap();
    assert_eq!(b.run(SendRequest::send_inline(b"")).status(), Err(WorkError::Flushed));
    [&mut a, &mut b].into_iter().for_each(|end| end.qp.reset().unwrap());
    connect(&a.qp, &b.qp);
    b.qp.post_invalidate(exposed, 0).unwrap();
    assert_eq!((b.done().bytes(), keys.available()), (&b"x"[..], 1));

    post_receive(&mut b, &mut None);
    assert!(invalidate_from_afar(&mut a, earlier).is_err());
}

#[test]
fn reclaiming_in_a_stream_takes_no_firmware_command() {
    for (depth, shared) in [(1, false), (60, false), (60, true)] {
        let (rig, profile) = (Rig::new(), ferrib::sim::Profile::default());
        let monitor = profile.monitor();
        let [mut a, mut b] = [rig.port("a"), rig.port_with("b", profile)]
            .map(|port| End::new(port, |pd| pd.queue_pair(QpKind::Reliable)));
        let mut srq = shared.then(|| b.pd.shared_receive_queue(depth, 1).unwrap());
        let builder = b.pd.queue_pair(QpKind::Reliable).depth(8, depth);
        let builder = srq.iter().fold(builder, QueuePairBuilder::shared_receives);
        b.qp = builder.build(&b.port, &b.cq).unwrap();
        connect(&a.qp, &b.qp);
        let (keys, mut buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"x"));
        (0..depth).for_each(|_| post_receive(&mut b, &mut srq));
        let commands = monitor.command_count();
        for _ in 0..600 {
            let exposed = expose(&mut b, &keys, buffer, Access::REMOTE_WRITE);
            assert_eq!(invalidate_from_afar(&mut a, exposed.remote().key()), Ok(()));
            let mut completion = b.done();
            buffer = exposed.reclaim(&mut completion).unwrap();
            let received = completion.into_buffer().unwrap();
            match &mut srq {
                Some(srq) => srq.post_receive(received, 0).unwrap(),
                None => b.qp.post_receive(received, 0).unwrap(),
            }
        }
        assert_eq!(monitor.command_count(), commands, "depth {depth}, shared {shared}");
    }
}

#[test]
fn revoking_a_key_whose_binding_ran_unreported_leaves_the_connection_working() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        let (keys, mut buffer) = (b.pd.keys(1).unwrap(), b.buffer(b"-"));
        for invalidated in [false, true, false] {
            let exposed = b.qp.expose(&keys, buffer, Access::REMOTE_WRITE).unwrap();
            let remote = exposed.remote();
            // The peer's receive shows that the binding has run, and `b` sees no completion.
            post_receive(&mut a, &mut None);
            b.qp.post_send(SendRequest::send_inline(b"").unsignalled()).unwrap();
            assert!(a.done().is_receive());
            assert_eq!(a.run(SendRequest::write_inline(b"x", remote)).status(), Ok(()));
            if invalidated {
                post_receive(&mut b, &mut None);
                assert_eq!(invalidate_from_afar(&mut a, remote.key()), Ok(()));
            }
            buffer = exposed.revoke();
            assert_eq!(try_write(&mut a, &b, b"y", remote), Err(WorkError::RemoteAccess));
            assert_eq!(&*buffer, b"x");
            assert_eq!(b.qp.control().attributes().unwrap().state, QpState::ReadyToSend);
        }
    });
}
