use std::net::IpAddr;

use ferrib_hca::mlx5::layout::segments::{Control, opcode};
use ferrib_hca::mlx5::layout::*;
use ferrib_wire::{Gid, Qpn};
use zerocopy::IntoBytes;

use super::fixture::{Fixture, MOMENT, input};
use crate::Profile;
use crate::fabric::LinkLayer;
use crate::profile::ProfileExt;

fn running() -> Fixture {
    let mut fixture = Fixture::powered(Profile::default().late_work(true), LinkLayer::Ethernet);
    fixture.enable();
    fixture.start();
    fixture
}

#[test]
fn an_ethernet_port_has_no_carrier_until_the_driver_raises_it() {
    let mut fixture = running();
    assert_eq!(carrier(&mut fixture), 0);
    raise(&mut fixture);
    assert_eq!(carrier(&mut fixture), 1);
}

#[test]
fn an_ethernet_port_takes_no_mads() {
    let request = *MadIfcIn::new().set_port(1);
    running().refuses(command::MAD_IFC, &request, (Status::BAD_OPERATION, "not supported"));
}

#[test]
fn a_roce_address_needs_roce_enabled_and_its_own_family() {
    let mut fixture = running();
    let mut request = SetRoceAddressIn::new();
    let gid = Gid::from(IpAddr::from([192, 0, 2, 1]));
    request.roce_address_mut().set_source_l3_address(&gid.0).set_roce_version(2);
    fixture.refuses(command::SET_ROCE_ADDRESS, &request, (Status::BAD_SYSTEM_STATE, "not enabled"));

    let mut enable = ModifyNicVportContextIn::new();
    enable.field_select_mut().set_roce_en(true);
    enable.nic_vport_context_mut().set_roce_en(true);
    fixture.run(command::MODIFY_NIC_VPORT_CONTEXT, &enable);
    fixture.run(command::SET_ROCE_ADDRESS, &request);
    request.roce_address_mut().set_roce_l3_type(1);
    fixture.refuses(command::SET_ROCE_ADDRESS, &request, (Status::BAD_PARAMETER, "roce_l3_type"));
    request.set_roce_address_index(256);
    fixture.refuses(command::SET_ROCE_ADDRESS, &request, (Status::BAD_INDEX, "no entry 256"));
}

fn carrier(fixture: &mut Fixture) -> u8 {
    fixture.run(command::QUERY_VPORT_STATE, &QueryVportStateIn::new()).state()
}

fn raise(fixture: &mut Fixture) {
    let up = *PaosReg::new().set_local_port(1).set_admin_status(1).set_ase(true);
    fixture.access(access_register::WRITE, &up).unwrap();
}

/// A raw send queue, and a receive queue that a table's one entry feeds with ARP frames.
struct RawPort {
    fixture: Fixture,
    uar: u32,
    sq: u32,
    /// A page each for the two rings, their records, and the receive buffer.
    memory: u64,
    cq_ring: u64,
    entry: Vec<u8>,
    group: CreateFlowGroupIn,
    sent: u16,
}

const SEND_RING: u64 = 0;
const RECEIVE_RING: u64 = 0x1000;
const RECORDS: u64 = 0x2000;
const BUFFER: u64 = 0x3000;
const ARP: u16 = 0x0806;
const FLOW_TAG: u32 = 0x7a6;

fn create(fixture: &mut Fixture, opcode: Opcode, request: &impl Layout, page: u64) -> u32 {
    let output = fixture.execute(&input(opcode, request, &page.to_be_bytes()), 16);
    let output = output.unwrap_or_else(|_| panic!("{:?}", fixture.model.monitor().verdicts()));
    CreateRqOut::parse(&output).rqn()
}

