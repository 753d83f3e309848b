//! Makes a [`Trace`] from a file's events: checks them, and makes ids and streams dense.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt;

use pagewell::MemoryKind;

use super::error::shown;
use super::{TraceError, TraceErrorKind, limits};
use crate::trace::{Details, Event, RecordedFailure, Trace};
use crate::warning::Warning;

const TOO_MANY_LABELS: &str = "(too many labels)";

/// What a file calls an allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Id {
    Number(u64),
    Address(u64),
    Text(Box<[u8]>),
}

impl Id {
    /// Reads a number in any spelling, or else a name.
    pub(super) fn parse(text: &[u8]) -> Result<Self, &'static str> {
        match super::number::whole(text) {
            Ok(number) => Ok(Self::Number(number)),
            Err(_) if text.len() > limits::ID_BYTES => Err("is longer than 256 bytes"),
            Err(_) => Ok(Self::Text(text.into())),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Address(address) => write!(f, "{address:#x}"),
            Self::Text(text) => f.write_str(&shown(text)),
        }
    }
}

#[derive(Clone, Copy)]
struct Live {
    slot: u32,
    stream: u16,
}

pub(super) struct Builder {
    trace: Trace,
    /// What the format calls its ids, for errors.
    id_key: &'static str,
    live: HashMap<Id, Live>,
    spare_slots: Vec<u32>,
    /// All but the default stream.
    streams: HashMap<u64, u16>,
    kinds: HashSet<MemoryKind>,
    details: HashMap<Details, u32>,
    label_bytes: usize,
}

impl Builder {
    pub(super) fn new(id_key: &'static str) -> Self {
        Self {
            trace: Trace::empty(),
            id_key,
            live: HashMap::new(),
            spare_slots: Vec::new(),
            streams: HashMap::new(),
            kinds: HashSet::from([MemoryKind::DEFAULT]),
            details: HashMap::new(),
            label_bytes: 0,
        }
    }

    /// `details` comes from [`Self::details`], or is zero.
    pub(super) fn alloc(
        &mut self,
        id: Id,
        bytes: u64,
        stream: u64,
        details: u32,
    ) -> Result<(), TraceError> {
        let stream = self.stream(stream)?;
        let slot = self.spare_slots.pop().unwrap_or(self.trace.slots);
        self.trace.slots = self.trace.slots.max(slot + 1);
        match self.live.entry(id) {
            Entry::Vacant(entry) => entry.insert(Live { slot, stream }),
            Entry::Occupied(entry) => {
                let cause = format!("{} is allocated again while it is still live", entry.key());
                return Err(self.inconsistent(cause));
            }
        };
        self.push(Event::Alloc { slot, bytes, stream, details })
    }

    pub(super) fn use_on(&mut self, id: &Id, stream: u64) -> Result<(), TraceError> {
        let live = *self.live.get(id).ok_or_else(|| self.not_live(id, "used"))?;
        let stream = self.stream(stream)?;
        self.push(Event::Use { slot: live.slot, stream })
    }

    pub(super) fn free(&mut self, id: &Id) -> Result<(), TraceError> {
        let live = self.live.remove(id).ok_or_else(|| self.not_live(id, "freed"))?;
        self.spare_slots.push(live.slot);
        self.push(Event::Free { slot: live.slot })
    }

    /// A free that is ordered on `stream`, which therefore uses the allocation.
    pub(super) fn free_on(&mut self, id: &Id, stream: u64) -> Result<(), TraceError> {
        let dense = self.stream(stream)?;
        if self.live.get(id).is_some_and(|live| live.stream != dense) {
            self.use_on(id, stream)?;
        }
        self.free(id)
    }

    pub(super) fn is_live(&self, id: &Id) -> bool {
        self.live.contains_key(id)
    }

    /// A request that the traced program was refused, with `room` bytes to serve it from.
    pub(super) fn failure(&mut self, bytes: u64, stream: u64, room: u64) -> Result<(), TraceError> {
        let (stream, events_before) = (self.stream(stream)?, self.trace.events.len());
        self.trace.recorded_failure = Some(RecordedFailure { bytes, room, stream, events_before });
        Ok(())
    }

    pub(super) fn push(&mut self, event: Event) -> Result<(), TraceError> {
        if self.trace.events.len() == limits::EVENTS {
            return Err(TraceError::limit("a trace may have at most 250 million events"));
        }
        self.trace.events.push(event);
        Ok(())
    }

    /// The number that stands for `details`.
    pub(super) fn details(&mut self, mut details: Details) -> Result<u32, TraceError> {
        if let Some(label) = &mut details.label {
            let end = label.len().min(limits::LABEL_BYTES);
            label.truncate((0..=end).rfind(|&end| label.is_char_boundary(end)).unwrap_or(0));
        }
        if details == self.trace.details[0] {
            return Ok(0);
        }
        if let Some(&known) = self.details.get(&details) {
            return Ok(known);
        }
        if details.label.as_ref().is_some_and(|label| label != TOO_MANY_LABELS) {
            if self.label_bytes > limits::ALL_LABEL_BYTES {
                self.warn(None, "the labels take over 32 MiB; further ones are merged into one");
                return self.details(Details { label: Some(TOO_MANY_LABELS.into()), ..details });
            }
            self.label_bytes +=
                size_of::<Details>() + details.label.as_ref().map_or(0, String::len);
        }
        self.kinds.insert(details.kind);
        self.check_pools().map_err(|error| error.key("kind"))?;
        let number = self.trace.details.len() as u32;
        // Store clones, because a truncated label still has its original capacity, and a clone does
        // not.
        self.trace.details.push(details.clone());
        self.details.insert(details.clone(), number);
        Ok(number)
    }

    /// Adds a warning, unless it has been given.
    pub(super) fn warn(&mut self, line: Option<u64>, cause: &str) {
        if !self.trace.warnings.iter().any(|warning| warning.cause == cause) {
            self.trace.warnings.push(Warning::new(line, cause));
        }
    }

    pub(super) fn finish(mut self) -> Trace {
        if self.trace.events.is_empty() {
            self.warn(None, "the trace has no events");
        }
        self.trace.events.shrink_to_fit();
        self.trace
    }

    fn stream(&mut self, number: u64) -> Result<u16, TraceError> {
        if number == 0 {
            return Ok(0);
        }
        let dense = *self.streams.entry(number).or_insert(self.trace.streams);
        if dense == self.trace.streams {
            self.trace.streams += 1;
            self.check_pools().map_err(|error| error.key("stream"))?;
        }
        Ok(dense)
    }

    fn check_pools(&self) -> Result<(), TraceError> {
        let (streams, kinds) = (usize::from(self.trace.streams), self.kinds.len());
        Err(TraceError::limit(if streams > limits::STREAMS {
            "a trace may have at most 4,096 streams"
        } else if kinds > limits::KINDS {
            "a trace may have at most 256 kinds of memory"
        } else if streams * kinds > limits::STREAMS_TIMES_KINDS {
            "a trace's streams times its kinds of memory may be at most 8,192"
        } else {
            return Ok(());
        }))
    }

    fn not_live(&self, id: &Id, verb: &str) -> TraceError {
        self.inconsistent(format!(
            "{id} is {verb} but is not live: it has no alloc, or was freed already"
        ))
    }

    fn inconsistent(&self, cause: String) -> TraceError {
        TraceError::new(TraceErrorKind::Inconsistent, cause).key(self.id_key)
    }
}
