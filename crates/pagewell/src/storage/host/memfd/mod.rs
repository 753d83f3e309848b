//! Mapped host memory on Linux. Frames are parts of one anonymous file, of which a forked child gets a
//! copy. A frame that is shared with another process has a file to itself.

mod fork;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::{format, io, ptr};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub(crate) use self::fork::install_fork_hooks;
use self::fork::{PrivateFile, READ_WRITE};
use crate::storage::StorageError;
#[cfg(feature = "share")]
use crate::storage::{FOREIGN_TOKEN, PageToken};

/// Addresses with no memory behind them.
const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

#[allow(clippy::useless_conversion, reason = "the types are narrower on 32-bit systems")]
pub(super) fn physical_memory() -> Option<u64> {
    let system = rustix::system::sysinfo();
    u64::from(system.totalram).checked_mul(system.mem_unit.into())
}

pub(super) fn system_page() -> Option<u64> {
    rustix::param::page_size().try_into().ok()
}

fn failure(call: &str, error: io::Error) -> StorageError {
    match error.kind() {
        io::ErrorKind::OutOfMemory => StorageError::OutOfMemory,
        _ => StorageError::Failed(format!("{call}: {error}")),
    }
}

#[derive(Debug)]
pub(super) struct Frame {
    size: u64,
    place: Place,
}

#[derive(Debug)]
#[cfg_attr(not(feature = "share"), expect(dead_code))]
enum Place {
    /// At this position in the storage's one file.
    Private(u64),
    Shareable(File),
    /// It is another process's.
    Imported(File),
}

#[cfg(feature = "share")]
impl Frame {
    pub(super) fn shareable(size: u64) -> Result<Self, StorageError> {
        let file = fork::anonymous_file().and_then(|file| file.set_len(size).map(|()| file));
        Ok(Self {
            size,
            place: Place::Shareable(file.map_err(|error| failure("memfd_create", error))?),
        })
    }

    pub(super) fn export(&self) -> Result<PageToken, StorageError> {
        let Place::Shareable(file) = &self.place else {
            return Err(StorageError::Unsupported(
                "sharing host memory that was not reserved as shareable",
            ));
        };
        Ok(PageToken::new(
            [],
            Some(file.try_clone().map_err(|error| failure("dup", error))?.into()),
        ))
    }

    pub(super) fn import(token: PageToken, size: u64) -> Result<Self, StorageError> {
        let file = token.descriptor.filter(|_| token.bytes.is_empty()).ok_or(FOREIGN_TOKEN)?;
        Ok(Self { size, place: Place::Imported(file.into()) })
    }
}

/// Addresses that this process owns until the drop.
#[derive(Debug)]
pub(super) struct Range {
    start: u64,
    size: u64,
}

impl Range {
    pub(super) fn new(size: u64) -> Result<Self, StorageError> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), size as usize, ProtFlags::empty(), RESERVED) };
        // Linux refuses a range that is too long with `ENOMEM`, and valgrind with `EINVAL`.
        let start = start.map_err(|_| StorageError::OutOfMemory)?;
        Ok(Self { start: start.expose_provenance() as u64, size })
    }

    pub(super) fn base(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start as usize)
    }

    /// Maps part of a file over the `size` bytes at `offset`. With `None`, the addresses go back to
    /// being only reserved.
    fn back(&self, offset: u64, size: u64, file: Option<(&File, u64)>) -> Result<(), StorageError> {
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            return Err(StorageError::Failed("the mapping does not lie within its range".into()));
        }
        let (at, size) = (self.base().wrapping_add(offset as usize).cast(), size as usize);
        // SAFETY: the addresses lie within this range, to which no reference points.
        let mapped = unsafe {
            match file {
                Some((file, position)) => {
                    mmap(at, size, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, position)
                }
                None => mmap_anonymous(at, size, ProtFlags::empty(), RESERVED | MapFlags::FIXED),
            }
        };
        mapped.map(drop).map_err(|error| failure("mmap", error.into()))
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        fork::forget_mappings(self.start..self.start + self.size);
        // SAFETY: the range came from `mmap`, and its last user is gone.
        let _ = unsafe { munmap(self.base().cast(), self.size as usize) };
    }
}

