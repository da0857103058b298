use std::time::Duration;

use ferrib_hca::mlx5::layout::*;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::fixture::{Fixture, MOMENT, Posted, input};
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
fn delivery(fixture: &mut Fixture, spoil: impl FnOnce(&mut Posted)) -> Delivery {
    let mut posted = fixture.prepare(0, &input(Opcode::NOP, &PlainIn::new(), &[0; 600]), 600);
    spoil(&mut posted);
    fixture.ring(&posted);
    fixture.pass(MOMENT);
    assert!(!fixture.slot(&posted).ownership());
    Delivery(fixture.slot(&posted).status())
}

fn sign(bytes: &mut [u8], at: usize) {
    bytes[at] = !bytes.iter().fold(0, |sum, byte| sum ^ byte);
}

#[test]
fn commands_need_bus_mastering() {
    let mut fixture = Fixture::powered(Profile::default(), LinkLayer::InfiniBand);
    fixture.model.config_write(4, &[0b010, 0]);
    fixture.point_at_queue();
    let posted = fixture.post(0, &enable(), 16);
    assert_eq!(fixture.outcome(&posted), None);
    fixture.expect_verdict("bus mastering is off");
}

#[test]
fn registers_read_as_ones_without_memory_decoding() {
    let mut fixture = Fixture::powered(Profile::default(), LinkLayer::InfiniBand);
    assert_eq!((fixture.register(0x04) >> 16, fixture.register(0x14)), (5, 0x56));
    fixture.model.config_write(4, &[0, 0]);
    assert_eq!(fixture.register(0x04), u32::MAX);
}

#[test]
fn firmware_takes_no_queue_while_it_initialises() {
    let profile = Profile::default().slow_start(Duration::from_secs(9));
    let mut fixture = Fixture::powered(profile, LinkLayer::InfiniBand);
    assert_eq!(fixture.register(0x1fc) >> 31, 1);
    fixture.point_at_queue();
    fixture.expect_verdict("while firmware is initialising");
    fixture.pass(Duration::from_secs(9));
    assert_eq!(fixture.register(0x1fc) >> 31, 0);
    fixture.enable();
}

#[test]
fn the_queues_low_word_also_sets_the_interface_state() {
    let mut fixture = Fixture::enabled(Profile::default());
    fixture.model.bar_write(0x14, &0x100u32.to_be_bytes());
    fixture.expect_verdict("interface state 1");
    let posted = fixture.post(0, &nop(), 16);
    assert_eq!(fixture.outcome(&posted), None);
    fixture.expect_verdict("the interface is off");
}

#[test]
fn interface_state_7_hangs_commands_until_a_reset() {
    let mut fixture = Fixture::powered(Profile::default(), LinkLayer::InfiniBand);
    fixture.model.bar_write(0x14, &0x700u32.to_be_bytes());
    fixture.point_at_queue();
    let posted = fixture.post(0, &enable(), 16);
    assert_eq!(fixture.outcome(&posted), None);
    fixture.expect_verdict("interface state 7");
    fixture.model.reset();
    fixture.enable();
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
    let mut fixture = Fixture::enabled(Profile::default());
    assert_eq!(delivery(&mut fixture, |_| {}), Delivery::OK);
    for (status, spoil) in cases {
        assert_eq!(delivery(&mut fixture, spoil), Delivery(status));
        fixture.expect_verdict("not delivered");
    }
}

#[test]
fn reserved_bits_wrong_lengths_and_unknown_opcodes_are_refused() {
    let mut fixture = Fixture::enabled(Profile::default());
    let mut reserved = nop();
    reserved[12] = 0x80;
    let query = input(Opcode::QUERY_ISSI, &PlainIn::new(), &[]);
    for (input, output_len, status, words) in [
        (reserved, 16, Status::BAD_PARAMETER, "reserved bit 0x60"),
        (nop()[..8].to_vec(), 16, Status::BAD_INPUT_LENGTH, "8 of 16 bytes"),
        (query, 16, Status::BAD_OUTPUT_LENGTH, "16 of 112 bytes"),
        (vec![0xff; 16], 16, Status::BAD_OPERATION, "unknown opcode"),
    ] {
        assert_eq!(fixture.execute(&input, output_len), Err(status));
        fixture.expect_verdict(words);
    }
}

