//! Moving data over a connection.

use ferrib::verbs::*;

use crate::rig::{Rig, noise};

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
const SIZES: [usize; 7] = [0, 1, 4095, 4096, 4097, 12_288, 1_500_001];

#[test]
fn a_send_of_any_size_arrives_whole() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        for (size, tag) in SIZES.into_iter().zip(10..) {
            let message = noise(size, tag);
            b.qp.post_receive(b.pd.buffer(size + 100).unwrap(), tag + 100).unwrap();
            let sent = a.run(SendRequest::send(a.buffer(&message)).tag(tag));
            assert_eq!(
                (sent.status(), sent.tag(), sent.operation()),
                (Ok(()), tag, Operation::Send)
            );
            assert!(sent.bytes() == message);
            let received = b.done();
            assert_eq!((received.tag(), received.qp()), (tag + 100, b.qp.number()));
            assert_eq!((received.received_len(), received.immediate()), (size, None));
            assert!(received.bytes() == message);
        }
    });
}

#[test]
fn what_is_written_is_read_back() {
    Rig::every_way(|rig| {
        let (mut a, b) = rig.pair();
        let region = b.pd.shared_region(2 << 20, REMOTE).unwrap();
        for size in SIZES {
            let (data, there) = (noise(size, 1), region.remote().slice(3, size as u64).unwrap());
            assert_eq!(a.run(SendRequest::write(a.buffer(&data), there)).status(), Ok(()));
            let mut seen = vec![0xff; size + 4];
            region.read(0, &mut seen).unwrap();
            assert!(seen == [&[0; 3][..], &data, &[0]].concat(), "{size} bytes written");

            let data = noise(size, 2);
            region.write(3, &data).unwrap();
            let read = a.run(SendRequest::read(a.buffer(&vec![0; size]), there));
            assert!(read.status().is_ok() && read.bytes() == data, "{size} bytes read");
        }
    });
}

#[test]
fn inline_data_of_every_length_survives_the_ring_wrapping() {
    let rig = Rig::new();
    let (mut a, mut b) =
        rig.pair_with(|pd| pd.queue_pair(QpKind::Reliable).depth(2, 2).max_inline(300));
    let mut buffer = b.pd.buffer(300).unwrap();
    for len in 0..=300 {
        b.qp.post_receive(buffer, 0).unwrap();
        let message = noise(len, 3);
        assert!(
            a.run(SendRequest::send_inline(&message))
                .into_result()
                .unwrap()
                .into_buffer()
                .is_none()
        );
        buffer = b.done().into_buffer().unwrap();
        assert_eq!(*buffer, message);
    }
    let rejected = a.qp.post_send(SendRequest::send_inline(&[0; 301])).unwrap_err();
    assert_eq!(rejected.error(), PostError::InlineTooLong);
}

#[test]
fn chained_buffers_gather_and_scatter() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair_with(|pd| pd.queue_pair(QpKind::Reliable).max_pieces(3));
    let scatter = b.buffer(&[0; 4]).chain(b.buffer(&[0; 5])).chain(b.buffer(&[0; 6]));
    b.qp.post_receive(scatter, 0).unwrap();
    let gather = a.buffer(b"ab").chain(a.buffer(b"")).chain(a.buffer(b"cdefg"));
    let gather = a.run(SendRequest::send(gather)).into_result().unwrap().into_buffer().unwrap();
    let received = b.done().into_buffer().unwrap();
    assert_eq!(
        received.pieces().map(|piece| &piece[..]).collect::<Vec<_>>(),
        [&b"abcd"[..], b"efg", b""]
    );

    let rejected = a.qp.post_send(SendRequest::send(gather.chain(a.buffer(b"h")))).unwrap_err();
    assert_eq!(rejected.error(), PostError::TooManyPieces);
    assert_eq!(rejected.into_inner().unwrap().pieces().count(), 4);
}

#[test]
fn immediate_data_comes_with_sends_and_writes_on_both_transports() {
    for kind in [QpKind::Reliable, QpKind::Unreliable] {
        let rig = Rig::new();
        let (mut a, mut b) = rig.pair_with(|pd| pd.queue_pair(kind));
        let region = b.pd.shared_region(9000, Access::REMOTE_WRITE).unwrap();
        (0..2).for_each(|tag| b.qp.post_receive(b.buffer(b"old"), tag).unwrap());
        a.qp.post_send(SendRequest::send_inline(b"hi").immediate(0x0102_0304)).unwrap();
        let write = SendRequest::write(a.buffer(&[7; 9000]), region.remote()).immediate(5);
        a.qp.post_send(write).unwrap();

        let sent = b.done();
        assert_eq!((sent.bytes(), sent.immediate()), (&b"hi"[..], Some(0x0102_0304)));
        let written = b.done();
        assert_eq!((written.operation(), written.immediate()), (Operation::ReceiveWrite, Some(5)));
        assert_eq!((written.received_len(), written.bytes()), (9000, &[][..]));
        assert_eq!(region.load(8992).unwrap(), 0x0707_0707_0707_0707);
    }
}

