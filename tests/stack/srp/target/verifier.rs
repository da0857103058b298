//! The page by which a target shows that its cache has survived.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ferrib::srp::{Backend, FileBackend, Initiator, Request, Target};
use ferrib::verbs::Port;

use super::channel::{Channel, FLUSH, GOOD, POWER_ON};
use crate::rig::Rig;
use crate::srp::memory::Memory;
use crate::srp::{filled, serve};

fn page(client: &Port, target: &Target, code: u8) -> Vec<u8> {
    let mut initiator = Initiator::connect(client, target.address()).unwrap();
    let cdb = [0x12, 1, code, 0, 200, 0];
    let inquiry = Request::raw_in(0, &cdb, filled(&initiator, 200, 0));
    initiator.execute(inquiry).unwrap().bytes().to_vec()
}

#[test]
fn a_backend_without_a_verifier_gets_one_for_each_start() {
    let (rig, memory) = (Rig::new(), Memory::new(512, 1));
    let (client, server) = (rig.port("client"), rig.port("server"));
    let target = serve(&server, memory.clone());
    assert_eq!(page(&client, &target, 0).last(), Some(&0xc0));
    let first = page(&client, &target, 0xc0);
    assert_eq!((first.len(), &first[..8]), (24, &b"\0\xc0\0\x14FWV1"[..]));
    assert_eq!(page(&client, &target, 0xc0), first);
    drop(target);
    assert_ne!(page(&client, &serve(&server, memory), 0xc0), first);
}

#[test]
fn a_file_keeps_its_verifier_when_the_target_restarts() {
    let (rig, image) = (Rig::new(), tempfile::NamedTempFile::new().unwrap());
    let (client, server) = (rig.port("client"), rig.port("server"));
    image.as_file().set_len(512).unwrap();
    let verifier = FileBackend::open(&image).unwrap().write_verifier().unwrap();
    for _ in 0..2 {
        let target = serve(&server, Arc::new(FileBackend::open(&image).unwrap()));
        assert_eq!(page(&client, &target, 0xc0)[8..], verifier.to_be_bytes());
    }
}

/// A disk of zeros whose verifier the test sets.
struct Forgetful(AtomicU64);

impl Backend for Forgetful {
    fn size(&self) -> u64 {
        512
    }

    fn identity(&self) -> u64 {
        1
    }

    fn read_at(&self, buffer: &mut [u8], _: u64) -> io::Result<()> {
        buffer.fill(0);
        Ok(())
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn write_verifier(&self) -> Option<u128> {
        Some(self.0.load(SeqCst).into())
    }
}

#[test]
fn a_verifier_that_changes_fails_the_next_flush_on_each_channel() {
    let (rig, backend) = (Rig::new(), Arc::new(Forgetful(AtomicU64::new(1))));
    let (client, server) = (rig.port("client"), rig.port("server"));
    let _target = serve(&server, backend.clone());
    let mut channels = [false, true].map(|add| Channel::ready(&client, &server, 1, add));
    assert_eq!(channels[0].run(0, FLUSH), GOOD);
    backend.0.store(2, SeqCst);
    for channel in &mut channels {
        assert_eq!([channel.run(0, FLUSH), channel.run(0, FLUSH)], [POWER_ON, GOOD]);
    }
}
