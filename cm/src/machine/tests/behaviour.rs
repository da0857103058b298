//! One rule of the protocol a test.

use ferrib_wire::QKey;
use ferrib_wire::internal::cm::{
    DisconnectRequest, IpHeader, SidrReply, SidrRequest, SidrStatus, padded,
};

use super::*;
use crate::machine::MAX_CONNECTIONS;

#[test]
fn three_messages_connect_and_carry_private_data() {
    let mut pair = Pair::new();
    let client = pair.connect();
    pair.run(SECOND * 100);
    assert_eq!(pair.names(), "REQ REP RTU");
    assert_eq!(pair.seen[CLIENT][&client].peer_data, b'p');
    assert_eq!(pair.seen[SERVER][&pair.only(SERVER)].peer_data, b'q');
    assert!(pair.machines.iter().all(|machine| machine.deadline().is_none()));
}

#[test]
fn each_side_sends_from_the_psn_that_the_other_announced() {
    let mut pair = Pair::new();
    let client = pair.connect();
    pair.run(SECOND);
    let [Message::Request(request), Message::Reply(reply), _] = pair.sent[..] else { panic!() };
    let active = pair.seen[CLIENT][&client].qp_params.unwrap();
    let passive = pair.seen[SERVER][&pair.only(SERVER)].qp_params.unwrap();
    let (of_request, of_reply) = (request.starting_psn(), reply.starting_psn());
    assert_ne!(of_request, of_reply);
    assert_eq!((active.send_psn, active.receive_psn), (of_reply, of_request));
    assert_eq!((passive.send_psn, passive.receive_psn), (of_request, of_reply));
    assert_eq!((active.remote_qpn, passive.remote_qpn), (reply.qpn(), request.qpn()));
}

#[test]
fn read_depths_and_rnr_counts_cross_over() {
    let options = |resources, depth, rnr| {
        let options = Options::default().responder_resources(resources).initiator_depth(depth);
        options.rnr_retry_count(rnr)
    };
    let mut pair = Pair::new().undecided();
    let client = pair.connect_with(offer(7, options(4, 9, 1).retry_count(3)));
    pair.run(SECOND);
    let server = pair.only(SERVER);
    pair.accept_with(server, offer(8, options(2, 16, 5)));
    pair.run(SECOND);
    let qp_params = |side: usize, id| {
        let it = pair.seen[side][&id].qp_params.unwrap();
        [it.responder_resources, it.initiator_depth, it.rnr_retry_count, it.retry_count]
    };
    assert_eq!(qp_params(CLIENT, client), [4, 2, 5, 3]);
    assert_eq!(qp_params(SERVER, server), [2, 4, 1, 3]);
}

#[test]
fn a_silent_peer_gives_one_error_after_the_retries() {
    let mut pair = Pair::new();
    pair.wire = Box::new(|_| vec![]);
    let client = pair.connect_with(offer(7, Options::default().retries(2)));
    pair.assert_drains();
    assert_eq!(pair.names(), "REQ REQ REQ REJ");
    let &End::Unanswered { message: "REQ", sent: 3, waited } = pair.end(CLIENT, client) else {
        panic!()
    };
    assert!(waited >= Timeout::new(18).duration() * 3);
}

#[test]
fn any_one_lost_message_is_made_up_for() {
    for (lost, expected) in [
        ("REQ", "REQ REQ REP RTU DREQ DREP"),
        ("RTU", "REQ REP RTU REP RTU DREQ DREP"),
        ("DREQ", "REQ REP RTU DREQ DREQ DREP"),
        ("DREP", "REQ REP RTU DREQ DREP DREQ DREP"),
    ] {
        let mut pair = Pair::new();
        pair.lose(lost, 1);
        let client = pair.connect();
        pair.run(SECOND * 5);
        pair.close(CLIENT, client);
        pair.assert_drains();
        assert_eq!(pair.names(), expected);
        assert_eq!(pair.end(SERVER, pair.only(SERVER)), &End::Disconnected);
    }
}

#[test]
fn a_lost_reply_makes_no_second_request() {
    let mut pair = Pair::new();
    pair.lose("REP", 3);
    let client = pair.connect();
    pair.run(SECOND * 10);
    assert!(pair.is_up(CLIENT, client) && pair.is_up(SERVER, pair.only(SERVER)));
}

