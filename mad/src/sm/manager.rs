//! The subnet manager as an agent: when it runs the subnet, and when it stands aside.

use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use ferrib_wire::internal::SmInfo;
use ferrib_wire::mad::smp::{Capabilities, PortState, SmState};
use ferrib_wire::mad::{Attribute, Class, Method, Status};

use super::Partitions;
use super::master::{End, Master, Persistent};
use super::smp::{Target, get, set};
use super::subnet::SWITCH;
use crate::internal::{Agent, Context};
use crate::pending::Promise;
use crate::{Received, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long another manager may be silent before we take over.
const TAKEOVER_DELAY: Duration = Duration::from_secs(10);
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(super) enum Command {
    Partition(Partitions),
    /// Says when all earlier commands have been carried out.
    Settle(Promise<SmState>),
}

enum State {
    /// Waits for a link, or after losing the switch.
    Waiting {
        until: Option<Instant>,
    },
    Running(Box<Master>),
    Watching(OtherManager),
}

/// Another subnet manager, which we only watch.
struct OtherManager {
    target: Target,
    /// It may have seen us as master, and then waits for us to hand over.
    owed_handover: bool,
    poll: Option<u64>,
    next_poll: Instant,
    last_heard: Instant,
}

pub(super) struct Manager {
    state: State,
    persistent: Persistent,
    commands: Receiver<Command>,
    waiting: Vec<Promise<SmState>>,
    activity: u32,
}

impl Manager {
    pub fn new(partitions: Partitions, commands: Receiver<Command>) -> Self {
        let persistent = Persistent { partitions, ..Persistent::default() };
        let state = State::Waiting { until: None };
        Self { state, persistent, commands, waiting: Vec::new(), activity: 0 }
    }

    fn sm_state(&self) -> SmState {
        match &self.state {
            State::Running(master) if master.is_master() => SmState::MASTER,
            State::Running(_) => SmState::DISCOVERING,
            // Not "standby": a master would then hand the subnet back if our GUID is lower.
            State::Watching(_) | State::Waiting { .. } => SmState::NOT_ACTIVE,
        }
    }

    fn info(&self, cx: &Context<'_>) -> SmInfo {
        let info = SmInfo::new().with_guid(cx.port().gid.guid());
        info.with_activity(self.activity).with_state(self.sm_state())
    }

    /// A Set of the old state's that was repeated later could undo one of the new state's.
    fn enter(&mut self, cx: &mut Context<'_>, state: State) {
        cx.cancel(|_| true);
        self.state = state;
    }

    fn stop_master(&mut self, cx: &mut Context<'_>, end: End) {
        let now = cx.now();
        let next = match end {
            End::Lost(problem) => {
                tracing::warn!("the subnet manager has lost its switch: {problem}");
                State::Waiting { until: Some(now + RESTART_DELAY) }
            }
            End::OtherManager(target) => {
                tracing::info!("standing aside for another subnet manager");
                let owed_handover = self.sm_state() == SmState::MASTER;
                State::Watching(OtherManager {
                    target,
                    owed_handover,
                    poll: None,
                    next_poll: now,
                    last_heard: now,
                })
            }
        };
        self.enter(cx, next);
    }

    fn take_commands(&mut self) {
        for command in self.commands.try_iter() {
            match command {
                Command::Settle(promise) => self.waiting.push(promise),
                Command::Partition(partitions) => {
                    if let State::Running(master) = &mut self.state {
                        master.repartition(&partitions);
                    }
                    self.persistent.partitions = partitions;
                }
            }
        }
    }

    fn run(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        let now = cx.now();
        if cx.port().state == PortState::DOWN {
            self.enter(cx, State::Waiting { until: None });
            return None;
        }
        match &mut self.state {
            State::Running(master) => return master.step(cx, &mut self.persistent),
            State::Waiting { until: Some(until) } if *until > now => return Some(*until),
            State::Waiting { .. } => {}
            State::Watching(other) if now < other.takeover_at(cx) => return other.step(cx),
            State::Watching(other) => {
                tracing::info!("the other subnet manager has gone; taking over");
                let port = if let Target::Behind(port) = other.target { port } else { SWITCH };
                self.persistent.dead_managers.insert(port);
            }
        }
        self.enter(cx, State::Running(Box::default()));
        Some(now)
    }
}

impl OtherManager {
    /// Two such managers that stood aside for each other come back at different times.
    fn takeover_at(&self, cx: &Context<'_>) -> Instant {
        self.last_heard + TAKEOVER_DELAY + Duration::from_millis(cx.port().gid.guid().get() % 997)
    }

    fn step(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        if self.poll.is_none() && self.next_poll <= cx.now() {
            self.poll = Some(self.target.send(cx, get::<SmInfo>(0)));
        }
        Some(if self.poll.is_some() { self.takeover_at(cx) } else { self.next_poll })
    }

    fn polled(&mut self, cx: &mut Context<'_>, answer: Option<SmInfo>, ours: SmInfo) {
        self.poll = None;
        self.next_poll = cx.now() + POLL_INTERVAL;
        match answer.map(|info| info.state()) {
            None | Some(SmState::NOT_ACTIVE) => return,
            Some(SmState::STANDBY) if self.owed_handover => {
                self.target.send(cx, set(SmInfo::HANDOVER, &ours.with_state(SmState::MASTER)));
            }
            Some(SmState::MASTER) => self.owed_handover = false,
            Some(_) => {}
        }
        self.last_heard = cx.now();
    }
}

impl Agent for Manager {
    fn receive(&mut self, cx: &mut Context<'_>, request: Received) {
        let mad = *request.mad();
        let info = self.info(cx);
        match (&mut self.state, mad.class(), mad.method()) {
            (State::Running(master), Class::SA, _) => master.answer_sa_request(cx, request, info),
            (_, Class::SA, _) => {}
            (state, _, Method::TRAP) => {
                if let State::Running(master) = state {
                    master.trap(request.source().lid(), &mad.attribute(), &mut self.persistent);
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
            State::Running(master) => {
                if let Err(end) = master.outcome(cx, id, outcome, &mut self.persistent) {
                    self.stop_master(cx, end);
                }
            }
            State::Watching(other) if other.poll == Some(id) => {
                let answer = outcome.ok().filter(|answer| answer.mad().status() == Status::OK);
                other.polled(cx, answer.map(|answer| answer.mad().attribute()), ours);
            }
            _ => {}
        }
    }

    fn port_changed(&mut self, cx: &mut Context<'_>, _reregister: bool) {
        // Our own link may have bounced unseen, and then no trap can reach us.
        if let State::Running(master) = &mut self.state
            && cx.port().state == PortState::INIT
        {
            master.scan();
        }
    }

    fn step(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        self.take_commands();
        let next = self.run(cx);
        let state = self.sm_state();
        cx.advertise(if state == SmState::MASTER {
            Capabilities::SM
        } else {
            Capabilities::empty()
        });
        let settled = match &self.state {
            State::Running(master) => master.is_settled(),
            _ => true,
        };
        if settled {
            self.waiting.drain(..).for_each(|promise| promise.fulfil(Ok(state)));
        }
        next
    }
}
