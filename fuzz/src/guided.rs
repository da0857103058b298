//! Runs a target under libFuzzer, which keeps the inputs that reach new code. `.ci/fuzz` builds this.

use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, panic, process, thread};

use libfuzzer_sys as _;
use rustix::time::{ClockId, clock_gettime};

/// An input that takes longer is a finding.
const HANG_TIMEOUT: Duration = Duration::from_secs(120);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

static TARGET: OnceLock<fn(&[u8])> = OnceLock::new();
static INPUTS_STARTED: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        argc: *mut c_int,
        argv: *mut *const *const c_char,
        callback: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// Fuzzes `target` until the process has used `cpu_time`, and ends the process.
///
/// `directory` gets the corpus, which the next run starts from, and any input that fails.
pub(super) fn run(target: fn(&[u8]), samples: &[&[u8]], directory: &Path, cpu_time: Duration) -> ! {
    TARGET.set(target).expect("a process fuzzes one target");
    let corpus = directory.join("corpus");
    fs::create_dir_all(&corpus).unwrap();
    for (number, sample) in samples.iter().enumerate() {
        fs::write(corpus.join(format!("sample-{number}")), sample).unwrap();
    }
    let stop_file = directory.join("stop");
    _ = fs::remove_file(&stop_file);

    let arguments = [
        "fuzz".into(),
        format!("-artifact_prefix={}/", directory.display()).into(),
        format!("-stop_file={}", stop_file.display()).into(),
        format!("-seed={}", crate::seed()).into(),
        // libFuzzer's own timer works only on the main thread, and tests run on another.
        "-timeout=0".into(),
        // Slow targets get few runs, so let their inputs grow sooner.
        "-len_control=20".into(),
        corpus.into_os_string(),
    ];
    let arguments = arguments.map(|argument| CString::new(argument.into_vec()).unwrap());
    let pointers = arguments.each_ref().map(|argument| argument.as_ptr());

    abort_on_panic();
    thread::spawn(move || watch(cpu_time, stop_file));
    // SAFETY: these are as many C strings as the count says, and they outlive the call.
    let status = unsafe {
        LLVMFuzzerRunDriver(&mut (pointers.len() as c_int), &mut pointers.as_ptr(), feed)
    };
    process::exit(status)
}

unsafe extern "C" fn feed(input: *const u8, len: usize) -> c_int {
    INPUTS_STARTED.fetch_add(1, Ordering::Relaxed);
    // SAFETY: libFuzzer passes an allocation of `len` bytes, which it keeps during the call.
    let input = unsafe { std::slice::from_raw_parts(input, len) };
    TARGET.wait()(input);
    0
}

/// libFuzzer saves the current input when the process aborts. This covers every thread.
fn abort_on_panic() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        process::abort();
    }));
}

/// Stops libFuzzer after `cpu_time`, so that a busy machine does as much work as an idle one.
fn watch(cpu_time: Duration, stop_file: PathBuf) {
    let mut input = 0;
    let mut since = Instant::now();
    loop {
        thread::sleep(WATCH_INTERVAL);
        let current = INPUTS_STARTED.load(Ordering::Relaxed);
        if current != input {
            input = current;
            since = Instant::now();
        }
        assert!(since.elapsed() < HANG_TIMEOUT, "the target hangs");
        if Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap() >= cpu_time {
            // libFuzzer ignores an empty file.
            fs::write(&stop_file, "stop").unwrap();
        }
    }
}
