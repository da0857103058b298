//! Queues written by hand. QPs talk to each other through forced loopback.

use std::ops::{Deref, DerefMut};

use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::{self, *};
use ferrib_wire::packet::{self, Bth, Lrh};
use ferrib_wire::{Lid, PKey, Psn, Qpn};
use zerocopy::{FromZeros, IntoBytes};

use crate::Profile;
use crate::firmware::tests::fixture::{Fixture, MOMENT, input};

pub(super) const QKEY: u32 = 0x1234;
/// Every QP has one page of 64 receive WQEs, each of four segments, and one of 64 send WQEBBs.
pub(super) const DEPTH: u16 = 64;

pub(super) struct Host {
    fixture: Fixture,
    pub(super) pd: u32,
    pub(super) uar: u32,
    pub(super) eq: u8,
    eq_ring: u64,
    events_seen: u64,
    /// A physical key with local rights alone.
    pub(super) key: u32,
    /// Serves every QP.
    pub(super) cq: Cq,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cq {
    pub(super) number: u32,
    pub(super) ring: u64,
    pub(super) record: u64,
    log_len: u8,
    pub(super) consumed: u32,
}

pub(super) struct Qp {
    pub(super) number: u32,
    pub(super) kind: u8,
    pub(super) buffer: u64,
    pub(super) record: u64,
    pub(super) wqebbs: u16,
    pub(super) receives: u16,
}

impl Deref for Host {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.fixture
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Fixture {
        &mut self.fixture
    }
}

pub(super) fn pages(addresses: &[u64]) -> Vec<u8> {
    addresses.iter().flat_map(|page| page.to_be_bytes()).collect()
}

pub(super) fn data(key: u32, address: u64, len: u32) -> Vec<u8> {
    Data { len: len.into(), key: key.into(), address: address.into() }.as_bytes().to_vec()
}

pub(super) fn inline(bytes: &[u8]) -> Vec<u8> {
    let mut segment = [&(INLINE | bytes.len() as u32).to_be_bytes()[..], bytes].concat();
    segment.resize(segment.len().next_multiple_of(OCTWORD), 0);
    segment
}

pub(super) fn remote(key: u32, address: u64) -> Vec<u8> {
    RemoteAddress { address: address.into(), key: key.into(), reserved: [0; 4] }.as_bytes().to_vec()
}

/// An address vector that forces loopback.
pub(super) fn vector(qpn: u32) -> Vec<u8> {
    let mut vector = AddressVector::default();
    vector.qkey = QKEY.into();
    vector.set_qpn(Qpn::new(qpn));
    let mut bytes = vector.as_bytes().to_vec();
    bytes[13] = 0x80;
    bytes
}

/// The LRH and BTH of a packet in forced loopback.
pub(super) fn headers(code: packet::Opcode, qpn: u32, psn: Psn) -> Vec<u8> {
    let lrh = Lrh::default().with_dlid(Lid::PERMISSIVE).with_slid(Lid::PERMISSIVE);
    let bth = Bth::default().with_opcode(code).with_pkey(PKey::DEFAULT).with_dest_qp(Qpn::new(qpn));
    [lrh.with_next_header(Lrh::NEXT_BTH).as_bytes(), bth.with_psn(psn).as_bytes()].concat()
}

/// What Linux puts in a transition, with every remote right and a path back to this adapter.
pub(super) fn transition(qp: &Qp, peer: u32) -> ModifyQpIn {
    let mut request = ModifyQpIn::new();
    let context = request.set_qpn(qp.number).qpc_mut();
    context.set_st(qp.kind).set_pm_state(migration_state::MIGRATED).set_log_ack_req_freq(8);
    context.set_mtu(1).set_log_msg_max(30).set_remote_qpn(peer).set_q_key(QKEY);
    context.set_rre(true).set_rwe(true).set_rae(true).set_atomic_mode(atomic_mode::IB_COMPLIANT);
    context.set_retry_count(3).set_rnr_retry(2).set_min_rnr_nak(20).set_log_rra_max(1);
    context.set_next_send_psn(0xff_fffe).set_next_rcv_psn(0xff_fffe).set_log_sra_max(1);
    context.primary_address_path_mut().set_fl(true).set_vhca_port_num(1).set_ack_timeout(14);
    request
}

impl Host {
    pub(super) fn new() -> Self {
        Self::with(Profile::default())
    }

