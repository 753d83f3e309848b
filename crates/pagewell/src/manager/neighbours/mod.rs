//! How a manager asks its *neighbours*, the same user's other managers on its device, to give up
//! their caches. `linux` has the mechanism. Elsewhere there are no neighbours.

#[cfg_attr(all(feature = "share", target_os = "linux"), path = "linux.rs")]
#[cfg_attr(not(all(feature = "share", target_os = "linux")), path = "absent.rs")]
mod system;

use core::time::Duration;

pub(super) use self::system::Question;
#[cfg(feature = "std")]
pub(super) use self::system::{Asker, Listener};

/// The longest that one request waits for its neighbours.
pub(super) const PATIENCE: Duration = Duration::from_millis(400);
