//! SRP's fences: two hosts write without pause, take a reservation from each other, and lose and
//! regain their place in the LUN's ACL. No write may land from a host that is known to be out.
//!
//! A port has one target, so this one is on the client's node, and its hosts are on the server's.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use ferrib::srp::ReservationType::WriteExclusive;
use ferrib::srp::internal::{Acl, LunConfig, reconfigure, start_target};
use ferrib::srp::scsi::Status;
use ferrib::srp::{Backend, Disk, Error, Initiator, InitiatorId, Request, Target, TargetAddress};
use ferrib::verbs::{BufferPool, Port, lock};
use ferrib::wire::Guid;
use tokio::runtime::Handle;

use super::{CLIENT, Outcome, Workload};

const BLOCK: usize = 512;
/// Each is a host's key, its ID's extension, and the block that it writes.
const HOSTS: [u64; 2] = [1, 2];
const PATIENCE: Duration = Duration::from_secs(3);

/// A disk that keeps only its reservations, and judges each write.
#[derive(Default)]
pub struct Judge(pub Mutex<Rules>);

#[derive(Default)]
pub struct Rules {
    /// Who holds the reservation, unless a change is under way or has failed.
    holder: Option<u64>,
    revoked: Option<u64>,
    pub record: Vec<u8>,
    /// A panic here would be only a failed write.
    breach: Option<String>,
}

impl Backend for Judge {
    fn size(&self) -> u64 {
        3 * BLOCK as u64
    }

    fn identity(&self) -> u64 {
        3
    }

    fn read_at(&self, buffer: &mut [u8], _: u64) -> io::Result<()> {
        buffer.fill(0);
        Ok(())
    }

    fn write_at(&self, _: &[u8], offset: u64) -> io::Result<()> {
        let (host, mut rules) = (offset / BLOCK as u64, lock(&self.0));
        if rules.holder.is_some_and(|holder| holder != host) || rules.revoked == Some(host) {
            rules.breach = Some(format!("a write of host {host} has got past its fence"));
        }
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn saved_reservations(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(Some(lock(&self.0).record.clone()))
    }

    fn save_reservations(&self, record: &[u8]) -> io::Result<()> {
        lock(&self.0).record = record.into();
        Ok(())
    }
}

struct Host {
    initiator: Initiator,
    disk: Disk,
    buffers: BufferPool,
}

impl Host {
    fn connect(port: &Port, target: TargetAddress) -> Outcome<Self> {
        let builder = Initiator::builder().path(port, &target).depth(1).channels(1);
        let mut initiator =
            builder.command_timeout(PATIENCE).reconnect_timeout(PATIENCE).connect()?;
        Ok(Self { disk: initiator.open(0)?, buffers: initiator.pool(BLOCK, 1)?, initiator })
    }

    fn take_over(&mut self, key: u64) -> Result<(), Error> {
        let Self { initiator, disk, .. } = self;
        initiator.register(disk, key, true)?;
        for other in initiator.registered_keys(disk)?.into_iter().filter(|it| *it != key) {
            initiator.preempt(disk, other, WriteExclusive)?;
        }
        initiator.reserve(disk, WriteExclusive)
    }
}

fn is_conflict(error: &Error) -> bool {
    matches!(error, Error::Status { status: Status::RESERVATION_CONFLICT, .. })
}

#[derive(Default)]
pub struct Fencing {
    pub judge: Arc<Judge>,
    target: Option<Target>,
    address: Option<TargetAddress>,
    hosts_port: Option<Guid>,
    hosts: [Option<Host>; 2],
    /// How many takeovers have begun. A write's tag is this number at its start.
    takeovers: u64,
    /// The writes of a known holder.
    successes: u64,
}

impl Fencing {
    fn luns(&self, guid: Guid, revoked: Option<u64>) -> Vec<LunConfig> {
        let hosts = HOSTS.into_iter().filter(|host| Some(*host) != revoked);
        let acl =
            Acl { anyone: false, allowed: hosts.map(|it| InitiatorId::new(it, guid)).collect() };
        vec![LunConfig::new(0, self.judge.clone(), BLOCK as u32, acl).unwrap()]
    }

