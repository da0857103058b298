//! Logins by RDMA CM.

use ferrib::sim::{Fabric, Faults, LinkLayer};
use ferrib::srp::Initiator;
use ferrib::verbs::runtime::Runtime;

use super::memory::Memory;
use super::{SIZE, read, serve};
use crate::rig::{Rig, noise};

#[test]
fn a_disk_is_reached_by_either_kind_of_address_through_a_faulty_network() {
    for (server, client, dest) in [
        ("192.0.2.1/24", "192.0.2.2/24", "dest=192.0.2.1:5555"),
        ("2001:db8::1/64", "2001:db8::2/64", "dest=[2001:db8::1]:5555"),
    ] {
        let fabric =
            Fabric::builder().runtime(Runtime::virtual_time(2)).seed(2).layer(LinkLayer::Ethernet);
        let rig =
            Rig::on(fabric.faults(Faults::default().loss(0.02).duplicate(0.02).reorder(0.02)));
        let (memory, data) = (Memory::new(SIZE, 1), noise(100_000, 3));
        let target = serve(&rig.port(&format!("server,ip={server}")), memory.clone());
        assert!(target.address().to_string().ends_with(dest));
        let mut initiator =
            Initiator::connect(&rig.port(&format!("client,ip={client}")), target.address())
                .unwrap();
        let disk = initiator.open(0).unwrap();
        initiator.write_at(&disk, 0, &data).unwrap();
        assert!(
            memory.state().cached.starts_with(&data)
                && read(&mut initiator, &disk, 0, data.len()) == data
        );
    }
}
