//! One period as the master: first a discovery that changes nothing, then managing the subnet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::earliest;
use ferrib_wire::internal::SmInfo;
use ferrib_wire::mad::smp::{PortInfo, PortState};
use ferrib_wire::mad::{Mad, Notice, Status, Trap};
use ferrib_wire::{Lid, PKey};

use super::Partitions;
use super::admin::Admin;
use super::bringup::{Bringup, Environment, Need};
use super::routes::Routes;
use super::smp::Target;
use super::subnet::{Lids, SWITCH, Subject, Subnet};
use super::sweep::{Finding, Sweep};
use crate::internal::Context;
use crate::{Address, Message, Received, Result};

/// How soon a port that failed is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Further answers do not wait for the switch.
const MAX_DEFERRED: usize = 1024;

/// What is kept from one period as the master to the next.
#[derive(Default)]
pub(super) struct Persistent {
    pub lids: Lids,
    pub partitions: Partitions,
    /// Switch ports behind which a port claims to run a subnet manager, but none answers.
    pub dead_managers: BTreeSet<u8>,
}

/// Why this manager stops being the master.
pub(super) enum End {
    /// Another subnet manager is at this place.
    OtherManager(Target),
    /// The switch does not answer, or is none.
    Lost(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Requester {
    Sweep,
    Routes,
    Bringup(u8),
}

#[derive(Default)]
pub(super) struct Master {
    /// Ours, once discovery is over.
    sm_lid: Option<Lid>,
    subnet: Subnet,
    sweep: Sweep,
    routes: Routes,
    admin: Admin,
    bringups: BTreeMap<u8, Bringup>,
    /// Switch ports whose endpoint needs a bring-up, after any that is under way.
    wanted: BTreeSet<u8>,
    /// Those whose bring-up failed, and when they are wanted again.
    failed: BTreeSet<u8>,
    retry_at: Option<Instant>,
    /// A change may have been missed, so scan again once the bring-ups are over.
    recheck: bool,
    requesters: BTreeMap<u64, Requester>,
    /// Answers to multicast joins, which wait until the switch forwards the group.
    deferred: Vec<(Address, Message)>,
}

impl Master {
    pub fn is_master(&self) -> bool {
        self.sm_lid.is_some()
    }

    /// Whether every port that has a link has been brought up, or has failed.
    pub fn is_settled(&self) -> bool {
        let quiet = self.bringups.is_empty() && self.wanted.is_empty();
        self.is_master() && quiet && self.sweep.is_idle()
    }

    /// Brings every port up to date with the partitions.
    pub fn repartition(&mut self, partitions: &Partitions) {
        if self.is_master() {
            self.wanted.extend(self.subnet.endpoints.keys().chain(self.bringups.keys()));
            partitions.all().for_each(|pkey| self.subnet.groups.add_broadcast(pkey));
        }
    }

    pub fn scan(&mut self) {
        self.sweep.force();
    }

    /// Takes a trap from the port `source`. One that cannot be believed only prompts a sweep.
    pub fn trap(&mut self, source: Lid, notice: &Notice, persistent: &mut Persistent) {
        // Our own port's traps do not cross the wire, and may bear no source.
        let source = self.sm_lid.filter(|_| source == Lid(0)).unwrap_or(source);
        let sender = self.subnet.endpoints.iter().find(|(_, port)| port.lid() == source);
        let sender = sender.filter(|&(&link, _)| may_issue(link, source, notice));
        let Some((&link, endpoint)) = sender else { return self.sweep.force() };
        if notice.generic() && notice.trap() == Trap::LOCAL_CHANGES {
            persistent.dead_managers.remove(&link);
            self.wanted.insert(link);
        } else {
            self.sweep.force();
        }
        if self.is_master() {
            self.subnet.notices.push((*notice, Subject::port(endpoint)));
        }
    }

    pub fn answer_sa_request(&mut self, cx: &mut Context<'_>, request: Received, sm: SmInfo) {
        let Some(sm_lid) = self.sm_lid else { return };
        let response = self.admin.answer(cx.now(), &mut self.subnet, &request, (sm_lid, sm));
        let Some(response) = response else { return };
        if self.subnet.reroute && !response.is_long() && self.deferred.len() < MAX_DEFERRED {
            self.deferred.push((*request.source(), response));
        } else {
            cx.respond(&request, response);
        }
    }

    pub fn outcome(
        &mut self,
        cx: &mut Context<'_>,
        id: u64,
        outcome: Result<Received>,
        persistent: &mut Persistent,
    ) -> Result<(), End> {
        let now = cx.now();
        self.admin.reported(id);
        let Some(requester) = self.requesters.remove(&id) else { return Ok(()) };
        let answer = outcome.map_err(|error| error.to_string()).and_then(|answer| {
            let mad = *answer.mad();
            let done = |port| self.bringups.get(&port).is_some_and(|it| it.was_repeated(&mad));
            match requester {
                _ if mad.status() == Status::OK => Ok(mad),
                Requester::Bringup(port) if done(port) => Ok(mad),
                _ => Err(format!("attribute {:#x}: {}", mad.attribute_id(), mad.status())),
            }
        });
        match requester {
            Requester::Bringup(port) => return self.port_answered(now, port, answer, persistent),
            Requester::Routes => answer.map(|_| self.routes.written()),
            Requester::Sweep => answer.and_then(|answer| {
                let finding = self.sweep.answered(now, &answer)?;
                self.learn(cx, finding, persistent);
                Ok(())
            }),
        }
        .map_err(End::Lost)
    }

    fn learn(&mut self, cx: &mut Context<'_>, finding: Finding, persistent: &mut Persistent) {
        match finding {
            Finding::Node => {}
            Finding::Link { port, info } => self.learn_link(cx, port, info, persistent),
            Finding::Switch { info, changed } => {
                self.subnet.switch = info;
                if !self.subnet.endpoints.contains_key(&SWITCH)
                    && !self.bringups.contains_key(&SWITCH)
                {
                    self.wanted.insert(SWITCH);
                }
                if changed && self.is_master() {
                    self.routes.clear_change_flag(&mut self.subnet);
                }
            }
        }
    }

    fn learn_link(
        &mut self,
        cx: &mut Context<'_>,
        port: u8,
        info: PortInfo,
        persistent: &mut Persistent,
    ) {
        let down = info.state() == PortState::DOWN;
        if down {
            self.bringups.remove(&port);
            // Repeated, its requests could reach whoever takes its place.
            cx.cancel(|id| self.requesters.get(&id) == Some(&Requester::Bringup(port)));
            self.requesters.retain(|_, it| *it != Requester::Bringup(port));
            self.wanted.remove(&port);
            self.failed.remove(&port);
        }
        // A bring-up knows the link better than a scan whose question it may have overtaken.
        if self.bringups.contains_key(&port) {
            return self.recheck |= info.state() != PortState::ACTIVE;
        }
        self.subnet.links.insert(port, info);
        if down || info.state() == PortState::INIT {
            self.subnet.remove(port);
        }
        if down {
            persistent.dead_managers.remove(&port);
        } else if info.state() != PortState::ACTIVE || !self.subnet.endpoints.contains_key(&port) {
            self.wanted.insert(port);
        }
    }

    fn port_answered(
        &mut self,
        now: Instant,
        port: u8,
        answer: Result<Mad, String>,
        persistent: &mut Persistent,
    ) -> Result<(), End> {
        let Some(bringup) = self.bringups.get_mut(&port) else { return Ok(()) };
        let Persistent { lids, partitions, dead_managers } = persistent;
        let mut env =
            Environment { subnet: &mut self.subnet, lids, partitions, sm_lid: self.sm_lid };
        let result = answer.and_then(|answer| Ok(bringup.answered(&answer, &mut env)?));
        if bringup.found_manager() && !dead_managers.contains(&port) {
            return Err(End::OtherManager(self.target(port)));
        }
        if let Err(problem) = result {
            tracing::info!("cannot bring up the node on switch port {port}: {problem}");
            self.bringups.remove(&port);
            self.failed.insert(port);
            self.retry_at.get_or_insert(now + RETRY_DELAY);
        }
        Ok(())
    }

    fn target(&self, port: u8) -> Target {
        match port {
            SWITCH => Target::Switch,
            _ if port == self.sweep.node.local_port() => Target::Ourselves,
            _ => Target::Behind(port),
        }
    }

    fn ask(&mut self, cx: &mut Context<'_>, requester: Requester, target: Target, smp: Mad) {
        self.requesters.insert(target.send(cx, smp), requester);
    }

    pub fn step(&mut self, cx: &mut Context<'_>, persistent: &mut Persistent) -> Option<Instant> {
        if self.retry_at.take_if(|due| *due <= cx.now()).is_some() {
            self.wanted.append(&mut self.failed);
            self.sweep.force();
        }
        if let Some(smp) = self.routes.next(&mut self.subnet) {
            self.ask(cx, Requester::Routes, Target::Switch, smp);
        }
        let written = self.routes.is_written(&self.subnet);
        if written {
            self.deferred.drain(..).for_each(|(to, response)| cx.send(&to, response));
        }
        self.step_bringups(cx, persistent, written);
        if self.bringups.is_empty() && self.recheck {
            self.recheck = false;
            self.sweep.force();
        }
        if !self.is_master() && self.sweep.finish(cx.now()) {
            return self.bringups.is_empty().then(|| self.become_master(cx, persistent));
        }
        while let Some(smp) = self.sweep.next(cx.now(), written) {
            self.ask(cx, Requester::Sweep, Target::Switch, smp);
        }
        self.admin.report(cx, &mut self.subnet);
        earliest(self.sweep.idle_until(), self.retry_at)
    }

    fn step_bringups(
        &mut self,
        cx: &mut Context<'_>,
        persistent: &mut Persistent,
        routes_written: bool,
    ) {
        let busy = self.requesters.values().filter_map(|requester| match requester {
            Requester::Bringup(port) => Some(*port),
            _ => None,
        });
        let busy: BTreeSet<u8> = busy.collect();
        let ports: BTreeSet<u8> = self.bringups.keys().chain(&self.wanted).copied().collect();
        for &port in ports.difference(&busy) {
            while let Some(need) = self.need(port, persistent, routes_written) {
                match need {
                    Need::Smp(target, smp) => {
                        self.ask(cx, Requester::Bringup(port), target, *smp);
                        break;
                    }
                    Need::Routes => break,
                    Need::Nothing => _ = self.bringups.remove(&port),
                }
            }
        }
    }

    /// What the bring-up of `port` needs, after starting one if that is wanted.
    fn need(
        &mut self,
        port: u8,
        persistent: &mut Persistent,
        routes_written: bool,
    ) -> Option<Need> {
        if !self.bringups.contains_key(&port) && self.wanted.remove(&port) {
            let target = self.target(port);
            // Until both of these are up, the switch's traps have nowhere to go.
            self.recheck |= self.is_master() && !matches!(target, Target::Behind(_));
            self.bringups.insert(port, Bringup::new(port, target));
        }
        let Persistent { lids, partitions, .. } = persistent;
        let env = Environment { subnet: &mut self.subnet, lids, partitions, sm_lid: self.sm_lid };
        Some(self.bringups.get_mut(&port)?.need(&env, routes_written))
    }

    /// Ends discovery, which found no other manager. Returns when to step again: at once.
    fn become_master(&mut self, cx: &Context<'_>, persistent: &mut Persistent) -> Instant {
        self.sm_lid = persistent.lids.assign(cx.port().gid.guid(), &self.subnet);
        self.subnet.groups.set_capacity(self.subnet.switch.multicast_capacity());
        self.subnet.groups.add_broadcast(PKey::DEFAULT);
        self.repartition(&persistent.partitions);
        self.sweep.force();
        if self.is_master() { cx.now() } else { cx.now() + RETRY_DELAY }
    }
}

/// Whether the port `lid`, behind the switch port `link`, speaks only of itself in `notice`.
fn may_issue(link: u8, lid: Lid, notice: &Notice) -> bool {
    let is_about_itself = match notice.trap() {
        _ if !notice.generic() => true,
        // Only the SA knows these.
        Trap::GID_IN_SERVICE | Trap::GID_OUT_OF_SERVICE => false,
        Trap::GROUP_CREATED | Trap::GROUP_DELETED => false,
        Trap::LINK_STATE_CHANGED => link == SWITCH && notice.switch_lid() == lid,
        Trap::LOCAL_CHANGES => notice.port_lid() == lid,
        _ => true,
    };
    lid.is_unicast() && notice.issuer_lid() == lid && is_about_itself
}
