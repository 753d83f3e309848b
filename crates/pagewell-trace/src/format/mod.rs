//! Trace files.

use std::collections::HashMap;
use std::io::Read;

use crate::trace::{Details, Event, Trace};

/// Why a file is not a trace.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TraceError(String);

impl Trace {
    /// Reads a trace, plain or gzip.
    pub fn read(mut input: impl Read) -> Result<Self, TraceError> {
        let fail = |error: std::io::Error| TraceError(error.to_string());
        let (mut bytes, mut text) = (Vec::new(), String::new());
        input.read_to_end(&mut bytes).map_err(fail)?;
        match bytes[..] {
            [0x1f, 0x8b, ..] => {
                flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_string(&mut text)
            }
            _ => (&bytes[..]).read_to_string(&mut text),
        }
        .map_err(fail)?;
        let mut trace =
            Self { events: Vec::new(), details: vec![Details::default()], slots: 0, streams: 1 };
        let (mut live, mut spare) = (HashMap::new(), Vec::new());
        for (at, line) in text.lines().enumerate().skip(1) {
            let mut event = || {
                let [op, id, bytes, stream] = line.split(',').collect::<Vec<_>>()[..] else {
                    return None;
                };
                let stream = stream.parse::<u16>().unwrap_or(0);
                trace.streams = trace.streams.max(stream.checked_add(1)?);
                Some(match op {
                    "alloc" => {
                        let slot = spare.pop().unwrap_or(trace.slots);
                        trace.slots = trace.slots.max(slot + 1);
                        live.insert(id, slot);
                        Event::Alloc { slot, bytes: bytes.parse().ok()?, stream, details: 0 }
                    }
                    "use" => Event::Use { slot: *live.get(id)?, stream },
                    "free" => {
                        Event::Free { slot: live.remove(id).inspect(|&slot| spare.push(slot))? }
                    }
                    "step" => Event::Step,
                    "trim" => Event::Trim,
                    _ => return None,
                })
            };
            let event =
                event().ok_or_else(|| TraceError(format!("line {}: not a valid row", at + 1)))?;
            trace.events.push(event);
        }
        Ok(trace)
    }
}
