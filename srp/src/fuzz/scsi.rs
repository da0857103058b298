//! CDBs, and what a logical unit answers.

use ferrib_fuzz::{reached, run};

use super::{ORIGIN, assert_printable, commands, unit};
use crate::disk::{Plan, Reservations, plan};
use crate::nexus::identity::Description;
use crate::nexus::scan::{Query, Scan, Unfinished};
use crate::scsi::alua::PortState;
use crate::scsi::block::has_write_cache;
use crate::scsi::cdb::{Command, usual_read};
use crate::scsi::inquiry::port_group;
use crate::scsi::provisioning::{LbaStatus, Provisioning};
use crate::scsi::{Lun, Sense, padded, persistent};

#[test]
fn cdbs() {
    fn target(input: &[u8]) {
        let command = Command::parse(padded(input));
        reached(match command {
            Command::Invalid(_) | Command::Other(_) => "refused",
            _ => "known",
        });
        assert_printable(command);
        assert_eq!(Command::parse(command.emit()), command);
        usual_read(padded(input))
            .inspect(|&blocks| assert_eq!(command, Command::Read { blocks, fua: false }));
    }
    let cdbs: Vec<_> = commands().iter().map(|iu| iu[32..48].to_vec()).collect();
    run(target, &cdbs, 10_000, &["known", "refused"]);
}

#[test]
fn sense_data() {
    fn target(input: &[u8]) {
        let Some(sense) = Sense::parse(input) else { return };
        reached(if sense.information().is_some() { "information" } else { "plain" });
        assert_printable(sense);
        assert!(Sense::parse(&sense.emit()).unwrap().is(sense));
    }
    let descriptors = [0x73, 3, 0x0c, 0, 0, 0, 0, 14, 9, 0, 0, 10, 0x80, 0, 0, 0, 0, 1, 0, 0, 0, 2];
    run(target, &[&Sense::NO_SPACE.emit()[..], &descriptors], 3000, &["information", "plain"]);
}

#[test]
fn port_groups_and_mode_pages() {
    fn target(input: &[u8]) {
        PortState::parse(input, 7).inspect(|_| reached("state"));
        port_group(input).inspect(|_| reached("group"));
        has_write_cache(input).inspect(|_| reached("cache"));
    }
    let samples: [&[u8]; 3] = [
        &[0, 0, 0, 20, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 2, 0, 0, 7, 0, 0, 0, 0],
        &[0, 0x83, 0, 8, 1, 0x15, 0, 4, 0, 0, 0, 7],
        &[12, 0, 0, 0, 0x4a, 1, 0, 1, 0, 8, 2, 4, 0],
    ];
    run(target, &samples, 3000, &["state", "group", "cache"]);
}

#[test]
fn provisioning() {
    fn target(input: &[u8]) {
        Provisioning::parse(input).inspect(|_| reached("page"));
        LbaStatus::parse_list(input).into_iter().flatten().for_each(|_| reached("extent"));
    }
    let hole = LbaStatus { blocks: Default::default(), is_mapped: false };
    let samples = [Provisioning::default().emit(), LbaStatus::emit_list(&[hole, hole])];
    run(target, &samples, 1000, &["page", "extent"]);
}

#[test]
fn reservation_reports() {
    fn target(input: &[u8]) {
        persistent::parse_keys(input).for_each(|_| reached("key"));
        persistent::parse_reservation(input).inspect(|_| reached("reservation"));
    }
    let held = [&[0, 0, 0, 1, 0, 0, 0, 16][..], &[7; 8], &[0, 0, 0, 0, 0, 5, 0, 0]].concat();
    run(target, &[held], 1000, &["key", "reservation"]);
}

fn honest_answer(lun: Lun, cdb: [u8; 16]) -> Vec<u8> {
    let units = [unit(512, false), unit(4096, true)];
    let luns = || vec![Lun(0), Lun(1)];
    let reservations = Reservations::default();
    match plan(
        units.get(lun.0 as usize).zip(Some(&reservations)),
        cdb,
        ORIGIN,
        &mut None,
        luns,
        || 0,
    ) {
        Ok(Plan::Answer(bytes)) => bytes,
        _ => Vec::new(),
    }
}

/// Runs a dialogue to its end. `answer` gets each question's number, and what our target says.
fn converse<T>(
    mut answer: impl FnMut(u8, Vec<u8>) -> Vec<u8>,
    dialogue: impl Fn(&Scan) -> Result<T, Unfinished>,
) -> Option<T> {
    let mut scan = Scan::default();
    for number in 0..=u8::MAX {
        match dialogue(&scan) {
            Err(Unfinished::Needs(question @ Query::Command { lun, cdb, len, .. })) => {
                let mut bytes = answer(number, honest_answer(lun, cdb));
                bytes.truncate(len);
                scan.record(question, Ok(bytes));
            }
            Err(Unfinished::Needs(_)) => panic!("a look at a disk changes it"),
            Err(Unfinished::Failed(error)) => return (assert_printable(error), None).1,
            Ok(result) => return Some(result),
        }
    }
    panic!("the questions have no end")
}

/// The first byte chooses a question, and the rest is its answer: REPORT LUNS, INQUIRY, the pages
/// of identification, limits and provisioning, READ CAPACITY or MODE SENSE.
#[test]
fn a_units_answers() {
    fn dialogue(scan: &Scan) -> Result<(Vec<Lun>, Description), Unfinished> {
        Ok((scan.luns()?, scan.describe(Lun(0))?))
    }
    fn target(input: &[u8]) {
        let Some((&chosen, forged)) = input.split_first() else { return };
        let answer = |number, honest| if number == chosen % 7 { forged.to_vec() } else { honest };
        let Some((luns, disk)) = converse(answer, dialogue) else { return reached("refused") };
        reached("described");
        assert!(luns.is_sorted() && luns.len() <= 2 + forged.len() / 8);
        let (inquiry, capacity) = (disk.identity.inquiry, disk.identity.capacity);
        assert!(capacity.bytes() >= 512 && capacity.block_size.is_power_of_two());
        assert_printable(inquiry);
        assert_printable(&disk.identity);
        // The same answers name the same disk.
        let again = |scan: &Scan| dialogue(scan).and_then(|_| scan.find(&disk, true));
        assert_eq!(converse(answer, again).unwrap().ok(), Some(Lun(0)));
    }
    let mut samples = Vec::new();
    let note =
        |number, honest: Vec<u8>| (samples.push([&[number], &honest[..]].concat()), honest).1;
    converse(note, dialogue).unwrap();
    assert_eq!(samples.len(), 7);
    run(target, &samples, 2000, &["described", "refused"]);
}