    fn revoke(&mut self, revoked: Option<u64>) {
        let Some(luns) = self.hosts_port.map(|guid| self.luns(guid, revoked)) else { return };
        lock(&self.judge.0).revoked = None;
        if let Some(target) = &mut self.target {
            reconfigure(target, luns).unwrap();
        }
        lock(&self.judge.0).revoked = revoked;
    }

    fn take_over(&mut self, index: usize) {
        let host = self.hosts[index].as_mut().filter(|it| it.initiator.active_path().is_some());
        let Some(host) = host else { return };
        self.takeovers += 1;
        let was_known = lock(&self.judge.0).holder.take().is_some();
        match host.take_over(HOSTS[index]) {
            Ok(()) => lock(&self.judge.0).holder = Some(HOSTS[index]),
            Err(error) => {
                assert!(!(was_known && is_conflict(&error)), "a takeover is refused: {error}");
                tracing::info!("a takeover failed: {error}");
            }
        }
    }

    fn collect(&mut self, index: usize) {
        let Some(completion) = self.hosts[index].as_mut().and_then(|it| it.initiator.poll()) else {
            return;
        };
        let is_holder = lock(&self.judge.0).holder == Some(HOSTS[index]);
        let has_held = is_holder && completion.tag() == self.takeovers;
        match completion.check() {
            Ok(()) => self.successes += u64::from(has_held),
            Err(error) if is_conflict(&error) => assert!(!has_held, "the holder is fenced out"),
            Err(error) => {
                tracing::info!("host {} logs out: {error}", HOSTS[index]);
                drop(completion);
                self.hosts[index] = None;
            }
        }
    }

    fn act(&mut self, random: &mut Rng) {
        let Rules { holder, revoked, .. } = *lock(&self.judge.0);
        let index = random.usize(..HOSTS.len());
        match random.u8(..64) {
            0 if revoked.is_none() => self.revoke(Some(HOSTS[index])),
            0..16 if revoked.is_some() => self.revoke(None),
            16..32 if holder.is_none() => self.take_over(index),
            16..20 => self.take_over(index),
            _ => {}
        }
        if let Some(host) = self.hosts[index].as_mut().filter(|it| it.initiator.pending() == 0) {
            let buffer = host.buffers.take().expect("a buffer has not come back");
            let write = Request::write(&host.disk, HOSTS[index] * BLOCK as u64, buffer);
            host.initiator.submit(write.tag(self.takeovers)).unwrap();
        }
    }
}

impl Workload for Fencing {
    fn start(&mut self, side: usize, port: &Port, _: &Handle) -> Outcome {
        let revoked = lock(&self.judge.0).revoked;
        if side == CLIENT {
            if let Some(guid) = self.hosts_port.filter(|_| self.target.is_none()) {
                let target = start_target(Target::builder().port(port), self.luns(guid, revoked))?;
                self.address = Some(self.target.insert(target).address().clone());
            }
            return Ok(());
        }
        self.hosts_port = Some(port.attributes()?.guid);
        let Some(address) = &self.address else { return Ok(()) };
        for (host, key) in self.hosts.iter_mut().zip(HOSTS) {
            if host.is_none() && revoked != Some(key) {
                *host = Some(Host::connect(port, address.clone().with_initiator_ext(key))?);
            }
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            CLIENT => self.target = None,
            _ => self.hosts = Default::default(),
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        let breach = lock(&self.judge.0).breach.take();
        assert_eq!(breach, None);
        let revoked = lock(&self.judge.0).revoked;
        (0..HOSTS.len()).for_each(|index| self.collect(index));
        match random {
            Some(random) => self.act(random),
            None if revoked.is_some() => self.revoke(None),
            None => {}
        }
        self.hosts.iter_mut().flatten().for_each(|host| _ = host.initiator.arm());
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        let pending = self.hosts.each_ref().map(|it| Some(it.as_ref()?.initiator.pending()));
        (pending != [Some(0); 2]).then(|| format!("has hosts with {pending:?} requests pending"))
    }
}
