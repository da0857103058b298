//! SRP: random reads, writes, unmaps, zeroings and flushes, checked against what each block may hold.
//! Meanwhile the target is reloaded, and a second LUN comes and goes.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use ferrib::srp::internal::{Acl, LunConfig, reconfigure, start_target, write_same};
use ferrib::srp::{Backend, Completion, Disk, Error, Initiator, Request, Target, TargetAddress};
use ferrib::verbs::{BufferPool, Port};
use tokio::runtime::Handle;

use super::fencing::Judge;
use super::{Outcome, SERVER, Sabotage, Workload};

const BLOCK: usize = 512;
/// The disk is cut into extents, each of which has at most one request pending.
const EXTENTS: usize = 6;
const EXTENT_BLOCKS: usize = 12;
const BLOCKS: usize = EXTENTS * EXTENT_BLOCKS;
const EXTENT: usize = EXTENT_BLOCKS * BLOCK;

/// A disk that outlives its target, with a cache that may not.
pub struct Memory(pub Mutex<Contents>);

pub struct Contents {
    pub cached: Vec<u8>,
    stable: Vec<u8>,
    crashes: u128,
    /// What happens to every write.
    pub sabotage: Option<Sabotage>,
    /// A write that the sabotage is yet to carry out, and its offset.
    late: Option<(Vec<u8>, usize)>,
    /// The tag of each extent's last unmap or zeroing.
    erasures: [u64; EXTENTS],
}

impl Contents {
    fn store(&mut self, data: &[u8], offset: usize) {
        self.cached[offset..][..data.len()].copy_from_slice(data);
    }
}

impl Memory {
    fn stable_version(&self, block: usize) -> u64 {
        u64::from_be_bytes(*self.0.lock().unwrap().stable[block * BLOCK..].first_chunk().unwrap())
    }

    fn crashes(&self) -> u128 {
        self.0.lock().unwrap().crashes
    }

    fn crash(&self) {
        let mut contents = self.0.lock().unwrap();
        contents.cached = contents.stable.clone();
        contents.crashes += 1;
    }
}

impl Backend for Memory {
    fn size(&self) -> u64 {
        (EXTENTS * EXTENT) as u64
    }

    fn identity(&self) -> u64 {
        1
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.copy_from_slice(&self.0.lock().unwrap().cached[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        // Zeros would not tell one zeroing from another.
        if data.iter().all(|&byte| byte == 0) {
            return self.discard(offset, data.len() as u64);
        }
        let mut contents = self.0.lock().unwrap();
        let offset = offset as usize;
        match (contents.sabotage, &contents.late) {
            (Some(Sabotage::Lose), _) => return Ok(()),
            (Some(Sabotage::Reorder), None) => {
                contents.late = Some((data.into(), offset));
                return Ok(());
            }
            _ => contents.store(data, offset),
        }
        // It lands on top of the next write to its place.
        if let Some((older, _)) = contents.late.take_if(|late| late.1 == offset) {
            contents.store(&older, offset);
        } else if contents.sabotage == Some(Sabotage::Duplicate) {
            contents.late.get_or_insert((data.into(), offset));
        }
        Ok(())
    }

    /// Freed blocks may hold anything, so they hold what a write with the same tag would.
    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let tag = self.0.lock().unwrap().erasures[offset as usize / EXTENT];
        let blocks = offset as usize / BLOCK..(offset + len) as usize / BLOCK;
        self.write_at(&Vec::from_iter(blocks.flat_map(|block| contents(tag, block))), offset)
    }

    fn flush(&self) -> io::Result<()> {
        let mut contents = self.0.lock().unwrap();
        contents.stable = contents.cached.clone();
        Ok(())
    }

    fn write_verifier(&self) -> Option<u128> {
        Some(self.crashes())
    }
}

/// Reads and writes are numbered from 1.
const FLUSH: u64 = 0;

/// What write number `version` puts in a block. The disk starts as version 0.
fn contents(version: u64, block: usize) -> Vec<u8> {
    [version, block as u64].map(u64::to_be_bytes).concat().repeat(BLOCK / 16)
}

#[derive(Clone, Copy)]
struct Pending {
    tag: u64,
    blocks: usize,
    write: bool,
    /// Whether the write is an unmap, which has no buffer.
    unmap: bool,
}

struct Client {
    initiator: Initiator,
    disk: Disk,
    buffers: BufferPool,
    pending: [Option<Pending>; EXTENTS],
    /// For each block, its last write that succeeded and that no flush has called lost.
    written: [u64; BLOCKS],
    /// What `written` was when the pending flush was submitted.
    flushing: Option<[u64; BLOCKS]>,
    crashes_before: u128,
}

impl Client {
    /// The initiator has just the requests that have not completed, and just their buffers.
    fn check_pending(&self) {
        let transfers = self.pending.iter().flatten().count();
        let requests = transfers + usize::from(self.flushing.is_some());
        assert_eq!(self.initiator.pending(), requests, "a request ended with no completion");
        let buffers = self.pending.iter().flatten().filter(|it| !it.unmap).count();
        assert_eq!(self.buffers.available() + buffers, EXTENTS, "a buffer has not come back");
    }
}

pub struct Storage {
    pub memory: Arc<Memory>,
    spare: Arc<Judge>,
    target: Option<Target>,
    address: Option<TargetAddress>,
    client: Option<Client>,
    /// For each block, its last write that succeeded, and every later one.
    versions: Vec<Vec<u64>>,
    /// What each block fell back to in a crash, until a write from after that succeeds.
    survivors: [Option<u64>; BLOCKS],
    last_tag_before_crash: u64,
    seed: u64,
    last_tag: u64,
    successes: u64,
    /// What happens to the next completion of a read or a write, or if `true` of a flush.
    pub sabotage: Option<(Sabotage, bool)>,
}

impl Storage {
    pub fn new(seed: u64) -> Self {
        let stable: Vec<_> = (0..BLOCKS).flat_map(|it| contents(0, it)).collect();
        let contents = Contents {
            cached: stable.clone(),
            stable,
            crashes: 0,
            sabotage: None,
            late: None,
            erasures: [0; EXTENTS],
        };
        Self {
            memory: Arc::new(Memory(Mutex::new(contents))),
            spare: Arc::default(),
            target: None,
            address: None,
            client: None,
            versions: vec![vec![0]; BLOCKS],
            survivors: [None; BLOCKS],
            last_tag_before_crash: 0,
            seed,
            last_tag: 0,
            successes: 0,
            sabotage: None,
        }
    }

