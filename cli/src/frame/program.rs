//! Another program, run on a command's behalf.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use ferrib::wire::escape;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::Result;

#[derive(Debug, Default, Serialize, Deserialize)]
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
    pub(super) fn run(&self) -> Result<u8> {
        let mut signals =
            SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        let mut child = self.command().spawn().map_err(|error| {
            format!("cannot run {}: {error}", escape(self.name.as_encoded_bytes()))
        })?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8);
            }
            // What the terminal sends reaches the child by itself.
            let sent = signals.wait().filter(|signal| signal.si_code <= libc::SI_USER);
            for signal in sent.filter_map(|signal| Signal::from_named_raw(signal.si_signo)) {
                _ = kill_process(Pid::from_child(&child), signal);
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
        }
        let end_with_us = || Ok(set_parent_process_death_signal(Some(Signal::TERM))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(end_with_us) };
        command
    }
}
