//! Asking which LUNs there are and what they are, for callers that block and for those that must not.

use std::task::{Poll, ready};

use ferrib_verbs::Buffer;

use super::Initiator;
use super::disk::Disk;
use super::request::{Completion, query_command};
use super::slot::Context;
use crate::Error;
use crate::nexus::Class;
use crate::nexus::identity::{Description, Directory};
use crate::nexus::scan::{AccessState, Query, Scan, Unfinished};
use crate::scsi::Lun;

/// How many sessions may end under one survey, beside a change to each path.
const TRIES: usize = 4;

/// A scan that is under way. All its responses are one session's.
pub(crate) struct Survey {
    scan: Scan,
    context: Context,
    /// Absent while a query is in a slot.
    buffer: Option<Buffer>,
    asked: Option<Query>,
    /// The session, and the count of the LUNs' changes, that the responses are of.
    generation: u64,
    changes: u64,
    tries: usize,
    paths_left: usize,
}

impl Survey {
    /// Takes the completion of the query that was sent.
    pub fn record(&mut self, completion: Completion) {
        if let Some(query) = self.asked.take() {
            self.scan.record(query, completion.to_response());
        }
        self.buffer = completion.buffer;
    }
}

/// The disk that is to be opened.
#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    At(Lun),
    /// One that is open already, under whatever number it has now.
    Again(&'a Disk),
}

impl Initiator {
    /// A survey whose queries are pending requests with this tag. `buffer` holds the longest answer.
    pub(crate) fn survey(&self, tag: u64, buffer: Buffer) -> Survey {
        self.survey_in(Context { tag, ..Context::default() }, buffer)
    }

    pub(super) fn survey_in(&self, context: Context, buffer: Buffer) -> Survey {
        Survey {
            scan: Scan::default(),
            context,
            buffer: Some(buffer),
            asked: None,
            generation: self.multipath.generation,
            changes: self.nexus.lun_changes,
            tries: TRIES + self.settings.paths.len(),
            paths_left: self.settings.paths.len() - 1,
        }
    }

    pub(super) fn poll_luns(&mut self, survey: &mut Survey) -> Poll<Result<Vec<Lun>, Error>> {
        self.poll_scan(survey, |_, scan| scan.luns())
    }

    /// The LUNs that are disks.
    pub(crate) fn poll_disks(&mut self, survey: &mut Survey) -> Poll<Result<Vec<Lun>, Error>> {
        self.poll_scan(survey, |_, scan| scan.disks())
    }

    /// What a LUN is, without opening it.
    pub(crate) fn poll_description(
        &mut self,
        survey: &mut Survey,
        lun: Lun,
    ) -> Poll<Result<Description, Error>> {
        self.poll_scan(survey, |_, scan| scan.describe(lun))
    }

    /// Leaves each path that does not serve the LUN. If none does, the last one's answer stands.
    pub(crate) fn poll_open(
        &mut self,
        survey: &mut Survey,
        wanted: Wanted<'_>,
    ) -> Poll<Result<Disk, Error>> {
        loop {
            match ready!(self.poll_scan(survey, |this, scan| this.describe(scan, wanted))) {
                Ok((_, AccessState::Refused(error), _)) if survey.paths_left > 0 => {
                    self.multipath.leave_path(error, &mut self.nexus);
                }
                Err(error) if error.is_inaccessible() && survey.paths_left > 0 => {
                    self.multipath.leave_path(error, &mut self.nexus);
                }
                described => return Poll::Ready(described.map(|it| self.add_disk(it))),
            }
            survey.paths_left -= 1;
            survey.scan = Scan::default();
        }
    }

