//! Being found.

use ferrib::mad::internal::{Context, MadPortExt, MessageExt, PendingExt};
use ferrib::mad::{Address, Claim, Message, Received};
use ferrib::srp::discover;
use ferrib::wire::mad::sa::PortInfoRecord;
use ferrib::wire::mad::smp::{Capabilities, PortInfo};
use ferrib::wire::mad::{Attribute, Class, ClassPortInfo, Mad, Method};

use crate::management::mad;
use crate::rig::Rig;
use crate::srp::memory::Memory;
use crate::srp::serve;

#[test]
fn a_target_is_discovered_as_soon_as_it_has_started() {
    for rig in (1..20).map(Rig::seeded).chain([Rig::threaded()]) {
        let (client, server) = (rig.port("client"), rig.port("server"));
        discover(&client).unwrap();
        for _ in 0..3 {
            let target = serve(&server, Memory::new(512, 1));
            assert_eq!(discover(&client).unwrap(), [target.address().clone()]);
        }
    }
}

/// The manager may be about to withdraw the old listing, so that one is no proof.
#[test]
fn a_target_that_restarts_waits_until_the_sa_has_forgotten_the_old_one() {
    const MAD_OFFSET: usize = 28;
    const RECORD_OFFSET: usize = MAD_OFFSET + 56;
    let rig = Rig::new();
    let server = rig.port("server");
    let _kept_open = mad(&server);
    let target = serve(&server, Memory::new(512, 1));

    let (answers, heard) = std::sync::mpsc::channel();
    let mut has_lost_a_trap = false;
    rig.testbed.fabric().drop_packets(move |packet| {
        let message = Message::from_bytes(&packet[MAD_OFFSET..]);
        let mad = message.mad();
        if (mad.class(), mad.attribute_id()) == (Class::SA, PortInfoRecord::ID)
            && mad.method().is_response()
            && let Ok(record) = PortInfoRecord::parse(&packet[RECORD_OFFSET..])
        {
            _ = answers
                .send(record.info().capabilities().contains(Capabilities::DEVICE_MANAGEMENT));
        }
        mad.method() == Method::TRAP && !std::mem::replace(&mut has_lost_a_trap, true)
    });
    drop(target);
    let _target = serve(&server, Memory::new(512, 1));
    let mut listed = Vec::from_iter(heard.try_iter());
    listed.dedup();
    assert_eq!(listed, [true, false, true]);
}

#[test]
fn a_target_is_discovered_through_an_sa_that_cannot_match_capability_bits() {
    let rig = Rig::new();
    let (client, server, old) = (rig.port("client"), rig.port("server"), rig.port("old"));
    let target = serve(&server, Memory::new(512, 1));

    // The old SA relays to the real one, but lacks the capability and ignores the modifier.
    let (relay, real) = (mad(&old), Address::from_lid(old.attributes().unwrap().sm_lid));
    let agent = move |_: &mut Context<'_>, request: Received| {
        let replier = relay.clone();
        let asked = request.mad().with_modifier(0);
        relay.exchange(&real, asked, Default::default()).then(move |answer| {
            let mut answer: Message = answer.unwrap().message().clone();
            if asked.attribute_id() == ClassPortInfo::ID {
                let info = answer.mad().attribute::<ClassPortInfo>().with_capabilities(0);
                answer = answer.mad().with_attribute(&info).into();
            }
            replier
                .send(request.source(), answer.with_transaction_id(asked.transaction_id()))
                .unwrap();
        });
    };
    let _sa = mad(&old).serve(Claim::class(Class::SA), agent).unwrap();
    let smp = |method| Mad::request::<PortInfo>(Class::SMP_LID, method).with_modifier(1);
    let to = Address::from_lid(client.attributes().unwrap().lid);
    let info: PortInfo = mad(&old).request(&to, smp(Method::GET)).wait().unwrap().mad().attribute();
    let info = info.with_sm_lid(old.attributes().unwrap().lid);
    let info = info.with_state(Default::default()).with_physical_state(Default::default());
    mad(&old).request(&to, smp(Method::SET).with_attribute(&info)).wait().unwrap();

    let sa = mad(&client).sa().unwrap();
    assert_eq!(sa.ports_with(Capabilities::DEVICE_MANAGEMENT).wait().unwrap().len(), 0);
    assert_eq!(discover(&client).unwrap(), [target.address().clone()]);
}
