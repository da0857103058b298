//! What a server says of an operation.

use std::{fmt, io};

/// An `nfsstat4` (RFC 8881, section 15).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Status(pub(crate) u32);

macro_rules! statuses {
    ($($vis:vis $name:ident = $code:literal, $kind:ident, $text:literal;)*) => {
        impl Status {
            $(#[doc = concat!("`NFS4ERR_", stringify!($name), "`: ", $text, ".")]
            $vis const $name: Self = Self($code);)*

            fn meaning(self) -> Option<(&'static str, io::ErrorKind, &'static str)> {
                match self {
                    $(Self::$name => Some((stringify!($name), io::ErrorKind::$kind, $text)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    pub PERM = 1, PermissionDenied, "operation not permitted";
    pub NOENT = 2, NotFound, "no such file or directory";
    pub IO = 5, Other, "the server's disk failed. See its log";
    pub ACCESS = 13, PermissionDenied, "permission denied";
    pub EXIST = 17, AlreadyExists, "it exists already";
    pub XDEV = 18, CrossesDevices, "the names are on different filesystems or exports";
    pub NOTDIR = 20, NotADirectory, "not a directory";
    pub ISDIR = 21, IsADirectory, "it is a directory";
    pub INVAL = 22, InvalidInput, "the server takes no such name or argument";
    pub FBIG = 27, FileTooLarge, "the file is too large for the server";
    pub NOSPC = 28, StorageFull, "the server's disk is full. Make room there";
    pub ROFS = 30, ReadOnlyFilesystem, "the export is read-only. Export it with `rw`";
    pub NAMETOOLONG = 63, InvalidFilename, "a name is too long";
    pub NOTEMPTY = 66, DirectoryNotEmpty, "the directory is not empty";
    pub DQUOT = 69, QuotaExceeded, "the user's quota on the server is used up";
    pub STALE = 70, StaleNetworkFileHandle, "the file was removed, or is no longer exported";
    pub BAD_COOKIE = 10003, Other, "the directory has changed. List it again";
    pub NOTSUPP = 10004, Unsupported, "the server does not support that";
    pub(crate) SERVERFAULT = 10006, Other, "the server failed. See its log";
    pub(crate) DELAY = 10008, ResourceBusy, "the server is busy";
    pub LOCKED = 10012, ResourceBusy, "another client has locked the file";
    pub(crate) GRACE = 10013, ResourceBusy, "the server has restarted, and is in its grace period";
    pub(crate) FHEXPIRED = 10014, StaleNetworkFileHandle, "the handle has expired. Look the file up again";
    pub WRONGSEC = 10016, PermissionDenied, "the export does not take AUTH_SYS. Add `sec=sys` to it";
    pub(crate) MOVED = 10019, Unsupported, "the filesystem is on another server. Name that one";
    pub(crate) MINOR_VERS_MISMATCH = 10021, Unsupported, "the server does not speak NFSv4.1. Turn that version on";
    pub(crate) STALE_CLIENTID = 10022, Other, "the server has forgotten this client";
    pub SYMLINK = 10029, InvalidInput, "symbolic links are not followed. Give the path that it leads to";
    pub(crate) ATTRNOTSUPP = 10032, Unsupported, "the server's filesystem has no such attribute";
    pub BADOWNER = 10039, InvalidInput, "the server knows no such user or group";
    pub(crate) BADCHAR = 10040, InvalidFilename, "the server does not allow a character of the name";
    pub(crate) BADNAME = 10041, InvalidFilename, "the server does not allow that name";
    pub(crate) FILE_OPEN = 10046, ResourceBusy, "another client has the file open";
    pub(crate) BADSESSION = 10052, Other, "the server has forgotten the session";
    pub(crate) BADSLOT = 10053, Other, "the server has withdrawn a slot";
    pub(crate) COMPLETE_ALREADY = 10054, Other, "reclaiming has ended already";
    pub(crate) CONN_NOT_BOUND_TO_SESSION = 10055, Other, "the connection is not the session's";
    pub(crate) SEQ_MISORDERED = 10063, Other, "the server expects another sequence number";
    pub(crate) REQ_TOO_BIG = 10065, InvalidInput, "the request is too large for the session";
    pub(crate) REP_TOO_BIG = 10066, InvalidInput, "the reply is too large for the session";
    pub(crate) RETRY_UNCACHED_REP = 10068, Other, "the server has not kept its reply";
    pub(crate) SEQ_FALSE_RETRY = 10076, Other, "the server remembers another request";
    pub(crate) BAD_HIGH_SLOT = 10077, Other, "the server has withdrawn slots that are in use";
    pub(crate) DEADSESSION = 10078, Other, "the session takes no new requests";
    pub(crate) WRONG_TYPE = 10083, InvalidInput, "it is not a regular file";
}

impl Status {
    pub(crate) const OK: Self = Self(0);

    /// Its number in the protocol.
    pub fn get(self) -> u32 {
        self.0
    }

    pub(crate) fn io_kind(self) -> io::ErrorKind {
        self.meaning().map_or(io::ErrorKind::Other, |(_, kind, _)| kind)
    }

    /// Whether the same request may succeed later.
    pub(crate) fn is_temporary(self) -> bool {
        matches!(self, Self::DELAY | Self::GRACE)
    }

    /// Whether only a new session helps.
    pub(crate) fn ends_session(self) -> bool {
        matches!(
            self,
            Self::BADSESSION
                | Self::BADSLOT
                | Self::BAD_HIGH_SLOT
                | Self::CONN_NOT_BOUND_TO_SESSION
                | Self::DEADSESSION
                | Self::SEQ_FALSE_RETRY
                | Self::SEQ_MISORDERED
                | Self::STALE_CLIENTID
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.meaning() {
            Some((name, _, text)) => write!(f, "{text} (NFS4ERR_{name})"),
            None => write!(f, "the server answered with status {} of RFC 8881", self.0),
        }
    }
}
