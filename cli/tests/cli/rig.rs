//! Runs the program as a user would, with a private run directory and no environment.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

/// How long anything may take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until something is so.
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A working directory whose fabrics no other test can see.
pub struct Rig(TempDir);

impl Rig {
    pub fn new() -> Self {
        // Not TMPDIR, which may be too long for the path of a socket.
        Self(tempfile::tempdir_in("/tmp").unwrap())
    }

    /// A file in the directory that commands run in.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// The names in that directory, in order.
    pub fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(&self.0).unwrap();
        let mut names =
            Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    pub fn fifo(&self, name: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.path(name), 0o600.into()).unwrap();
    }

    /// `ferrib` with the words of `line`, for a test that must adjust it before [`Job::start`].
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrib"));
        command.args(line.split_whitespace()).current_dir(&self.0).env_clear();
        command.env("FERRIB_RUN_DIR", self.path("run"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The tests may have been started by `nohup`, or in the background of a script.
        let obey_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT] {
                // SAFETY: the default action runs no code of this process.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(obey_signals) };
        command
    }

    /// Starts a command in the background.
    pub fn spawn(&self, line: &str) -> Job {
        Job::start(self.command(line))
    }

    /// Starts a serving command, and waits until it is ready.
    pub fn serve(&self, line: &str) -> Job {
        let mut job = self.spawn(line);
        job.ready();
        job
    }

    /// Runs a command that must succeed, and gives its standard output.
    pub fn run(&self, line: &str) -> String {
        self.spawn(line).exits(0).stdout()
    }

    /// Runs a command with `--json`, and gives the one value that it prints.
    pub fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }

    /// Runs a command that must exit with `code` and say `complaint`.
    pub fn fails(&self, line: &str, code: i32, complaint: &str) {
        let stderr = self.spawn(line).exits(code).stderr();
        assert!(stderr.contains(complaint), "`ferrib {line}` did not say {complaint:?}:\n{stderr}");
    }
}

/// What a process has written to a stream so far.
struct Output {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Output {
    fn of(stream: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = stream.map(|stream| {
            std::thread::spawn(move || {
                let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
                while stream.read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
                    sink.lock().unwrap().append(&mut line);
                }
            })
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

/// A running command. Dropping it kills the process.
pub struct Job {
    name: String,
    child: Child,
    stdout: Output,
    stderr: Output,
}

impl Job {
    pub fn start(mut command: Command) -> Self {
        let name = format!("{:?}", command.get_args().collect::<Vec<_>>());
        let die_with_test = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_test) };
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (Output::of(child.stdout.take()), Output::of(child.stderr.take()));
        Self { name, child, stdout, stderr }
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits for the line that starts with `ready`, and gives the rest of it.
    pub fn ready(&mut self) -> String {
        let line = self.line_that(|line| line.starts_with("ready"));
        line["ready".len()..].trim().to_owned()
    }

    /// Waits for a line, on either stream, that contains `text`.
    pub fn says(&mut self, text: &str) -> String {
        self.line_that(|line| line.contains(text))
    }

    fn line_that(&mut self, wanted: impl Fn(&str) -> bool) -> String {
        self.wait_for("print the expected line", |job| {
            let ended = job.status().is_some();
            let said = job.stdout() + &job.stderr();
            let line = said.lines().find(|line| wanted(line)).map(str::to_owned);
            assert!(line.is_some() || !ended, "{} has ended, having said:\n{said}", job.name);
            line
        })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Ends the process at once, if it still runs.
    pub fn kill(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }

    /// Waits for the process to end, however it does.
    pub fn wait(&mut self) -> ExitStatus {
        let status = self.wait_for("end", Self::status);
        // The second is how a verdict of the model is logged.
        for fault in ["panicked", "software adapter: "] {
            assert!(!self.stderr().contains(fault), "{}:\n{}", self.name, self.stderr());
        }
        status
    }

    /// Waits for the process to exit with `code`.
    pub fn exits(&mut self, code: i32) -> &mut Self {
        let status = self.wait();
        assert_eq!(status.code(), Some(code), "{} ({status}):\n{}", self.name, self.stderr());
        self
    }

    /// Asks a serving command to stop, which it must do in order.
    pub fn stop(&mut self) -> &mut Self {
        self.signal(Signal::TERM);
        self.exits(0)
    }

    /// How it ended, if it has. Its output is then complete.
    fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap()?;
        let readers = [self.stdout.reader.take(), self.stderr.reader.take()];
        readers.into_iter().flatten().for_each(|reader| reader.join().unwrap());
        Some(status)
    }

    fn wait_for<T>(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(value) = done(self) {
                return value;
            }
            assert!(Instant::now() < deadline, "{} did not {what}:\n{}", self.name, self.stderr());
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
    }
}
