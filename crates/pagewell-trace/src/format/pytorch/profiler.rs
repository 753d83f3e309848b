//! Reads the `[memory]` events of a trace from PyTorch's profiler. They name no stream, and threads'
//! events may be in any order.

use std::collections::{BTreeSet, HashSet};

use pagewell::ByteSize;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::pick_device;
use super::recording::Recording;
use crate::format::builder::Id;
use crate::format::{TraceError, TraceErrorKind, limits};
use crate::trace::{Event, Trace};

/// The `Device Type` of the host's memory.
const CPU: u64 = 0;

/// An element of `traceEvents`. Other events may have anything under these keys.
#[derive(Deserialize)]
#[serde(expecting = "an event, which is an object")]
pub(in crate::format) struct Element {
    #[serde(default, deserialize_with = "kind_by_name")]
    name: Option<Kind>,
    #[serde(default)]
    ts: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
struct Arguments {
    #[serde(rename = "Device Type")]
    device_type: Value,
    #[serde(rename = "Device Id")]
    device: Value,
    #[serde(rename = "Addr")]
    address: Value,
    #[serde(rename = "Bytes")]
    bytes: Value,
    #[serde(rename = "Total Allocated")]
    allocated: Value,
    #[serde(rename = "Total Reserved")]
    reserved: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Memory,
    OutOfMemory,
}

/// Reads an event's name as bytes, because the profiler writes the names of kernels and functions
/// unchanged, and they may not be valid UTF-8.
fn kind_by_name<'de, D: Deserializer<'de>>(name: D) -> Result<Option<Kind>, D::Error> {
    struct Name;

    impl de::Visitor<'_> for Name {
        type Value = Option<Kind>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("the name of an event")
        }

        fn visit_bytes<E>(self, name: &[u8]) -> Result<Self::Value, E> {
            Ok(match name {
                b"[memory]" => Some(Kind::Memory),
                b"[OutOfMemory]" => Some(Kind::OutOfMemory),
                _ => None,
            })
        }
    }

    name.deserialize_bytes(Name)
}

/// A whole number, which a program that has rewritten the file may have given a decimal point.
fn integer<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let is_exact = |float: &f64| float.fract() == 0.0 && float.abs() < (1u64 << 53) as f64;
    let number = value.as_number()?;
    number
        .as_i128()
        .or(number.as_f64().filter(is_exact).map(|float| float as i128))?
        .try_into()
        .ok()
}

/// An allocation, a free or a refusal, with PyTorch's totals after it.
struct Change {
    time: f64,
    address: u64,
    /// Negative for a free.
    bytes: i64,
    /// Both are zero if the file lacks them.
    allocated: u64,
    reserved: u64,
    device: u16,
    kind: Kind,
}

/// The memory events of a file, as they are read.
#[derive(Default)]
pub(in crate::format) struct Profile {
    changes: Vec<Change>,
    elements: u64,
    has_host_memory: bool,
}

impl Profile {
    pub(in crate::format) fn add(&mut self, element: Element) -> Result<(), TraceError> {
        let (at, arguments) = (self.elements, element.args.unwrap_or_default());
        self.elements += 1;
        let Some(kind) = element.name else { return Ok(()) };
        let wrong = |key: &str, value: &Value| {
            let cause = match value {
                Value::Null => "the key is missing",
                _ => "the value is not a number, or is a fraction or out of range",
            };
            TraceError::invalid(cause).key(format!("traceEvents[{at}].{key}"))
        };
        let whole = |key, value: &Value| integer::<u64>(value).ok_or_else(|| wrong(key, value));
        let optional = |key, value: &Value| if value.is_null() { Ok(0) } else { whole(key, value) };
        let Arguments { device_type, device, address, bytes, allocated, reserved } = &arguments;
        if whole("args.Device Type", device_type)? == CPU {
            self.has_host_memory = true;
            return Ok(());
        }
        if self.changes.len() == limits::PROFILER_EVENTS {
            return Err(TraceError::limit(
                "a profiler trace may have at most 64 million memory events",
            ));
        }
        self.changes.push(Change {
            time: element.ts.as_f64().ok_or_else(|| wrong("ts", &element.ts))?,
            address: if kind == Kind::Memory { whole("args.Addr", address)? } else { 0 },
            bytes: integer(bytes).ok_or_else(|| wrong("args.Bytes", bytes))?,
            allocated: optional("args.Total Allocated", allocated)?,
            reserved: optional("args.Total Reserved", reserved)?,
            device: integer(device).ok_or_else(|| wrong("args.Device Id", device))?,
            kind,
        });
        Ok(())
    }

