//! `ferrib srp target`: its files, its options and its process.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;

use ferrib::srp::{Backend, FileBackend};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::rig::{Job, Rig, Signal, eventually};

const SIZE: u64 = 1 << 20;

/// A fabric, and the files `a` and `b`.
fn scene() -> (Rig, Job) {
    let rig = Rig::new();
    for name in ["a", "b"] {
        fs::write(rig.path(name), vec![7; SIZE as usize]).unwrap();
    }
    let fabric = rig.serve("fabric f");
    (rig, fabric)
}

fn line(node: &str, options: &str) -> String {
    format!("srp target --device sim:f/{node} --allow-any {options}")
}

/// A target, and the options that reach it.
fn serve(rig: &Rig, options: &str) -> (Job, String) {
    let mut job = rig.spawn(&line("t", options));
    let session = format!("--device sim:f/i --target {}", job.ready());
    (job, session)
}

/// Starts a target with a limit of descriptors. Also gives its process, and the options that reach it.
fn serve_limited(rig: &Rig, options: &str, descriptors: u64) -> (Job, Pid, String) {
    let mut command = rig.command(&line("t", options));
    let limit = Rlimit { current: Some(descriptors), maximum: Some(descriptors) };
    let prepare = move || Ok(setrlimit(Resource::Nofile, limit)?);
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    let mut job = Job::start(command);
    let pid = job.pid();
    let session = format!("--device sim:f/i --target {}", job.ready());
    (job, pid, session)
}

#[test]
fn a_file_is_served_twice_only_to_be_read() {
    let (rig, _fabric) = scene();
    let (mut writer, _) = serve(&rig, "--lun a");
    rig.fails(&line("u", "--lun a"), 1, "only readers may share");
    writer.stop();
    let _readers = ["t", "u"].map(|node| rig.serve(&line(node, "--lun a --read-only")));
    rig.fails(&line("v", "--lun b --lun ./b"), 1, "LUNs 0 and 1");
}

#[test]
fn a_write_to_a_replaced_file_fails_and_the_log_says_why() {
    let (rig, _fabric) = scene();
    let (mut target, session) = serve(&rig, "--lun a");
    fs::write(rig.path("data"), [1; 512]).unwrap();
    fs::rename(rig.path("b"), rig.path("a")).unwrap();
    rig.fails(&format!("srp write {session} data"), 1, "MEDIUM ERROR");
    target.says("\"a\" has been deleted or replaced");
}

#[test]
fn a_serial_names_a_disk_whatever_its_file() {
    let (rig, _fabric) = scene();
    let identity = FileBackend::open(rig.path("a")).unwrap().with_serial("db").unwrap().identity();
    let hashed = format!("naa.3{:015x}", identity & u64::MAX >> 4);
    let exact = "naa.3123456789abcdef";
    for (options, identifier) in [
        ("--lun a --serial db".to_owned(), hashed.as_str()),
        ("--lun a --lun b --serial 1=db".to_owned(), &hashed),
        (format!("--lun a --lun b --serial ./b={exact}"), exact),
    ] {
        let (mut target, session) = serve(&rig, &options);
        assert_eq!(rig.run(&format!("srp info {session}")).matches(identifier).count(), 1);
        target.stop();
    }
    for (serials, code, complaint) in [
        ("--serial db", 2, "names no single LUN"),
        ("--serial 2=db", 2, "from 0 to 1"),
        ("--serial 0=x --serial a=y", 2, "two serial numbers"),
        ("--serial 0=", 2, "printable ASCII"),
        ("--serial 0=x --serial 1=x", 1, "its own serial"),
    ] {
        rig.fails(&line("t", &format!("--lun a --lun b {serials}")), code, complaint);
    }
}

#[test]
fn all_luns_fit_the_usual_limit_of_descriptors_on_a_few_threads() {
    let (rig, _fabric) = scene();
    let names: Vec<_> = (0..256).map(|lun| format!("lun{lun}")).collect();
    names.iter().for_each(|name| File::create(rig.path(name)).unwrap().set_len(512).unwrap());
    let (mut target, pid, session) =
        serve_limited(&rig, &format!("--lun {}", names.join(" ")), 1024);
    assert!(fs::read_dir(format!("/proc/{pid}/task")).unwrap().count() < 16);
    fs::write(rig.path("data"), [1; 512]).unwrap();
    rig.run(&format!("srp write {session} --lun 255 data"));
    assert_eq!(fs::read(rig.path("lun255")).unwrap(), [1; 512]);
    target.stop();
}

/// Lets a process's address space grow by only `bytes`, and returns its earlier limit.
fn limit_growth(pid: Pid, bytes: u64) -> Rlimit {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let size = status.split("VmSize:").nth(1).unwrap().split_whitespace().next().unwrap();
    let current = Some((size.parse::<u64>().unwrap() << 10) + bytes);
    prlimit(Some(pid), Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap()
}

#[test]
fn a_target_that_is_short_of_memory_refuses_channels_and_goes_on() {
    let (rig, _fabric) = scene();
    let (mut target, pid, session) = serve_limited(&rig, "--lun a", 1024);
    rig.run(&format!("srp info {session}"));
    // Enough for the software fabric to carry the refusal.
    let before = limit_growth(pid, 3 << 20);
    rig.fails(&format!("srp info {session}"), 1, "insufficient resources");
    target.says("memory is short");
    prlimit(Some(pid), Resource::As, before).unwrap();
    rig.run(&format!("srp info {session}"));
    target.stop();
}

#[test]
fn an_nbd_server_that_cannot_have_its_memory_says_so_and_leaves_no_socket() {
    let (rig, _fabric) = scene();
    let (_target, session) = serve(&rig, "--lun a");
    let mut holder = rig.serve("up --device sim:f/i");
    // It waits for the holder, with all that it has before it opens the adapter.
    holder.signal(Signal::STOP);
    let mut server = rig.spawn(&format!("srp nbd {session} --socket nbd"));
    eventually("it has started", || rig.path("nbd").exists());
    // Enough for a login, and less than the server's buffers.
    limit_growth(server.pid(), 32 << 20);
    holder.signal(Signal::CONT);
    server.exits(1).says("MiB for its requests");
    assert!(!rig.path("nbd").exists());
    holder.stop();
}

#[test]
fn a_foreign_sigbus_leaves_the_handler_in_place() {
    let (rig, _fabric) = scene();
    let (mut target, session) = serve(&rig, "--lun a");
    target.signal(Signal::BUS);
    rig.run(&format!("srp read {session} copy"));
    File::options().write(true).open(rig.path("a")).unwrap().set_len(0).unwrap();
    rig.fails(&format!("srp read {session} copy"), 1, "MEDIUM ERROR");
    target.stop();
}
