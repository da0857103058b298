//! The NFS side of the scripted server: one directory, a write cache and a session. It shares no
//! code with the client.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub const CLOSE: u32 = 4;
pub const COMMIT: u32 = 5;
const GETATTR: u32 = 9;
const GETFH: u32 = 10;
pub const LOOKUP: u32 = 15;
pub const OPEN: u32 = 18;
const PUTFH: u32 = 22;
const PUTROOTFH: u32 = 24;
pub const READ: u32 = 25;
pub const READDIR: u32 = 26;
pub const REMOVE: u32 = 28;
pub const RENAME: u32 = 29;
const SAVEFH: u32 = 32;
pub const SETATTR: u32 = 34;
pub const WRITE: u32 = 38;
pub const EXCHANGE_ID: u32 = 42;
pub const CREATE_SESSION: u32 = 43;
pub const DESTROY_SESSION: u32 = 44;
pub const SEQUENCE: u32 = 53;
pub const DESTROY_CLIENTID: u32 = 57;
const RECLAIM_COMPLETE: u32 = 58;

/// Another RPC program, which returns its arguments in the reply and in any write chunk.
pub const ECHO: u32 = 0x2000_0001;

const NOENT: u32 = 2;
const EXIST: u32 = 17;
const BADSESSION: u32 = 10052;
const RETRY_UNCACHED_REP: u32 = 10068;
const ACL: u64 = 1 << 12;
const MODE: u64 = 1 << 33;
const GROUP: u64 = 1 << 37;
const ROOT: u32 = u32::MAX;
const SLOTS: usize = 8;
/// The most in a READ or WRITE.
pub const MAX_IO: usize = 8192;

pub struct Words<'a>(pub &'a [u8]);

impl<'a> Words<'a> {
    pub fn take(&mut self, len: usize) -> &'a [u8] {
        &self.0.split_off(..len.next_multiple_of(4)).unwrap()[..len]
    }

    pub fn word(&mut self) -> u32 {
        u32::from_be_bytes(self.take(4).try_into().unwrap())
    }

    pub fn long(&mut self) -> u64 {
        u64::from_be_bytes(self.take(8).try_into().unwrap())
    }

    pub fn string(&mut self) -> &'a [u8] {
        let len = self.word();
        self.take(len as usize)
    }

    fn bitmap(&mut self) -> u64 {
        (0..self.word()).fold(0, |bits, index| bits | u64::from(self.word()) << (32 * index))
    }
}

pub fn put(out: &mut Vec<u8>, words: &[u32]) {
    out.extend(words.iter().flat_map(|word| word.to_be_bytes()));
}

pub fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put(out, &[bytes.len() as u32]);
    out.extend(bytes);
    out.resize(out.len().next_multiple_of(4), 0);
}

/// What happens when an operation comes up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It fails with this status, and does not run.
    Status(u32),
    /// It runs, and the connection ends in place of the reply.
    Disconnect,
    /// It runs, and the server reboots in place of the reply.
    Reboot,
    /// The server reboots before it runs.
    RebootFirst,
    /// Another client first rewrites the file, to this length.
    Rewrite(usize),
    /// It runs, and is never answered.
    Silence,
    /// The reply loses its last word.
    Truncate,
    /// The call is denied with this `auth_stat`.
    Deny(u32),
}

#[derive(Clone, Default)]
pub struct Contents {
    pub cached: Vec<u8>,
    pub stable: Vec<u8>,
    pub bytes_written: usize,
    pub change: u32,
    pub mode: u32,
    pub group: Vec<u8>,
    /// As the attribute's XDR.
    pub acl: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Files {
    pub names: BTreeMap<Vec<u8>, u32>,
    pub contents: Vec<Contents>,
    /// Each strikes once, in this order.
    pub script: VecDeque<(u32, Fault)>,
    /// How often each operation has run.
    runs: BTreeMap<u32, usize>,
    /// Reads and writes move at most this much.
    pub short: Option<usize>,
    pub boots: u32,
    /// Two faults of a server, for which no client can make up.
    pub hides_reboots: bool,
    pub repeats_retries: bool,
    session: Option<u32>,
    /// The last sequence number of each slot, and its reply if that was kept.
    slots: [(u32, Option<Vec<u8>>); SLOTS],
}

/// What a call has come to.
#[derive(Default)]
pub struct Outcome {
    pub reply: Vec<u8>,
    pub read: Vec<u8>,
    pub fault: Option<Fault>,
}

impl Files {
    pub fn add(&mut self, name: &[u8], bytes: &[u8]) -> u32 {
        let used = BTreeSet::from_iter(self.names.values().copied());
        let file = (0..=used.len() as u32).find(|file| !used.contains(file)).unwrap();
        self.contents.resize(self.contents.len().max(file as usize + 1), Contents::default());
        self.contents[file as usize] =
            Contents { cached: bytes.into(), stable: bytes.into(), ..Contents::default() };
        self.names.insert(name.into(), file);
        file
    }

