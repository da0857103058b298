//! What the server does for its owner: it changes its LUNs, and says how it stands.

use std::collections::{BTreeMap, BTreeSet};

use super::Server;
use crate::Error;
use crate::scsi::Sense;
use crate::status::{LunStatus, Path, PathState, Session, Status};
use crate::target::LunConfig;
use crate::target::channel::{Channel, ItNexus};
use crate::target::control::{Reply, Request};
use crate::target::storage::ServedLun;

/// LUNs that somebody has lost, and that a write of theirs from before `mark` may yet change.
pub(super) struct Revocation {
    units: BTreeSet<usize>,
    mark: u64,
    reply: Reply<()>,
}

impl Server {
    pub(super) fn take_requests(&mut self) {
        for request in self.requests.take() {
            match request {
                Request::Status(reply) => reply.send(self.status()),
                Request::Configure(luns, reply) => {
                    let mut units = self.configure(luns);
                    units.extend(self.revocation.take().into_iter().flat_map(|it| it.units));
                    self.revocation = Some(Revocation { units, mark: self.storage.mark(), reply });
                }
            }
        }
    }

    #[cold]
    pub(super) fn confirm_revocation(&mut self) {
        let is_settled = |it: &mut Revocation| {
            it.units.iter().all(|&unit| {
                self.storage.is_settled(unit, it.mark) && !self.storage.is_draining(unit)
            })
        };
        if let Some(revocation) = self.revocation.take_if(is_settled) {
            revocation.reply.send(());
        }
    }

    /// Returns the LUNs that anybody may have lost, whether or not they are still logged in.
    fn configure(&mut self, luns: Vec<LunConfig>) -> BTreeSet<usize> {
        let mut revoked = BTreeSet::from_iter(self.storage.configs().map(|lun| lun.number));
        let mut grown = Vec::new();
        for new in &luns {
            let Some(ServedLun { config: old, .. }) = self.storage.lun(new.number) else {
                continue;
            };
            if new.acl.includes(&old.acl) {
                revoked.remove(&new.number);
            }
            grown.extend((new.unit.capacity != old.unit.capacity).then_some(new.number));
        }
        self.storage.configure(luns);

        let mut lists = BTreeMap::<ItNexus, Vec<usize>>::new();
        for channel in &mut self.channels {
            let (initiator, portal) = channel.it_nexus;
            let list = || self.portals[portal].luns_for(initiator, &self.storage);
            let after = lists.entry(channel.it_nexus).or_insert_with(list);
            let before = Vec::from_iter(channel.luns.visible());
            for &lost in before.iter().filter(|unit| !after.contains(unit)) {
                channel.abort_lun(lost);
                self.storage.abandon(&channel.client.0, Some(lost));
                let nexus = Some(channel.registrant);
                self.storage.change_reservations(lost, |it| it.end_reserve(nexus));
            }
            for &gained in after.iter().filter(|unit| !before.contains(unit)) {
                channel.note_new_lun(gained, &self.storage);
            }
        }
        // Only now, since the channels of one nexus share this state.
        for channel in &self.channels {
            channel.luns.show(&lists[&channel.it_nexus]);
            grown.iter().for_each(|&unit| channel.luns.raise(unit, Sense::CAPACITY_CHANGED));
        }
        self.close_if(|channel| {
            lists[&channel.it_nexus]
                .is_empty()
                .then(|| Error::disconnected("no LUN admits it any more"))
        });
        revoked
    }

    fn status(&mut self) -> Status {
        self.close_if(|channel| channel.ended());
        // One that has died says nothing, and so is at least gone from the next answer.
        self.channels.iter_mut().for_each(Channel::probe);
        let mut channels = Vec::from_iter(&self.channels);
        channels.sort_by_key(|channel| channel.it_nexus);
        let sessions = channels.chunk_by(|a, b| a.it_nexus.0 == b.it_nexus.0).map(|channels| {
            let luns = BTreeSet::from_iter(channels.iter().flat_map(|it| it.luns.visible()));
            let paths = channels.chunk_by(|a, b| a.it_nexus == b.it_nexus);
            Session {
                initiator: channels[0].it_nexus.0,
                luns: luns.into_iter().map(|number| number as u64).collect(),
                paths: paths.map(|channels| self.path(channels)).collect(),
            }
        });
        Status { sessions: sessions.collect(), luns: self.storage.luns().map(lun_status).collect() }
    }

    /// `channels` are those of one I_T nexus.
    fn path(&self, channels: &[&Channel]) -> Path {
        let is_up = channels.iter().any(|channel| channel.connection().is_some());
        Path {
            port: self.portals[channels[0].it_nexus.1].port.to_string(),
            peer: channels[0].peer.clone(),
            state: if is_up { PathState::Active } else { PathState::Connecting },
            channels: channels.len(),
        }
    }
}

fn lun_status(lun: &ServedLun) -> LunStatus {
    let unit = &lun.config.unit;
    LunStatus {
        number: lun.config.number as u64,
        identifier: Some(unit.identifier.clone()),
        size: unit.capacity.bytes(),
        block_size: unit.capacity.block_size,
        read_only: unit.read_only,
        counters: lun.counters.totals(),
    }
}
