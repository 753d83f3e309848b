//! Gives a forked child its own copy of mapped memory, so that neither process sees the other's later writes.
//!
//! A frame can be mapped twice only if it is a shared mapping of a file, and shared mappings are
//! not copy-on-write. So each file is copied just before a fork, and the child maps the copy
//! instead.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::vec::Vec;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::storage::StorageError;

pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(super) fn anonymous_file() -> io::Result<File> {
    Ok(memfd_create(c"pagewell", MemfdFlags::CLOEXEC)?.into())
}

/// Part of a [`PrivateFile`] that is mapped.
pub(super) struct Mapping {
    pub(super) descriptor: RawFd,
    pub(super) position: u64,
    pub(super) size: u64,
}

#[derive(Debug)]
struct Entry {
    file: File,
    /// Whether this process is a forked child that got no copy of the file, which therefore still
    /// belongs to its parent.
    is_parents: AtomicBool,
}

/// The private files of the process, and their mappings by address.
struct Registry {
    files: Vec<Arc<Entry>>,
    mappings: BTreeMap<u64, Mapping>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { files: Vec::new(), mappings: BTreeMap::new() });

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn install_fork_hooks() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers take no lock but the registry's, which is never held across a fork otherwise.
        _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
    });
}

/// An anonymous file that a forked child gets a copy of.
#[derive(Debug)]
pub(super) struct PrivateFile(Arc<Entry>);

impl PrivateFile {
    pub(super) fn new() -> io::Result<Self> {
        install_fork_hooks();
        let entry = Arc::new(Entry { file: anonymous_file()?, is_parents: AtomicBool::new(false) });
        registry().files.push(entry.clone());
        Ok(Self(entry))
    }

    pub(super) fn get(&self) -> Result<&File, StorageError> {
        if self.0.is_parents.load(Ordering::Relaxed) {
            return Err(StorageError::Unsupported(
                "mapping in a forked child whose memory could not be copied",
            ));
        }
        Ok(&self.0.file)
    }
}

impl Drop for PrivateFile {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.files.retain(|entry| !Arc::ptr_eq(entry, &self.0));
        registry.mappings.retain(|_, mapping| mapping.descriptor != self.0.file.as_raw_fd());
    }
}

/// Calls `map`, and records the mapping. The registry stays locked, so no fork can happen in
/// between.
pub(super) fn add_mapping(
    address: u64,
    mapping: Mapping,
    map: impl FnOnce() -> Result<(), StorageError>,
) -> Result<(), StorageError> {
    let mut registry = registry();
    map().map(|()| _ = registry.mappings.insert(address, mapping))
}

pub(super) fn forget_mappings(addresses: Range<u64>) {
    let mut registry = registry();
    while let Some((&address, _)) = registry.mappings.range(addresses.clone()).next() {
        registry.mappings.remove(&address);
    }
}

/// A fork in progress.
struct Fork {
    registry: MutexGuard<'static, Registry>,
    /// In the order of the registry's files.
    copies: Vec<io::Result<File>>,
}

std::thread_local!(static FORK: RefCell<Option<Fork>> = const { RefCell::new(None) });

extern "C" fn before_fork() {
    let registry = registry();
    let copies = registry.files.iter().map(|entry| copy_of(&entry.file)).collect();
    let _ = FORK.try_with(|fork| fork.replace(Some(Fork { registry, copies })));
}

extern "C" fn in_parent() {
    let _ = FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Ok(Some(Fork { registry, copies })) = FORK.try_with(RefCell::take) else { return };
    for (entry, copy) in registry.files.iter().zip(copies) {
        let descriptor = entry.file.as_raw_fd();
        // This uses libc, because rustix's `dup3` needs a mutable borrow of the file, which is
        // shared.
        // SAFETY: both descriptors are ours, and the one that is replaced stays open.
        let replace =
            |copy: File| unsafe { libc::dup3(copy.as_raw_fd(), descriptor, libc::O_CLOEXEC) } >= 0;
        if entry.is_parents.load(Ordering::Relaxed) {
            // The file's mappings are already private, so the kernel copies them on write.
            continue;
        }
        // If the copy failed, map the file privately, so that at least the parent does not see the
        // child's writes.
        let has_copy = copy.is_ok_and(replace);
        entry.is_parents.store(!has_copy, Ordering::Relaxed);
        let flags = MapFlags::FIXED | if has_copy { MapFlags::SHARED } else { MapFlags::PRIVATE };
        for (&address, mapping) in
            registry.mappings.iter().filter(|(_, it)| it.descriptor == descriptor)
        {
            let (at, size) =
                (ptr::with_exposed_provenance_mut(address as usize), mapping.size as usize);
            // SAFETY: the new mapping has the same contents as the old, and this is the child's
            // only thread.
            let _ = unsafe { mmap(at, size, READ_WRITE, flags, &entry.file, mapping.position) };
        }
    }
}

/// Copies the parts of a sparse file that have been written.
fn copy_of(file: &File) -> io::Result<File> {
    let (mut copy, mut end) = (anonymous_file()?, 0);
    copy.set_len(file.metadata()?.len())?;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            // There is no more data.
            Err(Errno::NXIO) => return Ok(copy),
            found => found?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        seek(file, SeekFrom::Start(start))?;
        seek(&copy, SeekFrom::Start(start))?;
        io::copy(&mut file.take(end - start), &mut copy)?;
    }
}
