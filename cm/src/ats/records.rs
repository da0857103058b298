//! The service records of ATS, and how to choose among those that the SA returns.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ferrib_wire::internal::cm::address_bytes;
use ferrib_wire::mad::Text;
use ferrib_wire::mad::sa::{Query, ServiceRecord};
use ferrib_wire::{Gid, PKey, ServiceId};

const NAME: &str = "DAPL Address Translation Service";
/// The ID of a port's first address.
const PRIMARY: u64 = 0x1000_0CE1_0041_5453;
/// The byte in which WinOF and the DAT specification count further addresses, as we do.
const DAT_INDEX: u64 = 0xff;
/// The byte that OpenIB set aside for them.
const OPENIB_INDEX: u64 = 0xff00_0000;

/// The ID of a port's address number `index`.
pub(super) fn service_id(index: u8) -> ServiceId {
    ServiceId(PRIMARY & !DAT_INDEX | u64::from(index.wrapping_add(PRIMARY as u8)))
}

/// Which of its port's addresses a record holds, under either scheme.
fn index(id: ServiceId) -> Option<u8> {
    match id.0 ^ PRIMARY {
        differs if differs & !DAT_INDEX == 0 => Some((id.0 as u8).wrapping_sub(PRIMARY as u8)),
        differs if differs & !OPENIB_INDEX == 0 => Some((differs >> 24) as u8),
        _ => None,
    }
}

/// What identifies a record, which is all that its deletion needs.
pub(super) fn identity(id: ServiceId, gid: Gid, pkey: PKey) -> Query<ServiceRecord> {
    let query = Query::new().with(ServiceRecord::ID, id).with(ServiceRecord::GID, gid);
    query.with(ServiceRecord::PKEY, pkey)
}

pub(super) fn registration(
    identity: Query<ServiceRecord>,
    address: IpAddr,
) -> Query<ServiceRecord> {
    let query = identity.with(ServiceRecord::LEASE, ServiceRecord::FOR_EVER);
    named(query).with(ServiceRecord::DATA8, address_bytes(address))
}

// Neither look-up names an ID, which would hide further addresses, or a P_Key, which the SA
// compares on all 16 bits and so would hide records that were registered under 0.

pub(super) fn by_address(address: IpAddr) -> Query<ServiceRecord> {
    named(Query::new()).with(ServiceRecord::DATA8, address_bytes(address))
}

pub(super) fn by_gid(gid: Gid) -> Query<ServiceRecord> {
    named(Query::new()).with(ServiceRecord::GID, gid)
}

fn named(query: Query<ServiceRecord>) -> Query<ServiceRecord> {
    query.with(ServiceRecord::NAME, Text::new(NAME))
}

/// The IP address in a record or a query, if it is one of ATS.
pub fn ats_address(record: &ServiceRecord) -> Option<IpAddr> {
    let is_ats = record.name().as_bytes() == NAME.as_bytes() || index(record.id()).is_some();
    is_ats.then(|| address(record))
}

pub(super) fn address(record: &ServiceRecord) -> IpAddr {
    match record.data8() {
        [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, v4 @ ..] => v4.into(),
        v6 => Ipv6Addr::from(v6).to_canonical(),
    }
}

/// One `value` for each record, with no repeats. The wanted partition comes first, then P_Key 0,
/// then other partitions; within each, a port's primary address comes first.
pub(super) fn ranked<T: Copy + Ord>(
    mut records: Vec<ServiceRecord>,
    wanted: PKey,
    value: impl Fn(&ServiceRecord) -> T,
) -> Vec<T> {
    records.retain(|record| index(record.id()).is_some());
    records.sort_by_key(|record| {
        let partition = record.pkey().partition();
        (partition != wanted.partition(), partition != 0, index(record.id()))
    });
    let mut seen = BTreeSet::new();
    records.iter().map(value).filter(|&value| seen.insert(value)).collect()
}

#[cfg(test)]
mod tests {
    use ferrib_wire::internal::ComponentMask;

    use ferrib_fuzz::{reached, run};
    use ferrib_wire::mad::Record;

    use super::*;

    /// Exactly the addresses of ATS's records come out, each once, and each is found by asking.
    fn table_target(input: &[u8]) {
        let table: Vec<_> = input.chunks(ServiceRecord::SIZE).map(Record::from_prefix).collect();
        let of_ats = table.iter().filter(|it: &&ServiceRecord| index(it.id()).is_some());
        let expected: BTreeSet<_> = of_ats.filter_map(ats_address).collect();
        let mut found = ranked(table, PKey::DEFAULT, address);
        reached(["none", "one", "many"][found.len().min(2)]);
        found.sort();
        assert!(found.iter().eq(&expected));
        assert!(found.into_iter().all(|ip| address(by_address(ip).record()) == ip));
    }

    #[test]
    fn fuzz_tables() {
        let record = |index, ip: &str| {
            let identity = identity(service_id(index), Gid::default(), PKey::DEFAULT);
            registration(identity, ip.parse().unwrap()).record().emit()
        };
        let table = [record(0, "192.0.2.1"), record(1, "2001:db8::1"), record(2, "192.0.2.1")];
        run(table_target, &[table.concat()], 5000, &["none", "one", "many"]);
    }

    #[test]
    fn further_addresses_count_in_the_last_byte_and_wrap() {
        let ids = [0, 1, 0xad].map(|index| service_id(index).0);
        assert_eq!(ids, [0x1000_0CE1_0041_5453, 0x1000_0CE1_0041_5454, 0x1000_0CE1_0041_5400]);
        assert!((0..=255).all(|n| index(service_id(n)) == Some(n)));
        assert_eq!(index(ServiceId(0x1000_0CE1_0241_5453)), Some(2));
        assert_eq!(index(ServiceId(0x1000_0CE1_0241_5454)), None);
    }

    #[test]
    fn masks_and_layout_are_those_that_other_stacks_match() {
        let ip = IpAddr::from([192, 0, 2, 1]);
        let identity = identity(service_id(0), Gid::default(), PKey::DEFAULT);
        let set = registration(identity, ip);
        let masks = [set, by_address(ip), by_gid(Gid::default()), identity].map(|it| it.mask());
        assert_eq!(masks, [0x7F_FFD7, 0x7F_FFC0, 0x42, 0x7]);
        let bytes = set.record().emit();
        assert_eq!(bytes[24..32], [0xff, 0xff, 0, 0, 0xff, 0xff, 0xff, 0xff]);
        assert_eq!(&bytes[48..81], b"DAPL Address Translation Service\0");
        assert_eq!(bytes[112..128], [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 192, 0, 2, 1]);
    }

    #[test]
    fn the_wanted_partition_and_the_primary_address_come_first() {
        let record = |id, pkey, host: u8| {
            let record = ServiceRecord::new().with_id(id).with_pkey(PKey(pkey));
            record.with_data8(address_bytes([10, 0, 0, host].into()))
        };
        let records = vec![
            record(service_id(0), 0x8001, 4),
            record(service_id(0), 0, 3),
            record(service_id(1), 0, 1),
            record(service_id(0xad), 0xffff, 2),
            record(service_id(0), 0x7fff, 1),
            record(ServiceId(7), 0xffff, 9),
        ];
        let expected = [1, 2, 3, 4].map(|host| IpAddr::from([10, 0, 0, host]));
        assert_eq!(ranked(records, PKey::DEFAULT, address), expected);
    }
}
