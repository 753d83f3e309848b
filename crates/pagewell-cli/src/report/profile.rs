//! The facts of a trace that depend on no strategy: live bytes over time, the peak, sizes and
//! lifetimes.

use std::collections::{BTreeMap, HashMap};

use pagewell_trace::{Event, Trace};
use serde::Serialize;

use super::labels::{Group, Labels, Tally};

/// The most points on the time axis. In a longer trace each point covers several events, and shows
/// the highest value among them.
const MAX_SAMPLES: usize = 1 << 15;
const MAX_DOTS: usize = 12_000;

#[derive(Debug, Serialize)]
pub struct Profile {
    events: usize,
    allocs: usize,
    streams: u16,
    /// Events in one sample.
    pub stride: usize,
    live: Vec<u64>,
    peak_live: u64,
    /// The number of events after which the peak is first reached.
    pub peak_at: usize,
    recorded_peak: Option<u64>,
    /// Where steps end, at most one a sample.
    steps: Vec<usize>,
    dots: Vec<Dot>,
}

/// A group of allocations with about the same size and lifetime. The first three fields are the
/// size, the lifetime in events and the label of the group's first allocation. The others are the
/// number of allocations, and whether they are never freed.
#[derive(Clone, Copy, Debug, Serialize)]
struct Dot(u64, usize, usize, u64, bool);

#[derive(Clone, Copy, Default)]
struct Allocation {
    bytes: u64,
    born: usize,
    details: u32,
}

/// Raises the sample of event `at` to `value`. Events come in order.
pub fn sample(samples: &mut Vec<u64>, stride: usize, at: usize, value: u64) {
    match samples.get_mut(at / stride) {
        Some(highest) => *highest = value.max(*highest),
        None => samples.push(value),
    }
}

/// Calls `visit` with each allocation, and the event that frees it.
fn each_allocation(trace: &Trace, mut visit: impl FnMut(Allocation, Option<usize>)) {
    let mut slots = vec![None; trace.slots()];
    for (at, event) in trace.events().iter().enumerate() {
        match *event {
            Event::Alloc { slot, bytes, details, .. } => {
                slots[slot as usize] = Some(Allocation { bytes, born: at, details });
            }
            Event::Free { slot, .. } => {
                visit(slots[slot as usize].take().unwrap_or_default(), Some(at));
            }
            _ => {}
        }
    }
    slots.into_iter().flatten().for_each(|allocation| visit(allocation, None));
}

impl Profile {
    pub fn of(trace: &Trace) -> (Self, Labels) {
        let events = trace.events().len();
        let stride = events.div_ceil(MAX_SAMPLES).max(1);
        let mut profile = Self {
            events,
            allocs: 0,
            streams: trace.streams(),
            stride,
            live: Vec::new(),
            peak_live: 0,
            peak_at: 0,
            recorded_peak: trace.recorded_peak_reserved_bytes(),
            steps: Vec::new(),
            dots: Vec::new(),
        };
        profile.follow_live_bytes(trace);
        let labels = labels(trace, profile.peak_at);
        profile.dots = dots(trace, &labels);
        (profile, labels)
    }

    fn follow_live_bytes(&mut self, trace: &Trace) {
        let (mut sizes, mut live) = (vec![0; trace.slots()], 0u128);
        for (at, event) in trace.events().iter().enumerate() {
            match *event {
                Event::Alloc { slot, bytes, .. } => {
                    sizes[slot as usize] = bytes;
                    live += u128::from(bytes);
                    self.allocs += 1;
                }
                Event::Free { slot, .. } => live -= u128::from(sizes[slot as usize]),
                Event::Step if self.steps.last().is_none_or(|last| at - last >= self.stride) => {
                    self.steps.push(at);
                }
                _ => {}
            }
            let live = live.try_into().unwrap_or(u64::MAX);
            if live > self.peak_live {
                (self.peak_live, self.peak_at) = (live, at + 1);
            }
            sample(&mut self.live, self.stride, at, live);
        }
    }
}

fn labels(trace: &Trace, peak_at: usize) -> Labels {
    let mut tallies: HashMap<Group<'_>, Tally> = HashMap::new();
    each_allocation(trace, |allocation, freed| {
        let tally = tallies
            .entry(Group::of(&trace.details(allocation.details).label, allocation.bytes))
            .or_default();
        tally.turnover = tally.turnover.saturating_add(allocation.bytes);
        if allocation.born < peak_at && freed.is_none_or(|freed| freed >= peak_at) {
            tally.add(allocation.bytes, 1);
        }
    });
    Labels::new(tallies)
}

/// Gathers allocations on a logarithmic grid, which gets coarser whenever there are too many dots.
fn dots(trace: &Trace, labels: &Labels) -> Vec<Dot> {
    let events = trace.events().len();
    let cell = |&Dot(bytes, life, _, _, kept): &Dot, per_doubling: f64| {
        let step = |value: f64| ((value + 1.0).log2() * per_doubling) as u32;
        (step(bytes as f64), step(life as f64), kept)
    };
    let add = |grid: &mut BTreeMap<_, Dot>, dot: Dot, per_doubling| {
        grid.entry(cell(&dot, per_doubling)).and_modify(|known| known.3 += dot.3).or_insert(dot);
    };
    let (mut grid, mut per_doubling) = (BTreeMap::new(), 64.0);
    each_allocation(trace, |Allocation { bytes, born, details }, freed| {
        let label = labels.position(Group::of(&trace.details(details).label, bytes));
        let dot = Dot(bytes, freed.unwrap_or(events) - born, label, 1, freed.is_none());
        add(&mut grid, dot, per_doubling);
        if grid.len() > MAX_DOTS {
            per_doubling /= 2.0;
            for dot in std::mem::take(&mut grid).into_values() {
                add(&mut grid, dot, per_doubling);
            }
        }
    });
    grid.into_values().collect()
}
