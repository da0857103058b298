//! Running scripts, alike on the host and in a guest.
//!
//! A job is the files `jobs/NNN-MACHINE.{sh,out,err}` in the scenario's folder, which guests share.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::job::{Job, Output, Process};
use crate::watch::{PROGRAM_ALARMS, Watch, last_lines};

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
    pub(crate) guest: Option<Rc<Remote>>,
}

/// The way to a guest's first process, and the QEMU that must live for it to answer.
pub(crate) struct Remote {
    control: UnixStream,
    pub(crate) qemu: Job,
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
