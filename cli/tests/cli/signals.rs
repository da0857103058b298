//! Signals and sudden deaths, for commands on their own and under `ferrib up`.
//!
//! Every wait that a command is caught in is longer than the rig's patience.

use std::fs::{self, File};
use std::io::{PipeReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use rustix::io::ioctl_fionread;
use rustix::process::{Pid, test_kill_process};

use crate::rig::{Job, Rig, Signal, eventually};

const SIGNALS: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];
const FOR_EVER: &str = "--reconnect-timeout 9999 --command-timeout 9999 --path-timeout 9999";
const STEP: usize = 4 << 20;

/// Runs `test` with commands on their own, and then with `sim:f/a` held. The holder must be able
/// to stop afterwards, which it cannot while a command lives on.
fn alone_and_held(fabric: &str, test: impl Fn(&Rig)) {
    for is_held in [false, true] {
        let rig = Rig::new();
        let _fabric = rig.serve(fabric);
        let holder = is_held.then(|| rig.serve("up --device sim:f/a"));
        test(&rig);
        if let Some(mut holder) = holder {
            holder.stop();
        }
    }
}

/// A target for the sparse file `disk`, and the options that reach it from `sim:f/a`.
fn serve_disk(rig: &Rig, size: u64) -> (Job, String) {
    File::create(rig.path("disk")).unwrap().set_len(size).unwrap();
    let mut target = rig.spawn("srp target --device sim:f/t --lun disk --allow-any");
    let options = format!("--device sim:f/a --target {} {FOR_EVER}", target.ready());
    (target, options)
}

fn shell(rig: &Rig, script: &str) -> (Command, std::io::PipeWriter) {
    let (input, open) = std::io::pipe().unwrap();
    let mut command = rig.command("run --device sim:f/a -- /bin/sh -c");
    command.arg(script).stdin(input);
    (command, open)
}

fn wait_until_drained(pipe: &PipeReader) {
    eventually("the input is read", || ioctl_fionread(pipe).unwrap() == 0);
}

#[test]
fn a_wait_for_a_link_ends_and_leaves_nothing() {
    alone_and_held("fabric f --no-sm", |rig| {
        fs::write(rig.path("disk"), [0; 4096]).unwrap();
        let before = rig.files();
        let target = "--target id_ext=1,ioc_guid=1,dgid=fe80::1,pkey=ffff,service_id=1";
        let commands = [
            (format!("srp nbd {target} --socket nbd"), Some(0)),
            (format!("srp read {target} copy"), Some(1)),
            (format!("srp write {target} disk"), Some(1)),
            (format!("srp info {target}"), None),
            ("srp target --lun disk --allow-any".into(), Some(0)),
            ("srp discover".into(), None),
            ("perf serve".into(), Some(0)),
            ("ping --serve".into(), Some(0)),
            ("ats resolve 192.0.2.1".into(), None),
            ("counters 1".into(), None),
        ];
        for ((line, code), signal) in commands.iter().zip(SIGNALS.into_iter().cycle()) {
            let mut job = rig.spawn(&format!("{line} --device sim:f/a --wait 9999"));
            job.says("waiting up to");
            job.signal(signal);
            let status = job.wait();
            assert_eq!(status.code(), *code, "{line}: {}", job.stderr());
            assert!(code.is_some() || status.signal() == Some(signal.as_raw()), "{line}");
            assert_eq!(rig.files(), before, "{line}");
        }
    });
}

#[test]
fn a_read_ends_in_an_outage_and_on_a_full_pipe() {
    alone_and_held("fabric f", |rig| {
        let (target, options) = serve_disk(rig, 1 << 40);
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = rig.command(&format!("srp read {options} -"));
        command.stdout(writer);
        let mut read = Job::start(command);
        eventually("the pipe fills", || ioctl_fionread(&reader).unwrap() > 0);
        read.signal(Signal::TERM);
        read.exits(1).says("interrupted after 0 of");

        let before = rig.files();
        let mut read = rig.spawn(&format!("srp read {options} copy -v"));
        read.says("copying");
        target.signal(Signal::STOP);
        read.signal(Signal::HUP);
        read.exits(1).says("interrupted");
        assert_eq!(rig.files(), before);
    });
}

#[test]
fn a_copy_ends_while_its_fifo_has_no_other_end() {
    alone_and_held("fabric f", |rig| {
        let (_target, options) = serve_disk(rig, 4096);
        rig.fifo("fifo");
        let mut write = rig.spawn(&format!("srp write {options} fifo -v"));
        write.says("temporary file");
        write.signal(Signal::INT);
        write.exits(1).says("interrupted before anything was written");

        // The partial file shows that the command has started. Its capture then waits for a reader.
        let mut read = rig.spawn(&format!("srp read {options} copy --capture fifo"));
        eventually("it starts", || rig.files().iter().any(|name| name.ends_with(".partial")));
        read.signal(Signal::TERM);
        read.exits(1).says("interrupted before anything was read");
    });
}