#[test]
fn lost_rtu_is_recovered_by_first_send() {
    let mut pair = Pair::new();
    pair.lose("RTU", usize::MAX);
    pair.connect();
    pair.run(LATENCY * 10);
    let server = pair.only(SERVER);
    assert!(!pair.is_up(SERVER, server));
    pair.machines[SERVER].establish(server);
    pair.run(SECOND * 100);
    assert!(pair.is_up(SERVER, server));
    assert_eq!(pair.names(), "REQ REP RTU");
}

#[test]
fn a_server_that_never_hears_an_rtu_disconnects_the_client() {
    let mut pair = Pair::new();
    pair.lose("RTU", usize::MAX);
    let client = pair.connect();
    pair.assert_drains();
    assert!(matches!(pair.end(SERVER, pair.only(SERVER)), End::Unanswered { message: "REP", .. }));
    assert_eq!(pair.end(CLIENT, client), &End::Disconnected);
}

#[test]
fn a_lost_reject_is_repeated_with_its_data() {
    let mut pair = Pair::new().undecided();
    pair.lose("REJ", 1);
    let client = pair.connect();
    pair.run(LATENCY);
    let server = pair.only(SERVER);
    pair.machines[SERVER].reject(pair.now, server, RejectReason::CONSUMER, [7; 148]);
    pair.assert_drains();
    assert_eq!(pair.names(), "REQ REJ REQ REJ");
    let End::Rejected(reject) = pair.end(CLIENT, client) else { panic!() };
    assert_eq!((reject.reason().get(), reject.private_data()), (28, [7; 148]));
    assert_eq!(pair.only(SERVER), server);
}

#[test]
fn a_request_that_no_listener_takes_is_rejected_with_reason_8() {
    let mut pair = Pair::new();
    pair.machines[SERVER].withdraw(SERVICE);
    let unknown = pair.connect();
    pair.run(SECOND);
    pair.machines[SERVER].listen(SERVICE, Admission::Ip([0, 0, 0, 0].into()), 8);
    let without_header = pair.connect();
    pair.assert_drains();
    assert_eq!([unknown, without_header].map(|id| pair.reason(CLIENT, id).get()), [8, 8]);
}

#[test]
fn an_ip_listener_takes_only_its_own_address() {
    let header = IpHeader::new("192.0.2.1:9".parse().unwrap(), [192, 0, 2, 2].into()).unwrap();
    let admits = |address: [u8; 4]| Admission::Ip(address.into()).admits(&header.emit(), &|_| true);
    assert!(admits([192, 0, 2, 2]) && admits([0, 0, 0, 0]) && !admits([192, 0, 2, 3]));
}

#[test]
fn an_mra_keeps_the_client_waiting_for_a_slow_server() {
    let mut pair = Pair::new().undecided();
    let client = pair.connect_with(offer(7, Options::default().retries(1)));
    pair.run(SECOND * 60);
    assert!(pair.names().starts_with("REQ REQ MRA"));
    pair.accept(pair.only(SERVER));
    pair.run(SECOND);
    assert!(pair.is_up(CLIENT, client));
}

#[test]
fn a_request_that_is_never_decided_is_rejected() {
    let mut pair = Pair::new().undecided();
    let client = pair.connect();
    pair.assert_drains();
    assert_eq!(pair.end(SERVER, pair.only(SERVER)), &End::Undecided);
    assert_eq!(pair.reason(CLIENT, client), RejectReason::NO_RESOURCES);
}

#[test]
fn a_cancelled_request_is_found_by_the_guid_in_its_reject() {
    let mut pair = Pair::new().undecided();
    let client = pair.connect();
    pair.run(LATENCY);
    pair.close(CLIENT, client);
    pair.run(LATENCY);
    assert_eq!(pair.reason(SERVER, pair.only(SERVER)), RejectReason::TIMEOUT);
    pair.assert_drains();
}

#[test]
fn a_reply_to_a_forgotten_request_is_rejected() {
    let mut pair = Pair::new().undecided();
    pair.lose("REJ", 1);
    let client = pair.connect();
    pair.close(CLIENT, client);
    pair.run(SECOND);
    pair.accept(pair.only(SERVER));
    pair.assert_drains();
    assert_eq!(pair.names(), "REQ REJ REP REJ");
}

