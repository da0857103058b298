//! Disks whose names look alike.

use std::time::Duration;

use ferrib::srp::Error;

use super::assert_says;
use super::scripted::{Scripted, Settings, designator, paths_to};
use crate::rig::Rig;

/// SCST's default names: its EUI is the first eight characters of the T10 ID's own part.
fn scst(id: &str) -> Vec<u8> {
    [designator(1, format!("SCST_FIO{id}").as_bytes()), designator(2, &id.as_bytes()[..8])].concat()
}

/// Opens LUN 0 of the first target, which then dies. Returns the LUN that a write reaches.
fn fail_over(first: &[Vec<u8>], second: &[Vec<u8>]) -> Result<usize, Error> {
    let rig = Rig::new();
    let [first, second] = [("x", first), ("y", second)].map(|(node, luns)| {
        Scripted::start(&rig.port(node), Settings { luns: luns.to_vec(), ..Settings::default() })
    });
    let builder = paths_to(&rig.port("client"), &[&first, &second]);
    let mut initiator = builder.reconnect_timeout(Duration::from_secs(2)).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    drop(first);
    let written = initiator.write_at(&disk, 0, &[1; 512]);
    assert_eq!(second.puppet.count("WRITE"), usize::from(written.is_ok()));
    let log = second.puppet.log.lock().unwrap();
    let reached = |lun: &usize| {
        log.iter().any(|it| it.contains("WRITE") && it.contains(&format!("LUN {lun}")))
    };
    written.map(|()| (0..2).find(reached).unwrap())
}

#[test]
fn disks_that_share_their_best_name_are_told_apart_by_the_others() {
    let [one, two] = ["database-1", "database-2"].map(scst);
    assert_eq!(fail_over(&[one.clone(), two.clone()], &[two.clone(), one.clone()]).unwrap(), 1);
    assert_says(
        fail_over(&[one], &[two]).unwrap_err(),
        &["different disk", "database-1", "database-2"],
    );
}

#[test]
fn a_name_past_the_usual_length_of_the_page_counts() {
    let [one, two] =
        ["database-1", "database-2"].map(|id| [designator(8, &[b'n'; 240]), scst(id)].concat());
    assert_eq!(fail_over(&[one.clone(), two.clone()], &[two, one]).unwrap(), 1);
}

#[test]
fn names_that_two_luns_share_on_either_path_are_not_followed() {
    let twins = [scst("database"), scst("database")];
    for (first, second) in [(&twins[..], &twins[..1]), (&twins[..1], &twins[..])] {
        assert_says(fail_over(first, second).unwrap_err(), &["LUNs 0 and 1", "serial number"]);
    }
}

#[test]
fn a_lio_disk_with_no_serial_is_not_taken_for_one_of_another_host() {
    let nameless = [designator(1, b"LIO-ORG \0")];
    assert_says(fail_over(&nameless, &nameless).unwrap_err(), &["no identifier"]);
}

#[test]
fn a_twin_is_still_used_where_it_was_opened() {
    let rig = Rig::new();
    let (port, settings) =
        (rig.port("x"), Settings { luns: vec![scst("database"); 2], ..Settings::default() });
    let target = Scripted::start(&port, settings.clone());
    let mut initiator = paths_to(&rig.port("client"), &[&target]).connect().unwrap();
    let disks = [0, 1].map(|lun| initiator.open(lun).unwrap());
    drop(target);
    let target = Scripted::start(&port, settings);
    disks.iter().for_each(|disk| initiator.write_at(disk, 0, &[1; 512]).unwrap());
    let log = target.puppet.log.lock().unwrap();
    let writes: Vec<_> = log.iter().filter(|it| it.contains("WRITE")).collect();
    assert!(writes[0].contains("LUN 0") && writes[1].contains("LUN 1"), "{writes:?}");
}

#[test]
fn luns_that_change_places_while_the_disk_is_checked_are_looked_at_again() {
    const REPORT_PORT_GROUPS: u8 = 0xa3;
    let (rig, luns) = (Rig::new(), ["database-1", "database-2"].map(scst).to_vec());
    let target = Scripted::start(&rig.port("x"), Settings { luns, ..Settings::default() });
    let mut initiator = paths_to(&rig.port("client"), &[&target]).connect().unwrap();
    let disk = initiator.open(0).unwrap();
    target.settings().reverses_after = Some(REPORT_PORT_GROUPS);
    initiator.write_at(&disk, 0, &[1; 512]).unwrap();
    let log = target.puppet.log.lock().unwrap();
    let write = log.iter().find(|it| it.contains("WRITE")).unwrap();
    assert!(write.contains("LUN 1"), "{write}");
}
