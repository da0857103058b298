//! Each limit of docs/sharing.md is refused in words, and harms neither that client nor another.

use std::fmt::Display;
use std::os::fd::AsFd;

use ferrib::mad::Claim;
use ferrib::wire::mad::Class;
use ferrib_hca::bus::Iova;
use ferrib_hca::ipc::verbs::Call;

use super::raw::Raw;
use super::*;

/// Makes `limit` things, and returns them once the next has been refused.
#[track_caller]
fn exhaust<T, E: Display>(
    limit: usize,
    what: &str,
    mut make: impl FnMut(usize) -> Result<T, E>,
) -> Vec<T> {
    let mut expect = |index| make(index).unwrap_or_else(|error| panic!("{index}: {error}"));
    let made = Vec::from_iter((0..limit).map(&mut expect));
    assert_says(make(limit).err().expect("one more is refused"), &[what]);
    made
}

fn group(index: usize) -> Gid {
    Gid((u128::from_be_bytes(GROUP.0) + index as u128).to_be_bytes())
}

#[test]
fn objects() {
    let rig = Rig::held();
    let (mut a, mut b) = rig.pair();
    let raw = Raw::new(&rig, "a");
    let place = raw.place(2);
    let srq = Call::CreateSrq { pd: 1, receives: 1, max_sges: 1, place };
    for (call, more, what) in [
        (Call::CreatePd, 16_383, "can have 16384 protection domains"),
        (Call::CreateCq { completions: 1, place }, 2047, "can have 2048 completion queues"),
        (srq, 4096, "can have 4096 shared receive queues"),
        (raw.create_qp(QpKind::Datagram, 2), 16_384, "can have 16384 queue pairs"),
        (Call::CreateUnboundKey { pd: 1 }, 65_536, "can have 65536 keys"),
    ] {
        let made = exhaust(more, what, |_| raw.create(&call));
        assert_eq!(raw.create(&call).unwrap_err().kind(), ErrorKind::Exhausted);
        raw.owner.call::<()>(0, &Call::Destroy { object: made[0].handle }).unwrap();
        raw.create(&call).unwrap();
    }
    end(&a.port);
    assert_delivers(&mut a, &mut b);
}

#[test]
fn the_cqs_of_all_clients() {
    let rig = Rig::held();
    drop(rig.port("a"));
    let clients = [(); 3].map(|()| Raw::new(&rig, "a"));
    exhaust(4096 - 3, "programs have 4096 already", |index| {
        let raw = &clients[index % 3];
        raw.create(&Call::CreateCq { completions: 1, place: raw.place(2) })
    });
    drop(clients);
    end(&rig.port("a"));
}

#[test]
fn memory() {
    let rig = Rig::held();
    let pd = rig.port("a").device().create_pd().unwrap();
    let too_much = ferrib_hca::physical_memory() as usize + 1;
    assert_says(
        pd.shared_region(too_much, Access::REMOTE_READ).unwrap_err(),
        &["than this machine"],
    );
    let raw = Raw::new(&rig, "a");
    let own = std::fs::File::open("/proc/self/mem").unwrap();
    let map = |len| {
        let call = Call::MapPages { address: 4096, len, is_writable: false };
        raw.owner.call_with::<Iova>(0, &call, Some(own.as_fd()))
    };
    assert_says(map(too_much as u64).unwrap_err(), &["no more memory than the machine has"]);
    exhaust(4095, "can have 4096 mappings of memory", |_| map(1));
    pd.buffer(4 << 20).unwrap();
}

#[test]
fn groups_claims_and_services() {
    let rig = Rig::held();
    let (port, other) = (rig.port("a"), rig.port("a"));
    let mad = MadPort::open(&port).unwrap();
    let claim = |oui| mad.listen(Claim::vendor(Class::new(0x40), oui as u32));
    drop(exhaust(256, "can have 256 claims", claim));
    let _leases = exhaust(1024, "can have 1024 groups, records", |_| join(&port, GROUP));
    let ends = [(); 2].map(|()| End::new(port.clone(), |pd| pd.queue_pair(QpKind::Datagram)));
    exhaust(1024, "can have 1024 attachments", |index| {
        ends[index % 2].qp.control().attach_multicast(group(index / 2))
    });
    let offer = |id| ferrib::cm::Advertisement::bind(&ends[0].qp, ServiceId(id as u64), &[]);
    let _offers = exhaust(1024, "can have 1024 listeners", offer);
    Listener::bind(&other, SERVICE).unwrap();
    drop(join(&other, GROUP).unwrap());
}

#[test]
fn connections() {
    let rig = Rig::on(ferrib::sim::Fabric::builder().layer(LinkLayer::Ethernet)).with_owners();
    let port = rig.port("a,ip=192.0.2.1/24");
    // A look-up counts as a connection. These go to a port that is there, and never answers.
    let _silent = rig.testbed.port("b,ip=192.0.2.2/24").unwrap();
    let raw = Raw::new(&rig, "a");
    let begin = fuzz::begin_lookup([192, 0, 2, 2].into());
    exhaust(16_384, "can have 16384 connections", |_| {
        raw.owner.call::<Result<u32, ferrib::cm::Cause>>(1, &begin).unwrap()
    });
    let to = "192.0.2.2:7".parse::<std::net::SocketAddr>().unwrap();
    Connector::new(&port, to).start(&end(&port).qp).unwrap();
}
