//! Connections between whole stacks.

pub mod ats;
mod both_layers;
mod connecting;
mod ethernet;
mod faults;
mod lifetime;
mod paths;
mod two_ports;

use std::net::SocketAddr;
use std::time::Duration;

use ferrib::cm::{Connecting, Connection, Connector, Destination, Listener, Request};
use ferrib::verbs::{Port, QpKind, QpState, SendRequest};
use ferrib::wire::internal::cm::Message;
use ferrib::wire::mad::Mad;
use ferrib::wire::packet::Packet;
use ferrib::wire::{Qpn, ServiceId};

use crate::rig::{End, PATIENCE, Rig, assert_says};

const SERVICE: ServiceId = ServiceId(0x1234);

/// A listener, and a port from which to reach it.
struct Scene {
    listener: Listener,
    connector: Connector,
    client: Port,
    server: Port,
}

impl Scene {
    fn new(rig: &Rig) -> Self {
        Self::between(rig.port("client"), rig.port("server"))
    }

    fn between(client: Port, server: Port) -> Self {
        let connector =
            Connector::new(&client, Destination::service(server.gid(0).unwrap(), SERVICE));
        Self { listener: Listener::bind(&server, SERVICE).unwrap(), connector, client, server }
    }

    fn request(&self) -> Request {
        self.listener.wait(PATIENCE).unwrap().expect("no request came")
    }

    /// The client's side of a new connection, and the server's.
    fn connect(&self) -> [(End, Connection); 2] {
        self.connect_ends(end(&self.client), end(&self.server))
    }

    fn connect_ends(&self, client: End, server: End) -> [(End, Connection); 2] {
        let connecting = self.connector.start(&client.qp).unwrap();
        let accepted = self.request().accept(&server.qp).unwrap();
        [(client, connecting.wait().unwrap()), (server, accepted)]
    }

    fn start(&self) -> (End, Connecting) {
        let client = end(&self.client);
        let connecting = self.connector.start(&client.qp).unwrap();
        (client, connecting)
    }
}

/// An RC queue pair with one receive posted.
fn end(port: &Port) -> End {
    end_of_kind(port, QpKind::Reliable)
}

fn end_of_kind(port: &Port, kind: QpKind) -> End {
    let mut end = End::new(port.clone(), |pd| pd.queue_pair(kind).depth(8, 8));
    end.qp.post_receive(end.pd.buffer(128).unwrap(), 0).unwrap();
    end
}

fn assert_delivers(from: &mut End, to: &mut End) {
    from.run(SendRequest::send_inline(b"hello")).status().unwrap();
    assert_eq!(to.done().bytes(), b"hello");
}

fn state(end: &End) -> QpState {
    end.qp.control().attributes().unwrap().state
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// Loses the CM messages, named as `REQ` and so on, that `lost` picks.
fn lose(rig: &Rig, mut lost: impl FnMut(&str) -> bool + Send + 'static) {
    let layer = rig.testbed.fabric().layer();
    rig.testbed.fabric().drop_packets(move |bytes| {
        let packet = Packet::parse(layer, bytes).ok().filter(|it| it.bth.dest_qp() == Qpn::GSI);
        let message = packet.and_then(|it| Message::parse(&Mad::parse(it.payload).ok()?).ok());
        message.is_some_and(|message| lost(message.name()))
    });
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
