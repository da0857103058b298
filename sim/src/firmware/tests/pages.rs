use ferrib_hca::mlx5::layout::*;

use super::fixture::{EventQueue, Fixture, Posted, input};
use crate::Profile;
use crate::profile::ProfileExt;

fn requests(fixture: &mut Fixture, queue: &mut EventQueue) -> Vec<i32> {
    let count = |event: &Eqe| PagesReqEvent::parse(event.event_data()).num_pages() as i32;
    fixture.events(queue).iter().map(count).collect()
}

/// A bench on which CREATE_MKEY has stalled for want of four pages.
fn stalled() -> (Fixture, EventQueue, Posted) {
    let mut fixture = Fixture::running(Profile::default().pages_in_mid_command(4));
    let queue = fixture.subscribe(event_type::PAGE_REQUEST);
    let pd = fixture.run(command::ALLOC_PD, &CommandHeader::new()).pd();
    let mut request = CreateMkeyIn::new();
    request.mkc_mut().set_pd(pd).set_qpn(0xff_ffff).set_length64(true).set_lr(true);
    let posted = fixture.post(0, &input(Opcode::CREATE_MKEY, &request, &[]), 16);
    assert_eq!(fixture.outcome(&posted), None);
    (fixture, queue, posted)
}

#[test]
fn bring_up_needs_its_pages() {
    let mut fixture = Fixture::enabled(Profile::default().pages(6, 12_868));
    let request = fixture.edited(|_| {});
    fixture.refuses(command::SET_HCA_CAP, &request, (Status::NO_RESOURCES, "boot pages"));
    fixture.give_pages(6);
    assert_eq!(fixture.wanted_pages(query_pages::INIT), 12_868);
    fixture.refuses(command::INIT_HCA, &InitHcaIn::new(), (Status::NO_RESOURCES, "6 of 12874"));
    fixture.start();
}

#[test]
fn a_command_stalls_until_two_requests_for_pages_are_met() {
    let (mut fixture, mut queue, posted) = stalled();
    for _ in 0..2 {
        assert_eq!(fixture.outcome(&posted), None);
        assert_eq!(requests(&mut fixture, &mut queue), [2]);
        fixture.give_pages(2);
    }
    let key = CreateMkeyOut::parse(&fixture.outcome(&posted).unwrap().unwrap()).mkey_index();
    assert_eq!(fixture.take_pages(4), 0, "every page is in use");
    fixture.run(command::DESTROY_MKEY, DestroyMkeyIn::new().set_mkey_index(key));
    assert_eq!(requests(&mut fixture, &mut queue), [-4]);
    assert_eq!(fixture.take_pages(10), 4);
}

#[test]
fn a_driver_that_cannot_give_pages_fails_the_stalled_command() {
    let (mut fixture, _, posted) = stalled();
    fixture.run(command::MANAGE_PAGES, ManagePagesIn::new().set_op_mod(manage_pages::CANNOT_GIVE));
    assert_eq!(fixture.outcome(&posted), Some(Err(Status::NO_RESOURCES)));
}

#[test]
fn the_pages_wanted_can_be_zero_or_negative() {
    let mut fixture = Fixture::enabled(Profile::default().pages(6, -2));
    fixture.give_pages(6);
    assert_eq!(fixture.wanted_pages(query_pages::BOOT), 0);
    assert_eq!(fixture.wanted_pages(query_pages::INIT), -2);
    assert_eq!(fixture.take_pages(2), 2);
    fixture.run(command::INIT_HCA, &InitHcaIn::new());
}

#[test]
fn unusable_pages_are_refused() {
    let mut fixture = Fixture::enabled(Profile::default());
    let page = fixture.allocate(1);
    for (pages, words) in [
        ([page, 0], "page is at address 0"),
        ([page, page + 8], "cannot be"),
        ([page, page], "given twice"),
        ([page, 0x7000], "not mapped"),
    ] {
        assert_eq!(fixture.give(&pages), Err(Status::BAD_PARAMETER));
        fixture.expect_verdict(words);
    }
    assert_eq!(fixture.wanted_pages(query_pages::BOOT), 6, "a refused gift is not kept in part");
}

#[test]
fn reclaim_returns_fewer_pages_than_asked() {
    let mut fixture = Fixture::enabled(Profile::default());
    fixture.give_pages(100);
    assert_eq!([(); 3].map(|()| fixture.take_pages(100)), [64, 36, 0]);
}

#[test]
fn firmware_writes_to_its_pages_and_dies_if_the_host_does() {
    let mut fixture = Fixture::enabled(Profile::default());
    let page = fixture.give_pages(1)[0];
    let mut bytes = [0; 4096];
    fixture.memory.read(page, &mut bytes).unwrap();
    assert_ne!(bytes, [0; 4096]);
    fixture.memory.write(page, &[0; 4096]).unwrap();
    fixture.run(command::NOP, &PlainIn::new());
    fixture.expect_verdict("the host wrote to firmware page");
    assert_eq!(fixture.register(0x1010) >> 24, 0xb);
}

#[test]
fn pages_must_stay_mapped_while_firmware_has_them() {
    let mut fixture = Fixture::running(Profile::default());
    fixture.model.dma_unmap(0, u64::MAX).unwrap();
    fixture.expect_verdict("is unmapped while firmware has it");
}
