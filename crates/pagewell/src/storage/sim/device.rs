//! The memory of the simulated device, and the rules that it enforces.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::SimStats;
use super::contents::{Contents, Piece};
use super::work::{Streams, Work};
use crate::storage::{Limits, StorageError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Page,
    Frame,
    /// A page in the host's memory.
    OnHost,
    HostFrame,
}

impl Form {
    fn is_frame(self) -> bool {
        matches!(self, Self::Frame | Self::HostFrame)
    }

    fn is_on_host(self) -> bool {
        matches!(self, Self::OnHost | Self::HostFrame)
    }
}

/// A page or a frame.
#[derive(Debug)]
struct Physical {
    size: u64,
    form: Form,
    /// The number of processes that have it: its creator, and each one that has opened it.
    holders: u32,
    mappings: u32,
    contents: Contents,
    accesses: Vec<Access>,
}

/// Work that touches part of a physical page, and may still be in flight.
#[derive(Debug)]
struct Access {
    work: Work,
    span: Span,
    /// The allocation that the work was given, if a caller launched it.
    owner: Option<u64>,
}

/// Part of a physical page, and the address that it was reached through.
#[derive(Clone, Copy, Debug)]
struct Span {
    page: u64,
    start: u64,
    end: u64,
    resource: u64,
    offset: u64,
}

impl Span {
    /// The two spans must lie in the same page.
    fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

#[derive(Debug)]
struct Range {
    size: u64,
    /// The frame and its size, by offset.
    mapped: BTreeMap<u64, (u64, u64)>,
    /// The peers that can reach each mapping, by its offset, as bits. Most have none.
    peers: BTreeMap<u64, u64>,
}

#[derive(Debug, Default)]
pub(super) struct Device {
    /// A tree grows evenly. A hash table of this size would double at some point, which in a long run
    /// looks like a leak of the manager's.
    pages: BTreeMap<u64, Physical>,
    ranges: HashMap<u64, Range>,
    /// For each page or frame that another process has opened: the id that it has there, and its
    /// own.
    imports: HashMap<u64, u64>,
    /// The peers that have been added, as bits.
    pub(super) peers: u64,
    /// The bytes that another program holds.
    pub(super) neighbour: u64,
    last_id: u64,
    pub(super) streams: Streams,
    /// How often the host has waited for a fence that cannot be polled.
    pub(super) synchronisations: u64,
    pub(super) stats: SimStats,
    pub(super) violations: Vec<String>,
}

impl Device {
    /// Notes a call that a real driver would refuse, or that would corrupt memory.
    pub(super) fn violate(&mut self, what: String) -> StorageError {
        if self.violations.len() < 100 {
            self.violations.push(what.clone());
        }
        StorageError::Failed(what)
    }

    fn check_size(&mut self, size: u64, unit: Option<u64>) -> Result<u64, StorageError> {
        let unit = unit.ok_or(crate::storage::MAPPING)?;
        if size == 0 || !size.is_multiple_of(unit) {
            return Err(self.violate(format!("size {size} is not a positive multiple of {unit}")));
        }
        self.last_id += 1;
        Ok(self.last_id)
    }

    pub(super) fn free_memory(&self, limits: &Limits) -> Option<u64> {
        Some(
            limits
                .capacity?
                .saturating_sub(self.neighbour)
                .saturating_sub(self.stats.bytes_reserved),
        )
    }

    pub(super) fn create(
        &mut self,
        limits: &Limits,
        size: u64,
        form: Form,
    ) -> Result<u64, StorageError> {
        let unit = if form.is_frame() { limits.granularity } else { Some(limits.alignment) };
        let id = self.check_size(size, unit)?;
        if form.is_on_host() {
            self.stats.bytes_on_host += size;
        } else if size > limits.max_page_size {
            return Err(self.violate(format!("a page of {size} bytes is over the largest")));
        } else if size > self.free_memory(limits).unwrap_or(u64::MAX - self.stats.bytes_reserved) {
            return Err(StorageError::OutOfMemory);
        } else {
            self.stats.bytes_reserved += size;
        }
        let (contents, accesses) = (Contents::default(), Vec::new());
        self.pages.insert(id, Physical { size, form, holders: 1, mappings: 0, contents, accesses });
        self.stats.pages += 1;
        self.stats.storage_calls += 1;
        Ok(id)
    }

    pub(super) fn reserve_range(
        &mut self,
        limits: &Limits,
        size: u64,
        addresses: Option<u64>,
    ) -> Result<u64, StorageError> {
        let id = self.check_size(size, limits.granularity)?;
        if addresses.is_some_and(|most| size > most.saturating_sub(self.stats.bytes_of_addresses)) {
            return Err(StorageError::OutOfMemory);
        }
        self.ranges.insert(id, Range { size, mapped: BTreeMap::new(), peers: BTreeMap::new() });
        self.stats.bytes_of_addresses = self.stats.bytes_of_addresses.wrapping_add(size);
        Ok(id)
    }