    pub fn named(&mut self, name: &str) -> &mut Contents {
        &mut self.contents[self.names[name.as_bytes()] as usize]
    }

    pub fn stable(&self, name: &str) -> &[u8] {
        &self.contents[self.names[name.as_bytes()] as usize].stable
    }

    pub fn runs(&self, op: u32) -> usize {
        self.runs.get(&op).copied().unwrap_or(0)
    }

    pub fn reboot(&mut self) {
        self.boots += 1;
        self.session = None;
        self.contents.iter_mut().for_each(|it| it.cached = it.stable.clone());
    }

    /// Answers an RPC call, to which its read chunk has been appended.
    pub fn serve(&mut self, call: &[u8]) -> Outcome {
        let mut call = Words(call);
        let xid = call.word();
        let header = [(); 6].map(|()| call.word());
        let _credentials_and_verifier = (call.string(), call.word(), call.string());
        let mut outcome = Outcome::default();
        if header == [0, 2, ECHO, 1, 1, 1] {
            outcome.read = call.0.into();
            put(&mut outcome.reply, &[xid, 1, 0, 0, 0, 0]);
            outcome.reply.extend(call.0);
            return outcome;
        }
        assert_eq!(header, [0, 2, 100_003, 4, 1, 1]);
        let _tag = call.string();
        assert_eq!(call.word(), 1);
        let results = self.compound(&mut call, &mut outcome);
        match outcome.fault {
            Some(Fault::Deny(status)) => put(&mut outcome.reply, &[xid, 1, 1, 1, status]),
            _ => {
                put(&mut outcome.reply, &[xid, 1, 0, 0, 0, 0]);
                outcome.reply.extend(results);
            }
        }
        match outcome.fault {
            Some(Fault::Truncate) => outcome.reply.truncate(outcome.reply.len() - 4),
            Some(Fault::Reboot | Fault::RebootFirst) => self.reboot(),
            _ => {}
        }
        outcome
    }

    fn compound(&mut self, call: &mut Words, outcome: &mut Outcome) -> Vec<u8> {
        let (mut results, mut count, mut status) = (Vec::new(), 0, 0);
        let (mut file, mut cache_in, mut is_retry) = (ROOT, None, false);
        for _ in 0..call.word() {
            let op = call.word();
            let mut out = Vec::new();
            let fault = self.script.pop_front_if(|it| it.0 == op && !is_retry).map(|it| it.1);
            outcome.fault = outcome.fault.or(fault);
            if let Some(Fault::Rewrite(len)) = fault {
                let contents = &mut self.contents[file as usize];
                contents.cached = vec![b'?'; len];
                contents.change += 1;
            }
            if let Some(Fault::Status(code)) = fault {
                status = code;
            } else if fault == Some(Fault::RebootFirst) {
                status = BADSESSION;
            } else if is_retry {
                status = RETRY_UNCACHED_REP;
            } else if op == SEQUENCE {
                let [session, _, _, _, sequence, slot, _, keeps] = [(); 8].map(|()| call.word());
                let (last, kept) = &mut self.slots[slot as usize];
                if self.session != Some(session) {
                    status = BADSESSION;
                } else {
                    assert!([*last, *last + 1].contains(&sequence), "{sequence} follows {last}");
                    is_retry = *last == sequence && !self.repeats_retries;
                    if let Some(kept) = kept.as_ref().filter(|_| is_retry) {
                        return kept.clone();
                    }
                    (*last, *kept) = (sequence, None);
                    cache_in = (keeps == 1).then_some(slot as usize);
                    let highest = SLOTS as u32 - 1;
                    put(&mut out, &[session, 0, 0, 0, sequence, slot, highest, highest, 0]);
                }
            } else {
                *self.runs.entry(op).or_default() += 1;
                status =
                    self.run(op, call, &mut file, &mut out, &mut outcome.read).err().unwrap_or(0);
            }
            put(&mut results, &[op, status]);
            results.extend(out);
            count += 1;
            if status != 0 {
                break;
            }
        }
        let mut reply = Vec::new();
        put(&mut reply, &[status, 0, count]);
        reply.extend(results);
        if let Some(slot) = cache_in {
            self.slots[slot].1 = Some(reply.clone());
        }
        reply
    }

