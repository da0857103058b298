//! Two machines on a faulty wire, in virtual time.

mod behaviour;
mod faults;
mod fuzz;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, Message, Transport};
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::mad::{Mad, Timeout};
use ferrib_wire::{Guid, Mtu, PKey, Qpn, ServiceId};

use super::{Adapter, Admission, End, Event, Machine, Offer, Output, QpParams};
use crate::Options;

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SERVICE: ServiceId = ServiceId(0x1234);
const LATENCY: Duration = Duration::from_micros(10);
const SECOND: Duration = Duration::from_secs(1);

/// What a side's application has seen of one connection.
#[derive(Debug, Default)]
struct Seen {
    qp_params: Option<QpParams>,
    peer_data: u8,
    established: bool,
    end: Option<End>,
    released: Option<Instant>,
}

/// When each copy of a message arrives; nothing for one that is lost.
type Wire = Box<dyn FnMut(&Message) -> Vec<Duration>>;

struct Pair {
    now: Instant,
    machines: [Machine<usize>; 2],
    seen: [BTreeMap<CommId, Seen>; 2],
    /// The server's requests, oldest first, unless it accepts them as they come.
    undecided: Option<Vec<CommId>>,
    wire: Wire,
    in_flight: BTreeMap<(Instant, usize), (usize, Mad)>,
    sent: Vec<Message>,
    last_qpn: u32,
}

fn machine(side: usize, seed: u64) -> Machine<usize> {
    Machine::new(Adapter { guid: Guid(side as u64 + 1), ack_delay: Timeout::new(12) }, seed)
}

fn offer(qpn: u32, options: Options) -> Offer {
    Offer { qpn: Qpn::new(qpn), transport: Transport::RC, srq: false, options }
}

fn path() -> PathRecord {
    let path = PathRecord::new().with_service_id(SERVICE).with_pkey(PKey::DEFAULT);
    path.with_mtu(Some(Mtu::Bytes2048)).with_packet_life(Timeout::new(16))
}

impl Pair {
    fn new() -> Self {
        let mut machines = [machine(CLIENT, 1), machine(SERVER, 2)];
        machines[SERVER].listen(SERVICE, Admission::Any, usize::MAX);
        Self {
            now: Instant::now(),
            machines,
            seen: Default::default(),
            undecided: None,
            wire: Box::new(|_| vec![LATENCY]),
            in_flight: BTreeMap::new(),
            sent: Vec::new(),
            last_qpn: 100,
        }
    }

    fn connected() -> (Self, CommId, CommId) {
        let mut pair = Self::new();
        let client = pair.connect();
        pair.run(SECOND);
        let server = pair.only(SERVER);
        assert!(pair.is_up(CLIENT, client) && pair.is_up(SERVER, server));
        pair.sent.clear();
        (pair, client, server)
    }

    fn undecided(mut self) -> Self {
        self.undecided = Some(Vec::new());
        self
    }

    /// Loses the next `count` messages of one kind.
    fn lose(&mut self, name: &'static str, mut count: usize) {
        self.wire = Box::new(move |message| match message.name() == name && count > 0 {
            true => (count -= 1, vec![]).1,
            false => vec![LATENCY],
        });
    }

    fn connect(&mut self) -> CommId {
        self.last_qpn += 1;
        self.connect_with(offer(self.last_qpn, Options::default()))
    }

    fn connect_with(&mut self, offer: Offer) -> CommId {
        let id = self.machines[CLIENT].allocate().unwrap();
        self.seen[CLIENT].insert(id, Seen::default());
        self.machines[CLIENT].connect(self.now, id, (SERVER, &path()), offer, [b'q'; 92]);
        id
    }

    fn accept(&mut self, id: CommId) {
        self.last_qpn += 1;
        self.accept_with(id, offer(self.last_qpn, Options::default()));
    }

    fn accept_with(&mut self, id: CommId, offer: Offer) {
        if let Some((reply, qp_params)) = self.machines[SERVER].prepare(id, &offer) {
            self.seen[SERVER].get_mut(&id).unwrap().qp_params = Some(qp_params);
            self.machines[SERVER].accept(self.now, reply.with_private_data([b'p'; 196]));
        }
    }

    fn close(&mut self, side: usize, id: CommId) {
        self.machines[side].close(self.now, id);
    }

    fn only(&self, side: usize) -> CommId {
        assert_eq!(self.seen[side].len(), 1);
        *self.seen[side].keys().next().unwrap()
    }

    fn is_up(&self, side: usize, id: CommId) -> bool {
        self.seen[side][&id].established && self.seen[side][&id].end.is_none()
    }

    fn end(&self, side: usize, id: CommId) -> &End {
        self.seen[side][&id].end.as_ref().expect("it has not ended")
    }

    fn reason(&self, side: usize, id: CommId) -> RejectReason {
        match self.end(side, id) {
            End::Rejected(reject) => reject.reason(),
            other => panic!("not rejected: {other:?}"),
        }
    }

    fn names(&self) -> String {
        self.sent.iter().map(Message::name).collect::<Vec<_>>().join(" ")
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            [CLIENT, SERVER].into_iter().for_each(|side| self.drain(side));
            let arrival = self.in_flight.keys().next().map(|&(at, _)| at);
            let due = self.machines.iter().filter_map(Machine::deadline).chain(arrival).min();
            let Some(next) = due.filter(|&next| next <= end) else { break };
            self.now = next;
            if arrival == Some(next) {
                let (_, (to, mad)) = self.in_flight.pop_first().unwrap();
                self.machines[to].receive(next, 1 - to, &mad, &|_| true);
            } else {
                self.machines.iter_mut().for_each(|machine| machine.expire(next));
            }
        }
        self.now = end;
    }

    /// Runs until every timer has fired, and checks that nothing is left.
    fn assert_drains(&mut self) {
        self.run(SECOND * 1000);
        for side in [CLIENT, SERVER] {
            assert!(self.machines[side].table.is_empty(), "{:?}", self.machines[side].table);
            assert!(self.seen[side].values().all(|seen| seen.released.is_some()));
        }
    }

    fn drain(&mut self, side: usize) {
        while let Some(output) = self.machines[side].next_output() {
            match output {
                Output::Event(id, event) => self.apply(side, id, event),
                Output::Lookup(..) => unreachable!("no listener here takes look-ups"),
                Output::Send(to, mad) => {
                    let message = Message::parse(&mad).unwrap();
                    self.sent.push(message);
                    for delay in (self.wire)(&message) {
                        self.in_flight.insert((self.now + delay, self.sent.len()), (to, mad));
                    }
                }
            }
        }
    }

    /// Plays the application, and checks the order of events.
    fn apply(&mut self, side: usize, id: CommId, event: Event<usize>) {
        let seen = self.seen[side].entry(id).or_default();
        assert!(seen.released.is_none(), "{event:?} after the release");
        assert_eq!(seen.end.is_some(), matches!(event, Event::Closed | Event::Released));
        match event {
            Event::Requested(request, _) => {
                seen.peer_data = request.private_data()[91];
                match &mut self.undecided {
                    Some(queue) => queue.push(id),
                    None => self.accept(id),
                }
            }
            Event::Replied(reply, qp_params) => {
                assert!(!std::mem::replace(&mut seen.established, true));
                (seen.peer_data, seen.qp_params) = (reply.private_data()[195], Some(qp_params));
                self.machines[side].confirm(id);
            }
            Event::Established => assert!(!std::mem::replace(&mut seen.established, true)),
            Event::Ended(end) => seen.end = Some(end),
            Event::Closed => {}
            Event::Released => seen.released = Some(self.now),
        }
    }
}
