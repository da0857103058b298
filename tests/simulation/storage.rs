//! SRP: random reads and writes, checked against what each block may hold.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use ferrib::srp::{Backend, Completion, Disk, Initiator, Request, Target, TargetAddress};
use ferrib::verbs::{BufferPool, Port};

use super::{Outcome, SERVER, Workload};

const BLOCK: usize = 512;
/// The disk is cut into extents, each of which has at most one request pending.
const EXTENTS: usize = 6;
const EXTENT_BLOCKS: usize = 12;
const EXTENT: usize = EXTENT_BLOCKS * BLOCK;

/// A disk that outlives its target.
pub struct Memory(pub Mutex<Vec<u8>>);

impl Backend for Memory {
    fn size(&self) -> u64 {
        (EXTENTS * EXTENT) as u64
    }

    fn identity(&self) -> u64 {
        1
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.copy_from_slice(&self.0.lock().unwrap()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.0.lock().unwrap()[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}

/// What write number `version` puts in a block. The disk starts as version 0.
fn contents(version: u64, block: usize) -> Vec<u8> {
    [version, block as u64].map(u64::to_be_bytes).concat().repeat(BLOCK / 16)
}

#[derive(Clone, Copy)]
struct Pending {
    tag: u64,
    blocks: usize,
    write: bool,
}

struct Client {
    initiator: Initiator,
    disk: Disk,
    buffers: BufferPool,
    pending: [Option<Pending>; EXTENTS],
}

pub struct Storage {
    pub memory: Arc<Memory>,
    target: Option<Target>,
    address: Option<TargetAddress>,
    client: Option<Client>,
    /// For each block, its last write that succeeded, and every later one.
    versions: Vec<Vec<u64>>,
    seed: u64,
    last_tag: u64,
    successes: u64,
}

impl Storage {
    pub fn new(seed: u64) -> Self {
        let blocks = 0..EXTENTS * EXTENT_BLOCKS;
        let versions = blocks.clone().map(|_| vec![0]).collect();
        let memory = Arc::new(Memory(Mutex::new(blocks.flat_map(|it| contents(0, it)).collect())));
        let (target, address, client, last_tag, successes) = Default::default();
        Self { memory, target, address, client, versions, seed, last_tag, successes }
    }

    fn check(&self, first_block: usize, bytes: &[u8]) {
        for (block, found) in (first_block..).zip(bytes.chunks(BLOCK)) {
            let versions = &self.versions[block];
            let known = versions.iter().any(|&version| contents(version, block) == found);
            assert!(known, "block {block} starts {:?}, but may be {versions:?}", &found[..16]);
        }
    }

    fn finish(&mut self, completion: &Completion) {
        let pending = &mut self.client.as_mut().unwrap().pending;
        let extent = pending.iter().position(|it| it.is_some_and(|it| it.tag == completion.tag()));
        let extent = extent.expect("a request ended twice, or was never made");
        let Pending { tag, blocks, write } = pending[extent].take().unwrap();
        if let Err(error) = completion.status() {
            return tracing::info!("request {tag} failed: {error}");
        }
        let first = extent * EXTENT_BLOCKS;
        if write {
            self.versions[first..first + blocks].fill(vec![tag]);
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
        let mut buffer = client.buffers.take().expect("a buffer has not come back");
        let data: Vec<_> = (first..first + blocks).flat_map(|block| contents(tag, block)).collect();
        buffer.set_contents(&data).unwrap();
        let request = if write { Request::write } else { Request::read };
        let request = request(&client.disk, offset, buffer).fua(tag % 8 == 0);
        client.initiator.submit(request.tag(tag)).unwrap();
        client.pending[extent] = Some(Pending { tag, blocks, write });
        if write {
            self.versions[first..first + blocks].iter_mut().for_each(|it| it.push(tag));
        }
    }

    fn connect(&self, port: &Port, address: &TargetAddress) -> Outcome<Client> {
        let builder = Initiator::builder().path(port, address).depth(EXTENTS);
        let builder =
            builder.channels(1 + self.seed as usize % 2).immediate_data(self.seed % 4 < 2);
        let patience = Duration::from_secs([3, 10, 30][self.seed as usize % 3]);
        let mut initiator =
            builder.command_timeout(patience).reconnect_timeout(patience).connect()?;
        let (disk, buffers) = (initiator.open(0)?, initiator.pool(EXTENT, EXTENTS)?);
        Ok(Client { initiator, disk, buffers, pending: [None; EXTENTS] })
    }
}

impl Workload for Storage {
    fn start(&mut self, side: usize, port: &Port) -> Outcome {
        match (side, &self.address) {
            (SERVER, _) if self.target.is_none() => {
                let target = Target::builder().port(port).lun(self.memory.clone()).allow_any();
                self.address = Some(self.target.insert(target.start()?).address().clone());
            }
            (SERVER, _) | (_, None) => {}
            (_, Some(_)) if self.client.is_some() => {}
            (_, Some(address)) => self.client = Some(self.connect(port, address)?),
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            SERVER => self.target = None,
            _ => self.client = None,
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        while let Some(completion) = self.client.as_mut().and_then(|it| it.initiator.poll()) {
            self.finish(&completion);
        }
        if let Some(random) = random {
            (0..random.u8(..3)).for_each(|_| self.submit(random));
        }
        // A program that then sleeps says so, which also sends off what it has submitted.
        self.client.iter_mut().for_each(|client| _ = client.initiator.arm());
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        self.check(0, &self.memory.0.lock().unwrap());
        let Some(client) = &self.client else { return Some("is not logged in".into()) };
        let pending = client.pending.iter().flatten().count();
        assert_eq!(client.initiator.pending(), pending);
        assert_eq!(client.buffers.available() + pending, EXTENTS);
        (pending > 0).then(|| format!("has {pending} requests pending"))
    }
}
