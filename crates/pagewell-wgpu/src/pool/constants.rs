//! The ring that small per-dispatch constants come from.
//!
//! The ring is one uniform buffer, cut into chunks. An encoder takes chunks as it needs them, fills
//! them on the host, and writes them through the queue when it is finished. A chunk is free again
//! as soon as its encoder is submitted, because the queue orders the next write after that submit.
//!
//! A full ring is replaced by one of twice the size. So a workload soon has all its constants in
//! one buffer, and with dynamic offsets its bind groups do not depend on where they lie.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use pagewell::{Error, Lifetime, Request};
use wgpu::BufferUsages;

use crate::aliases::{WgpuHandle, WgpuMemory};
use crate::binding::WgpuBinding;
use crate::lock::lock;
use crate::storage::device::WgpuStorage;
use crate::storage::kinds::kind;

/// The size of a chunk. Every device can bind this many bytes as one uniform.
const CHUNK: u64 = 16 << 10;
const FIRST_RING: u64 = 4 * CHUNK;
const LARGEST_RING: u64 = 1024 * CHUNK;
/// A uniform struct may be padded to this multiple, and its binding must cover the padding.
const STRUCT_ALIGNMENT: usize = 16;

#[derive(Debug)]
struct Ring {
    _handle: WgpuHandle,
    place: WgpuBinding,
    /// The starts of the free chunks. The lowest goes first, so a step that repeats gets the same.
    free: Mutex<BinaryHeap<Reverse<u64>>>,
}

#[derive(Debug)]
struct Chunk {
    ring: Arc<Ring>,
    start: u64,
    bytes: Vec<u8>,
    is_written: bool,
}

impl Chunk {
    fn take(ring: Arc<Ring>) -> Option<Self> {
        let Reverse(start) = lock(&ring.free).pop()?;
        Some(Self { ring, start, bytes: Vec::new(), is_written: false })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        lock(&self.ring.free).push(Reverse(self.start));
    }
}

/// A pool's present ring. An older one lives until its last chunk is dropped.
#[derive(Debug, Default)]
pub(super) struct Rings(Mutex<Option<Arc<Ring>>>);

impl Rings {
    fn take(&self, memory: &WgpuMemory) -> Result<Chunk, Error> {
        loop {
            let ring = lock(&self.0).clone();
            if let Some(chunk) = ring.clone().and_then(Chunk::take) {
                return Ok(chunk);
            }
            let twice = |ring: &Arc<Ring>| (2 * ring.place.size()).min(LARGEST_RING);
            let size = ring.as_ref().map_or(FIRST_RING, twice);
            let request = Request::new(size)
                .kind(kind(BufferUsages::UNIFORM | BufferUsages::COPY_DST))
                .lifetime(Lifetime::Persistent)
                .label("constants");
            let _handle = memory.reserve_with(request)?;
            _handle.export();
            let place = WgpuBinding::new(&_handle.bind());
            let free = Mutex::new((0..size).step_by(CHUNK as usize).map(Reverse).collect());
            let mut other = Some(Arc::new(Ring { _handle, place, free }));
            // If another thread has put in a ring meanwhile, that one stays: bind groups use it.
            let mut present = lock(&self.0);
            if present.as_ref().map(Arc::as_ptr) == ring.as_ref().map(Arc::as_ptr) {
                std::mem::swap(&mut *present, &mut other);
            }
        }
    }

    pub(super) fn forget(&self) {
        let _ring = lock(&self.0).take();
    }
}

/// The constants of one encoder.
#[derive(Debug, Default)]
pub(super) struct Constants {
    chunks: Vec<Chunk>,
    /// Where each value lies, so that equal values are stored once.
    places: HashMap<Box<[u8]>, (usize, u64)>,
}

/// Where a value lies.
pub(super) struct Stored<'a> {
    pub(super) ring: &'a WgpuBinding,
    /// The offset from the start of the ring.
    pub(super) offset: u64,
    pub(super) size: u64,
}

impl Constants {
    /// Stores `value`, unless this encoder has it already.
    pub(super) fn store(
        &mut self,
        rings: &Rings,
        memory: &WgpuMemory,
        value: &[u8],
    ) -> Result<Stored<'_>, Error> {
        let size = value.len().max(1).next_multiple_of(STRUCT_ALIGNMENT);
        let (at, offset) = match self.places.get(value) {
            Some(&place) => place,
            None => self.append(rings, memory, value, size)?,
        };
        Ok(Stored { ring: &self.chunks[at].ring.place, offset, size: size as u64 })
    }

    fn append(
        &mut self,
        rings: &Rings,
        memory: &WgpuMemory,
        value: &[u8],
        size: usize,
    ) -> Result<(usize, u64), Error> {
        if size as u64 > CHUNK {
            return Err(Error::InvalidCommand(format!(
                "{} bytes of constants are more than the {CHUNK} that one binding may have; put them in a buffer",
                value.len()
            )));
        }
        let alignment = memory.storage().device_limits().min_uniform_buffer_offset_alignment;
        let next = |chunk: &Chunk| chunk.bytes.len().next_multiple_of(alignment as usize);
        if self.chunks.last().is_none_or(|chunk| (next(chunk) + size) as u64 > CHUNK) {
            self.chunks.push(rings.take(memory)?);
        }
        let at = self.chunks.len() - 1;
        let chunk = &mut self.chunks[at];
        let start = next(chunk);
        chunk.bytes.resize(start + size, 0);
        chunk.bytes[start..][..value.len()].copy_from_slice(value);
        chunk.is_written = false;
        let place = (at, chunk.start + start as u64);
        self.places.insert(value.into(), place);
        Ok(place)
    }

    /// Writes the chunks that have changed.
    pub(super) fn write(&mut self, storage: &WgpuStorage) -> Result<(), Error> {
        for chunk in self.chunks.iter_mut().filter(|chunk| !chunk.is_written) {
            let place = &chunk.ring.place;
            storage.write_buffer(place.buffer(), place.offset() + chunk.start, &chunk.bytes)?;
            chunk.is_written = true;
        }
        Ok(())
    }
}
