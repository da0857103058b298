//! RPC-over-RDMA version 1 (RFC 8166), and the NFS calls in it.

use std::fmt::Write;

/// Where NFS servers listen.
pub const PORT: u16 = 20049;
/// What a connection's private data starts with, by RFC 8797.
pub const MAGIC: [u8; 4] = [0xf6, 0xab, 0x0e, 0x18];

const KINDS: [&str; 5] = ["RDMA_MSG", "RDMA_NOMSG", "RDMA_MSGP", "RDMA_DONE", "RDMA_ERROR"];
const NFS: u32 = 100_003;
/// From procedure 0 on.
const NFS3_PROCEDURES: &str = "NULL GETATTR SETATTR LOOKUP ACCESS READLINK READ WRITE CREATE MKDIR \
    SYMLINK MKNOD REMOVE RMDIR RENAME LINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF COMMIT";
/// From operation 3 on.
const NFS4_OPERATIONS: &str = "ACCESS CLOSE COMMIT CREATE DELEGPURGE DELEGRETURN GETATTR GETFH LINK \
    LOCK LOCKT LOCKU LOOKUP LOOKUPP NVERIFY OPEN OPENATTR OPEN_CONFIRM OPEN_DOWNGRADE PUTFH PUTPUBFH \
    PUTROOTFH READ READDIR READLINK REMOVE RENAME RENEW RESTOREFH SAVEFH SECINFO SETATTR SETCLIENTID \
    SETCLIENTID_CONFIRM VERIFY WRITE RELEASE_LOCKOWNER BACKCHANNEL_CTL BIND_CONN_TO_SESSION \
    EXCHANGE_ID CREATE_SESSION DESTROY_SESSION FREE_STATEID GET_DIR_DELEGATION GETDEVICEINFO \
    GETDEVICELIST LAYOUTCOMMIT LAYOUTGET LAYOUTRETURN SECINFO_NO_NAME SEQUENCE SET_SSV TEST_STATEID \
    WANT_DELEGATION DESTROY_CLIENTID RECLAIM_COMPLETE ALLOCATE COPY COPY_NOTIFY DEALLOCATE IO_ADVISE \
    LAYOUTERROR LAYOUTSTATS OFFLOAD_CANCEL OFFLOAD_STATUS READ_PLUS SEEK WRITE_SAME CLONE GETXATTR \
    SETXATTR LISTXATTRS REMOVEXATTR";
/// No more operations of one call are named.
const MAX_OPERATIONS: u32 = 16;

/// The rest of a message in XDR.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn word(&mut self) -> Option<u32> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u32::from_be_bytes(*word))
    }

    fn skip(&mut self, words: u32) -> Option<()> {
        self.0.split_off(..words as usize * 4).map(drop)
    }

    fn skip_opaque(&mut self) -> Option<()> {
        let len = self.word()?;
        self.skip(len.div_ceil(4))
    }

    /// The length of a segment, which also has a key and an address.
    fn segment(&mut self) -> Option<u64> {
        let [_, len, _, _] = [self.word()?, self.word()?, self.word()?, self.word()?];
        Some(len.into())
    }

    fn chunk(&mut self) -> Option<u64> {
        (0..self.word()?).map(|_| self.segment()).sum()
    }
}

pub fn describe(message: &[u8]) -> String {
    let mut line = String::new();
    if describe_transport(&mut Words(message), &mut line).is_none() {
        line += " [cut off]";
    }
    line.trim_start().into()
}

fn describe_transport(words: &mut Words<'_>, line: &mut String) -> Option<()> {
    let [xid, version, credits, kind] =
        [words.word()?, words.word()?, words.word()?, words.word()?];
    let Some(name) = KINDS.get(kind as usize).filter(|_| version == 1) else {
        return write!(line, "version {version}, type {kind}").ok();
    };
    _ = write!(line, "{name} xid {xid:#010x} credits {credits}");
    if kind > 1 {
        return Some(());
    }
    let mut read = 0;
    while words.word()? != 0 {
        words.skip(1)?;
        read += words.segment()?;
    }
    let mut written = 0;
    while words.word()? != 0 {
        written += words.chunk()?;
    }
    let reply = if words.word()? == 0 { 0 } else { words.chunk()? };
    for (name, len) in [("read", read), ("write", written), ("reply", reply)] {
        if len != 0 {
            _ = write!(line, " {name} chunk {len}");
        }
    }
    if kind == 0 { describe_rpc(words, line) } else { Some(()) }
}

fn describe_rpc(words: &mut Words<'_>, line: &mut String) -> Option<()> {
    words.skip(1)?;
    if words.word()? != 0 {
        return write!(line, ": {}", if words.word()? == 0 { "reply" } else { "denied" }).ok();
    }
    let [_, program, version, procedure] =
        [words.word()?, words.word()?, words.word()?, words.word()?];
    for _credentials_and_verifier in 0..2 {
        words.skip(1)?;
        words.skip_opaque()?;
    }
    let name = NFS3_PROCEDURES.split(' ').nth(procedure as usize);
    match (program, version, procedure, name) {
        (NFS, 3, _, Some(name)) | (NFS, 4, 0, Some(name)) => {
            write!(line, ": NFSv{version} {name}").ok()
        }
        (NFS, 4, 1, _) => describe_compound(words, line),
        _ => write!(line, ": program {program} version {version} procedure {procedure}").ok(),
    }
}

/// Names operations up to the first whose arguments' length is not known here.
fn describe_compound(words: &mut Words<'_>, line: &mut String) -> Option<()> {
    words.skip_opaque()?;
    _ = write!(line, ": NFSv4.{}", words.word()?);
    let count = words.word()?;
    for index in 1..=count {
        let code = words.word()?;
        let name = code.checked_sub(3).and_then(|at| NFS4_OPERATIONS.split(' ').nth(at as usize));
        _ = write!(line, " {}", name.map_or_else(|| code.to_string(), str::to_owned));
        match name.filter(|_| index < MAX_OPERATIONS) {
            _ if index == count => {}
            Some("GETFH" | "PUTROOTFH" | "RESTOREFH" | "SAVEFH") => {}
            Some("LOOKUP" | "PUTFH" | "REMOVE") => words.skip_opaque()?,
            Some("ACCESS") => words.skip(1)?,
            Some("COMMIT") => words.skip(3)?,
            Some("READ") => words.skip(7)?,
            Some("SEQUENCE") => words.skip(8)?,
            Some("GETATTR") => words.word().and_then(|len| words.skip(len))?,
            _ => return write!(line, " and {} more", count - index).ok(),
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn a_read_is_named_with_its_chunk_however_it_is_cut() {
        let transport = [7, 1, 32, 0, 0, 1, 2, 9, 4096, 0, 0, 9, 1024, 0, 0, 0, 0];
        let call = [7, 0, 2, 100_003, 4, 1, 1, 4, 0, 0, 0];
        let compound = [0, 1, 3, 53, 0, 0, 0, 0, 0, 0, 0, 0, 22, 3, 0, 25];
        let words = [&transport[..], &call, &compound].concat();
        let bytes = Vec::from_iter(words.into_iter().flat_map(u32::to_be_bytes));
        let expected =
            "RDMA_MSG xid 0x00000007 credits 32 write chunk 5120: NFSv4.1 SEQUENCE PUTFH READ";
        assert_eq!(describe(&bytes), expected);
        assert!((0..bytes.len()).all(|len| describe(&bytes[..len]).ends_with("[cut off]")));
    }
}
