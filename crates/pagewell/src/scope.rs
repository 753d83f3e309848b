//! Work that is recorded now and handed to the device later.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;

use crate::sync::{Arc, AtomicBool, Ordering, ShortLock, Weak};

static ENDS: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);

/// The number of scopes that have ended in this process. While it is unchanged, a lane knows that
/// none of its scopes has ended, and need not check each one.
pub(crate) fn ends() -> usize {
    ENDS.load(Ordering::Acquire)
}

/// A batch of commands that is recorded but not yet submitted, such as a wgpu encoder.
///
/// A fence covers only submitted work. So memory that is [used in](crate::Handle::use_in) a scope
/// is held until the scope ends, even if its handles are dropped. Until then, only requests made
/// [within](crate::Request::within) the same scope can reuse it. A scope ends at
/// [`end`](Self::end), or when its last clone is dropped.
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

/// The state of a scope. The manager holds references to this, which do not keep the scope open as
/// a clone of the `Scope` would.
pub(crate) struct ScopeState {
    ended: AtomicBool,
    /// Values that are dropped when the scope ends. Each has a key, so that it is not added twice.
    kept: ShortLock<Vec<(usize, Box<dyn Send>)>>,
    /// The commands are a graph: they run many times, and on any stream.
    pub(crate) graph: bool,
    /// The scope of the graph's pool, if it shares its temporaries.
    pool: Option<Arc<ScopeState>>,
    /// Tells the graphs of a pool apart.
    pub(crate) number: u64,
}

impl ScopeState {
    /// The scope that holds the memory reserved in this one, and may reuse it. That is the scope of
    /// the graph's pool if there is one, and otherwise this scope.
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

    /// Keeps the value that `make` returns until the scope ends. It does nothing if the scope has
    /// ended, or already keeps a value for `key`.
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
/// [`begin_capture_in`](crate::MemoryManagement::begin_capture_in). Clones refer to the same pool.
///
/// The `GraphPool` itself holds no memory. The shared memory is held until the last graph of the
/// pool is dropped.
#[derive(Clone, Debug)]
pub struct GraphPool(Arc<ShortLock<(Weak<EndOnDrop>, u64)>>);

impl GraphPool {
    /// Makes a pool that has no graph.
    pub fn new() -> Self {
        Self(Arc::new(ShortLock::new((Weak::new(), 0))))
    }

    /// Opens the scope of a new graph. Returns that scope and the pool's scope. The graph must keep
    /// both, since the pool's scope ends when its last graph drops it.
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