impl RawPort {
    fn new() -> Self {
        let mut fixture = running();
        raise(&mut fixture);
        let (memory, cq_ring, plain) =
            (fixture.allocate(4), fixture.allocate(1), CommandHeader::new());
        fixture.subscribe(event_type::PORT_CHANGE);
        let uar = fixture.run(command::ALLOC_UAR, &plain).uar();
        let pd = fixture.run(command::ALLOC_PD, &plain).pd();
        let domain = fixture.run(command::ALLOC_TRANSPORT_DOMAIN, &plain).transport_domain();
        let mut key = CreateMkeyIn::new();
        key.mkc_mut().set_pd(pd).set_qpn(0xff_ffff).set_length64(true).set_lr(true).set_lw(true);
        let key = fixture.run(command::CREATE_MKEY, &key).mkey_index() << 8;
        let mut cq = CreateCqIn::new();
        cq.cqc_mut().set_log_cq_size(6).set_uar_page(uar).set_c_eqn(16);
        cq.cqc_mut().set_dbr_addr(memory + RECORDS + 64);
        fixture.memory.write(cq_ring, &[0xf1; 4096]).unwrap();
        let cq = create(&mut fixture, Opcode::CREATE_CQ, &cq, cq_ring);
        let mut wq = *Wq::new().set_wq_type(1).set_pd(pd).set_dbr_addr(memory + RECORDS);
        wq.set_log_wq_sz(4).set_log_wq_stride(6);

        let mut rq = CreateRqIn::new();
        rq.ctx_mut().set_vsd(true).set_cqn(cq).set_wq(&wq);
        let rq = create(&mut fixture, Opcode::CREATE_RQ, &rq, memory + RECEIVE_RING);
        let ready = *Rqc::new().set_state(1);
        fixture.run(command::MODIFY_RQ, ModifyRqIn::new().set_rqn(rq).set_ctx(&ready));
        let (mut tis, mut sq) = (CreateTisIn::new(), CreateSqIn::new());
        tis.ctx_mut().set_transport_domain(domain);
        let tis = fixture.run(command::CREATE_TIS, &tis).tisn();
        sq.ctx_mut().set_cqn(cq).set_tis_lst_sz(1).set_tis_num_0(tis).set_wq(wq.set_uar_page(uar));
        let sq = create(&mut fixture, Opcode::CREATE_SQ, &sq, memory + SEND_RING);
        let ready = *Sqc::new().set_state(1);
        fixture.run(command::MODIFY_SQ, ModifySqIn::new().set_sqn(sq).set_ctx(&ready));
        let receive =
            [&2048u32.to_be_bytes()[..], &key.to_be_bytes(), &(memory + BUFFER).to_be_bytes()];
        fixture.memory.write(memory + RECEIVE_RING, &receive.concat()).unwrap();
        fixture.memory.write(memory + RECORDS, &1u32.to_be_bytes()).unwrap();

        let (entry, group) = Self::steer(&mut fixture, domain, rq);
        Self { fixture, uar, sq, memory, cq_ring, entry, group, sent: 0 }
    }

    fn steer(fixture: &mut Fixture, domain: u32, rq: u32) -> (Vec<u8>, CreateFlowGroupIn) {
        let (mut tir, mut table) = (CreateTirIn::new(), CreateFlowTableIn::new());
        tir.ctx_mut().set_transport_domain(domain).set_inline_rqn(rq);
        let tir = fixture.run(command::CREATE_TIR, &tir).tirn();
        table.flow_table_context_mut().set_log_size(2);
        let table = fixture.run(command::CREATE_FLOW_TABLE, &table).table_id();
        let (mut group, mut entry) = (CreateFlowGroupIn::new(), SetFteIn::new());
        group.set_table_id(table).set_end_flow_index(1).set_match_criteria_enable(1);
        group.match_criteria_mut().outer_headers_mut().set_ethertype(0xffff);
        let context = entry.set_table_id(table).flow_context_mut();
        context.set_group_id(fixture.run(command::CREATE_FLOW_GROUP, &group).group_id());
        context.set_flow_tag(FLOW_TAG).set_action(4).set_destination_list_size(1);
        context.match_value_mut().outer_headers_mut().set_ethertype(ARP);
        let to = *DestFormatStruct::new().set_destination_type(2).set_destination_id(tir);
        let entry = input(Opcode::SET_FLOW_TABLE_ENTRY, &entry, to.bytes());
        fixture.execute(&entry, 16).unwrap();
        (entry, group)
    }