    pub(in crate::format) fn into_trace(self, device: Option<u32>) -> Result<Trace, TraceError> {
        let Self { mut changes, has_host_memory, .. } = self;
        if changes.is_empty() {
            let cause = match has_host_memory {
                true => "this profiler trace has `[memory]` events only for the CPU",
                false => {
                    "this profiler trace has no `[memory]` events; record it with profile_memory=True"
                }
            };
            return Err(TraceError::new(TraceErrorKind::UnknownFormat, cause));
        }
        let mut devices = BTreeSet::new();
        devices.extend(changes.iter().map(|change| u64::from(change.device)));
        let device = pick_device(&devices, &devices, device)?;
        changes.retain(|change| u64::from(change.device) == device);
        changes.sort_by(|a, b| a.time.total_cmp(&b.time));

        let mut recording = Recording::new("Addr");
        alloc_earlier(&mut recording, &changes)?;
        let mut reserved = 0;
        for change in &changes {
            recording.driver_calls += u64::from(change.reserved != reserved);
            if change.reserved < std::mem::replace(&mut reserved, change.reserved) {
                recording.builder.push(Event::Trim)?;
            }
            play(&mut recording, change)?;
        }
        // The totals are those after each event, and the first request may have made PyTorch
        // reserve more. So subtract that request to estimate what was held at the start.
        let at_start =
            changes[0].reserved.saturating_sub(changes[0].growth().max(0).unsigned_abs());
        let peak = changes.iter().map(|change| change.reserved).max();
        Ok(recording.finish(peak.map(|peak| (at_start, peak))))
    }
}

impl Change {
    /// What it adds to the live bytes.
    fn growth(&self) -> i64 {
        if self.kind == Kind::Memory { self.bytes } else { 0 }
    }
}

/// Allocates the memory that was live before the recording. The size of an allocation is known if
/// the recording frees it. Of the others, only the total size is known.
fn alloc_earlier(recording: &mut Recording, changes: &[Change]) -> Result<(), TraceError> {
    let mut addresses = HashSet::new();
    let firsts = changes.iter().filter(|it| it.growth() != 0 && addresses.insert(it.address));
    let freed: Vec<&Change> = firsts.filter(|change| change.bytes < 0).collect();
    let mut live = i128::from(changes[0].allocated) - i128::from(changes[0].growth());
    let kept = live + freed.iter().map(|change| i128::from(change.bytes)).sum::<i128>();
    if let Ok(kept @ 1..) = u64::try_from(kept) {
        recording.alloc_unplaced(kept)?;
        let cause = "was live before the recording and stays so; it is replayed as one allocation";
        recording.builder.warn(None, &format!("{} {cause}", ByteSize(kept)));
    }
    freed.iter().try_for_each(|it| recording.alloc(it.address, it.bytes.unsigned_abs(), 0, 0))?;

    // The profiler misses the events of threads that it does not follow, but PyTorch's totals
    // include them. Comparing the two peaks shows whether events are missing.
    let (mut counted, mut stated) = (0, 0);
    for change in changes {
        live += i128::from(change.growth());
        (counted, stated) = (live.max(counted), i128::from(change.allocated).max(stated));
    }
    if stated > 0 && 100 * (counted - stated).abs() > stated {
        recording
            .forbid_comparison("the events do not add up to PyTorch's totals, so some are missing");
    }
    Ok(())
}

fn play(recording: &mut Recording, change: &Change) -> Result<(), TraceError> {
    let (id, bytes) = (Id::Address(change.address), change.bytes.unsigned_abs());
    if change.kind == Kind::OutOfMemory {
        return recording.failure(bytes, 0, Some(change.reserved).filter(|&held| held > 0), 0);
    }
    let (builder, is_free) = (&mut recording.builder, change.bytes < 0);
    if bytes == 0 {
        return Ok(());
    }
    let is_live = builder.is_live(&id);
    if is_live != is_free {
        builder.warn(None, "the profiler missed some events: an address that is allocated again is freed first, and a second free is left out");
    }
    if is_live {
        builder.free(&id)?;
    }
    if is_free { Ok(()) } else { recording.alloc(change.address, bytes, 0, 0) }
}
