//! Writes a manager's requests as a CSV trace.

use std::boxed::Box;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::string::String;

use crate::request::Lifetime;
use crate::storage::MemoryKind;
use crate::sync::contain;

/// Rows are written out once this many bytes of them have gathered.
const BUFFER: usize = 16 << 10;

/// A sink for a trace. Give it to [`start_recording`](crate::MemoryManagement::start_recording).
///
/// It writes plain CSV in whole rows, and holds back at most 16 KiB of them. If a write fails, it
/// warns on standard error and records no more; the program goes on.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, Recorder, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
/// memory.start_recording(Recorder::new(std::io::stdout()));
/// drop(memory.reserve(4096)?); // an `alloc` row and a `free` row
/// memory.stop_recording()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Recorder {
    sink: Box<dyn Write + Send>,
    rows: String,
    failure: Option<io::Error>,
}

/// The columns of an `alloc` row.
pub(crate) struct AllocRow {
    pub(crate) id: u64,
    pub(crate) bytes: u64,
    pub(crate) stream: u32,
    pub(crate) label: Option<crate::sync::Arc<str>>,
    pub(crate) kind: MemoryKind,
    pub(crate) align: u64,
    pub(crate) lifetime: Lifetime,
}

impl Recorder {
    /// Records to `sink`.
    pub fn new(sink: impl Write + Send + 'static) -> Self {
        let rows = "op,id,bytes,stream,label,kind,align,lifetime\n".into();
        Self { sink: Box::new(sink), rows, failure: None }
    }

    /// Records to the file at `path`, replacing what is there.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        File::create(path).map(Self::new)
    }

    /// Records to a new file. Where `path` exists, `trace.csv` becomes `trace.1.csv` and so on, so
    /// that the managers and processes that share a configuration overwrite nothing.
    pub(crate) fn create_beside(path: &Path) -> io::Result<Self> {
        let extension = path.extension().unwrap_or("csv".as_ref()).to_string_lossy();
        let mut candidate = path.to_path_buf();
        let mut number = 0;
        loop {
            match File::create_new(&candidate) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                opened => return opened.map(Self::new),
            }
            candidate = path.with_extension(std::format!("{number}.{extension}"));
        }
    }

    pub(crate) fn alloc(&mut self, row: &AllocRow) {
        let AllocRow { id, bytes, stream, .. } = row;
        let label = Field(row.label.as_deref().unwrap_or(""));
        let lifetime = if row.lifetime == Lifetime::Transient { "" } else { row.lifetime.name() };
        let (kind, align) = (row.kind.bits(), row.align);
        self.row(format_args!("alloc,{id},{bytes},{stream},{label},{kind},{align},{lifetime}"));
    }

    pub(crate) fn used(&mut self, id: u64, stream: u32) {
        self.row(format_args!("use,{id},,{stream},,,,"));
    }

    pub(crate) fn free(&mut self, id: u64) {
        self.row(format_args!("free,{id},,,,,,"));
    }

    /// Writes a `step` or `trim` row, and everything before it.
    pub(crate) fn mark(&mut self, op: &str) {
        self.row(format_args!("{op},,,,,,,"));
        self.flush();
    }

    fn row(&mut self, row: fmt::Arguments<'_>) {
        let _ = writeln!(self.rows, "{row}");
        if self.rows.len() >= BUFFER {
            self.flush();
        }
    }

    pub(crate) fn flush(&mut self) {
        if self.failure.is_none() {
            let write =
                || self.sink.write_all(self.rows.as_bytes()).and_then(|()| self.sink.flush());
            // Rows are written from drops, where a panic could abort the program.
            self.failure =
                contain(write).unwrap_or_else(|| Err(io::Error::other("the sink panicked"))).err();
            if let Some(error) = &self.failure {
                let _ = writeln!(io::stderr(), "pagewell: warning: recording stopped: {error}");
            }
        }
        self.rows.clear();
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.flush();
        let outcome = self.failure.take().map_or(Ok(()), Err);
        self.sink = Box::new(io::sink());
        outcome
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.flush();
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("failure", &self.failure).finish_non_exhaustive()
    }
}

/// A label as a CSV field. What a spreadsheet would run as a formula, or a reader would trim, gets
/// an apostrophe in front, which the trace reader takes off again.
struct Field<'a>(&'a str);

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let guard = self.0.starts_with(|c: char| "=+-@'".contains(c) || c.is_whitespace());
        write!(f, "\"{}{}\"", if guard { "'" } else { "" }, self.0.replace('"', "\"\""))
    }
}
