//! Another port, as people name one.

use std::net::IpAddr;
use std::str::FromStr;

use ferrib::cm::{Ats, Cause};
use ferrib::mad::internal::MadPortExt;
use ferrib::mad::{Address, Error, MadPort};
use ferrib::srp::TargetAddress;
use ferrib::wire::internal::escape;
use ferrib::wire::mad::sa::{NodeRecord, PathRecord, Query};
use ferrib::wire::mad::smp::NodeInfo;
use ferrib::wire::packet::LinkLayer;
use ferrib::wire::{Gid, Guid, Lid};

use super::Result;

/// A GUID starts with a vendor's 24-bit number, so it has this many digits without its leading zeros.
const SHORTEST_GUID: usize = 11;
const GUID_DIGITS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortName {
    Lid(Lid),
    /// That of a port, or of a node that has only one on the subnet.
    Guid(Guid),
    /// A GID, or an IP address in the form of one.
    Gid(Gid),
}

impl FromStr for PortName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let lid = hex.map_or(text.parse(), |digits| u16::from_str_radix(digits, 16)).ok();
        let lid = lid.filter(|_| text.len() < GUID_DIGITS).map(Lid);
        // A few digits alone are a mistyped LID sooner than a GUID.
        let guid = text.parse().ok().filter(|_| hex.is_some() || text.len() >= SHORTEST_GUID);
        let ip = || text.parse::<IpAddr>().ok().map(Gid::from);
        let of_target = || text.parse::<TargetAddress>().ok()?.gid();
        match (lid, guid, text.parse().ok().or_else(ip).or_else(of_target)) {
            (Some(lid), ..) if lid.is_unicast() => Ok(Self::Lid(lid)),
            (Some(_), ..) => Err("the LID of a port is from 1 to 49151".into()),
            (_, Some(guid), _) => Ok(Self::Guid(guid)),
            (.., Some(gid)) => Ok(Self::Gid(gid)),
            _ => Err(format!(
                "\"{}\" is not a GID or any other name of a port; give a LID (4), a GUID \
                 (0x0002c90300001235), an IP address or a GID (fe80::2:c903:0:1235)",
                escape(text.as_bytes())
            )),
        }
    }
}

impl PortName {
    /// Where its QP1 is, seen from `port`.
    pub fn address(&self, port: &MadPort) -> Result<Address> {
        match *self {
            Self::Gid(gid) if is_ethernet(port) => Ok(Address::from_gid(gid)),
            Self::Lid(lid) => {
                port.require_infiniband("a LID")?;
                Ok(Address::from_lid(lid))
            }
            _ => Ok(Address::from(&self.path(port)?)),
        }
    }

    /// Its GID, seen from `port`.
    pub fn gid(&self, port: &MadPort) -> Result<Gid> {
        match *self {
            Self::Gid(gid) if is_ethernet(port) => Ok(gid),
            _ => Ok(self.path(port)?.dgid()),
        }
    }

    fn path(&self, port: &MadPort) -> Result<PathRecord> {
        let prefix = port.port().gid(0)?.prefix();
        match *self {
            Self::Lid(lid) => {
                port.require_infiniband("a LID")?;
                let path = port.sa()?.path_for(Query::new().with(PathRecord::DLID, lid)).wait();
                Ok(path.map_err(|error| format!("cannot find the port with LID {lid}: {error}"))?)
            }
            Self::Guid(guid) => {
                port.require_infiniband("looking up a GUID")?;
                path_to_guid(port, prefix, guid)
            }
            Self::Gid(gid) if [prefix, Gid::DEFAULT_PREFIX].contains(&gid.prefix()) => {
                Ok(port.sa()?.path(gid).wait()?)
            }
            Self::Gid(gid) => path_to_ip(port, gid.to_ip()),
        }
    }
}

fn is_ethernet(port: &MadPort) -> bool {
    port.port().link_layer() == LinkLayer::Ethernet
}

/// ibv_devinfo and ibnetdiscover show a node's GUID, which on many adapters is not its port's.
fn path_to_guid(port: &MadPort, prefix: u64, guid: Guid) -> Result<PathRecord> {
    let sa = port.sa()?;
    let missing = match sa.path(Gid::new(prefix, guid)).wait() {
        Err(missing @ Error::NoPath { .. }) => missing,
        outcome => return Ok(outcome?),
    };
    let query = Query::new().with(NodeRecord::INFO.then(NodeInfo::NODE_GUID), guid);
    let records = sa.table(query).wait().unwrap_or_default();
    match Vec::from_iter(records.iter().map(|record| record.info().port_guid()))[..] {
        [] => Err(missing.into()),
        [only] => Ok(sa.path(Gid::new(prefix, only)).wait()?),
        ref several => {
            let ports = Vec::from_iter(several.iter().map(Guid::to_string)).join(", ");
            Err(format!("{guid} is a node with several ports; name one of them: {ports}").into())
        }
    }
}