/// The file, and where frames are mapped.
#[derive(Debug)]
pub(super) struct Frames {
    file: Option<PrivateFile>,
    /// The file is sparse and only grows: a released frame is a hole in it.
    file_size: u64,
    /// The size of each mapping, by its address.
    mapped: BTreeMap<u64, u64>,
}

impl Frames {
    pub(super) fn new() -> Self {
        Self { file: None, file_size: 0, mapped: BTreeMap::new() }
    }

    pub(super) fn create(&mut self, size: u64) -> Result<Frame, StorageError> {
        let file = match &mut self.file {
            Some(file) => file,
            vacant => {
                vacant.insert(PrivateFile::new().map_err(|error| failure("memfd_create", error))?)
            }
        };
        let position = self.file_size;
        let end = position.checked_add(size).filter(|&end| i64::try_from(end).is_ok());
        file.get()?
            .set_len(end.ok_or(StorageError::OutOfMemory)?)
            .map_err(|error| failure("ftruncate", error))?;
        self.file_size += size;
        Ok(Frame { size, place: Place::Private(position) })
    }

    /// Returns the bytes that went back to the system.
    pub(super) fn release(&mut self, frame: &Frame) -> u64 {
        if let (Place::Private(position), Some(Ok(file))) =
            (&frame.place, self.file.as_ref().map(PrivateFile::get))
        {
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, mode, *position, frame.size);
        }
        if matches!(frame.place, Place::Imported(_)) { 0 } else { frame.size }
    }

    /// Forgets a range's mappings. Returns the bytes that went back to the system, which is always
    /// zero.
    pub(super) fn forget(&mut self, range: &Range) -> u64 {
        self.mapped.retain(|at, _| !(range.start..range.start + range.size).contains(at));
        0
    }

    /// Whether every byte of `offset..end` in `range` is mapped.
    pub(super) fn backs(&self, range: &Range, offset: u64, end: u64) -> bool {
        if end > range.size {
            return false;
        }
        let mut at = range.start + offset;
        while at < range.start + end {
            match self.mapped.range(..=at).next_back() {
                Some((start, size)) if start + size > at => at = start + size,
                _ => return false,
            }
        }
        true
    }

    pub(super) fn map(
        &mut self,
        range: &Range,
        offset: u64,
        frames: &[&Frame],
    ) -> Result<(), StorageError> {
        let mut at = offset;
        for (count, frame) in frames.iter().enumerate() {
            if let Err(error) = self.map_one(range, at, frame) {
                for mapped in frames[..count].iter().rev() {
                    at -= mapped.size;
                    let _ = self.unmap(range, at, mapped.size);
                }
                return Err(error);
            }
            self.mapped.insert(range.start + at, frame.size);
            at += frame.size;
        }
        Ok(())
    }

    fn map_one(&self, range: &Range, offset: u64, frame: &Frame) -> Result<(), StorageError> {
        match (&frame.place, &self.file) {
            (Place::Shareable(file) | Place::Imported(file), _) => {
                range.back(offset, frame.size, Some((file, 0)))
            }
            (&Place::Private(position), Some(file)) if position + frame.size <= self.file_size => {
                let file = file.get()?;
                let mapping =
                    fork::Mapping { descriptor: file.as_raw_fd(), position, size: frame.size };
                fork::add_mapping(range.start.wrapping_add(offset), mapping, || {
                    range.back(offset, frame.size, Some((file, position)))
                })
            }
            (Place::Private(_), _) => {
                Err(StorageError::Failed("the frame belongs to another storage".into()))
            }
        }
    }

    pub(super) fn unmap(
        &mut self,
        range: &Range,
        offset: u64,
        size: u64,
    ) -> Result<(), StorageError> {
        let at = range.start.wrapping_add(offset);
        if self.mapped.get(&at) != Some(&size) {
            return Err(StorageError::Failed("no such frame is mapped there".into()));
        }
        range.back(offset, size, None)?;
        fork::forget_mappings(at..at + size);
        self.mapped.remove(&at);
        Ok(())
    }
}
