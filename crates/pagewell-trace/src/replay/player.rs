//! Plays a trace's events through a manager.

use std::time::{Duration, Instant};

use pagewell::{Error, Handle, MemoryConfiguration, MemoryManagement, Request, StreamId};

use super::{Counted, Device, Outcome};
use crate::trace::{Event, RecordedFailure, Trace};

type Storage<D> = Counted<<D as Device>::Storage>;

/// A replay that can be stopped at any event, to look at the manager.
pub struct Player<'a, D: Device> {
    trace: &'a Trace,
    device: &'a mut D,
    /// Before `memory`, so that the handles are dropped first.
    handles: Vec<Option<Handle<Storage<D>>>>,
    memory: MemoryManagement<Storage<D>>,
    streams: Vec<StreamId>,
    /// Whether each stream has had a row in this step.
    working: Vec<bool>,
    /// The stream of each slot, for checks.
    homes: Vec<u16>,
    pub(super) verify: bool,
    position: usize,
    live_bytes: u64,
    /// The count of storage calls when `Device::bytes_held` was last read.
    held_at: u64,
    /// The time spent in `step` and `trim` rows, and in reading `Device::bytes_held`.
    paused: Duration,
    outcome: Outcome,
}

impl<'a, D: Device> Player<'a, D> {
    /// Makes a manager on a new storage of `device`, and stands before the first event.
    pub fn new(
        trace: &'a Trace,
        device: &'a mut D,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Self, Error> {
        let memory = MemoryManagement::new(Counted::new(device.storage()?), config)?;
        let mut streams = vec![StreamId::DEFAULT];
        for number in 1..trace.streams() {
            streams.push(
                device
                    .stream(number)?
                    .map_or(Ok(StreamId::DEFAULT), |stream| memory.register_stream(stream))?,
            );
        }
        let outcome = Outcome { peak_held_bytes: device.bytes_held(), ..Outcome::default() };
        Ok(Self {
            trace,
            device,
            handles: vec![None; trace.slots()],
            memory,
            working: vec![false; streams.len()],
            streams,
            homes: vec![0; trace.slots()],
            verify: false,
            position: 0,
            live_bytes: 0,
            paused: Duration::ZERO,
            held_at: 0,
            outcome,
        })
    }

    /// The manager.
    pub fn memory(&self) -> &MemoryManagement<Storage<D>> {
        &self.memory
    }

    /// The bytes that the live allocations asked for.
    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// Plays until `end` events have been played, or the trace ends. A request that finds no room
    /// is counted, and its later rows are skipped; any other error ends the replay.
    pub fn play_to(&mut self, end: usize) -> Result<(), Error> {
        while let Some(&event) =
            self.trace.events().get(self.position).filter(|_| self.position < end)
        {
            self.position += 1;
            if let Event::Free { slot } = event {
                self.live_bytes -= self.handles[slot as usize].as_ref().map_or(0, Handle::len);
                self.check(slot, None)?;
            }
            self.play(&event)?;
            match event {
                Event::Alloc { slot, stream, .. } => self.after_alloc(slot as usize, stream)?,
                Event::Use { slot, stream } => self.check(slot, Some(stream))?,
                Event::Step => {
                    let calls = self.memory.storage().counts().storage_calls;
                    self.outcome.storage_calls_by_step.push(calls - self.outcome.storage_calls);
                    self.outcome.storage_calls = calls;
                }
                Event::Free { .. } | Event::Trim => {}
            }
        }
        Ok(())
    }

    /// Plays up to a recorded failure, and makes its request. Returns true if none was refused.
    pub(super) fn serves(mut self, failure: RecordedFailure) -> Result<bool, Error> {
        // This replay adds a request and stops early, so it must not be recorded as the trace.
        let _ = self.memory.stop_recording();
        // Set the limit here, because in the configuration it would make a larger preallocation an
        // error.
        self.memory.set_limit(Some(failure.room))?;
        self.play_to(failure.events_before)?;
        let stream = self.work_on(failure.stream);
        if let Err(error) = self.memory.reserve_with(Request::new(failure.bytes).on(stream)) {
            self.refused(error)?;
        }
        self.device.finish()?;
        Ok(self.outcome.first_failure.is_none()
            && self.memory.totals().bytes_reserved <= failure.room)
    }

    /// Plays under a limit, and returns the peak of reserved bytes. It stops with `None` at a refusal.
    pub(super) fn peak_under(mut self, limit: Option<u64>) -> Result<Option<u64>, Error> {
        let _ = self.memory.stop_recording();
        self.memory.set_limit(limit)?;
        self.memory.reset_peaks();
        while self.position < self.trace.events().len() && self.outcome.first_failure.is_none() {
            self.play_to(self.position + 1)?;
        }
        self.device.finish()?;
        let peak = self.memory.totals().peak_bytes_reserved;
        Ok(self.outcome.first_failure.is_none().then_some(peak))
    }

    fn after_alloc(&mut self, slot: usize, stream: u16) -> Result<(), Error> {
        self.outcome.allocs += 1;
        let Some(handle) = &self.handles[slot] else {
            self.outcome.failed_allocs += 1;
            return Ok(());
        };
        self.live_bytes += handle.len();
        self.outcome.peak_live_bytes = self.outcome.peak_live_bytes.max(self.live_bytes);
        self.homes[slot] = stream;
        if self.verify {
            self.device.fill(stream, &handle.bind(), handle.id())?;
        }
        if self.outcome.peak_held_bytes.is_some() {
            self.sample_held();
        }
        Ok(())
    }