    /// The page or frame that an id stands for.
    pub(super) fn resolve(&self, id: u64) -> u64 {
        self.imports.get(&id).copied().unwrap_or(id)
    }

    #[cfg(all(feature = "share", unix))]
    pub(super) fn check_shareable(
        &mut self,
        id: u64,
        form: Form,
        size: u64,
    ) -> Result<(), StorageError> {
        let suits = |page: &Physical| {
            (page.form == form || page.form.is_frame() && form.is_frame()) && size <= page.size
        };
        if self.pages.get(&id).is_some_and(suits) {
            return Ok(());
        }
        Err(self
            .violate(format!("{id} is no {form:?} of {size} bytes, so it cannot be shared as one")))
    }

    #[cfg(all(feature = "share", unix))]
    pub(super) fn import(&mut self, id: u64, form: Form, size: u64) -> Result<u64, StorageError> {
        self.check_shareable(id, form, size)?;
        self.pages.entry(id).and_modify(|page| page.holders += 1);
        self.last_id += 1;
        self.imports.insert(self.last_id, id);
        Ok(self.last_id)
    }

    pub(super) fn is_plain_page(&self, id: u64) -> bool {
        self.pages.get(&id).is_some_and(|page| page.form == Form::Page)
    }

    pub(super) fn release(&mut self, id: u64) {
        let imported = self.imports.remove(&id);
        let id = imported.unwrap_or(id);
        if let Some(page) = self.pages.get_mut(&id).filter(|page| page.holders > 1) {
            page.holders -= 1;
            // A frame may stay open in other processes after its creator releases it. A page may
            // not.
            if imported.is_none() && !page.form.is_frame() {
                self.violate(format!("page {id} was released while another process has it open"));
            }
        } else if let Some(range) = self.ranges.remove(&id) {
            self.stats.bytes_of_addresses = self.stats.bytes_of_addresses.wrapping_sub(range.size);
            if !range.mapped.is_empty() {
                self.violate(format!("range {id} was released while it maps frames"));
            }
        } else if let Some(page) = self.pages.remove(&id) {
            match page.form {
                Form::OnHost | Form::HostFrame => self.stats.bytes_on_host -= page.size,
                Form::Page | Form::Frame => self.stats.bytes_reserved -= page.size,
            }
            self.stats.pages -= 1;
            self.stats.storage_calls += 1;
            if page.mappings > 0 {
                self.violate(format!("frame {id} was released while mapped"));
            }
            if page.accesses.iter().any(|access| !self.streams.is_done(access.work)) {
                self.violate(format!("page {id} was released under work in flight"));
            }
        } else {
            self.violate(format!("page {id} does not exist"));
        }
    }

    pub(super) fn map(
        &mut self,
        limits: &Limits,
        id: u64,
        offset: u64,
        frames: &[u64],
    ) -> Result<(), StorageError> {
        let size_of =
            |frame| self.pages.get(frame).filter(|page| page.form.is_frame()).map(|page| page.size);
        let sizes: Option<Vec<u64>> = frames.iter().map(size_of).collect();
        let (Some(sizes), Some(range), Some(unit)) =
            (sizes, self.ranges.get_mut(&id), limits.granularity)
        else {
            return Err(
                self.violate(format!("only frames can be mapped, and only into a range: {id}"))
            );
        };
        let end = offset.saturating_add(sizes.iter().sum());
        let taken =
            range.mapped.range(..end).next_back().is_some_and(|(at, (_, size))| at + size > offset);
        if !offset.is_multiple_of(unit) || end > range.size || taken {
            return Err(self.violate(format!(
                "{offset}..{end} of range {id} is misaligned, outside it or taken"
            )));
        }
        let mut at = offset;
        for (frame, size) in frames.iter().zip(sizes) {
            range.mapped.insert(at, (*frame, size));
            range.peers.extend((self.peers != 0).then_some((at, self.peers)));
            self.pages.entry(*frame).and_modify(|page| page.mappings += 1);
            self.stats.mappings += 1;
            self.stats.storage_calls += 1;
            at += size;
        }
        Ok(())
    }

    pub(super) fn unmap(&mut self, id: u64, offset: u64, size: u64) -> Result<(), StorageError> {
        let range = self
            .ranges
            .get_mut(&id)
            .filter(|range| range.mapped.get(&offset).is_some_and(|m| m.1 == size));
        let take = |range: &mut Range| {
            range.peers.remove(&offset);
            range.mapped.remove(&offset)
        };
        let Some((frame, _)) = range.and_then(take) else {
            return Err(self
                .violate(format!("no frame of {size} bytes is mapped at {offset} of range {id}")));
        };
        self.stats.mappings -= 1;
        self.stats.storage_calls += 1;
        let Some(page) = self.pages.get_mut(&frame) else { return Ok(()) };
        page.mappings -= 1;
        let here = |span: &Span| span.resource == id && span.offset - span.start == offset;
        if page
            .accesses
            .iter()
            .any(|access| here(&access.span) && !self.streams.is_done(access.work))
        {
            self.violate(format!("frame {frame} was unmapped under work in flight"));
        }
        Ok(())
    }

