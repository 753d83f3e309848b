//! Reads a PyTorch memory snapshot: `segments` is the final state, and `device_traces` has the
//! events that led to it, for each device.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::builder::{Builder, Id};
use super::pickle::{Pickle, Ref};
use super::source::Source;
use super::{TraceError, TraceErrorKind};
use crate::trace::{Details, Trace};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "action", "addr", "size", "stream", "frames", "filename", "line", "name", "segments",
    "device_traces", "device", "address", "total_size", "blocks", "requested_size", "state",
];

/// How far up a stack a call site is looked for.
const FRAMES: usize = 256;

struct Allocation {
    address: u64,
    bytes: u64,
    stream: u64,
    frames: Option<Ref>,
}

pub(super) fn read(source: Source<'_>, device: Option<u32>) -> Result<Trace, TraceError> {
    let (pickle, root) = Pickle::read(source, KEYS)?;
    let pickle = &pickle;
    // `torch.cuda.memory_snapshot()` returns the segments alone.
    let (segments, histories) = match pickle.list(root) {
        Some(segments) => (segments, &[][..]),
        None if ["segments", "device_traces"].iter().all(|key| pickle.get(root, key).is_none()) => {
            return Err(TraceError::new(
                TraceErrorKind::UnknownFormat,
                "this pickle is not a PyTorch memory snapshot: it has no `segments` and no `device_traces`",
            ));
        }
        None => (list(pickle, root, "segments")?, list(pickle, root, "device_traces")?),
    };
    let history = |(at, &history)| {
        let wrong = || TraceError::invalid("expected a list").key(format!("device_traces[{at}]"));
        pickle.list(history).ok_or_else(wrong)
    };
    let histories = histories.iter().enumerate().map(history).collect::<Result<Vec<_>, _>>()?;
    let device = pick_device(pickle, segments, &histories, device)?;
    let history = usize::try_from(device).ok().and_then(|at| histories.get(at));
    let history = history.copied().unwrap_or_default();
    let in_history = |at, error| within(format!("device_traces[{device}][{at}]"), error);

    let mut reader = Reader {
        pickle,
        builder: Builder::new("addr"),
        labels: HashMap::new(),
        earlier: Vec::new(),
        addresses: HashSet::new(),
        block_lists: HashSet::new(),
        reserved: 0,
        growth: 0,
        peak_growth: 0,
    };
    for (at, &entry) in history.iter().enumerate() {
        reader.survey(entry).map_err(|error| in_history(at, error))?;
    }
    for (at, &segment) in segments.iter().enumerate() {
        if device_of(pickle, segment) == device {
            reader.survey_segment(segment).map_err(|e| within(format!("segments[{at}]"), e))?;
        }
    }
    reader.earlier.sort_by_key(|allocation| allocation.address);
    std::mem::take(&mut reader.earlier).iter().try_for_each(|earlier| reader.alloc(earlier))?;
    for (at, &entry) in history.iter().enumerate() {
        reader.play(entry).map_err(|error| in_history(at, error))?;
    }
    if history.is_empty() {
        reader.builder.warn(None, "the snapshot has no history, so only its final state is replayed; call torch.cuda.memory._record_memory_history() before the run");
    }
    let peak = u64::try_from(reader.reserved - reader.growth + reader.peak_growth).ok();
    let trace = reader.builder.finish();
    let recorded_peak = peak.filter(|&peak| peak > 0 && peak >= trace.peak_live_bytes());
    Ok(Trace { recorded_peak, ..trace })
}

fn device_of(pickle: &Pickle, segment: Ref) -> u64 {
    whole(pickle, segment, "device").unwrap_or(0)
}

fn pick_device(
    pickle: &Pickle,
    segments: &[Ref],
    histories: &[&[Ref]],
    asked: Option<u32>,
) -> Result<u64, TraceError> {
    let traced: BTreeSet<u64> =
        (0..).zip(histories).filter(|(_, events)| !events.is_empty()).map(|(at, _)| at).collect();
    let mut used = traced.clone();
    used.extend(segments.iter().map(|&segment| device_of(pickle, segment)));
    let names = used.iter().take(32).map(u64::to_string).collect::<Vec<_>>().join(", ");
    let likely = if traced.is_empty() { &used } else { &traced };
    let cause = match asked.map(u64::from) {
        Some(device) if used.contains(&device) || used.is_empty() => return Ok(device),
        None if likely.len() <= 1 => return Ok(likely.first().copied().unwrap_or(0)),
        Some(device) => format!("the snapshot has nothing for device {device}, only for {names}"),
        None => format!("the snapshot holds devices {names}, and one must be picked"),
    };
    Err(TraceError::new(TraceErrorKind::Device, cause))
}

struct Reader<'a> {
    pickle: &'a Pickle,
    builder: Builder,
    /// The details for each list of frames.
    labels: HashMap<Ref, u32>,
    /// What was live before the recording began.
    earlier: Vec<Allocation>,
    /// The addresses that are accounted for.
    addresses: HashSet<u64>,
    block_lists: HashSet<Ref>,
    /// What PyTorch held at the end, and how much of that it took during the recording.
    reserved: i128,
    growth: i128,
    peak_growth: i128,
}

