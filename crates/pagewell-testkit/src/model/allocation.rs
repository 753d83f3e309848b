//! What the model knows of one allocation.

use pagewell::storage::SimStorage;
use pagewell::{Binding, GrowableBuffer, Handle, Slice};

use super::device::{Storage, Stream};
use super::ledger::Span;

/// An allocation that another process has opened. `theirs` is declared first, so that the other
/// process closes the allocation before the share ends.
#[derive(Debug)]
pub(super) struct Opened {
    pub(super) theirs: Handle<SimStorage>,
    #[cfg(unix)]
    pub(super) _share: pagewell::Share<Storage>,
}

/// Something that keeps an allocation alive.
#[derive(Debug)]
pub(super) enum Keeper {
    Handle(Handle<Storage>),
    Slice(Slice<Storage>),
    Binding(Binding<Storage>),
    Growable(GrowableBuffer<Storage>),
    /// Another process has the allocation open.
    Shared(Opened, Binding<Storage>),
}

impl Keeper {
    fn handle(&self) -> Option<&Handle<Storage>> {
        match self {
            Self::Handle(handle) => Some(handle),
            Self::Slice(slice) => Some(slice.handle()),
            Self::Binding(_) | Self::Growable(_) | Self::Shared(..) => None,
        }
    }
}

/// An allocation claims its bytes while it is live. After its drop, it still claims them for as
/// long as a batch (an encoder or a graph) may use them.
#[derive(Debug)]
pub(super) struct Allocation {
    /// Identifies the allocation in the model. The model also fills the allocation's bytes with it.
    pub(super) tag: u64,
    pub(super) keepers: Vec<Keeper>,
    /// The number of locks that keep it alive. A lock holds the allocation itself if the allocation
    /// lies in no page that could be locked.
    pub(super) locks: usize,
    pub(super) len: u64,
    pub(super) align: u64,
    pub(super) stream: Stream,
    /// The lower and upper bound on what it adds to `bytes_in_use`.
    pub(super) counted: (u64, u64),
    /// Its address, or `None` while a call may be moving it. `physical` has the bytes behind the
    /// address.
    pub(super) place: Option<Span>,
    pub(super) physical: Vec<Span>,
    /// The serial numbers of the batches that use it. `born_in` is the batch that it was reserved
    /// in.
    pub(super) batches: Vec<u64>,
    pub(super) born_in: Option<u64>,
    /// The pool of the graph that it was made in, or zero.
    pub(super) graph_pool: u64,
    /// Whether it is persistent, and whether it has a label. A sleep decides by these what to keep.
    pub(super) hints: (bool, bool),
    /// A sleep has discarded its bytes, and they have not been written since.
    pub(super) discarded: bool,
    pub(super) shareable: bool,
    pub(super) on_other_streams: bool,
    pub(super) exported: bool,
}

impl Allocation {
    pub(super) fn is_live(&self) -> bool {
        !self.keepers.is_empty() || self.locks > 0
    }

    pub(super) fn handle(&self) -> Option<&Handle<Storage>> {
        self.keepers.iter().find_map(Keeper::handle)
    }

    pub(super) fn owners(&self) -> usize {
        self.keepers.iter().filter_map(Keeper::handle).count()
    }

    pub(super) fn growable(&self) -> Option<&GrowableBuffer<Storage>> {
        if let Some(Keeper::Growable(buffer)) = self.keepers.first() { Some(buffer) } else { None }
    }

    pub(super) fn bind(&self) -> Option<Binding<Storage>> {
        Some(match self.keepers.first()? {
            Keeper::Binding(binding) | Keeper::Shared(_, binding) => binding.clone(),
            Keeper::Growable(buffer) => buffer.bind(),
            keeper => keeper.handle()?.bind(),
        })
    }

    /// Whether a binding or a batch needs it where it is.
    pub(super) fn is_held(&self) -> bool {
        let bound = self
            .keepers
            .iter()
            .any(|keeper| matches!(keeper, Keeper::Binding(_) | Keeper::Shared(..)));
        bound || self.locks > 0 || !self.batches.is_empty()
    }

    /// Whether this allocation may overlap the dropped allocation `old` by way of a graph pool. The
    /// two must come from different graphs of one pool, and only `old`'s own graph may still use
    /// `old`.
    pub(super) fn may_share_with(&self, old: &Self) -> bool {
        self.graph_pool != 0
            && self.graph_pool == old.graph_pool
            && self.born_in != old.born_in
            && old.batches.iter().all(|&batch| Some(batch) == old.born_in)
    }

    pub(super) fn claims(&self, span: &Span) -> bool {
        self.place.iter().chain(&self.physical).any(|own| own.overlaps(span))
    }

    pub(super) fn join(&mut self, batch: u64) {
        if !self.batches.contains(&batch) {
            self.batches.push(batch);
        }
    }

    /// Gives up the claim on its bytes, before a call that may move it. Returns where it was.
    pub(super) fn unplace(&mut self) -> Option<Span> {
        self.physical.clear();
        self.place.take()
    }
}
