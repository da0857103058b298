//! An Ethernet port's raw queue, its address lists and forced loopback.

use ferrib_hca::ErrorKind;
use ferrib_hca::bus::Iova;
use ferrib_hca::mlx5::layout::segments::{Cqe, Ownership, cqe_kind, syndrome};
use ferrib_hca::mlx5::layout::{RoceCap, capability_type, roce_version};
use ferrib_hca::provider::RawQueue;
use ferrib_sim::internal::ProfileExt;

use super::host::Host;
use super::*;

const MOMENT: Duration = Duration::from_millis(100);
const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];

/// Sends a frame with the EtherType of ARP, and says whether it came back.
fn comes_back(
    bench: &Bench,
    adapter: &Arc<dyn Provider>,
    queue: &mut Box<dyn RawQueue>,
    to: [u8; 6],
) -> bool {
    let frame = [&to[..], &[2; 6], &[0x08, 0x06], &[7; 100]].concat();
    bench.events(adapter, MOMENT);
    queue.send(frame.clone()).unwrap();
    bench.events(adapter, MOMENT);
    queue.receive().unwrap() == Some(frame)
}

#[test]
fn a_raw_queue_gets_its_own_broadcasts_and_the_groups_that_it_listens_to() {
    let bench = Bench::ethernet(Profile::default());
    let adapter = bench.open().unwrap();
    let mut queue = adapter.create_raw_queue(1, &[ALL_NODES, BROADCAST]).unwrap();
    let arrivals = [BROADCAST, ALL_NODES, [0x33, 0x33, 0, 0, 0, 2]]
        .map(|to| comes_back(&bench, &adapter, &mut queue, to));
    assert_eq!(arrivals, [true, true, false]);
    drop((queue, adapter));
    bench.assert_blameless();
}

#[test]
fn a_multicast_list_that_is_too_short_keeps_the_broadcast_address() {
    let bench = Bench::ethernet(Profile::default().capability("log_max_current_mc_list", 0));
    let adapter = bench.open().unwrap();
    let mut queue = adapter.create_raw_queue(1, &[ALL_NODES, BROADCAST]).unwrap();
    assert!(comes_back(&bench, &adapter, &mut queue, BROADCAST));
    bench.assert_blameless();
}

#[test]
fn a_groups_mac_stays_listed_until_its_last_user_has_gone() {
    let bench = Bench::ethernet(Profile::default().virtual_function(true));
    let adapter = bench.open().unwrap();
    let mut queue = adapter.create_raw_queue(1, &[]).unwrap();
    let (pd, cq) = (adapter.create_pd().unwrap(), adapter.create_cq(64).unwrap());
    let [first, second] =
        [(); 2].map(|()| ready_qp(&adapter, &pd, config(QpKind::Datagram, &cq)).unwrap());
    first.attach(GROUP).unwrap();
    second.attach(GROUP).unwrap();
    first.detach(GROUP).unwrap();
    assert!(comes_back(&bench, &adapter, &mut queue, ALL_NODES));
    drop(second);
    assert!(!comes_back(&bench, &adapter, &mut queue, ALL_NODES));
    bench.assert_blameless();
}

#[test]
fn only_the_receive_errors_that_stop_a_raw_queue_fail_the_adapter() {
    for (code, is_fatal) in [(syndrome::LOCAL_LENGTH, false), (syndrome::LOCAL_PROTECTION, true)] {
        let bench = Bench::ethernet(Profile::default());
        let host = Host::new(&bench, usize::MAX);
        let adapter = provider::open(host.clone(), bench.runtime().clone()).unwrap();
        let mut queue = adapter.create_raw_queue(1, &[]).unwrap();
        let commands = bench.monitor.take_commands();
        let creation = commands.iter().find(|it| Opcode(it.opcode) == Opcode::CREATE_CQ).unwrap();
        // Linux's `create_cq_in` lists the pages from byte 0x110.
        let ring = Iova(u64::from_be_bytes(*creation.input[0x110..].first_chunk().unwrap()));
        let mut cqe = Cqe::default();
        cqe.as_error_mut().syndrome = code;
        cqe.ownership = Ownership::new(cqe_kind::RECEIVE_ERROR, false);
        host.write_as_device(ring, cqe);
        assert_eq!(queue.receive().is_err(), is_fatal);
        assert_eq!(adapter.check().err().is_some(), is_fatal);
    }
}

#[test]
fn forced_loopback_is_not_asked_of_a_card_that_does_not_offer_it() {
    let roce = *RoceCap::new().set_roce_version(1 << roce_version::V2);
    let profile = (0..2).fold(Profile::default(), |profile, current| {
        profile.capability_page(capability_type::ROCE << 1 | current, roce.bytes())
    });
    let bench = Bench::ethernet(profile);
    let adapter = bench.open().unwrap();
    let cq = adapter.create_cq(64).unwrap();
    let qp =
        adapter.create_qp(&adapter.create_pd().unwrap(), config(QpKind::Reliable, &cq)).unwrap();
    qp.transition(&INIT).unwrap();
    let mut peer = peer();
    peer.forced_loopback = true;
    let error = qp.transition(&Transition::ReadyToReceive(Some(peer))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    bench.assert_blameless();
}
