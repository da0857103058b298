//! The PerfMgt client.

use ferrib_wire::internal::{PERF_EXTENDED, PERF_EXTENDED_NO_IETF};
use ferrib_wire::mad::perf::{PortCounters, PortCountersExtended};
use ferrib_wire::mad::{Attribute, Class, ClassPortInfo, Mad, Method};

use crate::{Address, MadPort, Result};

/// Traffic counters count units of this many bytes.
const UNIT: u64 = 4;

/// A port's counters at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counters {
    basic: PortCounters,
    extended: Option<PortCountersExtended>,
}

impl Counters {
    /// Reads the counters of port `number` of the node at `address`, and waits for them.
    ///
    /// To an adapter, 0 means the port that is asked.
    pub fn read(port: &MadPort, address: &Address, number: u8) -> Result<Self> {
        Self::collect(number, |request| Ok(*port.request(address, request).wait()?.mad()))
    }

    /// Reads our own port's counters, which needs no link.
    pub fn local(port: &MadPort) -> Result<Self> {
        Self::collect(port.port().number(), |request| port.ask_firmware(&request))
    }

    fn collect(number: u8, ask: impl Fn(Mad) -> Result<Mad>) -> Result<Self> {
        fn get<A: Attribute>(selector: A) -> Mad {
            Mad::request::<A>(Class::PERF, Method::GET).with_attribute(&selector)
        }
        let info: ClassPortInfo = ask(get(ClassPortInfo::new()))?.attribute();
        let basic = ask(get(PortCounters::new().with_port(number)))?.attribute();
        let has_extended = info.capabilities() & (PERF_EXTENDED | PERF_EXTENDED_NO_IETF) != 0;
        let extended =
            has_extended.then(|| ask(get(PortCountersExtended::new().with_port(number))));
        Ok(Self { basic, extended: extended.transpose()?.map(|answer| answer.attribute()) })
    }

    /// The error counters, and traffic counters of 32 bits.
    pub fn basic(&self) -> &PortCounters {
        &self.basic
    }

    /// The traffic counters of 64 bits, if the port has them.
    pub fn extended(&self) -> Option<&PortCountersExtended> {
        self.extended.as_ref()
    }

    /// Bytes sent, by the widest counter that the port has.
    pub fn transmitted_bytes(&self) -> u64 {
        let units =
            self.extended.map_or(self.basic.transmit_data().into(), |it| it.transmit_data());
        units.saturating_mul(UNIT)
    }

    /// Bytes received.
    pub fn received_bytes(&self) -> u64 {
        let units = self.extended.map_or(self.basic.receive_data().into(), |it| it.receive_data());
        units.saturating_mul(UNIT)
    }

    /// Packets sent.
    pub fn transmitted_packets(&self) -> u64 {
        self.extended.map_or(self.basic.transmit_packets().into(), |it| it.transmit_packets())
    }

    /// Packets received.
    pub fn received_packets(&self) -> u64 {
        self.extended.map_or(self.basic.receive_packets().into(), |it| it.receive_packets())
    }
}
