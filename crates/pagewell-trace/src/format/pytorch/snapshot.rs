//! Reads a PyTorch memory snapshot: `segments` is the final state, and `device_traces` has the
//! events that led to it, for each device.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::pick_device;
use super::recording::Recording;
use crate::format::builder::Id;
use crate::format::pickle::{Pickle, Ref};
use crate::format::source::Source;
use crate::format::{TraceError, TraceErrorKind};
use crate::trace::{Details, Event, Trace};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "action", "addr", "size", "stream", "frames", "filename", "line", "name", "segments",
    "device_traces", "device", "address", "total_size", "blocks", "requested_size", "state",
    "segment_pool_id", "pool_id", "device_free", "external_annotations",
];

/// How far up a stack a call site is looked for.
const FRAMES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Alloc,
    /// The program dropped an allocation.
    Free,
    /// The device finished with it too.
    FreeCompleted,
    Reserve,
    Release,
    OutOfMemory,
    /// A snapshot was taken, a note was made, or whatever else changes nothing.
    Marker,
}

fn action(pickle: &Pickle, entry: Ref) -> Result<Action, TraceError> {
    let name = pickle.get(entry, "action").and_then(|action| pickle.text(action));
    Ok(match name.ok_or_else(|| TraceError::invalid("expected text").key("action"))? {
        "alloc" => Action::Alloc,
        "free_requested" | "free" => Action::Free,
        "free_completed" => Action::FreeCompleted,
        "segment_alloc" | "segment_map" => Action::Reserve,
        "segment_free" | "segment_unmap" => Action::Release,
        "oom" => Action::OutOfMemory,
        _ => Action::Marker,
    })
}

struct Allocation {
    address: u64,
    bytes: u64,
    stream: u64,
    frames: Option<Ref>,
}

pub(in crate::format) fn read(
    source: Source<'_>,
    device: Option<u32>,
) -> Result<Trace, TraceError> {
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
    let device = device_to_read(pickle, segments, &histories, device)?;
    let history = usize::try_from(device).ok().and_then(|at| histories.get(at));
    let history = history.copied().unwrap_or_default();
    let in_history = |at, error| within(format!("device_traces[{device}][{at}]"), error);

    let mut reader = Reader {
        pickle,
        recording: Recording::new("addr"),
        labels: HashMap::new(),
        earlier: Vec::new(),
        addresses: HashSet::new(),
        block_lists: HashSet::new(),
        has_requested_frees: history.iter().any(|&entry| action(pickle, entry) == Ok(Action::Free)),
        has_private_pools: false,
        has_segments: pickle.get(root, "segments").is_some(),
        reserved: 0,
        peak_reserved: 0,
        is_releasing: false,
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
    let at_start = reader.reserved;
    reader.peak_reserved = at_start;
    for (at, &entry) in history.iter().enumerate() {
        reader.play(entry).map_err(|error| in_history(at, error))?;
    }

    let mut recording = reader.recording;
    if entries_in(pickle, history) <= 1 {
        recording.forbid_comparison("the snapshot has no history, or one entry, so only its final state is known (call torch.cuda.memory._record_memory_history() before the run)");
    }
    if is_from_pagewell(pickle, root) {
        recording.skip_comparison();
    } else if reader.has_private_pools {
        recording.forbid_comparison(
            "PyTorch kept the pools of CUDA graphs or of a MemPool apart, and the replay does not",
        );
    }
    let bytes = |figure| u64::try_from(figure).ok();
    Ok(recording.finish(bytes(at_start).zip(bytes(reader.peak_reserved))))
}

/// Whether the program ran on pagewell, whose adapter adds an annotation with its name.
fn is_from_pagewell(pickle: &Pickle, root: Ref) -> bool {
    let name = |&note: &Ref| pickle.text(pickle.get(note, "name")?);
    let notes = list(pickle, root, "external_annotations").unwrap_or_default();
    notes.last().and_then(name) == Some("pagewell")
}

fn device_of(pickle: &Pickle, segment: Ref) -> u64 {
    whole(pickle, segment, "device").unwrap_or(0)
}

/// Counts, up to two, the entries of a history that are not markers.
fn entries_in(pickle: &Pickle, history: &[Ref]) -> usize {
    history.iter().filter(|&&entry| action(pickle, entry) != Ok(Action::Marker)).take(2).count()
}

fn device_to_read(
    pickle: &Pickle,
    segments: &[Ref],
    histories: &[&[Ref]],
    asked: Option<u32>,
) -> Result<u64, TraceError> {
    // Cache the answer for each list, because memo references could give many devices the same long
    // list.
    let mut searched = HashMap::new();
    let mut is_active = |history: &[Ref]| {
        *searched.entry(history.as_ptr()).or_insert_with(|| entries_in(pickle, history) > 0)
    };
    let active: BTreeSet<u64> =
        (0..).zip(histories).filter(|(_, history)| is_active(history)).map(|(at, _)| at).collect();
    let mut present = active.clone();
    present.extend(segments.iter().map(|&segment| device_of(pickle, segment)));
    pick_device(&present, &active, asked)
}

struct Reader<'a> {
    pickle: &'a Pickle,
    recording: Recording,
    /// The details for each list of frames.
    labels: HashMap<Ref, u32>,
    /// What was live before the recording began.
    earlier: Vec<Allocation>,
    /// The addresses that are accounted for.
    addresses: HashSet<u64>,
    block_lists: HashSet<Ref>,
    /// False if the recording was told to skip `free_requested`.
    has_requested_frees: bool,
    has_private_pools: bool,
    has_segments: bool,
    /// The bytes that PyTorch has reserved. The first pass works back from the final state to the
    /// start of the recording, and the second pass goes forward from there.
    reserved: i128,
    peak_reserved: i128,
    /// The last entry was a release.
    is_releasing: bool,
}

