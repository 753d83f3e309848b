//! Trace files: tells the formats apart by content, and hands each to its reader.
//!
//! `source` turns a file into bytes, `rows` and `header` turn text into cells, and each format's
//! module turns those into calls on the one `builder`, which checks what all formats share.

mod builder;
mod error;
mod header;
mod json;
mod limits;
mod minimalloc;
mod names;
mod native;
mod number;
mod pickle;
mod pytorch;
mod rmm;
mod rows;
mod source;
mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use pagewell::snapshot::Snapshot;

pub use self::error::{TraceError, TraceErrorKind};
use self::header::Layout;
use self::rows::Rows;
use self::source::Source;
use crate::trace::Trace;
use crate::warning::Warning;

/// What a file turned out to hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Contents {
    /// A trace, in any of the formats.
    Trace(Trace),
    /// A manager's snapshot, saved as JSON.
    Snapshot(Box<Snapshot>),
}

/// How to read a file.
///
/// ```
/// use pagewell_trace::ReadOptions;
///
/// let trace = ReadOptions::new().read("id,lower,upper,size\na,0,2,512\nb,1,3,64\n".as_bytes())?;
/// assert_eq!(trace.peak_live_bytes(), 576);
/// # Ok::<(), pagewell_trace::TraceError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReadOptions {
    device: Option<u32>,
}

impl ReadOptions {
    /// The options of [`Trace::read`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Picks a device of a PyTorch snapshot or profiler trace. It is needed only where several were at work.
    pub fn device(mut self, device: u32) -> Self {
        self.device = Some(device);
        self
    }

    /// Reads a trace, as [`Trace::read`] does.
    pub fn read(&self, input: impl Read) -> Result<Trace, TraceError> {
        match self.read_any(input)? {
            Contents::Trace(trace) => Ok(trace),
            Contents::Snapshot(_) => Err(TraceError::new(
                TraceErrorKind::UnknownFormat,
                "this is a snapshot of one moment, not a trace",
            )),
        }
    }

    /// Reads a trace or a snapshot.
    pub fn read_any(&self, mut input: impl Read) -> Result<Contents, TraceError> {
        self.read_source(Source::open(&mut input)?)
    }

    /// Reads the trace or snapshot at `path`. A file that is too large is refused unread.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Contents, TraceError> {
        let file = File::open(path)?;
        limits::check_file_size(file.metadata()?.len())?;
        self.read_any(file)
    }

    fn read_source(&self, mut source: Source<'_>) -> Result<Contents, TraceError> {
        if matches!(source.peek()?, [0x80, 2..=9, ..]) {
            return pytorch::snapshot::read(source, self.device).map(Contents::Trace);
        }
        let mut text = source.into_text();
        if json::is_json(text.peek()?) {
            return json::read(text, self.device);
        }
        let mut rows = Rows::new(text);
        let mut trace = match header::find(&mut rows)? {
            Layout::Native(columns) => native::read(&mut rows, columns),
            Layout::Rmm(columns) => rmm::read(&mut rows, columns),
            Layout::Minimalloc(columns) => minimalloc::read(&mut rows, columns),
        }?;
        trace.warnings.extend(rows.warning);
        if self.device.is_some() {
            let cause = "the choice of a device is ignored: only PyTorch's files hold several";
            trace.warnings.push(Warning::new(None, cause));
        }
        Ok(Contents::Trace(trace))
    }
}

impl Trace {
    /// Reads pagewell's CSV, a PyTorch memory snapshot or profiler trace, an RMM log or a minimalloc
    /// file, plain or gzip. The format is told by content, and nothing in a pickle is ever run.
    pub fn read(input: impl Read) -> Result<Self, TraceError> {
        ReadOptions::new().read(input)
    }
}
