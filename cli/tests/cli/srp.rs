//! `ferrib srp`, between separate processes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::rig::{Job, PATIENCE, Rig, Signal, eventually};

const SIZE: usize = 256 << 10;

/// A fabric, and a target with the files `0` and `1` as its LUNs.
struct Served {
    target: Job,
    _fabric: Job,
    rig: Rig,
    address: String,
}

fn pattern(len: usize, step: usize) -> Vec<u8> {
    (0..len).map(|index| (index * step % 251) as u8).collect()
}

impl Served {
    fn new(options: &str) -> Self {
        let rig = Rig::new();
        fs::write(rig.path("0"), pattern(SIZE, 1)).unwrap();
        File::create(rig.path("1")).unwrap().set_len(SIZE as u64).unwrap();
        let _fabric = rig.serve("fabric f");
        let mut target =
            rig.spawn(&format!("srp target --device sim:f/t --lun 0 --lun 1 {options}"));
        let address = target.ready().split_whitespace().last().unwrap().to_owned();
        Self { target, _fabric, rig, address }
    }

    fn line(&self, command: &str) -> String {
        format!("srp {command} --device sim:f/i --target {}", self.address)
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.rig.path(name)).unwrap()
    }

    fn files(&self) -> usize {
        fs::read_dir(self.rig.path("")).unwrap().count()
    }

    fn pipe(&self, command: &str, input: &[u8]) -> Job {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let mut command = self.rig.command(&self.line(command));
        command.stdin(reader);
        let job = Job::start(command);
        writer.write_all(input).unwrap();
        job
    }
}

#[test]
fn a_disk_is_found_described_copied_and_measured() {
    let mut it = Served::new("--allow-any --block-size 4k");
    assert_eq!(it.rig.run("srp discover --device sim:f/i").trim(), it.address);
    let info = it.rig.json(&it.line("info"));
    assert_eq!(
        (&info["luns"][1]["size"], &info["luns"][1]["block_size"]),
        (&SIZE.into(), &4096.into())
    );

    it.rig.run(&it.line("read copy"));
    it.rig.run(&it.line("write --lun 1 copy"));
    assert!(it.file("copy") == pattern(SIZE, 1) && it.file("1") == it.file("0"));

    it.pipe("write --lun 1 --offset 4090 -", b"0123456789").exits(0);
    assert_eq!(it.rig.run(&it.line("read --lun 1 --offset 4092 --length 7 -")), "2345678");
    assert!(it.file("1") == [&it.file("0")[..4090], b"0123456789", &it.file("0")[4100..]].concat());

    let perf = it.rig.json(&it.line("perf --size 4k --depth 4 --seconds 0.1"));
    assert!(
        ["p50_ns", "p99_ns", "ops_per_s", "bytes_per_s"]
            .iter()
            .all(|key| perf[key].as_f64().unwrap() > 0.0)
    );
    it.target.stop();
}

#[test]
fn bad_input_gets_a_clear_error_and_changes_nothing() {
    let it = Served::new("--allow-any");
    let mut filesystem = it.file("0");
    filesystem[0x438..0x43a].copy_from_slice(&[0x53, 0xef]);
    File::options().write(true).open(it.rig.path("0")).unwrap().write_all(&filesystem).unwrap();
    fs::write(it.rig.path("large"), pattern(SIZE + 1, 3)).unwrap();
    fs::write(it.rig.path("small"), b"precious").unwrap();
    let files = it.files();
    for (command, complaint) in [
        ("read --offset 255k --length 1025 small", "past the end of LUN 0, which has 262144 bytes"),
        ("read --offset 1G small", "past the end"),
        ("read --lun 2 small", "no disk at LUN 2"),
        ("read missing/file", "cannot write \"missing/file\""),
        ("write --lun 1 large", "does not fit"),
        ("write --lun 1 --offset 262140 small", "does not fit"),
        ("write --lun 1 missing", "cannot read \"missing\""),
        ("write small", "several LUNs (0, 1); choose one with --lun"),
        ("write --lun 0 small", "ext4 filesystem; give --force"),
        ("perf --size 100", "whole blocks"),
    ] {
        it.rig.fails(&it.line(command), 1, complaint);
    }
    let complaint = it.rig.spawn(&it.line("read missing/file")).exits(1).stderr();
    assert!(!complaint.contains("partial"), "{complaint}");
    assert!(
        it.pipe("write --lun 1 --offset 262140 -", b"12345")
            .exits(1)
            .stderr()
            .contains("does not fit")
    );
    it.rig.fails(&it.line("info").replace("pkey=ffff", "pkey=fffff"), 2, "`pkey`");
    it.rig.fails(&it.line("info").replace("sim:f/", "sim:nowhere/"), 1, "nowhere");
    assert!(
        it.file("0") == filesystem && it.file("1") == [0; SIZE] && it.file("small") == b"precious"
    );
    assert_eq!(it.files(), files);

    it.rig.run(&it.line("write --lun 0 --force small"));
    assert!(it.file("0").starts_with(b"precious"));
}