#[test]
fn signatures_count_only_once_enabled_and_replies_are_not_signed() {
    let mut fixture = Fixture::enabled(Profile::default());
    fixture.give_pages(6);
    let request = fixture.edited(|capabilities| _ = capabilities.set_cmdif_checksum(3));
    fixture.run(command::SET_HCA_CAP, &request);
    let sign_entry = |posted: &mut Posted| sign(posted.entry.as_mut_bytes(), 0x3d);
    assert_eq!(delivery(&mut fixture, sign_entry), Delivery::SIGNATURE);
    fixture.expect_verdict("signature");
    let sign_all = |posted: &mut Posted| {
        sign_entry(posted);
        for (_, block) in &mut posted.blocks {
            sign(&mut block.as_mut_bytes()[0x200..0x23f], 0x3e);
            sign(block.as_mut_bytes(), 0x23f);
        }
    };
    assert_eq!(delivery(&mut fixture, sign_all), Delivery::OK);
    let entry: CmdQueueEntry = fixture.read(super::fixture::SLOT_ADDRESS);
    assert_ne!(entry.bytes().iter().fold(0, |sum, byte| sum ^ byte), 0xff);
}

#[test]
fn commands_can_end_out_of_order_and_are_announced() {
    let mut fixture = Fixture::running(Profile::default().out_of_order(true));
    let mut queue = fixture.subscribe(event_type::COMMAND);
    for slot in 0..3 {
        fixture.post(slot, &nop(), 16);
        fixture.model.poll();
    }
    let slots =
        |event: &Eqe| CmdInterCompEvent::parse(event.event_data()).command_completion_vector();
    assert_eq!(fixture.events(&mut queue).iter().map(slots).collect::<Vec<_>>(), [4, 2, 1]);
}

#[test]
fn a_slot_that_timed_out_still_belongs_to_firmware() {
    let mut fixture = Fixture::enabled(Profile::default());
    fixture.model.monitor().inject(Fault::Hang, When::Now);
    let posted = fixture.post(0, &nop(), 16);
    assert_eq!(fixture.outcome(&posted), None);
    fixture.run(command::NOP, &PlainIn::new());
    let again = fixture.post(0, &nop(), 16);
    assert_eq!(fixture.outcome(&again), None);
    fixture.expect_verdict("slot 0 is rung while firmware has it");
}

#[test]
fn the_command_eq_needs_an_idle_queue() {
    let mut fixture = Fixture::running(Profile::default());
    let (create, _) = fixture.describe_events(event_type::COMMAND);
    fixture.post(0, &create, 16);
    fixture.post(1, &nop(), 16);
    fixture.pass(MOMENT);
    fixture.expect_verdict("while other commands are running");
}

#[test]
fn the_log_names_commands_and_their_fields() {
    let mut fixture = Fixture::enabled(Profile::default());
    fixture.model.monitor().log_commands();
    fixture.wanted_pages(query_pages::BOOT);
    let log = fixture.model.monitor().take_commands();
    let lines: Vec<String> = log.iter().map(ToString::to_string).collect();
    assert_eq!(lines, ["QUERY_PAGES in 16 out 16 op_mod=0x1 -> ok num_pages=0x6"]);
}

prop_compose! {
    /// A command whose fields are mostly zero or small, and how long its output is.
    fn random_command()(
        index in (0..COMMANDS.len())
            .prop_filter("it ends the run", |&index| COMMANDS[index].opcode != Opcode::TEARDOWN_HCA),
        values in prop::collection::vec(
            prop_oneof![4 => Just(0), 3 => prop::sample::select(&[1, 2, 16][..]), 1 => any::<u64>()],
            1..64,
        ),
        extra_words in [0..40_usize, 0..40],
    ) -> (Vec<u8>, usize) {
        let info = &COMMANDS[index];
        let mut input = vec![0; info.request.len + 8 * extra_words[0]];
        for (leaf, &value) in info.request.leaves().iter().zip(values.iter().cycle()) {
            if leaf.path != "uid" && leaf.offset % 32 + leaf.width <= 32 {
                write_bits(&mut input, leaf.offset, leaf.width, value);
            }
        }
        input[..2].copy_from_slice(&info.opcode.0.to_be_bytes());
        (input, info.reply.len + 8 * extra_words[1])
    }
}

proptest! {
    #![proptest_config(crate::seeded(8))]

    #[test]
    fn random_commands_all_end_without_a_panic(
        layer in prop::sample::select(&[LinkLayer::InfiniBand, LinkLayer::Ethernet][..]),
        commands in prop::collection::vec(random_command(), 0..500),
    ) {
        let mut fixture = Fixture::powered(Profile::default(), layer);
        fixture.enable();
        fixture.start();
        for (input, output_len) in commands {
            let posted = fixture.post(0, &input, output_len);
            let has_ended = fixture.outcome(&posted).is_some();
            fixture.model.monitor().take_verdicts();
            prop_assert!(has_ended, "{} does not end", Opcode::of(&input));
        }
    }
}
