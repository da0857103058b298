//! What objects are granted, remember and refuse.

use ferrib_hca::ErrorKind;
use ferrib_hca::attributes::QpState;
use ferrib_hca::mlx5::layout::{CreateCqIn, CreateQpIn, CreateRmpIn, Layout};
use ferrib_hca::provider::{QpChange, QpMask};

use ferrib_hca::mlx5::layout::Opcode;
use ferrib_sim::internal::{Fault, Status, When};

use super::*;

type Opened = (Bench, Arc<dyn Provider>, Arc<dyn Pd>, Arc<dyn Cq>);

fn open() -> Opened {
    let bench = Bench::new(Profile::default());
    let adapter = bench.open().unwrap();
    let pd = adapter.create_pd().unwrap();
    let cq = adapter.create_cq(64).unwrap();
    (bench, adapter, pd, cq)
}

#[test]
fn a_query_returns_what_the_transitions_set() {
    let (bench, adapter, pd, cq) = open();
    let qp = ready_qp(&adapter, &pd, config(QpKind::Reliable, &cq)).unwrap();
    let (found, peer) = (qp.query().unwrap(), peer());
    assert_eq!((found.state, found.address), (QpState::ReadyToSend, peer.address));
    assert_eq!((found.peer_qpn, found.mtu), (peer.qpn, Some(peer.mtu)));
    assert_eq!((found.send_psn, found.receive_psn), (sending().psn, peer.psn));
    assert_eq!((found.ack_timeout, found.retries, found.rnr_retries), (14, 6, 7));
    assert_eq!((found.initiator_depth, found.responder_resources), (2, 4));
    assert_eq!(found.access, Access::all() - Access::LOCAL_WRITE);

    let access = Some(Access::REMOTE_READ);
    qp.transition(&Transition::Update { qkey: None, access, min_rnr_timer: Some(3) }).unwrap();
    let found = qp.query().unwrap();
    assert_eq!((found.access, found.min_rnr_timer), (Access::REMOTE_READ, 3));
    for (transition, state) in [
        (Transition::Error, QpState::Error),
        (Transition::Reset, QpState::Reset),
        (INIT, QpState::Init),
        (INIT, QpState::Init),
    ] {
        qp.transition(&transition).unwrap();
        assert_eq!(qp.query().unwrap().state, state);
    }
    bench.assert_blameless();
}

#[test]
fn completion_queues_have_their_own_doorbell_pages_until_there_are_sixteen() {
    let (bench, adapter, pd, first) = open();
    let monitor = &bench.monitor;
    monitor.log_commands();
    let create = || {
        let cq = adapter.create_cq(8).unwrap();
        let page =
            CreateCqIn::parse(&monitor.take_commands().pop().unwrap().input).cqc().uar_page();
        let _qp = adapter.create_qp(&pd, config(QpKind::Reliable, &cq)).unwrap();
        let qp = CreateQpIn::parse(&monitor.take_commands().pop().unwrap().input);
        assert_eq!(qp.qpc().uar_page(), page);
        (page, cq)
    };
    drop(first);
    monitor.inject(Fault::Refuse(Status::NoResources), When::Opcode(Opcode::ALLOC_UAR.0));
    let (adapters_own, _short) = create();

    let mut queues = Vec::from_iter((0..32).map(|_| create()));
    queues.sort_by_key(|(page, _)| *page);
    let users = queues.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
    assert!(users.eq([2; 16]) && queues.iter().all(|(page, _)| *page != adapters_own));
    bench.assert_blameless();
}

#[test]
fn sizes_are_rounded_up_and_either_queue_may_be_missing() {
    let (bench, adapter, pd, cq) = open();
    let last_command = || bench.monitor.take_commands().pop().unwrap().input;
    assert_eq!(1 << CreateCqIn::parse(&last_command()).cqc().log_cq_size(), 128);
    let sized = |send_depth, receive_depth, max_sges| {
        let config =
            QpConfig { send_depth, receive_depth, max_sges, ..config(QpKind::Unreliable, &cq) };
        let qp = adapter.create_qp(&pd, config).unwrap();
        let context = *CreateQpIn::parse(&last_command()).qpc();
        // SAFETY: each ring is asked for once, and dropped before the QP.
        let (sends, receives) = unsafe { (qp.send_ring().is_some(), qp.receive_ring().is_some()) };
        let receive_size = (1 << context.log_rq_size(), 16 << context.log_rq_stride());
        (sends.then_some(1 << context.log_sq_size()), receives.then_some(receive_size))
    };
    // A send of three SGEs takes two WQEBBs.
    assert_eq!(sized(5, 100, 3), (Some(16), Some((128, 64))));
    assert_eq!(sized(0, 1, 1), (None, Some((4, 16))));
    assert_eq!(sized(1, 0, 0), (Some(1), None));
    bench.assert_blameless();
}

