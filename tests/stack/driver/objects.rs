//! What objects are granted, remember and refuse.

use ferrib_hca::ErrorKind;
use ferrib_hca::attributes::QpState;

use super::*;

fn open() -> (Bench, Arc<Pd>, Arc<Cq>) {
    let bench = Bench::new(Profile::default());
    let adapter = bench.open().unwrap();
    (bench, Pd::new(&adapter).unwrap(), Cq::new(&adapter, 64).unwrap())
}

#[test]
fn a_query_returns_what_the_transitions_set() {
    let (bench, pd, cq) = open();
    let qp = ready_qp(&pd, config(QpKind::Reliable, &cq)).unwrap();
    let (found, peer) = (qp.query().unwrap(), peer());
    assert_eq!((found.state, found.address), (QpState::ReadyToSend, peer.address));
    assert_eq!((found.peer_qpn, found.mtu), (peer.qpn, Some(peer.mtu)));
    assert_eq!((found.send_psn, found.receive_psn), (sending().psn, peer.psn));
    assert_eq!((found.ack_timeout, found.retries, found.rnr_retries), (14, 6, 7));
    assert_eq!((found.initiator_depth, found.responder_resources), (2, 4));
    assert_eq!(found.access, Access::all() - Access::LOCAL_WRITE);

    let access = Some(Access::REMOTE_READ);
    qp.modify(&Transition::Update { qkey: None, access, min_rnr_timer: Some(3) }).unwrap();
    let found = qp.query().unwrap();
    assert_eq!((found.access, found.min_rnr_timer), (Access::REMOTE_READ, 3));
    for (transition, state) in [
        (Transition::Error, QpState::Error),
        (Transition::Reset, QpState::Reset),
        (INIT, QpState::Init),
        (INIT, QpState::Init),
    ] {
        qp.modify(&transition).unwrap();
        assert_eq!(qp.query().unwrap().state, state);
    }
    bench.assert_blameless();
}

#[test]
fn sizes_are_rounded_up_and_either_queue_may_be_missing() {
    let (bench, pd, cq) = open();
    let sized = |send_blocks, receive_entries, receive_segments| {
        let config = QpConfig {
            send_blocks,
            receive_entries,
            receive_segments,
            ..config(QpKind::Reliable, &cq)
        };
        let qp = ready_qp(&pd, config).unwrap();
        (qp.send_geometry().blocks, qp.receive_geometry().map(|ring| (ring.entries, ring.stride)))
    };
    assert_eq!(sized(5, 100, 3), (8, Some((128, 64))));
    assert_eq!(sized(0, 1, 1), (0, Some((4, 16))));
    assert_eq!(sized(1, 0, 0), (1, None));
    assert_eq!(cq.geometry().entries, 128);
    bench.assert_blameless();
}

#[test]
fn keys_are_made_and_shared_queues_answer_queries() {
    let (bench, pd, _) = open();
    let memory = Arc::new(pd.adapter().dma().alloc(3 << 20, 4096).unwrap());
    let key = Key::new(&pd, memory, 1..3 << 20, Access::all()).unwrap();
    assert_ne!(key.index(), Key::unbound(&pd).unwrap().index());
    key.destroy().unwrap();
    let srq = Srq::new(&pd, 16, 2).unwrap();
    assert_eq!((srq.geometry().entries, srq.geometry().stride, srq.limit().unwrap()), (32, 64, 0));
    bench.assert_blameless();
}

#[test]
fn bad_input_never_reaches_the_firmware() {
    let (bench, pd, cq) = open();
    let (adapter, (_other_bench, _, foreign_cq)) = (pd.adapter(), open());
    let memory = Arc::new(adapter.dma().alloc(64, 64).unwrap());
    let reliable = || config(QpKind::Reliable, &cq);
    let qp = Qp::new(&pd, reliable()).unwrap();
    qp.modify(&INIT).unwrap();
    let connect = |spoil: fn(&mut Peer)| {
        let mut peer = peer();
        spoil(&mut peer);
        qp.modify(&Transition::ReadyToReceive(Some(peer))).err()
    };
    let before = bench.monitor.command_count();
    let errors = [
        Cq::new(adapter, u32::MAX).err(),
        Srq::new(&pd, u32::MAX, 1).err(),
        Srq::new(&pd, 1, u32::MAX).err(),
        Key::new(&pd, memory.clone(), 0..65, Access::empty()).err(),
        Key::new(&pd, memory, 8..8, Access::empty()).err(),
        Qp::new(&pd, QpConfig { port: 2, ..reliable() }).err(),
        Qp::new(&pd, QpConfig { send_blocks: u32::MAX, ..reliable() }).err(),
        Qp::new(&pd, QpConfig { receive_segments: 1000, ..reliable() }).err(),
        Qp::new(&pd, QpConfig { send_cq: foreign_cq, ..reliable() }).err(),
        qp.modify(&Transition::ReadyToSend(sending())).err(),
        qp.modify(&Transition::ReadyToReceive(None)).err(),
        connect(|peer| peer.address.lid = Lid::new(0)),
        connect(|peer| peer.address.service_level = 16),
        connect(|peer| peer.responder_resources = 255),
        connect(|peer| peer.pkey_index = Some(128)),
        qp.attach(GROUP).err(),
        qp.detach(GROUP).err(),
        adapter.gid(1, 4000).err(),
        adapter.port(0).err(),
    ];
    for (case, error) in errors.into_iter().enumerate() {
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::InvalidInput), "case {case}");
    }
    assert_eq!((bench.monitor.command_count(), qp.state()), (before, QpState::Init));
}
