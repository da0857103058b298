use std::time::Duration;

use ferrib_hca::mlx5::layout::*;
use zerocopy::IntoBytes;

use super::bench::{Bench, MOMENT, Posted, input};
use crate::Profile;
use crate::fabric::LinkLayer;
use crate::monitor::{Fault, When};
use crate::profile::ProfileExt;

fn nop() -> Vec<u8> {
    input(Opcode::NOP, &PlainIn::new(), &[])
}

fn enable() -> Vec<u8> {
    input(Opcode::ENABLE_HCA, &EnableHcaIn::new(), &[])
}

/// How a command with two blocks each way is delivered, after `spoil`.
fn delivery(bench: &mut Bench, spoil: impl FnOnce(&mut Posted)) -> Delivery {
    let mut posted = bench.prepare(0, &input(Opcode::NOP, &PlainIn::new(), &[0; 600]), 600);
    spoil(&mut posted);
    bench.ring(&posted);
    bench.pass(MOMENT);
    assert!(!bench.slot(&posted).ownership());
    Delivery(bench.slot(&posted).status())
}

fn sign(bytes: &mut [u8], at: usize) {
    bytes[at] = !bytes.iter().fold(0, |sum, byte| sum ^ byte);
}

#[test]
fn commands_need_bus_mastering() {
    let mut bench = Bench::powered(Profile::default(), LinkLayer::InfiniBand);
    bench.model.config_write(4, &[0b010, 0]);
    bench.point_at_queue();
    let posted = bench.post(0, &enable(), 16);
    assert_eq!(bench.outcome(&posted), None);
    bench.expect_verdict("bus mastering is off");
}

#[test]
fn registers_read_as_ones_without_memory_decoding() {
    let mut bench = Bench::powered(Profile::default(), LinkLayer::InfiniBand);
    assert_eq!((bench.register(0x04) >> 16, bench.register(0x14)), (5, 0x56));
    bench.model.config_write(4, &[0, 0]);
    assert_eq!(bench.register(0x04), u32::MAX);
}

#[test]
fn firmware_takes_no_queue_while_it_initialises() {
    let profile = Profile::default().slow_start(Duration::from_secs(9));
    let mut bench = Bench::powered(profile, LinkLayer::InfiniBand);
    assert_eq!(bench.register(0x1fc) >> 31, 1);
    bench.point_at_queue();
    bench.expect_verdict("while firmware is initialising");
    bench.pass(Duration::from_secs(9));
    assert_eq!(bench.register(0x1fc) >> 31, 0);
    bench.enable();
}

#[test]
fn the_queues_low_word_also_sets_the_interface_state() {
    let mut bench = Bench::enabled(Profile::default());
    bench.model.bar_write(0x14, &0x100u32.to_be_bytes());
    bench.expect_verdict("interface state 1");
    let posted = bench.post(0, &nop(), 16);
    assert_eq!(bench.outcome(&posted), None);
    bench.expect_verdict("the interface is off");
}

#[test]
fn interface_state_7_hangs_commands_until_a_reset() {
    let mut bench = Bench::powered(Profile::default(), LinkLayer::InfiniBand);
    bench.model.bar_write(0x14, &0x700u32.to_be_bytes());
    bench.point_at_queue();
    let posted = bench.post(0, &enable(), 16);
    assert_eq!(bench.outcome(&posted), None);
    bench.expect_verdict("interface state 7");
    bench.model.reset();
    bench.enable();
}

#[test]
fn a_spoiled_entry_or_chain_is_not_delivered() {
    type Spoil = fn(&mut Posted);
    let cases: [(u8, Spoil); 9] = [
        (0x10, |posted| _ = posted.entry.set_kind(6)),
        (0x02, |posted| _ = posted.blocks[1].1.set_token(1)),
        (0x02, |posted| _ = posted.blocks[3].1.set_token(1)),
        (0x03, |posted| _ = posted.blocks[1].1.set_block_number(0)),
        (0x05, |posted| posted.entry.as_mut_bytes()[0x0e] |= 2),
        (0x04, |posted| posted.entry.as_mut_bytes()[0x36] |= 2),
        (0x07, |posted| _ = posted.entry.set_input_length(4)),
        (0x08, |posted| _ = posted.entry.set_output_length(4)),
        (0x09, |posted| posted.blocks[0].1.as_mut_bytes()[0x200] = 1),
    ];
    let mut bench = Bench::enabled(Profile::default());
    assert_eq!(delivery(&mut bench, |_| {}), Delivery::OK);
    for (status, spoil) in cases {
        assert_eq!(delivery(&mut bench, spoil), Delivery(status));
        bench.expect_verdict("not delivered");
    }
}

