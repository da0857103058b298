//! A target that a file configures: checking it, reloading it, and asking how it stands.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use serde_json::json;

use crate::rig::{Job, Rig, Signal};

const SIZE: u64 = 1 << 20;
const RELOAD: &str = "srp reload --control control";

struct Scene {
    target: Job,
    _fabric: Job,
    rig: Rig,
    address: String,
}

fn lun(number: u8, path: &str, more: &str) -> String {
    let allow = if more.contains("allow") { "" } else { "allow = ['any']" };
    format!("[[lun]]\nnumber = {number}\npath = '{path}'\n{more}\n{allow}\n")
}

fn configure(rig: &Rig, luns: &[String]) {
    fs::write(rig.path("etc/t.toml"), format!("devices = ['sim:f/t']\n{}", luns.concat())).unwrap();
}

fn resize(rig: &Rig, name: &str, size: u64) {
    let file = File::options().create(true).append(true).open(rig.path("etc").join(name));
    file.unwrap().set_len(size).unwrap();
}

impl Scene {
    /// It has the files `a`, `b` and `c`, beside its configuration.
    fn new(luns: impl FnOnce(&Rig) -> Vec<String>) -> Self {
        let rig = Rig::new();
        let _fabric = rig.serve("fabric f");
        fs::create_dir(rig.path("etc")).unwrap();
        ["a", "b", "c"].iter().for_each(|name| resize(&rig, name, SIZE));
        configure(&rig, &luns(&rig));
        let mut target = rig.spawn("srp target --config etc/t.toml --control control");
        Self { address: target.ready(), target, _fabric, rig }
    }

    fn session(&self, node: &str) -> String {
        format!("--device sim:f/{node} --target {}", self.address)
    }

    /// The number and size of each LUN that `node` sees.
    fn seen_by(&self, node: &str) -> Vec<(u64, u64)> {
        let info = self.rig.json(&format!("srp info {}", self.session(node)));
        let luns = info["luns"].as_array().unwrap().iter();
        luns.map(|it| (it["lun"].as_u64().unwrap(), it["size"].as_u64().unwrap())).collect()
    }
}

fn allow(rig: &Rig, node: &str) -> String {
    format!("allow = ['{}']", rig.run(&format!("srp id --device sim:f/{node}")).trim())
}

#[test]
fn each_lun_has_its_own_number_acl_block_size_serial_and_access() {
    let mut scene = Scene::new(|rig| {
        let exact = "block_size = 4096\nread_only = true\nserial = 'naa.3123456789abcdef'";
        vec![lun(9, "a", exact), lun(3, "b", &allow(rig, "i")), lun(4, "c", "allow = []")]
    });
    scene.target.says("t.toml:17: LUN 4 admits nobody");
    assert_eq!(scene.seen_by("i"), [(3, SIZE), (9, SIZE)]);
    let seen = &scene.rig.json(&format!("srp info {}", scene.session("j")))["luns"][0];
    let seen = ["lun", "block_size", "read_only", "identifier"].map(|key| seen[key].clone());
    assert_eq!(seen, [json!(9), json!(4096), json!(true), json!("naa.3123456789abcdef")]);
    scene.target.stop();
    assert!(!scene.rig.path("control").exists());
}

#[test]
fn sighup_adds_grows_and_removes_luns_and_changes_acls() {
    let mut scene = Scene::new(|_| vec![lun(0, "a", ""), lun(1, "b", "")]);
    let rig = &scene.rig;
    resize(rig, "a", 2 * SIZE);
    configure(rig, &[lun(0, "./a", &allow(rig, "i")), lun(2, "c", &allow(rig, "i"))]);
    scene.target.signal(Signal::HUP);
    scene.target.says("reloaded etc/t.toml, with 2 LUNs");
    assert_eq!(scene.seen_by("i"), [(0, 2 * SIZE), (2, SIZE)]);
    rig.fails(&format!("srp info {}", scene.session("j")), 1, "0x00010006");

    fs::write(rig.path("data"), [5; 4096]).unwrap();
    let range = format!("{} --lun 0 --offset {}", scene.session("i"), 2 * SIZE - 4096);
    rig.run(&format!("srp write {range} data"));
    rig.run(&format!("srp read {range} copy"));
    assert_eq!(fs::read(rig.path("copy")).unwrap(), [5; 4096]);
    // The file that was taken out is no longer locked.
    rig.serve("srp target --device sim:f/u --allow-any --lun etc/b").stop();

    configure(rig, &[]);
    rig.run(RELOAD);
    configure(rig, &[lun(1, "a", "read_only = true")]);
    rig.run(RELOAD);
    assert_eq!(scene.seen_by("j"), [(1, 2 * SIZE)]);
    scene.target.stop();
}