#[test]
fn atomics_return_the_earlier_value() {
    let rig = Rig::new();
    let (mut a, b) = rig.pair();
    let region = b.pd.shared_region(16, Access::REMOTE_ATOMIC).unwrap();
    let word = region.remote().slice(8, 8).unwrap();
    region.store(8, 0xff).unwrap();
    let result = || a.pd.buffer(8).unwrap();
    let requests = [
        (SendRequest::fetch_add(result(), word, 2), 0xff, 0x101),
        (SendRequest::compare_swap(result(), word, 7, 8), 0x101, 0x101),
        (SendRequest::compare_swap(result(), word, 0x101, 9), 0x101, 9),
    ];
    let askew = SendRequest::fetch_add(result(), region.remote().slice(4, 8).unwrap(), 1);
    for (request, before, after) in requests {
        assert_eq!(a.run(request).fetched(), Some(before));
        assert_eq!(region.load(8).unwrap(), after);
    }
    assert_eq!(a.qp.post_send(askew).unwrap_err().error(), PostError::AtomicShape);
}

#[test]
fn a_fenced_write_leaves_an_earlier_read_its_data() {
    let rig = Rig::new();
    let (mut a, b) = rig.pair();
    let (old, region) = (noise(1 << 20, 4), b.pd.shared_region(1 << 20, REMOTE).unwrap());
    region.write(0, &old).unwrap();
    let (into, tail) =
        (a.pd.buffer(1 << 20).unwrap(), region.remote().slice((1 << 20) - 8, 8).unwrap());
    let mut batch = a.qp.batch();
    batch.post_send(SendRequest::read(into, region.remote())).unwrap();
    batch.post_send(SendRequest::write_inline(&[0; 8], tail).fenced()).unwrap();
    drop(batch);
    assert!(a.done().bytes() == old);
    assert_eq!(a.done().operation(), Operation::Write);
    assert_eq!(region.load((1 << 20) - 8).unwrap(), 0);
}

#[test]
fn waiting_on_a_shared_word_sees_the_peers_write() {
    Rig::every_way(|rig| {
        let (mut a, b) = rig.pair();
        let region = b.pd.shared_region(8, REMOTE).unwrap();
        let silence = region.wait_for_change(0, 0, std::time::Duration::from_millis(1));
        assert_eq!(silence.unwrap_err().kind(), ErrorKind::TimedOut);
        a.qp.post_send(SendRequest::write_inline(&42_u64.to_ne_bytes(), region.remote())).unwrap();
        assert_eq!(region.wait_for_change(0, 0, crate::rig::PATIENCE).unwrap(), 42);
        assert!(
            region.load(4).is_err() && region.load(8).is_err() && region.write(1, &[0; 8]).is_err()
        );
    });
}

#[test]
fn the_callers_own_memory_can_be_registered() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let mut memory = vec![0_u8; 10_000];
    // SAFETY: the vector is left alone until the buffer has been dropped, with its completion.
    let buffer = unsafe { b.pd.foreign_buffer((&mut memory[13..9000]).into()) }.unwrap();
    b.qp.post_receive(buffer, 0).unwrap();
    let message = noise(8987, 5);
    a.qp.post_send(SendRequest::send(a.buffer(&message))).unwrap();
    drop(b.done());
    assert!(memory == [&[0; 13][..], &message, &[0; 1000]].concat());
}

#[test]
fn a_copy_to_any_range_of_a_shared_region_spares_its_neighbours() {
    let rig = Rig::new();
    let region = rig.port("a").device().create_pd().unwrap().shared_region(27, REMOTE).unwrap();
    let (mut expected, mut seen) = ([0; 27], [0; 27]);
    for (start, end) in (0..=27).flat_map(|end| (0..=end).map(move |start| (start, end))) {
        let data = noise(end - start, (start * 32 + end) as u64);
        region.write(start, &data).unwrap();
        expected[start..end].copy_from_slice(&data);
        region.read(start, &mut seen[start..end]).unwrap();
        assert_eq!(seen[start..end], data);
        region.read(0, &mut seen).unwrap();
        assert_eq!(seen, expected);
    }
}
