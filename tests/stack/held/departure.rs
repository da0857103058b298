//! A client that leaves with all that it has, and an owner that does.

use ferrib::cm::{Ats, Cause};
use ferrib::mad::Claim;
use ferrib::sim::Profile;
use ferrib::wire::mad::Class;
use ferrib_sim::internal::{Fault, ProfileExt, When};

use super::*;

#[test]
fn all_that_a_client_had_is_released_and_its_peers_are_told() {
    let rig = Rig::held();
    let [leaver, stayer, peer] = ["a", "a", "b"].map(|node| rig.port(node));
    let listener = Listener::bind(&leaver, SERVICE).unwrap();
    let [(mut near, connection), (far, _accepted)] = connect(&peer, &leaver, &listener);
    let _group = join(&leaver, GROUP).unwrap();
    let address = [192, 0, 2, 1].into();
    let _record = Ats::open(&leaver).unwrap().register(address).unwrap();
    let claim = Claim::class(Class::new(0x40));
    let _inbox = MadPort::open(&leaver).unwrap().listen(claim).unwrap();
    let region = far.pd.shared_region(8, Access::REMOTE_WRITE).unwrap();
    let before = &status(&rig, "a")[0];
    assert_eq!((before.qps.len(), before.leases, before.counts.keys), (1, 2, 1));
    assert_eq!((&*before.connections[0].state, before.services.len()), ("ESTABLISHED", 1));

    internal::owner(leaver.device()).unwrap().fail("it leaves");
    let write = SendRequest::write_inline(&[1; 8], region.remote());
    assert!(near.run(write).status().is_err());
    assert_eq!(region.load(0).unwrap(), 0);
    assert!(connection.wait_for_end(PATIENCE).unwrap());
    assert!(matches!(connection.ended().unwrap().cause(), Cause::Disconnected));
    eventually(|| !group_exists(&peer) && Ats::open(&peer).unwrap().resolve(address).is_err());
    Listener::bind(&stayer, SERVICE).unwrap();
    MadPort::open(&stayer).unwrap().listen(claim).unwrap();
    assert_eq!(status(&rig, "a").len(), 1);
}

/// Everything that a client waits for ends with `cause`, once `strike` has been done.
fn everything_ends(profile: Profile, strike: impl FnOnce(&Rig), cause: &str) {
    let rig = Rig::held();
    let (port, peer) = (rig.port_with("a", profile), rig.port("b"));
    let listener = Listener::bind(&port, SERVICE).unwrap();
    let [_peer, (mut far, accepted)] = connect(&peer, &port, &listener);
    far.qp.post_receive(far.pd.buffer(8).unwrap(), 7).unwrap();
    let mad = MadPort::open(&port).unwrap();
    let nobody = ferrib::mad::Address::from_lid(ferrib::wire::Lid(99));
    let pending = ferrib::mad::ping::ping(&mad, &nobody, PATIENCE * 2);
    let events = port.device().events().unwrap();

    strike(&rig);
    let completion = far.next();
    assert_eq!((completion.tag(), completion.status().is_err()), (7, true));
    assert!(accepted.wait_for_end(PATIENCE).unwrap());
    assert_says(pending.wait().unwrap_err(), &[cause]);
    assert_says(listener.wait(PATIENCE).unwrap_err(), &[cause]);
    assert_says(port.device().create_pd().unwrap_err(), &[cause]);
    assert_eq!(port.device().check().unwrap_err().kind(), ErrorKind::DeviceFailed);
    assert!(std::iter::from_fn(|| events.wait(PATIENCE)).any(|it| matches!(it, Event::Fatal(_))));
}

#[test]
fn an_owner_that_stops_ends_all_that_its_clients_wait_for() {
    everything_ends(Profile::default(), |rig| rig.stop_holder("a"), "it has been stopped");
}

#[test]
fn so_does_its_adapter_by_failing() {
    let profile = Profile::default();
    let monitor = profile.monitor();
    everything_ends(profile, |_| monitor.inject(Fault::Fatal, When::Now), "its firmware reports");
}
