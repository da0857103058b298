//! The program's own memory, registered in place.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferrib::sim::Profile;
use ferrib::verbs::*;
use ferrib_hca::mlx5::layout::{CreateMkeyIn, Layout, Opcode};
use ferrib_sim::internal::{Fault, ProfileExt, When};
use memmap2::MmapMut;

use crate::rig::{End, Rig, connect, noise};

const EVERY_RIGHT: Access =
    Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

fn read(end: &mut End, from: RemoteBuffer) -> Result<Vec<u8>, WorkError> {
    let done = end.run(SendRequest::read(end.pd.buffer(from.len() as usize).unwrap(), from));
    done.status().map(|()| done.bytes().to_vec())
}

/// Some of a `Vec`, and something by which to see when it is dropped.
#[derive(Debug)]
struct Part(Vec<u8>, std::ops::Range<usize>, #[expect(dead_code)] Arc<()>);

impl AsMut<[u8]> for Part {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0[self.1.clone()]
    }
}

fn watched(len: usize) -> (UserMemory<Part>, impl Fn() -> bool) {
    let alive = Arc::new(());
    (UserMemory::new(Part(vec![0; len], 0..len, alive.clone())), move || {
        Arc::strong_count(&alive) > 1
    })
}

#[test]
fn small_vectors_are_written_in_place_and_come_back_when_their_key_is_dead() {
    Rig::every_way(|rig| {
        let (mut a, b) = rig.pair();
        let own = vec![0; 10_000];
        let (place, mut memory) = (own.as_ptr(), UserMemory::new(own));
        let region = b.pd.shared_region_in(&mut memory, EVERY_RIGHT).unwrap();
        let (remote, mut expected) = (region.remote(), noise(10_000, 1));
        a.run(SendRequest::write(a.buffer(&expected), remote)).check().unwrap();
        region.words().unwrap()[1].store(40, Ordering::Release);
        let add = SendRequest::fetch_add(a.buffer(&[0; 8]), remote.slice(8, 8).unwrap(), 2);
        assert_eq!(a.run(add).fetched(), Some(40));
        expected[8..16].copy_from_slice(&42_u64.to_ne_bytes());
        // SAFETY: the peer's requests have ended.
        assert!(unsafe { region.as_slice(..) }.unwrap() == expected);

        assert!(memory.get_mut().is_none());
        let memory = memory.into_inner().unwrap_err();
        drop(region);
        let own = memory.into_inner().unwrap();
        assert_eq!(read(&mut a, remote), Err(WorkError::RemoteAccess));
        assert!(own == expected && own.as_ptr() == place);
    });
}

#[test]
fn small_read_only_mappings_are_read_by_all_and_written_by_none() {
    Rig::every_way(|rig| {
        let (mut a, mut b) = rig.pair();
        let (data, mut map) = (noise(8192, 2), MmapMut::map_anon(8192).unwrap());
        map.copy_from_slice(&data);
        let mut memory = UserMemory::new(map.make_read_only().unwrap());
        let error = b.pd.shared_buffer_in(&mut memory, Access::REMOTE_WRITE).unwrap_err();
        assert!(error.to_string().contains("make it a shared region"), "{error}");
        let bytes = b.pd.shared_buffer_in(&mut memory, Access::REMOTE_READ).unwrap();
        let local = a.pd.shared_buffer_in(&mut memory, Access::empty()).unwrap();
        assert_eq!((bytes.as_ptr(), local.remote()), (local.as_ptr(), None));

        let part = bytes.slice(100..5000).unwrap();
        assert!(read(&mut a, part.remote().unwrap()).unwrap() == *part);
        b.qp.post_receive(b.pd.buffer(8192).unwrap(), 0).unwrap();
        a.run(SendRequest::send(&local)).check().unwrap();
        drop(local);
        assert!(b.done().bytes() == data);
        let write = SendRequest::write_inline(b"x", bytes.remote().unwrap());
        assert_eq!(a.run(write).status(), Err(WorkError::RemoteAccess));
        drop(bytes);
        let memory = memory.into_inner().unwrap_err();
        drop(part);
        assert!(*memory.into_inner().unwrap() == data);
    });
}