    pub(super) fn with(profile: Profile) -> Self {
        let mut fixture = Fixture::running(profile);
        let pd = fixture.run(command::ALLOC_PD, &CommandHeader::new()).pd();
        let uar = fixture.run(command::ALLOC_UAR, &CommandHeader::new()).uar();
        let eq_ring = fixture.allocate(1);
        let mut host =
            Self { fixture, pd, uar, eq: 0, eq_ring, events_seen: 0, key: 0, cq: Cq::default() };
        host.put(eq_ring, &Eqe::new().set_owner(true).bytes().repeat(64));
        let mut request = CreateEqIn::new();
        let unwanted = 1 << event_type::COMMAND | 1 << event_type::PORT_CHANGE | 1;
        request.set_events(!unwanted).eqc_mut().set_log_eq_size(6).set_uar_page(uar);
        host.eq = host.create(command::CREATE_EQ, &request, &[eq_ring]).unwrap().eq_number();
        let mut request = host.describe_key();
        request.mkc_mut().set_length64(true);
        host.key = host.create_key(&request, &[]).unwrap();
        host.cq = host.create_cq(6);
        host
    }

    /// Runs a command that a list of pages follows.
    pub(super) fn create<I: Layout, O: Layout>(
        &mut self,
        command: Command<I, O>,
        request: &I,
        list: &[u64],
    ) -> Result<O, Status> {
        let output = self.execute(&input(command.0, request, &pages(list)), O::LEN)?;
        Ok(O::parse(&output))
    }

    /// Asserts that a creation has failed with `status`, and earned a verdict that has `words`.
    #[track_caller]
    pub(super) fn was_refused<T>(&self, outcome: Result<T, Status>, status: Status, words: &str) {
        assert_eq!(outcome.err(), Some(status));
        self.expect_verdict(words);
    }

    pub(super) fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.write(address, bytes).unwrap();
    }

