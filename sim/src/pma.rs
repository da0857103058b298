//! The performance management agent of any port, an adapter's or the switch's.

use ferrib_wire::internal::{PERF_EXTENDED_NO_IETF, PERF_TRANSMIT_WAIT};
use ferrib_wire::mad::perf::{PortCounters, PortCountersExtended};
use ferrib_wire::mad::{Attribute, ClassPortInfo, Mad, Method, Status, Timeout};
use ferrib_wire::packet::{Bth, Packet, Route};
use ferrib_wire::{Lid, PKey, QKey, Qpn};

use crate::fabric::LinkCounters;

/// The counters of PortCounters, each at the index of the bit that selects it.
pub(crate) type Totals = [u64; 17];

const LINK_DOWNS: usize = 2;
const RECEIVE_ERRORS: usize = 3;
const TRANSMIT_DISCARDS: usize = 6;
const VL15_DROPPED: usize = 11;
const TRANSMIT_DATA: usize = 12;
const RECEIVE_DATA: usize = 13;
const TRANSMIT_PACKETS: usize = 14;
const RECEIVE_PACKETS: usize = 15;
const TRANSMIT_WAIT: usize = 16;

/// Counters stop at the largest value that their field holds.
pub(crate) fn saturated<T: TryFrom<u64> + std::ops::Not<Output = T> + Default>(count: u64) -> T {
    T::try_from(count).unwrap_or(!T::default())
}

/// What a port has counted since power-on.
pub(crate) fn totals(link: &LinkCounters, vl15_dropped: u64) -> Totals {
    let mut totals = Totals::default();
    totals[LINK_DOWNS] = link.link_downed;
    totals[RECEIVE_ERRORS] = link.rcv_errors;
    totals[TRANSMIT_DISCARDS] = link.xmit_discards;
    totals[VL15_DROPPED] = vl15_dropped;
    // Data counts up to the VCRC. That includes each packet's ICRC, a word that links leave out.
    // The switch has these figures from its nodes, which may claim anything.
    totals[TRANSMIT_DATA] = (link.xmit_bytes / 4).saturating_add(link.xmit_packets);
    totals[RECEIVE_DATA] = (link.rcv_bytes / 4).saturating_add(link.rcv_packets);
    totals[TRANSMIT_PACKETS] = link.xmit_packets;
    totals[RECEIVE_PACKETS] = link.rcv_packets;
    totals[TRANSMIT_WAIT] = link.xmit_waits;
    totals
}

/// A port's counters at one moment.
pub(crate) struct Reading {
    pub port: u8,
    pub totals: Totals,
    /// What each total was when it was last cleared.
    pub cleared: Totals,
}

impl Reading {
    fn count(&self, index: usize) -> u64 {
        self.totals[index].saturating_sub(self.cleared[index])
    }

    fn clear(&mut self, select: u32) {
        for index in (0..self.totals.len()).filter(|index| select & 1 << index != 0) {
            self.cleared[index] = self.totals[index];
        }
    }

    pub fn port_counters(&self) -> PortCounters {
        PortCounters::new()
            .with_port(self.port)
            .with_link_downs(saturated(self.count(LINK_DOWNS)))
            .with_receive_errors(saturated(self.count(RECEIVE_ERRORS)))
            .with_transmit_discards(saturated(self.count(TRANSMIT_DISCARDS)))
            .with_vl15_dropped(saturated(self.count(VL15_DROPPED)))
            .with_transmit_data(saturated(self.count(TRANSMIT_DATA)))
            .with_receive_data(saturated(self.count(RECEIVE_DATA)))
            .with_transmit_packets(saturated(self.count(TRANSMIT_PACKETS)))
            .with_receive_packets(saturated(self.count(RECEIVE_PACKETS)))
            .with_transmit_wait(saturated(self.count(TRANSMIT_WAIT)))
    }

    pub fn extended_counters(&self) -> PortCountersExtended {
        PortCountersExtended::new()
            .with_port(self.port)
            .with_transmit_data(self.count(TRANSMIT_DATA))
            .with_receive_data(self.count(RECEIVE_DATA))
            .with_transmit_packets(self.count(TRANSMIT_PACKETS))
            .with_receive_packets(self.count(RECEIVE_PACKETS))
    }
}

/// The port that a request for counters names. Both attributes start with the same two fields.
pub(crate) fn port_of(mad: &Mad) -> u8 {
    mad.attribute::<PortCounters>().port()
}

/// Carries out a Get or a Set on the [port](port_of) that it names, if there is such a port, and
/// gives the request with the attribute as it then is.
pub(crate) fn answer(mad: &Mad, reading: Option<&mut Reading>) -> Result<Mad, Status> {
    let request = mad.attribute::<PortCounters>();
    let set = mad.method() == Method::SET;
    let select = |bits: u32| if set { bits } else { 0 };
    let reading = reading.ok_or(Status::INVALID_FIELD);
    Ok(match mad.attribute_id() {
        ClassPortInfo::ID if !set => mad.with_attribute(&class_port_info()),
        PortCounters::ID => {
            let reading = reading?;
            reading.clear(select(u32::from(request.select2()) << 16 | u32::from(request.select())));
            mad.with_attribute(&reading.port_counters().with_select(request.select()))
        }
        PortCountersExtended::ID => {
            let reading = reading?;
            reading.clear(select(u32::from(request.select() & 0xf) << TRANSMIT_DATA));
            mad.with_attribute(&reading.extended_counters().with_select(request.select()))
        }
        _ => return Err(Status::UNSUPPORTED),
    })
}

/// The packet, and its destination, that carries `answer`'s response to a Get or a Set for QP1.
pub(crate) fn reply(
    request: &Packet<'_>,
    pkey: PKey,
    answer: impl FnOnce(&Mad) -> Option<Mad>,
) -> Option<(Lid, Vec<u8>)> {
    let Route::InfiniBand { lrh, grh } = request.route else { return None };
    let deth = request.extensions.deth.filter(|deth| deth.qkey() == QKey::GSI)?;
    let mad = Mad::parse(request.payload).ok();
    let response = answer(&mad.filter(|it| matches!(it.method(), Method::GET | Method::SET))?)?;

    let lrh = lrh.with_slid(lrh.dlid()).with_dlid(lrh.slid());
    let grh = grh.map(|grh| grh.with_sgid(grh.dgid()).with_dgid(grh.sgid()));
    let bth = Bth::default().with_pkey(pkey).with_dest_qp(deth.source_qp());
    let route = Route::InfiniBand { lrh, grh };
    let deth = deth.with_source_qp(Qpn::GSI);
    Some((lrh.dlid(), Packet::datagram(route, bth, deth, &response.emit()).to_vec()))
}

fn class_port_info() -> ClassPortInfo {
    ClassPortInfo::new()
        .with_base_version(1)
        .with_class_version(1)
        .with_capabilities(PERF_EXTENDED_NO_IETF | PERF_TRANSMIT_WAIT)
        .with_response_time(Timeout::new(16))
}
