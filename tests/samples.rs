//! The driver on a model that answers with the capabilities and page counts of a real card.

use std::process::Command;
use std::time::Duration;

use ferrib::sim::{Fabric, LinkLayer, Profile, Testbed};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::{Address, Peer, Port, QpKind, SendRequest, Sending};
use ferrib::wire::Psn;
use ferrib_hca::mlx5::layout::*;
use ferrib_sim::internal::ProfileExt;

const PATIENCE: Duration = Duration::from_secs(60);

/// A command or a reply, from Linux's dump of its queue entry and the blocks after it.
fn reassemble(dump: &str) -> Vec<u8> {
    let rows = dump.lines().filter_map(|line| line.split_once("] ")?.1.split_once(": "));
    let rows = rows.filter(|(offset, _)| usize::from_str_radix(offset, 16).is_ok());
    let words = rows.flat_map(|(_, words)| words.split_whitespace());
    let bytes: Vec<u8> =
        words.flat_map(|word| u32::from_str_radix(word, 16).unwrap().to_be_bytes()).collect();
    let entry = CmdQueueEntry::parse(&bytes);
    let is_request = dump.lines().next().unwrap().ends_with("INPUT");
    let head = if is_request {
        entry.command_input_inline_data()
    } else {
        entry.command_output_inline_data()
    };
    let blocks = bytes[CmdQueueEntry::LEN..].chunks(CmdIfBox::LEN);
    head.iter()
        .copied()
        .chain(blocks.flat_map(|block| *CmdIfBox::parse(block).mailbox_data()))
        .collect()
}

/// The commands that booted a ConnectX-4 Lx, and its replies.
fn trace() -> Vec<[Vec<u8>; 2]> {
    let folder = std::env::var("FERRIB_SAMPLES").expect("FERRIB_SAMPLES names the samples");
    let file = format!("{folder}/mlx5/connectx4lx-boot-trace.txt.gz");
    let text = Command::new("gzip").args(["-dc", &file]).output().expect("gzip").stdout;
    let halves: Vec<_> =
        String::from_utf8_lossy(&text).split("dump command ").skip(1).map(reassemble).collect();
    assert_eq!(halves.len(), 2 * 42, "{file}");
    halves.as_chunks().0.to_vec()
}

fn real_card() -> Profile {
    let (mut profile, mut pages, mut seen) = (Profile::default(), Vec::new(), Vec::new());
    for [request, reply] in trace() {
        let op_mod = CommandHeader::parse(&request).op_mod();
        match Opcode::of(&request) {
            Opcode::QUERY_PAGES => pages.push(QueryPagesOut::parse(&reply).num_pages() as i32),
            // Later answers show what that driver had set.
            Opcode::QUERY_HCA_CAP if !seen.contains(&op_mod) => {
                seen.push(op_mod);
                profile =
                    profile.capability_page(op_mod, QueryHcaCapOut::parse(&reply).capability());
            }
            _ => {}
        }
    }
    assert_eq!(pages, [6, 12_868]);
    profile.pages(pages[0], pages[1])
}

fn send_to_itself(port: &Port) {
    let attributes = port.attributes().unwrap();
    let address = match port.ip_addresses().first() {
        Some(&own) => port.resolve(own, PATIENCE).unwrap(),
        None => Address::new(attributes.lid),
    };
    let (pd, mut cq) = (port.device().create_pd().unwrap(), port.device().create_cq(1024).unwrap());
    let mut qp = pd.queue_pair(QpKind::Reliable).build(port, &cq).unwrap();
    let peer = Peer::new(address, qp.number(), Psn::new(0), attributes.active_mtu);
    qp.control().connect(&peer, &Sending::new(peer.psn)).unwrap();
    qp.post_receive(pd.buffer(64).unwrap(), 0).unwrap();
    qp.post_send(SendRequest::send_inline(b"hello").unsignalled()).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().into_result().unwrap().bytes(), b"hello");
}

#[test]
fn the_driver_runs_on_a_real_cards_values() {
    for (layer, node) in [(LinkLayer::Ethernet, "a,ip=192.0.2.1/24"), (LinkLayer::InfiniBand, "a")]
    {
        let profile = real_card();
        let monitor = profile.monitor();
        monitor.log_commands();
        let fabric =
            Fabric::builder().layer(layer).runtime(Runtime::virtual_time(1)).build().unwrap();
        let testbed = Testbed::on(fabric).unwrap();
        let port = testbed
            .port_with(node, profile)
            .unwrap_or_else(|error| panic!("{error}: {:?}", monitor.verdicts()));
        // The card offers 2 to the 23rd, with WQEs of 512 bytes.
        let limits = port.device().attributes();
        assert_eq!((limits.max_qps, limits.max_receive_segments), (1 << 18, 32));
        send_to_itself(&port);
        drop(port);

        let commands = monitor.take_commands();
        let pages = commands.iter().filter(|command| command.opcode == Opcode::MANAGE_PAGES.0);
        let gifts = pages
            .map(|command| ManagePagesIn::parse(&command.input))
            .filter(|it| it.op_mod() == manage_pages::GIVE);
        assert_eq!(gifts.map(|gift| gift.input_num_entries()).collect::<Vec<_>>(), [6, 12_868]);
        assert_eq!(
            commands.last().map(|command| Opcode(command.opcode)),
            Some(Opcode::DISABLE_HCA)
        );
        assert_eq!(monitor.verdicts(), []);
    }
}
