//! A manager at one moment: where its bytes are, in total and page by page.
//!
//! A snapshot may come from a file, so no figure in it is trusted to add up.

use std::cmp::Reverse;
use std::collections::HashMap;

use pagewell::snapshot::{PageSnapshot, Snapshot};
use pagewell::{PoolUsage, Usage};
use serde::Serialize;

use super::labels::{Group, Labels, clip};

/// Adjacent cells that each cover less than `1 / RESOLUTION` of the map are merged, which leaves at
/// most about `2 * RESOLUTION` cells.
const RESOLUTION: u64 = 4096;
const MAX_POOLS: usize = 64;

/// Bytes that are live, padding, holes, cached and waiting for the device.
type Split = [u64; 5];
const LIVE: usize = 0;
const PADDING: usize = 1;
const HOLES: usize = 2;
const CACHED: usize = 3;
const PENDING: usize = 4;

#[derive(Debug, Serialize)]
pub struct Moment {
    /// The number of events played before this moment.
    at: usize,
    split: Split,
    pools: Vec<Pool>,
    pages: usize,
    cells: Vec<Cell>,
}

#[derive(Debug, Serialize)]
struct Pool {
    name: String,
    split: Split,
}

/// A block, a free range, or a run of small ones. The pages lie end to end.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(into = "CellRow")]
struct Cell {
    split: Split,
    allocations: u64,
    /// The label of the cell's largest allocation.
    label: usize,
    largest: u64,
    /// The number of pages that start in the cell.
    pages: u64,
    /// The size of the page that the cell starts in.
    page_size: u64,
    pool: usize,
    stream: u32,
}

type CellRow = (Split, u64, usize, u64, u64, usize, u32);

impl From<Cell> for CellRow {
    fn from(cell: Cell) -> Self {
        (
            cell.split,
            cell.allocations,
            cell.label,
            cell.pages,
            cell.page_size,
            cell.pool,
            cell.stream,
        )
    }
}

fn sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

fn only(part: usize, bytes: u64) -> Split {
    std::array::from_fn(|at| if at == part { bytes } else { 0 })
}

fn split(usage: &Usage) -> Split {
    let cached = usage.bytes_cached.saturating_add(usage.bytes_preallocated);
    [usage.bytes_in_use, usage.bytes_padding, usage.bytes_in_holes(), cached, usage.bytes_pending]
}

impl Moment {
    pub fn of(snapshot: &Snapshot, at: usize, labels: &Labels) -> Self {
        let usage = &snapshot.usage;
        let mut pages: Vec<&PageSnapshot> = snapshot.pages.iter().collect();
        pages.sort_by_key(|page| (Reverse(page.pool), page.stream, page.id.get(), page.offset));
        let mapped = sum(pages.iter().map(|page| page.size));
        let mut map =
            Map { cells: Vec::new(), small: mapped / RESOLUTION, unplaced: HashMap::new() };
        pages.iter().for_each(|page| map.add_page(page, labels));
        // Pages that have left their pool, and wait for a fence before they are released.
        let leaving = usage.total.bytes_reserved.saturating_sub(mapped);
        if leaving > 0 {
            map.cells.push(Cell { split: only(PENDING, leaving), ..Cell::default() });
        }
        let pool =
            |pool: &PoolUsage| Pool { name: clip(&pool.to_string()), split: split(&pool.usage) };
        Self {
            at,
            split: split(&usage.total),
            pools: usage.pools.iter().take(MAX_POOLS).map(pool).collect(),
            pages: pages.len(),
            cells: map.cells,
        }
    }
}

struct Map {
    cells: Vec<Cell>,
    small: u64,
    /// For each stitched allocation, the requested bytes that the pieces seen so far do not cover.
    unplaced: HashMap<u64, u64>,
}

impl Map {
    fn add_page(&mut self, page: &PageSnapshot, labels: &Labels) {
        let mut blank = Cell {
            pages: 1,
            page_size: page.size,
            pool: page.pool,
            stream: page.stream,
            ..Cell::default()
        };
        let mut cell = |split| {
            let cell = Cell { split, ..blank };
            blank.pages = 0;
            cell
        };
        let (mut end, mut cached) = (0, page.cached.iter().flatten().peekable());
        let rest = if page.blocks.is_empty() && page.cached.is_none() { CACHED } else { HOLES };
        // Splits a free range into parts: wholly free pages count as cached, and the rest as holes.
        let mut free = |mut start: u64, end: u64| {
            let mut parts = Vec::new();
            while let Some(&(offset, size)) = cached.next_if(|(offset, _)| *offset < end) {
                let from = offset.clamp(start, end);
                let to = offset.saturating_add(size).clamp(from, end);
                parts.extend([only(HOLES, from - start), only(CACHED, to - from)]);
                start = to;
            }
            parts.push(only(rest, end - start));
            parts.into_iter().filter(|&part| part != Split::default())
        };
        for block in &page.blocks {
            if block.offset > end {
                free(end, block.offset).for_each(|part| self.add(cell(part)));
            }
            end = block.offset.saturating_add(block.size).max(end);
            let mut split = only(PENDING, block.size);
            if !block.pending {
                let wanted = self.unplaced.remove(&block.id).unwrap_or(block.requested);
                if wanted > block.size {
                    self.unplaced.insert(block.id, wanted - block.size);
                }
                split = only(LIVE, wanted.min(block.size));
                split[PADDING] = block.size - split[LIVE];
            }
            let label = labels.position(Group::of(&block.label, block.requested));
            self.add(Cell { allocations: 1, label, largest: block.size, ..cell(split) });
        }
        if page.size > end {
            free(end, page.size).for_each(|part| self.add(cell(part)));
        }
    }

    fn add(&mut self, cell: Cell) {
        let crowded = self.cells.len() as u64 > 4 * RESOLUTION;
        let is_small = |cell: &Cell| crowded || sum(cell.split) <= self.small;
        let Some(last) = self.cells.last_mut().filter(|last| is_small(last) && is_small(&cell))
        else {
            return self.cells.push(cell);
        };
        last.split = std::array::from_fn(|at| last.split[at].saturating_add(cell.split[at]));
        last.allocations += cell.allocations;
        last.pages += cell.pages;
        if cell.largest > last.largest {
            (last.largest, last.label) = (cell.largest, cell.label);
        }
    }
}
