//! What the model knows of one allocation.

use pagewell::storage::SimStorage;
use pagewell::{Binding, GrowableBuffer, Handle, Slice};

use super::device::{Storage, Stream};
use super::ledger::Span;

/// An allocation as another process has it. That closes it before the share ends.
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

/// It claims its bytes while it is live, and after that while a batch has yet to run over them.
#[derive(Debug)]
pub(super) struct Allocation {
    /// The model's own name for it, and the tag in its bytes.
    pub(super) tag: u64,
    pub(super) keepers: Vec<Keeper>,
    /// Locks that keep it alive, as they do where it has no page of its own to name.
    pub(super) locks: usize,
    pub(super) len: u64,
    pub(super) align: u64,
    pub(super) stream: Stream,
    /// The least and the most that it adds to the bytes in use.
    pub(super) counted: (u64, u64),
    /// Its address, and the physical bytes behind it. `None` while a call may be moving it.
    pub(super) place: Option<Span>,
    pub(super) physical: Vec<Span>,
    /// The encoders and graphs that use it, and the one that it was made in.
    pub(super) batches: Vec<u64>,
    pub(super) born_in: Option<u64>,
    /// The pool of the graph that it was made in, or zero.
    pub(super) graph_pool: u64,
    /// What a sleep chooses by: whether it is persistent, and whether it has a label.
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

    /// Whether it was made in another graph of the pool that a dropped allocation was made in, and
    /// nothing else uses that one.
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

    /// Lets go of its claim, for a call that may move it. Returns where it was.
    pub(super) fn unplace(&mut self) -> Option<Span> {
        self.physical.clear();
        self.place.take()
    }
}
