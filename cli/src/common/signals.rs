//! The thread that turns this process's signals into a request to stop, and sees that it is obeyed.

use std::ffi::c_int;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ferrib::verbs::lock;
use ferrib::verbs::runtime::{Runtime, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::backend::{Handle, SignalDelivery};
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::stop::{ENFORCE_INTERVAL, Interrupted};
use super::{Stop, Stream, resources, temporary};

/// How long a cancelled command has to unwind, before the process ends without it.
pub const UNWIND_TIMEOUT: Duration = Duration::from_secs(2);
/// The same for a server, whose orderly stop includes that of its adapter's firmware.
pub const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(30);
/// `timeout`, systemd and a terminal that hangs up each send two signals for one request.
const SAME_REQUEST: Duration = Duration::from_millis(250);

type Delivery = SignalDelivery<UnixStream, WithRawSiginfo>;

pub struct Signals {
    handle: Handle,
    stop: Arc<Stop>,
    stderr: Stream,
    /// The signal that made the request, and when.
    first: OnceLock<(c_int, Instant)>,
    unwind_timeout: Mutex<Duration>,
    /// While there is a queue, signals go there and ask nothing of the command.
    diverted: Mutex<Option<Vec<Caught>>>,
    diverted_ready: Signal,
    /// If there is one, SIGHUP raises it and asks nothing else of the command.
    hangup: OnceLock<Arc<Signal>>,
}

#[derive(Clone, Copy)]
pub struct Caught {
    pub number: c_int,
    /// Whether the kernel sent it, as it does for a terminal, rather than a process.
    pub is_from_kernel: bool,
}

impl Signals {
    /// Catches SIGHUP, SIGINT and SIGTERM, but for any that the process was started to ignore.
    pub fn catch(stop: Arc<Stop>, stderr: Stream) -> io::Result<Arc<Self>> {
        // With SIGXFSZ caught, a file that outgrows `ulimit -f` is an error like any other.
        let wanted = [SIGHUP, SIGINT, SIGTERM, SIGXFSZ].into_iter().filter(|it| !is_ignored(*it));
        let (reader, writer) = UnixStream::pair()?;
        let delivery = Delivery::with_pipe(reader, writer, WithRawSiginfo, wanted)?;
        let signals = Arc::new(Self {
            handle: delivery.handle(),
            stop,
            stderr,
            first: OnceLock::new(),
            unwind_timeout: Mutex::new(Duration::ZERO),
            diverted: Mutex::new(None),
            diverted_ready: Signal::new()?,
            hangup: OnceLock::new(),
        });
        let shared = Arc::clone(&signals);
        resources::spawn("signals", move || shared.follow(delivery))?;
        Ok(signals)
    }

    /// The command now holds something that its destructors should give back, such as an adapter.
    /// Until then, a signal ends the process at once.
    pub fn wait_for_unwinding(&self, timeout: Duration) {
        let mut longest = lock(&self.unwind_timeout);
        *longest = timeout.max(*longest);
    }

    fn follow(&self, mut delivery: Delivery) {
        let runtime = Runtime::system();
        loop {
            let signals = delivery.get_read().as_fd();
            match self.stop.is_requested() {
                true => runtime.wait(&[signals], runtime.deadline(ENFORCE_INTERVAL)),
                false => {
                    runtime.wait(&[signals, self.stop.as_fd()], runtime.deadline(Duration::MAX))
                }
            };
            for signal in delivery.pending() {
                let is_from_kernel = signal.si_code > libc::SI_USER;
                self.handle(Caught { number: signal.si_signo, is_from_kernel });
            }
            let Some(overdue) = self.stop.enforce() else { continue };
            if overdue >= *lock(&self.unwind_timeout) {
                self.end_process();
            }
        }
    }

    fn handle(&self, signal: Caught) {
        let mut diverted = lock(&self.diverted);
        if let Some(queue) = diverted.as_mut().filter(|_| signal.number != SIGXFSZ) {
            queue.push(signal);
            self.diverted_ready.raise();
        } else if let Some(hangup) = self.hangup.get().filter(|_| signal.number == SIGHUP) {
            hangup.raise();
        } else if ![SIGCHLD, SIGXFSZ].contains(&signal.number) {
            let (_, since) = self.first.get_or_init(|| (signal.number, Instant::now()));
            if since.elapsed() > SAME_REQUEST {
                self.end_process();
            }
            self.stop.request();
        }
    }

    /// Ends the process as the command would have, without its help.
    fn end_process(&self) -> ! {
        self.stop.cancellation().cancel();
        temporary::remove_all();
        let Err(error) = self.stop.ending() else { signal_hook::low_level::exit(0) };
        if error.is::<Interrupted>() {
            self.die();
        }
        _ = (&self.stderr).write_all(format!("error: {error}\n").as_bytes());
        signal_hook::low_level::exit(1)
    }

    /// Dies of the signal that made the request, if one did, so that a shell stops its script too.
    pub fn die(&self) {
        let Some(&(number, _)) = self.first.get() else { return };
        // SAFETY: the default action runs no code of this process.
        unsafe { libc::signal(number, libc::SIG_DFL) };
        _ = signal_hook::low_level::raise(number);
        // The first process of a container is immune to default actions.
        signal_hook::low_level::exit(128 + number)
    }

    /// What SIGHUP raises from now on, even under `nohup`.
    pub fn take_hangups(&self) -> io::Result<Arc<Signal>> {
        let signal = Arc::new(Signal::new()?);
        let signal = Arc::clone(self.hangup.get_or_init(|| signal));
        self.handle.add_signal(SIGHUP)?;
        Ok(signal)
    }

    /// Takes all signals, and SIGCHLD and SIGQUIT too, for a command that runs another program.
    pub fn divert(&self) -> super::Result<Diverted<'_>> {
        self.handle.add_signal(SIGCHLD)?;
        if !is_ignored(SIGQUIT) {
            self.handle.add_signal(SIGQUIT)?;
        }
        let mut diverted = lock(&self.diverted);
        if self.first.get().is_some() {
            return Err(Interrupted.into());
        }
        *diverted = Some(Vec::new());
        Ok(Diverted(self))
    }
}

/// Its descriptor is readable while it has signals. Dropping it gives them back to the command.
pub struct Diverted<'a>(&'a Signals);

impl Diverted<'_> {
    pub fn take(&self) -> Vec<Caught> {
        self.0.diverted_ready.clear();
        lock(&self.0.diverted).as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl AsFd for Diverted<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.diverted_ready.as_fd()
    }
}

impl Drop for Diverted<'_> {
    fn drop(&mut self) {
        *lock(&self.0.diverted) = None;
    }
}

fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in `action`, for which zeros are valid too.
    let action = unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}
