//! What an interface says when the subnet is not as it needs.

use ferrib::mad::Claim;
use ferrib::verbs::QpKind;
use ferrib::wire::mad::{Rate, Record, Status as SaStatus};
use ferrib::wire::{Gid, Mtu};

use super::*;
use crate::administrator::redirect_to;
use crate::management::mad;
use crate::rig::End;

fn group(pkey: u16) -> McMemberRecord {
    let mgid: Gid = format!("ff12:401b:{pkey:x}::ffff:ffff").parse().unwrap();
    let group = McMemberRecord::new().with_mgid(mgid).with_pkey(PKey(pkey));
    group.with_mtu(Some(Mtu::Bytes2048)).with_rate(Rate::at_most(10_000))
}

/// The status of an interface in the partitions 0x7fff and 0x8042, whose SA has `groups` and
/// refuses every join. With `None` it is silent.
fn status_with(groups: Option<&[McMemberRecord]>) -> String {
    let rig = Rig::new();
    let (port, administrator) = (rig.port("a"), rig.port("administrator"));
    let guid = port.attributes().unwrap().guid;
    let partitions = Partitions::default().port(guid, [0x7fff, 0x8042].map(PKey));
    rig.testbed.manager().unwrap().set_partitions(partitions).wait().unwrap();
    let requests = mad(&administrator).listen(Claim::class(Class::SA)).unwrap();
    redirect_to(&port, &administrator);
    let (interface, _packets) = describe(&port, 1, Mode::Datagram).start().unwrap();
    for _ in 0..1000 {
        if let status @ Status::Joining { error: Some(_), .. } = interface.status() {
            return status.to_string();
        }
        let Some((request, groups)) = requests.wait(MOMENT).unwrap().zip(groups) else { continue };
        let asked: McMemberRecord = request.mad().attribute();
        let found = groups.iter().find(|group| group.mgid() == asked.mgid());
        let response = match (request.mad().method(), found) {
            (Method::GET_TABLE, Some(group)) => {
                let offset = McMemberRecord::SIZE.div_ceil(8) as u16;
                request
                    .mad()
                    .response(SaStatus::OK)
                    .with_attribute(group)
                    .with_attribute_offset(offset)
            }
            (Method::GET_TABLE, None) => request.mad().response(SaStatus::NO_RECORDS),
            _ => request.mad().response(SaStatus::REQUEST_INVALID),
        };
        mad(&administrator).send(request.source(), response).unwrap();
    }
    panic!("it says only: {}", interface.status());
}

#[test]
fn a_failed_join_is_told_its_real_cause() {
    let fast = group(0xffff).with_rate(Rate::at_most(800_000));
    for (groups, cause, wrong_cause) in [
        (Some(&[][..]), "0xffff has none. Give it the ipoib flag", "--pkey"),
        (Some(&[group(0x8042)]), "--pkey 0x8042", "status"),
        (Some(&[fast, group(0x8042)]), "its rate is 800 Gb/s", "ipoib flag"),
        (Some(&[group(0xffff)]), "request invalid", "ipoib flag"),
        (None, "did not answer", "ipoib flag"),
    ] {
        let status = status_with(groups);
        assert!(status.contains(cause) && !status.contains(wrong_cause), "{status}");
    }
}

#[test]
fn two_limited_members_are_told_why_they_cannot_connect() {
    let rig = Rig::new();
    let (near, far) = (rig.port("a"), rig.port("b"));
    let limited = Partitions::default().others([PKey(0x7fff)]);
    rig.testbed.manager().unwrap().set_partitions(limited).wait().unwrap();
    let _nodes = (Node::new(&near, 1, Mode::Datagram), Node::new(&far, 2, Mode::Datagram));
    let end = End::new(near.clone(), |pd| pd.queue_pair(QpKind::Reliable));
    // ATS has the first, and ARP is asked in vain for both.
    for peer in ["192.0.2.2", "192.0.2.3"] {
        let connector = Connector::new(&near, SocketAddr::new(ip(peer), 7471));
        let error = connector.connect(&end.qp).unwrap_err().to_string();
        assert!(error.contains("only limited membership (P_Key 0x7fff)"), "{error}");
    }
}
