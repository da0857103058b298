//! Whatever a node or a switch may say on its socket, or write in shared memory.

use std::os::fd::OwnedFd;

use ferrib_fuzz::{reached, run};
use ferrib_wire::Lid;
use ferrib_wire::internal::{
    DirectedRoute, LinearForwardingTable, MulticastForwardingTable, SwitchInfo,
};
use ferrib_wire::mad::smp::{NodeInfo, PortInfo, PortState};
use ferrib_wire::mad::{Class, Mad, Method};
use rustix::fs::fstat;
use rustix::net::SendFlags;

use super::ethernet::{number, send_number};
use super::infiniband::{SWITCH_LID, counters_request, datagram, managed, request, send_data};
use super::*;
use crate::fabric::control::{self, Message, Socket};
use crate::fabric::region::Region;
use crate::fabric::tables::{Tables, Waker};
use crate::fabric::{LinkLayer, ring};

const MOMENT: Duration = Duration::from_millis(5);

/// The pieces of an input, each of which follows its length.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = input.split_first()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(len.into()));
        Some(piece)
    })
}

fn script(messages: &[Message]) -> Vec<u8> {
    let piece = |bytes: Vec<u8>| [&[bytes.len() as u8], &bytes[..]].concat();
    messages.iter().map(Message::emit).flat_map(piece).collect()
}

fn visit(fabric: &Fabric) -> Socket {
    let (near, far) = Socket::pair().unwrap();
    fabric.change(|switch| switch.admit(far)).unwrap();
    near
}

fn from_a_node(input: &[u8]) {
    let fabric = virtual_fabric().layer(LinkLayer::Ethernet).ports(4).build().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|node| plug(&fabric, node));
    let rogue = visit(&fabric);
    for piece in pieces(input) {
        _ = rustix::net::send(&rogue, piece, SendFlags::NOSIGNAL);
    }
    fabric.runtime().sleep(MOMENT);
    while let Ok(Some((answer, _))) = rogue.receive() {
        match answer {
            Message::TxRing(_) => reached("given a ring"),
            Message::Done(_) => reached("obeyed"),
            Message::Refused(_) => reached("refused"),
            _ => {}
        }
    }
    drop(rogue);

    for (node, link) in [("a", &mut a), ("b", &mut b)] {
        fabric.set_cable(node, true).unwrap();
        until(link, |link| link.is_up().then_some(()));
    }
    send_number(&mut a, b.mac(), 7);
    assert_eq!(number(&receive(&mut b)), 7);
    let _newcomers =
        ["c", "d"].map(|node| fabric.link(node).expect("the rogue's port is free again"));
}

#[test]
fn no_message_from_a_node_keeps_the_switch_from_serving_others() {
    use Message::*;
    let samples = [
        script(&[Join("rogue".into()), Enable(true), Connect(1), Connect(2), Enable(false)]),
        script(&[Cable { node: "a".into(), plugged: false }]),
        script(&[Listen, Listen]),
    ];
    run(from_a_node, &samples, 300, &["given a ring", "obeyed", "refused"]);
}

fn from_a_switch(input: &[u8]) {
    let (runtime, (near, switch)) = (Runtime::virtual_time(1), Socket::pair().unwrap());
    let tables_file = Region::<Tables>::allocate("tables").unwrap();
    let tables = Region::<Tables>::map(&tables_file).unwrap().into();
    let (waker, ring) = (Waker::new(&tables, 1).unwrap(), ring::allocate().unwrap());
    let [tables_file, waker, ring] = [tables_file.as_fd(), waker.as_fd(), ring.as_fd()];
    (0..=u8::MAX).for_each(|port| tables.set_direct(port, true));
    (0..=u8::MAX).for_each(|port| tables.set_lid(Lid(port.into()), port));
    // Every ring is the same one, so the link also reads what several writers have garbled.
    for (index, piece) in pieces(input).take(32).enumerate() {
        let files =
            if index == 0 { &[tables_file, waker, waker, ring, ring][..] } else { &[ring, waker] };
        switch.send_bytes(piece, files).unwrap();
    }
    let mut link = match Link::plug_in(&runtime, near, None, "a") {
        Ok(link) => link,
        Err(cause) => return assert!(!cause.to_string().contains(char::is_control)),
    };
    link.set_enabled(true);
    link.wake();
    reached(if link.is_up() { "up" } else { "down" });
    for lid in 0..5 {
        link.send(Destination::Lid(Lid(lid)), b"packet");
    }
    assert!(std::iter::from_fn(|| take(&mut link)).take(10_000).count() < 10_000);
    link.sleep();
}

