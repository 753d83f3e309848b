//! The functions that only PyTorch's adapter calls. The adapter ships with this library, so they
//! are in no public header. `adapter/library.h` declares them.

use std::collections::HashSet;
use std::ffi::c_void;
use std::{mem, ptr};

use super::arguments::{raw, store, with};
use crate::failure::{Failure, Status};
use crate::manager::{Manager, with_memory};
use crate::sharing;

/// PyTorch calls a request of up to this many bytes small.
const SMALL: u64 = 1 << 20;

/// Like `pagewell_share`, but accepts any allocation. That exposes the allocation's neighbours to
/// the other process, as PyTorch's own allocator does.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_share(
    manager: *mut Manager,
    pointer: *mut c_void,
    socket: i32,
    out: *mut u64,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            store(out, || sharing::send(manager, pointer.addr() as u64, socket, true))
        })
    }
}

/// Allocates memory that any stream may use at once, for a segment of PyTorch's allocator.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_alloc_idle(
    manager: *mut Manager,
    size: usize,
    out: *mut *mut c_void,
) -> Status {
    let alloc = |manager: &Manager| {
        let cuda = manager.as_cuda().ok_or_else(|| Failure::argument("it is not on CUDA"))?;
        Ok(ptr::with_exposed_provenance_mut(cuda.alloc_idle(size as u64)? as usize))
    };
    // SAFETY: see the module.
    unsafe { with(manager, |manager| store(out, || alloc(manager))) }
}

/// Has any thread call `relieve` with `user` before its request spills or fails.
#[unsafe(no_mangle)]
extern "C" fn pagewell_internal_on_pressure(
    manager: &Manager,
    relieve: extern "C" fn(usize),
    user: usize,
) {
    with_memory!(manager, memory => memory.on_pressure(move |_| relieve(user)));
}

/// Registers a stream that is never destroyed. Repeating the call changes nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_register_permanently(
    manager: *mut Manager,
    stream: *mut c_void,
) -> Status {
    // SAFETY: see the module; the caller makes the promise.
    unsafe {
        with(manager, |manager| {
            Ok(manager.as_cuda().map_or(Ok(()), |cuda| cuda.register_permanently(raw(stream)))?)
        })
    }
}

/// Returns the adapter's record of the allocation at `pointer`, or null. If `replacement` is given,
/// it becomes the new record.
#[unsafe(no_mangle)]
extern "C" fn pagewell_internal_record(
    manager: &Manager,
    pointer: *const c_void,
    replacement: Option<&*mut c_void>,
) -> *mut c_void {
    let visit = |tag: &mut usize| {
        mem::replace(tag, replacement.map_or(*tag, |new| new.expose_provenance()))
    };
    let tag = manager.as_cuda().and_then(|cuda| cuda.with_tag(pointer.addr() as u64, visit));
    ptr::with_exposed_provenance_mut(tag.unwrap_or(0))
}

/// Whether the graphs of a capture group are known to have been destroyed. It is never true of a
/// group that allocated nothing, because the pool has not seen its graphs.
#[unsafe(no_mangle)]
extern "C" fn pagewell_internal_graphs_are_destroyed(manager: &Manager, group: u64) -> bool {
    manager.as_cuda().is_some_and(|cuda| cuda.are_destroyed(group))
}

/// If the address in `base` lies in a plain page, stores that page's start in `base` and its size
/// in `size`. Legacy IPC sends such a page whole.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_plain_page(
    manager: *mut Manager,
    base: &mut u64,
    size: &mut usize,
) -> Status {
    let find = |manager: &Manager| {
        let page = manager.as_cuda().and_then(|cuda| cuda.plain_page(*base));
        (*base, *size) = page.unwrap_or((*base, *size));
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, find) }
}

#[repr(C)]
#[derive(Default)]
struct PoolFigures {
    reserved: u64,
    peak_reserved: u64,
    pages: u64,
    in_holes: u64,
}

#[repr(C)]
#[derive(Default)]
struct Figures {
    /// The figures of all pools together, of the pools for small requests, and of the other pools.
    pools: [PoolFigures; 3],
    pages_created: u64,
    pages_released: u64,
    reclaims: u64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_figures(manager: *mut Manager, out: *mut Figures) -> Status {
    let read = |manager: &Manager| {
        let usage = with_memory!(manager, memory => memory.usage());
        let pagewell::Activity { pages_created, pages_released, reclaims, .. } = usage.activity;
        let mut figures = Figures { pages_created, pages_released, reclaims, ..Figures::default() };
        let classed =
            usage.pools.iter().map(|pool| (if is_small(pool) { 1 } else { 2 }, &pool.usage));
        for (class, usage) in classed.chain([(0, &usage.total)]) {
            let sum = &mut figures.pools[class];
            sum.reserved += usage.bytes_reserved;
            sum.peak_reserved += usage.peak_bytes_reserved;
            sum.pages += usage.pages;
            sum.in_holes += usage.bytes_in_holes();
        }
        figures
    };
    // SAFETY: see the module.
    unsafe { with(manager, |manager| store(out, || Ok(read(manager)))) }
}

fn is_small(pool: &pagewell::PoolUsage) -> bool {
    pool.up_to.is_some_and(|up_to| up_to <= SMALL)
}

#[repr(u32)]
enum State {
    Free,
    Live,
    Pending,
}

/// Calls `visit` on each range of reserved memory, in no particular order. A live allocation is
/// reported at the address that its owner has, even if that address is in a stitch.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_visit_ranges(
    manager: *mut Manager,
    visit: unsafe extern "C" fn(
        user: *mut c_void,
        address: u64,
        size: u64,
        state: State,
        is_small: bool,
    ),
    user: *mut c_void,
) -> Status {
    let walk = |manager: &Manager| {
        let cuda = manager.as_cuda().ok_or_else(|| Failure::argument("it is not on CUDA"))?;
        let (snapshot, addresses) = (cuda.memory().snapshot(), cuda.addresses_by_id());
        let mut shown = HashSet::new();
        for page in &snapshot.pages {
            let (is_small, mut end) = (is_small(&snapshot.usage.pools[page.pool]), 0);
            let show = |address, size, state| {
                if size > 0 {
                    // SAFETY: see the module.
                    unsafe { visit(user, address, size, state, is_small) }
                }
            };
            for block in &page.blocks {
                show(page.address + end, block.offset - end, State::Free);
                match addresses.get(&block.id) {
                    Some(&(address, size)) if block.size > 0 && shown.insert(block.id) => {
                        show(address, size, State::Live)
                    }
                    Some(_) => {}
                    None => show(page.address + block.offset, block.size, State::Pending),
                }
                end = block.offset + block.size;
            }
            show(page.address + end, page.size.saturating_sub(end), State::Free);
        }
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, walk) }
}
