//! The task that serves every initiator. It polls while they keep it busy, and otherwise sleeps.

mod administration;

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ferrib_cm::{Options, Request};
use ferrib_verbs::runtime::polling::{Polling, leave_crowded_core};
use ferrib_verbs::runtime::{Runtime, Task, Watch};

use self::administration::Revocation;
use super::channel::{Channel, ItNexus, unit};
use super::control::Requests;
use super::exchange::Abort;
use super::limits::Limits;
use super::nexus::NexusLuns;
use super::portal::{Portal, immediate_offset};
use super::queues::Queues;
use super::storage::{Client, Job, Storage, Work};
use crate::disk::Change;
use crate::iu::{LoginAccept, LoginFormat, LoginRequest, TaskFunction};
use crate::profile::{CREDITS, LONGEST_REQUEST, LONGEST_RESPONSE, READ_DEPTH};
use crate::{Error, RejectReason, headroom};

/// A look at the clock costs as much as several polls.
const POLLS_PER_CLOCK_READ: usize = 32;
/// How often a busy target looks for logins and for its owner's requests, which takes system calls.
const LOGIN_INTERVAL: Duration = Duration::from_millis(5);
/// How many logins are answered before the channels get their turn again.
const LOGIN_BUDGET: usize = 8;
/// How long a stopping target waits for initiators to confirm that they know.
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Server {
    channels: Vec<Channel>,
    portals: Vec<Portal>,
    storage: Storage,
    requests: Requests,
    revocation: Option<Revocation>,
    limits: Limits,
    /// A closed channel counts for as long as the storage has a job of its.
    closed: Vec<Weak<Client>>,
    runtime: Runtime,
    polling: Polling,
    logins_due: Option<Instant>,
}

impl Server {
    pub fn new(
        runtime: &Runtime,
        portals: Vec<Portal>,
        storage: Storage,
        requests: Requests,
        max_channels: usize,
    ) -> Self {
        Self {
            channels: Vec::new(),
            portals,
            storage,
            requests,
            revocation: None,
            limits: Limits::new(max_channels),
            closed: Vec::new(),
            runtime: runtime.clone(),
            polling: Polling::default(),
            logins_due: None,
        }
    }

    /// Says whether there was anything to do.
    #[inline]
    fn serve(&mut self) -> bool {
        let mut busy = false;
        while let Some(job) = self.storage.take_done() {
            busy = true;
            self.finish(job);
        }
        for index in (0..self.channels.len()).rev() {
            match self.channels[index].poll(&mut self.storage) {
                Ok(false) => continue,
                Ok(true) => self.abort_on_other_channels(index),
                Err(error) => self.close(index, &error),
            }
            busy = true;
        }
        busy
    }

    /// Gives a job back to its channel, if that is still open.
    #[inline(never)]
    fn finish(&mut self, job: Job) {
        if let (Work::Reserve(change), Ok(())) = (&job.work, job.result) {
            self.announce(change, &job);
        }
        let owner =
            self.channels.iter().position(|channel| Arc::ptr_eq(&channel.client.0, &job.client));
        if let Some(index) = owner
            && let Err(error) = self.channels[index].finish(job, &mut self.storage)
        {
            self.close(index, &error);
        }
    }

    /// Does to the channels what a PERSISTENT RESERVE OUT, which has just taken effect, does to them.
    #[cold]
    fn announce(&mut self, Change { effects, .. }: &Change, job: &Job) {
        for channel in &mut self.channels {
            for (_, sense) in effects.attentions.iter().filter(|it| it.0 == channel.registrant) {
                channel.luns.raise(job.unit, *sense);
            }
            if effects.aborted.contains(&channel.registrant) {
                let own = Arc::ptr_eq(&channel.client.0, &job.client).then_some(job.slot);
                channel.abort_preempted(job.unit, own);
                // The preemption's own answer waits too, but it may be aborted.
                self.storage.abandon(&channel.client.0, Some(job.unit));
            }
        }
    }

