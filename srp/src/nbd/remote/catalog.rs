//! The exports by name. The target is asked each time, since an idle session hears of no change.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use ferrib_verbs::BufferPool;

use super::{IS_QUESTION, Remote};
use crate::initiator::{Survey, Wanted};
use crate::nbd::accounts::SERVER;
use crate::nbd::storage::{Catalog, Export};
use crate::nexus::scan::LONGEST_ANSWER;
use crate::scsi::Lun;
use crate::{Completion, Disk, Error, Initiator};

/// How many questions the target gets at once.
const AT_ONCE: usize = 4;
/// In an outage, a client is told what was last known after this long. Its requests then wait.
const PATIENCE: Duration = Duration::from_secs(2);

struct Question {
    tag: u64,
    survey: Survey,
}

/// The survey of each client that waits for one, and the server's own.
pub(super) struct Questions {
    /// Since when each has waited, and its survey once there is a buffer for that.
    askers: Vec<Option<(Instant, Option<Question>)>>,
    buffers: BufferPool,
    count: u64,
}

impl Questions {
    pub fn new(initiator: &Initiator) -> Result<Self, Error> {
        let buffers = initiator.pool(LONGEST_ANSWER, AT_ONCE)?;
        Ok(Self { askers: (0..=SERVER).map(|_| None).collect(), buffers, count: 0 })
    }

    /// Takes an asker's survey a step further, and starts it if there is none.
    pub fn ask<T>(
        &mut self,
        asker: usize,
        initiator: &mut Initiator,
        poll: impl FnOnce(&mut Initiator, &mut Survey) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        let (_, question) = self.askers[asker].get_or_insert((initiator.runtime().now(), None));
        if question.is_none()
            && let Some(buffer) = self.buffers.take()
        {
            self.count += 1;
            let tag = IS_QUESTION | self.count;
            *question = Some(Question { tag, survey: initiator.survey(tag, buffer) });
        }
        let Some(Question { survey, .. }) = question else { return Poll::Pending };
        let answer = ready!(poll(initiator, survey));
        self.forget(asker);
        Poll::Ready(answer)
    }

    /// The same, but in an outage the answer is `known`, if there is one.
    fn ask_or<T>(
        &mut self,
        known: Option<T>,
        asker: usize,
        initiator: &mut Initiator,
        poll: impl FnOnce(&mut Initiator, &mut Survey) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        let answer = self.ask(asker, initiator, poll);
        let is_outage = match (&answer, &self.askers[asker]) {
            (Poll::Pending, Some((since, _))) => {
                initiator.active_path().is_none() && initiator.runtime().now() >= *since + PATIENCE
            }
            (answer, _) => matches!(
                answer,
                Poll::Ready(Err(Error::NoPath { .. }
                    | Error::Interrupted { .. }
                    | Error::Disconnected(_)))
            ),
        };
        let Some(known) = known.filter(|_| is_outage) else { return answer };
        self.forget(asker);
        Poll::Ready(Ok(known))
    }

    /// Takes the completion of a query. Its asker may have gone.
    pub fn record(&mut self, completion: Completion) {
        let mut questions = self.askers.iter_mut().flatten().flat_map(|(_, question)| question);
        if let Some(question) = questions.find(|it| it.tag == completion.tag()) {
            question.survey.record(completion);
        }
    }

    pub fn forget(&mut self, asker: usize) {
        self.askers[asker] = None;
    }
}

impl Remote {
    pub(super) fn default_disk(&self) -> Option<Disk> {
        Some(self.served.get(&self.default?)?.disk.clone())
    }

    /// A client that comes back by this name must never get another disk in its place.
    pub(super) fn find_default(&mut self, asker: usize) -> Poll<Result<Export, String>> {
        let Some(known) = self.default_disk() else {
            let luns = Vec::from_iter(self.luns.iter().map(Lun::to_string)).join(", ");
            return Poll::Ready(Err(format!(
                "there is an export for each LUN ({luns}), and no default; name one by its number"
            )));
        };
        let open = |it: &mut Initiator, survey: &mut _| it.poll_open(survey, Wanted::Again(&known));
        let disk = self.questions.ask_or(Some(known.clone()), asker, &mut self.initiator, open);
        Poll::Ready(match ready!(disk) {
            Ok(disk) if disk.nexus_index() == known.nexus_index() => Ok(self.serve(disk)),
            Ok(disk) => Err(format!("LUN {} is another disk than it was", disk.lun())),
            Err(error) => Err(error.to_string()),
        })
    }
}

impl Catalog for Remote {
    fn list(&mut self, client: usize) -> Poll<Result<Vec<String>, String>> {
        if !self.has_all_luns {
            return Poll::Ready(Ok(vec![self.lun(self.default).to_string()]));
        }
        let known = Some(self.luns.clone());
        let luns = self.questions.ask_or(known, client, &mut self.initiator, Initiator::poll_disks);
        self.luns = ready!(luns).map_err(|error| error.to_string())?;
        Poll::Ready(Ok(self.luns.iter().map(Lun::to_string).collect()))
    }

    fn find(&mut self, client: usize, name: &[u8]) -> Poll<Result<Export, String>> {
        let number = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
        let Some(lun) = number.filter(|_| self.has_all_luns).map(Lun) else {
            return self.find_default(client);
        };
        let known = self.served.values().map(|it| &it.disk).rfind(|disk| disk.lun() == lun);
        let open = |it: &mut Initiator, survey: &mut _| it.poll_open(survey, Wanted::At(lun));
        let disk = ready!(self.questions.ask_or(known.cloned(), client, &mut self.initiator, open));
        Poll::Ready(disk.map(|disk| self.serve(disk)).map_err(|error| error.to_string()))
    }
}
