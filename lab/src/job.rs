//! A script that has been started: its output, its end, and signals to it.

use std::cell::RefCell;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::rc::Rc;

use rustix::process::{Pid, Signal};

use crate::shell::{Remote, Shell};
use crate::watch::{last_lines, read_text, whole_lines};

/// A script that was started.
pub struct Job {
    pub(crate) id: String,
    pub(crate) shell: Shell,
    pub(crate) process: Process,
}

pub(crate) enum Process {
    Host(RefCell<Child>),
    Guest(Rc<Remote>),
}

impl Job {
    fn file(&self, extension: &str) -> String {
        read_text(format!("jobs/{}.{extension}", self.id))
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.file("out")
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.file("err")
    }

    /// Its exit status, or 128 plus the signal that ended it. None while it runs.
    #[track_caller]
    pub fn status(&self) -> Option<i32> {
        match &self.process {
            Process::Host(child) => {
                let status = child.borrow_mut().try_wait().expect("asking after a child")?;
                status.code().or(status.signal().map(|signal| 128 + signal))
            }
            Process::Guest(guest) => {
                guest.qemu.assert_running();
                whole_lines(&self.file("status")).next()?.parse().ok()
            }
        }
    }

    /// Fails if it has ended.
    #[track_caller]
    pub fn assert_running(&self) {
        if let Some(status) = self.status() {
            self.shell.watch.check_logs();
            panic!("job {} should be running, but {}", self.id, self.output(status));
        }
    }

    fn output(&self, status: i32) -> Output {
        Output { status, stdout: self.stdout(), stderr: self.stderr() }
    }

    fn printed(&self) -> String {
        self.stdout() + &self.stderr()
    }

    #[track_caller]
    fn wait_for_line(&self, what: &str, pick: impl Fn(&str) -> Option<&str>) -> String {
        let poll = || {
            // The status first, so that a job's last line is never missed.
            let ended = self.status().is_some();
            let found = whole_lines(&self.printed()).find_map(&pick).map(str::to_owned);
            if ended && found.is_none() {
                self.assert_running();
            }
            found
        };
        let so_far = || last_lines(&self.printed(), 15);
        self.shell.watch.wait(poll, || format!("job {} to print {what:?}:\n{}", self.id, so_far()))
    }

    /// Waits for a line with this text on either output, and returns the line.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_for_line(text, |line| line.contains(text).then_some(line))
    }

    /// Waits for the line that starts with `ready`, and returns the rest of it.
    #[track_caller]
    pub fn ready(&self) -> String {
        self.wait_for_line("ready", |line| line.strip_prefix("ready").map(str::trim))
    }

    /// Waits for its end, whatever that is.
    #[track_caller]
    pub fn wait(&self) -> Output {
        let what = || format!("job {} to end:\n{}", self.id, last_lines(&self.printed(), 15));
        self.output(self.shell.watch.wait(|| self.status(), what))
    }

    /// Waits for it to succeed, and returns its standard output, trimmed.
    #[track_caller]
    pub fn finish(&self) -> String {
        let output = self.wait();
        assert!(output.status == 0, "job {} failed: {output}", self.id);
        output.stdout.trim().to_owned()
    }

    /// Signals all its processes. It must still be running.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.assert_running();
        match &self.process {
            Process::Host(child) => {
                self.shell.watch.note(format_args!("signal {} to {}", signal.as_raw(), self.id));
                rustix::process::kill_process_group(Pid::from_child(&child.borrow()), signal)
                    .expect("signalling a job");
            }
            Process::Guest(_) => {
                self.shell.run(&format!("kill -{} -- -$(< /run/{}.pid)", signal.as_raw(), self.id));
            }
        }
    }

    /// The process ID of a job from [`Shell::serve`], as a word for its shell to expand.
    pub fn pid(&self) -> String {
        match &self.process {
            Process::Host(child) => child.borrow().id().to_string(),
            Process::Guest(_) => format!("$(< /run/{}.pid)", self.id),
        }
    }

    /// The hundredths of a second of processor time that a job from [`Shell::serve`] uses next.
    #[track_caller]
    pub fn ticks_in(&self, seconds: u32) -> u32 {
        let pid = self.pid();
        let ticks = format!("$(cut -d ' ' -f 14,15 --output-delimiter + /proc/{pid}/stat)");
        let script = format!("before={ticks}; sleep {seconds}; echo $(({ticks} - (before)))");
        self.shell.run(&script).parse().expect("a number of ticks")
    }

    /// Sends SIGTERM to a job from [`Shell::serve`], which must then exit 0.
    #[track_caller]
    pub fn stop(&self) -> String {
        self.signal(Signal::TERM);
        self.finish()
    }

    /// Sends SIGKILL, and waits for its end.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait();
    }
}

/// How a script ended.
pub struct Output {
    /// The exit status, or 128 plus the signal.
    pub status: i32,
    /// All of its standard output.
    pub stdout: String,
    /// All of its standard error.
    pub stderr: String,
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stdout, stderr) = (last_lines(&self.stdout, 15), last_lines(&self.stderr, 15));
        write!(f, "it exited {}\n  stdout:\n{stdout}  stderr:\n{stderr}", self.status)
    }
}
