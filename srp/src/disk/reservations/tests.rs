//! The rules of SPC-4's sections on reservations, through the parameter lists that carry them.

use ferrib_fuzz::{reached, run};

use super::*;

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const IGNORE: u8 = 6;
const MOVE: u8 = 7;

const APTPL: u8 = 0x01;
const ALL_TG_PT: u8 = 0x04;
const SPEC_I_PT: u8 = 0x08;

const PORTS: &[Guid] = &[Guid(0xa), Guid(0xb)];
const CONFLICT: Result<Effects, Refusal> = Err(Refusal::Conflict);

fn host(number: u64) -> Registrant {
    Registrant { initiator: InitiatorId::new(0, Guid(number)), port: PORTS[0] }
}

fn disk() -> Identifier {
    Identifier::local(5)
}

fn list(key: u64, action_key: u64, flags: u8) -> Vec<u8> {
    [key.to_be_bytes(), action_key.to_be_bytes(), [0, 0, 0, 0, flags, 0, 0, 0]].concat()
}

fn transport_id(number: u64) -> Vec<u8> {
    [[4, 0, 0, 0, 0, 0, 0, 0], [0; 8], number.to_be_bytes()].concat()
}

fn move_list(key: u64, new_key: u64, flags: u8, to: u64, port: u8) -> Vec<u8> {
    let rest = [0, flags, 0, port, 0, 0, 0, 24];
    [&key.to_be_bytes()[..], &new_key.to_be_bytes(), &rest, &transport_id(to)].concat()
}

struct Scene {
    unit: Reservations,
    saved: Vec<u8>,
}

impl Scene {
    /// Hosts 1 to `hosts` are registered with their numbers, and the first holds any reservation.
    fn new(hosts: u64, kind: Option<u8>) -> Self {
        let unit = Reservations::restore(&[], &disk()).unwrap();
        let mut scene = Self { unit, saved: Vec::new() };
        (1..=hosts).for_each(|it| _ = scene.out(it, REGISTER, 0, &list(0, it, APTPL)).unwrap());
        kind.inspect(|&kind| _ = scene.out(1, RESERVE, kind, &list(1, 0, 0)).unwrap());
        scene
    }

    fn out(&mut self, from: u64, action: u8, kind: u8, list: &[u8]) -> Result<Effects, Refusal> {
        let request = ReserveOut::parse(action, kind, list)?;
        let origin = Origin { nexus: host(from), ports: PORTS };
        let Change { record, effects } = self.unit.prepare(&request, origin, &disk())?;
        record.into_iter().for_each(|record| self.saved = record);
        self.unit.commit(true);
        Ok(effects)
    }

    fn report(&self, action: u8) -> Vec<u8> {
        self.unit.report(action, Origin { nexus: host(9), ports: PORTS }).unwrap()
    }

    fn keys(&self) -> Vec<u64> {
        self.report(0)[8..].as_chunks().0.iter().copied().map(u64::from_be_bytes).collect()
    }

    /// The key and the type.
    fn reservation(&self) -> Option<(u8, u8)> {
        let data = self.report(1);
        (data.len() == 24).then(|| (data[15], data[21]))
    }
}

fn told(hosts: &[(u64, Sense)], aborted: &[u64]) -> Result<Effects, Refusal> {
    let attentions = hosts.iter().map(|&(number, sense)| (host(number), sense)).collect();
    Ok(Effects { attentions, aborted: aborted.iter().copied().map(host).collect() })
}

#[test]
fn each_type_admits_whom_its_name_says() {
    // For the holder, another registrant and a stranger.
    for (kind, expected) in [
        (1, ["rw", "r", "r"]),
        (3, ["rw", "", ""]),
        (5, ["rw", "rw", "r"]),
        (6, ["rw", "rw", ""]),
        (7, ["rw", "rw", "r"]),
        (8, ["rw", "rw", ""]),
    ] {
        let unit = Scene::new(2, Some(kind)).unit;
        let rights = [1, 2, 3].map(|number| {
            assert!(unit.admits(host(number), Access::Status));
            let all = [(Access::Read, 'r'), (Access::Write, 'w')].into_iter();
            String::from_iter(all.filter(|it| unit.admits(host(number), it.0)).map(|it| it.1))
        });
        assert_eq!(rights, expected, "type {kind}");
        assert_eq!(unit.bars_reading(), expected[2].is_empty());
    }
}

