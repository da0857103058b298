//! The server's status. Its LUNs are described anew for each request, and none is opened for that.

use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::Runtime;

use super::Remote;
use crate::nbd::accounts::SERVER;
use crate::nexus::identity::Description;
use crate::scsi::Lun;
use crate::status::{LunStatus, Status};
use crate::target::control::{Control, Reply, Request, Requests};
use crate::{Error, Initiator};

/// If the target takes longer, the answer is what was last known.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Census {
    control: Control,
    requests: Requests,
    /// Those who wait, and until when.
    askers: Vec<(Reply<Status>, Instant)>,
    round: Option<Round>,
    /// What the latest whole round found.
    known: Vec<Description>,
}

#[derive(Default)]
struct Round {
    /// The LUNs that are yet to be described, the next last, once they are listed.
    left: Option<Vec<Lun>>,
    found: Vec<Description>,
}

impl Census {
    pub fn new(runtime: &Runtime) -> Result<Self, Error> {
        let (control, requests) = Control::new(runtime)?;
        Ok(Self { control, requests, askers: Vec::new(), round: None, known: Vec::new() })
    }
}

impl Remote {
    /// It also starts a round, so that the LUNs are known in an outage.
    pub fn control(&mut self) -> Control {
        self.census.round.get_or_insert_default();
        self.census.control.clone()
    }

    /// Readable when somebody asks for the status.
    pub fn control_fd(&self) -> BorrowedFd<'_> {
        self.census.requests.as_fd()
    }

    pub(super) fn take_askers(&mut self) {
        let deadline = self.initiator.runtime().deadline(PATIENCE);
        for request in self.census.requests.take() {
            if let Request::Status(reply) = request {
                self.census.askers.push((reply, deadline));
                self.census.round.get_or_insert_default();
            }
        }
    }

    #[inline]
    pub(super) fn continue_census(&mut self) {
        if let Some(mut round) = self.census.round.take() {
            self.census.round = self.poll_round(&mut round).is_pending().then_some(round);
            self.answer_askers();
        }
    }

    fn poll_round(&mut self, round: &mut Round) -> Poll<()> {
        if !self.has_all_luns {
            return self.find_default(SERVER).map(drop);
        }
        let Self { questions, initiator, .. } = self;
        let left = match &mut round.left {
            Some(left) => left,
            none => {
                let luns = ready!(questions.ask(SERVER, initiator, Initiator::poll_disks));
                let Ok(luns) = luns else { return Poll::Ready(()) };
                self.luns = luns;
                none.insert(self.luns.iter().rev().copied().collect())
            }
        };
        while let Some(&lun) = left.last() {
            let describe = |it: &mut Initiator, survey: &mut _| it.poll_description(survey, lun);
            match ready!(questions.ask(SERVER, initiator, describe)) {
                Ok(description) => round.found.push(description),
                Err(_) if initiator.active_path().is_none() => return Poll::Ready(()),
                Err(error) => tracing::debug!("{error}"),
            }
            left.pop();
        }
        self.census.known = std::mem::take(&mut round.found);
        Poll::Ready(())
    }

    fn answer_askers(&mut self) {
        let now = self.initiator.runtime().now();
        let may_learn = self.census.round.is_some() && self.initiator.active_path().is_some();
        if self.census.askers.first().is_some_and(|(_, until)| !may_learn || now >= *until) {
            let status = self.status();
            self.census.askers.drain(..).for_each(|(reply, _)| reply.send(status.clone()));
        }
    }

    fn status(&self) -> Status {
        let default = self.default_disk().filter(|_| !self.has_all_luns);
        let all = default.iter().map(|disk| disk.description()).chain(&self.census.known);
        let luns = Vec::from_iter(all.map(|description| self.lun_status(description)));
        let numbers = Vec::from_iter(luns.iter().map(|lun| lun.number));
        Status { sessions: self.initiator.sessions(&numbers), luns }
    }

    fn lun_status(&self, description: &Description) -> LunStatus {
        let Description { lun, identity, read_only, .. } = description;
        let served = self.served.values().rfind(|served| {
            let other = served.disk.description();
            other.identity.names == identity.names && (other.is_unique() || other.lun == *lun)
        });
        LunStatus {
            number: lun.0,
            identifier: identity.names.first().cloned(),
            size: identity.capacity.bytes(),
            block_size: identity.capacity.block_size,
            read_only: self.read_only || *read_only,
            counters: served.map(|it| it.counters.clone()).unwrap_or_default(),
        }
    }
}
