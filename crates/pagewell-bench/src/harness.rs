//! One replay loop for every allocator.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use pagewell_trace::{Event, Trace};

const WARM_PASSES: u32 = 5;

/// An allocator. It panics if it cannot serve a request, since no figure would then be fair.
pub trait Subject {
    type Allocation;
    /// If a warm pass takes longer, it is timed on the steps that it got through.
    const PATIENCE: Duration = Duration::from_millis(1500);
    /// The same for the first pass, which gives an efficiency only if it is whole.
    const COLD_PATIENCE: Duration = Duration::MAX;

    fn alloc(&mut self, bytes: u64, stream: u16) -> Self::Allocation;

    fn free(&mut self, allocation: Self::Allocation) {
        drop(allocation);
    }

    fn use_on(&mut self, _: &Self::Allocation, _stream: u16) {}

    /// All device work is complete, and `next` are the streams with work in the next step. Not timed.
    fn step(&mut self, _next: &[u16]) {}

    /// The peak of reserved bytes and the driver calls so far, where they are known.
    fn accounts(&mut self) -> (Option<u64>, Option<u64>);

    /// Called in the first and last pass after each allocation, outside any figure but the cold time.
    fn observe(&mut self, _: &Self::Allocation, _new_live_peak: bool) {}
}

/// What one allocator did on one trace.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    pub efficiency: Option<f64>,
    /// The same over all the passes, if it made them.
    pub repeated_efficiency: Option<f64>,
    /// Driver calls and allocations, in the cold pass.
    pub calls: Option<(u64, u64)>,
    pub cold_ms: Option<f64>,
    pub ns_per_event: f64,
    /// The 99.9th percentile of single events in a warm pass, less the cost of the clock.
    pub tail_ns: f64,
}

struct Replay<'a, S: Subject> {
    /// Each with the streams that have work in it.
    steps: Vec<(&'a [Event], Vec<u16>)>,
    live: Vec<Option<S::Allocation>>,
    subject: S,
}

impl<S: Subject> Replay<'_, S> {
    #[inline(always)]
    fn play(&mut self, event: &Event) {
        match *event {
            Event::Alloc { slot, bytes, stream, .. } => {
                self.live[slot as usize] = Some(self.subject.alloc(bytes, stream))
            }
            Event::Free { slot, .. } => self.live[slot as usize]
                .take()
                .into_iter()
                .for_each(|allocation| self.subject.free(allocation)),
            Event::Use { slot, stream, .. } => self.live[slot as usize]
                .iter()
                .for_each(|allocation| self.subject.use_on(allocation, stream)),
            _ => {}
        }
    }

    fn observe(&mut self, event: &Event, new_live_peak: bool) {
        if let Event::Alloc { slot, .. } = *event {
            self.live[slot as usize]
                .iter()
                .for_each(|allocation| self.subject.observe(allocation, new_live_peak));
        }
    }

    /// Returns the time and the number of the events that `play` was given.
    fn pass(
        &mut self,
        patience: Duration,
        mut play: impl FnMut(&mut Self, &Event),
    ) -> (Duration, usize) {
        self.live
            .iter_mut()
            .filter_map(Option::take)
            .for_each(|allocation| self.subject.free(allocation));
        let (mut time, mut count) = (Duration::ZERO, 0);
        for at in 0..self.steps.len() {
            if time > patience {
                break;
            }
            self.subject.step(&self.steps[at].1);
            let (events, start) = (self.steps[at].0, Instant::now());
            events.iter().for_each(|event| play(self, event));
            (time, count) = (time + start.elapsed(), count + events.len());
        }
        (time, count)
    }
}

/// The median time between two readings of the clock, in nanoseconds.
pub fn clock_cost() -> f64 {
    percentile(
        &mut (0..10_001).map(|_| Instant::now().elapsed().as_nanos() as f64).collect::<Vec<_>>(),
        0.5,
    )
}

pub fn percentile(values: &mut [f64], share: f64) -> f64 {
    *values.select_nth_unstable_by((values.len() as f64 * share) as usize, f64::total_cmp).1
}

pub fn measure<S: Subject>(trace: &Trace, subject: S) -> Figures {
    let streams_of = |events: &[Event]| {
        let stream_of = |event: &Event| match *event {
            Event::Alloc { stream, .. } | Event::Use { stream, .. } => Some(stream),
            _ => None,
        };
        events.iter().filter_map(stream_of).collect::<BTreeSet<_>>().into_iter().collect()
    };
    let steps: Vec<_> = trace
        .events()
        .split(|event| *event == Event::Step)
        .map(|events| (events, streams_of(events)))
        .collect();
    let events: usize = steps.iter().map(|(events, _)| events.len()).sum();
    let mut replay = Replay { steps, live: (0..trace.slots()).map(|_| None).collect(), subject };

    let (mut sizes, mut live, mut peak, mut allocs) = (vec![0; trace.slots()], 0, 0, 0);
    let (cold, played) = replay.pass(S::COLD_PATIENCE, |replay, event| {
        replay.play(event);
        match *event {
            Event::Alloc { slot, bytes, .. } => {
                (sizes[slot as usize], live, allocs) = (bytes, live + bytes, allocs + 1);
                replay.observe(event, live > peak);
                peak = peak.max(live);
            }
            Event::Free { slot, .. } => live -= sizes[slot as usize],
            _ => {}
        }
    });
    let ((reserved, calls), whole) = (replay.subject.accounts(), played == events);

    let passes = if cold > S::PATIENCE / 3 { 1 } else { WARM_PASSES };
    let warm = (0..passes)
        .map(|_| replay.pass(S::PATIENCE, Replay::play))
        .map(|(time, count)| time.as_nanos() as f64 / count as f64);
    let ns_per_event = warm.fold(f64::INFINITY, f64::min);
    let mut times = Vec::with_capacity(events);
    replay.pass(S::PATIENCE, |replay, event| {
        let start = Instant::now();
        replay.play(event);
        times.push(start.elapsed().as_nanos() as f64);
        replay.observe(event, false);
    });
    let efficiency = |reserved| peak as f64 / reserved as f64;
    let at_last = replay.subject.accounts().0.filter(|_| passes == WARM_PASSES);
    Figures {
        efficiency: reserved.filter(|_| whole).map(efficiency),
        repeated_efficiency: at_last.map(efficiency),
        calls: calls.map(|calls| (calls, allocs)),
        cold_ms: whole.then_some(cold.as_secs_f64() * 1e3),
        ns_per_event,
        tail_ns: percentile(&mut times, 0.999) - clock_cost(),
    }
}