#[test]
fn a_bad_file_changes_nothing() {
    let mut scene = Scene::new(|_| vec![lun(0, "a", "serial = 'x'")]);
    let rig = &scene.rig;
    resize(rig, "a", 2 * SIZE);
    resize(rig, "odd", 1000);
    let mut other = rig.serve("srp target --device sim:f/u --allow-any --lun etc/c");
    let kept = lun(0, "a", "serial = 'x'");
    for (luns, complaint) in [
        ([kept.clone(), lun(2, "b", "readonly = true")], ":15: \"readonly\" is no key"),
        ([kept.clone(), lun(2, "missing", "")], ":14: cannot"),
        ([kept.clone(), lun(2, "odd", "")], ":14: LUN 2 has 1000 bytes"),
        ([kept.clone(), lun(2, "c", "")], "only readers may share"),
        ([kept.clone(), lun(2, "a", "")], ":14: LUNs 0 and 2 are both"),
        ([kept.clone(), lun(0, "c", "")], ":13: there are two LUNs 0"),
        ([lun(0, "c", "serial = 'x'"), String::new()], ":9: LUN 0 is served from another file"),
        ([lun(5, "a", ""), String::new()], "LUN 0 is served from the file"),
        ([lun(0, "a", "serial = 'y'"), String::new()], ":7: LUN 0 cannot change its serial"),
        ([kept.clone() + "read_only = true", String::new()], "whether it is read-only"),
    ] {
        configure(rig, &[&[lun(1, "b", "")], &luns[..]].concat());
        rig.fails(RELOAD, 1, complaint);
    }
    fs::write(rig.path("etc/t.toml"), "devices = ['sim:f/v']").unwrap();
    scene.target.signal(Signal::HUP);
    scene.target.says("t.toml:1: devices cannot change in a reload");
    fs::remove_file(rig.path("etc/t.toml")).unwrap();
    rig.fails(RELOAD, 1, "cannot read etc/t.toml");
    assert_eq!(scene.seen_by("i"), [(0, SIZE)]);
    other.stop();
    rig.serve("srp target --device sim:f/u --allow-any --lun etc/b").stop();
    scene.target.stop();
}

#[test]
fn a_file_is_checked_with_no_fabric_and_while_it_is_served() {
    let mut scene = Scene::new(|_| vec![lun(0, "a", "")]);
    let (rig, check) = (&scene.rig, "srp target --config etc/t.toml --check");
    let text = fs::read_to_string(rig.path("etc/t.toml")).unwrap();
    fs::write(rig.path("etc/t.toml"), text.replace("sim:f/t", "sim:absent/t")).unwrap();
    assert_eq!(rig.json(check), json!({ "luns": 1 }));
    rig.fails("srp target --device sim:f/u --allow-any --lun etc/a", 1, "only readers may share");
    configure(rig, &[lun(0, "a", "serial = 'x'"), lun(1, "b", "serial = 'x'")]);
    rig.fails(check, 1, "t.toml:8: LUNs 0 and 1 are both naa.3");
    scene.target.stop();
}

#[test]
fn the_status_has_sessions_and_each_luns_traffic_in_three_forms() {
    let mut scene = Scene::new(|_| vec![lun(0, "a", ""), lun(1, "b", ""), lun(5, "c", "")]);
    let rig = &scene.rig;
    assert_eq!(rig.path("control").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    // A hole would not be read.
    File::options().write(true).open(rig.path("etc/b")).unwrap().write_all(&[1; 8192]).unwrap();
    rig.run(&format!("srp read {} --lun 1 --length 8k copy", scene.session("i")));
    let id = rig.run("srp id --device sim:f/j");
    let mut user = rig.serve(&format!("srp nbd {} --lun 0 --socket nbd", scene.session("j")));

    // A client that says nothing holds the others up only for a moment.
    let _silent = UnixStream::connect(rig.path("control")).unwrap();
    let status = rig.json("srp status --control control");
    assert_eq!(status["sessions"].as_array().unwrap().len(), 1, "{status}");
    let session = &status["sessions"][0];
    assert_eq!((&session["initiator"], &session["luns"]), (&json!(id.trim()), &json!([0, 1, 5])));
    assert_eq!(session["paths"][0]["state"], "active");
    let reads = &status["luns"][1]["read"];
    assert_eq!([&reads["operations"], &reads["bytes"], &reads["errors"]], [1, 8192, 0]);
    assert!(reads["total_ns"].as_u64().unwrap() <= reads["p99_ns"].as_u64().unwrap());

    let table = rig.run("srp status --control control");
    let has_row = |words: &[&str]| {
        table.lines().any(|it| Vec::from_iter(it.split_whitespace()).starts_with(words))
    };
    assert!(
        has_row(&[id.trim(), "0-1,5"]) && has_row(&["1", "read", "1", "8.00", "KiB", "0"]),
        "{table}"
    );
    let metrics = rig.run("srp status --control control --prometheus");
    assert!(metrics.contains("control\",lun=\"1\",kind=\"read\"} 8192\n"), "{metrics}");
    user.stop();
    scene.target.stop();
}

#[test]
fn a_socket_that_cannot_answer_is_explained() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric f");
    rig.fails("srp status --control control", 1, "nobody listens there");
    fs::write(rig.path("a"), [0; 512]).unwrap();
    let mut target = rig.serve("srp target --device sim:f/t --allow-any --lun a --control control");
    rig.fails(RELOAD, 1, "started with --config");
    target.signal(Signal::STOP);
    rig.fails("srp status --control control --timeout 0.1", 1, "has not answered");
    target.signal(Signal::CONT);
    // With no file to read, the signal keeps its usual meaning.
    target.signal(Signal::HUP);
    target.exits(0);

    let listener = UnixListener::bind(rig.path("other")).unwrap();
    let mut asker = rig.spawn("srp status --control other");
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"NBDMAGIC").unwrap();
    asker.exits(1).says("no control socket");
}
