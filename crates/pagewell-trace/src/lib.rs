//! Allocation traces for [`pagewell`]: reading them, recording them and replaying them.
//!
//! ```
//! use pagewell::Preset;
//! use pagewell_trace::{Replay, SimDevice, Trace};
//!
//! let trace = Trace::read("op,id,bytes,stream\nalloc,7,4096,0\nfree,7,,\n".as_bytes())?;
//! let outcome = Replay::new(&trace).run(&mut SimDevice::new(), Preset::Exclusive)?;
//! assert_eq!((outcome.peak_live_bytes, outcome.storage_calls), (4096, 1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bundled;
mod format;
mod replay;
mod scenario;
mod trace;
mod warning;

pub use bundled::bundled;
pub use format::{Contents, ReadOptions, TraceError, TraceErrorKind};
pub use pagewell::Recorder;
pub use replay::{
    Counted, CountedPage, Counts, Device, HostDevice, Outcome, Player, Replay, SimDevice,
};
pub use scenario::Scenario;
pub use trace::{Details, Event, RecordedFailure, Trace};
pub use warning::Warning;
