//! iSER (RFC 7145): iSCSI's PDUs, each behind a header with the keys to its buffers.

use ferrib::srp::internal::describe_cdb;

/// Where its targets listen.
pub const PORT: u16 = 3260;

const HEADER_LEN: usize = 28;
const SCSI_COMMAND: u8 = 0x01;
const SCSI_RESPONSE: u8 = 0x21;
const PDUS: &[(u8, &str)] = &[
    (0x00, "NOP-Out"),
    (SCSI_COMMAND, "SCSI Command"),
    (0x02, "Task Management Request"),
    (0x03, "Login Request"),
    (0x04, "Text Request"),
    (0x05, "Data-Out"),
    (0x06, "Logout Request"),
    (0x10, "SNACK"),
    (0x20, "NOP-In"),
    (SCSI_RESPONSE, "SCSI Response"),
    (0x22, "Task Management Response"),
    (0x23, "Login Response"),
    (0x24, "Text Response"),
    (0x25, "Data-In"),
    (0x26, "Logout Response"),
    (0x31, "R2T"),
    (0x32, "Asynchronous Message"),
    (0x3f, "Reject"),
];

pub fn describe(message: &[u8]) -> Option<String> {
    match message.first()? >> 4 {
        1 => describe_pdu(message.get(HEADER_LEN..)?.first_chunk()?),
        2 => Some("Hello".into()),
        3 => Some("HelloReply".into()),
        _ => None,
    }
}

fn describe_pdu(pdu: &[u8; 48]) -> Option<String> {
    let opcode = pdu[0] & 0x3f;
    let (_, name) = PDUS.iter().find(|(code, _)| *code == opcode)?;
    let line = format!("{name} tag {:#x}", u32::from_be_bytes(*pdu[16..].first_chunk()?));
    Some(match opcode {
        SCSI_COMMAND => format!("{line} {}", describe_cdb(*pdu.last_chunk()?)),
        SCSI_RESPONSE => format!("{line} status {:#04x}", pdu[3]),
        _ => line,
    })
}