#[test]
fn crossed_disconnects_end_both_sides_once() {
    let (mut pair, client, server) = Pair::connected();
    pair.close(CLIENT, client);
    pair.close(SERVER, server);
    pair.assert_drains();
    assert_eq!(pair.names(), "DREQ DREQ DREP DREP");
}

#[test]
fn timewait_lasts_for_the_ack_timeout() {
    let (mut pair, client, server) = Pair::connected();
    let start = pair.now;
    pair.close(CLIENT, client);
    pair.assert_drains();
    for (side, id) in [(CLIENT, client), (SERVER, server)] {
        let held = pair.seen[side][&id].released.unwrap() - start;
        // Twice the packet lifetime of 4.096 µs × 2¹⁶.
        assert_eq!(held.as_millis(), 536);
    }
}

#[test]
fn a_disconnect_from_a_dead_peer_ends_in_timewait() {
    let (mut pair, client, _) = Pair::connected();
    pair.wire = Box::new(|_| vec![]);
    pair.close(CLIENT, client);
    pair.run(SECOND * 30);
    assert_eq!(pair.sent.len(), 16);
    assert!(pair.machines[CLIENT].table.is_empty());
}

#[test]
fn a_disconnect_that_names_another_qp_is_ignored() {
    let (mut pair, client, server) = Pair::connected();
    let request = DisconnectRequest::new().with_local_id(client).with_remote_id(server);
    let mad = Message::from(request.with_remote_qpn(Qpn::new(9))).to_mad(1);
    pair.machines[SERVER].receive(pair.now, CLIENT, &mad, &|_| true);
    pair.run(SECOND);
    assert!(pair.is_up(SERVER, server) && pair.sent.is_empty());
}

#[test]
fn a_restarted_client_displaces_its_stale_connection() {
    let (mut pair, _, old) = Pair::connected();
    pair.machines[CLIENT] = machine(CLIENT, 99);
    let client = pair.connect_with(offer(101, Options::default()));
    pair.run(SECOND * 5);
    assert_eq!(pair.names(), "REQ REJ DREQ DREP REQ REP RTU");
    assert!(matches!(pair.sent[1], Message::Reject(reject) if reject.reason().get() == 10));
    assert_eq!(pair.end(SERVER, old), &End::Stale);
    assert!(pair.is_up(CLIENT, client));
}

#[test]
fn a_restarted_server_that_reuses_its_qp_ends_the_stale_connection() {
    let (pair, old, _) = Pair::connected();
    let mut pair = pair.undecided();
    pair.machines[SERVER] = machine(SERVER, 99);
    pair.machines[SERVER].listen(SERVICE, Admission::Any, 8);
    pair.seen[SERVER].clear();
    let client = pair.connect();
    pair.run(LATENCY);
    pair.accept_with(pair.only(SERVER), offer(102, Options::default()));
    pair.assert_drains();
    assert_eq!((pair.end(CLIENT, old), pair.end(CLIENT, client)), (&End::Stale, &End::Stale));
    assert_eq!(pair.reason(SERVER, pair.only(SERVER)), RejectReason::STALE_CONNECTION);
}

#[test]
fn a_full_backlog_is_silent_until_there_is_room() {
    let mut pair = Pair::new().undecided();
    pair.machines[SERVER].listen(SERVICE, Admission::Any, 1);
    let [_, second] = [pair.connect(), pair.connect()];
    pair.run(LATENCY * 10);
    assert_eq!(pair.names(), "REQ REQ");
    pair.accept(pair.only(SERVER));
    pair.undecided = None;
    pair.run(SECOND * 2);
    assert!(pair.is_up(CLIENT, second));
}

#[test]
fn a_full_backlog_that_does_not_move_refuses() {
    let mut pair = Pair::new().undecided();
    pair.machines[SERVER].listen(SERVICE, Admission::Any, 1);
    let [_, second] = [pair.connect(), pair.connect()];
    pair.run(SECOND * 3);
    assert_eq!(pair.reason(CLIENT, second), RejectReason::NO_RESOURCES);
}