    /// Samples the bytes that the device holds. The figure is slow to read and rises only with a
    /// storage call, so it is read only after one.
    fn sample_held(&mut self) {
        let (start, calls) = (Instant::now(), self.memory.storage().counts().storage_calls);
        if std::mem::replace(&mut self.held_at, calls) != calls {
            self.outcome.peak_held_bytes =
                self.outcome.peak_held_bytes.max(self.device.bytes_held());
        }
        self.paused += start.elapsed();
    }

    fn check(&mut self, slot: u32, stream: Option<u16>) -> Result<(), Error> {
        if let Some(handle) = self.handles[slot as usize].as_ref().filter(|_| self.verify) {
            let home = self.homes[slot as usize];
            self.device.check(stream.unwrap_or(home), home, &handle.bind(), handle.id())?;
        }
        Ok(())
    }

    /// What a runtime would do for one row, and nothing else.
    #[inline(always)]
    fn play(&mut self, event: &Event) -> Result<(), Error> {
        match *event {
            Event::Alloc { slot, bytes, stream, details } => {
                let stream = self.work_on(stream);
                let reserved = if details == 0 {
                    self.memory.reserve_with(Request::new(bytes).on(stream))
                } else {
                    self.reserve_detailed(Request::new(bytes).on(stream), details)
                };
                match reserved {
                    Ok(handle) => self.handles[slot as usize] = Some(handle),
                    Err(error) => self.refused(error)?,
                }
            }
            Event::Free { slot } => self.handles[slot as usize] = None,
            other => self.play_rare(other)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn reserve_detailed(
        &self,
        request: Request<'_>,
        details: u32,
    ) -> Result<Handle<Storage<D>>, Error> {
        let details = self.trace.details(details);
        let request = request.kind(details.kind).align(details.align).lifetime(details.lifetime);
        self.memory
            .reserve_with(details.label.as_deref().map_or(request, |label| request.label(label)))
    }

    #[cold]
    fn refused(&mut self, error: Error) -> Result<(), Error> {
        if !matches!(error, Error::OutOfMemory(_) | Error::TooLarge { .. }) {
            return Err(error);
        }
        self.outcome.first_failure.get_or_insert(error);
        Ok(())
    }

    #[inline(never)]
    fn play_rare(&mut self, event: Event) -> Result<(), Error> {
        if let Event::Use { slot, stream } = event {
            let stream = self.work_on(stream);
            return self.handles[slot as usize]
                .as_ref()
                .map_or(Ok(()), |handle| handle.use_on(stream));
        }
        let start = Instant::now();
        let outcome = if event == Event::Trim { self.memory.trim() } else { self.step() };
        self.paused += start.elapsed();
        outcome
    }

    #[inline(always)]
    fn work_on(&mut self, stream: u16) -> StreamId {
        if !std::mem::replace(&mut self.working[usize::from(stream)], true) {
            self.device.start_work(stream);
        }
        self.streams[usize::from(stream)]
    }

    fn step(&mut self) -> Result<(), Error> {
        self.working.fill(false);
        self.device.finish()?;
        self.memory.record_step();
        Ok(())
    }

    /// Plays the rest of the trace, and returns the figures of the whole pass.
    pub fn finish(mut self) -> Result<Outcome, Error> {
        let whole = self.position == 0;
        let outcome = self.finish_first_pass()?;
        Ok(Outcome { cold_ms: outcome.cold_ms.filter(|_| whole), ..outcome })
    }

    /// Plays the rest of the first pass, checks what is still live, and returns its figures.
    pub(super) fn finish_first_pass(&mut self) -> Result<Outcome, Error> {
        let start = Instant::now();
        self.play_to(usize::MAX)?;
        let elapsed = start.elapsed().saturating_sub(self.paused);
        let counts = self.memory.storage().counts();
        (0..self.trace.slots).try_for_each(|slot| self.check(slot, None))?;
        self.device.finish()?;
        // The timed passes are not part of the trace.
        let _ = self.memory.stop_recording();
        let peak = counts.peak_bytes_reserved + counts.peak_bytes_on_host;
        Ok(Outcome {
            peak_spilled_bytes: counts.peak_bytes_on_host,
            peak_reserved_bytes: counts.peak_bytes_reserved,
            final_reserved_bytes: counts.bytes_reserved,
            efficiency: if peak == 0 {
                1.0
            } else {
                self.outcome.peak_live_bytes as f64 / peak as f64
            },
            storage_calls: counts.storage_calls,
            host_waits: counts.host_waits,
            device_waits: counts.device_waits,
            failed_checks: self.device.failed_checks()?,
            cold_ms: (!self.verify).then_some(elapsed.as_secs_f64() * 1e3),
            ..std::mem::take(&mut self.outcome)
        })
    }

    /// Drops what is live, plays the whole trace again, and returns the time outside `step` and
    /// `trim` rows.
    pub(super) fn timed_pass(&mut self) -> Result<Duration, Error> {
        self.handles.fill(None);
        self.step()?;
        self.paused = Duration::ZERO;
        let start = Instant::now();
        for event in self.trace.events() {
            self.play(event)?;
        }
        Ok(start.elapsed().saturating_sub(self.paused))
    }
}

impl<D: Device> std::fmt::Debug for Player<'_, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Player").field("position", &self.position).finish_non_exhaustive()
    }
}
