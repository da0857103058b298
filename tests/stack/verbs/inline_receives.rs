//! Short messages that the device puts in their completions.

use ferrib::verbs::*;

use crate::rig::{Rig, noise};

const UNTOUCHED: u8 = 0xee;

#[test]
fn a_message_of_any_length_lands_where_the_device_would_have_put_it() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair_with(|pd| pd.queue_pair(QpKind::Reliable).max_pieces(2));
        let region = b.pd.shared_region(48, Access::empty()).unwrap();
        for len in 0..=34 {
            let message = noise(len, len as u64);
            let mut expected = [UNTOUCHED; 40];
            expected[..len].copy_from_slice(&message);
            region.write(0, &[UNTOUCHED; 48]).unwrap();
            let chain = b.buffer(&[UNTOUCHED; 5]).chain(b.buffer(&[UNTOUCHED; 35]));
            b.qp.post_receive(b.buffer(&[UNTOUCHED; 40]), 0).unwrap();
            b.qp.post_receive(chain, 0).unwrap();
            b.qp.post_receive_into(&region.span(3..43).unwrap(), 0).unwrap();
            for request in [SendRequest::send_inline(&message), SendRequest::send_inline(&message)]
            {
                a.run(request).check().unwrap();
            }
            a.run(SendRequest::send_inline(&message).immediate(7)).check().unwrap();

            for _ in 0..2 {
                let mut rest = b.done().into_buffer();
                let (mut contents, mut whole) = (Vec::new(), Vec::new());
                while let Some(mut piece) = rest {
                    rest = piece.unchain();
                    contents.extend_from_slice(&piece);
                    piece.reset();
                    whole.extend_from_slice(&piece);
                }
                assert_eq!((&contents, &whole[..]), (&message, &expected[..]));
            }
            let done = b.done();
            assert_eq!((done.received_len(), done.immediate()), (len, Some(7)));
            let mut whole = [0; 40];
            region.read(3, &mut whole).unwrap();
            assert_eq!(whole, expected);
        }
    });
}

#[test]
fn a_short_message_reaches_memory_only_as_it_is_polled_unless_that_is_turned_off() {
    for (is_on, len, is_late) in [(true, 32, true), (true, 33, false), (false, 32, false)] {
        let rig = Rig::new();
        let (mut a, mut b) =
            rig.pair_with(|pd| pd.queue_pair(QpKind::Reliable).inline_receives(is_on));
        let region = b.pd.shared_region(40, Access::empty()).unwrap();
        b.qp.post_receive_into(&region.span(..).unwrap(), 0).unwrap();
        a.run(SendRequest::send_inline(&vec![0xff; len])).check().unwrap();
        assert_eq!(region.load(0).unwrap() == 0, is_late);
        b.done().check().unwrap();
        assert_eq!(region.load(0).unwrap(), u64::MAX);
    }
}

#[test]
fn a_short_message_that_does_not_fit_fails_at_both_ends() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    b.qp.post_receive(b.buffer(b"four"), 0).unwrap();
    let status = a.run(SendRequest::send_inline(b"five!")).status();
    assert_eq!(status, Err(WorkError::RemoteInvalidRequest));
    assert_eq!(b.next().status(), Err(WorkError::LocalLength));
}