/// The offsets are those of libblkid's sample images.
#[test]
fn marks_that_lie_deep_in_a_disk_protect_it_too() {
    let mut it = Served::new("--allow-any");
    it.target.stop();
    let disk = File::options().write(true).open(it.rig.path("1")).unwrap();
    disk.set_len(8 << 20).unwrap();
    let _target = it.rig.serve("srp target --device sim:f/t --lun 1 --allow-any");
    for (offset, mark, name) in
        [(1 << 20, &b"\x0d\xd0\x01\xc0"[..], "VMFS"), (2048, b"OCFSV2", "OCFS2")]
    {
        disk.write_all_at(mark, offset).unwrap();
        it.rig.fails(&it.line("write 0"), 1, name);
    }
}

#[test]
fn only_allowed_initiators_log_in_and_a_read_only_disk_stays_as_it_is() {
    let mut it = Served::new("--allow 0x00000000000000000002c90300001234");
    let id = it.rig.run("srp id --device sim:f/i").trim().to_owned();
    it.rig.fails(&it.line("info"), 1, &format!("Add {id}"));
    it.target.says(&id);
    it.target.stop();

    it.rig.fails("srp target --device sim:f/t --lun 0", 2, "--allow");
    it.rig.fails(
        "srp target --device sim:f/t --lun absent --allow-any",
        1,
        "cannot serve \"absent\"",
    );
    let _target =
        it.rig.serve(&format!("srp target --device sim:f/t --lun 1 --read-only --allow {id}"));
    it.rig.fails(&it.line("write 0"), 1, "read-only");
}

#[test]
fn an_interrupted_read_leaves_no_file_and_a_closed_pipe_is_no_failure() {
    let mut it = Served::new("--allow-any");
    it.target.stop();
    File::options().write(true).open(it.rig.path("1")).unwrap().set_len(1 << 40).unwrap();
    let _target = it.rig.serve("srp target --device sim:f/t --lun 1 --allow-any");
    let (files, deadline) = (it.files(), Instant::now() + PATIENCE);
    let mut read = it.rig.spawn(&it.line("read copy"));
    while it.files() == files {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(!it.rig.path("copy").exists());
    read.signal(Signal::INT);
    assert!(read.exits(1).stderr().contains("interrupted"));
    assert_eq!(it.files(), files);

    let mut command = it.rig.command(&it.line("read -"));
    command.stdout(Stdio::from(std::io::pipe().unwrap().1));
    Job::start(command).exits(0);
}

#[test]
fn a_write_that_waits_for_its_pipe_can_be_stopped() {
    let it = Served::new("--allow-any");
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut command = it.rig.command(&it.line("write --lun 1 --length 256k -"));
    command.stdin(reader);
    let mut write = Job::start(command);
    // More than a pipe holds, so the command has begun to read by the time that this returns.
    writer.write_all(&pattern(SIZE - 1, 1)).unwrap();
    write.signal(Signal::TERM);
    assert!(write.exits(1).stderr().contains("interrupted"));
    assert!(it.file("1") == [0; SIZE]);
}

impl Served {
    /// Serves the file `1` alone, with `len` zeros and nothing to show that its cache has survived.
    fn reboot(&mut self, len: u64) {
        self.target.kill();
        File::create(self.rig.path("1")).unwrap().set_len(len).unwrap();
        for entry in fs::read_dir(self.rig.path("run")).unwrap().map(Result::unwrap) {
            if entry.file_name().to_string_lossy().contains("writeback") {
                fs::remove_dir_all(entry.path()).unwrap();
            }
        }
        self.target = self.rig.serve("srp target --device sim:f/t --lun 1 --allow-any");
    }

    fn is_written_at(&self, offset: u64) -> bool {
        let mut byte = [0];
        File::open(self.rig.path("1")).unwrap().read_exact_at(&mut byte, offset).unwrap();
        byte != [0]
    }
}

#[test]
fn a_file_is_written_again_if_the_target_loses_its_cache() {
    const LEN: u64 = 32 << 20;
    let mut it = Served::new("--allow-any");
    fs::write(it.rig.path("source"), vec![7; LEN as usize]).unwrap();
    // A write may get to its end before the target can be stopped, and then proves nothing.
    let caught_halfway = (0..20).find_map(|_| {
        it.reboot(LEN);
        let write = it.rig.spawn(&it.line("write source"));
        eventually("a quarter is written", || it.is_written_at(LEN / 4));
        it.target.kill();
        (!it.is_written_at(LEN - 1)).then_some(write)
    });
    it.reboot(LEN);
    caught_halfway.unwrap().exits(0).says("writing everything again");
    assert!(it.file("1") == it.file("source"));
}

#[test]
fn a_pipe_is_not_reported_as_written_if_the_target_loses_its_cache() {
    const STEP: usize = 4 << 20;
    let mut it = Served::new("--allow-any");
    it.reboot(2 * STEP as u64);
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut command = it.rig.command(&it.line(&format!("write --length {} -", 2 * STEP)));
    command.stdin(reader);
    let mut write = Job::start(command);
    // This much leaves the pipe only once the first step has been written.
    writer.write_all(&vec![7; 2 * STEP - 1]).unwrap();
    it.reboot(2 * STEP as u64);
    writer.write_all(&[7]).unwrap();
    write.exits(1).says("cannot be read twice");
    assert_eq!(write.stdout(), "");
}
