//! Reads the log of RMM's logging resource adaptor.

use std::collections::HashMap;

use super::builder::{Builder, Id};
use super::names::Names;
use super::rows::{Column, Rows};
use super::{TraceError, number};
use crate::trace::Trace;

pub(super) const NAMES: Names<5> =
    Names { all: ["Action", "Pointer", "Size", "Stream", "Thread"], required: 3, aliases: &[] };

/// CUDA's handle for the legacy default stream. The handle zero means the same stream.
const LEGACY_STREAM: u64 = 1;
/// CUDA's handle for the calling thread's own stream.
const PER_THREAD_STREAM: u64 = 2;

#[derive(Clone, Copy)]
enum Action {
    Allocate,
    Free,
    Failure,
}

fn parse_action(text: &[u8]) -> Result<Action, &'static str> {
    const ACTIONS: [(&[u8], Action); 4] = [
        (b"allocate", Action::Allocate),
        (b"free", Action::Free),
        (b"deallocate", Action::Free),
        (b"allocate failure", Action::Failure),
    ];
    let known = ACTIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    known.map(|(_, action)| *action).ok_or("is not allocate, free, deallocate or allocate failure")
}

pub(super) fn read(rows: &mut Rows<'_>, columns: [Column; 5]) -> Result<Trace, TraceError> {
    let [action, pointer, size, stream, thread] = columns;
    let mut threads = HashMap::new();
    let mut builder = Builder::new(pointer.name);
    rows.for_each(|row| {
        let action = row.required(action, parse_action)?;
        let address = || row.required(pointer, number::hexadecimal).map(Id::Address);
        let stream = match row.optional(stream, number::hexadecimal)? {
            None | Some(LEGACY_STREAM) => 0,
            Some(PER_THREAD_STREAM) => {
                // Number each thread's stream down from `u64::MAX`. A real handle is an address,
                // and is never that high.
                let unused = u64::MAX - threads.len() as u64;
                let name = thread.at.map(|_| row.required(thread, Id::parse)).transpose()?;
                *threads.entry(name).or_insert(unused)
            }
            Some(handle) => handle,
        };
        match action {
            Action::Allocate => {
                let id = address()?;
                builder.alloc(id.clone(), row.required(size, number::size)?, stream, 0)?;
                // Requests for no bytes all get the null pointer, so their frees cannot be matched.
                if id == Id::Address(0) { builder.free(&id) } else { Ok(()) }
            }
            Action::Free => match address()? {
                Id::Address(0) => Ok(()),
                id => builder.free_on(&id, stream),
            },
            Action::Failure => {
                builder.warn(Some(row.line), "requests that failed in the log are left out");
                Ok(())
            }
        }
    })?;
    Ok(builder.finish())
}