#[test]
fn reserved_bits_wrong_lengths_and_unknown_opcodes_are_refused() {
    let mut bench = Bench::enabled(Profile::default());
    let mut reserved = nop();
    reserved[12] = 0x80;
    let query = input(Opcode::QUERY_ISSI, &PlainIn::new(), &[]);
    for (input, output_len, status, words) in [
        (reserved, 16, Status::BAD_PARAMETER, "reserved bit 0x60"),
        (nop()[..8].to_vec(), 16, Status::BAD_INPUT_LENGTH, "8 of 16 bytes"),
        (query, 16, Status::BAD_OUTPUT_LENGTH, "16 of 112 bytes"),
        (vec![0xff; 16], 16, Status::BAD_OPERATION, "unknown opcode"),
    ] {
        assert_eq!(bench.execute(&input, output_len), Err(status));
        bench.expect_verdict(words);
    }
}

#[test]
fn signatures_count_only_once_enabled_and_replies_are_not_signed() {
    let mut bench = Bench::enabled(Profile::default());
    bench.give_pages(6);
    let request = bench.edited(|capabilities| _ = capabilities.set_cmdif_checksum(3));
    bench.run(command::SET_HCA_CAP, &request);
    let sign_entry = |posted: &mut Posted| sign(posted.entry.as_mut_bytes(), 0x3d);
    assert_eq!(delivery(&mut bench, sign_entry), Delivery::SIGNATURE);
    bench.expect_verdict("signature");
    let sign_all = |posted: &mut Posted| {
        sign_entry(posted);
        for (_, block) in &mut posted.blocks {
            sign(&mut block.as_mut_bytes()[0x200..0x23f], 0x3e);
            sign(block.as_mut_bytes(), 0x23f);
        }
    };
    assert_eq!(delivery(&mut bench, sign_all), Delivery::OK);
    let entry: CmdQueueEntry = bench.read(super::bench::SLOT_ADDRESS);
    assert_ne!(entry.bytes().iter().fold(0, |sum, byte| sum ^ byte), 0xff);
}

#[test]
fn commands_can_end_out_of_order_and_are_announced() {
    let mut bench = Bench::running(Profile::default().out_of_order(true));
    let mut queue = bench.subscribe(event_type::COMMAND);
    for slot in 0..3 {
        bench.post(slot, &nop(), 16);
        bench.model.poll();
    }
    let slots =
        |event: &Eqe| CmdInterCompEvent::parse(event.event_data()).command_completion_vector();
    assert_eq!(bench.events(&mut queue).iter().map(slots).collect::<Vec<_>>(), [4, 2, 1]);
}

#[test]
fn a_slot_that_timed_out_still_belongs_to_firmware() {
    let mut bench = Bench::enabled(Profile::default());
    bench.model.monitor().inject(Fault::Hang, When::Now);
    let posted = bench.post(0, &nop(), 16);
    assert_eq!(bench.outcome(&posted), None);
    bench.run(command::NOP, &PlainIn::new());
    let again = bench.post(0, &nop(), 16);
    assert_eq!(bench.outcome(&again), None);
    bench.expect_verdict("slot 0 is rung while firmware has it");
}

#[test]
fn the_command_eq_needs_an_idle_queue() {
    let mut bench = Bench::running(Profile::default());
    let (create, _) = bench.describe_events(event_type::COMMAND);
    bench.post(0, &create, 16);
    bench.post(1, &nop(), 16);
    bench.pass(MOMENT);
    bench.expect_verdict("while other commands are running");
}

#[test]
fn the_log_names_commands_and_their_fields() {
    let mut bench = Bench::enabled(Profile::default());
    bench.model.monitor().log_commands();
    bench.wanted_pages(query_pages::BOOT);
    let log = bench.model.monitor().take_commands();
    let lines: Vec<String> = log.iter().map(ToString::to_string).collect();
    assert_eq!(lines, ["QUERY_PAGES in 16 out 16 op_mod=0x1 -> ok num_pages=0x6"]);
}

#[test]
fn random_commands_all_end_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(9);
    for layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let mut bench = Bench::powered(Profile::default(), layer);
        bench.enable();
        bench.start();
        let harmless = |info: &&CommandInfo| info.opcode != Opcode::TEARDOWN_HCA;
        for info in COMMANDS.iter().filter(harmless).cycle().take(10 * COMMANDS.len()) {
            let mut input = vec![0; info.request.len + 8 * random.usize(..40)];
            for leaf in info.request.leaves().iter().filter(|leaf| leaf.width <= 32) {
                let value = [0, 0, 0, 0, 1, 2, 16, random.u64(..)][random.usize(..8)];
                let unused = leaf.path == "uid" || leaf.offset % 32 + leaf.width > 32;
                if !unused {
                    write_bits(&mut input, leaf.offset, leaf.width, value);
                }
            }
            input[..2].copy_from_slice(&info.opcode.0.to_be_bytes());
            let posted = bench.post(0, &input, info.reply.len + 8 * random.usize(..40));
            assert!(bench.outcome(&posted).is_some(), "{} does not end", info.name);
            bench.model.monitor().take_verdicts();
        }
    }
}
