//! Flow control, wake-ups, faults and capture, on the link layer that needs no manager.

use ferrib_wire::packet::{self, Bth, Ethernet, Frame, Ip, Ipv4, Packet, Route, Udp};

use super::*;
use crate::fabric::flow_control::HEAD_OF_QUEUE_LIFETIME;
use crate::fabric::{Faults, LinkLayer};

const BROADCAST: [u8; 6] = [0xff; 6];

fn ethernet() -> FabricBuilder {
    virtual_fabric().layer(LinkLayer::Ethernet)
}

fn frame(from: &Link, to: [u8; 6], number: u32, len: usize) -> Vec<u8> {
    let ethernet = Ethernet::default().with_source(from.mac()).with_destination(to);
    let frame = Frame { ethernet, vlan: None };
    let route = Route::RoceV2 { frame, ip: Ip::V4(Ipv4::default()), udp: Udp::default() };
    Packet::new(route, Bth::default().with_psn(number.into()), &vec![number as u8; len]).to_vec()
}

pub(super) fn send_number(from: &mut Link, to: [u8; 6], number: u32) {
    send(from, Destination::Mac(to), &frame(from, to, number, 8));
}

pub(super) fn number(frame: &[u8]) -> u32 {
    Packet::parse(LinkLayer::Ethernet, frame).unwrap().bth.psn().get()
}

fn numbers(link: &mut Link) -> Vec<u32> {
    receive_all(link).iter().map(|frame| number(frame)).collect()
}

/// Sends to `to` until the way is full, and says how many frames that took.
fn fill(from: &mut Link, to: [u8; 6]) -> u32 {
    let offer =
        |from: &mut Link, number| from.send(Destination::Mac(to), &frame(from, to, number, 4096));
    until(from, |from| offer(from, 0).then_some(()));
    (1..).find(|number| !offer(from, *number)).unwrap()
}

#[test]
fn unicast_reaches_one_node_and_broadcast_all_but_the_sender() {
    let fabric = ethernet().build().unwrap();
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|node| plug(&fabric, node));
    send_number(&mut a, b.mac(), 1);
    send_number(&mut a, BROADCAST, 2);
    assert_eq!([&mut b, &mut c, &mut a].map(numbers), [vec![1, 2], vec![2], vec![]]);
    assert_eq!((a.counters().xmit_packets, b.counters().rcv_bytes), (2, 2 * 62));
}

#[test]
fn loopback_needs_no_link() {
    let fabric = ethernet().build().unwrap();
    let mut link = fabric.link("a").unwrap();
    assert!(link.send(Destination::Loopback, b"self") && link.send(Destination::Switch, b"lost"));
    assert_eq!(receive_all(&mut link), [b"self"]);
    assert_eq!(link.counters().xmit_discards, 1);
}

#[test]
fn a_full_ring_holds_back_only_its_sender_until_there_is_room() {
    let fabric = ethernet().build().unwrap();
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|node| plug(&fabric, node));
    let held = fill(&mut a, b.mac());
    send_number(&mut a, c.mac(), 7);
    assert_eq!(numbers(&mut c), [7]);

    a.wake();
    assert!(a.peek().is_none() && a.sleep());
    let woken = |link: &Link| link.runtime().wait(&[link.as_fd()], link.runtime().now());
    assert!(!woken(&a));
    assert_eq!(numbers(&mut b), Vec::from_iter(0..held));
    assert!(woken(&a));
    assert_eq!(a.counters().xmit_discards, 0);
}

#[test]
fn a_node_that_reads_nothing_costs_its_senders_one_lifetime() {
    for fabric in [ethernet(), ethernet().record(true)] {
        let fabric = fabric.build().unwrap();
        let [mut a, stopped, mut c] = ["a", "b", "c"].map(|node| plug(&fabric, node));
        let start = fabric.runtime().now();
        (0..2000).for_each(|number| send_number(&mut a, stopped.mac(), number));
        send_number(&mut a, c.mac(), 7);
        assert_eq!(number(&receive(&mut c)), 7);
        let waited = fabric.runtime().now() - start;
        assert!((HEAD_OF_QUEUE_LIFETIME..HEAD_OF_QUEUE_LIFETIME * 2).contains(&waited));
    }
}

#[test]
fn what_a_node_sent_before_it_left_still_arrives() {
    for fabric in [ethernet(), ethernet().record(true)] {
        let fabric = fabric.build().unwrap();
        let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
        (0..200).for_each(|number| send_number(&mut a, b.mac(), number));
        drop(a);
        assert_eq!(numbers(&mut b), Vec::from_iter(0..200));
    }
}

#[test]
fn a_node_that_returns_is_reached_by_a_new_ring() {
    let fabric = ethernet().build().unwrap();
    let mut a = plug(&fabric, "a");
    for round in 0..3 {
        let mut b = plug(&fabric, "b");
        send_number(&mut a, b.mac(), round);
        assert_eq!(numbers(&mut b), [round]);
    }
}

