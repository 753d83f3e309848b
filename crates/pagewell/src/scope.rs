//! Work that is recorded now and handed to the device later.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;

use crate::sync::{Arc, AtomicBool, Ordering, ShortLock, Weak};

static ENDS: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);

/// Changes whenever any scope has ended, so that a lane need not ask each of its own.
pub(crate) fn ends() -> usize {
    ENDS.load(Ordering::Acquire)
}

/// A batch of commands that is recorded but not yet submitted, such as a wgpu encoder.
///
/// Fences cannot see such work. Memory that is [used in](crate::Handle::use_in) a scope is
/// therefore held until the scope ends, and until then is reused only by requests made
/// [within](crate::Request::within) it. A scope ends at [`end`](Self::end), or when its last clone
/// is dropped.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, Scope, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
/// let commands = Scope::new();
/// memory.reserve(4096)?.use_in(&commands)?; // dropped, but held
/// assert_eq!(memory.usage().total.bytes_pending, 4096);
/// commands.end(); // once they are submitted
/// memory.trim()?;
/// assert_eq!(memory.usage().total.bytes_reserved, 0);
/// # Ok::<(), pagewell::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "dropping it ends the scope"]
pub struct Scope(Arc<EndOnDrop>);

#[derive(Debug)]
struct EndOnDrop(Arc<ScopeState>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// The part of a scope that the manager keeps, without keeping the scope open.
pub(crate) struct ScopeState {
    ended: AtomicBool,
    /// What is dropped when the scope ends, each with a number that keeps it from being added twice.
    kept: ShortLock<Vec<(usize, Box<dyn Send>)>>,
    /// The commands are a graph: they run many times, and on any stream.
    pub(crate) graph: bool,
    /// The scope of the graph's pool, if it shares its temporaries.
    pool: Option<Arc<ScopeState>>,
    /// Tells the graphs of a pool apart.
    pub(crate) number: u64,
}

impl ScopeState {
    /// The scope that holds, and may reuse, what is reserved in this one.
    pub(crate) fn owner(self: &Arc<Self>) -> &Arc<Self> {
        self.pool.as_ref().unwrap_or(self)
    }

    fn end(&self) {
        if !self.ended.swap(true, Ordering::AcqRel) {
            ENDS.fetch_add(1, Ordering::Release);
        }
        let kept = core::mem::take(&mut *self.kept.lock());
        drop(kept);
    }

    /// Keeps what `make` gives until the scope ends, unless it has ended or keeps something for `key`.
    pub(crate) fn keep_until_end(&self, key: usize, make: impl FnOnce() -> Box<dyn Send>) {
        let mut kept = self.kept.lock();
        if self.is_open() && kept.iter().all(|(known, _)| *known != key) {
            kept.push((key, make()));
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.ended.load(Ordering::Acquire)
    }
}

impl fmt::Debug for ScopeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopeState").field("is_open", &self.is_open()).finish_non_exhaustive()
    }
}

impl Scope {
    /// Opens a scope.
    pub fn new() -> Self {
        Self::open(false)
    }

    pub(crate) fn open(graph: bool) -> Self {
        Self::with_pool(graph, None, 0)
    }

    fn with_pool(graph: bool, pool: Option<Arc<ScopeState>>, number: u64) -> Self {
        let (ended, kept) = (AtomicBool::new(false), ShortLock::new(Vec::new()));
        let state = ScopeState { ended, kept, graph, pool, number };
        Self(Arc::new(EndOnDrop(Arc::new(state))))
    }

    /// Says that the commands have been submitted to the stream, or thrown away.
    pub fn end(&self) {
        self.state().end();
    }

    /// Whether the scope has yet to end.
    pub fn is_open(&self) -> bool {
        self.state().is_open()
    }

    pub(crate) fn state(&self) -> &Arc<ScopeState> {
        &self.0.0
    }
}

impl Default for Scope {
    fn default() -> Self {
        Self::new()
    }
}

/// Lets graphs share their temporaries: see
/// [`begin_capture_in`](crate::MemoryManagement::begin_capture_in). Clones name the same pool. It
/// holds no memory itself; its graphs do, until the last of them is dropped.
#[derive(Clone, Debug)]
pub struct GraphPool(Arc<ShortLock<(Weak<EndOnDrop>, u64)>>);

impl GraphPool {
    /// Makes a pool that has no graph.
    pub fn new() -> Self {
        Self(Arc::new(ShortLock::new((Weak::new(), 0))))
    }

    /// Opens the scope of one more graph. Returns it with the pool's, which the graph must keep.
    pub(crate) fn add_graph(&self) -> (Scope, Scope) {
        let (shared, graphs) = &mut *self.0.lock();
        let pool = shared.upgrade().map_or_else(|| Scope::open(true), Scope);
        *shared = Arc::downgrade(&pool.0);
        *graphs += 1;
        (Scope::with_pool(true, Some(pool.state().clone()), *graphs), pool)
    }
}

impl Default for GraphPool {
    fn default() -> Self {
        Self::new()
    }
}