/// What is no known IPv6 address may be the GID of a port in another subnet.
fn path_to_ip(port: &MadPort, ip: IpAddr) -> Result<PathRecord> {
    let sa = port.sa()?;
    match Ats::open(port.port())?.resolve(ip) {
        Ok(gids) => {
            let gid =
                gids.first().ok_or_else(|| format!("no port has registered {ip} with ATS"))?;
            Ok(sa.path(*gid).wait()?)
        }
        Err(error) if ip.is_ipv6() && matches!(error.cause(), Cause::Unresolved { .. }) => {
            Ok(sa.path(ip.into()).wait().map_err(|_| error)?)
        }
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use ferrib::mad::internal::{Context, MessageExt, PendingExt};
    use ferrib::mad::{Claim, Message, Received};
    use ferrib::sim::{Fabric, Testbed};
    use ferrib::verbs::runtime::Runtime;
    use ferrib::wire::mad::smp::PortInfo;
    use ferrib::wire::mad::{Attribute, Class, Mad, Method};

    use super::*;

    #[test]
    fn each_kind_of_name_is_told_apart() {
        let guid = Guid(0x0002_c903_0000_1235);
        let gid = PortName::Gid(Gid::link_local(guid));
        let target = "id_ext=0002c90300001234,ioc_guid=0002c90300001234,\
                      dgid=fe800000000000000002c90300001235,pkey=ffff,service_id=0002c90300001234";
        for (text, name) in [
            ("12", PortName::Lid(Lid(12))),
            ("0x12", PortName::Lid(Lid(18))),
            ("0x0012", PortName::Lid(Lid(18))),
            ("0x0000000000000012", PortName::Guid(Guid(18))),
            ("0x2c90300001235", PortName::Guid(guid)),
            ("2c90300001235", PortName::Guid(guid)),
            ("(2c90300001235)", PortName::Guid(guid)),
            ("H-0002c90300001235", PortName::Guid(guid)),
            ("0002:c903:0000:1235", PortName::Guid(guid)),
            ("00:02:c9:03:00:00:12:35", PortName::Guid(guid)),
            ("fe80::2:c903:0:1235", gid),
            ("ib.fe800000000000000002c90300001235", gid),
            ("80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:12:35", gid),
            (target, gid),
            ("192.0.2.1", PortName::Gid("::ffff:192.0.2.1".parse().unwrap())),
        ] {
            assert_eq!(text.parse(), Ok(name), "{text}");
        }
        for text in ["", "0", "65535", "70000", "cafe", "192.0.2"] {
            assert!(text.parse::<PortName>().is_err(), "{text}");
        }
    }

    /// The model gives a node its port's GUID, so an SA that relays to the real one gives it another.
    #[test]
    fn a_node_guid_leads_to_the_nodes_only_port() {
        const NODE: Guid = Guid(0x0002_c903_00aa_0001);
        const NODE_OF_ALL_PORTS: Guid = Guid(0x0002_c903_00aa_0002);
        const COMPONENT_MASK: std::ops::Range<usize> = 48..56;
        let fabric = Fabric::builder().runtime(Runtime::virtual_time(1)).build().unwrap();
        let testbed = Testbed::on(fabric).unwrap();
        let [client, peer, relay] = ["client", "peer", "relay"]
            .map(|node| MadPort::open(&testbed.port(node).unwrap()).unwrap());
        let attributes = |port: &MadPort| port.port().attributes().unwrap();
        let guid = attributes(&peer).guid;
        let real = Address::from_lid(attributes(&relay).sm_lid);

        let replace = |bytes: &mut [u8], old: &[Guid], new: &[Guid]| {
            let [old, new] = [old, new]
                .map(|guids| Vec::from_iter(guids.iter().flat_map(|it| it.0.to_be_bytes())));
            let at = bytes.windows(old.len()).position(|found| found == old);
            at.inspect(|&at| bytes[at..][..new.len()].copy_from_slice(&new)).is_some()
        };
        let port = relay.clone();
        let agent = move |_: &mut Context<'_>, request: Received| {
            let mut asked = request.message().to_vec();
            if request.mad().attribute_id() == NodeRecord::ID {
                replace(&mut asked, &[NODE], &[guid]);
                if replace(&mut asked, &[NODE_OF_ALL_PORTS], &[guid]) {
                    asked[COMPONENT_MASK].fill(0);
                }
            }
            let asked = *Message::from_bytes(&asked).mad();
            let replier = port.clone();
            port.exchange(&real, asked, Default::default()).then(move |answer| {
                let mut answer = answer.unwrap().message().to_vec();
                // The GUIDs of the system, the node and the port.
                replace(&mut answer, &[guid; 3], &[NODE, NODE, guid]);
                let answer =
                    Message::from_bytes(&answer).with_transaction_id(asked.transaction_id());
                replier.send(request.source(), answer).unwrap();
            });
        };
        let _sa = relay.serve(Claim::class(Class::SA), agent).unwrap();
        let smp = |method| Mad::request::<PortInfo>(Class::SMP_LID, method).with_modifier(1);
        let to = Address::from_lid(attributes(&client).lid);
        let info: PortInfo = relay.request(&to, smp(Method::GET)).wait().unwrap().mad().attribute();
        let info = info.with_sm_lid(attributes(&relay).lid);
        let info = info.with_state(Default::default()).with_physical_state(Default::default());
        relay.request(&to, smp(Method::SET).with_attribute(&info)).wait().unwrap();

        let find = |guid| PortName::Guid(guid).gid(&client).map_err(|error| error.to_string());
        assert_eq!(find(NODE), Ok(peer.port().gid(0).unwrap()));
        let several = find(NODE_OF_ALL_PORTS).unwrap_err();
        assert!(
            several.contains("several ports") && several.contains(&guid.to_string()),
            "{several}"
        );
        assert!(find(Guid(NODE.0 + 9)).unwrap_err().contains("no path"));
    }
}