#[test]
fn a_registration_changes_only_with_its_own_key_or_by_ignoring_that() {
    let mut scene = Scene::new(1, None);
    assert_eq!(scene.out(2, REGISTER, 0, &list(1, 2, 0)), CONFLICT);
    assert_eq!(scene.out(1, REGISTER, 0, &list(0, 7, 0)), CONFLICT);
    assert_eq!(scene.out(2, RESERVE, 1, &list(0, 0, 0)), CONFLICT);
    scene.out(2, REGISTER, 0, &list(0, 0, 0)).unwrap();
    assert_eq!(scene.report(0), [0, 0, 0, 1, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 1]);
    scene.out(1, IGNORE, 0, &list(99, 7, 0)).unwrap();
    assert_eq!((scene.keys(), scene.report(0)[3]), (vec![7], 2));
}

#[test]
fn only_the_holder_releases_and_only_with_the_right_type() {
    let mut scene = Scene::new(2, Some(5));
    assert_eq!(scene.out(2, RESERVE, 5, &list(2, 0, 0)), CONFLICT);
    assert_eq!(scene.out(1, RESERVE, 6, &list(1, 0, 0)), CONFLICT);
    assert_eq!(scene.out(2, RELEASE, 5, &list(2, 0, 0)), told(&[], &[]));
    assert_eq!(scene.out(1, RELEASE, 1, &list(1, 0, 0)), Err(Sense::BAD_RELEASE.into()));
    assert_eq!(scene.reservation(), Some((1, 5)));
    let released = told(&[(2, Sense::RESERVATIONS_RELEASED)], &[]);
    assert_eq!(scene.out(1, RELEASE, 5, &list(1, 0, 0)), released);
    assert_eq!((scene.reservation(), scene.report(0)[3]), (None, 2));
}

#[test]
fn a_reservation_ends_with_its_last_holders_registration() {
    let released = [(2, Sense::RESERVATIONS_RELEASED)];
    for (kind, news, left) in [(1, &[][..], None), (5, &released, None), (7, &[], Some((0, 7)))] {
        let mut scene = Scene::new(2, Some(kind));
        assert_eq!(scene.out(1, REGISTER, 0, &list(1, 0, 0)), told(news, &[]));
        assert_eq!(scene.reservation(), left);
        scene.out(2, REGISTER, 0, &list(2, 0, 0)).unwrap();
        assert_eq!(scene.reservation(), None);
    }
}

#[test]
fn preempting_the_holder_takes_the_reservation_and_preempting_another_does_not() {
    let lost = Sense::REGISTRATIONS_PREEMPTED;
    let mut scene = Scene::new(4, Some(5));
    assert_eq!(scene.out(2, PREEMPT, 1, &list(2, 9, 0)), CONFLICT);
    assert_eq!(scene.out(2, PREEMPT, 1, &list(2, 0, 0)), Err(Sense::BAD_LIST_FIELD.into()));
    assert_eq!(scene.out(2, PREEMPT, 0, &list(2, 4, 0)), told(&[(4, lost)], &[]));
    assert_eq!(scene.reservation(), Some((1, 5)));
    let news = [(1, lost), (3, Sense::RESERVATIONS_RELEASED)];
    assert_eq!(scene.out(2, PREEMPT_AND_ABORT, 1, &list(2, 1, 0)), told(&news, &[1]));
    assert_eq!((scene.reservation(), scene.keys()), (Some((2, 1)), vec![2, 3]));
    // The holder preempts itself to change the type, and stays registered.
    assert_eq!(scene.out(2, PREEMPT_AND_ABORT, 3, &list(2, 2, 0)), told(&news[1..], &[2]));
    assert_eq!((scene.reservation(), scene.keys()), (Some((2, 3)), vec![2, 3]));
}

#[test]
fn a_key_of_zero_preempts_all_registrants() {
    let lost = Sense::REGISTRATIONS_PREEMPTED;
    let mut scene = Scene::new(3, Some(8));
    assert_eq!(scene.out(2, PREEMPT, 1, &list(2, 1, 0)), told(&[(1, lost)], &[]));
    assert_eq!(scene.reservation(), Some((0, 8)));
    assert_eq!(scene.out(2, PREEMPT_AND_ABORT, 1, &list(2, 0, 0)), told(&[(3, lost)], &[2, 3]));
    assert_eq!((scene.reservation(), scene.keys()), (Some((2, 1)), vec![2]));
}

