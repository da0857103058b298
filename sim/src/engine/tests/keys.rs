//! Keys, and the UMRs that change them.

use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::*;
use zerocopy::IntoBytes;

use super::host::{Host, Qp, data, inline, pages, remote};

const RC: u8 = service_type::RC;
/// Where bound keys start.
pub(super) const START: u64 = 0x7000_0ffc;

/// A key for four pages, which is Linux's smallest, and less than a UMR's padded list.
pub(super) fn free_key(host: &mut Host) -> u32 {
    let mut request = host.describe_region(0, 0, 0);
    request.mkc_mut().set_free(true).set_umr_en(true).set_translations_octword_size(2);
    host.create_key(&request, &[]).unwrap()
}

/// Binds `key` to eight bytes that straddle two pages, as Linux's fast registration does.
fn bind(host: &mut Host, qp: &mut Qp, key: u32, list: [u64; 2]) {
    host.post_with(qp, (opcode::UMR, control::SIGNALLED, key), &binding(key, list));
}

/// The body of that WQE.
pub(super) fn binding(key: u32, list: [u64; 2]) -> Vec<u8> {
    use key_mask::*;
    let mask =
        LEN | PAGE_SIZE | START | REMOTE_INVALIDATE | TAG | LOCAL_WRITE | REMOTE_WRITE | FREE;
    let control = UmrControl {
        flags: umr::INLINE | umr::EXPECT_FREE,
        translation_units: 4.into(),
        key_mask: mask.into(),
        ..UmrControl::default()
    };
    let mut context = Mkc::new();
    context.set_start_addr(self::START).set_len(8).set_log_page_size(12).set_mkey_7_0(key as u8);
    context.set_lw(true).set_rw(true).set_en_rinval(true);
    [control.as_bytes(), context.bytes(), &pages(&list), &[0; 48]].concat()
}

/// Writes through `key` on a connection of its own, and returns the syndrome.
fn write_through(host: &mut Host, key: u32, address: u64, bytes: &[u8]) -> u8 {
    let (mut qp, _) = host.pair(RC);
    host.post(&mut qp, opcode::WRITE, &[remote(key, address), inline(bytes)]);
    host.outcomes()[0].1
}

#[test]
fn a_keys_page_size_is_absolute() {
    let mut host = Host::new();
    let mut request = host.describe_region(0, 4096, 1);
    request.mkc_mut().set_log_page_size(0);
    let outcome = host.create_key(&request, &[0x1000, 0]);
    host.was_refused(outcome, Status::BAD_PARAMETER, "absolute, not relative");
}

#[test]
fn page_lists_are_counted_in_pairs_and_keep_the_offset_in_the_page() {
    let mut host = Host::new();
    let base = host.allocate(3);
    let list = [base + 0x2000, base];
    let mut request = host.describe_region(START, 8, 2);
    let key = host.create_key(&request, &list).unwrap();
    assert_eq!(write_through(&mut host, key, START, b"abcdefgh"), 0);
    assert_eq!(
        (host.get(list[0] + 0xffc, 4), host.get(list[1], 4)),
        (b"abcd".into(), b"efgh".into())
    );

    let outcome = host.create_key(&request, &[base + 0xff8, base]);
    host.was_refused(outcome, Status::BAD_PARAMETER, "must share their offset");
    request.set_translations_octword_actual_size(2).mkc_mut().set_translations_octword_size(2);
    let outcome = host.create_key(&request, &list);
    host.was_refused(outcome, Status::BAD_INPUT_LENGTH, "lacks some of 4 pages");
}

#[test]
fn a_key_is_checked_for_tag_bounds_rights_and_pd() {
    let mut host = Host::new();
    let (key, page) = host.region();
    let mut foreign = host.describe_region(page, 4096, 1);
    foreign.mkc_mut().set_pd(host.run(command::ALLOC_PD, &CommandHeader::new()).pd());
    let foreign = host.create_key(&foreign, &[page, 0]).unwrap();
    assert_eq!(write_through(&mut host, key, page + 4094, &[0; 2]), 0);
    for (key, address) in
        [(key ^ 1, page), (key, page + 4095), (key, page - 1), (host.key, page), (foreign, page)]
    {
        assert_eq!(write_through(&mut host, key, address, b"no"), syndrome::REMOTE_ACCESS);
        assert_eq!(host.events()[0].0, event_type::WQ_ACCESS_ERROR);
    }
    assert_eq!(host.get(page, 4096), [0; 4096]);
    assert_eq!(write_through(&mut host, 0xdead, 0, b""), 0, "an empty write needs no key");
}