#[test]
fn small_regions_at_any_alignment_touch_no_byte_outside() {
    let rig = Rig::new();
    let pd = rig.port("a").device().create_pd().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for (start, len) in (0..9).flat_map(|start| [1, 7, 8, 29].map(|len| (start, len))) {
        let mut expected = noise(start + len, 3);
        let mut memory =
            UserMemory::new(Part(expected.clone(), start..start + len, Arc::default()));
        let region = pd.shared_region_in(&mut memory, Access::REMOTE_WRITE).unwrap();
        for _ in 0..10 {
            let at = random.usize(0..=len);
            let bytes = noise(random.usize(0..=len - at), random.u64(..));
            region.write(at, &bytes).unwrap();
            expected[start + at..][..bytes.len()].copy_from_slice(&bytes);
            let mut found = vec![0; len - at];
            region.read(at, &mut found).unwrap();
            assert_eq!(found, expected[start + at..]);
        }
        let is_aligned = region.as_ptr().cast::<u64>().is_aligned();
        assert_eq!(region.words().ok().map(<[_]>::len), is_aligned.then_some(len / 8));
        assert_eq!(region.load(0).is_ok(), is_aligned && len >= 8);
        drop(region);
        assert_eq!(memory.into_inner().unwrap().0, expected);
    }
}

#[test]
fn small_memory_that_is_written_has_one_registration_and_a_refusal_loses_nothing() {
    let rig = Rig::new();
    let pd = rig.port("a").device().create_pd().unwrap();
    let mut memory = UserMemory::new(Vec::with_capacity(64));
    assert!(pd.buffer_in(&mut memory).unwrap_err().to_string().contains("no bytes"));
    memory.get_mut().unwrap().extend(b"hello");

    let reader = pd.shared_buffer_in(&mut memory, Access::empty()).unwrap();
    assert!(pd.buffer_in(&mut memory).is_err());
    drop(reader);
    let mut writer = pd.buffer_in(&mut memory).unwrap();
    assert!(pd.shared_buffer_in(&mut memory, Access::empty()).is_err());
    assert!(pd.shared_region_in(&mut memory, Access::empty()).is_err());
    writer[0] = b'j';
    drop(writer);
    assert_eq!(*pd.shared_buffer_in(&mut memory, Access::empty()).unwrap(), *b"jello");

    // These bytes lie in their owner, and so must not move with it.
    let mut inline = UserMemory::new(*b"hello");
    let mut buffer = pd.buffer_in(&mut inline).unwrap();
    let moved = Box::new(inline);
    buffer[0] = b'c';
    drop(buffer);
    assert_eq!(moved.into_inner().unwrap(), *b"cello");
}

#[test]
fn small_memory_outlives_a_dropped_holder_a_panic_and_a_forgotten_queue() {
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let (mut memory, is_alive) = watched(64);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        b.qp.post_receive(b.pd.buffer_in(&mut memory).unwrap(), 0).unwrap();
        let _holder = memory;
        std::panic::resume_unwind(Box::new("with a receive posted"));
    }));
    assert!(panicked.is_err() && is_alive());
    a.run(SendRequest::send_inline(b"hello")).check().unwrap();
    assert_eq!(b.done().bytes(), b"hello");
    assert!(!is_alive());

    let (mut memory, is_alive) = watched(64);
    let region = b.pd.shared_region_in(&mut memory, Access::empty()).unwrap();
    b.qp.post_receive_into(&region.span(..).unwrap(), 0).unwrap();
    drop((memory, region));
    std::mem::forget(b);
    a.run(SendRequest::send_inline(b"hello")).check().unwrap();
    assert!(is_alive());
}