#[test]
fn clearing_tells_the_others_and_leaves_no_record() {
    let mut scene = Scene::new(2, Some(3));
    let news = told(&[(1, Sense::RESERVATIONS_PREEMPTED)], &[]);
    assert_eq!(scene.out(2, CLEAR, 0, &list(2, 0, 0)), news);
    assert_eq!((scene.reservation(), scene.keys(), scene.saved), (None, vec![], vec![]));
}

#[test]
fn one_command_registers_other_ports_and_other_initiators() {
    let mut scene = Scene::new(0, None);
    let with = |other| {
        [list(0, 7, ALL_TG_PT | SPEC_I_PT), vec![0, 0, 0, 24], transport_id(other)].concat()
    };
    scene.out(1, REGISTER, 0, &with(2)).unwrap();
    let status = scene.report(3);
    let pairs = Vec::from_iter(status[8..].chunks(48).map(|it| (it[47], it[19])));
    assert_eq!(pairs, [(1, 1), (2, 1), (1, 2), (2, 2)]);
    assert_eq!(scene.out(3, REGISTER, 0, &with(2)), Err(Sense::BAD_LIST_FIELD.into()));
    scene.out(1, REGISTER, 0, &list(7, 0, ALL_TG_PT)).unwrap();
    assert_eq!(scene.keys(), [7, 7]);
}

#[test]
fn the_holder_moves_its_reservation() {
    let mut scene = Scene::new(2, Some(3));
    assert_eq!(scene.out(2, MOVE, 0, &move_list(2, 9, 0, 3, 1)), CONFLICT);
    for wrong in [move_list(1, 0, 0, 3, 1), move_list(1, 9, 0, 1, 2), move_list(1, 9, 0, 3, 3)] {
        assert_eq!(scene.out(1, MOVE, 0, &wrong), Err(Sense::BAD_LIST_FIELD.into()));
    }
    scene.out(1, MOVE, 0, &move_list(1, 9, 2, 3, 2)).unwrap();
    assert_eq!((scene.reservation(), scene.keys()), (Some((9, 3)), vec![2, 9]));
    assert!(scene.unit.admits(Registrant { port: PORTS[1], ..host(3) }, Access::Write));
    assert!(!scene.unit.admits(host(3), Access::Read));
}

#[test]
fn the_two_kinds_of_reservation_exclude_each_other() {
    let mut scene = Scene::new(0, None);
    scene.unit.reserve(host(1)).unwrap();
    assert_eq!(scene.unit.reserve(host(2)), Err(Refusal::Conflict));
    scene.unit.release(host(2)).unwrap();
    assert!(!scene.unit.admits(host(2), Access::Status));
    assert_eq!(scene.out(1, REGISTER, 0, &list(0, 1, 0)), CONFLICT);

    assert_eq!(Scene::new(1, None).unit.reserve(host(1)), Err(Refusal::Conflict));
    let mut unit = Scene::new(2, Some(5)).unit;
    assert_eq!([2, 3].map(|it| unit.reserve(host(it)).is_ok()), [true, false]);
    assert!(unit.admits(host(1), Access::Write));
}

#[test]
fn a_change_counts_only_once_it_is_saved_and_a_failed_save_is_made_up_for() {
    let mut scene = Scene::new(1, None);
    let origin = Origin { nexus: host(1), ports: PORTS };
    let reserve = ReserveOut::parse(RESERVE, 3, &list(1, 0, 0)).unwrap();
    assert!(scene.unit.prepare(&reserve, origin, &disk()).unwrap().record.is_some());
    assert_eq!(scene.reservation(), None);
    scene.unit.commit(false);
    assert_eq!(scene.reservation(), None);
    let before = std::mem::take(&mut scene.saved);
    scene.out(1, RELEASE, 3, &list(1, 0, 0)).unwrap();
    assert_eq!(scene.saved, before);

    scene.unit = Reservations::default();
    assert_eq!(scene.out(1, IGNORE, 0, &list(0, 1, APTPL)), Err(Sense::BAD_LIST_FIELD.into()));
}

