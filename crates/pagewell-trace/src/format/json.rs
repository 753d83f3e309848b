//! Reads JSON as a stream. The file is a profiler's trace if it is a list of events, or an object
//! with the key `traceEvents`, which may come after any other keys. Otherwise it is a pagewell
//! snapshot.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use pagewell::snapshot::Snapshot;
use serde::de::value::MapAccessDeserializer;
use serde::de::{
    DeserializeSeed, Error, IgnoredAny, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};
use serde::{Deserialize, Deserializer};
use serde_json::error::Category;

use super::pytorch::profiler::Profile;
use super::source::Source;
use super::{Contents, TraceError, TraceErrorKind, limits};

const SNAPSHOT_LIMIT: &str =
    "JSON may have at most 1 GiB, apart from the events of a profiler trace";
const EVENT_LIMIT: &str = "an event of a profiler trace may have at most 16 MiB";

/// Whether a file with these first bytes is JSON, rather than a table whose title is in brackets.
pub(super) fn is_json(start: &[u8]) -> bool {
    match start.trim_ascii_start() {
        [b'{', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'"' | b'}', ..]),
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [b'{', ..]),
        _ => false,
    }
}

pub(super) fn read(text: Source<'_>, device: Option<u32>) -> Result<Contents, TraceError> {
    let allowance = Cell::new((limits::JSON_BYTES, SNAPSHOT_LIMIT));
    let input = BufReader::with_capacity(64 << 10, Limited { text, allowance: &allowance });
    let mut json = serde_json::Deserializer::from_reader(input);
    let mut events = Events { allowance: &allowance, profile: None, error: None };
    let snapshot = json.deserialize_any(Root(&mut events)).and_then(|it| json.end().map(|()| it));
    match (snapshot, events.profile) {
        (Ok(Some(snapshot)), _) => Ok(Contents::Snapshot(Box::new(snapshot))),
        (Ok(None), profile) => profile.unwrap_or_default().into_trace(device).map(Contents::Trace),
        (Err(error), profile) => Err(match events.error {
            Some(cause) => cause.at(error.line() as u64),
            None => explain(error, profile.is_some()),
        }),
    }
}

fn explain(error: serde_json::Error, is_profile: bool) -> TraceError {
    let kind = match error.classify() {
        Category::Io => return io::Error::from(error).into(),
        Category::Eof => TraceErrorKind::Damaged,
        Category::Syntax | Category::Data => TraceErrorKind::Invalid,
    };
    let what = match (is_profile, kind) {
        (true, TraceErrorKind::Damaged) => "this profiler trace is cut off",
        (true, _) => "this profiler trace is not valid",
        (false, _) => "this JSON is not a pagewell snapshot, nor a profiler trace",
    };
    let cause = error.to_string();
    let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
    if cause == "invalid unicode code point" {
        return TraceError::invalid_text().at(error.line() as u64);
    }
    let cause: String = cause.chars().take(200).collect();
    TraceError::new(kind, format_args!("{what}: {cause}")).at(error.line() as u64)
}

/// The bytes that may still be read, and the error message for when they run out.
type Allowance = Cell<(u64, &'static str)>;

/// A reader that fails once its allowance is spent, which bounds the parser's memory.
struct Limited<'a> {
    text: Source<'a>,
    allowance: &'a Allowance,
}

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (len, (left, limit)) = (self.text.read(buffer)?, self.allowance.get());
        let left = left.checked_sub(len as u64);
        self.allowance
            .set((left.ok_or_else(|| io::Error::other(TraceError::limit(limit)))?, limit));
        Ok(len)
    }
}

/// Reads lists of events into a profile.
struct Events<'a> {
    allowance: &'a Allowance,
    /// `Some` once a list of events has begun.
    profile: Option<Profile>,
    /// Why the profile refused an event.
    error: Option<TraceError>,
}

impl<'de> DeserializeSeed<'de> for &mut Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, list: D) -> Result<(), D::Error> {
        self.profile.get_or_insert_default();
        list.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for &mut Events<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (profile, outside) = (self.profile.get_or_insert_default(), self.allowance.get());
        loop {
            self.allowance.set((limits::PROFILER_EVENT_BYTES, EVENT_LIMIT));
            let Some(element) = list.next_element()? else { break };
            if let Err(error) = profile.add(element) {
                return Err(A::Error::custom(self.error.insert(error)));
            }
        }
        self.allowance.set(outside);
        Ok(())
    }
}

/// Reads the outermost value, and returns it if it is a snapshot.
struct Root<'a, 'b>(&'a mut Events<'b>);

impl<'de> Visitor<'de> for Root<'_, '_> {
    type Value = Option<Snapshot>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        self.0.visit_seq(list).map(|()| None)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        let mut before = BeforeEvents { map, at_events: false };
        let snapshot = Snapshot::deserialize(MapAccessDeserializer::new(&mut before));
        if !before.at_events {
            return snapshot.map(Some);
        }
        before.map.next_value_seed(self.0)?;
        while before.map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
        Ok(None)
    }
}

/// The entries of an object, up to the key `traceEvents`.
struct BeforeEvents<A> {
    map: A,
    at_events: bool,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for BeforeEvents<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let key = self.map.next_key::<String>()?;
        self.at_events = key.as_deref() == Some("traceEvents");
        key.filter(|_| !self.at_events)
            .map(|key| seed.deserialize(key.into_deserializer()))
            .transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}
