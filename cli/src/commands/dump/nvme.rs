//! The capsules of NVMe over Fabrics.

/// Where its targets listen.
pub const PORT: u16 = 4420;

const FABRICS: u8 = 0x7f;
const FABRICS_COMMANDS: &[(u8, &str)] = &[
    (0, "Property Set"),
    (1, "Connect"),
    (4, "Property Get"),
    (5, "Authentication Send"),
    (6, "Authentication Receive"),
];
const ADMIN_COMMANDS: &[(u8, &str)] = &[
    (0x02, "Get Log Page"),
    (0x06, "Identify"),
    (0x08, "Abort"),
    (0x09, "Set Features"),
    (0x0a, "Get Features"),
    (0x0c, "Asynchronous Event Request"),
    (0x18, "Keep Alive"),
];
/// Those that name blocks.
const TRANSFERS: &[(u8, &str)] =
    &[(0x01, "Write"), (0x02, "Read"), (0x05, "Compare"), (0x08, "Write Zeroes"), (0x0c, "Verify")];
const OTHER_IO_COMMANDS: &[(u8, &str)] = &[
    (0x00, "Flush"),
    (0x09, "Dataset Management"),
    (0x0d, "Reservation Register"),
    (0x0e, "Reservation Report"),
    (0x11, "Reservation Acquire"),
    (0x15, "Reservation Release"),
];

/// The queue that a connection's private data asks for. Queue 0 is for administration.
pub fn queue(private_data: &[u8]) -> Option<u16> {
    let [0, 0, low, high, ..] = *private_data else { return None };
    Some(u16::from_le_bytes([low, high]))
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn describe_command(queue: u16, capsule: &[u8]) -> Option<String> {
    let command = capsule.first_chunk::<64>()?;
    let opcode = command[0];
    let find =
        |names: &[(u8, &'static str)], code| names.iter().find(|it| it.0 == code).map(|it| it.1);
    let id = number(&command[2..4]);
    let name = match (opcode, queue) {
        (FABRICS, _) => find(FABRICS_COMMANDS, command[4]),
        (_, 0) => find(ADMIN_COMMANDS, opcode),
        _ => find(OTHER_IO_COMMANDS, opcode),
    };
    Some(match (name, find(TRANSFERS, opcode).filter(|_| queue != 0)) {
        (Some(name), _) => format!("{name} id {id:#x}"),
        (_, Some(name)) => {
            let namespace = number(&command[4..8]);
            let first = number(&command[40..48]);
            let count = number(&command[48..50]) + 1;
            format!("{name} id {id:#x} namespace {namespace} LBA {first} blocks {count}")
        }
        _ => format!("opcode {opcode:#04x} id {id:#x}"),
    })
}

pub fn describe_response(capsule: &[u8]) -> Option<String> {
    let response = capsule.first_chunk::<16>()?;
    // Its lowest bit is the phase.
    let status = number(&response[14..]) >> 1;
    Some(format!("Response id {:#x} status {status:#x}", number(&response[12..14])))
}
