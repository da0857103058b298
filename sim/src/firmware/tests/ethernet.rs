use std::net::IpAddr;

use ferrib_hca::mlx5::layout::*;
use ferrib_wire::Gid;

use super::bench::Bench;
use crate::Profile;
use crate::fabric::LinkLayer;

fn running() -> Bench {
    let mut bench = Bench::powered(Profile::default(), LinkLayer::Ethernet);
    bench.enable();
    bench.start();
    bench
}

#[test]
fn an_ethernet_port_has_no_carrier_until_the_driver_raises_it() {
    let mut bench = running();
    let carrier = |bench: &mut Bench| {
        bench.run(command::QUERY_VPORT_STATE, &QueryVportStateIn::new()).state()
    };
    assert_eq!(carrier(&mut bench), 0);
    let up = *PaosReg::new().set_local_port(1).set_admin_status(1).set_ase(true);
    bench.access(access_register::WRITE, &up).unwrap();
    assert_eq!(carrier(&mut bench), 1);
}

#[test]
fn an_ethernet_port_takes_no_mads() {
    let request = *MadIfcIn::new().set_port(1);
    running().refuses(command::MAD_IFC, &request, (Status::BAD_OPERATION, "not supported"));
}

#[test]
fn a_roce_address_needs_roce_enabled_and_its_own_family() {
    let mut bench = running();
    let mut request = SetRoceAddressIn::new();
    let gid = Gid::from(IpAddr::from([192, 0, 2, 1]));
    request.roce_address_mut().set_source_l3_address(&gid.0).set_roce_version(2);
    bench.refuses(command::SET_ROCE_ADDRESS, &request, (Status::BAD_SYSTEM_STATE, "not enabled"));

    let mut enable = ModifyNicVportContextIn::new();
    enable.field_select_mut().set_roce_en(true);
    enable.nic_vport_context_mut().set_roce_en(true);
    bench.run(command::MODIFY_NIC_VPORT_CONTEXT, &enable);
    bench.run(command::SET_ROCE_ADDRESS, &request);
    request.roce_address_mut().set_roce_l3_type(1);
    bench.refuses(command::SET_ROCE_ADDRESS, &request, (Status::BAD_PARAMETER, "roce_l3_type"));
    request.set_roce_address_index(256);
    bench.refuses(command::SET_ROCE_ADDRESS, &request, (Status::BAD_INDEX, "no entry 256"));
}