    /// Extends a channel's LUN reset to all the others.
    #[inline]
    fn abort_on_other_channels(&mut self, origin: usize) {
        while let Some(request) = self.channels[origin].cleared.pop() {
            let others = self.channels.iter_mut().enumerate().filter(|(index, _)| *index != origin);
            others.for_each(|(_, channel)| channel.abort(request, Abort::WithStatus));
            if request.function == TaskFunction::LUN_RESET {
                self.storage.change_reservations(unit(request.lun), |it| it.end_reserve(None));
            }
        }
    }

    #[cold]
    fn close(&mut self, index: usize, cause: &Error) {
        let channel = self.channels.remove(index);
        tracing::info!("a channel of initiator {} is closed: {cause}", channel.it_nexus.0);
        self.storage.abandon(&channel.client.0, None);
        self.closed.push(Arc::downgrade(&channel.client.0));
        if self.channels.iter().all(|other| other.it_nexus != channel.it_nexus) {
            self.storage.forget_nexus(channel.registrant);
        }
    }

    /// Closes the channels for which `cause` gives one.
    fn close_if(&mut self, mut cause: impl FnMut(&mut Channel) -> Option<Error>) {
        for index in (0..self.channels.len()).rev() {
            if let Some(cause) = cause(&mut self.channels[index]) {
                self.close(index, &cause);
            }
        }
    }

    fn take_logins(&mut self) {
        for portal in 0..self.portals.len() {
            for index in (0..self.portals[portal].listeners.len()).rev() {
                for _ in 0..LOGIN_BUDGET {
                    let Some((request, format)) = self.next_login(portal, index) else { break };
                    self.answer(portal, request, format);
                }
            }
        }
        self.close_if(|channel| channel.check_link().err());
    }

    fn next_login(&mut self, portal: usize, index: usize) -> Option<(Request, LoginFormat)> {
        let Portal { port, listeners, .. } = &mut self.portals[portal];
        let (listener, format) = &listeners[index];
        match listener.poll() {
            Ok(request) => Some((request?, *format)),
            Err(error) => {
                tracing::error!("the SRP target takes no more logins on {port}: {error}");
                listeners.remove(index);
                None
            }
        }
    }

    fn answer(&mut self, portal: usize, request: Request, format: LoginFormat) {
        let (tag, reason) = match LoginRequest::parse(request.private_data(), format) {
            Err(_) => (0, RejectReason::UNSPECIFIED),
            Ok(login) => match self.prepare(portal, &login) {
                Ok((queues, older)) => return self.accept(portal, request, &login, queues, older),
                Err((reason, why)) => {
                    let initiator = login.initiator;
                    let peer = request.peer();
                    let what = if login.add_channel { "a further channel" } else { "the login" };
                    tracing::warn!("refused {what} of initiator {initiator} from {peer}: {why}");
                    (login.tag, reason)
                }
            },
        };
        if let Err(error) = request.reject(&reason.emit(tag)) {
            tracing::debug!("{error}");
        }
    }

    /// Makes room for a login that is allowed. Also returns what became of its older channels.
    fn prepare(
        &mut self,
        portal: usize,
        login: &LoginRequest,
    ) -> Result<(Queues, u8), (RejectReason, String)> {
        self.portals[portal].check(login).map_err(|reason| (reason, reason.to_string()))?;
        if self.portals[portal].luns_for(login.initiator, &self.storage).is_empty() {
            return Err((RejectReason::CHANNEL_LIMIT, "it is not allowed".into()));
        }
        let it_nexus = (login.initiator, portal);
        let older = match self.channels.iter().any(|channel| channel.it_nexus == it_nexus) {
            _ if login.add_channel => LoginAccept::OLDER_KEPT,
            true => LoginAccept::OLDER_CLOSED,
            false => 0,
        };
        self.close_if(|channel| match channel.it_nexus == it_nexus && !login.add_channel {
            true => Some(Error::disconnected("the initiator has logged in again")),
            false => channel.ended(),
        });
        self.closed.retain(|client| client.strong_count() > 0);
        let host = |(initiator, portal): ItNexus| (initiator.port(), portal);
        let open = self.channels.iter().map(|channel| host(channel.it_nexus));
        let admitted = self.limits.admit(host(it_nexus), open, self.closed.len());

        // An initiator that dies says nothing, and its channel would be kept for ever.
        let probes_all = !login.add_channel || admitted.is_err();
        for channel in &mut self.channels {
            if probes_all || host(channel.it_nexus) == host(it_nexus) {
                channel.probe();
            }
        }
        let short = |why: &dyn ToString| (RejectReason::INSUFFICIENT_RESOURCES, why.to_string());
        admitted.map_err(|limit| short(&limit))?;
        headroom::check().map_err(|error| short(&error))?;
        let queues = Queues::new(&self.portals[portal].port).map_err(|error| short(&error))?;
        Ok((queues, older))
    }