    fn check(&self, first_block: usize, bytes: &[u8]) {
        for (block, found) in (first_block..).zip(bytes.chunks(BLOCK)) {
            let versions = &self.versions[block];
            let mut possible = versions.iter().chain(&self.survivors[block]);
            let known = possible.any(|&version| contents(version, block) == found);
            assert!(known, "block {block} starts {:?}, but may be {versions:?}", &found[..16]);
        }
    }

    fn finish_flush(&mut self, completion: &Completion) {
        let client = self.client.as_mut().unwrap();
        let covered = client.flushing.take().expect("a flush ended twice, or was never made");
        match completion.status() {
            Ok(()) => {
                for (block, version) in covered.into_iter().enumerate() {
                    let stable = self.memory.stable_version(block);
                    assert!(stable >= version, "block {block} is flushed without write {version}");
                }
            }
            Err(Error::WritesLost { .. }) => {
                assert!(self.memory.crashes() > client.crashes_before, "no write was lost");
                client.initiator.accept_lost_writes(&client.disk);
                client.written = [0; BLOCKS];
            }
            Err(error) => tracing::info!("a flush failed: {error}"),
        }
    }

    fn flush(&mut self) {
        if let Some(client) = self.client.as_mut().filter(|it| it.flushing.is_none()) {
            client.initiator.submit(Request::flush(&client.disk).tag(FLUSH)).unwrap();
            client.flushing = Some(client.written);
        }
    }

    fn finish(&mut self, completion: &Completion) {
        if completion.tag() == FLUSH {
            return self.finish_flush(completion);
        }
        let Client { pending, written, .. } = self.client.as_mut().unwrap();
        let extent = pending.iter().position(|it| it.is_some_and(|it| it.tag == completion.tag()));
        let extent = extent.expect("a request ended twice, or was never made");
        let Pending { tag, blocks, write, .. } = pending[extent].take().unwrap();
        if let Err(error) = completion.status() {
            return tracing::info!("request {tag} failed: {error}");
        }
        let first = extent * EXTENT_BLOCKS;
        if write {
            self.versions[first..first + blocks].fill(vec![tag]);
            written[first..first + blocks].fill(tag);
            if tag > self.last_tag_before_crash {
                self.survivors[first..first + blocks].fill(None);
            }
        } else {
            assert_eq!(completion.bytes().len(), blocks * BLOCK);
            self.check(first, completion.bytes());
        }
        self.successes += 1;
    }

