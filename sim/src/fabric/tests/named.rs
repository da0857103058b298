//! Fabrics that are found by name.

use std::os::unix::net::UnixListener;

use rustix::net::{RecvFlags, SendFlags};

use ferrib_files::directory::run_directory;

use super::ethernet::{number, send_number};
use super::*;
use crate::fabric::control::{Message, Socket, VERSION};
use crate::fabric::obstacle;
use crate::fabric::{LinkLayer, Tap, named_socket, set_cable};

fn fresh_name() -> String {
    format!("test-{}-{:x}", std::process::id(), fastrand::u32(..))
}

fn start(name: &str) -> Fabric {
    Fabric::builder().name(name).layer(LinkLayer::Ethernet).build().unwrap()
}

fn join(name: &str, node: Option<&str>) -> Link {
    enabled(Link::join(&Runtime::system(), name, node).unwrap())
}

#[test]
fn a_name_is_held_only_while_its_fabric_runs() {
    let name = fresh_name();
    let path = run_directory().unwrap().join(format!("{name}.fabric"));
    drop(UnixListener::bind(&path).unwrap());
    let error = Link::join(&Runtime::system(), &name, None).unwrap_err().to_string();
    assert!(error.contains(&format!("Start it with `ferrib fabric {name}`")), "{error}");

    let fabric = start(&name);
    let error = Fabric::builder().name(&name).build().unwrap_err().to_string();
    assert!(error.contains("already running"), "{error}");
    assert_ne!(join(&name, None).guid(), join(&name, None).guid());
    drop(fabric);
    assert!(!path.exists() && !path.with_extension("lock").exists());
}

#[test]
fn a_node_that_is_started_just_before_its_fabric_joins_it() {
    let name = fresh_name();
    std::thread::scope(|scope| {
        let node = scope.spawn(|| Link::join(&Runtime::system(), &name, None).map(drop));
        std::thread::sleep(Duration::from_millis(20));
        let _fabric = start(&name);
        node.join().unwrap().unwrap();
    });
}

#[test]
fn a_tap_sees_traffic_and_a_cable_can_be_pulled_from_outside() {
    let name = fresh_name();
    let _fabric = start(&name);
    let [mut a, mut b] = ["a", "b"].map(|node| join(&name, Some(node)));
    let mut tap = Tap::open(&name).unwrap();
    send_number(&mut a, b.mac(), 5);
    assert_eq!(number(&receive(&mut b)), 5);
    assert!(a.runtime().wait(&[tap.as_fd()], a.runtime().deadline(Duration::from_secs(60))));
    assert_eq!(number(tap.receive().unwrap().unwrap().bytes()), 5);

    set_cable(&name, "b", false).unwrap();
    assert!(!until(&mut b, Link::take_change));
}

#[test]
fn builds_of_different_versions_refuse_each_other() {
    let (runtime, name, other) = (Runtime::system(), fresh_name(), (VERSION + 1).to_le_bytes());
    let _fabric = start(&name);
    let newer_node = named_socket::connect(&name).unwrap();
    rustix::net::send(&newer_node, &other, SendFlags::empty()).unwrap();
    assert!(runtime.wait(&[newer_node.as_fd()], runtime.deadline(Duration::from_secs(60))));
    let mut version = [0; 2];
    rustix::net::recv(&newer_node, &mut version, RecvFlags::PEEK).unwrap();
    assert_eq!(version, VERSION.to_le_bytes());
    assert!(matches!(newer_node.receive(), Ok(Some((Message::Refused(_), _)))));

    let (node, newer_switch) = Socket::pair().unwrap();
    rustix::net::send(&newer_switch, &other, SendFlags::empty()).unwrap();
    let error = Link::plug_in(&runtime, node, None, "a").unwrap_err().to_string();
    assert!(error.contains("Use the same release"), "{error}");
}

const LONG: Duration = Duration::from_secs(10);