    fn run(
        &mut self,
        op: u32,
        call: &mut Words,
        file: &mut u32,
        out: &mut Vec<u8>,
        read: &mut Vec<u8>,
    ) -> Result<(), u32> {
        let most = self.short.unwrap_or(MAX_IO);
        let verifier = if self.hides_reboots { 0 } else { self.boots };
        match op {
            EXCHANGE_ID => put(out, &[0, 7, 1, 0x1_0000, 0, 0, 0, 0, 0, 0]),
            CREATE_SESSION => {
                let session = self.runs(CREATE_SESSION) as u32;
                (self.session, self.slots) = (Some(session), Default::default());
                put(out, &[session, 0, 0, 0, 1, 0]);
                put(out, &[0, 1 << 16, 1 << 16, 2048, 8, SLOTS as u32, 0].repeat(2));
            }
            DESTROY_SESSION => {
                let session = call.word();
                self.session.take_if(|it| *it == session).ok_or(BADSESSION)?;
            }
            RECLAIM_COMPLETE | DESTROY_CLIENTID | SAVEFH => {}
            PUTROOTFH => *file = ROOT,
            PUTFH => *file = Words(call.string()).word(),
            GETFH => put(out, &[4, *file]),
            GETATTR if call.bitmap() != ACL => self.describe(*file, true, out),
            GETATTR => {
                let acl = self.contents[*file as usize].acl.as_deref();
                put(out, &[1, acl.map_or(0, |_| ACL as u32)]);
                put_string(out, acl.unwrap_or_default());
            }
            SETATTR => {
                let (_, bits, value) = (call.take(16), call.bitmap(), call.string());
                let contents = &mut self.contents[*file as usize];
                match bits {
                    ACL => contents.acl = Some(value.into()),
                    MODE => contents.mode = Words(value).word(),
                    GROUP => contents.group = Words(value).string().into(),
                    _ => panic!("attributes {bits:#x}"),
                }
                put(out, &[2, bits as u32, (bits >> 32) as u32]);
            }
            LOOKUP => *file = *self.names.get(call.string()).ok_or(NOENT)?,
            OPEN => {
                let _before_the_mode = (call.take(20), call.string(), call.take(20));
                let (mode, _claim) = (Words(call.string()).word(), call.word());
                let name = call.string();
                if self.names.contains_key(name) {
                    return Err(EXIST);
                }
                *file = self.add(name, &[]);
                self.contents[*file as usize].mode = mode;
                put(out, &[0; 12]);
            }
            CLOSE => put(out, &[0; 4]),
            REMOVE => {
                self.names.remove(call.string()).ok_or(NOENT)?;
                put(out, &[0; 5]);
            }
            RENAME => {
                let moved = self.names.remove(call.string()).ok_or(NOENT)?;
                self.names.insert(call.string().into(), moved);
                put(out, &[0; 10]);
            }
            READDIR => {
                let first = call.long() as usize;
                put(out, &[0, 0]);
                for (index, (name, &file)) in self.names.iter().enumerate().skip(first).take(100) {
                    put(out, &[1, 0, index as u32 + 1]);
                    put_string(out, name);
                    self.describe(file, false, out);
                }
                put(out, &[0, (first + 100 >= self.names.len()).into()]);
            }
            READ => {
                let (_, offset, len) = (call.take(16), call.long() as usize, call.word() as usize);
                assert!(len <= MAX_IO);
                let rest = self.contents[*file as usize].cached.get(offset..).unwrap_or_default();
                *read = rest[..rest.len().min(len).min(most)].to_vec();
                put(out, &[(read.len() == rest.len()).into(), read.len() as u32]);
            }
            WRITE => {
                let (_, offset, stability) = (call.take(16), call.long() as usize, call.word());
                assert_eq!(call.word() as usize, call.0.len());
                assert!(call.0.len() <= MAX_IO);
                let bytes = &call.0[..call.0.len().min(most)];
                let Contents { cached, stable, bytes_written, change, .. } =
                    &mut self.contents[*file as usize];
                *bytes_written += bytes.len();
                *change += 1;
                for copy in [cached].into_iter().chain((stability != 0).then_some(stable)) {
                    copy.resize(copy.len().max(offset + bytes.len()), 0);
                    copy[offset..][..bytes.len()].copy_from_slice(bytes);
                }
                put(out, &[bytes.len() as u32, stability, 0, verifier]);
            }
            COMMIT => {
                let contents = &mut self.contents[*file as usize];
                contents.stable = contents.cached.clone();
                put(out, &[0, verifier]);
            }
            _ => panic!("operation {op}"),
        }
        Ok(())
    }

    /// The type, the change attribute and the size; and then the largest read and write, the mode and
    /// the group.
    fn describe(&self, file: u32, is_long: bool, out: &mut Vec<u8>) {
        let root = Contents::default();
        let contents = self.contents.get(file as usize).unwrap_or(&root);
        let (kind, size) = (if file == ROOT { 2 } else { 1 }, contents.cached.len() as u32);
        let mut values = Vec::new();
        put(&mut values, &[kind, 0, contents.change, 0, size]);
        if is_long {
            put(&mut values, &[0, MAX_IO as u32, 0, MAX_IO as u32, contents.mode]);
            put_string(&mut values, &contents.group);
        }
        put(
            out,
            if is_long { &[2, 0xc000_001a, ((MODE | GROUP) >> 32) as u32] } else { &[1, 0x1a] },
        );
        put_string(out, &values);
    }
}
