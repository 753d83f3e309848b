//! The way from a lane back to the manager, which lanes do not import.

use crate::error::Error;
use crate::request::StreamId;
use crate::scope::ScopeState;
use crate::sync::{Arc, Weak};

/// What a lane's handles need of the manager. It is called with no lock held.
pub(crate) trait ManagerHooks {
    /// Collects what lanes have handed over, and restores the caps.
    fn service(&self);
    /// The manager is gone, and `scope` uses its memory. Has the scope keep the host until it ends.
    fn outlive(self: Arc<Self>, _scope: &ScopeState) {}
    /// The graph that a stream is capturing, if it is, or an error if there is no such stream.
    fn capture_of(&self, stream: StreamId) -> Result<Option<Arc<ScopeState>>, Error>;
    fn record_free(&self, _id: u64) {}
    fn record_use(&self, _id: u64, _lane: u32) {}
}

pub(crate) struct ManagerRef {
    pub(super) weak: Weak<dyn ManagerHooks>,
    /// Once the manager is gone, this keeps the host for the claims that are left.
    pub(super) strong: Option<Arc<dyn ManagerHooks>>,
}

// SAFETY: a lane is reached only through its host, and through public types that are `Send` and
// `Sync` exactly where the host is.
unsafe impl Send for ManagerRef {}

impl ManagerRef {
    pub(crate) fn new(weak: Weak<dyn ManagerHooks>) -> Self {
        Self { weak, strong: None }
    }
}

/// What a drop leaves to do once the lane's lock is released.
pub(super) struct AfterDrop {
    /// Taken under the lock, so the lane outlives this work even if the manager is dropped.
    pub(super) manager: Arc<dyn ManagerHooks>,
    pub(super) record: Option<u64>,
    pub(super) service: bool,
}

impl AfterDrop {
    #[cold]
    pub(super) fn run(self) {
        if let Some(id) = self.record {
            self.manager.record_free(id);
        }
        if self.service {
            self.manager.service();
        }
    }
}