/// An Ethernet fabric in virtual time, by the description that starts it again.
fn restartable() -> (FabricBuilder, String) {
    let name = fresh_name();
    (virtual_fabric().name(&name).layer(LinkLayer::Ethernet), name)
}

#[test]
fn links_return_with_their_fabric_and_keep_their_loopback() {
    let (builder, _) = restartable();
    let mut fabric = builder.clone().build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    for round in 0..3 {
        send(&mut a, Destination::Loopback, b"own");
        drop(fabric);
        assert!(!until(&mut a, Link::take_change) && !until(&mut b, Link::take_change));
        fabric = builder.clone().build().unwrap();
        // In the other order, so that they get each other's ports.
        assert!(until(&mut b, Link::take_change));
        // Waiting would spin on the packet that is left in the loopback.
        for _ in 0..100 {
            fabric.runtime().sleep(Duration::from_millis(10));
            a.wake();
        }
        assert_eq!(a.take_change(), Some(true));
        assert_eq!(receive(&mut a), b"own");
        for _ in 0..2 {
            send_number(&mut a, b.mac(), round);
            assert_eq!(number(&receive(&mut b)), round);
            send_number(&mut b, a.mac(), round);
            assert_eq!(number(&receive(&mut a)), round);
        }
        assert_eq!(a.deadline(), None);
    }
}

#[test]
fn a_link_that_waits_for_its_fabric_wakes_seldom() {
    let fabric = restartable().0.build().unwrap();
    let mut a = plug(&fabric, "a");
    drop(fabric);
    let mut looks = 0;
    wait_for(&mut a, LONG, |_| {
        looks += 1;
        None::<()>
    });
    // The closure runs twice for each time that the link wakes.
    assert!((2..=120).contains(&looks), "{looks}");
}

#[test]
fn a_link_stays_down_on_a_fabric_that_does_not_suit_it_and_joins_the_next() {
    let (builder, name) = restartable();
    let first = builder.clone().build().unwrap();
    let mut a = plug(&first, "a");
    drop(first);
    assert!(!until(&mut a, Link::take_change));
    let stays_down = |a: &mut Link| assert_eq!(wait_for(a, LONG, Link::take_change), None);

    let other_layer = builder.clone().layer(LinkLayer::InfiniBand).build().unwrap();
    stays_down(&mut a);
    assert!(a.rejoin_refusal().contains("now carries InfiniBand"), "{}", a.rejoin_refusal());
    drop(other_layer);

    let other_version = named_socket::Listener::bind(&name).unwrap();
    stays_down(&mut a);
    let socket = other_version.accept().unwrap().unwrap();
    socket.send_bytes(&(VERSION + 1).to_le_bytes(), &[]).unwrap();
    stays_down(&mut a);
    assert!(a.rejoin_refusal().contains("Use the same release"), "{}", a.rejoin_refusal());
    drop((socket, other_version));

    let fabric = builder.build().unwrap();
    let namesake = fabric.link("a").unwrap();
    stays_down(&mut a);
    assert!(a.rejoin_refusal().contains("already attached"), "{}", a.rejoin_refusal());
    drop(namesake);
    assert!(until(&mut a, Link::take_change));
}

#[test]
fn a_fabric_tells_why_a_link_is_down() {
    let name = fresh_name();
    let why = |layer| obstacle(&name, "a", layer).unwrap_or_default();
    assert!(why(LinkLayer::Ethernet).contains("no such fabric is running"));
    let fabric = start(&name);
    let _a = join(&name, Some("a"));
    // A busy machine may not answer in time, which the advice then says.
    let settled =
        |layer| (0..60).map(|_| why(layer)).find(|why| !why.contains("no answer")).unwrap();
    assert_eq!(settled(LinkLayer::Ethernet), "");
    assert!(settled(LinkLayer::InfiniBand).contains("now carries Ethernet"));
    fabric.set_cable("a", false).unwrap();
    assert!(settled(LinkLayer::Ethernet).contains(&format!("`ferrib link --fabric {name} a up`")));
}