    pub(super) fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(address, &mut bytes).unwrap();
        bytes
    }

    pub(super) fn describe_key(&self) -> CreateMkeyIn {
        let mut request = CreateMkeyIn::new();
        request.mkc_mut().set_pd(self.pd).set_qpn(ANY_QP).set_lr(true).set_lw(true).set_mkey_7_0(7);
        request
    }

    /// A key with every right over `len` bytes from `start`, in `count` pages of 4 KiB.
    pub(super) fn describe_region(&self, start: u64, len: u64, count: u32) -> CreateMkeyIn {
        let mut request = self.describe_key();
        let context = request.set_translations_octword_actual_size(count.div_ceil(2)).mkc_mut();
        context.set_access_mode_1_0(access_mode::MTT).set_log_page_size(12);
        context.set_translations_octword_size(count.div_ceil(2));
        context.set_start_addr(start).set_len(len).set_rr(true).set_rw(true).set_a(true);
        request
    }

    pub(super) fn create_key(
        &mut self,
        request: &CreateMkeyIn,
        list: &[u64],
    ) -> Result<u32, Status> {
        Ok(self.create(command::CREATE_MKEY, request, list)?.mkey_index() << 8 | 7)
    }

    /// A fresh page, and a key with every right over it alone.
    pub(super) fn region(&mut self) -> (u32, u64) {
        let page = self.allocate(1);
        let request = self.describe_region(page, 4096, 1);
        (self.create_key(&request, &[page, 0]).unwrap(), page)
    }

    pub(super) fn describe_cq(&mut self, log_len: u8) -> (CreateCqIn, Cq) {
        let cq = Cq { ring: self.allocate(1), record: self.allocate(1), log_len, ..Cq::default() };
        let mut empty = Cqe::default();
        empty.ownership = Ownership::EMPTY;
        self.put(cq.ring, &empty.as_bytes().repeat(64));
        let mut request = CreateCqIn::new();
        let context = request.cqc_mut().set_log_cq_size(log_len).set_dbr_addr(cq.record);
        context.set_uar_page(self.uar).set_c_eqn(self.eq.into());
        (request, cq)
    }

    pub(super) fn create_cq(&mut self, log_len: u8) -> Cq {
        let (request, cq) = self.describe_cq(log_len);
        Cq { number: self.create(command::CREATE_CQ, &request, &[cq.ring]).unwrap().cqn(), ..cq }
    }

    pub(super) fn describe_qp(&mut self, kind: u8) -> (CreateQpIn, Qp) {
        let (buffer, record) = (self.allocate(2), self.allocate(1));
        let mut request = CreateQpIn::new();
        let context =
            request.qpc_mut().set_st(kind).set_pm_state(migration_state::MIGRATED).set_fre(true);
        context.set_pd(self.pd).set_uar_page(self.uar).set_dbr_addr(record);
        context.set_cqn_snd(self.cq.number).set_cqn_rcv(self.cq.number);
        context.set_log_sq_size(6).set_log_rq_size(6).set_log_rq_stride(2);
        context.set_user_index(NO_USER_INDEX);
        (request, Qp { number: 0, kind, buffer, record, wqebbs: 0, receives: 0 })
    }

    pub(super) fn try_qp(&mut self, kind: u8, edit: impl FnOnce(&mut Qpc)) -> Result<Qp, Status> {
        let (mut request, qp) = self.describe_qp(kind);
        edit(request.qpc_mut());
        // With no receive queue of its own, the send queue comes first.
        let own = request.qpc().rq_type() == rq_type::REGULAR;
        let list = [qp.buffer, qp.buffer + 4096];
        let number = self.create(command::CREATE_QP, &request, &list[usize::from(!own)..])?.qpn();
        Ok(Qp { number, ..qp })
    }

    pub(super) fn qp(&mut self, kind: u8) -> Qp {
        self.try_qp(kind, |_| {}).unwrap()
    }

    /// Takes a QP from reset to ready to send.
    pub(super) fn connect(&mut self, qp: &Qp, peer: u32) {
        for step in [command::RST2INIT_QP, command::INIT2RTR_QP, command::RTR2RTS_QP] {
            self.run(step, &transition(qp, peer));
        }
    }

    pub(super) fn pair(&mut self, kind: u8) -> (Qp, Qp) {
        let (a, b) = (self.qp(kind), self.qp(kind));
        self.connect(&a, b.number);
        self.connect(&b, a.number);
        (a, b)
    }

    pub(super) fn state(&mut self, qp: &Qp) -> u8 {
        self.run(command::QUERY_QP, QueryQpIn::new().set_qpn(qp.number)).qpc().state()
    }

    /// Writes a WQE and the record, and returns the doorbell.
    pub(super) fn write_wqe(&self, qp: &mut Qp, what: (u8, u8, u32), body: &[u8]) -> [u8; 8] {
        let (code, flags, immediate) = what;
        let octwords = (1 + body.len() / OCTWORD) as u8;
        let control =
            Control::new(code, qp.wqebbs, Qpn::new(qp.number), octwords, flags, immediate);
        for block in [control.as_bytes(), body].concat().chunks(WQEBB) {
            self.put(qp.buffer + 4096 + u64::from(qp.wqebbs % DEPTH) * WQEBB as u64, block);
            qp.wqebbs = qp.wqebbs.wrapping_add(1);
        }
        self.put(qp.record + 4, &u32::from(qp.wqebbs).to_be_bytes());
        *control.as_bytes().first_chunk().unwrap()
    }

    pub(super) fn write_uar(&mut self, offset: usize, bytes: &[u8]) {
        let offset = u64::from(self.uar) * 4096 + offset as u64;
        self.model.bar_write(offset, bytes);
    }

    /// Posts a WQE with this opcode, flags and immediate word.
    pub(super) fn post_with(&mut self, qp: &mut Qp, what: (u8, u8, u32), body: &[u8]) {
        let doorbell = self.write_wqe(qp, what, body);
        self.write_uar(layout::uar::SEND_DOORBELL, &doorbell);
    }

    /// Posts a signalled WQE.
    pub(super) fn post(&mut self, qp: &mut Qp, code: u8, body: &[Vec<u8>]) {
        self.post_with(qp, (code, control::SIGNALLED, 0), &body.concat());
    }

    pub(super) fn post_receive_list(&self, qp: &mut Qp, list: &[u8]) {
        self.put(qp.buffer + u64::from(qp.receives % DEPTH) * 64, list);
        qp.receives = qp.receives.wrapping_add(1);
        self.put(qp.record, &u32::from(qp.receives).to_be_bytes());
    }

    /// Posts a fresh buffer, and returns its address.
    pub(super) fn post_receive(&mut self, qp: &mut Qp, len: u32) -> u64 {
        let address = self.allocate(1);
        let list = [data(self.key, address, len), data(TERMINATOR_KEY, 0, 0)];
        self.post_receive_list(qp, &list.concat());
        address
    }

    /// The completions that have come, without telling the adapter that they are consumed.
    pub(super) fn peek_completions(&mut self) -> Vec<Cqe> {
        self.pass(MOMENT);
        let mut all = Vec::new();
        loop {
            let Cq { ring, log_len, consumed, .. } = self.cq;
            let mut cqe = Cqe::new_zeroed();
            let address = ring + u64::from(consumed % (1 << log_len)) * 64;
            self.memory.read(address, cqe.as_mut_bytes()).unwrap();
            let odd_lap = consumed >> log_len & 1 != 0;
            if cqe.ownership.kind() == cqe_kind::INVALID || cqe.ownership.odd_lap() != odd_lap {
                return all;
            }
            self.cq.consumed += 1;
            all.push(cqe);
        }
    }

    pub(super) fn completions(&mut self) -> Vec<Cqe> {
        let all = self.peek_completions();
        self.put(self.cq.record, &(self.cq.consumed & 0xff_ffff).to_be_bytes());
        all
    }

    /// For each completion its QP, and its syndrome or zero.
    pub(super) fn outcomes(&mut self) -> Vec<(u32, u8)> {
        let syndrome = |cqe: &Cqe| match cqe.ownership.kind() {
            cqe_kind::SEND_ERROR | cqe_kind::RECEIVE_ERROR => cqe.as_error().syndrome,
            _ => 0,
        };
        self.completions().iter().map(|cqe| (cqe.qpn().get(), syndrome(cqe))).collect()
    }

    /// For each new event its type, and the number of its QP or CQ.
    pub(super) fn events(&mut self) -> Vec<(u8, u32)> {
        self.pass(MOMENT);
        let entries =
            (self.events_seen..64).map(|index| self.read::<Eqe>(self.eq_ring + index * 64));
        let describe = |entry: Eqe| match entry.event_type() {
            event_type::CQ_ERROR => (entry.event_type(), CqError::parse(entry.event_data()).cqn()),
            kind => (kind, QpEvents::parse(entry.event_data()).qpn_rqn_sqn()),
        };
        let new: Vec<_> = entries.take_while(|entry| !entry.owner()).map(describe).collect();
        self.events_seen += new.len() as u64;
        new
    }

    pub(super) fn arm(&mut self, sequence: u8, solicited_only: bool) {
        let Cq { number: cq, consumed, .. } = self.cq;
        let request = CqArm { cq, sequence, solicited_only, consumed };
        self.write_uar(layout::uar::CQ_ARM, &request.doorbell());
    }
}
