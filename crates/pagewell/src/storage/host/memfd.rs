//! Mapped host memory on Linux: frames are parts of one anonymous file.
//!
//! A forked child would share that file with its parent. So it inherits no mapping, and its copies of
//! these types leave the file and the addresses alone.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{format, io, process, ptr};

use crate::storage::StorageError;
#[cfg(feature = "share")]
use crate::storage::{FOREIGN_TOKEN, PageToken};

const RESERVED: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn sysconf(name: i32) -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(name) }.try_into().ok()
}

pub(super) fn physical_memory() -> Option<u64> {
    sysconf(libc::_SC_PHYS_PAGES)?.checked_mul(system_page()?)
}

pub(super) fn system_page() -> Option<u64> {
    sysconf(libc::_SC_PAGESIZE)
}

fn last_error(call: &str) -> StorageError {
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::OutOfMemory => StorageError::OutOfMemory,
        error => StorageError::Failed(format!("{call}: {error}")),
    }
}

fn not_forked(owner: u32) -> Result<(), StorageError> {
    if owner == process::id() {
        Ok(())
    } else {
        Err(StorageError::Unsupported("mapped memory in a forked child"))
    }
}

#[derive(Debug)]
pub(super) struct Frame {
    position: u64,
    size: u64,
    /// The file of another process, if the frame is in that.
    foreign: Option<OwnedFd>,
}

#[cfg(feature = "share")]
impl Frame {
    pub(super) fn import(token: PageToken, size: u64) -> Result<Self, StorageError> {
        let (position, file) =
            token.bytes.try_into().ok().zip(token.descriptor).ok_or(FOREIGN_TOKEN)?;
        Ok(Self { position: u64::from_le_bytes(position), size, foreign: Some(file) })
    }
}

/// Addresses that this process owns until the drop.
#[derive(Debug)]
pub(super) struct Range {
    start: u64,
    size: u64,
    process: u32,
}

impl Range {
    pub(super) fn new(size: u64) -> Result<Self, StorageError> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), size as usize, libc::PROT_NONE, RESERVED, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(last_error("mmap"));
        }
        Ok(Self { start: start.expose_provenance() as u64, size, process: process::id() })
    }

    pub(super) fn base(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start as usize)
    }

    /// Puts part of a file, or with `None` nothing, behind `size` bytes at `offset`.
    fn back(&self, offset: u64, size: u64, file: Option<(i32, u64)>) -> Result<(), StorageError> {
        not_forked(self.process)?;
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            return Err(StorageError::Failed("the mapping does not lie within its range".into()));
        }
        let (access, flags, fd, position) = match file {
            Some((fd, position)) => {
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, fd, position)
            }
            None => (libc::PROT_NONE, RESERVED, -1, 0),
        };
        let at = self.base().wrapping_add(offset as usize).cast();
        // SAFETY: the addresses lie within this range, to which no reference points.
        let mapped = unsafe {
            libc::mmap(at, size as usize, access, flags | libc::MAP_FIXED, fd, position as i64)
        };
        if mapped == libc::MAP_FAILED {
            return Err(last_error("mmap"));
        }
        if file.is_some() {
            // SAFETY: the advice changes nothing in this process.
            unsafe { libc::madvise(at, size as usize, libc::MADV_DONTFORK) };
        }
        Ok(())
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        if not_forked(self.process).is_ok() {
            // SAFETY: the range came from `mmap`, and its last user is gone.
            unsafe { libc::munmap(self.base().cast(), self.size as usize) };
        }
    }
}

/// The file, and where its parts are mapped.
#[derive(Debug)]
pub(super) struct Frames {
    file: Option<OwnedFd>,
    /// The file is sparse and only grows: a released frame is a hole in it.
    file_size: u64,
    /// The size of each mapping, by its address.
    mapped: BTreeMap<u64, u64>,
    process: u32,
}

impl Frames {
    pub(super) fn new() -> Self {
        Self { file: None, file_size: 0, mapped: BTreeMap::new(), process: process::id() }
    }

    fn fd(&self) -> i32 {
        self.file.as_ref().map_or(-1, AsRawFd::as_raw_fd)
    }

    pub(super) fn create(&mut self, size: u64) -> Result<Frame, StorageError> {
        not_forked(self.process)?;
        if self.file.is_none() {
            // SAFETY: the name is a C string.
            let fd = unsafe { libc::memfd_create(c"pagewell".as_ptr(), libc::MFD_CLOEXEC) };
            if fd < 0 {
                return Err(last_error("memfd_create"));
            }
            // SAFETY: the descriptor is new, so nothing else owns it.
            self.file = Some(unsafe { OwnedFd::from_raw_fd(fd) });
        }
        let position = self.file_size;
        let end = position.checked_add(size).and_then(|end| i64::try_from(end).ok());
        // SAFETY: the descriptor is ours, and the file grows.
        if unsafe { libc::ftruncate(self.fd(), end.ok_or(StorageError::OutOfMemory)?) } != 0 {
            return Err(last_error("ftruncate"));
        }
        self.file_size += size;
        Ok(Frame { position, size, foreign: None })
    }

    #[cfg(feature = "share")]
    pub(super) fn export(&self, frame: &Frame) -> Result<PageToken, StorageError> {
        let file =
            frame.foreign.as_ref().or(self.file.as_ref()).map(OwnedFd::try_clone).transpose();
        Ok(PageToken::new(frame.position.to_le_bytes(), file.map_err(|_| last_error("dup"))?))
    }

    /// Returns the bytes that went back to the system.
    pub(super) fn release(&mut self, frame: &Frame) -> u64 {
        if frame.foreign.is_some() {
            return 0;
        }
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        if not_forked(self.process).is_ok() {
            // SAFETY: the descriptor is ours; a mapping of the hole would read zeroes.
            unsafe { libc::fallocate(self.fd(), mode, frame.position as i64, frame.size as i64) };
        }
        frame.size
    }

    /// Forgets a range's mappings. Returns the bytes that went back, which are none.
    pub(super) fn forget(&mut self, range: &Range) -> u64 {
        self.mapped.retain(|at, _| !(range.start..range.start + range.size).contains(at));
        0
    }

    /// Whether every byte of `offset..end` in `range` is mapped.
    pub(super) fn backs(&self, range: &Range, offset: u64, end: u64) -> bool {
        if end > range.size || not_forked(range.process).is_err() {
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
        for frame in frames {
            let outcome = if let Some(file) = &frame.foreign {
                range.back(at, frame.size, Some((file.as_raw_fd(), frame.position)))
            } else if frame.position + frame.size <= self.file_size {
                range.back(at, frame.size, Some((self.fd(), frame.position)))
            } else {
                Err(StorageError::Failed("the frame belongs to another storage".into()))
            };
            if let Err(error) = outcome {
                if at > offset {
                    self.mapped.retain(|start, _| {
                        !(range.start + offset..range.start + at).contains(start)
                    });
                    let _ = range.back(offset, at - offset, None);
                }
                return Err(error);
            }
            self.mapped.insert(range.start + at, frame.size);
            at += frame.size;
        }
        Ok(())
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
        self.mapped.remove(&at);
        Ok(())
    }
}
