//! The embedded subnet manager, on the software switch.

use ferrib::mad::MadPort;

use crate::rig::Rig;

#[test]
fn ports_become_active_and_find_paths_to_each_other() {
    Rig::every_way(|rig| {
        let (a, b) = (rig.port("a"), rig.port("b"));
        let path = MadPort::open(&a).unwrap().sa().unwrap().path(b.gid(0).unwrap()).wait().unwrap();
        let (a, b) = (a.attributes().unwrap(), b.attributes().unwrap());
        assert_ne!(a.lid, b.lid);
        assert_eq!((path.slid(), path.dlid(), path.mtu()), (a.lid, b.lid, Some(a.max_mtu)));
    });
}