#[test]
fn the_record_of_this_release_is_read_for_its_own_disk_and_only_whole() {
    let record = "ferrib reservations 1\ndisk naa.3000000000000005\n\
        key 0000000000000001 initiator 00000000000000000000000000000001 port 000000000000000a holds 5\n\
        key 0000000000000002 initiator 00000000000000000000000000000002 port 000000000000000a\n\
        crc32 d6aedd6a\n";
    assert_eq!(Scene::new(2, Some(5)).saved, record.as_bytes());
    let restore = |text: &str, unit| Reservations::restore(text.as_bytes(), &unit);
    let scene = Scene { unit: restore(record, disk()).unwrap(), saved: Vec::new() };
    assert_eq!((scene.reservation(), scene.keys()), (Some((1, 5)), vec![1, 2]));
    assert_eq!((scene.report(0)[3], scene.report(2)[3] & 1), (0, 1));

    assert_eq!(restore(record, Identifier::local(6)).unwrap().table, Table::default());
    assert!(restore(&record.replace("ns 1", "ns 2"), disk()).unwrap_err().contains("format 2"));
    assert!(restore(&record.replace("holds 5", "holds 1"), disk()).is_err());
    assert!((1..record.len()).all(|len| restore(&record[..len], disk()).is_err()));
}

#[test]
fn registrations_are_bounded_and_all_of_them_can_be_saved() {
    let mut scene = Scene::new(0, None);
    let all = (1..=1024).map(|key| table::Registration { nexus: host(key), key });
    scene.unit.table.registrations = all.collect();
    scene.out(1, IGNORE, 0, &list(0, 1, APTPL)).unwrap();
    scene.out(1, RESERVE, 8, &list(1, 0, 0)).unwrap();
    assert_eq!(scene.out(0, IGNORE, 0, &list(0, 1, 0)), Err(Sense::CANNOT_REGISTER.into()));
    assert!(scene.saved.len() as u64 <= LONGEST_RECORD && scene.report(3).len() <= 0xffff);
    assert_eq!(Reservations::check(&scene.saved), Ok(()));
}

/// Each command is a byte each for its sender, service action, type and length, and then its list.
#[test]
fn fuzz_commands_keep_the_table_sound_and_its_record_true() {
    fn target(mut input: &[u8]) {
        let mut scene = Scene::new(2, None);
        while let Some((&[from, action, kind, len], rest)) = input.split_first_chunk()
            && let Some((list, rest)) = rest.split_at_checked(len.into())
        {
            input = rest;
            let before = scene.unit.table.clone();
            let result = scene.out(u64::from(from % 4), action % 8, kind, list);
            let table = &scene.unit.table;
            reached(if result.is_ok() { "done" } else { "refused" });
            assert!(result.is_ok() || *table == before);
            let is_held = table.registrations.iter().any(|it| table.held_by(it.nexus).is_some());
            assert_eq!(table.reservation.is_some(), is_held);
            let restored = Reservations::restore(&scene.saved, &disk()).unwrap().table;
            let is_kept = table.persists && !table.registrations.is_empty();
            let kept = Table { generation: 0, ..table.clone() };
            assert_eq!(restored, if is_kept { kept } else { Table::default() });
        }
    }
    let command = |from, action, kind, list: Vec<u8>| {
        [vec![from, action, kind, list.len() as u8], list].concat()
    };
    let many = [list(0, 1, APTPL | ALL_TG_PT | SPEC_I_PT), vec![0, 0, 0, 24], transport_id(7)];
    let story = [
        command(3, REGISTER, 0, many.concat()),
        command(1, RESERVE, 5, list(1, 0, 0)),
        command(1, MOVE, 0, move_list(1, 2, APTPL, 2, 1)),
        command(1, PREEMPT, 7, list(1, 2, 0)),
        command(1, PREEMPT_AND_ABORT, 1, list(1, 0, 0)),
        command(1, RELEASE, 1, list(1, 0, 0)),
        command(1, CLEAR, 0, list(1, 0, 0)),
    ];
    run(target, &[story.concat()], 2000, &["done", "refused"]);
}

#[test]
fn fuzz_records() {
    fn target(input: &[u8]) {
        let restored = Reservations::restore(input, &disk());
        reached(if restored.is_ok() { "read" } else { "refused" });
        restored.err().inspect(|problem| assert!(!problem.contains(char::is_control)));
    }
    run(target, &[Scene::new(2, Some(5)).saved], 1000, &["read", "refused"]);
}
