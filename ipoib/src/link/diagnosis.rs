//! Why the subnet administrator has refused the join of a broadcast group. Its status does not say.

use std::net::Ipv4Addr;

use ferrib_verbs::PortAttributes;
use ferrib_wire::PKey;
use ferrib_wire::internal::group_gid;
use ferrib_wire::mad::sa::{McMemberRecord, Query};

use super::types::Resources;
use crate::Result;
use crate::sa_query::SaQuery;

/// Asks which of the port's partitions have a broadcast group.
pub(super) struct Diagnosis {
    refusal: String,
    pkey: PKey,
    port: PortAttributes,
    queries: Vec<SaQuery<Vec<McMemberRecord>>>,
    groups: Vec<McMemberRecord>,
    is_complete: bool,
}

impl Diagnosis {
    pub(super) fn start(resources: &Resources, pkey: PKey, refusal: String) -> Result<Self> {
        let mut partitions = resources.port.pkeys()?;
        partitions.retain(|pkey| pkey.partition() != 0);
        partitions.sort_by_key(|pkey| pkey.partition());
        partitions.dedup_by_key(|pkey| pkey.partition());
        let ask = |pkey| {
            let group = group_gid(Ipv4Addr::BROADCAST.into(), pkey);
            let query = Query::new().with(McMemberRecord::MGID, group);
            SaQuery::new(resources.sa.table(query), &resources.wake)
        };
        let port = resources.port.attributes()?;
        let queries = partitions.into_iter().map(ask).collect();
        Ok(Self { refusal, pkey, port, queries, groups: Vec::new(), is_complete: true })
    }

    /// The cause and its cure, once every query has ended.
    pub(super) fn poll(&mut self) -> Option<String> {
        self.queries.retain(|query| {
            let Some(answer) = query.take() else { return true };
            self.is_complete &= answer.is_ok();
            self.groups.extend(answer.unwrap_or_default().first());
            false
        });
        self.queries.is_empty().then(|| self.cause().unwrap_or_else(|| self.refusal.clone()))
    }

    fn cause(&self) -> Option<String> {
        match self.groups.iter().find(|group| group.pkey().full() == self.pkey) {
            Some(group) => self.mtu_or_rate_mismatch(group),
            None => self.is_complete.then(|| self.no_group()),
        }
    }

    fn mtu_or_rate_mismatch(&self, group: &McMemberRecord) -> Option<String> {
        let ours = self.port.active_mtu.bytes();
        if let Some(mtu) = group.mtu().map(|mtu| mtu.bytes()).filter(|&mtu| mtu > ours) {
            return Some(format!(
                "its MTU is {mtu}, and the port's only {ours}. Lower the partition's mtu in the \
                 subnet manager"
            ));
        }
        let rate = group.rate();
        let ours = self.port.rate?;
        (rate.mbps()? > ours.mbps()?).then(|| {
            format!(
                "its rate is {rate}, and the link's only {ours}. Check the cable, or lower the \
                 partition's rate in the subnet manager"
            )
        })
    }

    fn no_group(&self) -> String {
        let pkey = self.pkey;
        let mut others: Vec<_> =
            self.groups.iter().map(|it| it.pkey().full().to_string()).collect();
        others.sort();
        match others.first() {
            None => format!(
                "the partition of P_Key {pkey} has none. Give it the ipoib flag in the subnet manager"
            ),
            Some(first) => format!(
                "the partition of P_Key {pkey} has none, but the port has IPoIB with P_Key {}. \
                 Choose that, as with --pkey {first}, or give this partition the ipoib flag in the \
                 subnet manager",
                others.join(" and ")
            ),
        }
    }
}
