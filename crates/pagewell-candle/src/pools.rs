//! Finds the pool for a call, and tells that pool when streams are created and destroyed.

use std::collections::BTreeMap;
use std::io::Write;
use std::ptr;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use pagewell::{Error, Request};
use pagewell_cuda::cudarc::driver::sys::{self, CUresult, CUstream};
use pagewell_cuda::raw::{RawError, RawPool, RawStream};

/// Handles up to this one stand for the default and per-thread streams of the current context.
const BUILT_IN: usize = 2;

/// The address of a context's handle.
type Context = usize;

struct Stream {
    context: Context,
    /// The pool that it is registered with.
    pool: Option<&'static RawPool>,
    /// The program has destroyed the stream, but its pool could not retire it yet, so the driver's
    /// stream still exists.
    doomed: bool,
}

struct Table {
    /// The pool of each context that has been seen, or `None` if the context is not a primary one.
    pools: Vec<(Context, Option<&'static RawPool>)>,
    /// The streams that were created through the hooks, and whose destruction the hooks will see.
    streams: BTreeMap<usize, Stream>,
}

/// Never hold this lock while a pool may free a page. The pool would call `cuMemFree`, whose hook
/// takes the lock again.
static TABLE: RwLock<Table> = RwLock::new(Table { pools: Vec::new(), streams: BTreeMap::new() });

fn read() -> RwLockReadGuard<'static, Table> {
    TABLE.read().unwrap_or_else(PoisonError::into_inner)
}

fn write() -> RwLockWriteGuard<'static, Table> {
    TABLE.write().unwrap_or_else(PoisonError::into_inner)
}

fn current_context() -> Context {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local, which a failure leaves null.
    let _ = unsafe { sys::cuCtxGetCurrent(&mut context) };
    context.addr()
}

fn is_primary(context: Context, device: sys::CUdevice) -> bool {
    let mut primary = ptr::null_mut();
    // SAFETY: the pointer is to a local, and only a context that was retained is released.
    unsafe {
        if sys::cuDevicePrimaryCtxRetain(&mut primary, device).result().is_ok() {
            let _ = sys::cuDevicePrimaryCtxRelease_v2(device);
        }
    }
    primary.addr() == context
}

/// Converts an error to a `CUresult`. A result code cannot carry the explanation, so this prints
/// it.
fn report(error: RawError) -> CUresult {
    let _ = writeln!(std::io::stderr(), "pagewell: {error}");
    match error {
        RawError::Manager(Error::OutOfMemory(_) | Error::TooLarge { .. }) => {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY
        }
        _ => CUresult::CUDA_ERROR_INVALID_VALUE,
    }
}

/// The pool of a context. If the context has not been seen before, its pool is opened only if the
/// context is current.
fn pool_of(context: Context) -> Result<Option<&'static RawPool>, RawError> {
    if let Some(&(_, pool)) = read().pools.iter().find(|(known, _)| *known == context) {
        return Ok(pool);
    }
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    if context != current_context() || unsafe { sys::cuCtxGetDevice(&mut device) }.result().is_err()
    {
        return Ok(None);
    }
    let pool = is_primary(context, device).then(|| RawPool::shared(device as usize)).transpose()?;
    write().pools.push((context, pool));
    Ok(pool)
}

/// Returns the pool that can serve allocations on `stream`, if there is one, and registers the
/// stream with that pool.
///
/// # Safety
///
/// `stream` is live.
unsafe fn pool_for(stream: CUstream) -> Result<Option<&'static RawPool>, RawError> {
    if stream.addr() <= BUILT_IN {
        return pool_of(current_context());
    }
    let context = match read().streams.get(&stream.addr()) {
        Some(&Stream { pool: pool @ Some(_), .. }) => return Ok(pool),
        Some(known) => known.context,
        None => return Ok(None),
    };
    let Some(pool) = pool_of(context)? else { return Ok(None) };
    // SAFETY: `remove_stream` retires it before it is destroyed.
    unsafe { pool.register(raw(stream)) }?;
    let before = write().streams.get_mut(&stream.addr()).and_then(|known| known.pool.replace(pool));
    // If another thread registered the stream meanwhile, undo the extra registration.
    before.map_or(Ok(()), |pool| pool.retire(raw(stream))).map(|()| Some(pool))
}

fn raw(stream: CUstream) -> RawStream {
    RawStream(stream.expose_provenance())
}

/// `None` if the driver should serve the request.
///
/// # Safety
///
/// `stream` is live.
pub(crate) unsafe fn allocate(size: u64, stream: CUstream) -> Option<Result<u64, CUresult>> {
    // SAFETY: the caller's promise is the same.
    let served = unsafe {
        pool_for(stream).transpose()?.and_then(|pool| pool.alloc(Request::new(size), raw(stream)))
    };
    match served {
        // Leave the request to the driver: the per-thread stream is being captured, or the pool has
        // reached its maximum number of streams.
        Err(RawError::Manager(Error::InvalidState(_))) => None,
        served => Some(served.map_err(report)),
    }
}

/// Frees an allocation after the work of its own stream and of `stream`. Returns `None` if the
/// allocation is the driver's.
///
/// # Safety
///
/// `stream` is live.
pub(crate) unsafe fn free(address: u64, stream: CUstream) -> Option<CUresult> {
    let owner =
        read().pools.iter().filter_map(|(_, pool)| *pool).find(|pool| pool.contains(address))?;
    // SAFETY: the caller's promise is the same.
    let ordered = unsafe {
        // A thread with no current context can have work only on the owner's built-in streams.
        let no_context = stream.addr() <= BUILT_IN && current_context() == 0;
        if no_context
            || pool_for(stream).is_ok_and(|pool| pool.is_some_and(|pool| ptr::eq(pool, owner)))
        {
            owner.use_on(address, raw(stream)).map_err(report)
        } else {
            sys::cuStreamSynchronize(stream).result().map_err(|error| error.0)
        }
    };
    Some(
        ordered
            .and_then(|()| owner.free(address).map(drop).map_err(report))
            .err()
            .unwrap_or(CUresult::CUDA_SUCCESS),
    )
}

/// Notes a stream that has just been created in the current context.
pub(crate) fn add_stream(stream: CUstream) {
    let new = Stream { context: current_context(), pool: None, doomed: false };
    write().streams.insert(stream.expose_provenance(), new);
}

/// Retires a stream from its pool, and then destroys it. A stream cannot be retired during a graph
/// capture, so it is then left for a later call to destroy.
pub(crate) fn remove_stream(stream: CUstream, destroy: impl Fn(CUstream) -> CUresult) -> CUresult {
    let mut table = write();
    let Some(known) = table.streams.get_mut(&stream.addr()) else { return destroy(stream) };
    known.doomed = true;
    let handles: Vec<usize> =
        table.streams.iter().filter(|(_, it)| it.doomed).map(|(handle, _)| *handle).collect();
    let doomed: Vec<_> =
        handles.iter().filter_map(|handle| table.streams.remove_entry(handle)).collect();
    drop(table);
    let mut result = CUresult::CUDA_SUCCESS;
    for (handle, known) in doomed {
        if known.pool.is_some_and(|pool| pool.retire(RawStream(handle)).is_err()) {
            write().streams.insert(handle, known);
        } else {
            let destroyed = destroy(ptr::with_exposed_provenance_mut(handle));
            result = if handle == stream.addr() { destroyed } else { result };
        }
    }
    result
}
