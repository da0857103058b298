//! Whether a port at either end of a path is down, which the transport takes seconds to notice.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_mad::{Inbox, MadPort, Pending, Sa};
use ferrib_verbs::internal::services::{self, Service, ServiceHandle};
use ferrib_verbs::runtime::{Signal, earliest};
use ferrib_verbs::{Event, Port, PortChange, lock};
use ferrib_wire::Gid;
use ferrib_wire::mad::smp::PortState;
use ferrib_wire::mad::{Notice, Trap};

use crate::Error;

/// After the SA has refused a subscription, or has not answered.
const SUBSCRIBE_AGAIN: Duration = Duration::from_secs(30);

/// Says that some path's link has changed. The flag spares the datapath a system call.
pub(super) struct LinkNews {
    is_raised: AtomicBool,
    signal: Signal,
}

impl LinkNews {
    pub fn new() -> Result<Arc<Self>, Error> {
        let signal = Signal::new().map_err(Error::system)?;
        Ok(Arc::new(Self { is_raised: AtomicBool::new(false), signal }))
    }

    fn raise(&self) {
        // In this order, so that the signal is never left raised without the flag.
        self.signal.raise();
        self.is_raised.store(true, SeqCst);
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.is_raised.load(SeqCst)
    }

    pub fn clear(&self) {
        self.is_raised.store(false, SeqCst);
        self.signal.clear();
    }
}

impl AsFd for LinkNews {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Ends {
    is_ours_down: bool,
    is_theirs_down: bool,
    /// The target's port, once it is known.
    theirs: Option<Gid>,
}

/// Watches one path, on its adapter's control task.
pub(super) struct Link {
    ends: Arc<Mutex<Ends>>,
    _service: ServiceHandle,
}

impl Link {
    pub fn watch(port: &Port, theirs: Option<Gid>, news: &Arc<LinkNews>) -> Self {
        let ends = Ends { is_ours_down: false, is_theirs_down: false, theirs };
        let ends = Arc::new(Mutex::new(ends));
        // Ethernet has no SA. This comes first, so that the service is stepped after the one that
        // receives the reports.
        let sa = MadPort::open(port).and_then(|mad| mad.sa()).ok();
        let watcher = Watcher {
            port: port.number(),
            sa,
            subscriptions: [Trap::GID_OUT_OF_SERVICE, Trap::GID_IN_SERVICE]
                .map(|trap| (trap, Subscription::Due(None))),
            ends: Arc::clone(&ends),
            news: Arc::clone(news),
        };
        let _service = services::start(port.device(), watcher);
        let is_down = port.attributes().is_ok_and(|it| it.state != PortState::ACTIVE);
        lock(&ends).is_ours_down |= is_down;
        Self { ends, _service }
    }

    /// Why the path cannot work, if a port is known to be down.
    pub fn failure(&self) -> Option<&'static str> {
        match *lock(&self.ends) {
            Ends { is_ours_down: true, .. } => Some("our port is down"),
            Ends { is_theirs_down: true, .. } => Some("the target's port has left the subnet"),
            _ => None,
        }
    }

    /// A login shows that both ports are up, whatever report was missed.
    pub fn note_login(&self, theirs: Gid) {
        *lock(&self.ends) =
            Ends { is_ours_down: false, is_theirs_down: false, theirs: Some(theirs) };
    }
}

enum Subscription {
    /// It is to be asked for, at that time or at once.
    Due(Option<Instant>),
    Asked(Pending<Inbox<Notice>>),
    Held(Inbox<Notice>),
}

impl Subscription {
    /// Returns when it needs another step.
    fn step(&mut self, sa: &Sa, trap: Trap, now: Instant) -> Option<Instant> {
        if matches!(*self, Self::Due(at) if at.is_none_or(|at| at <= now)) {
            *self = Self::Asked(sa.subscribe(trap));
        }
        if let Self::Asked(pending) = self {
            *self = pending.poll()?.map(Self::Held).unwrap_or_else(|error| {
                tracing::debug!("the SA will not report on the target's port for now: {error}");
                Self::Due(Some(now + SUBSCRIBE_AGAIN))
            });
        }
        if let Self::Due(at) = self { *at } else { None }
    }

    /// Takes all reports, and says whether one was about the port `gid`.
    fn has_named(&self, gid: Option<Gid>) -> bool {
        let Self::Held(inbox) = self else { return false };
        let notices = std::iter::from_fn(|| inbox.poll().ok()?);
        notices.filter(|notice| Some(notice.gid()) == gid).count() > 0
    }
}

struct Watcher {
    port: u8,
    sa: Option<Sa>,
    /// For ports that leave, and for those that come.
    subscriptions: [(Trap, Subscription); 2],
    ends: Arc<Mutex<Ends>>,
    news: Arc<LinkNews>,
}

impl Watcher {
    fn change(&self, change: impl FnOnce(&mut Ends)) {
        let mut ends = lock(&self.ends);
        let before = *ends;
        change(&mut ends);
        if *ends != before {
            self.news.raise();
        }
    }
}

impl Service for Watcher {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        let sa = self.sa.as_ref()?;
        let steps = self.subscriptions.iter_mut().map(|(trap, it)| it.step(sa, *trap, now));
        let due = steps.fold(None, earliest);
        let theirs = lock(&self.ends).theirs;
        let [has_left, has_come] = self.subscriptions.each_ref().map(|it| it.1.has_named(theirs));
        // If it has done both, the transport decides.
        if has_left || has_come {
            self.change(|ends| ends.is_theirs_down = !has_come);
        }
        due
    }

    fn on_event(&mut self, event: &Event, _: Instant) {
        match *event {
            Event::Port { port, .. } if port != self.port => {}
            Event::Port { change: PortChange::Down, .. } | Event::Fatal(_) => {
                self.change(|ends| ends.is_ours_down = true);
            }
            Event::Port { change: PortChange::Active, .. } => {
                // No report has reached us meanwhile.
                self.change(|ends| {
                    *ends = Ends { is_ours_down: false, is_theirs_down: false, ..*ends };
                });
                for (_, subscription) in &mut self.subscriptions {
                    if let Subscription::Due(at) = subscription {
                        *at = None;
                    }
                }
            }
            _ => {}
        }
    }
}
