//! Fabrics that are found by name.

use std::os::unix::net::UnixListener;

use rustix::net::{RecvFlags, SendFlags};

use super::ethernet::{number, send_number};
use super::*;
use crate::fabric::control::{Message, Socket, VERSION};
use crate::fabric::{LinkLayer, Tap, rendezvous, run_directory, set_cable};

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
    let newer_node = rendezvous::connect(&name).unwrap();
    rustix::net::send(&newer_node, &other, SendFlags::empty()).unwrap();
    assert!(runtime.wait(&[newer_node.as_fd()], runtime.deadline(Duration::from_secs(60))));
    let mut version = [0; 2];
    rustix::net::recv(&newer_node, &mut version, RecvFlags::PEEK).unwrap();
    assert_eq!(version, VERSION.to_le_bytes());
    assert!(matches!(newer_node.receive(), Ok(Some((Message::Refused(_), _)))));

    let (node, newer_switch) = Socket::pair().unwrap();
    rustix::net::send(&newer_switch, &other, SendFlags::empty()).unwrap();
    let error = Link::plug_in(&runtime, node, "a").unwrap_err().to_string();
    assert!(error.contains("Use the same release"), "{error}");
}
