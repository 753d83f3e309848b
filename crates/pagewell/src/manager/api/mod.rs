//! The public types: the manager, handles, bindings, locks, captures and growable buffers.

mod access;
mod binding;
mod capture;
#[cfg(feature = "std")]
mod check;
mod compact;
mod growable;
mod handle;
mod lock;
mod management;
mod offload;
#[cfg(feature = "std")]
mod record;
#[cfg(all(feature = "share", unix))]
mod share;
mod simulate;
mod sleep;
mod slow_path;
mod start;
#[cfg(test)]
mod tests;
mod upkeep;
mod whole;

pub use binding::Binding;
pub use capture::{Capture, GraphMemory};
pub use compact::Compaction;
pub use growable::GrowableBuffer;
pub use handle::{Handle, Slice};
pub use lock::MemoryLock;
pub use management::MemoryManagement;
#[cfg(all(feature = "share", unix))]
pub use share::Share;
pub use sleep::Sleep;

use core::marker::PhantomData;

use crate::manager::shared::Shared;
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// A marker field that makes a handle or a binding `Send` and `Sync` exactly when the manager is.
type LikeManager<S> = PhantomData<Arc<Shared<S>>>;

impl<S: ComputeStorage> Shared<S> {
    fn owns(&self, handle: &Handle<S>) -> bool {
        let lane = handle.allocation.lane();
        self.lanes.get(lane.index()).is_some_and(|own| core::ptr::eq(&**own, lane))
    }
}
