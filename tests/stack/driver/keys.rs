//! Keys with addresses of their own, on mappings that they share.

use std::iter::once;
use std::ptr::NonNull;

use ferrib_hca::dma::Rights;
use ferrib_hca::provider::{
    CompletionRing, Outcome, RemoteAddress, SendFlags, SendOpcode, SendRing, Sge, WorkRequest,
};
use ferrib_hca::{ErrorKind, WorkError};
use memmap2::MmapMut;

use super::*;
use crate::rig::noise;

/// Two RC QPs of one adapter, connected without a link.
struct Loopback {
    sends: SendRing,
    completions: CompletionRing,
    _qps: [Box<dyn Qp>; 2],
    pd: Arc<dyn Pd>,
    adapter: Arc<dyn Provider>,
    bench: Bench,
}

impl Loopback {
    fn new() -> Self {
        let bench = Bench::new(Profile::default());
        let adapter = bench.open().unwrap();
        let pd = adapter.create_pd().unwrap();
        let cq = adapter.create_cq(16).unwrap();
        let qps = [(); 2].map(|()| adapter.create_qp(&pd, config(QpKind::Reliable, &cq)).unwrap());
        for (qp, other) in qps.iter().zip(qps.iter().rev()) {
            let mut peer =
                Peer::new(Address::default(), other.number(), sending().psn, Mtu::Bytes2048);
            peer.forced_loopback = true;
            qp.transition(&INIT).unwrap();
            qp.transition(&Transition::ReadyToReceive(Some(peer))).unwrap();
            qp.transition(&Transition::ReadyToSend(sending())).unwrap();
        }
        // SAFETY: each is asked for once. The QPs keep the CQ, and are dropped after both.
        let (sends, completions) = unsafe { (qps[0].send_ring().unwrap(), cq.ring()) };
        Self { sends, completions, _qps: qps, pd, adapter, bench }
    }

    /// Reads `len` bytes at `address` under `key`.
    fn read(&mut self, address: u64, key: u32, len: usize) -> Result<Vec<u8>, WorkError> {
        let memory = Arc::new(self.adapter.dma().alloc(len, 64).unwrap());
        let config = KeyConfig::whole(memory.clone(), Access::LOCAL_WRITE);
        let local = self.adapter.create_key(&self.pd, config).unwrap();
        let request = WorkRequest {
            opcode: SendOpcode::Read { remote: RemoteAddress { address, key } },
            flags: SendFlags { signalled: true, ..SendFlags::default() },
            destination: None,
        };
        let sge = Sge { address: memory.iova().0, len: len as u32, key: local.value() };
        // SAFETY: nothing is outstanding, and the memory is kept until the request has ended.
        unsafe { self.sends.write(request, once(sge)) };
        self.sends.ring_doorbell();
        self.bench.events(&self.adapter, Duration::from_millis(100));
        let completion = self.completions.peek().unwrap();
        self.completions.consume();
        if completion.outcome() != Outcome::Sent {
            return Err(completion.error());
        }
        // SAFETY: the device has finished with these bytes.
        Ok(unsafe { NonNull::slice_from_raw_parts(memory.start(), len).as_ref() }.to_vec())
    }
}

#[test]
fn keys_share_a_read_only_mapping_and_name_it_by_their_own_addresses() {
    const LEN: usize = 1 << 20;
    let mut pages = MmapMut::map_anon(LEN).unwrap();
    pages.copy_from_slice(&noise(LEN, 1));
    let pages = pages.make_read_only().unwrap();
    let mut it = Loopback::new();
    let start = NonNull::from(&pages[..]).cast();
    // SAFETY: `pages` is readable, and outlives the mapping.
    let memory =
        Arc::new(unsafe { it.adapter.dma().map_foreign(start, LEN, Rights::Read) }.unwrap());
    let key = |range, start, access| {
        it.adapter.create_key(
            &it.pd,
            KeyConfig { range, start, ..KeyConfig::whole(memory.clone(), access) },
        )
    };

    for (start, access) in
        [(0, Access::LOCAL_WRITE), (0, Access::REMOTE_WRITE), (1, Access::REMOTE_READ)]
    {
        assert_eq!(key(0..LEN, start, access).err().unwrap().kind(), ErrorKind::InvalidInput);
    }
    let zero_based = key(0..LEN, 0, Access::REMOTE_READ).unwrap();
    let shifted = key(0x3010..0x9_0000, 0x7f00_0000_1010, Access::REMOTE_READ).unwrap();
    drop(memory);

    assert!(it.read(0x4_fff0, zero_based.value(), 9000).unwrap() == pages[0x4_fff0..][..9000]);
    zero_based.destroy().unwrap();
    assert!(
        it.read(0x7f00_0000_1010, shifted.value(), 0x8_cff0).unwrap() == pages[0x3010..0x9_0000]
    );
    assert_eq!(it.read(0x7f00_0000_100f, shifted.value(), 8), Err(WorkError::RemoteAccess));
    it.bench.assert_blameless();
}

#[test]
fn the_iommu_keeps_the_device_from_writing_a_read_only_mapping() {
    let mut pages = MmapMut::map_anon(1 << 16).unwrap();
    let mut it = Loopback::new();
    let start = NonNull::from(&mut pages[..]).cast();
    // SAFETY: `pages` is readable, and outlives the mapping.
    let memory = unsafe { it.adapter.dma().map_foreign(start, 4096, Rights::Read) }.unwrap();
    let ones = Arc::new(it.adapter.dma().alloc(64, 64).unwrap());
    // SAFETY: no device has been told of this memory.
    unsafe { ones.start().write_bytes(1, 64) };
    let source =
        it.adapter.create_key(&it.pd, KeyConfig::whole(ones.clone(), Access::empty())).unwrap();

    // A binding names any IOVA, so only the mapping stands in its way.
    let target = it.adapter.create_unbound_key(&it.pd).unwrap();
    let key = provider::next_key_value(target.value());
    let binding = provider::Binding {
        key,
        address: memory.iova(),
        len: 64,
        remote_read: false,
        remote_write: true,
    };
    let request = WorkRequest {
        opcode: SendOpcode::Write { remote: RemoteAddress { address: memory.iova().0, key } },
        flags: SendFlags::default(),
        destination: None,
    };
    // SAFETY: the queue is empty, and all the memory outlives the requests.
    unsafe {
        it.sends.bind(&binding, false);
        it.sends.write(request, once(Sge { address: ones.iova().0, len: 64, key: source.value() }));
    }
    it.sends.ring_doorbell();
    it.bench.events(&it.adapter, Duration::from_millis(100));
    let verdicts = format!("{:?}", it.bench.monitor.verdicts());
    assert!(verdicts.contains("DMA write") && verdicts.contains("blocked"), "{verdicts}");
    assert_eq!(pages[..64], [0; 64]);
}
