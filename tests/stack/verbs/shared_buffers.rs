//! Buffers that are shared or split, and spans as the local side of requests.

use ferrib::verbs::*;

use crate::rig::{End, Rig, connect, noise};

#[test]
fn one_record_goes_to_two_peers_and_returns_to_its_pool_after_both() {
    Rig::every_way(|rig| {
        let (mut a, b) = rig.pair_with(|pd| pd.queue_pair(QpKind::Reliable).max_pieces(2));
        let c = End::new(rig.port("c"), |pd| pd.queue_pair(QpKind::Reliable));
        let mut second =
            a.pd.queue_pair(QpKind::Reliable).max_pieces(2).build(&a.port, &a.cq).unwrap();
        connect(&second, &c.qp);
        let pool = a.pd.pool(8, 2).unwrap();
        let [header, body] = [b"head ", b"body."].map(|bytes| {
            let mut buffer = pool.take().unwrap();
            buffer.set_contents(bytes).unwrap();
            buffer
        });
        let record = header.chain(body).share();
        let mut peers = [b, c];
        peers.iter_mut().for_each(|it| it.qp.post_receive(it.pd.buffer(64).unwrap(), 0).unwrap());
        a.qp.post_send(SendRequest::send(&record)).unwrap();
        second.post_send(SendRequest::send(&record)).unwrap();
        assert_eq!(*record, *b"head ");
        peers.iter_mut().for_each(|it| assert_eq!(it.done().bytes(), b"head body."));

        assert!(a.done().into_buffer().is_none());
        let record = record.into_buffer().unwrap_err();
        assert!(a.done().into_buffer().is_none());
        let buffer = record.into_buffer().unwrap();
        assert_eq!((buffer.pieces().count(), pool.available()), (2, 0));
        drop(buffer.share().slice(1..2).unwrap());
        assert_eq!(pool.available(), 2);
    });
}

#[test]
fn pieces_are_filled_apart_and_join_again() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let pool = b.pd.pool(64, 2).unwrap();
    let (mut head, neighbour) = (pool.take().unwrap(), pool.take().unwrap());
    assert!(head.split_off(0).is_err() && head.split_off(64).is_err());
    let mut neighbour = head.join(neighbour).unwrap_err();
    let tail = head.split_off(5).unwrap();
    for piece in [head, tail] {
        b.qp.post_receive(piece, 0).unwrap();
    }
    for message in [&b"hello"[..], b" world"] {
        a.run(SendRequest::send_inline(message)).check().unwrap();
    }
    let [mut head, mut tail] = [(); 2].map(|()| b.done().into_buffer().unwrap());
    head = tail.join(head).unwrap_err();
    head.join(neighbour.split_off(5).unwrap()).unwrap_err();
    head.join(tail).unwrap();
    assert_eq!((&*head, head.capacity()), (&b"hello world"[..], 64));

    let tail = head.split_off(63).unwrap();
    drop((head, neighbour));
    assert_eq!(pool.available(), 1);
    drop(tail);
    assert_eq!([(); 2].map(|()| pool.take().unwrap()).map(|it| it.capacity()), [64; 2]);
}

#[test]
fn any_split_divides_the_contents_and_a_join_restores_them() {
    let rig = Rig::new();
    let mut buffer = rig.port("a").device().create_pd().unwrap().buffer(6).unwrap();
    buffer.copy_from_slice(b"abcdef");
    for (start, end) in (0..=6).flat_map(|end| (0..=end).map(move |start| (start, end))) {
        for at in 1..6 {
            buffer.set_len(end).unwrap();
            buffer.advance(start);
            let tail = buffer.split_off(at).unwrap();
            assert_eq!(*buffer, b"abcdef"[start.min(at)..end.min(at)]);
            assert_eq!(*tail, b"abcdef"[start.max(at)..end.max(at)]);
            buffer.join(tail).unwrap();
            assert_eq!((&*buffer, buffer.capacity()), (&b"abcdef"[start..end], 6));
        }
    }
}

