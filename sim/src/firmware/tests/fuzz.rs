//! The commands that the driver sends from boot to teardown, with one of them mutated.

use std::sync::{Arc, LazyLock};

use ferrib_fuzz::{reached, run};
use ferrib_hca::attributes::{Access, Address, Peer, QpKind, Sending};
use ferrib_hca::mlx5::layout::{Opcode, PlainIn, command};
use ferrib_hca::provider::{self, KeyConfig, Provider, QpConfig, Transition};
use ferrib_runtime::Runtime;
use ferrib_wire::{Gid, Guid, Lid, Mtu, Psn, QKey, Qpn};

use super::fixture::Fixture;
use crate::internal::{FabricExt, ProfileExt};
use crate::monitor::CommandRecord;
use crate::{Fabric, LinkLayer, Profile};

/// An input is this many bytes, of which the first says which command to replace, and a request.
const HEADER: usize = 8;
/// The driver's addresses start where the bench's do, so the bench keeps out of these pages.
const DRIVER_PAGES: usize = 8192;

static INFINIBAND: LazyLock<Vec<CommandRecord>> =
    LazyLock::new(|| recording(LinkLayer::InfiniBand));
static ETHERNET: LazyLock<Vec<CommandRecord>> = LazyLock::new(|| recording(LinkLayer::Ethernet));

fn profile() -> Profile {
    Profile::default().pages(2, 2)
}

fn recording(layer: LinkLayer) -> Vec<CommandRecord> {
    let (runtime, profile) = (Runtime::virtual_time(1), profile());
    let monitor = profile.monitor();
    monitor.log_commands();
    let fabric = Fabric::builder().layer(layer).runtime(runtime.clone()).build().unwrap();
    let adapter = provider::open(Arc::new(fabric.adapter("a", profile).unwrap()), runtime).unwrap();
    match layer {
        LinkLayer::InfiniBand => use_queue_pairs(&adapter).unwrap(),
        LinkLayer::Ethernet => {
            adapter.set_roce_address(1, 0, Some([192, 0, 2, 1].into()), Some(7)).unwrap();
            adapter.create_raw_queue(1, &[[0x33, 0x33, 0, 0, 0, 1]]).unwrap();
        }
    }
    drop(adapter);
    monitor.take_commands()
}

fn use_queue_pairs(adapter: &Arc<dyn Provider>) -> ferrib_hca::Result<()> {
    adapter.node_description()?;
    let (pd, cq) = (adapter.create_pd()?, adapter.create_cq(63)?);
    adapter.create_key(
        &pd,
        KeyConfig::whole(Arc::new(adapter.dma().alloc(8192, 4096)?), Access::all()),
    )?;
    let srq = adapter.create_srq(&pd, 16, 1)?;
    srq.set_limit(2)?;
    let peer = Peer::new(Address::new(Lid(9)), Qpn::new(7), Psn::new(0), Mtu::Bytes2048);
    for (kind, srq) in [(QpKind::Reliable, Some(srq)), (QpKind::Datagram, None)] {
        let config = QpConfig {
            kind,
            port: 1,
            send_cq: cq.clone(),
            receive_cq: cq.clone(),
            send_depth: 16,
            receive_depth: 16,
            max_sges: 1,
            max_inline: 0,
            inline_receives: false,
            srq,
            sends_as_qp1: false,
        };
        let qp = adapter.create_qp(&pd, config)?;
        qp.transition(&Transition::Init { pkey_index: 0, qkey: QKey(1), access: Access::all() })?;
        qp.transition(&Transition::ReadyToReceive(kind.is_connected().then_some(peer)))?;
        qp.transition(&Transition::ReadyToSend(Sending::new(Psn::new(0))))?;
        qp.query()?;
        if kind == QpKind::Datagram {
            qp.attach(Gid::new(0xff12 << 48, Guid(1)))?;
        }
    }
    Ok(())
}

/// Firmware looks no further than a bad header, length or reserved bit, so half of the inputs have
/// those corrected.
fn correct_header(request: &mut Vec<u8>, original: &[u8]) {
    request.resize(original.len(), 0);
    request[..8].copy_from_slice(&original[..8]);
    let Some(info) = Opcode::of(request).info() else { return };
    while let Some(bit) = info.request.first_undeclared_bit(request) {
        request[bit / 8] &= !(0x80 >> (bit % 8));
    }
}

fn replay(layer: LinkLayer, recording: &[CommandRecord], input: &[u8]) {
    let Some((header, request)) = input.split_first_chunk::<HEADER>() else { return };
    let (mutated, mut request) = (usize::from(header[0]) % recording.len(), request.to_vec());
    request.resize(request.len().max(8), 0);
    if input.iter().fold(0, |parity, byte| parity ^ byte).count_ones().is_multiple_of(2) {
        correct_header(&mut request, &recording[mutated].input);
    }

    let mut fixture = Fixture::powered(profile(), layer);
    fixture.allocate(DRIVER_PAGES);
    fixture.point_at_queue();
    for (step, command) in recording.iter().enumerate() {
        let input = if step == mutated { &request } else { &command.input };
        let outcome = fixture.execute(input, command.output.len());
        if step < mutated || request == recording[mutated].input {
            assert_eq!(outcome.is_ok(), command.refusal.is_none(), "{command}");
        } else if step == mutated {
            reached(if outcome.is_ok() { "carried out" } else { "refused" });
        }
    }

    fixture.model.reset();
    fixture.model.monitor().take_verdicts();
    fixture.enable();
    fixture.start();
    fixture.run(command::NOP, &PlainIn::new());
}

fn samples(recording: &[CommandRecord]) -> Vec<Vec<u8>> {
    assert!(recording.len() <= 256);
    let sample = |(step, command): (u64, &CommandRecord)| {
        [&step.to_le_bytes()[..HEADER], &command.input].concat()
    };
    // Commands with a context have most of the fields, so they get more of the rounds.
    let weighted = (0..).zip(recording).map(sample).flat_map(|it| {
        let weight = if (64..1024).contains(&it.len()) { 3 } else { 1 };
        std::iter::repeat_n(it, weight)
    });
    weighted.collect()
}

#[test]
fn every_mutated_command_ends_and_a_reset_recovers_infiniband() {
    let target = |input: &[u8]| replay(LinkLayer::InfiniBand, &INFINIBAND, input);
    run(target, &samples(&INFINIBAND), 100, &["carried out", "refused"]);
}

#[test]
fn every_mutated_command_ends_and_a_reset_recovers_ethernet() {
    let target = |input: &[u8]| replay(LinkLayer::Ethernet, &ETHERNET, input);
    run(target, &samples(&ETHERNET), 100, &["carried out", "refused"]);
}
