//! Two engines, joined by a wire that can lose, repeat and swap MADs.

use ferrib_wire::internal::rmpp::{Header, Kind, Reason, is_rmpp};
use ferrib_wire::mad::smp::PortState;
use ferrib_wire::mad::{Class, Method};

use super::*;

const CLIENT: Address = Address::from_lid(Lid(1));
const SERVER: Address = Address::from_lid(Lid(2));

fn engine() -> Engine<()> {
    let port = CachedPort { state: PortState::ACTIVE, sm_lid: SERVER.lid, ..CachedPort::default() };
    Engine::new(port, 77)
}

fn get_table() -> Mad {
    Mad::with_header(Class::SA, Method::GET_TABLE, 0x11)
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|n| (n % 251) as u8).collect()
}

struct Pair {
    now: Instant,
    client: Engine<()>,
    server: Engine<()>,
    faults: f64,
    random: fastrand::Rng,
    /// Everything that the server sent.
    log: Vec<Mad>,
}

impl Pair {
    fn new(faults: f64, seed: u64) -> Self {
        let (now, random) = (Instant::now(), fastrand::Rng::with_seed(seed));
        Self { now, client: engine(), server: engine(), faults, random, log: Vec::new() }
    }

    fn disturb(&mut self, mads: Vec<Mad>) -> Vec<Mad> {
        let mut out = Vec::new();
        for mad in mads {
            match (self.random.f64() < self.faults).then(|| self.random.u8(..3)) {
                None => out.push(mad),
                Some(0) => out.extend([mad, mad]),
                Some(1) => out.insert(out.len().saturating_sub(1), mad),
                Some(_) => {}
            }
        }
        out
    }

    /// Runs one request, which the server answers with `serve`.
    fn run(
        &mut self,
        request: impl Into<Message>,
        mut serve: impl FnMut(&Received) -> Option<Message>,
    ) -> Result<Received> {
        self.client.request(self.now, Destination::Sa, request.into(), Retry::default(), ());
        loop {
            let (out, back) = (drain(&mut self.client), drain(&mut self.server));
            let idle = out.is_empty() && back.is_empty();
            self.log.extend(&back);
            for mad in self.disturb(out) {
                let request = self.server.receive(self.now, CLIENT, mad);
                if let Some(response) = request.as_ref().and_then(&mut serve) {
                    self.server.send(self.now, CLIENT, response);
                }
            }
            for mad in self.disturb(back) {
                assert!(self.client.receive(self.now, SERVER, mad).is_none());
            }
            if let Some(((), _, result)) = self.client.next_outcome() {
                return result;
            }
            if idle {
                self.now = earliest(self.client.deadline(), self.server.deadline()).unwrap();
                self.client.expire(self.now);
                self.server.expire(self.now);
            }
        }
    }
}

fn drain(engine: &mut Engine<()>) -> Vec<Mad> {
    std::iter::from_fn(|| engine.next_transmit()).map(|(_, mad)| mad).collect()
}

fn table(request: &Received, data: Vec<u8>) -> Option<Message> {
    Some(Message::long(request.mad().response(Status::OK), data))
}

#[test]
fn payload_lengths_count_the_sa_header_in_every_segment() {
    let mut pair = Pair::new(0.0, 0);
    pair.run(get_table(), |request| table(request, pattern(448))).unwrap();
    let headers = pair.log.iter().map(Mad::rmpp);
    let seen: Vec<_> = headers.map(|h| (h.first(), h.last(), h.length_or_window())).collect();
    assert_eq!(seen, [(true, false, 508), (false, false, 0), (false, true, 68)]);
}

#[test]
fn responses_of_every_size_survive_faults() {
    for (seed, length) in (0..).zip([0, 1, 199, 200, 201, 400, 6600, 6601, 30_000].repeat(20)) {
        let mut pair = Pair::new(0.05, seed);
        let response = pair.run(get_table(), |request| table(request, pattern(length)));
        assert_eq!(response.unwrap().message.data(), pattern(length), "seed {seed}");
        assert!(pair.client.transactions.is_empty() && pair.client.deadlines.is_empty());
    }
}

#[test]
fn long_request_is_delivered_once_and_gets_a_long_response() {
    for seed in 0..50 {
        let (mut pair, mut deliveries) = (Pair::new(0.05, seed), 0);
        let response = pair.run(Message::long(get_table(), pattern(9000)), |request| {
            deliveries += 1;
            table(request, request.message.data().repeat(2))
        });
        assert_eq!(response.unwrap().message.data(), pattern(9000).repeat(2), "seed {seed}");
        assert_eq!(deliveries, 1);
    }
}

#[test]
fn silent_sa_is_asked_six_times_in_eight_seconds() {
    let (mut pair, mut asked) = (Pair::new(0.0, 0), 0);
    let error = pair.run(get_table(), |_| (asked += 1, None).1).unwrap_err();
    let Error::SaSilent { waited, lid, .. } = error else { panic!("{error}") };
    assert_eq!((asked, waited.as_millis(), lid), (6, 7875, SERVER.lid));
}

#[test]
fn busy_sa_is_asked_again() {
    let mut statuses = [Status::BUSY, Status::BUSY, Status::OK].into_iter();
    let serve = |request: &Received| Some(request.mad().response(statuses.next()?).into());
    assert_eq!(Pair::new(0.0, 0).run(get_table(), serve).unwrap().mad().status(), Status::OK);
}

#[test]
fn retry_goes_to_the_new_subnet_manager() {
    let (mut client, now) = (engine(), Instant::now());
    client.request(now, Destination::Sa, get_table().into(), Retry::default(), ());
    client.port.sm_lid = Lid(9);
    client.expire(client.deadline().unwrap());
    let lids: Vec<_> =
        std::iter::from_fn(|| client.next_transmit()).map(|(to, _)| to.lid).collect();
    assert_eq!(lids, [SERVER.lid, Lid(9)]);
}