#[test]
fn small_memory_comes_back_from_a_dead_peer_and_from_a_device_that_fails() {
    for fault in [None, Some(Fault::Fatal)] {
        let (rig, profile) = (Rig::new(), Profile::default());
        let monitor = profile.monitor();
        let [mut a, b] = [rig.port_with("a", profile), rig.port("b")]
            .map(|port| End::new(port, |pd| pd.queue_pair(QpKind::Reliable)));
        connect(&a.qp, &b.qp);
        drop(b);
        let mut memory = UserMemory::new(vec![7; 64]);
        let region = a.pd.shared_region_in(&mut memory, EVERY_RIGHT).unwrap();
        a.qp.post_receive_into(&region.span(..32).unwrap(), 0).unwrap();
        a.qp.post_send(SendRequest::send(&region.span(32..).unwrap())).unwrap();
        drop(region);
        assert!(memory.get_mut().is_none());
        fault.into_iter().for_each(|fault| monitor.inject(fault, When::Now));
        for _ in 0..2 {
            let failed = a.next();
            assert!(failed.status().is_err() && failed.into_buffer().is_none());
        }
        assert_eq!(memory.into_inner().unwrap(), [7; 64]);
    }
}

/// Only a few pages are ever touched.
#[test]
fn five_gibibytes_are_one_region_or_a_chain_of_buffers() {
    const LEN: usize = 5 << 30;
    let rig = Rig::new();
    let (mut a, mut b) = rig.pair();
    let map = memmap2::MmapOptions::new().len(LEN).no_reserve_swap().map_anon().unwrap();
    let mut memory = UserMemory::new(map);
    let chain = b.pd.buffer_in(&mut memory).unwrap();
    assert_eq!(Vec::from_iter(chain.pieces().map(|it| it.len())), [1 << 30; 5]);
    drop(chain);

    let region = b.pd.shared_region_in(&mut memory, Access::REMOTE_WRITE).unwrap();
    let end = region.remote().slice(LEN as u64 - 3, 3).unwrap();
    a.run(SendRequest::write_inline(b"end", end)).check().unwrap();
    drop(region);
    let bytes = b.pd.shared_buffer_in(&mut memory, Access::REMOTE_READ).unwrap();
    assert_eq!(read(&mut a, bytes.slice(LEN - 3..).unwrap().remote().unwrap()).unwrap(), b"end");
    assert_eq!(b.qp.post_send(SendRequest::send(&bytes)).unwrap_err().error(), PostError::TooLong);
}

#[test]
fn keys_are_relaxed_unless_the_program_may_poll_on_their_memory() {
    let (rig, profile) = (Rig::new(), Profile::default());
    let monitor = profile.monitor();
    let pd = rig.port_with("a", profile).device().create_pd().unwrap();
    monitor.log_commands();
    let is_relaxed = |made: Result<()>| {
        made.unwrap();
        let commands = monitor.take_commands();
        let creation = commands.iter().find(|it| it.opcode == Opcode::CREATE_MKEY.0).unwrap();
        let context = *CreateMkeyIn::parse(&creation.input).mkc_mut();
        assert_eq!(context.relaxed_ordering_read(), context.relaxed_ordering_write());
        context.relaxed_ordering_write()
    };
    let memory = || UserMemory::new(vec![0; 8]);
    assert!(is_relaxed(pd.pool(8, 1).map(drop)));
    assert!(is_relaxed(pd.keys(1).map(drop)));
    assert!(is_relaxed(pd.buffer_in(&mut memory()).map(drop)));
    assert!(is_relaxed(pd.shared_buffer_in(&mut memory(), Access::REMOTE_READ).map(drop)));
    assert!(!is_relaxed(pd.shared_region(8, Access::REMOTE_WRITE).map(drop)));
    assert!(!is_relaxed(pd.shared_region_in(&mut memory(), Access::empty()).map(drop)));
}
