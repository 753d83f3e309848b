//! The calls from a lane back into the manager. They go through a trait, so that this module need
//! not import the manager.

use crate::error::Error;
use crate::request::StreamId;
use crate::scope::ScopeState;
use crate::sync::{Arc, Weak};

/// What a handle needs from its manager. The methods are called with no lock held.
pub(crate) trait ManagerHooks {
    /// Collects what lanes have handed over, and restores the caps.
    fn service(&self);
    /// Called when `scope` uses memory of a manager that the user has dropped. The scope then keeps
    /// the manager's shared state alive until it ends.
    fn outlive(self: Arc<Self>, _scope: &ScopeState) {}
    /// The scope of the graph that `stream` is capturing, if any. It fails if the stream is
    /// unknown.
    fn capture_of(&self, stream: StreamId) -> Result<Option<Arc<ScopeState>>, Error>;
    fn record_free(&self, _id: u64) {}
    fn record_use(&self, _id: u64, _lane: u32) {}
    /// Tells the check mode of a free, in place of a call to `service`.
    fn check_free(&self, _id: u64, _freed: Freed) {}
    /// Has the check mode report what is left, because the process is ending.
    #[cfg_attr(not(all(feature = "std", any(unix, windows))), expect(dead_code))]
    fn check_at_exit(&self) {}
}

/// How a block was freed, as the check mode sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freed {
    /// The mode does not watch it, or no longer does.
    Unchecked,
    /// It has no declared use but on its own stream.
    Plain,
    /// A scope or another stream uses it.
    InUse,
}

pub(crate) struct ManagerRef {
    pub(super) weak: Weak<dyn ManagerHooks>,
    /// Set once the user has dropped the manager. It keeps the shared state alive until the lane's
    /// last claim ends.
    pub(super) strong: Option<Arc<dyn ManagerHooks>>,
}

// SAFETY: a lane is reached only through its manager, and through public types that are `Send` and
// `Sync` exactly where the manager is.
unsafe impl Send for ManagerRef {}

impl ManagerRef {
    pub(crate) fn new(weak: Weak<dyn ManagerHooks>) -> Self {
        Self { weak, strong: None }
    }
}

/// What a drop leaves to do once the lane's lock is released.
pub(super) struct AfterDrop {
    /// This reference is taken under the lane's lock, so the lane stays alive for this work even if
    /// another thread drops the manager meanwhile.
    pub(super) manager: Arc<dyn ManagerHooks>,
    pub(super) id: u64,
    pub(super) record: bool,
    pub(super) check: Option<Freed>,
    pub(super) service: bool,
}

impl AfterDrop {
    #[cold]
    pub(super) fn run(self) {
        if self.record {
            self.manager.record_free(self.id);
        }
        if let Some(freed) = self.check {
            self.manager.check_free(self.id, freed);
        } else if self.service {
            self.manager.service();
        }
    }
}
