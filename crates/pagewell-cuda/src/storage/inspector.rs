//! The check mode on CUDA. It has a stream of its own, which waits for no other and is never captured.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUfunction, CUmodule, CUstream};
use pagewell::MemoryKind;
use pagewell::storage::{ByteRange, Inspector, POISON, StorageError, first_change};

use super::{CudaResource, CudaStorage};
use crate::captures::is_captured;
use crate::driver::{call, enter};
use crate::stream::Stream;
use crate::sync::lock;

const KERNEL: &str = concat!(include_str!("scan.ptx"), "\0");
/// The kernel is written for this many threads in a block.
const THREADS: u32 = 256;
/// The most bytes that one block examines, and the most blocks in a launch.
const PIECE: u64 = 128 << 10;
const PIECES: usize = 4096;

/// An entry of the kernel's table.
#[derive(Clone, Copy)]
#[repr(C)]
struct Piece {
    address: u64,
    size: u64,
    has_changed: u64,
}

/// Pinned memory, which the device reads and writes directly.
#[repr(C)]
struct Table {
    pieces: [Piece; PIECES],
    /// A copy of a piece that has changed, in which the host finds the exact byte.
    bytes: [u8; PIECE as usize],
}

/// What the mode needs of the driver. It is made for the first allocation, before the program has
/// work that loading a module could wait for.
#[derive(Debug)]
pub(super) struct Tools {
    context: Arc<CudaContext>,
    stream: CUstream,
    module: CUmodule,
    kernel: CUfunction,
    table: Mutex<*mut Table>,
}

// SAFETY: the driver's handles can be used from any thread, and the table is behind a lock.
unsafe impl Send for Tools {}
// SAFETY: as above.
unsafe impl Sync for Tools {}

impl Tools {
    /// The context must be current.
    fn new(context: &Arc<CudaContext>) -> Result<Self, StorageError> {
        let (stream, module, kernel, table) = Default::default();
        let mut tools = Self { context: context.clone(), stream, module, kernel, table };
        let (mut least, mut greatest, mut table) = (0, 0, ptr::null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals, and the kernel's text ends with a nul.
        unsafe {
            call!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(cuStreamCreateWithPriority(&mut tools.stream, flags, greatest))?;
            call!(cuModuleLoadData(&mut tools.module, KERNEL.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut tools.kernel, tools.module, c"scan".as_ptr()))?;
            call!(cuMemHostAlloc(&mut table, size_of::<Table>(), 0))?;
            table.write_bytes(0, size_of::<Table>());
        }
        *lock(&tools.table) = table.cast();
        Ok(tools)
    }

    /// Finds the first change in each of at most `PIECES` pieces. The context must be current.
    ///
    /// # Safety
    ///
    /// The pieces are mapped memory of the context.
    unsafe fn scan(&self, pieces: &[Piece]) -> Result<Vec<Option<u64>>, StorageError> {
        let guard = lock(&self.table);
        let table = *guard;
        let (mut address, blocks) = (table.expose_provenance() as u64, pieces.len() as u32);
        let mut arguments = [(&raw mut address).cast::<c_void>()];
        // SAFETY: the lock gives us the table, and the device touches it only before each wait.
        unsafe {
            (&mut (*table).pieces)[..pieces.len()].copy_from_slice(pieces);
            let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
            call!(cuLaunchKernel(
                self.kernel,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                self.stream,
                arguments,
                extra
            ))?;
            call!(cuStreamSynchronize(self.stream))?;
            let find = |at: usize| {
                let Piece { address, size, has_changed } = (*table).pieces[at];
                if has_changed == 0 {
                    return Ok(None);
                }
                let copy = (&raw mut (*table).bytes).expose_provenance() as u64;
                call!(cuMemcpyAsync(copy, address, size as usize, self.stream))?;
                call!(cuStreamSynchronize(self.stream))?;
                Ok(first_change(&(&(*table).bytes)[..size as usize]))
            };
            (0..pieces.len()).map(find).collect()
        }
    }
}

impl Drop for Tools {
    fn drop(&mut self) {
        let Ok(_entered) = enter(&self.context) else { return };
        let table = *lock(&self.table);
        // SAFETY: each was made in `new`, unless it is null, and the stream is idle.
        unsafe {
            (!table.is_null()).then(|| sys::cuMemFreeHost(table.cast()));
            (!self.module.is_null()).then(|| sys::cuModuleUnload(self.module));
            (!self.stream.is_null()).then(|| sys::cuStreamDestroy_v2(self.stream));
        }
    }
}

fn address_of(range: &ByteRange<CudaResource>) -> Result<u64, StorageError> {
    range.resource.at(range.offset, range.size)
}

/// The start of a range of pinned memory, which the host reaches itself.
fn on_host(range: &ByteRange<CudaResource>) -> Result<Option<*mut u8>, StorageError> {
    let start = ptr::with_exposed_provenance_mut(address_of(range)? as usize);
    Ok(range.resource.pinned.is_some().then_some(start))
}

impl CudaStorage {
    /// The context must be current.
    fn tools(&self) -> Result<&Tools, StorageError> {
        match self.tools.get() {
            Some(tools) => Ok(tools),
            None => Tools::new(self.events.context.get()?).map(|it| self.tools.get_or_init(|| it)),
        }
    }