#[test]
fn a_region_is_the_local_side_of_every_request() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let [near, far] = [&a, &b].map(|end| end.pd.shared_region(64, rights).unwrap());
        let (span, data) = (|at| near.span(at..at + 8).unwrap(), noise(8, 1));
        let word = u64::from_ne_bytes(data[..].try_into().unwrap());
        near.write(0, &data).unwrap();
        a.run(SendRequest::write(&span(0), far.remote())).check().unwrap();
        a.run(SendRequest::read(&span(8), far.remote())).check().unwrap();
        a.run(SendRequest::compare_swap(&span(16), far.remote(), word, 5)).check().unwrap();
        a.run(SendRequest::fetch_add(&span(24), far.remote(), 1)).check().unwrap();
        assert_eq!([8, 16, 24].map(|at| near.load(at).unwrap()), [word, word, 5]);

        b.qp.post_receive_into(&far.span(32..).unwrap(), 7).unwrap();
        a.run(SendRequest::send(&span(0))).check().unwrap();
        let done = b.done();
        assert_eq!((done.tag(), done.received_len(), done.bytes()), (7, 8, &[][..]));
        assert!(done.into_buffer().is_none() && far.load(32).unwrap() == word);

        assert!(near.span(60..65).is_err() && near.span(..=usize::MAX).is_err());
        let refused = b.qp.post_send(SendRequest::send(&span(0))).unwrap_err();
        assert_eq!(refused.error(), PostError::WrongDomain);
        assert_eq!(
            b.qp.post_receive_into(&span(0), 0).unwrap_err().error(),
            PostError::WrongDomain
        );
    });
}

#[test]
fn a_shared_receive_queue_takes_spans() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let mut srq = b.pd.shared_receive_queue(2, 1).unwrap();
    a.qp = a.pd.queue_pair(QpKind::Reliable).build(&a.port, &a.cq).unwrap();
    let builder = b.pd.queue_pair(QpKind::Reliable).shared_receives(&srq);
    b.qp = builder.build(&b.port, &b.cq).unwrap();
    connect(&a.qp, &b.qp);
    let region = b.pd.shared_region(8, Access::empty()).unwrap();
    srq.post_receive_into(&region.span(0..0).unwrap(), 0).unwrap();
    srq.post_receive_into(&region.span(..).unwrap(), 1).unwrap();
    assert!(srq.post_receive_into(&region.span(..).unwrap(), 2).unwrap_err().is_back_pressure());
    for (tag, message) in [(0, &[][..]), (1, &9_u64.to_ne_bytes())] {
        a.run(SendRequest::send_inline(message)).check().unwrap();
        let done = b.done();
        assert_eq!((done.tag(), done.received_len()), (tag, message.len()));
    }
    assert_eq!(region.load(0).unwrap(), 9);
}

#[test]
fn a_raw_address_and_key_are_posted_as_they_are() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair_with(|pd| pd.queue_pair(QpKind::Reliable).inline_receives(false));
    let (from, to) = (a.buffer(b"hello"), b.buffer(b"....."));
    // SAFETY: both buffers outlive the requests, and are left alone until those have ended.
    let [source, wrong, sink] = unsafe {
        [
            a.pd.raw_span(from.address() + 1, from.key(), 3),
            a.pd.raw_span(from.address(), from.key() ^ 1, 3),
            b.pd.raw_span(to.address(), to.key(), 5),
        ]
    };
    let mut usual = b.pd.queue_pair(QpKind::Reliable).build(&b.port, &b.cq).unwrap();
    assert_eq!(usual.post_receive_into(&sink, 0).unwrap_err().error(), PostError::InlineReceives);
    b.qp.post_receive_into(&sink, 0).unwrap();
    a.run(SendRequest::send(&source)).check().unwrap();
    assert_eq!(b.done().received_len(), 3);
    assert_eq!(*to, *b"ell..");
    assert_eq!(a.run(SendRequest::send(&wrong)).status(), Err(WorkError::LocalProtection));
}
