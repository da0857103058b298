use std::time::Duration;

use ferrib_hca::mlx5::layout::*;

use super::fixture::Fixture;
use crate::Profile;
use crate::fabric::LinkLayer;
use crate::profile::ProfileExt;

#[test]
fn commands_are_refused_outside_their_stage() {
    let too_early = (Status::BAD_SYSTEM_STATE, "the function is");
    let mut fixture = Fixture::powered(Profile::default(), LinkLayer::InfiniBand);
    fixture.point_at_queue();
    fixture.refuses(command::QUERY_ISSI, &PlainIn::new(), too_early);
    fixture.enable();
    fixture.refuses(command::ALLOC_PD, &CommandHeader::new(), too_early);
    fixture.start();
    let request = fixture.edited(|_| {});
    fixture.refuses(command::SET_HCA_CAP, &request, too_early);
    fixture.refuses(command::DISABLE_HCA, &EnableHcaIn::new(), too_early);
}

#[test]
fn an_orderly_teardown_lets_the_function_start_again() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.run(command::TEARDOWN_HCA, &TeardownHcaIn::new());
    assert_eq!(fixture.take_pages(200) + fixture.take_pages(200), 6 + 96);
    fixture.run(command::DISABLE_HCA, &EnableHcaIn::new());
    fixture.enable();
    fixture.start();
}

#[test]
fn a_teardown_that_leaves_objects_or_pages_is_unproven() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.run(command::ALLOC_PD, &CommandHeader::new());
    fixture.run(command::TEARDOWN_HCA, &TeardownHcaIn::new());
    fixture.expect_verdict("unproven: TEARDOWN_HCA finds");
    fixture.run(command::DISABLE_HCA, &EnableHcaIn::new());
    fixture.expect_verdict("unproven: DISABLE_HCA leaves 102 pages");
}

#[test]
fn a_fast_teardown_ends_with_the_interface_off_and_the_pages_free() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.run(command::TEARDOWN_HCA, TeardownHcaIn::new().set_profile(2));
    fixture.model.bar_write(0x14, &0x100u32.to_be_bytes());
    assert_eq!(fixture.register(0x14) >> 8 & 7, 1);
    fixture.model.dma_unmap(0, u64::MAX).unwrap();
}

#[test]
fn limits_vary_and_cannot_be_exceeded() {
    let mut fixture = Fixture::enabled(Profile::default().capability("log_max_qp", 17));
    fixture.give_pages(6);
    let greedy = fixture.edited(|capabilities| _ = capabilities.set_log_max_qp(18));
    fixture.refuses(command::SET_HCA_CAP, &greedy, (Status::LIMIT_EXCEEDED, "at most 17"));
    let invented = fixture.edited(|capabilities| _ = capabilities.set_num_ports(2));
    fixture.refuses(command::SET_HCA_CAP, &invented, (Status::BAD_PARAMETER, "num_ports"));
    let modest = fixture.edited(|capabilities| _ = capabilities.set_log_max_qp(10));
    fixture.run(command::SET_HCA_CAP, &modest);
    assert_eq!([0, 1].map(|op_mod| fixture.capabilities(op_mod).log_max_qp()), [17, 10]);
}

#[test]
fn newer_objects_are_absent_until_issi_1() {
    let mut fixture = Fixture::powered(Profile::default(), LinkLayer::InfiniBand);
    fixture.point_at_queue();
    fixture.run(command::ENABLE_HCA, &EnableHcaIn::new());
    assert_eq!(fixture.capabilities(1).log_max_rmp(), 0);
    fixture.start();
    fixture.refuses(command::CREATE_RMP, &CreateRmpIn::new(), (Status::BAD_OPERATION, "ISSI 1"));
    assert_eq!(Fixture::enabled(Profile::default()).capabilities(1).log_max_rmp(), 23);
}

#[test]
fn numbers_do_not_start_at_zero() {
    let mut fixture = Fixture::running(Profile::default());
    assert_eq!(fixture.run(command::ALLOC_UAR, &CommandHeader::new()).uar(), 16);
    let (create, _) = fixture.describe_events(event_type::PORT_CHANGE);
    assert_eq!(CreateEqOut::parse(&fixture.execute(&create, 16).unwrap()).eq_number(), 16);
}

#[test]
fn uars_are_spaced_by_the_page_size_that_the_driver_sets() {
    let mut fixture = Fixture::enabled(Profile::default());
    fixture.give_pages(6);
    let request = fixture.edited(|capabilities| _ = capabilities.set_log_uar_page_sz(4));
    fixture.run(command::SET_HCA_CAP, &request);
    fixture.start();
    fixture.subscribe(event_type::PORT_CHANGE);
    let update = (16u32 << 24).to_be_bytes();
    fixture.model.bar_write(16 << 16 | 0x48, &update);
    assert_eq!(fixture.model.monitor().verdicts(), []);
    fixture.model.bar_write(16 << 12 | 0x48, &update);
    fixture.expect_verdict("UAR");
}

#[test]
fn the_health_counter_and_the_timer_move() {
    let mut fixture = Fixture::enabled(Profile::default());
    let before = [0x1010, 0x1004].map(|offset| fixture.register(offset));
    fixture.pass(Duration::from_secs(1));
    let after = [0x1010, 0x1004].map(|offset| fixture.register(offset));
    assert!(before[0] < after[0] && before[1] < after[1], "{before:?} {after:?}");
}

#[test]
fn a_function_level_reset_forgets_the_driver_and_the_command_register() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.model.config_write(0x68, &0x8000u16.to_le_bytes());
    assert_eq!(fixture.register(0), u32::MAX);
    fixture.model.config_write(4, &[0b110, 0]);
    fixture.enable();
    assert_eq!(fixture.wanted_pages(query_pages::BOOT), 6);
}

#[test]
fn a_virtual_function_needs_no_pages_and_cannot_change_the_port() {
    let mut fixture = Fixture::enabled(Profile::default().virtual_function(true));
    assert_eq!(fixture.wanted_pages(query_pages::INIT), 0);
    fixture.run(command::INIT_HCA, &InitHcaIn::new());
    let reply = fixture.run(command::QUERY_HCA_VPORT_CONTEXT, &QueryHcaVportContextIn::new());
    assert!(reply.hca_vport_context().grh_required() && !reply.hca_vport_context().has_smi());
    let down = *PaosReg::new().set_local_port(1).set_admin_status(2).set_ase(true);
    assert_eq!(fixture.access(access_register::WRITE, &down), Err(Status::BAD_OPERATION));
    fixture.expect_verdict("cannot change the physical port");
}