impl Reader<'_> {
    fn action(&self, entry: Ref) -> Result<&str, TraceError> {
        let action = self.pickle.get(entry, "action").and_then(|action| self.pickle.text(action));
        action.ok_or_else(|| TraceError::invalid("expected text").key("action"))
    }

    fn allocation(&self, entry: Ref) -> Result<Allocation, TraceError> {
        Ok(Allocation {
            address: whole(self.pickle, entry, "addr")?,
            bytes: whole(self.pickle, entry, "size")?,
            stream: whole(self.pickle, entry, "stream").unwrap_or(0),
            frames: self.pickle.get(entry, "frames"),
        })
    }

    /// The first pass. An address whose first event is a free was live before the recording.
    fn survey(&mut self, entry: Ref) -> Result<(), TraceError> {
        match self.action(entry)? {
            "alloc" | "free_completed" => {
                self.addresses.insert(whole(self.pickle, entry, "addr")?);
            }
            "free_requested" | "free" => {
                let allocation = self.allocation(entry)?;
                if self.addresses.insert(allocation.address) {
                    self.earlier.push(allocation);
                }
            }
            "segment_alloc" | "segment_map" => {
                self.growth += i128::from(whole(self.pickle, entry, "size")?);
                self.peak_growth = self.peak_growth.max(self.growth);
            }
            "segment_free" | "segment_unmap" => {
                self.growth -= i128::from(whole(self.pickle, entry, "size")?);
            }
            _ => {}
        }
        Ok(())
    }

    /// A block that is live at the end and has no event was live throughout.
    fn survey_segment(&mut self, segment: Ref) -> Result<(), TraceError> {
        let pickle = self.pickle;
        self.reserved += i128::from(whole(pickle, segment, "total_size")?);
        let mut address = whole(pickle, segment, "address")?;
        let stream = whole(pickle, segment, "stream").unwrap_or(0);
        let blocks = list(pickle, segment, "blocks")?;
        // Memo references could otherwise repeat a long list for a few bytes each time.
        let repeated = pickle.get(segment, "blocks").is_some_and(|id| !self.block_lists.insert(id));
        if repeated && !blocks.is_empty() {
            let cause = "another segment has the very same blocks";
            return Err(TraceError::new(TraceErrorKind::Inconsistent, cause).key("blocks"));
        }
        for (at, &block) in blocks.iter().enumerate() {
            let size =
                whole(pickle, block, "size").map_err(|e| within(format!("blocks[{at}]"), e))?;
            let state = pickle.get(block, "state").and_then(|state| pickle.text(state));
            address = whole(pickle, block, "address").unwrap_or(address);
            if state == Some("active_allocated") && self.addresses.insert(address) {
                let bytes = whole(pickle, block, "requested_size").unwrap_or(size);
                let frames = pickle.get(block, "frames");
                self.earlier.push(Allocation { address, bytes, stream, frames });
            }
            address = address.wrapping_add(size);
        }
        Ok(())
    }

    /// The second pass. Memory is dropped when the program asks; the wait is the manager's affair.
    fn play(&mut self, entry: Ref) -> Result<(), TraceError> {
        let id = || whole(self.pickle, entry, "addr").map(Id::Address);
        match self.action(entry)? {
            "alloc" => self.alloc(&self.allocation(entry)?),
            "free_requested" | "free" => self.builder.free(&id()?),
            "free_completed" if self.builder.is_live(&id()?) => self.builder.free(&id()?),
            "oom" => {
                self.builder.warn(None, "requests that ran out of memory in PyTorch are left out");
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn alloc(&mut self, allocation: &Allocation) -> Result<(), TraceError> {
        let Allocation { address, bytes, stream, frames } = *allocation;
        let details = match frames {
            None => 0,
            Some(frames) if self.labels.contains_key(&frames) => self.labels[&frames],
            Some(frames) => {
                let label = call_site(self.pickle, frames);
                let details = self.builder.details(Details { label, ..Details::default() })?;
                *self.labels.entry(frames).or_insert(details)
            }
        };
        self.builder.alloc(Id::Address(address), bytes, stream, details)
    }
}

/// The innermost Python frame outside PyTorch itself; failing that, the innermost Python frame;
/// failing that, the innermost.
fn call_site(pickle: &Pickle, frames: Ref) -> Option<String> {
    let text = |frame, key| pickle.get(frame, key).and_then(|text| pickle.text(text)).unwrap_or("");
    let rank = |&frame: &Ref| {
        let file = text(frame, "filename");
        let in_torch = || file.split(['/', '\\']).any(|folder| folder == "torch");
        let python = file.ends_with(".py") || file.starts_with('<');
        if python { u8::from(in_torch()) } else { 2 }
    };
    let frame = pickle.list(frames)?.iter().take(FRAMES).copied().min_by_key(rank)?;
    let file = text(frame, "filename");
    let file = file.rsplit_once("-packages/").map_or(file, |(_, inside)| inside);
    let line = whole(pickle, frame, "line").unwrap_or(0);
    Some(format!("{} ({file}:{line})", text(frame, "name")))
}

fn whole(pickle: &Pickle, object: Ref, key: &'static str) -> Result<u64, TraceError> {
    let wrong = |cause| TraceError::invalid(cause).key(key);
    let value = pickle.get(object, key).ok_or_else(|| wrong("the key is missing"))?;
    pickle.whole(value).ok_or_else(|| wrong("expected a whole number of up to 64 bits"))
}

/// A list, which is empty if the key is missing.
fn list<'a>(pickle: &'a Pickle, object: Ref, key: &'static str) -> Result<&'a [Ref], TraceError> {
    let Some(value) = pickle.get(object, key) else { return Ok(&[]) };
    pickle.list(value).ok_or_else(|| TraceError::invalid("expected a list").key(key))
}

/// Puts `path` in front of the error's key.
fn within(path: String, error: TraceError) -> TraceError {
    let key = error.key.as_ref().map_or(path.clone(), |key| format!("{path}.{key}"));
    error.key(key)
}
