//! Which physical bytes lie behind an address, worked out from the storage's calls alone.

use std::collections::{BTreeMap, HashMap, HashSet};

use pagewell::Binding;
use pagewell::storage::SimResource;

use super::device::Storage;
use crate::failure::{Checked, Failure};
use crate::faulty::Event;

/// Part of a page, a frame or an address range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) resource: SimResource,
    pub(super) start: u64,
    pub(super) end: u64,
}

impl Span {
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.resource == other.resource && self.start.max(other.start) < self.end.min(other.end)
    }

    pub(super) fn whole(resource: SimResource) -> Self {
        Self { resource, start: 0, end: u64::MAX }
    }
}

pub(super) fn span_of(binding: &Binding<Storage>) -> Span {
    let start = binding.offset();
    Span { resource: *binding.resource(), start, end: start + binding.size() }
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pages: HashSet<SimResource>,
    /// Each mapped frame and its size, by offset.
    ranges: HashMap<SimResource, BTreeMap<u64, (SimResource, u64)>>,
}

impl Ledger {
    /// Records a storage call, and returns the bytes that the call released or unmapped.
    pub(super) fn apply(&mut self, event: &Event<SimResource>) -> Option<Span> {
        match *event {
            Event::Created(page) => drop(self.pages.insert(page)),
            Event::RangeReserved(range) => drop(self.ranges.insert(range, BTreeMap::new())),
            Event::Mapped { range, offset, frame, size } => {
                self.ranges.get_mut(&range)?.insert(offset, (frame, size));
            }
            Event::Released(resource) => {
                self.pages.remove(&resource);
                self.ranges.remove(&resource);
                return Some(Span::whole(resource));
            }
            Event::Unmapped { range, offset } => {
                let (_, size) = self.ranges.get_mut(&range)?.remove(&offset)?;
                return Some(Span { resource: range, start: offset, end: offset + size });
            }
            Event::CreatedOnHost(_) | Event::FenceTouched | Event::HostWaited => {}
        }
        None
    }

    /// Whether the manager created it as a page, and has not released it.
    pub(super) fn is_page(&self, resource: SimResource) -> bool {
        self.pages.contains(&resource)
    }

    pub(super) fn pages(&self) -> u64 {
        self.pages.len() as u64
    }

    pub(super) fn largest_frame(&self) -> u64 {
        self.ranges.values().flat_map(BTreeMap::values).map(|(_, size)| *size).max().unwrap_or(0)
    }

    pub(super) fn exists(&self, resource: SimResource) -> bool {
        self.is_page(resource) || self.ranges.contains_key(&resource)
    }

    pub(super) fn physical(&self, place: Span) -> Checked<Vec<Span>> {
        let Some(mapped) = self.ranges.get(&place.resource) else { return Ok(vec![place]) };
        let (mut spans, mut at) = (Vec::new(), place.start);
        while at < place.end {
            let found =
                mapped.range(..=at).next_back().filter(|(start, (_, size))| at < *start + size);
            let (start, &(resource, size)) =
                found.ok_or_else(|| Failure::new(format_args!("nothing is mapped at {at}")))?;
            spans.push(Span { resource, start: at - start, end: size.min(place.end - start) });
            at = start + size;
        }
        Ok(spans)
    }
}