    /// Queues work on one of the caller's streams, unless it has no handle or is being captured.
    fn unless_captured(
        &self,
        stream: &Stream,
        work: impl FnOnce(CUstream) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let _entered = self.events.context.enter_for(stream)?;
        // SAFETY: a `Stream` keeps its handle valid, and its context is current.
        let handle = stream.handle().filter(|&handle| !unsafe { is_captured(handle) });
        handle.map_or(Err(StorageError::Unsupported("work on this stream now")), work)
    }
}

impl Inspector<CudaResource, Stream> for CudaStorage {
    fn word(&self, _: MemoryKind) -> Option<u64> {
        Some(1)
    }

    /// A launch and a wait cost about as much as a small operation of the program's.
    fn batch(&self) -> usize {
        32
    }

    /// Legacy IPC gives another process the start of the page, whichever address it was asked for.
    fn keeps_page_starts(&self) -> bool {
        true
    }

    unsafe fn poison(&self, ranges: &[ByteRange<CudaResource>]) -> Result<(), StorageError> {
        let (_entered, stream) = (self.enter()?, self.tools()?.stream);
        // SAFETY: each range lies in its page, and the caller vouches for the pages.
        unsafe {
            let queued = ranges.iter().try_for_each(|range| match on_host(range)? {
                Some(start) => {
                    start.write_bytes(POISON, range.size as usize);
                    Ok(())
                }
                None => {
                    call!(cuMemsetD8Async(address_of(range)?, POISON, range.size as usize, stream))
                }
            });
            queued.and(call!(cuStreamSynchronize(stream)))
        }
    }

    unsafe fn find_changes(
        &self,
        ranges: &[ByteRange<CudaResource>],
    ) -> Result<Vec<Option<u64>>, StorageError> {
        let (_entered, tools) = (self.enter()?, self.tools()?);
        let (mut changes, mut pieces, mut origins) =
            (vec![None; ranges.len()], Vec::new(), Vec::new());
        for (index, range) in ranges.iter().enumerate() {
            if let Some(start) = on_host(range)? {
                // SAFETY: the range lies in its page, and only a program with a bug writes it.
                changes[index] =
                    first_change(unsafe { slice::from_raw_parts(start, range.size as usize) });
                continue;
            }
            for at in (0..range.size).step_by(PIECE as usize) {
                let (address, size) = (address_of(range)? + at, PIECE.min(range.size - at));
                pieces.push(Piece { address, size, has_changed: 0 });
                origins.push((index, at));
            }
        }
        for (pieces, origins) in pieces.chunks(PIECES).zip(origins.chunks(PIECES)) {
            // SAFETY: each piece lies in its page, and the caller vouches for the pages.
            for (change, &(index, at)) in unsafe { tools.scan(pieces) }?.into_iter().zip(origins) {
                changes[index] = changes[index].or(change.map(|within| at + within));
            }
        }
        Ok(changes)
    }

    unsafe fn poison_on(
        &self,
        stream: &Stream,
        range: &ByteRange<CudaResource>,
    ) -> Result<(), StorageError> {
        let (address, size) = (address_of(range)?, range.size as usize);
        // SAFETY: the range lies in its page, and the caller vouches for the page.
        self.unless_captured(stream, |stream| unsafe {
            call!(cuMemsetD8Async(address, POISON, size, stream))
        })
    }

    fn delay(&self, stream: &Stream, time: Duration) -> Result<(), StorageError> {
        extern "C" fn sleep(microseconds: *mut c_void) {
            std::thread::sleep(Duration::from_micros(microseconds.addr() as u64));
        }
        let microseconds = ptr::without_provenance_mut(time.as_micros() as usize);
        // SAFETY: the function calls nothing of the driver's, and its argument is only a number.
        self.unless_captured(stream, |stream| unsafe {
            call!(cuLaunchHostFunc(stream, Some(sleep), microseconds))
        })
    }
}