#[test]
fn no_message_from_a_switch_makes_a_link_panic_or_spin() {
    use Message::*;
    let welcome = || Welcome { port: 1, layer: LinkLayer::InfiniBand };
    let packet = Packet { time: MOMENT, skipped: 1, bytes: b"packet".into() };
    let samples = [
        script(&[welcome(), Carrier(true), TxRing(2), RxRing(2), RxRing(3), Gone(2), TxRing(3)]),
        script(&[welcome(), Carrier(true), packet, Refused("full".into()), Carrier(false)]),
        script(&[welcome(), Diagnose("a".into()), End { skipped: 1 }]),
        script(&[Refused("all ports are in use".into())]),
    ];
    run(from_a_switch, &samples, 300, &["up", "down"]);
}

fn to_the_switch(input: &[u8]) {
    let fabric = virtual_fabric().ports(4).build().unwrap();
    let [manager, ..] = &mut managed(&fabric);
    send(manager, Destination::Switch, input);
    reached(if wait_for(manager, MOMENT, take).is_some() { "answered" } else { "dropped" });
    send_data(manager, Lid(2));
    send_data(manager, Lid(0xc000));
    fabric.runtime().sleep(MOMENT);
    fabric.link("newcomer").unwrap();
}

#[test]
fn no_packet_makes_the_switch_panic() {
    let directed = |mut smp: Mad| {
        smp.route_outgoing(false);
        datagram(15, Lid::PERMISSIVE, &smp.emit())
    };
    let by_lid = Mad::request::<NodeInfo>(Class::SMP_LID, Method::GET).emit();
    let groups = MulticastForwardingTable::new().with_masks([0xffff; 32]);
    let samples = [
        directed(request(Method::SET, 2, &PortInfo::new().with_state(PortState::DOWN))),
        directed(request(Method::SET, 0, &SwitchInfo::new().with_linear_top(Lid(64)))),
        directed(request(Method::SET, 1, &LinearForwardingTable::new())),
        directed(request(Method::SET, 0, &groups)),
        directed(*request(Method::GET, 0, &NodeInfo::new()).set_route(&[1, 2])),
        datagram(15, SWITCH_LID, &by_lid),
        counters_request(Method::SET, 2),
    ];
    run(to_the_switch, &samples, 200, &["answered", "dropped"]);
}

/// A store to shared memory: four bytes that choose a file, four a place in it, and eight to put there.
fn store(file: u32, offset: usize, value: u64) -> Vec<u8> {
    [&file.to_le_bytes()[..], &(offset as u32).to_le_bytes(), &value.to_ne_bytes()].concat()
}

fn in_shared_memory(input: &[u8]) {
    let fabric = virtual_fabric().ports(4).build().unwrap();
    let mut nodes = managed(&fabric);
    let rogue = visit(&fabric);
    let (_, files) =
        rogue.ask(fabric.runtime(), &Message::Join("rogue".into()), control::TIMEOUT).unwrap();
    let [tables, _, waker, outward, inward] = control::files(files).unwrap();
    rogue.ask(fabric.runtime(), &Message::Enable(true), control::TIMEOUT).unwrap();
    let mut files: Vec<OwnedFd> = vec![tables, outward, inward];
    let (_, ring_and_waker) =
        rogue.ask(fabric.runtime(), &Message::Connect(2), control::TIMEOUT).unwrap();
    files.extend(ring_and_waker.into_iter().take(1));

    for store in input.as_chunks::<16>().0 {
        let word = |at: usize| u32::from_le_bytes(*store[at..].first_chunk().unwrap());
        let file = &files[word(0) as usize % files.len()];
        let offset = u64::from(word(4)) % (fstat(file).unwrap().st_size as u64 - 8);
        rustix::io::pwrite(file, &store[8..], offset).unwrap();
    }
    rustix::io::write(&waker, &1_u64.to_ne_bytes()).unwrap();

    let [manager, victim, _] = &mut nodes;
    (1..=4).for_each(|port| {
        _ = manager.send(Destination::Switch, &counters_request(Method::GET, port))
    });
    send(manager, Destination::Lid(Lid(2)), b"data");
    manager.sync();
    for packet in std::iter::from_fn(|| wait_for(victim, MOMENT, take)) {
        reached(if packet == b"data" { "delivered" } else { "forged" });
    }
    if victim.counters().rcv_errors > 0 {
        reached("bad CRC");
    }
    fabric.link("a").expect_err("the switch still knows its members");
}

#[test]
fn nothing_in_shared_memory_makes_the_switch_or_a_node_panic() {
    let first_slot = |file, word| store(file, ring::FIRST_SLOT, word);
    let samples = [
        // A slot's word is its number from 1, a flag for CRCs, and a length.
        [first_slot(1, 0x1_0040), first_slot(3, 0x1_1000), store(2, 0, 1 << 32)].concat(),
        [first_slot(1, 0x1_8040), first_slot(3, 0x1_8040), store(0, 128, u64::MAX)].concat(),
        // The largest counts that the rogue can report for its port.
        (0..4)
            .flat_map(|count| store(0, Tables::TRAFFIC + 4 * 128 + 8 * count, u64::MAX))
            .collect(),
    ];
    run(in_shared_memory, &samples, 200, &["delivered", "forged", "bad CRC"]);
}