#[test]
fn a_bound_key_works_until_it_is_invalidated_locally() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let (old, list) = (free_key(&mut host), [host.allocate(2), host.allocate(1)]);
    let key = old + 1;
    bind(&mut host, &mut qp, key, list);
    assert_eq!(host.outcomes(), [(qp.number, 0)]);
    assert_eq!(write_through(&mut host, old, START, b"stalekey"), syndrome::REMOTE_ACCESS);
    assert_eq!(write_through(&mut host, key, START, b"abcdefgh"), 0);
    assert_eq!(host.get(list[1], 4), b"efgh");

    let control =
        UmrControl { flags: umr::INLINE, key_mask: key_mask::FREE.into(), ..Default::default() };
    let body = [control.as_bytes(), Mkc::new().set_free(true).bytes()].concat();
    host.post_with(&mut qp, (opcode::UMR, 0, key), &body);
    assert_eq!(write_through(&mut host, key, START, b"too late"), syndrome::REMOTE_ACCESS);
}

#[test]
fn a_send_invalidates_only_a_key_that_allows_it() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(RC);
    let (key, list) = (free_key(&mut host), [host.allocate(1), host.allocate(1)]);
    bind(&mut host, &mut b, key, list);
    host.post_receive(&mut b, 8);
    host.post_with(&mut a, (opcode::SEND_INVALIDATE, 0, key), &inline(b"done"));
    let received = host.completions()[1];
    assert_eq!(
        (received.ownership.kind(), received.immediate.get()),
        (cqe_kind::RECEIVE_INVALIDATE, key)
    );
    assert_eq!(write_through(&mut host, key, START, b"too late"), syndrome::REMOTE_ACCESS);

    let (fixed, page) = host.region();
    host.post_receive(&mut b, 8);
    host.post_with(&mut a, (opcode::SEND_INVALIDATE, 0, fixed), &[]);
    assert!(host.outcomes().contains(&(a.number, syndrome::REMOTE_INVALID_REQUEST)));
    assert_eq!(write_through(&mut host, fixed, page, b"alive"), 0);
}

#[test]
fn a_key_in_use_cannot_be_bound_again() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let key = free_key(&mut host);
    (0..2).for_each(|_| bind(&mut host, &mut qp, key, [0x1000, 0x2000]));
    assert_eq!(host.outcomes(), [(qp.number, 0), (qp.number, syndrome::BIND)]);
}

#[test]
fn a_umr_needs_fre_and_the_work_after_it_a_fence() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    for fence in [control::SMALL_FENCE, 0] {
        let key = free_key(&mut host);
        bind(&mut host, &mut qp, key, [0x1000, 0x2000]);
        assert_eq!(host.model.monitor().verdicts(), []);
        host.post_with(&mut qp, (opcode::WRITE, fence, 0), &remote(0, 0));
    }
    host.expect_verdict("unproven: QP 0x86: the WQE after a UMR has no fence");

    let mut plain = host.try_qp(RC, |context| _ = context.set_fre(false)).unwrap();
    host.connect(&plain, 0);
    let key = free_key(&mut host);
    bind(&mut host, &mut plain, key, [0x1000, 0x2000]);
    host.expect_verdict("`fre`");
}

#[test]
fn memory_that_is_not_mapped_faults() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let wild = data(host.key, 0x5000, 8);
    host.post(&mut qp, opcode::SEND, &[wild]);
    assert_eq!(host.outcomes(), [(qp.number, syndrome::LOCAL_PROTECTION)]);
    host.expect_verdict("DMA read at IOVA 0x5000");
}
