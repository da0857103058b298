//! Persistent reservations: the parameter lists of PERSISTENT RESERVE OUT, and the answers to IN.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::cdb::Cdb;
use super::{Sense, clip, padded, wire_structs};

/// SRP's name for an initiator port.
pub(crate) type PortId = [u8; 16];

/// Room for 128 further initiators in one REGISTER.
pub(crate) const MAX_LIST_LEN: u32 = 28 + 128 * size_of::<TransportId>() as u32;
const SRP: u8 = 4;
const PERSIST: u8 = 0x01;

/// The service actions of PERSISTENT RESERVE OUT.
const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const REGISTER_AND_IGNORE: u8 = 6;
const REGISTER_AND_MOVE: u8 = 7;

wire_structs! {
    struct BasicList {
        key: U64,
        action_key: U64,
        obsolete: U32,
        flags: u8,
        reserved: [u8; 3],
    }

    struct MoveList {
        key: U64,
        action_key: U64,
        reserved: u8,
        flags: u8,
        relative_port: U16,
        transport_id_len: U32,
    }

    struct TransportId {
        protocol: u8,
        reserved: [u8; 7],
        port: PortId,
    }

    struct ReservationDescriptor {
        key: U64,
        reserved: [u8; 5],
        scope_and_type: u8,
        obsolete: U16,
    }

    struct StatusDescriptor {
        key: U64,
        reserved: U32,
        is_holder: u8,
        scope_and_type: u8,
        reserved_2: U32,
        relative_port: U16,
        transport_id_len: U32,
        transport_id: TransportId,
    }
}

/// A reservation's type. Its scope is always the logical unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type(u8);

impl Type {
    pub fn parse(scope_and_type: u8) -> Option<Self> {
        matches!(scope_and_type, 1 | 3 | 5..=8).then_some(Self(scope_and_type))
    }

    pub fn code(self) -> u8 {
        self.0
    }

    /// Whether it is Write Exclusive, and not Exclusive Access.
    pub fn lets_all_read(self) -> bool {
        matches!(self.0, 1 | 5 | 7)
    }

    /// Whether it is Registrants Only or All Registrants.
    pub fn admits_registrants(self) -> bool {
        self.0 >= 5
    }

    pub fn is_all_registrants(self) -> bool {
        self.0 >= 7
    }
}

/// PERSISTENT RESERVE OUT.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReserveOut {
    /// The key that the sender is registered with. REGISTER AND IGNORE EXISTING KEY has none.
    pub key: Option<u64>,
    pub action: Action,
}

/// A type is `None` if it is not valid, which matters only where it is not ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// A key of zero unregisters.
    Register {
        new_key: u64,
        persist: bool,
        all_ports: bool,
        others: Option<Vec<PortId>>,
    },
    Reserve(Option<Type>),
    Release(Option<Type>),
    Clear,
    Preempt {
        victim: u64,
        kind: Option<Type>,
        abort: bool,
    },
    Move {
        new_key: u64,
        persist: bool,
        unregister: bool,
        to: PortId,
        relative_port: u16,
    },
}

impl ReserveOut {
    pub fn parse(action: u8, scope_and_type: u8, list: &[u8]) -> Result<Self, Sense> {
        const SPECIFIES_PORTS: u8 = 0x08;
        const ALL_PORTS: u8 = 0x04;
        if action == REGISTER_AND_MOVE {
            return Self::parse_move(list);
        }
        let (basic, rest) = BasicList::read_from_prefix(list).or(Err(Sense::BAD_LIST_LENGTH))?;
        let others = match basic.flags & SPECIFIES_PORTS != 0 {
            true if action != REGISTER => return Err(Sense::BAD_LIST_FIELD),
            true => {
                let (len, ids) = U32::read_from_prefix(rest).or(Err(Sense::BAD_LIST_LENGTH))?;
                Some(parse_transport_ids(ids, len)?)
            }
            false if rest.is_empty() => None,
            false => return Err(Sense::BAD_LIST_LENGTH),
        };
        let key = (action != REGISTER_AND_IGNORE).then_some(basic.key.get());
        let kind = Type::parse(scope_and_type);
        let action = match action {
            REGISTER | REGISTER_AND_IGNORE => Action::Register {
                new_key: basic.action_key.get(),
                persist: basic.flags & PERSIST != 0,
                all_ports: basic.flags & ALL_PORTS != 0,
                others,
            },
            RESERVE => Action::Reserve(kind),
            RELEASE => Action::Release(kind),
            CLEAR => Action::Clear,
            PREEMPT | PREEMPT_AND_ABORT => {
                let abort = action == PREEMPT_AND_ABORT;
                Action::Preempt { victim: basic.action_key.get(), kind, abort }
            }
            _ => return Err(Sense::BAD_CDB_FIELD),
        };
        Ok(Self { key, action })
    }

    fn parse_move(list: &[u8]) -> Result<Self, Sense> {
        const UNREGISTER: u8 = 0x02;
        let (list, ids) = MoveList::read_from_prefix(list).or(Err(Sense::BAD_LIST_LENGTH))?;
        let [to] = parse_transport_ids(ids, list.transport_id_len)?[..] else {
            return Err(Sense::BAD_LIST_FIELD);
        };
        let action = Action::Move {
            new_key: list.action_key.get(),
            persist: list.flags & PERSIST != 0,
            unregister: list.flags & UNREGISTER != 0,
            to,
            relative_port: list.relative_port.get(),
        };
        Ok(Self { key: Some(list.key.get()), action })
    }
}