#[test]
fn a_client_cannot_ask_to_be_waited_for_longer_than_others() {
    let mut pair = Pair::new();
    pair.lose("RTU", usize::MAX);
    pair.connect_with(offer(7, Options::default().response_timeout(SECOND * 17)));
    pair.run(SECOND * 86);
    let end = pair.end(SERVER, pair.only(SERVER));
    assert!(matches!(end, End::Unanswered { message: "REP", sent: 4, .. }), "{end:?}");
}

#[test]
fn a_flood_of_requests_is_refused_at_the_limit() {
    let (mut server, now) = (machine(SERVER, 1), Instant::now());
    server.listen(SERVICE, Admission::Any, usize::MAX);
    let request = ferrib_wire::internal::cm::Request::new().with_service_id(SERVICE);
    let mut refused = 0;
    for n in 1..=MAX_CONNECTIONS as u32 + 10 {
        let request = request.with_local_id(CommId(n)).with_qpn(Qpn::new(n));
        let origin = crate::machine::Origin { address: CLIENT, transaction_id: 0 };
        server.on_req(now, origin, request, &|_| true);
        if let Some(Output::Send(_, mad)) = server.next_output() {
            assert!(
                matches!(Message::parse(&mad), Ok(Message::Reject(it)) if it.reason().get() == 3)
            );
            refused += 1;
        }
    }
    assert_eq!((server.table.len(), refused), (MAX_CONNECTIONS, 10));
}

#[test]
fn a_client_that_confirms_nothing_leaves_room_for_another() {
    let (mut server, now, mut ids) = (machine(SERVER, 1), Instant::now(), 1..);
    server.listen(SERVICE, Admission::Any, 1);
    let request = ferrib_wire::internal::cm::Request::new().with_service_id(SERVICE);
    let mut is_accepted = |adapter| {
        let n = ids.next().unwrap();
        let request = request.with_ca_guid(Guid(adapter)).with_local_id(CommId(n));
        let origin = crate::machine::Origin { address: CLIENT, transaction_id: 0 };
        server.on_req(now, origin, request.with_qpn(Qpn::new(n)), &|_| true);
        let Some(Output::Event(id, _)) = server.outputs.drain(..).next_back() else { return false };
        let (reply, _) = server.prepare(id, &offer(n, Options::default())).unwrap();
        server.accept(now, reply);
        true
    };
    let accepted = [1, 2, 3].map(|adapter| (0..5000).filter(|_| is_accepted(adapter)).count());
    assert_eq!(accepted, [4096, 4096, 0]);
}

#[test]
fn requests_are_refused_while_4096_accepted_ones_are_unconfirmed() {
    let mut pair = Pair::new();
    pair.lose("RTU", 4096);
    (0..4096).for_each(|_| _ = pair.connect());
    pair.run(SECOND / 10);
    let refused = pair.connect();
    pair.run(SECOND * 2);
    assert_eq!(pair.reason(CLIENT, refused), RejectReason::NO_RESOURCES);
    let later = pair.connect();
    pair.run(SECOND);
    assert!(pair.is_up(CLIENT, later));
}

#[test]
fn a_datagram_service_is_located_despite_a_lost_reply() {
    let mut pair = Pair::new();
    pair.lose("SIDR_REP", 1);
    let advertised = SidrReply::new().with_service_id(ServiceId(5)).with_qpn(Qpn::new(9));
    let advertised = advertised.with_qkey(QKey(3)).with_private_data(padded(b"hi").unwrap());
    pair.machines[SERVER].advertise(Admission::Any, advertised);
    let [known, unknown] = [5, 6].map(|service| {
        let id = pair.machines[CLIENT].allocate().unwrap();
        let request = SidrRequest::new().with_request_id(id).with_service_id(ServiceId(service));
        pair.machines[CLIENT].locate(pair.now, SERVER, request, &Options::default());
        id
    });
    pair.assert_drains();
    assert_eq!(pair.end(CLIENT, known), &End::Located(advertised.with_request_id(known).into()));
    let End::Located(reply) = pair.end(CLIENT, unknown) else { panic!() };
    assert_eq!(reply.status(), SidrStatus::UNSUPPORTED);
}