    fn set_root(&mut self) {
        let request = *SetFlowTableRootIn::new().set_table_id(self.group.table_id());
        self.fixture.run(command::SET_FLOW_TABLE_ROOT, &request);
    }

    /// Sends the port a frame of `len` inline bytes, and returns whether it has had any.
    fn arrives(&mut self, ether_type: u16, len: u16) -> bool {
        let mac = self.fixture.model.link().mac();
        let control = Control::new(opcode::SEND, self.sent, Qpn::new(self.sq), 3, 0, 0);
        let frame = [&mac[..], &mac, &ether_type.to_be_bytes(), &[7; 4]].concat();
        let wqe = [control.as_bytes(), &[0; 12], &len.to_be_bytes(), &frame].concat();
        let fixture = &mut self.fixture;
        fixture.memory.write(self.memory + SEND_RING + 64 * u64::from(self.sent), &wqe).unwrap();
        self.sent += 1;
        fixture
            .memory
            .write(self.memory + RECORDS + 4, &u32::from(self.sent).to_be_bytes())
            .unwrap();
        let before = fixture.model.link().counters();
        fixture.model.bar_write(u64::from(self.uar) << 12 | 0x800, &wqe[..8]);
        assert_eq!(fixture.model.link().counters(), before, "it worked within the doorbell");
        fixture.pass(MOMENT);
        let mut received = [0; 18];
        fixture.memory.read(self.memory + BUFFER, &mut received).unwrap();
        received[..] == frame
    }
}

#[test]
fn a_frame_needs_a_root_table_an_entry_and_its_header_inline() {
    let mut port = RawPort::new();
    assert!(!port.arrives(ARP, 18), "there is no root table");
    port.set_root();
    assert!(!port.arrives(0x88cc, 18), "no entry matches");
    assert!(!port.arrives(ARP, 14));
    port.fixture.expect_verdict("14 bytes inline is dropped in silence");
    assert!(port.arrives(ARP, 18));
}

#[test]
fn the_cqe_of_a_frame_has_the_flow_tag_in_place_of_a_queue_number() {
    let mut port = RawPort::new();
    port.set_root();
    assert!(port.arrives(ARP, 18));
    // `sop_drop_qpn` of Linux's `mlx5_cqe64`.
    let mut word = [0; 4];
    port.fixture.memory.read(port.cq_ring + 56, &mut word).unwrap();
    assert_eq!(u32::from_be_bytes(word), FLOW_TAG);
}

#[test]
fn an_uplink_that_is_down_keeps_the_carrier_off() {
    let mut fixture = Fixture::powered(Profile::default().uplink_down(true), LinkLayer::Ethernet);
    fixture.enable();
    fixture.start();
    raise(&mut fixture);
    assert_eq!(carrier(&mut fixture), 0);
    fixture.run(
        command::MODIFY_VPORT_STATE,
        ModifyVportStateIn::new().set_op_mod(2).set_admin_state(2),
    );
    assert_eq!(carrier(&mut fixture), 1);
}

#[test]
fn masks_and_entries_that_disagree_get_firmwares_own_syndromes() {
    let RawPort { mut fixture, entry, mut group, .. } = RawPort::new();
    let mut stray = SetFteIn::parse(&entry);
    stray
        .set_flow_index(1)
        .flow_context_mut()
        .match_value_mut()
        .outer_headers_mut()
        .set_ip_protocol(58);
    let stray = [stray.bytes(), &entry[SetFteIn::LEN..]].concat();
    assert_eq!(fixture.execute(&stray, 16), Err(Status::BAD_PARAMETER));
    fixture.expect_verdict("syndrome 0x3ad328");
    group.set_start_flow_index(2).set_end_flow_index(2).set_match_criteria(&FteMatchParam::new());
    fixture.refuses(
        command::CREATE_FLOW_GROUP,
        &group,
        (Status::BAD_PARAMETER, "syndrome 0x7e1580"),
    );
}
