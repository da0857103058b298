//! Answering the MADs that are about the port itself.

use ferrib_wire::internal::{PERF_EXTENDED, SmInfo};
use ferrib_wire::mad::perf::{PortCounters, PortCountersExtended};
use ferrib_wire::mad::{Attribute, Class, ClassPortInfo, Mad, Method, Status};
use ferrib_wire::packet::LinkLayer;

use super::vport::port_field;
use crate::Result;
use crate::error::during;
use crate::mlx5::Adapter;
use crate::mlx5::firmware::Firmware;
use crate::mlx5::layout::{
    IbPortCounters, Layout, MadIfcIn, PpcntReg, QueryVportCounterIn, TrafficCounter, command,
    counter_group, mad_ifc,
};
use crate::provider::MadOutcome;

/// Mellanox's own classes, which the firmware serves.
const VENDOR_CLASSES: [Class; 2] = [Class::new(0x09), Class::new(0x0a)];

impl Firmware {
    pub(super) fn exchange_mad(&self, port: u8, mad: &Mad, check_keys: bool) -> Result<Mad> {
        let ignored = if check_keys { 0 } else { mad_ifc::IGNORE_MKEY | mad_ifc::IGNORE_BKEY };
        let request = *MadIfcIn::new().set_op_mod(ignored).set_port(port).set_mad(&mad.emit());
        Ok(Mad::from(*self.run(command::MAD_IFC, &request)?.response_mad_packet()))
    }
}

impl Adapter {
    /// Offers a request to the port's own agents. `check_keys` is for those that came by wire.
    pub fn process_mad(&self, port: u8, mad: &Mad, check_keys: bool) -> Result<MadOutcome> {
        let class = mad.class();
        let method = mad.method();
        during(format_args!("passing a {class} {method} to port {port} of {}", self.name()), || {
            let own = self.ports.get(port)?;
            let counts_itself = self.capabilities.general.vport_counters();
            let get_or_set = matches!(method, Method::GET | Method::SET);
            if class == Class::PERF && method == Method::GET && counts_itself {
                return self.read_counters(port, mad).map(MadOutcome::Reply);
            }
            let for_firmware = if class.is_smp() {
                own.ensure_smi()?;
                (get_or_set || method == Method::TRAP_REPRESS) && mad.attribute_id() != SmInfo::ID
            } else {
                let served = matches!(class, Class::PERF | Class::CONGESTION)
                    || VENDOR_CLASSES.contains(&class);
                served && get_or_set && own.link_layer == LinkLayer::InfiniBand
            };
            if !for_firmware {
                return Ok(MadOutcome::Unhandled);
            }
            let mut reply = self.firmware.exchange_mad(port, mad, check_keys)?;
            if class == Class::SMP_DIRECTED {
                reply.set_returning(true);
            }
            Ok(if get_or_set { MadOutcome::Reply(reply) } else { MadOutcome::Consumed })
        })
    }

    fn read_counters(&self, port: u8, request: &Mad) -> Result<Mad> {
        let reply = request.response(Status::OK);
        Ok(match request.attribute_id() {
            ClassPortInfo::ID => {
                let info = ClassPortInfo::new().with_base_version(1).with_class_version(1);
                reply.with_attribute(&info.with_capabilities(PERF_EXTENDED))
            }
            PortCounters::ID => reply.with_attribute(&self.port_counters(port)?),
            PortCountersExtended::ID => reply.with_attribute(&self.traffic_counters(port)?),
            _ => request.response(Status::UNSUPPORTED),
        })
    }

    fn traffic_counters(&self, port: u8) -> Result<PortCountersExtended> {
        let request =
            *QueryVportCounterIn::new().set_port_num(port_field(port, self.ports.count()));
        let counters = self.firmware.run(command::QUERY_VPORT_COUNTER, &request)?;
        let sent = [counters.transmitted_ib_unicast(), counters.transmitted_ib_multicast()];
        let received = [counters.received_ib_unicast(), counters.received_ib_multicast()];
        let words = |[a, b]: [&TrafficCounter; 2]| a.octets().saturating_add(b.octets()) / 4;
        let packets = |[a, b]: [&TrafficCounter; 2]| a.packets().saturating_add(b.packets());
        Ok(PortCountersExtended::new()
            .with_port(port)
            .with_transmit_data(words(sent))
            .with_receive_data(words(received))
            .with_transmit_packets(packets(sent))
            .with_receive_packets(packets(received))
            .with_unicast_transmit_packets(sent[0].packets())
            .with_unicast_receive_packets(received[0].packets())
            .with_multicast_transmit_packets(sent[1].packets())
            .with_multicast_receive_packets(received[1].packets()))
    }

    fn port_counters(&self, port: u8) -> Result<PortCounters> {
        let index = *PpcntReg::new().set_local_port(port).set_grp(counter_group::INFINIBAND);
        let errors = IbPortCounters::parse(self.firmware.read_register(&index)?.counter_set());
        let traffic = self.traffic_counters(port)?;
        let narrow = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        Ok(PortCounters::new()
            .with_port(port)
            .with_symbol_errors(errors.symbol_error_counter())
            .with_link_recoveries(errors.link_error_recovery_counter())
            .with_link_downs(errors.link_downed_counter())
            .with_receive_errors(errors.port_rcv_errors())
            .with_remote_physical_errors(errors.port_rcv_remote_physical_errors())
            .with_switch_relay_errors(errors.port_rcv_switch_relay_errors())
            .with_transmit_discards(errors.port_xmit_discards())
            .with_transmit_constraint_errors(errors.port_xmit_constraint_errors())
            .with_receive_constraint_errors(errors.port_rcv_constraint_errors())
            .with_link_integrity_errors(errors.link_overrun_errors() >> 4)
            .with_buffer_overruns(errors.link_overrun_errors())
            .with_vl15_dropped(errors.vl_15_dropped())
            .with_transmit_wait(errors.port_xmit_wait())
            .with_transmit_data(narrow(traffic.transmit_data()))
            .with_receive_data(narrow(traffic.receive_data()))
            .with_transmit_packets(narrow(traffic.transmit_packets()))
            .with_receive_packets(narrow(traffic.receive_packets())))
    }
}