#[test]
fn a_measurement_and_an_unanswered_ping_end() {
    alone_and_held("fabric f", |rig| {
        let (_target, options) = serve_disk(rig, 1 << 20);
        let mut server = rig.spawn("perf serve --device sim:f/b");
        let peer = server.ready();
        for (line, started) in [
            (format!("srp perf {options} --seconds 9999 -v"), "measuring"),
            (
                format!("perf write-bw --device sim:f/a --peer {peer} --seconds 9999 -v"),
                "measuring",
            ),
            ("ping --device sim:f/a --timeout 9999 999 -v".into(), "pinging"),
        ] {
            let mut job = rig.spawn(&line);
            job.says(started);
            job.signal(Signal::INT);
            assert!(!job.wait().success(), "{line}");
        }
    });
}

#[test]
fn a_server_stops_in_order_on_each_signal_but_one_that_it_was_started_to_ignore() {
    alone_and_held("fabric f", |rig| {
        for signal in SIGNALS {
            let mut server = rig.serve("ping --device sim:f/a --serve");
            server.signal(signal);
            server.exits(0);
        }
        let (mut command, _open) = shell(rig, "kill -HUP $PPID $$; echo ready; read -r line");
        let nohup = || {
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
            Ok(())
        };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(nohup) };
        let mut job = Job::start(command);
        job.ready();
        job.signal(Signal::TERM);
        job.exits(128 + 15);
    });
}

#[test]
fn an_interrupted_run_leaves_no_process_and_no_folder() {
    let script = "exec 3<&0; /bin/sh -c 'echo ready $$ $FERRIB_HOST; read -r line <&3'; :";
    alone_and_held("fabric f", |rig| {
        for signal in SIGNALS {
            let (command, _open) = shell(rig, script);
            let mut job = Job::start(command);
            let line = job.ready();
            let (grandchild, folder) = line.split_once(' ').unwrap();
            job.signal(signal);
            job.exits(128 + signal.as_raw());
            let grandchild = Pid::from_raw(grandchild.parse().unwrap()).unwrap();
            eventually("the grandchild ends", || test_kill_process(grandchild).is_err());
            assert!(!fs::exists(folder).unwrap());
        }
    });
}

#[test]
fn a_holder_that_stops_ends_whatever_it_runs() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric f");
    let mut holder = rig.serve("up --device sim:f/a");
    let (_target, options) = serve_disk(&rig, 1 << 20);
    let (command, _open) = shell(&rig, "echo ready; read -r line");
    let mut run = Job::start(command);
    run.ready();
    let mut perf = rig.spawn(&format!("srp perf {options} --seconds 9999 -v"));
    perf.says("measuring");
    holder.stop();
    for job in [&mut run, &mut perf] {
        job.exits(1).says("the `ferrib up` that holds sim:f/a is stopping");
    }
}

#[test]
fn a_command_obeys_even_if_its_holder_is_stuck() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric f");
    let holder = rig.serve("up --device sim:f/a");
    let mut server = rig.serve("ping --device sim:f/a --serve");
    holder.signal(Signal::STOP);
    server.signal(Signal::TERM);
    server.wait();
}

#[test]
fn a_killed_writer_does_not_write_when_its_cable_returns() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric f");
    let mut holder = rig.serve("up --device sim:f/a");
    let (_target, options) = serve_disk(&rig, 2 * STEP as u64);
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut command = rig.command(&format!("srp write {options} --length {} -", 2 * STEP));
    command.stdin(reader.try_clone().unwrap());
    let mut write = Job::start(command);
    // It reads a step only when it has written the one before.
    writer.write_all(&vec![b'A'; STEP + 1]).unwrap();
    wait_until_drained(&reader);
    rig.run("link --fabric f a down");
    writer.write_all(&vec![b'A'; STEP - 1]).unwrap();
    wait_until_drained(&reader);
    write.signal(Signal::KILL);
    write.wait();

    fs::write(rig.path("new"), vec![b'B'; 2 * STEP]).unwrap();
    rig.run(&format!("srp write {} new", options.replace("sim:f/a", "sim:f/other")));
    rig.run("link --fabric f a up");
    holder.stop();
    assert!(!fs::read(rig.path("disk")).unwrap().contains(&b'A'));
}

#[test]
fn a_killed_command_is_gone_before_the_next_one_starts() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric f");
    let mut holder = rig.serve("up --device sim:f/a");
    let (_target, options) = serve_disk(&rig, 1 << 40);
    for _ in 0..5 {
        drop(rig.serve(&format!("srp nbd {options} --socket nbd")));
    }
    let mut read = rig.spawn(&format!("srp read {options} copy -v"));
    read.says("copying");
    read.signal(Signal::KILL);
    read.wait();
    rig.run("info --device sim:f/a");
    assert_eq!(rig.files(), ["disk", "run"]);
    holder.stop();
}

#[test]
fn an_nbd_server_stops_in_an_outage_and_says_that_it_could_not_flush() {
    alone_and_held("fabric f", |rig| {
        let (mut target, options) = serve_disk(rig, 4096);
        let mut server = rig.serve(&format!("srp nbd {options} --socket nbd"));
        target.stop();
        server.signal(Signal::TERM);
        server.exits(1).says("no path to the target");
        assert!(!rig.path("nbd").exists());
    });
}