    pub(super) fn open_to_peer(
        &mut self,
        id: u64,
        offset: u64,
        size: u64,
        peer: u64,
    ) -> Result<(), StorageError> {
        let is_mapped = |range: &&mut Range| range.mapped.get(&offset).is_some_and(|m| m.1 == size);
        let Some(range) = self.ranges.get_mut(&id).filter(is_mapped) else {
            return Err(self.violate(format!(
                "access was set at {offset} of range {id}, where no such frame is mapped"
            )));
        };
        *range.peers.entry(offset).or_default() |= peer;
        Ok(())
    }

    /// Whether a peer, given as its bit, can touch all of a range.
    pub(super) fn reaches(&mut self, peer: u64, resource: u64, offset: u64, len: u64) -> bool {
        let peers = |device: &Self, span: &Span| match device.ranges.get(&resource) {
            Some(range) => range.peers.get(&(span.offset - span.start)).copied().unwrap_or(0),
            None => device.peers,
        };
        self.spans(resource, offset, len)
            .is_ok_and(|spans| spans.iter().all(|span| peers(self, span) & peer != 0))
    }

    /// The physical memory behind `len` bytes of a resource.
    fn spans(
        &mut self,
        resource: u64,
        mut offset: u64,
        len: u64,
    ) -> Result<Vec<Span>, StorageError> {
        let end = offset.saturating_add(len);
        let mut spans = Vec::new();
        while offset < end {
            let found = match self.ranges.get(&resource) {
                Some(range) => {
                    range.mapped.range(..=offset).next_back().map(|(&at, &(frame, _))| (at, frame))
                }
                None => Some((0, resource)),
            };
            let sized = found.and_then(|(at, page)| Some((at, page, self.pages.get(&page)?.size)));
            let Some((at, page, size)) = sized.filter(|(at, _, size)| offset < at + size) else {
                return Err(self.violate(format!(
                    "no memory is behind offset {offset} of resource {resource}"
                )));
            };
            spans.push(Span {
                page,
                start: offset - at,
                end: size.min(end - at),
                resource,
                offset,
            });
            offset = at + size;
        }
        Ok(spans)
    }

    /// Notes that `work` touches a range. It is a violation if work for another allocation touches
    /// the same bytes, unless that work is done or is ordered before `work`.
    pub(super) fn touch(
        &mut self,
        work: Work,
        owner: Option<u64>,
        resource: u64,
        offset: u64,
        len: u64,
    ) -> Result<(), StorageError> {
        let after = self.streams.after(work.stream);
        for span in self.spans(resource, offset, len)? {
            let Some(page) = self.pages.get_mut(&span.page) else { continue };
            page.accesses.retain(|access| !self.streams.is_done(access.work));
            let races = page.accesses.iter().any(|access| {
                let overlaps = access.span.overlaps(&span);
                overlaps && owner.is_some() && access.owner != owner && !after.covers(access.work)
            });
            page.accesses.push(Access { work, span, owner });
            if races {
                self.violate(format!(
                    "page {} was reused under another stream's work in flight",
                    span.page
                ));
            }
        }
        Ok(())
    }

    /// The bytes of a range that lie in host memory.
    pub(super) fn bytes_on_host(&mut self, resource: u64, offset: u64, len: u64) -> u64 {
        let spans = self.spans(resource, offset, len).unwrap_or_default();
        let on_host = spans.iter().filter(|span| self.pages[&span.page].form.is_on_host());
        on_host.map(|span| span.end - span.start).sum()
    }

    /// Whether unfinished work touches any byte of a range.
    pub(super) fn has_work_on(&mut self, resource: u64, offset: u64, len: u64) -> bool {
        self.spans(resource, offset, len).unwrap_or_default().iter().any(|span| {
            let mut accesses = self.pages[&span.page].accesses.iter();
            accesses.any(|access| access.span.overlaps(span) && !self.streams.is_done(access.work))
        })
    }

    /// The written parts of a range, by their offset from its start.
    pub(super) fn load(
        &mut self,
        resource: u64,
        offset: u64,
        len: u64,
    ) -> Result<Vec<(u64, Piece)>, StorageError> {
        let mut pieces = Vec::new();
        for span in self.spans(resource, offset, len)? {
            let found = self.pages[&span.page].contents.get(span.start, span.end);
            pieces.extend(
                found
                    .into_iter()
                    .map(|(at, piece)| (at - span.start + span.offset - offset, piece)),
            );
        }
        Ok(pieces)
    }

    pub(super) fn store(
        &mut self,
        resource: u64,
        offset: u64,
        piece: &Piece,
    ) -> Result<(), StorageError> {
        for span in self.spans(resource, offset, piece.len)? {
            let part = piece.part(span.offset - offset, span.end - span.start);
            self.pages.entry(span.page).and_modify(|page| page.contents.put(span.start, part));
        }
        Ok(())
    }
}