impl Reader<'_> {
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
        self.note_pool(entry, "pool_id");
        match action(self.pickle, entry)? {
            Action::FreeCompleted if !self.has_requested_frees => self.survey_free(entry)?,
            Action::Free => self.survey_free(entry)?,
            Action::Alloc | Action::FreeCompleted => {
                self.addresses.insert(whole(self.pickle, entry, "addr")?);
            }
            Action::Reserve => self.reserved -= self.size(entry)?,
            Action::Release => self.reserved += self.size(entry)?,
            Action::OutOfMemory | Action::Marker => {}
        }
        Ok(())
    }

    fn survey_free(&mut self, entry: Ref) -> Result<(), TraceError> {
        if self.addresses.insert(whole(self.pickle, entry, "addr")?) {
            self.earlier.push(self.allocation(entry)?);
        }
        Ok(())
    }

    fn size(&self, entry: Ref) -> Result<i128, TraceError> {
        whole(self.pickle, entry, "size").map(i128::from)
    }

    /// A pool is named by two numbers, and the ordinary one by two zeros.
    fn note_pool(&mut self, object: Ref, key: &'static str) {
        let mut numbers = list(self.pickle, object, key).unwrap_or_default().iter().take(2);
        self.has_private_pools |= numbers.any(|&number| self.pickle.whole(number) > Some(0));
    }

    /// A block that is live at the end and has no event was live throughout.
    fn survey_segment(&mut self, segment: Ref) -> Result<(), TraceError> {
        let pickle = self.pickle;
        self.note_pool(segment, "segment_pool_id");
        self.reserved += i128::from(whole(pickle, segment, "total_size")?);
        let mut address = whole(pickle, segment, "address")?;
        let stream = whole(pickle, segment, "stream").unwrap_or(0);
        let blocks = list(pickle, segment, "blocks")?;
        // Refuse a list of blocks that two segments share. With memo references, a file could
        // repeat a long list for a few bytes each time.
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

    /// The second pass. An allocation is freed when the program asked for that, and not when
    /// PyTorch completed the free, because the replaying manager does its own waiting for the
    /// device.
    fn play(&mut self, entry: Ref) -> Result<(), TraceError> {
        let id = || whole(self.pickle, entry, "addr").map(Id::Address);
        let action = action(self.pickle, entry)?;
        self.recording.driver_calls +=
            u64::from(matches!(action, Action::Reserve | Action::Release));
        let builder = &mut self.recording.builder;
        // The entries do not say whether PyTorch emptied its cache or only made room for one request,
        // so every run of releases counts as a trim.
        let was_releasing = std::mem::replace(&mut self.is_releasing, action == Action::Release);
        if self.is_releasing && !was_releasing {
            builder.push(Event::Trim)?;
        }
        match action {
            Action::Alloc => self.alloc(&self.allocation(entry)?)?,
            Action::Free => builder.free(&id()?)?,
            Action::FreeCompleted if builder.is_live(&id()?) => builder.free(&id()?)?,
            Action::Reserve => self.reserved += self.size(entry)?,
            Action::Release => self.reserved -= self.size(entry)?,
            Action::OutOfMemory => {
                let figure = |key| whole(self.pickle, entry, key).unwrap_or(0);
                // A file with no segments does not say what PyTorch held.
                let held = u64::try_from(self.reserved).ok().filter(|_| self.has_segments);
                self.recording.failure(
                    figure("size"),
                    figure("stream"),
                    held,
                    figure("device_free"),
                )?;
            }
            Action::FreeCompleted | Action::Marker => {}
        }
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        Ok(())
    }

    fn alloc(&mut self, allocation: &Allocation) -> Result<(), TraceError> {
        let Allocation { address, bytes, stream, frames } = *allocation;
        let details = match frames {
            None => 0,
            Some(frames) if self.labels.contains_key(&frames) => self.labels[&frames],
            Some(frames) => {
                let label = call_site(self.pickle, frames);
                let details =
                    self.recording.builder.details(Details { label, ..Details::default() })?;
                *self.labels.entry(frames).or_insert(details)
            }
        };
        self.recording.alloc(address, bytes, stream, details)
    }
}

/// Picks the frame that labels an allocation: the innermost Python frame outside PyTorch itself, or
/// else the innermost Python frame, or else the innermost frame of any kind.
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
