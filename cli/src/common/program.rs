//! Another program, run on a command's behalf.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use ferrib::verbs::runtime::{Runtime, cancellation_point};
use ferrib::wire::internal::escape;
use ferrib_host::preload_obstacle;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper,
    set_parent_process_death_signal, wait,
};

use super::signals::Signals;
use super::{Result, Stop};

/// How long to wait for what an interrupted program leaves running, and how often to look.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(1);
const ORPHAN_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Program {
    pub name: OsString,
    pub arguments: Vec<OsString>,
    /// Variables to set.
    pub environment: Vec<(OsString, OsString)>,
    /// A library to load before those that `LD_PRELOAD` already names.
    pub preload: Option<OsString>,
}

impl Program {
    /// Runs it to its end, and returns its status as a shell would. Signals are passed on to it.
    ///
    /// It gets SIGTERM if the adapter's owner asks for a stop, since its port is then gone. That
    /// cancels the command, but only once the program has ended.
    pub(super) fn run(&self, signals: &Signals, stop: &Stop) -> Result<u8> {
        signals.wait_for_unwinding(Duration::MAX);
        let signals = signals.divert()?;
        let mut stop = Some(stop);
        if let Some(obstacle) = self.preload.as_ref().and_then(|_| preload_obstacle(&self.name)) {
            let name = escape(self.name.as_encoded_bytes());
            _ = writeln!(
                io::stderr(),
                "ferrib: {name} cannot be preloaded, so it will find no adapter: {obstacle}"
            );
        }
        let family = Family::new();
        let child = self.command().spawn().map_err(|error| {
            format!("cannot run {}: {error}", escape(self.name.as_encoded_bytes()))
        })?;
        let child = Pid::from_child(&child);
        // Its whole family's device files take descriptors here. It keeps the limit that it had.
        super::resources::raise_file_limit();
        let mut interruption = None;
        loop {
            let watched = [signals.as_fd()].into_iter().chain(stop.map(AsFd::as_fd));
            let mut watched =
                Vec::from_iter(watched.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
            _ = poll(&mut watched, None);
            if watched.get(1).is_some_and(|stop| !stop.revents().is_empty()) {
                stop = None;
                interruption = Some(Signal::TERM);
                _ = kill_process(child, Signal::TERM);
            }
            for caught in signals.take() {
                let signal = Signal::from_named_raw(caught.number);
                let Some(signal) = signal.filter(|it| *it != Signal::CHILD) else { continue };
                // A shell's background jobs ignore SIGINT and SIGQUIT.
                interruption = Some(if signal == Signal::HUP { signal } else { Signal::TERM });
                match signal {
                    // What is typed at the terminal reaches them all by itself.
                    Signal::INT | Signal::QUIT if caught.is_from_kernel => {}
                    // A shell obeys it only if the command that it is waiting for has.
                    Signal::INT => family.signal_all(signal, Some(child)),
                    _ => _ = kill_process(child, signal),
                }
            }
            if let Some(status) = reap(child) {
                interruption.into_iter().for_each(|signal| family.end(signal));
                cancellation_point();
                return Ok(status);
            }
        }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.name);
        command.args(&self.arguments).envs(self.environment.iter().cloned());
        if let Some(library) = &self.preload {
            let libraries =
                Vec::from_iter([library.clone()].into_iter().chain(std::env::var_os("LD_PRELOAD")));
            command.env("LD_PRELOAD", libraries.join(":".as_ref()));
            // GCC's AddressSanitizer would refuse to start behind another library.
            let mut options = OsString::from("verify_asan_link_order=0:");
            options.extend(std::env::var_os("ASAN_OPTIONS"));
            command.env("ASAN_OPTIONS", options);
        }
        let end_with_us = || Ok(set_parent_process_death_signal(Some(Signal::TERM))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(end_with_us) };
        command
    }
}

/// Collects every child that has ended, and returns the status of `program` if it is among them.
fn reap(program: Pid) -> Option<u8> {
    let ended = Vec::from_iter(std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten()));
    let (_, status) = ended.into_iter().find(|(pid, _)| *pid == program)?;
    Some(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)) as u8)
}

/// The processes that a program starts. A daemon, which has left our session, is none of them.
struct Family {
    /// The descendants that this process had before, such as a shell's process substitution.
    strangers: Vec<Pid>,
}

impl Family {
    fn new() -> Self {
        // So that a process whose parent has died is still found.
        _ = set_child_subreaper(Some(getpid()));
        Self { strangers: Self { strangers: Vec::new() }.members() }
    }

    /// Those that are running, as far as /proc tells.
    fn members(&self) -> Vec<Pid> {
        // The /proc of another namespace numbers processes differently.
        let is_ours = fs::read_link("/proc/self").is_ok_and(|own| own == *getpid().to_string());
        let entries = fs::read_dir("/proc").into_iter().filter(|_| is_ours).flatten().flatten();
        let pids = entries.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
        let pids = pids.filter(|pid| !self.strangers.contains(pid));
        let session = parent_and_session(getpid()).map(|(_, session)| session);
        let mut others = Vec::from_iter(pids.filter_map(|pid| {
            let (parent, its_session) = parent_and_session(pid)?;
            (Some(its_session) == session).then_some((pid, parent))
        }));

        let (mut found, mut parents) = (Vec::new(), vec![getpid()]);
        while let Some(parent) = parents.pop() {
            for (child, _) in
                others.extract_if(.., |(_, its_parent)| *its_parent == parent.as_raw_pid())
            {
                found.push(child);
                parents.push(child);
            }
        }
        found
    }

    /// Signals each member, and `also`, once.
    fn signal_all(&self, signal: Signal, also: Option<Pid>) {
        let others = self.members().into_iter().filter(|pid| Some(*pid) != also);
        for pid in also.into_iter().chain(others) {
            _ = kill_process(pid, signal);
        }
    }

    fn end(&self, signal: Signal) {
        let runtime = Runtime::system();
        let deadline = runtime.deadline(ORPHAN_TIMEOUT);
        self.signal_all(signal, None);
        while !self.members().is_empty() && runtime.now() < deadline {
            runtime.pause(ORPHAN_INTERVAL);
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        }
    }
}

/// Either is 0 if it lies outside our namespace.
fn parent_and_session(pid: Pid) -> Option<(i32, i32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // State, parent, group and session follow the name, which may hold anything.
    let (_, after_name) = stat.rsplit_once(')')?;
    let field = |index| after_name.split_whitespace().nth(index)?.parse().ok();
    Some((field(1)?, field(3)?))
}
