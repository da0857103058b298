//! The same calls on InfiniBand and on RoCE.

use ferrib::cm::{Ats, Cause};
use ferrib::sim::{Fabric, LinkLayer};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Peer, Sending};

use super::*;

fn on_both_layers(test: impl Fn(&Rig, Port, Port)) {
    for layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let rig = Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).layer(layer));
        test(&rig, rig.port("client,ip=192.0.2.2/24"), rig.port("server,ip=192.0.2.1/24"));
    }
}

fn assert_reaches(client: Port, server: Port, listener: Listener) {
    let connector = Connector::new(&client, listener.local_address().unwrap());
    let [(mut a, _ours), (mut b, _theirs)] =
        Scene { listener, connector, client, server }.connect();
    assert_delivers(&mut a, &mut b);
}

#[test]
fn ports_with_addresses_connect() {
    on_both_layers(|_, client, server| {
        for listen in [Listener::bind_ip, Listener::publish] {
            let listener = listen(&server, address("192.0.2.1:0")).unwrap();
            assert_reaches(client.clone(), server.clone(), listener);
        }
    });
}

#[test]
fn peers_that_trade_their_lid_and_gid_connect_by_hand() {
    on_both_layers(|_, client, server| {
        let (mut a, mut b) = (end(&client), end(&server));
        for (ours, theirs) in [(&a, &b), (&b, &a)] {
            let (there, sending) = (theirs.port.attributes().unwrap(), Sending::new(0.into()));
            let way = ours.port.address_to(there.lid, theirs.port.gid(0).unwrap(), PATIENCE);
            let peer = Peer::new(way.unwrap(), theirs.qp.number(), sending.psn, there.active_mtu);
            ours.qp.control().connect(&peer, &sending).unwrap();
        }
        assert_delivers(&mut a, &mut b);
    });
}

#[test]
fn an_address_that_the_port_lacks_is_published_while_the_listener_lives_or_refused_with_the_cure() {
    on_both_layers(|rig, client, _| {
        let (server, at) = (rig.port("bare"), address("192.0.2.3:7"));
        let published = Listener::publish(&server, at);
        if server.link_layer() == LinkLayer::Ethernet {
            let error = published.unwrap_err();
            assert!(matches!(error.cause(), Cause::ForeignAddress { .. }));
            return assert_says(&error, &["ip=ADDRESS/PREFIX"]);
        }
        assert_reaches(client.clone(), server.clone(), published.unwrap());
        rig.runtime().sleep(seconds(1));
        assert!(Ats::open(&client).unwrap().resolve(at.ip()).is_err());
    });
}
