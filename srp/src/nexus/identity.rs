//! What tells one disk from another.

use std::fmt;

use crate::scsi::block::Capacity;
use crate::scsi::{BlockLimits, Identifier, Inquiry, Lun};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub inquiry: Inquiry,
    /// All of the unit's own names, the best first. Any single one may be a neighbour's as well.
    pub names: Vec<Identifier>,
    pub capacity: Capacity,
}

impl Identity {
    /// Whether its names and its shape are still those of `known`. A disk may grow.
    pub fn fits(&self, known: &Self) -> bool {
        let (now, then) = (self.capacity, known.capacity);
        self.names == known.names && now.block_size == then.block_size && now.blocks >= then.blocks
    }

    /// As it prints, but with every name.
    pub fn in_full(&self) -> String {
        let more = self.names.iter().skip(1).map(|name| format!(", also named {name}"));
        more.fold(self.to_string(), |text, name| text + &name)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.names.first() {
            Some(identifier) => identifier.fmt(f)?,
            None => f.write_str("a disk with no identifier")?,
        }
        write!(f, " ({} blocks of {} bytes)", self.capacity.blocks, self.capacity.block_size)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Description {
    pub lun: Lun,
    pub identity: Identity,
    /// Another LUN that had the very same names.
    pub twin: Option<Lun>,
    pub limits: BlockLimits,
    pub read_only: bool,
    pub has_fua: bool,
    /// Whether it says that it has WRITE SAME(16), which only a thin disk can.
    pub has_write_same: bool,
}

impl Description {
    /// Whether its names tell it from every other disk, so that they may be followed.
    pub fn is_unique(&self) -> bool {
        !self.identity.names.is_empty() && self.twin.is_none()
    }
}

/// The names of every LUN, in the order of their numbers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Directory(pub Vec<(Lun, Vec<Identifier>)>);

impl Directory {
    /// The LUNs that have exactly these names.
    pub fn holders(&self, names: &[Identifier]) -> impl Iterator<Item = Lun> {
        let entries = self.0.iter().filter(move |(_, own)| !own.is_empty() && own == names);
        entries.map(|(lun, _)| *lun)
    }

    /// Whether it lists just `luns`, and agrees with what `disk` says of itself.
    pub fn agrees_with(&self, luns: &[Lun], disk: &Description) -> bool {
        self.0.iter().map(|(lun, _)| lun).eq(luns)
            && self.holders(&disk.identity.names).any(|lun| lun == disk.lun)
    }
}