#[test]
fn keys_are_made_and_shared_queues_answer_queries() {
    let (bench, adapter, pd, _) = open();
    let memory = Arc::new(adapter.dma().alloc(3 << 20, 4096).unwrap());
    let key = adapter.create_key(&pd, part(memory, 1..3 << 20, Access::all())).unwrap();
    assert_ne!(key.index(), adapter.create_unbound_key(&pd).unwrap().index());
    key.destroy().unwrap();
    let srq = adapter.create_srq(&pd, 16, 2).unwrap();
    let command = bench.monitor.take_commands().pop().unwrap();
    let ring = *CreateRmpIn::parse(&command.input).ctx().wq();
    assert_eq!((1 << ring.log_wq_sz(), 1 << ring.log_wq_stride()), (32, 64));
    assert_eq!(srq.limit(), Ok(0));
    bench.assert_blameless();
}

#[test]
fn bad_input_never_reaches_the_firmware() {
    let (bench, adapter, pd, cq) = open();
    let (_other_bench, other, foreign_pd, foreign_cq) = open();
    let foreign_memory = Arc::new(other.dma().alloc(64, 64).unwrap());
    let memory = Arc::new(adapter.dma().alloc(64, 64).unwrap());
    let reliable = || config(QpKind::Reliable, &cq);
    let qp = adapter.create_qp(&pd, reliable()).unwrap();
    qp.transition(&INIT).unwrap();
    let connect = |spoil: fn(&mut Peer)| {
        let mut peer = peer();
        spoil(&mut peer);
        qp.transition(&Transition::ReadyToReceive(Some(peer))).err()
    };
    let before = bench.monitor.command_count();
    let errors = [
        adapter.create_cq(u32::MAX).err(),
        adapter.create_srq(&pd, u32::MAX, 1).err(),
        adapter.create_srq(&pd, 1, u32::MAX).err(),
        adapter.create_key(&pd, part(memory.clone(), 0..65, Access::empty())).err(),
        adapter.create_key(&pd, part(foreign_memory, 0..64, Access::empty())).err(),
        adapter.create_unbound_key(&foreign_pd).err(),
        adapter.create_key(&pd, part(memory, 8..8, Access::empty())).err(),
        adapter.create_qp(&pd, QpConfig { port: 2, ..reliable() }).err(),
        adapter.create_qp(&pd, QpConfig { send_depth: u32::MAX, ..reliable() }).err(),
        adapter.create_qp(&pd, QpConfig { max_sges: 1000, ..reliable() }).err(),
        adapter.create_qp(&pd, QpConfig { send_cq: foreign_cq, ..reliable() }).err(),
        qp.transition(&Transition::ReadyToSend(sending())).err(),
        qp.transition(&Transition::ReadyToReceive(None)).err(),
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

/// The masks are those of rdma-core's `ibv_modify_qp` manual page.
#[test]
fn a_change_needs_exactly_the_attributes_that_the_specification_names() {
    use QpMask as M;

    let (bench, adapter, pd, cq) = open();
    let wanted = ready_qp(&adapter, &pd, config(QpKind::Reliable, &cq)).unwrap().query().unwrap();
    let peer = M::ADDRESS | M::MTU | M::PEER_QPN | M::RECEIVE_PSN;
    let retries = M::ACK_TIMEOUT | M::RETRIES | M::RNR_RETRIES;
    let reliable = [
        M::PKEY_INDEX | M::ACCESS,
        peer | M::RESPONDER_RESOURCES | M::MIN_RNR_TIMER,
        M::SEND_PSN | M::INITIATOR_DEPTH | retries,
    ];
    for (kind, masks, foreign) in [
        (QpKind::Reliable, reliable, M::QKEY),
        (QpKind::Unreliable, [M::PKEY_INDEX | M::ACCESS, peer, M::SEND_PSN], M::MIN_RNR_TIMER),
        (QpKind::Datagram, [M::PKEY_INDEX | M::QKEY, M::empty(), M::SEND_PSN], M::ACCESS),
    ] {
        let qp = adapter.create_qp(&pd, config(kind, &cq)).unwrap();
        let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        for (state, mask) in states.into_iter().zip(masks) {
            let modify = |mask| {
                let mut attributes = wanted.clone();
                attributes.state = state;
                qp.modify(&QpChange { attributes, mask: mask | M::STATE, ..QpChange::to(state) })
            };
            let before = bench.monitor.command_count();
            for wrong in mask.iter().map(|needed| mask - needed).chain([mask | foreign]) {
                let error = modify(wrong).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput, "{kind} to {state}: {wrong:?}");
            }
            assert_eq!(bench.monitor.command_count(), before);
            modify(mask).unwrap();
        }
        if kind == QpKind::Reliable {
            assert_eq!(qp.query().unwrap(), wanted);
        }
    }
    bench.assert_blameless();
}