    fn accept(
        &mut self,
        portal: usize,
        request: Request,
        login: &LoginRequest,
        queues: Queues,
        older_channels: u8,
    ) {
        let immediate_offset = immediate_offset(login);
        let reply = LoginAccept {
            tag: login.tag,
            credits: CREDITS as i32,
            max_initiator_iu_len: LONGEST_REQUEST as u32,
            max_target_iu_len: LONGEST_RESPONSE as u32,
            older_channels,
            immediate_data: immediate_offset.is_some(),
        };
        let peer = request.peer().to_string();
        tracing::info!("initiator {} logs in from {peer}", login.initiator);
        let options = Options::default().initiator_depth(READ_DEPTH);
        match request.options(options).reply_data(&reply.emit()).start(&queues.qp) {
            Ok(connecting) => {
                let it_nexus = (login.initiator, portal);
                let luns = match self.channels.iter().find(|it| it.it_nexus == it_nexus) {
                    Some(sibling) => sibling.luns.clone(),
                    None => NexusLuns::new(
                        &self.portals[portal].luns_for(login.initiator, &self.storage),
                    ),
                };
                let storage = &self.storage;
                let channel = Channel::new(
                    queues,
                    connecting,
                    it_nexus,
                    peer,
                    luns,
                    immediate_offset,
                    storage,
                );
                self.channels.push(channel);
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
}

impl Task for Server {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        if self.logins_due.is_none_or(|due| due <= now) {
            self.take_logins();
            self.take_requests();
            self.logins_due = Some(now + LOGIN_INTERVAL);
        }
        let busy = self.serve();
        if self.revocation.is_some() {
            self.confirm_revocation();
        }
        let threads_due = self.storage.adjust_threads(now);
        if busy {
            self.polling = Polling::default();
            return Some(now);
        }
        if self.polling.spins(&self.runtime, now) {
            // Long reads keep the link busy meanwhile, and whoever takes them needs a whole core.
            leave_crowded_core(|| !self.channels.iter().any(Channel::sends_long_reads));
            if (0..POLLS_PER_CLOCK_READ).any(|_| self.serve()) {
                self.polling = Polling::default();
            }
            return Some(now);
        }
        self.storage.arm();
        if self.storage.has_done()
            || self.polling.naps(&self.runtime, &[self.storage.as_fd()], None)
        {
            return Some(now);
        }
        self.channels.iter_mut().for_each(Channel::arm);
        self.logins_due = None;
        threads_due
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.storage.as_fd());
        watch.readable(self.requests.as_fd());
        self.channels.iter().for_each(|channel| channel.watch(watch));
        let listeners = self.portals.iter().flat_map(|portal| &portal.listeners);
        listeners.for_each(|(listener, _)| watch.readable(listener.as_fd()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.portals.clear();
        let connections: Vec<_> =
            self.channels.drain(..).filter_map(Channel::into_connection).collect();
        let deadline = self.runtime.deadline(DISCONNECT_TIMEOUT);
        for connection in connections {
            connection.close(deadline.saturating_duration_since(self.runtime.now()));
        }
    }
}