#[test]
fn answer_from_another_port_is_ignored() {
    let (mut client, now) = (engine(), Instant::now());
    client.request(now, Destination::Sa, get_table().into(), Retry::default(), ());
    let response = drain(&mut client)[0].response(Status::OK);
    client.receive(now, Address::from_lid(Lid(3)), response);
    assert!(!client.has_outcome());
    client.receive(now, SERVER, response);
    assert!(client.has_outcome());
}

#[test]
fn oversized_request_is_stopped() {
    let request = Message::long(get_table(), pattern((1 << 20) + 1));
    let error = Pair::new(0.0, 0).run(request, |_| panic!("it was delivered")).unwrap_err();
    assert!(matches!(error, Error::Aborted { reason: Reason::RESOURCES, .. }), "{error}");
}

#[test]
fn flood_of_unfinished_transfers_is_refused_and_then_forgotten() {
    let (mut server, now) = (engine(), Instant::now());
    let first = segment(get_table(), 1);
    for id in 0..1000 {
        server.receive(now, CLIENT, first.with_transaction_id(id));
    }
    let replies = drain(&mut server);
    assert_eq!(replies.iter().filter(|mad| mad.rmpp().kind() == Kind::STOP).count(), 1000 - 64);
    server.expire(server.deadline().unwrap());
    assert_eq!((drain(&mut server).len(), server.deadline()), (64, None));
}

#[test]
fn a_peer_that_finishes_no_transfer_leaves_room_for_another() {
    let (mut server, now) = (engine(), Instant::now());
    let taken = [3, 4, 5].map(|lid| {
        let peer = Address::from_lid(Lid(lid));
        for id in 0..1100 {
            let request = get_table().with_transaction_id(id);
            server.receive(now, peer, segment(request, 1));
            server.send(now, peer, Message::long(request.response(Status::OK), pattern(1000)));
        }
        let sent = drain(&mut server);
        let count = |kind| sent.iter().filter(|it| is_rmpp(it) && it.rmpp().kind() == kind).count();
        (1100 - count(Kind::STOP), count(Kind::DATA))
    });
    assert_eq!(taken, [(64, 1024), (64, 1024), (0, 0)]);
}

fn segment(header: Mad, number: u32) -> Mad {
    header.with_rmpp(Header::of_kind(Kind::DATA).with_first(number == 1).with_segment(number))
}

#[test]
fn long_response_that_nobody_asked_for_is_not_kept() {
    let mut client = engine();
    for method in [Method::GET_TABLE_RESPONSE, Method::TRAP_REPRESS] {
        client.receive(Instant::now(), SERVER, segment(get_table().with_method(method), 1));
    }
    assert_eq!((drain(&mut client), client.deadline()), (vec![], None));
}

#[test]
fn endless_responses_share_one_limit() {
    let (mut client, now) = (engine(), Instant::now());
    client.transfers.max_responses = 100_000;
    for _ in 0..4 {
        client.request(now, Destination::Sa, get_table().into(), Retry::default(), ());
    }
    let headers: Vec<_> = drain(&mut client).iter().map(|it| it.response(Status::OK)).collect();
    let mut segments = (1..).flat_map(|n| headers.iter().map(move |&header| segment(header, n)));
    let taken = segments.position(|mad| (client.receive(now, SERVER, mad), client.has_outcome()).1);
    assert_eq!(taken, Some(100_000 / 200));
    assert!(matches!(client.next_outcome(), Some((_, _, Err(Error::Aborted { .. })))));
}

#[test]
fn trickling_peer_holds_neither_a_request_nor_a_response_for_ever() {
    let (mut client, mut server, start) = (engine(), engine(), Instant::now());
    client.request(start, Destination::Sa, get_table().into(), Retry::default(), ());
    let request = drain(&mut client)[0];
    server.send(start, CLIENT, Message::long(request.response(Status::OK), pattern(1000)));
    for second in 1..140 {
        let now = start + Duration::from_secs(second.into());
        client.receive(now, SERVER, segment(request.response(Status::OK), 1 + (second - 1) % 42));
        let wider = Header::of_kind(Kind::ACK).with_length_or_window(second);
        server.receive(now, CLIENT, request.with_rmpp(wider));
        [&mut client, &mut server].into_iter().for_each(|engine| engine.expire(now));
        assert!(second > 100 || !client.has_outcome() && server.deadline().is_some());
    }
    assert!(client.has_outcome() && server.deadline().is_none());
}

#[test]
fn short_response_ends_a_long_request() {
    let request = Message::long(get_table(), pattern(1000));
    let response = Pair::new(0.0, 0).run(request, |it| Some(it.mad().response(Status::OK).into()));
    assert!(!response.unwrap().message().is_long());
}

#[test]
fn tables_that_nobody_acknowledges_make_the_server_busy() {
    let (mut server, now) = (engine(), Instant::now());
    for id in 0..20 {
        let header = get_table().with_transaction_id(id).response(Status::OK);
        server.send(now, CLIENT, Message::long(header, vec![0; 4 << 20]));
    }
    let busy = drain(&mut server).into_iter().filter(|mad| mad.status() == Status::BUSY);
    assert_eq!(busy.count(), 4);
    server.request(
        now,
        Destination::Port(CLIENT),
        Message::long(get_table(), vec![]),
        Retry::default(),
        (),
    );
    assert!(matches!(server.next_outcome(), Some((_, _, Err(Error::Overloaded)))));
}
