//! Commands and background jobs, alike on the host and in a guest.
//!
//! A job is the files `jobs/NNN-MACHINE.{sh,out,err}` in the scenario's folder, which guests share.

use std::cell::RefCell;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::watch::{PROGRAM_ALARMS, Watch, last_lines, read_text, whole_lines};

/// How long [`Shell::until`] tries.
const RETRY_LIMIT: Duration = Duration::from_secs(120);

/// Fails unless `text` contains `part`, and then shows both.
#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{}", last_lines(text, 40));
}

/// Runs scripts with `bash -euo pipefail`, as root, in the scenario's folder.
#[derive(Clone)]
pub struct Shell {
    name: String,
    pub(crate) watch: Rc<Watch>,
    guest: Option<Rc<Remote>>,
}

/// The way to a guest's first process, and the QEMU that must live for it to answer.
struct Remote {
    control: UnixStream,
    qemu: Job,
}

impl Shell {
    pub(crate) fn host(watch: Watch) -> Self {
        Self { name: "host".into(), watch: Rc::new(watch), guest: None }
    }

    pub(crate) fn guest(name: &str, control: UnixStream, qemu: Job) -> Self {
        let watch = qemu.shell.watch.clone();
        Self { name: name.into(), watch, guest: Some(Rc::new(Remote { control, qemu })) }
    }

    /// Runs a script that must succeed, and returns its standard output, trimmed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.spawn(script).finish()
    }

    /// Runs a script that must fail, and returns its standard error.
    #[track_caller]
    pub fn fails(&self, script: &str) -> String {
        let output = self.try_run(script);
        assert!(output.status != 0, "`{script}` should have failed, but {output}");
        output.stderr
    }

    /// Runs a script, however it ends.
    #[track_caller]
    pub fn try_run(&self, script: &str) -> Output {
        self.spawn(script).wait()
    }

    /// Runs a script again and again until it succeeds, and returns its standard output, trimmed.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        let (start, last) = (Instant::now(), RefCell::new(String::new()));
        let attempt = || {
            let output = self.try_run(script);
            if output.status == 0 {
                return Some(output.stdout.trim().to_owned());
            }
            assert!(
                start.elapsed() < RETRY_LIMIT,
                "`{script}` never succeeded; last time {output}"
            );
            last.replace(output.to_string());
            std::thread::sleep(Duration::from_millis(500));
            None
        };
        self.watch.wait(attempt, || format!("`{script}` to succeed; last time {}", last.borrow()))
    }

    /// Starts one serving command, and waits for its `ready` line.
    #[track_caller]
    pub fn serve(&self, command: &str) -> Job {
        let job = self.spawn(&format!("exec {command}"));
        job.ready();
        job
    }

    /// Starts a script. It runs until it ends or the scenario does, even if the job is dropped.
    #[track_caller]
    pub fn spawn(&self, script: &str) -> Job {
        static JOBS: AtomicUsize = AtomicUsize::new(1);
        let id = format!("{:03}-{}", JOBS.fetch_add(1, Ordering::Relaxed), self.name);
        self.watch.note(format_args!("{id}$ {:.300}", script.trim()));
        let stem = format!("jobs/{id}");
        fs::write(format!("{stem}.sh"), script).expect("writing a job's script");
        self.watch.follow(format!("{stem}.err"), PROGRAM_ALARMS);
        let process = match &self.guest {
            Some(guest) => {
                writeln!(&guest.control, "{stem}").expect("sending a job to the guest");
                Process::Guest(guest.clone())
            }
            None => Process::Host(RefCell::new(start_on_host(&stem).expect("starting bash"))),
        };
        Job { id, shell: self.clone(), process }
    }
}

fn start_on_host(stem: &str) -> std::io::Result<Child> {
    Command::new("bash")
        .args(["-euo", "pipefail", &format!("{stem}.sh")])
        .stdin(Stdio::null())
        .stdout(File::create(format!("{stem}.out"))?)
        .stderr(File::create(format!("{stem}.err"))?)
        .process_group(0)
        .spawn()
}

/// A script that was started.
pub struct Job {
    id: String,
    shell: Shell,
    process: Process,
}

enum Process {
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

    /// The hundredths of a second of processor time that a job from [`Shell::serve`] uses next.
    #[track_caller]
    pub fn ticks_in(&self, seconds: u32) -> u32 {
        let pid = match &self.process {
            Process::Host(child) => child.borrow().id().to_string(),
            Process::Guest(_) => format!("$(< /run/{}.pid)", self.id),
        };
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
