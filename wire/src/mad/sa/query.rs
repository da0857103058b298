//! The SA header, component masks and tables.

use crate::mad::{Class, Mad, Method};
use crate::record::{Attribute, Field, FieldInfo, Value};

crate::fields!(#[doc(hidden)] Mad {
    reserved = 288;
    /// In an SA MAD: the key of a trusted requester, or zero.
    sm_key: u64 = 64;
    /// In an SA table: the distance between records, in units of 8 bytes.
    attribute_offset: u16 = 16;
    reserved = 16;
    /// In an SA MAD: which fields of the record count.
    component_mask: u64 = 64;
});

/// A record, and which of its fields count.
///
/// ```
/// use ferrib_wire::Lid;
/// use ferrib_wire::mad::sa::{PathRecord, Query};
///
/// let query = Query::new().with(PathRecord::DLID, Lid::new(4));
/// assert!(query.matches(&PathRecord::new().with_dlid(Lid::new(4)).with_sl(2)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Query<R> {
    record: R,
    mask: u64,
}

impl<R: Attribute> Query<R> {
    /// Matches every record.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also asks that `field` be `value`.
    #[must_use]
    pub fn with<T: Value>(mut self, field: Field<R, T>, value: T) -> Self {
        value.write(self.record.bytes_mut(), field.span());
        Self::masked(self.record, self.mask | field.mask())
    }

    /// Whether `record` equals this one in every field that counts.
    pub fn matches(&self, record: &R) -> bool {
        self.matcher()(record)
    }
}

/// A [`Query`] as the SA and its client see it: a record and a component mask.
pub trait ComponentMask<R> {
    /// `record`, of which the fields in `mask` count.
    fn masked(record: R, mask: u64) -> Self;

    /// The query that a request carries.
    fn from_mad(mad: &Mad) -> Self;

    /// The request that carries this query.
    fn to_mad(&self, method: Method) -> Mad;

    /// No longer asks anything of the fields in `mask`.
    #[must_use]
    fn without(self, mask: u64) -> Self;

    /// The value asked of `field`, if any.
    fn get<T: Value>(&self, field: Field<R, T>) -> Option<T>;

    /// The whole record, with the fields that do not count.
    fn record(&self) -> &R;

    /// The component mask.
    fn mask(&self) -> u64;

    /// [`Query::matches`], prepared for many records.
    fn matcher(&self) -> impl Fn(&R) -> bool + use<Self, R>;
}

impl<R: Attribute> ComponentMask<R> for Query<R> {
    fn masked(record: R, mask: u64) -> Self {
        Self { record, mask }
    }

    fn from_mad(mad: &Mad) -> Self {
        Self::masked(mad.attribute(), mad.component_mask())
    }

    fn to_mad(&self, method: Method) -> Mad {
        let mad = Mad::request::<R>(Class::SA, method);
        mad.with_component_mask(self.mask).with_attribute(&self.record)
    }

    fn without(self, mask: u64) -> Self {
        Self::masked(self.record, self.mask & !mask)
    }

    fn get<T: Value>(&self, field: Field<R, T>) -> Option<T> {
        (self.mask & field.mask() != 0).then(|| T::read(self.record.bytes(), field.span()))
    }

    fn record(&self) -> &R {
        &self.record
    }

    fn mask(&self) -> u64 {
        self.mask
    }

    fn matcher(&self) -> impl Fn(&R) -> bool + use<R> {
        let mut spans = Vec::new();
        FieldInfo::component_spans(R::FIELDS, 0, &mut spans);
        let counted = (0..u64::BITS).zip(spans).filter(|(bit, _)| self.mask >> bit & 1 == 1);
        let spans: Vec<_> = counted.map(|(_, span)| span).collect();
        let wanted = self.record;
        move |record| spans.iter().all(|span| span.equal(wanted.bytes(), record.bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mad::sa::*;
    use crate::mad::smp::{NodeInfo, PortInfo};

    /// The expected bits are OpenSM's `IB_*_COMPMASK_*`.
    #[test]
    fn component_masks_are_those_of_opensm() {
        let port = PortInfoRecord::INFO;
        let masks = [
            (PathRecord::SERVICE_ID.mask(), 3),
            (PathRecord::DGID.mask(), 1 << 2),
            (PathRecord::PKEY.mask(), 1 << 13),
            (PathRecord::PACKET_LIFE.mask(), 1 << 21),
            (McMemberRecord::JOIN_STATE.mask(), 1 << 16),
            (ServiceRecord::NAME.mask(), 1 << 6),
            (ServiceRecord::DATA8.mask(), 0x7F_FF80),
            (ServiceRecord::DATA64.mask(), 3 << 35),
            (NodeRecord::INFO.then(NodeInfo::PORT_GUID).mask(), 1 << 8),
            (NodeRecord::DESCRIPTION.mask(), 1 << 14),
            (port.then(PortInfo::CAPABILITIES).mask(), 1 << 7),
            (port.then(PortInfo::EXTENDED_SPEED_ENABLED).mask(), 1 << 57),
        ];
        for (index, (ours, theirs)) in masks.into_iter().enumerate() {
            assert_eq!(ours, theirs, "entry {index}");
        }
    }

    #[test]
    fn part_of_an_array_can_be_matched() {
        let record = |first, last| {
            let mut data = [0; 16];
            (data[0], data[15]) = (first, last);
            ServiceRecord::new().with_data8(data)
        };
        let query = Query::masked(record(1, 2), 1 << 22);
        assert!(query.matches(&record(9, 2)));
        assert!(!query.matches(&record(1, 3)));
    }
}