    /// Also returns the directory, if the one that is known will not do.
    fn describe(
        &self,
        scan: &Scan,
        wanted: Wanted<'_>,
    ) -> Result<(Description, AccessState, Option<Directory>), Unfinished> {
        let lun = match wanted {
            Wanted::At(lun) => lun,
            Wanted::Again(disk) => self.find_again(scan, disk)?,
        };
        let description = scan.describe(lun)?;
        let has_choice = self.settings.paths.len() > 1;
        let access = if has_choice { scan.access(lun)? } else { AccessState::Optimised };
        let is_nameless = description.identity.names.is_empty();
        let is_known = is_nameless || self.directory.agrees_with(&scan.luns()?, &description);
        let directory = if is_known { None } else { Some(scan.directory()?.clone()) };
        Ok((description, access, directory))
    }

    fn find_again(&self, scan: &Scan, disk: &Disk) -> Result<Lun, Unfinished> {
        let index = disk.nexus_index();
        let state = &self.nexus.disks[index];
        // Without names of its own, only the session that it is in use on shows that it has grown.
        if !disk.description().is_unique() && state.is_checked {
            return Ok(state.lun);
        }
        Ok(scan.find(disk.description(), self.multipath.is_home_of(index))??)
    }

    fn add_disk(
        &mut self,
        (mut description, access, directory): (Description, AccessState, Option<Directory>),
    ) -> Disk {
        if let Some(directory) = directory {
            self.directory = directory;
        }
        let lun = description.lun;
        let twin = self.directory.holders(&description.identity.names).find(|&it| it != lun);
        description.twin = twin;
        let index = self.multipath.add_disk(&description, &access, &mut self.nexus);
        let is_same =
            |disk: &&Disk| disk.nexus_index() == index && *disk.description() == description;
        if let Some(disk) = self.disks.iter().find(is_same) {
            return disk.clone();
        }
        let limit =
            self.settings.lowest("max_sect").map_or(u64::MAX, |sectors| sectors as u64 * 512);
        let disk = Disk::new(self.disks.len(), index, description, limit);
        self.disks.push(disk.clone());
        disk
    }

    /// Sends the next query that `step` needs, unless it has a result.
    ///
    /// After `Pending`, call it again once a request has completed.
    pub(super) fn poll_scan<T>(
        &mut self,
        survey: &mut Survey,
        step: impl Fn(&Self, &Scan) -> Result<T, Unfinished>,
    ) -> Poll<Result<T, Error>> {
        let is_blocking = survey.context.is_blocking;
        if survey.buffer.is_none() || !is_blocking && self.pending == self.depth {
            return Poll::Pending;
        }
        let query = loop {
            let has_session_changed = survey.generation != self.multipath.generation;
            let is_stale = has_session_changed || survey.changes != self.nexus.lun_changes;
            match self.take_attention(&survey.scan).and_then(|()| step(self, &survey.scan)) {
                Ok(_)
                | Err(Unfinished::Needs(_) | Unfinished::Failed(Error::Interrupted { .. }))
                    if is_stale && survey.tries > 0 =>
                {
                    survey.scan = Scan::default();
                    survey.generation = self.multipath.generation;
                    survey.changes = self.nexus.lun_changes;
                    survey.tries -= 1;
                }
                Ok(_) | Err(Unfinished::Needs(_)) if has_session_changed => {
                    let error = Error::disconnected("no session lasts until a LUN is described");
                    return Poll::Ready(Err(error));
                }
                Ok(result) => return Poll::Ready(Ok(result)),
                Err(Unfinished::Failed(error)) => return Poll::Ready(Err(error)),
                Err(Unfinished::Needs(query)) => break query,
            }
        };
        let mut buffer = survey.buffer.take().expect("it was seen above");
        let command =
            query_command(Class::Query, query, &mut buffer).expect("only admission resets");
        survey.asked = Some(query);
        self.queue_command(command, Some(buffer), survey.context);
        self.pending += usize::from(!is_blocking);
        self.dispatch();
        Poll::Pending
    }

    /// REPORT LUNS clears the unit attention for a changed list, which the open disks must not miss.
    fn take_attention(&self, scan: &Scan) -> Result<(), Unfinished> {
        let open = self.nexus.disks.iter().find(|disk| disk.is_checked && disk.stopped.is_none());
        open.map_or(Ok(()), |disk| scan.test_ready(disk.lun, 0).map(drop))
    }
}
