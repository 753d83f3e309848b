//! Every pool of a device, by number: its settings, and the backing that they call for.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::adopted::Adopted;
use super::growable::Growable;
use super::interface::Backing;
use super::pages::Pages;
use super::spec::{ADOPTED, GROWABLE, Spec};
use super::virtual_pool::Arena;
use crate::config::Strategy;
use crate::storage::{ComputeStorage, Limits, MemoryKind};
use crate::stream::Lanes;
use crate::sync::Arc;

const FIRST_ROUTED: usize = 2;

/// An enum and not a `Box<dyn Backing>`, so that it is `Send` exactly where the storage's types are.
enum Source<S: ComputeStorage> {
    Pages(Box<Pages<S>>),
    Frames(Box<Arena<S>>),
}

pub(crate) struct Pools<S: ComputeStorage> {
    sources: Vec<Source<S>>,
    specs: Vec<Spec>,
    pub(crate) adopted: Adopted<S>,
    pub(crate) growable: Growable,
    lanes: Arc<Lanes<S::Resource>>,
}

impl<S: ComputeStorage> Pools<S> {
    /// Starts with the two pools that no request is routed to.
    pub(crate) fn new(lanes: Arc<Lanes<S::Resource>>, limits: Limits) -> Self {
        let unrouted = |number| Spec::new(number, Strategy::Direct, limits);
        Self {
            sources: Vec::new(),
            specs: [ADOPTED, GROWABLE].map(unrouted).into(),
            adopted: Adopted::default(),
            growable: Growable::default(),
            lanes,
        }
    }

    /// Adds a pool, which must have the next number.
    pub(crate) fn add(&mut self, spec: Spec) {
        let lanes = self.lanes.clone();
        self.sources.push(match spec.strategy {
            Strategy::Virtual { .. } => Source::Frames(Box::new(Arena::new(spec.clone(), lanes))),
            _ => Source::Pages(Box::new(Pages::new(spec.clone(), lanes))),
        });
        self.specs.push(spec);
    }

    pub(crate) fn specs(&self) -> &[Spec] {
        &self.specs
    }

    /// The pools that requests of a kind are routed to.
    pub(crate) fn of_kind(&self, kind: MemoryKind) -> impl Iterator<Item = usize> {
        self.specs[FIRST_ROUTED..]
            .iter()
            .filter(move |spec| spec.kind == kind)
            .map(|spec| spec.number)
    }

    pub(crate) fn backing(&self, pool: usize) -> &dyn Backing<S> {
        match pool {
            ADOPTED => &self.adopted,
            GROWABLE => &self.growable,
            _ => match &self.sources[pool - FIRST_ROUTED] {
                Source::Pages(pages) => &**pages,
                Source::Frames(arena) => &**arena,
            },
        }
    }

    pub(crate) fn backing_mut(&mut self, pool: usize) -> &mut dyn Backing<S> {
        match pool {
            ADOPTED => &mut self.adopted,
            GROWABLE => &mut self.growable,
            _ => match &mut self.sources[pool - FIRST_ROUTED] {
                Source::Pages(pages) => &mut **pages,
                Source::Frames(arena) => &mut **arena,
            },
        }
    }
}
