//! Service records.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferrib_wire::internal::ComponentMask;
use ferrib_wire::mad::sa::{Query, ServiceRecord};
use ferrib_wire::mad::{Mad, Status};
use ferrib_wire::{Gid, PKey, ServiceId};

use super::{Answer, matching, single};
use crate::sm::subnet::Endpoint;

const LIMIT: usize = 16_384;
const LIMIT_FOR_A_PORT: usize = 2048;

struct Stored {
    record: ServiceRecord,
    /// The port that set it, which need not be the one that it names.
    owner: Gid,
    expiry: Option<Instant>,
}

#[derive(Default)]
pub(in crate::sm) struct Services {
    records: BTreeMap<(Gid, ServiceId, PKey), Stored>,
    first_expiry: Option<Instant>,
}

fn identity(record: &ServiceRecord) -> (Gid, ServiceId, PKey) {
    (record.gid(), record.id(), record.pkey())
}

/// P_Key 0 is no partition. Old filers use it, and OpenSM shows such a record to everyone.
fn visible(record: &ServiceRecord, requester: &Endpoint) -> bool {
    record.pkey().partition() == 0 || requester.is_member(record.pkey())
}

impl Services {
    pub fn expire(&mut self, now: Instant) {
        if self.first_expiry.is_some_and(|expiry| expiry <= now) {
            self.records.retain(|_, stored| stored.expiry.is_none_or(|expiry| expiry > now));
            self.first_expiry = self.records.values().filter_map(|stored| stored.expiry).min();
        }
    }

    pub fn remove_port(&mut self, gid: Gid) {
        self.records.retain(|_, stored| stored.record.gid() != gid && stored.owner != gid);
    }

    pub(super) fn set(&mut self, now: Instant, requester: &Endpoint, request: &Mad) -> Answer {
        let query = Query::<ServiceRecord>::from_mad(request);
        let lease = query.get(ServiceRecord::LEASE).unwrap_or(ServiceRecord::FOR_EVER);
        let record = query.record().with_lease(lease);
        let named = query.get(ServiceRecord::ID).and(query.get(ServiceRecord::GID)).is_some();
        if !named || !visible(&record, requester) {
            return Err(Status::REQUEST_INVALID);
        }
        let owner = requester.gid();
        if !self.has_room(owner, &record) {
            return Err(Status::NO_RESOURCES);
        }
        let expiry =
            (lease != ServiceRecord::FOR_EVER).then(|| now + Duration::from_secs(lease.into()));
        self.first_expiry = self.first_expiry.into_iter().chain(expiry).min();
        self.records.insert(identity(&record), Stored { record, owner, expiry });
        Ok(single(request, &record.with_key([0; 16])))
    }

    fn has_room(&self, owner: Gid, record: &ServiceRecord) -> bool {
        let own = || self.records.values().filter(|stored| stored.owner == owner).count();
        match self.records.get(&identity(record)) {
            Some(old) => old.owner == owner || own() < LIMIT_FOR_A_PORT,
            None => self.records.len() < LIMIT && own() < LIMIT_FOR_A_PORT,
        }
    }

    pub(super) fn delete(&mut self, requester: &Endpoint, request: &Mad) -> Answer {
        let named: ServiceRecord = request.attribute();
        let removed = visible(&named, requester).then(|| self.records.remove(&identity(&named)));
        let Stored { record, .. } = removed.flatten().ok_or(Status::NO_RECORDS)?;
        Ok(single(request, &record.with_key([0; 16])))
    }

    pub(super) fn find(&self, now: Instant, requester: &Endpoint, request: &Mad) -> Answer {
        let ignored = ServiceRecord::LEASE.mask() | ServiceRecord::KEY.mask();
        let request = request.with_component_mask(request.component_mask() & !ignored);
        let records = self.records.values().filter(|stored| visible(&stored.record, requester));
        matching(
            &request,
            records.map(|Stored { record, expiry, .. }| {
                let left = expiry.map(|expiry| (expiry - now).as_secs() as u32);
                record.with_key([0; 16]).with_lease(left.unwrap_or(ServiceRecord::FOR_EVER))
            }),
        )
    }
}
