//! The attributes of subnet management, other than PortInfo.

use ferrib_wire::Guid;
use ferrib_wire::internal::{GuidInfo, PKeyTable, SlToVlTable, VlArbitrationTable};
use ferrib_wire::mad::smp::{NodeDescription, NodeInfo, NodeType, PortInfo};
use ferrib_wire::mad::{Attribute, Mad, Method, Status};

use super::{MELLANOX_OUI, port_info};
use crate::board::Board;
use crate::pci::device_id;
use crate::port::{PKEY_TABLE_LEN, PortEvent};

/// Mellanox's ExtendedPortInfo, which OpenSM asks of every ConnectX.
const VENDOR_PORT_INFO: u16 = 0xff90;

/// Carries out a Get or a Set, and puts the attribute as it then is into `mad`.
pub(super) fn answer(board: &mut Board, mad: &mut Mad, reveal_key: bool) -> Result<(), Status> {
    let set = mad.method() == Method::SET;
    *mad = match mad.attribute_id() {
        NodeDescription::ID if !set => mad.with_data(&board.description),
        NodeInfo::ID if !set => mad.with_attribute(&node_info(board)),
        PortInfo::ID => return port_info::answer(board, mad, reveal_key),
        GuidInfo::ID => mad.with_attribute(&guids(board, mad, set)?),
        PKeyTable::ID => mad.with_attribute(&pkeys(board, mad, set)?),
        SlToVlTable::ID => mad.with_attribute(&stored(&mut board.sma.sl_to_vl, mad, set)),
        VlArbitrationTable::ID => {
            let table = match mad.modifier() >> 16 {
                1 => &mut board.sma.arbitration[0],
                3 => &mut board.sma.arbitration[1],
                _ => return Err(Status::INVALID_FIELD),
            };
            mad.with_attribute(&stored(table, mad, set))
        }
        // Its only fields are about FDR10, which the port lacks.
        VENDOR_PORT_INFO if !set => mad.with_data(&[]),
        _ => return Err(Status::UNSUPPORTED),
    };
    Ok(())
}

fn stored<A: Attribute + Copy>(kept: &mut A, mad: &Mad, set: bool) -> A {
    if set {
        *kept = mad.attribute();
    }
    *kept
}

fn node_info(board: &Board) -> NodeInfo {
    NodeInfo::new()
        .with_base_version(1)
        .with_class_version(1)
        .with_node_type(NodeType::ADAPTER)
        .with_port_count(board.port_count())
        .with_system_guid(board.node_guid)
        .with_node_guid(board.node_guid)
        .with_port_guid(board.port.guid())
        .with_partition_capacity(PKEY_TABLE_LEN as u16)
        .with_device_id(device_id(&board.profile))
        .with_local_port(board.port.number)
        .with_vendor_id(MELLANOX_OUI)
}

fn guids(board: &mut Board, mad: &Mad, set: bool) -> Result<GuidInfo, Status> {
    if mad.modifier() != 0 {
        return Err(Status::INVALID_FIELD);
    }
    let mut wanted: [Guid; _] = mad.attribute::<GuidInfo>().guids();
    wanted[0] = board.port.guid();
    if set && std::mem::replace(&mut board.port.guids, wanted) != wanted {
        board.announce(PortEvent::Guid);
    }
    Ok(GuidInfo::new().with_guids(board.port.guids))
}

fn pkeys(board: &mut Board, mad: &Mad, set: bool) -> Result<PKeyTable, Status> {
    // The upper half of the modifier is for switches.
    let number = usize::from(mad.modifier() as u16);
    let block = board.port.pkeys.as_chunks_mut().0.get_mut(number).ok_or(Status::INVALID_FIELD)?;
    let wanted = if set { mad.attribute::<PKeyTable>().pkeys() } else { *block };
    if std::mem::replace(block, wanted) != wanted {
        board.announce(PortEvent::PKey);
    }
    Ok(PKeyTable::new().with_pkeys(wanted))
}
