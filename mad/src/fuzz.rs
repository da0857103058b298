//! Fuzzes dispatch, transactions and RMPP, between two ports that echo each other's messages.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use ferrib_fuzz::{Step, reached, run};
use ferrib_wire::Lid;
use ferrib_wire::internal::rmpp::{Header, Kind, Reason};
use ferrib_wire::mad::smp::PortState;
use ferrib_wire::mad::{Class, Mad, Method, Status};

use crate::agent::Owner;
use crate::cached_port::CachedPort;
use crate::dispatch::Dispatcher;
use crate::engine::Destination;
use crate::internal::Context;
use crate::pending::Promise;
use crate::{Address, Claim, Error, Message, Received, Result, Retry};

const VENDOR: Class = Class::new(0x40);

fn address(side: usize) -> Address {
    Address::from_lid(Lid(side as u16 + 1))
}

fn text(len: usize) -> Vec<u8> {
    (0..len).map(|n| (n % 251) as u8).collect()
}

fn echo(cx: &mut Context<'_>, request: Received) {
    let data = request.message().data().to_vec();
    cx.respond(&request, Message::long(request.mad().response(Status::OK), data));
}

struct Pair {
    now: Instant,
    ends: [Dispatcher; 2],
    /// Each MAD with the side that it is for.
    wire: VecDeque<(usize, Mad)>,
}

impl Pair {
    fn new() -> Self {
        let ends = [0, 1].map(|side| {
            let port = CachedPort { state: PortState::ACTIVE, ..CachedPort::default() };
            let mut end = Dispatcher::new(port, side << 32);
            end.add(1, vec![Claim::class(VENDOR).methods([Method::SET])], Box::new(echo));
            end
        });
        Self { now: Instant::now(), ends, wire: VecDeque::new() }
    }

    fn ask(&mut self, side: usize, len: usize) -> Receiver<Result<Received>> {
        let (sender, outcome) = crossbeam_channel::bounded(1);
        let owner = Owner::Caller(Promise::new(move |result| _ = sender.send(result)));
        let request = Message::long(Mad::with_header(VENDOR, Method::SET, 1), text(len));
        let to = Destination::Port(address(1 - side));
        self.ends[side].engine.request(self.now, to, request, Retry::default(), owner);
        outcome
    }

    /// Does what is due, and says when there is more to do.
    fn step(&mut self) -> Option<Instant> {
        let next = self.ends.iter_mut().filter_map(|end| end.step(self.now)).min();
        for (side, end) in self.ends.iter_mut().enumerate() {
            while let Some((to, mad)) = end.engine.next_transmit() {
                self.wire.extend((to == address(1 - side)).then_some((1 - side, mad)));
            }
        }
        next
    }

    fn turn(&mut self) -> Option<(usize, Mad)> {
        self.step();
        let (side, mad) = self.wire.pop_front()?;
        self.ends[side].receive(self.now, address(1 - side), mad);
        Some((side, mad))
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        for _ in 0..10_000 {
            if self.turn().is_none() {
                let Some(next) = self.step().filter(|&next| next <= end) else {
                    return self.now = end;
                };
                self.now = next;
            }
        }
        panic!("the ports never fall silent");
    }
}

fn conversation() -> (Pair, [Receiver<Result<Received>>; 2]) {
    let mut pair = Pair::new();
    let outcomes = [pair.ask(0, 700), pair.ask(1, 10)];
    (pair, outcomes)
}

/// Every request ends, nothing is left, and the next request gets the right answer.
fn target(input: &[u8]) {
    let (mut pair, outcomes) = conversation();
    for Step { turns, pause, party, mad } in Step::all(input) {
        (0..turns).for_each(|_| _ = pair.turn());
        if !pause.is_zero() {
            pair.wire.clear();
            pair.run(pause);
        }
        let side = usize::from(party & 1);
        let source = if party < 0x80 { 1 - side } else { 2 };
        pair.ends[side].receive(pair.now, address(source), mad);
    }
    pair.run(Duration::from_secs(200));
    assert_eq!(pair.step(), None);
    for outcome in outcomes {
        reached(match outcome.try_recv().expect("a request never ended") {
            Ok(_) => "answered",
            Err(Error::Aborted { .. }) => "aborted",
            Err(Error::NoAnswer { .. }) => "unanswered",
            Err(error) => panic!("{error}"),
        });
    }
    let outcome = pair.ask(0, 500);
    pair.run(Duration::ZERO);
    assert_eq!(outcome.try_recv().unwrap().unwrap().message().data(), text(500));
}

#[test]
fn fuzz_dispatch_and_rmpp() {
    let (mut pair, _outcomes) = conversation();
    let mads: Vec<_> = std::iter::from_fn(|| pair.turn()).collect();
    let step = |(turns, &(side, mad)): (u8, &(usize, Mad))| Step::sample(turns, side as u8, &mad);
    let mut samples: Vec<_> = (0..).zip(&mads).map(step).collect();
    let stop = Header::of_kind(Kind::STOP).with_reason(Reason::RESOURCES);
    samples.extend(mads.iter().take(4).map(|&(side, mad)| step((2, &(side, mad.with_rmpp(stop))))));
    samples.push(Step::sample(0, 0, &Mad::with_header(Class::SA, Method::GET, 1)));
    run(target, &samples, 2000, &["answered", "aborted"]);
}
