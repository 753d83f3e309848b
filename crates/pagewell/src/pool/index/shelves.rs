//! Where an index lists its holes.

use alloc::vec::Vec;

use crate::pool::bins::Bins;

/// The free lists of an index, as one or more *shelves*, each a full set of size bins.
///
/// A sliced pool has one shelf. The virtual pool has many, and stores a node's shelf in its `page`
/// field. There, a hole merges only with holes of the same shelf.
pub(in crate::pool) trait Shelves {
    /// Whether nodes that lie side by side can be on different shelves.
    const ARE_MANY: bool;

    fn all(&self) -> &[Bins];

    fn bins(&self, shelf: u32) -> &Bins;

    fn bins_mut(&mut self, shelf: u32) -> &mut Bins;

    /// The index now has this many nodes.
    fn resize(&mut self, _nodes: usize) {}

    /// The node `part` has been cut from the node `whole`.
    #[inline(always)]
    fn note_split(&mut self, _whole: u32, _part: u32) {}

    /// The node `part` has been merged into the node `whole`.
    #[inline(always)]
    fn note_merge(&mut self, _whole: u32, _part: u32) {}
}

/// One shelf for the holes of all pages.
impl Shelves for Bins {
    const ARE_MANY: bool = false;

    fn all(&self) -> &[Bins] {
        core::slice::from_ref(self)
    }

    #[inline(always)]
    fn bins(&self, _: u32) -> &Bins {
        self
    }

    #[inline(always)]
    fn bins_mut(&mut self, _: u32) -> &mut Bins {
        self
    }
}

/// Numbered shelves, whose holes carry the tick of their latest free.
#[derive(Debug, Default)]
pub(in crate::pool) struct Stamped {
    pub(in crate::pool) shelves: Vec<Bins>,
    /// By node.
    pub(in crate::pool) ticks: Vec<u64>,
}

impl Shelves for Stamped {
    const ARE_MANY: bool = true;

    fn all(&self) -> &[Bins] {
        &self.shelves
    }

    #[inline(always)]
    fn bins(&self, shelf: u32) -> &Bins {
        &self.shelves[shelf as usize]
    }

    #[inline(always)]
    fn bins_mut(&mut self, shelf: u32) -> &mut Bins {
        &mut self.shelves[shelf as usize]
    }

    fn resize(&mut self, nodes: usize) {
        self.ticks.resize(nodes, 0);
    }

    #[inline(always)]
    fn note_split(&mut self, whole: u32, part: u32) {
        self.ticks[part as usize] = self.ticks[whole as usize];
    }

    #[inline(always)]
    fn note_merge(&mut self, whole: u32, part: u32) {
        self.ticks[whole as usize] = self.ticks[whole as usize].max(self.ticks[part as usize]);
    }
}
