//! The names that a storage gives its kinds of memory, in configurations and tables.

use alloc::string::String;
use alloc::vec::Vec;

use super::MemoryKind;

/// Names for the bits of a [`MemoryKind`]. A kind is written as the names of its bits, joined by
/// `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct KindNames {
    pub(super) flags: &'static [(&'static str, u32)],
    /// The bits that the default kind stands for.
    pub(super) default: u32,
}

impl KindNames {
    pub(crate) fn all(self) -> impl Iterator<Item = &'static str> + Clone {
        self.flags.iter().map(|(name, _)| *name)
    }

    /// The default kind if `kind` spells it out, and otherwise `kind` itself.
    pub(crate) fn simplest(self, kind: MemoryKind) -> MemoryKind {
        if kind.bits() == self.default { MemoryKind::DEFAULT } else { kind }
    }

    /// Reads a kind, or returns the word that is not a name.
    pub(crate) fn parse(self, text: &str) -> Result<MemoryKind, &str> {
        let add = |bits: u32, word| {
            let flag = self.flags.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
            flag.map(|(_, flag)| bits | flag).ok_or(word)
        };
        text.split('|').map(str::trim).try_fold(0, add).map(MemoryKind::new)
    }

    /// The name of a kind other than the default, if every bit of it has one.
    pub(crate) fn name(self, kind: MemoryKind) -> Option<String> {
        let flags = self.flags.iter().filter(|(_, flag)| flag & kind.bits() != 0);
        let name = flags.map(|(name, _)| *name).collect::<Vec<_>>().join(" | ");
        (self.parse(&name) == Ok(kind)).then_some(name)
    }
}