#[test]
fn a_pulled_cable_carries_nothing_and_both_edges_are_seen() {
    let fabric = ethernet().build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    send_number(&mut a, b.mac(), 1);
    fabric.set_cable("b", false).unwrap();
    send_number(&mut a, b.mac(), 2);
    fabric.runtime().sleep(Duration::from_millis(1));
    fabric.set_cable("b", true).unwrap();
    send_number(&mut a, b.mac(), 3);
    assert_eq!(numbers(&mut b), [1, 3]);
    assert_eq!([(); 3].map(|()| b.take_change()), [Some(false), Some(true), None]);

    let error = fabric.set_cable("c", false).unwrap_err().to_string();
    assert!(error.contains("no such node. Attached now: a, b"), "{error}");
}

#[test]
fn a_name_in_use_and_a_full_switch_are_refused() {
    let fabric = ethernet().ports(2).build().unwrap();
    let _nodes = ["a", "b"].map(|node| plug(&fabric, node));
    assert!(fabric.link("a").unwrap_err().to_string().contains("already attached"));
    assert!(fabric.link("c").unwrap_err().to_string().contains("all 2 ports are in use"));
}

#[test]
fn links_go_down_when_the_fabric_stops() {
    let mut link = plug(&ethernet().build().unwrap(), "a");
    assert!(!until(&mut link, Link::take_change));
}

/// What arrives of 400 frames, and how many had a bad CRC.
fn through(faults: Faults, seed: u64) -> (Vec<u32>, u64) {
    let fabric = ethernet().faults(faults).seed(seed).build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    (0..400).for_each(|number| send_number(&mut a, b.mac(), number));
    (numbers(&mut b), b.counters().rcv_errors)
}

#[test]
fn each_fault_strikes_about_as_often_as_asked() {
    let (none, all) = (Faults::default(), Vec::from_iter(0..400));
    assert!((340..380).contains(&through(none.loss(0.1), 1).0.len()));

    let mut doubled = through(none.duplicate(0.1), 1).0;
    assert!((420..460).contains(&doubled.len()));
    doubled.dedup();
    assert_eq!(doubled, all);

    let mut shuffled = through(none.reorder(0.1), 1).0;
    assert!((20..60).contains(&shuffled.windows(2).filter(|pair| pair[0] > pair[1]).count()));
    shuffled.sort_unstable();
    assert_eq!(shuffled, all);

    let (sound, damaged) = through(none.corrupt(0.1), 1);
    assert!((20..60).contains(&damaged) && sound.is_sorted());
    assert_eq!(sound.len() as u64 + damaged, 400);
}

#[test]
fn a_seed_fixes_the_faults() {
    let faults = Faults::default().loss(0.1).duplicate(0.1).reorder(0.1).corrupt(0.1);
    assert_eq!(through(faults, 5), through(faults, 5));
    assert_ne!(through(faults, 5), through(faults, 6));
    assert!(ethernet().faults(faults.loss(f64::NAN)).build().is_err());
}

#[test]
fn a_filter_drops_what_it_picks_and_the_record_shows_the_rest() {
    let fabric = ethernet().record(true).build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    fabric.drop_packets(|frame| number(frame) == 1);
    (0..3).for_each(|number| send_number(&mut a, b.mac(), number));
    let received = receive_all(&mut b);
    assert_eq!(received.iter().map(|frame| number(frame)).collect::<Vec<_>>(), [0, 2]);
    let recorded = fabric.take_packets();
    let bodies = recorded.iter().map(|it| packet::verify(LinkLayer::Ethernet, it.bytes()).unwrap());
    assert_eq!(bodies.collect::<Vec<_>>(), received);
}

#[test]
fn threads_that_sleep_between_packets_miss_no_wake_up() {
    const ROUNDS: u32 = 3000;
    let fabric = Fabric::builder().layer(LinkLayer::Ethernet).build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    let (to_a, to_b) = (a.mac(), b.mac());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..ROUNDS {
                let number = number(&receive(&mut b));
                send_number(&mut b, to_a, number);
            }
        });
        for round in 0..ROUNDS {
            send_number(&mut a, to_b, round);
            assert_eq!(number(&receive(&mut a)), round);
        }
    });
}

#[test]
fn sixty_four_senders_are_all_heard_by_a_node_that_only_polls() {
    let fabric = ethernet().ports(65).build().unwrap();
    let mut hub = plug(&fabric, "hub");
    let mut nodes: Vec<_> = (0..64).map(|node| plug(&fabric, &format!("n{node}"))).collect();
    for _ in 0..2 {
        nodes.iter_mut().zip(0..).for_each(|(node, number)| send_number(node, hub.mac(), number));
        let mut heard: Vec<_> =
            std::iter::from_fn(|| take(&mut hub)).map(|it| number(&it)).collect();
        heard.sort_unstable();
        assert_eq!(heard, Vec::from_iter(0..64));
        // Long enough for the rings to go cold.
        assert!((0..5000).all(|_| hub.peek().is_none()));
    }
}