/// The parameter list of an [`Order`].
pub(crate) type OrderList = [u8; size_of::<BasicList>()];

/// The PERSISTENT RESERVE OUT commands that our initiator sends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    /// Without `old`, it ignores the existing key.
    Register {
        old: Option<u64>,
        new: u64,
        persists: bool,
    },
    Reserve {
        key: u64,
        kind: Type,
    },
    Release {
        key: u64,
        kind: Type,
    },
    Preempt {
        key: u64,
        victim: u64,
        kind: Type,
        aborts: bool,
    },
}

impl Order {
    pub fn emit(self) -> (Cdb, OrderList) {
        let (action, kind, key, action_key) = match self {
            Self::Register { old: Some(old), new, .. } => (REGISTER, 0, old, new),
            Self::Register { old: None, new, .. } => (REGISTER_AND_IGNORE, 0, 0, new),
            Self::Reserve { key, kind } => (RESERVE, kind.0, key, 0),
            Self::Release { key, kind } => (RELEASE, kind.0, key, 0),
            Self::Preempt { key, victim, kind, aborts } => {
                (if aborts { PREEMPT_AND_ABORT } else { PREEMPT }, kind.0, key, victim)
            }
        };
        let flags = if matches!(self, Self::Register { persists: true, .. }) { PERSIST } else { 0 };
        let list = BasicList {
            key: key.into(),
            action_key: action_key.into(),
            flags,
            ..Default::default()
        };
        let cdb = padded(&[0x5f, action, kind, 0, 0, 0, 0, 0, size_of::<BasicList>() as u8]);
        (cdb, zerocopy::transmute!(list))
    }
}

fn parse_transport_ids(bytes: &[u8], len: U32) -> Result<Vec<PortId>, Sense> {
    let bytes = bytes.get(..len.get() as usize).ok_or(Sense::BAD_LIST_FIELD)?;
    let ids = <[TransportId]>::ref_from_bytes(bytes).or(Err(Sense::BAD_LIST_FIELD))?;
    ids.iter()
        .map(|id| (id.protocol == SRP).then_some(id.port).ok_or(Sense::BAD_LIST_FIELD))
        .collect()
}

/// The service actions of PERSISTENT RESERVE IN.
pub(crate) mod report {
    pub const KEYS: u8 = 0;
    pub const RESERVATION: u8 = 1;
    pub const CAPABILITIES: u8 = 2;
}

/// PERSISTENT RESERVE IN, for an answer of up to `len` bytes.
pub(crate) fn report_cdb(action: u8, len: u16) -> Cdb {
    let [high, low] = len.to_be_bytes();
    padded(&[0x5e, action, 0, 0, 0, 0, 0, high, low])
}

/// The descriptors of a report, as far as they are there.
fn report_body(answer: &[u8]) -> &[u8] {
    <[U32; 2]>::read_from_prefix(answer)
        .map_or(&[], |([_, len], body)| clip(body, len.get() as usize))
}

pub(crate) fn parse_keys(answer: &[u8]) -> impl Iterator<Item = u64> {
    report_body(answer).as_chunks().0.iter().copied().map(u64::from_be_bytes)
}

/// The holder's key and the type, if there is a reservation.
pub(crate) fn parse_reservation(answer: &[u8]) -> Option<(u64, Type)> {
    let (descriptor, _) = ReservationDescriptor::read_from_prefix(report_body(answer)).ok()?;
    Some((descriptor.key.get(), Type::parse(descriptor.scope_and_type)?))
}

/// The answer to READ KEYS, READ RESERVATION or READ FULL STATUS.
pub(crate) fn emit_report(generation: u32, descriptors: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let body: Vec<_> = descriptors.flatten().collect();
    [&generation.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), &body].concat()
}

pub(crate) fn emit_reservation(key: u64, kind: Type) -> Vec<u8> {
    let descriptor =
        ReservationDescriptor { key: key.into(), scope_and_type: kind.0, ..Default::default() };
    descriptor.as_bytes().to_vec()
}

/// One registration in READ FULL STATUS, and the reservation that it holds.
pub(crate) fn emit_status(key: u64, held: Option<Type>, port: PortId, relative: u16) -> Vec<u8> {
    let descriptor = StatusDescriptor {
        key: key.into(),
        is_holder: held.is_some().into(),
        scope_and_type: held.map_or(0, Type::code),
        relative_port: relative.into(),
        transport_id_len: (size_of::<TransportId>() as u32).into(),
        transport_id: TransportId { protocol: SRP, reserved: [0; 7], port },
        ..StatusDescriptor::default()
    };
    descriptor.as_bytes().to_vec()
}

pub(crate) fn emit_capabilities(can_persist: bool, persists: bool) -> Vec<u8> {
    /// CRH, SIP_C and ATP_C.
    const FEATURES: u8 = 0x1c;
    /// TMV, and ALLOW COMMANDS 011b: MODE SENSE and its like pass Write Exclusive.
    const RULES: u8 = 0xb0;
    const ALL_TYPES: [u8; 2] = [0xea, 0x01];
    let [types, more_types] = ALL_TYPES;
    vec![
        0,
        8,
        FEATURES | u8::from(can_persist),
        RULES | u8::from(persists),
        types,
        more_types,
        0,
        0,
    ]
}
