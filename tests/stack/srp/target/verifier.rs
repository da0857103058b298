//! The page by which a target shows that its cache has survived.

use std::sync::Arc;

use ferrib::srp::{Backend, FileBackend, Initiator, Request, Target};
use ferrib::verbs::Port;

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
