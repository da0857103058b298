//! The subnet manager as an agent: when it runs the subnet, and when it stands aside.

use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use ferrib_wire::internal::SmInfo;
use ferrib_wire::mad::smp::{Capabilities, PortState, SmState};
use ferrib_wire::mad::{Attribute, Class, Method, Status};

use super::Partitions;
use super::master::{End, Memory, Term};
use super::smp::{Target, get, set};
use super::subnet::SWITCH;
use crate::pending::Promise;
use crate::{Agent, Context, Received, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long another manager may be silent before we take over.
const PATIENCE: Duration = Duration::from_secs(10);
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(super) enum Order {
    Partition(Partitions),
    /// Says when all that was ordered before has been carried out.
    Settle(Promise<SmState>),
}

enum State {
    /// Waits for a link, or after losing the switch.
    Resting {
        until: Option<Instant>,
    },
    Running(Box<Term>),
    Aside(Rival),
}

/// Another subnet manager, which we only watch.
struct Rival {
    target: Target,
    /// It may have seen us as master, and then waits for us to hand over.
    owed_handover: bool,
    poll: Option<u64>,
    next_poll: Instant,
    heard: Instant,
}

pub(super) struct Manager {
    state: State,
    memory: Memory,
    orders: Receiver<Order>,
    waiting: Vec<Promise<SmState>>,
    activity: u32,
}

impl Manager {
    pub fn new(partitions: Partitions, orders: Receiver<Order>) -> Self {
        let memory = Memory { partitions, ..Memory::default() };
        let state = State::Resting { until: None };
        Self { state, memory, orders, waiting: Vec::new(), activity: 0 }
    }

    fn sm_state(&self) -> SmState {
        match &self.state {
            State::Running(term) if term.is_master() => SmState::MASTER,
            State::Running(_) => SmState::DISCOVERING,
            // Not "standby": a master would then hand the subnet back if our GUID is lower.
            State::Aside(_) | State::Resting { .. } => SmState::NOT_ACTIVE,
        }
    }

    fn info(&self, cx: &Context<'_>) -> SmInfo {
        let info = SmInfo::new().with_guid(cx.port().gid.guid());
        info.with_activity(self.activity).with_state(self.sm_state())
    }

    fn end_term(&mut self, now: Instant, end: End) {
        self.state = match end {
            End::Lost(problem) => {
                tracing::warn!("the subnet manager has lost its switch: {problem}");
                State::Resting { until: Some(now + RESTART_DELAY) }
            }
            End::Rival(target) => {
                tracing::info!("standing aside for another subnet manager");
                let owed_handover = self.sm_state() == SmState::MASTER;
                State::Aside(Rival {
                    target,
                    owed_handover,
                    poll: None,
                    next_poll: now,
                    heard: now,
                })
            }
        };
    }

    fn take_orders(&mut self) {
        for order in self.orders.try_iter() {
            match order {
                Order::Settle(promise) => self.waiting.push(promise),
                Order::Partition(partitions) => {
                    if let State::Running(term) = &mut self.state {
                        term.repartition(&partitions);
                    }
                    self.memory.partitions = partitions;
                }
            }
        }
    }

    fn run(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        let now = cx.now();
        if cx.port().state == PortState::DOWN {
            self.state = State::Resting { until: None };
            return None;
        }
        match &mut self.state {
            State::Running(term) => return term.step(cx, &mut self.memory),
            State::Resting { until: Some(until) } if *until > now => return Some(*until),
            State::Resting { .. } => {}
            State::Aside(rival) if now < rival.gives_up(cx) => return rival.step(cx),
            State::Aside(rival) => {
                tracing::info!("the other subnet manager has gone; taking over");
                let port = if let Target::Behind(port) = rival.target { port } else { SWITCH };
                self.memory.pretenders.insert(port);
            }
        }
        self.state = State::Running(Box::default());
        Some(now)
    }
}

impl Rival {
    /// Two of our kind that stood aside for each other come back at different times.
    fn gives_up(&self, cx: &Context<'_>) -> Instant {
        self.heard + PATIENCE + Duration::from_millis(cx.port().gid.guid().get() % 997)
    }

    fn step(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        if self.poll.is_none() && self.next_poll <= cx.now() {
            self.poll = Some(self.target.send(cx, get::<SmInfo>(0)));
        }
        Some(if self.poll.is_some() { self.gives_up(cx) } else { self.next_poll })
    }

    fn polled(&mut self, cx: &mut Context<'_>, answer: Option<SmInfo>, ours: SmInfo) {
        (self.poll, self.next_poll) = (None, cx.now() + POLL_INTERVAL);
        match answer.map(|info| info.state()) {
            None | Some(SmState::NOT_ACTIVE) => return,
            Some(SmState::STANDBY) if self.owed_handover => {
                self.target.send(cx, set(SmInfo::HANDOVER, &ours.with_state(SmState::MASTER)));
            }
            Some(SmState::MASTER) => self.owed_handover = false,
            Some(_) => {}
        }
        self.heard = cx.now();
    }
}

impl Agent for Manager {
    fn receive(&mut self, cx: &mut Context<'_>, request: Received) {
        let (mad, info) = (*request.mad(), self.info(cx));
        match (&mut self.state, mad.class(), mad.method()) {
            (State::Running(term), Class::SA, _) => term.administer(cx, request, info),
            (_, Class::SA, _) => {}
            (state, _, Method::TRAP) => {
                if let State::Running(term) = state {
                    term.trap(request.source().lid(), &mad.attribute(), &mut self.memory);
                }
                cx.respond(&request, mad.response(Status::OK));
            }
            _ if mad.attribute_id() == SmInfo::ID => {
                cx.respond(&request, mad.response(Status::OK).with_attribute(&info));
            }
            _ => cx.respond(&request, mad.response(Status::UNSUPPORTED)),
        }
    }

    fn outcome(&mut self, cx: &mut Context<'_>, id: u64, outcome: Result<Received>) {
        self.activity = self.activity.wrapping_add(1);
        let ours = self.info(cx);
        match &mut self.state {
            State::Running(term) => {
                if let Err(end) = term.outcome(cx.now(), id, outcome, &mut self.memory) {
                    self.end_term(cx.now(), end);
                }
            }
            State::Aside(rival) if rival.poll == Some(id) => {
                let answer = outcome.ok().filter(|answer| answer.mad().status() == Status::OK);
                rival.polled(cx, answer.map(|answer| answer.mad().attribute()), ours);
            }
            _ => {}
        }
    }

    fn port_changed(&mut self, cx: &mut Context<'_>, _reregister: bool) {
        // Our own link may have bounced unseen, and then no trap can reach us.
        if let State::Running(term) = &mut self.state
            && cx.port().state == PortState::INIT
        {
            term.scan();
        }
    }

    fn step(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        self.take_orders();
        let next = self.run(cx);
        let state = self.sm_state();
        cx.advertise(if state == SmState::MASTER {
            Capabilities::SM
        } else {
            Capabilities::empty()
        });
        let settled = match &self.state {
            State::Running(term) => term.is_settled(),
            _ => true,
        };
        if settled {
            self.waiting.drain(..).for_each(|promise| promise.keep(Ok(state)));
        }
        next
    }
}