    fn submit(&mut self, random: &mut Rng) {
        let extent = random.usize(..EXTENTS);
        let Some(client) = self.client.as_mut().filter(|it| it.pending[extent].is_none()) else {
            return;
        };
        self.last_tag += 1;
        let (tag, blocks, write) = (self.last_tag, random.usize(1..=EXTENT_BLOCKS), random.bool());
        let (offset, first) = ((extent * EXTENT) as u64, extent * EXTENT_BLOCKS);
        let erases = write && random.u8(..4) == 0;
        if erases {
            self.memory.0.lock().unwrap().erasures[extent] = tag;
        }
        let (unmap, len) = (erases && random.bool(), (blocks * BLOCK) as u64);
        let buffer = || client.buffers.take().expect("a buffer has not come back");
        let request = if unmap {
            Request::unmap(&client.disk, offset, len)
        } else if erases {
            write_same(&client.disk, offset, len, buffer())
        } else {
            let mut buffer = buffer();
            let data: Vec<_> = (first..first + blocks).flat_map(|it| contents(tag, it)).collect();
            buffer.set_contents(&data).unwrap();
            let transfer = if write { Request::write } else { Request::read };
            transfer(&client.disk, offset, buffer)
        };
        client.initiator.submit(request.fua(tag % 8 == 0).tag(tag)).unwrap();
        client.pending[extent] = Some(Pending { tag, blocks, write, unmap });
        if write {
            self.versions[first..first + blocks].iter_mut().for_each(|it| it.push(tag));
        }
    }

    fn luns(&self, has_spare: bool) -> Vec<LunConfig> {
        let lun = |number, backend: Arc<dyn Backend>| {
            let anyone = Acl { anyone: true, ..Acl::default() };
            LunConfig::new(number, backend, BLOCK as u32, anyone).unwrap()
        };
        let mut luns = vec![lun(0, self.memory.clone())];
        luns.extend(has_spare.then(|| lun(1, self.spare.clone())));
        luns
    }

    fn connect(&self, port: &Port, address: &TargetAddress) -> Outcome<Client> {
        let builder = Initiator::builder().path(port, address).depth(EXTENTS + 1);
        let builder =
            builder.channels(1 + self.seed as usize % 2).immediate_data(self.seed % 4 < 2);
        let patience = Duration::from_secs([3, 10, 30][self.seed as usize % 3]);
        let mut initiator =
            builder.command_timeout(patience).reconnect_timeout(patience).connect()?;
        let (disk, buffers) = (initiator.open(0)?, initiator.pool(EXTENT, EXTENTS)?);
        Ok(Client {
            initiator,
            disk,
            buffers,
            pending: [None; EXTENTS],
            written: [0; BLOCKS],
            flushing: None,
            crashes_before: self.memory.crashes(),
        })
    }
}

impl Workload for Storage {
    fn start(&mut self, side: usize, port: &Port, _: &Handle) -> Outcome {
        match (side, &self.address) {
            (SERVER, _) if self.target.is_none() => {
                let target = start_target(Target::builder().port(port), self.luns(false))?;
                self.address = Some(self.target.insert(target).address().clone());
            }
            (SERVER, _) | (_, None) => {}
            (_, Some(_)) if self.client.is_some() => {}
            (_, Some(address)) => self.client = Some(self.connect(port, address)?),
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            SERVER => {
                // Half the time, its host goes down with it.
                if self.last_tag.is_multiple_of(2) {
                    self.memory.crash();
                    self.survivors = std::array::from_fn(|it| Some(self.memory.stable_version(it)));
                    self.last_tag_before_crash = self.last_tag;
                }
                self.target = None;
            }
            _ => self.client = None,
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        while let Some(completion) = self.client.as_mut().and_then(|it| it.initiator.poll()) {
            let is_flush = completion.tag() == FLUSH;
            let deliveries = match self.sabotage.take_if(|it| it.1 == is_flush) {
                Some((Sabotage::Lose, _)) => 0,
                Some((Sabotage::Duplicate, _)) => 2,
                // Requests may complete in any order.
                Some((Sabotage::Reorder, _)) | None => 1,
            };
            (0..deliveries).for_each(|_| self.finish(&completion));
        }
        // Checked at each step, since the client may be gone before the calm.
        self.client.iter().for_each(Client::check_pending);
        if let Some(random) = random {
            (0..random.u8(..3)).for_each(|_| self.submit(random));
            if random.u8(..12) == 0 {
                self.flush();
            }
            if random.u8(..16) == 0 {
                let luns = self.luns(random.bool());
                self.target.iter_mut().for_each(|it| reconfigure(it, luns.clone()).unwrap());
            }
        }
        // A program that then sleeps says so, which also sends off what it has submitted.
        self.client.iter_mut().for_each(|client| _ = client.initiator.arm());
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        // A failure under the lock would poison it, and the target's last flush would then abort.
        let cached = self.memory.0.lock().unwrap().cached.clone();
        self.check(0, &cached);
        let Some(client) = &self.client else { return Some("is not logged in".into()) };
        let pending = client.initiator.pending();
        (pending > 0).then(|| format!("has {pending} requests pending"))
    }
}
