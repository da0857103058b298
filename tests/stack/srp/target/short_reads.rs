//! Reads that the target serves in one pass, and those that only look like them.

use std::time::Duration;

use ferrib::srp::internal::iu::TaskFunction;
use ferrib::verbs::SharedRegion;

use super::channel::{Channel, GOOD, POWER_ON, WAS_RESET};
use super::logins::stalled;
use crate::rig::Rig;
use crate::srp::memory::Memory;
use crate::srp::serve;

const FUA: u8 = 0x08;
const PROTECTION: u8 = 0x20;

fn bytes(region: &SharedRegion) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_read_ends_alike_whether_or_not_its_blocks_are_at_hand() {
    for is_quick in [false, true] {
        let rig = Rig::new();
        let (client, server, memory) =
            (rig.port("client"), rig.port("server"), Memory::new(2048, 1));
        memory.state().is_quick = is_quick;
        let (_target, disk) = (serve(&server, memory.clone()), memory.state().cached.clone());
        let mut channel = Channel::open(&client, &server, 1, false).unwrap();
        let read = |channel: &mut Channel, flags, block, count, room| {
            let region = channel.start_read(flags, block, count, room);
            (channel.response(), bytes(&region))
        };
        let nothing = vec![0; 512];
        assert_eq!(read(&mut channel, 0, 1, 1, 512), (POWER_ON, nothing.clone()));
        assert_eq!(read(&mut channel, 0, 1, 2, 1024), (GOOD, disk[512..1536].to_vec()));
        assert_eq!(read(&mut channel, 0, 0, 2, 512), (GOOD, disk[..512].to_vec()));
        assert_eq!(read(&mut channel, 0, 0, 1, 1024), (GOOD, [&disk[..512], &nothing].concat()));
        assert_eq!(read(&mut channel, 0, 4, 1, 512), ((2, Some((0x21, 0))), nothing.clone()));
        assert_eq!(
            read(&mut channel, PROTECTION, 0, 1, 512),
            ((2, Some((0x24, 0))), nothing.clone())
        );

        channel.start_write(0, 7);
        assert_eq!(channel.response(), GOOD);
        assert_eq!(read(&mut channel, FUA, 0, 1, 512), (GOOD, vec![7; 512]));
        assert_eq!(memory.state().stable[..512], [7; 512]);
        channel.manage(TaskFunction::LUN_RESET);
        assert_eq!(read(&mut channel, 0, 1, 1, 512), (WAS_RESET, nothing));
    }
}

#[test]
fn a_read_waits_for_the_write_of_a_closed_channel() {
    let rig = Rig::threaded();
    let (client, server) = (rig.port("client"), rig.port("server"));
    let (_target, memory, _old) = stalled(&rig, &client, &server);
    memory.state().is_quick = true;
    let mut new = Channel::ready(&client, &server, 1, false);
    let region = new.start_read(0, 0, 1, 512);
    assert_eq!(new.response_within(Duration::from_millis(200)), None);
    memory.release();
    assert_eq!((new.response(), bytes(&region)), (GOOD, vec![1; 512]));
}
