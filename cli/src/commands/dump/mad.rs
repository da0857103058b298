//! Management datagrams, other than CM's.

use std::fmt::Write;

use ferrib::wire::internal::rmpp::is_rmpp;
use ferrib::wire::internal::{
    GuidInfo, GuidInfoRecord, InformInfo, InformInfoRecord, LinearForwardingRecord,
    LinearForwardingTable, MulticastForwardingRecord, MulticastForwardingTable, PKeyTable,
    PKeyTableRecord, SlToVlTable, SmInfo, SmInfoRecord, SwitchInfo, SwitchInfoRecord,
    VlArbitrationTable, data_offset, rmpp,
};
use ferrib::wire::mad::{Attribute, Class, ClassPortInfo, Mad, Method, Notice, Status};
use ferrib::wire::mad::{perf, sa, smp};

const SERVICE_RECORD: u16 = <sa::ServiceRecord as Attribute>::ID;

macro_rules! name_among {
    ($id:expr; $($attribute:ty),*) => {
        [$((<$attribute as Attribute>::ID, <$attribute as ferrib::wire::mad::Record>::NAME)),*]
            .into_iter()
            .find_map(|(id, name)| (id == $id).then_some(name))
    };
}

fn attribute_name(class: Class, id: u16) -> Option<&'static str> {
    let own = match class {
        _ if class.is_smp() => name_among!(id;
            smp::NodeDescription, smp::NodeInfo, SwitchInfo, GuidInfo, smp::PortInfo,
            PKeyTable, SlToVlTable, VlArbitrationTable, LinearForwardingTable,
            MulticastForwardingTable, SmInfo),
        Class::SA => name_among!(id;
            sa::NodeRecord, sa::PortInfoRecord, SwitchInfoRecord, LinearForwardingRecord,
            MulticastForwardingRecord, SmInfoRecord, sa::LinkRecord, GuidInfoRecord,
            sa::ServiceRecord, PKeyTableRecord, sa::PathRecord, sa::McMemberRecord,
            InformInfoRecord),
        Class::PERF => name_among!(id; perf::PortCounters, perf::PortCountersExtended),
        Class::DEVICE => match id {
            0x10 => Some("IOUnitInfo"),
            0x11 => Some("IOControllerProfile"),
            0x12 => Some("ServiceEntries"),
            _ => None,
        },
        _ => None,
    };
    own.or(name_among!(id; ClassPortInfo, Notice, InformInfo))
}

/// The protocol that a MAD belongs to, and a summary.
pub fn describe(mad: &Mad) -> (&'static str, String) {
    let class = mad.class();
    let id = mad.attribute_id();
    let attribute = attribute_name(class, id).map_or_else(|| format!("{id:#x}"), str::to_owned);
    let mut line = format!("{class} {}({attribute}) tid {:#x}", mad.method(), mad.transaction_id());
    if mad.modifier() != 0 {
        _ = write!(line, " modifier {:#x}", mad.modifier());
    }
    if class == Class::SMP_DIRECTED {
        let path = mad.initial_path();
        let hops = path.iter().skip(1).take(mad.hop_count().into());
        line += &hops.fold(" path 0".to_owned(), |path, port| format!("{path},{port}"));
    }
    if is_rmpp(mad) {
        line += &describe_rmpp(&mad.rmpp());
    }
    if mad.status() != Status::OK {
        _ = write!(line, " status {:#06x} ({})", mad.status().get(), mad.status());
    } else if starts_with_attribute(mad) {
        if let Some(ats) = describe_ats(mad) {
            return ("ATS", format!("{line}: {ats}"));
        }
        line += &describe_attribute(mad).map(|text| format!(": {text}")).unwrap_or_default();
    }
    ("MAD", line)
}

fn describe_rmpp(header: &rmpp::Header) -> String {
    let kind = header.kind();
    let segment = header.segment();
    match kind {
        rmpp::Kind::DATA => {
            format!(" RMPP DATA segment {segment}{}", if header.last() { " (last)" } else { "" })
        }
        rmpp::Kind::ACK => format!(" RMPP ACK {segment} window {}", header.length_or_window()),
        _ => format!(" RMPP {kind} ({})", header.reason()),
    }
}

fn starts_with_attribute(mad: &Mad) -> bool {
    if is_rmpp(mad) {
        let header = mad.rmpp();
        let sa_header = (data_offset(Class::SA) - rmpp::Header::END) as u32;
        header.kind() == rmpp::Kind::DATA
            && header.first()
            && header.length_or_window() != sa_header
    } else {
        // An SA query is a template; other Gets carry nothing.
        mad.method() != Method::GET || mad.class() == Class::SA
    }
}

fn describe_ats(mad: &Mad) -> Option<String> {
    let record: sa::ServiceRecord = mad.attribute();
    let is_service = (mad.class(), mad.attribute_id()) == (Class::SA, SERVICE_RECORD);
    let address = ferrib::cm::internal::ats_address(&record).filter(|_| is_service)?;
    Some(match (address.is_unspecified(), record.gid().0 == [0; 16]) {
        (false, true) => format!("who has {address}?"),
        (true, false) => format!("address of {}?", record.gid()),
        _ => format!("{address} is at {} pkey {}", record.gid(), record.pkey()),
    })
}

fn describe_attribute(mad: &Mad) -> Option<String> {
    let class = if mad.class().is_smp() { Class::SMP_LID } else { mad.class() };
    Some(match (class, mad.attribute_id()) {
        (Class::SMP_LID | Class::SA, Notice::ID) => {
            let notice: Notice = mad.attribute();
            format!(
                "trap {} ({}) from LID {}",
                notice.trap().get(),
                notice.trap(),
                notice.issuer_lid()
            )
        }
        (Class::SMP_LID, smp::NodeDescription::ID) => {
            format!("{:?}", mad.attribute::<smp::NodeDescription>().text())
        }
        (Class::SMP_LID, smp::NodeInfo::ID) => {
            let node: smp::NodeInfo = mad.attribute();
            format!("{} {}", node.node_type(), node.node_guid())
        }
        (Class::SMP_LID, smp::PortInfo::ID) => {
            let port: smp::PortInfo = mad.attribute();
            format!("LID {} SM LID {} {}", port.lid(), port.sm_lid(), port.state())
        }
        (Class::SMP_LID, SmInfo::ID) => {
            let sm: SmInfo = mad.attribute();
            format!("{} {} priority {}", sm.guid(), sm.state(), sm.priority())
        }
        (Class::SA, sa::PathRecord::ID) => {
            let path: sa::PathRecord = mad.attribute();
            format!("{} (LID {}) > {} (LID {})", path.sgid(), path.slid(), path.dgid(), path.dlid())
        }
        (Class::SA, sa::McMemberRecord::ID) => {
            let member: sa::McMemberRecord = mad.attribute();
            format!("{} in {} (LID {:#x})", member.port_gid(), member.mgid(), member.mlid().0)
        }
        (Class::SA, SERVICE_RECORD) => {
            let service: sa::ServiceRecord = mad.attribute();
            format!("{} {:?} at {}", service.id(), service.name(), service.gid())
        }
        _ => return None,
    })
}
