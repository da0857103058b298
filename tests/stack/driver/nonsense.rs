//! Completion entries that no working adapter writes, put straight into a CQ's ring.

use ferrib::verbs::{BufferPool, ErrorKind, SendRequest, WorkError};
use ferrib_hca::bus::Iova;
use ferrib_hca::mlx5::layout::segments::{Cqe, Ownership, cqe_kind};

use super::host::Host;
use super::*;
use crate::rig::End;

/// A QP with two sends outstanding to a peer that never answers, and one receive.
struct Waiting {
    end: End,
    pool: BufferPool,
    ring: Iova,
    host: Arc<Host>,
    bench: Bench,
}

impl Waiting {
    fn new() -> Self {
        let bench = Bench::new(Profile::default());
        let host = Host::new(&bench, usize::MAX);
        let device = ferrib::verbs::internal::open(host.clone(), bench.runtime().clone()).unwrap();
        let mut end = End::new(device.port(1).unwrap(), |pd| pd.queue_pair(QpKind::Reliable));
        let commands = bench.monitor.take_commands();
        let creation = commands.iter().find(|it| Opcode(it.opcode) == Opcode::CREATE_CQ).unwrap();
        // Linux's `create_cq_in` lists the pages from byte 0x110.
        let ring = Iova(u64::from_be_bytes(*creation.input[0x110..].first_chunk().unwrap()));
        end.qp.control().connect(&peer(), &sending()).unwrap();
        let pool = end.pd.pool(8, 3).unwrap();
        (0..2).for_each(|_| end.qp.post_send(SendRequest::send(pool.take().unwrap())).unwrap());
        end.qp.post_receive(pool.take().unwrap(), 0).unwrap();
        Self { end, pool, ring, host, bench }
    }

    fn forge(&self, position: usize, qpn: Qpn, kind: u8, index: u16) {
        let mut cqe = Cqe::default();
        cqe.set_queue(qpn, 0);
        (cqe.wqe_counter, cqe.len) = (index.into(), u32::MAX.into());
        cqe.ownership = Ownership::new(kind, false);
        self.host.write_as_device(self.ring + position * size_of::<Cqe>(), cqe);
    }
}

#[test]
fn an_entry_that_fits_no_request_ends_the_device_and_each_request_once() {
    use cqe_kind::{RECEIVE, RECEIVE_ERROR, SEND, SEND_ERROR};

    /// The kinds and indices of entries, of which all but the last are plausible.
    type Entries = &'static [(u8, u16)];
    let cases: [(&str, u32, Entries); 8] = [
        ("another QP", 1, &[(SEND, 0)]),
        ("an unknown kind", 0, &[(7, 0)]),
        ("a send that was never posted", 0, &[(SEND, 2)]),
        ("the failure of such a send", 0, &[(SEND_ERROR, 0xffff)]),
        ("a signalled send that is passed over", 0, &[(SEND, 1)]),
        ("one send twice", 0, &[(SEND, 0), (SEND, 0)]),
        ("a receive too many", 0, &[(RECEIVE, 0), (RECEIVE, 1)]),
        ("the failure of such a receive", 0, &[(RECEIVE, 0), (RECEIVE_ERROR, 1)]),
    ];
    for (case, qpn_offset, entries) in cases {
        let mut it = Waiting::new();
        let qpn = Qpn::new(it.end.qp.number().get() + qpn_offset);
        for (position, &(kind, index)) in entries.iter().enumerate() {
            it.forge(position, qpn, kind, index);
        }
        let ended = Vec::from_iter(std::iter::from_fn(|| Some(it.end.cq.poll()?.status())));
        let mut expected = vec![Ok(()); entries.len() - 1];
        expected.resize(3, Err(WorkError::DeviceFailed));
        assert_eq!((ended, it.pool.available()), (expected, 3), "{case}");
        assert!(!it.bench.is_bus_master(), "{case}");
        let error = it.end.port.device().check().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceFailed);
        assert!(error.to_string().contains(&format!("of QP {qpn}")), "{case}: {error}");
    }
}

#[test]
fn a_length_beyond_the_buffer_is_not_passed_on() {
    let mut it = Waiting::new();
    it.forge(0, it.end.qp.number(), cqe_kind::RECEIVE, 0);
    let received = it.end.done();
    assert_eq!((received.received_len(), received.bytes().len()), (8, 8));
}

#[test]
fn an_entry_for_a_shared_receive_that_is_not_posted_ends_the_device() {
    // The one receive has index 0, the spare has 1, and the ring ends after 3.
    for index in [1, 2, 4, 0xffff] {
        let mut it = Waiting::new();
        let mut shared = it.end.pd.shared_receive_queue(2, 1).unwrap();
        let builder = it.end.pd.queue_pair(QpKind::Reliable).shared_receives(&shared);
        let qp = builder.build(&it.end.port, &it.end.cq).unwrap();
        shared.post_receive(it.end.pd.buffer(8).unwrap(), 0).unwrap();
        it.forge(0, qp.number(), cqe_kind::RECEIVE, index);
        let ended = Vec::from_iter(std::iter::from_fn(|| Some(it.end.cq.poll()?.status())));
        assert_eq!(ended, [Err(WorkError::DeviceFailed); 4], "index {index}");
        assert!(!it.bench.is_bus_master(), "index {index}");
    }
}
